// What the three launches of the chunked delta rule (delta_chunked.cu) pass on through the workspace.
#pragma once

#include "gpu/attention/combine.h"
#include "gpu/attention/panels.h"
#include "gpu/delta/inputs.h"

namespace tenon::gpu {

inline constexpr int kChunkTokens = ops::kDeltaChunk;
inline constexpr int kKeySteps = kDeltaSize / 32;
static_assert(kChunkTokens == kPanelKeys);

/// A 32 x 32 matrix in bf16, as the second operand of kKeyFrags mmas. Its rows are in the order of
/// `panel_key`, so a lane's results are the columns 8 * quad ... 8 * quad + 7, and packed, its share of the
/// next first operand.
struct Square {
  Pack packs[kKeyFrags][kWave];

  TENON_DEVICE Pack& eight(int row, int quad) {
    return packs[row % 8 / kLaneColumns]
                [first_lane_of_row(row / 8 * kLaneColumns + row % kLaneColumns) + quad * kQuadStride];
  }
  TENON_DEVICE Bf16& at(int row, int column) {
    return reinterpret_cast<Bf16*>(&eight(row, column / 8))[column % 8];
  }
};

/// All that every row of the state needs to pass a chunk.
struct ChunkOperands {
  Square w[kKeySteps], q[kKeySteps];  ///< -W and Q+, by token and key column
  Square k[kKeySteps];                ///< K', by key column and token
  Square p;                           ///< By token and earlier token
  Four decay[kDeltaSize / 4];         ///< Over the whole chunk
};

/// For one chunk and value head.
struct ChunkRecord {
  ChunkOperands operands;
  Pack values[kDeltaSize]
             [kChunkTokens / 8];  ///< By row of the state and token: U0, and after the scan the output
};

/// The records of some heads. A sequence's chunks are numbered from first token / 32 + its index, so that
/// those of different sequences never meet, and no running sum is needed.
struct ChunkTable {
  ChunkRecord* records;
  int chunks, first_head, heads;

  TENON_DEVICE ChunkRecord* of(const DeltaSequence& s, int head) const {
    return records + (int64_t{head - first_head} * chunks + s.first / kChunkTokens + s.index);
  }
};

/// The chunk of a launch with a block for each record. `tokens` is 0 if the number is not in use.
struct Chunk {
  DeltaSequence s;
  int head, first, tokens;  ///< `first` counts from the start of the sequence.
  ChunkRecord* record;

  TENON_DEVICE Chunk(const DeltaProblem& problem, const ChunkTable& table) {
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

}  // namespace tenon::gpu
