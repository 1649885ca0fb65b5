// How the chunked delta rules find their chunks, each of which has a Record in the workspace.
#pragma once

#include <memory>
#include <vector>

#include "core/kernel.h"
#include "core/workspace.h"
#include "gpu/attention/combine.h"
#include "gpu/delta/inputs.h"

namespace tenon::gpu {

inline constexpr int kChunkTokens = ops::kDeltaChunk;

/// The records of some heads. A sequence's chunks are numbered from first token / 32 + its index, so that
/// those of different sequences never meet, and no running sum is needed.
template <class Record>
struct ChunkTable {
  Record* records;
  int chunks, first_head, heads;

  TENON_DEVICE Record* of(const DeltaSequence& s, int head) const {
    return records + (int64_t{head - first_head} * chunks + s.first / kChunkTokens + s.index);
  }

  static int chunks_of(const DeltaProblem& problem) { return problem.tokens / kChunkTokens + problem.batch; }
  /// Those whose records the workspace holds at once.
  static int heads_at_once(const DeltaProblem& problem) {
    return static_cast<int>(
        smaller<int64_t>(problem.heads, ops::kWorkspaceCeiling / 2 / sizeof(Record) / chunks_of(problem)));
  }
  static ops::Scratch scratch(const DeltaProblem& problem, const ops::Launch& /*launch*/) {
    return {sizeof(Record) * chunks_of(problem) * heads_at_once(problem) + alignof(Record)};
  }
  static ops::Need needs(const DeltaProblem& problem, const ops::DeviceInfo& /*device*/) {
    if (problem.drafts > 0 || problem.longest() < 2) return "more tokens than sequences, and no drafts";
    return ops::unless(heads_at_once(problem) > 0, "one head's chunks to fit the workspace");
  }
  /// Calls visit(table) for the heads of each filling of the workspace.
  template <class Visit>
  static void each(const DeltaProblem& problem, const ops::Launch& launch, Visit visit) {
    void* start = launch.workspace;
    std::size_t room = scratch(problem, launch).bytes;
    auto* const records = static_cast<Record*>(std::align(alignof(Record), sizeof(Record), start, room));
    for (int first = 0; first < problem.heads; first += heads_at_once(problem))
      visit(ChunkTable{records, chunks_of(problem), first,
                       smaller(heads_at_once(problem), problem.heads - first)});
  }
};

/// The chunk of a launch with a block for each record. `tokens` is 0 if the number is not in use.
template <class Record>
struct Chunk {
  DeltaSequence s;
  int head, first, tokens;  ///< `first` counts from the start of the sequence.
  Record* record;

  TENON_DEVICE Chunk(const DeltaProblem& problem, const ChunkTable<Record>& table) {
    const int number = quotient(block_number(), table.heads);
    head = table.first_head + block_number() - number * table.heads;
    int index = 0;  // Each round finds the last sequence that has started, among those that the lanes try.
    for (int span = problem.batch; span > 1;) {
      span = ceil_div(span, kWave);
      const int own = index + lane() * span;
      const bool started = own < problem.batch && problem.first_token(own) / kChunkTokens + own <= number;
      index = smaller(index + larger(count_lanes(started) - 1, 0) * span, problem.batch - 1);
    }
    s = uniform(problem.sequence(index));
    const int own = clamped(number - (s.first / kChunkTokens + index), -1, s.length / kChunkTokens + 1);
    first = own * kChunkTokens;
    tokens = own < 0 ? 0 : clamped(s.length - first, 0, kChunkTokens);
    record = table.of(s, head) + own;
  }
};

/// Moves a sequence's history on, once it has been read, for a thread with that column. A key head's goes
/// with its last value head.
TENON_DEVICE void keep_histories(const DeltaProblem& problem, const DeltaSequence& s, int head, int column) {
  if (problem.conv.data == nullptr) return;
  const int key_head = problem.group.divide(head);
  if (column < problem.v.size) problem.keep_history(s, problem.v, head, column);
  if (column >= problem.k.size || head + 1 < (key_head + 1) * problem.group.value) return;
  problem.keep_history(s, problem.q, key_head, column);
  problem.keep_history(s, problem.k, key_head, column);
}

/// Sequences of at most so many tokens are quicker on the recurrent kernel. It is an estimate.
inline constexpr int kFewTokens = 8;

inline ops::Need needs_mix(const DeltaProblem& problem) {
  return ops::unless(problem.cu_seqlens != nullptr && problem.batch > 1,
                     "a batch that may hold both short and long sequences");
}

/// The short sequences for the recurrent kernel, and the others for `chunked`.
inline std::vector<ops::Part<DeltaProblem>> short_and_long(const DeltaProblem& problem,
                                                           std::string_view chunked) {
  DeltaProblem few = problem, many = problem;
  few.max_length = kFewTokens;
  many.min_length = kFewTokens + 1;
  return {{few, "gpu.delta_recurrent"}, {many, chunked}};
}

}  // namespace tenon::gpu
