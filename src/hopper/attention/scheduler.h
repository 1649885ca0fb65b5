// The dynamic persistent tile scheduler of Hopper's prefill attention. A work tile is 128 queries of a head.
//
// Work tiles are numbered sequence by sequence. Within one, KV heads are taken in sections whose K and V fit
// in L2, and within a section the tiles with the most keys come first. Blocks take numbers from an atomic
// counter, so the order in which tiles run varies, but no result depends on it.
#pragma once

#include "gpu/attention/rows.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

inline constexpr int kBlockM = 128;  ///< wgmma's 64 rows for each consumer warpgroup

struct WorkTile {
  Sequence sequence;  ///< Has no queries in the work tile that ends the list.
  int head, first_query;
  KeyRange keys;      ///< Starts at a whole KV tile, and is never empty.
  KeyRange live;      ///< What any query of the sequence sees; other slots may hold anything.
  KeyRange unmasked;  ///< What all queries of the work tile see

  TENON_DEVICE bool ends_list() const { return sequence.queries == 0; }
};

/// Lives in the workspace.
struct TileScheduler {
  int* words;  ///< The counter, then the first work tile of each sequence, then the number of them

  static std::size_t bytes(const AttentionProblem& problem, const ops::Launch& /*launch*/) {
    return (problem.batch + std::size_t{2}) * sizeof(int);
  }
  TENON_DEVICE int& first_work(int b) const { return words[1 + b]; }

  /// For one warp. Each of `blocks` blocks starts with the work tile of its own number.
  TENON_DEVICE void build(const AttentionProblem& problem, int blocks) const {
    int64_t before = 0;
    for (int first = 0; first < problem.batch; first += kWave) {
      const int b = first + lane();
      const int work_tiles =
          b < problem.batch ? ceil_div(problem.sequence(b).queries, kBlockM) * problem.heads : 0;
      const int64_t end = before + inclusive_scan(work_tiles);
      if (b < problem.batch) first_work(b + 1) = static_cast<int>(smaller<int64_t>(end, ops::kMaxLength));
      before = shuffle(end, kWave - 1);
    }
    if (lane() == 0) {
      words[0] = blocks;
      first_work(0) = 0;
    }
  }

  TENON_DEVICE int fetch_next() const { return atomicAdd(words, 1); }

  template <int kBlockN>
  TENON_DEVICE WorkTile work_tile(const AttentionProblem& problem, int number) const {
    WorkTile work{};
    if (number >= first_work(problem.batch)) return work;
    const int b = last_at_most(problem.batch, number, [&](int index) { return first_work(index); });
    const Sequence s = problem.sequence(b);
    constexpr int kSectionElements = 8 << 20;  // 16 MiB, a third of an H100's L2
    const int section_kv_heads =
        kSectionElements / (problem.kv.k.head_size + problem.kv.v.head_size) / larger(s.keys, 1);
    const int section_heads = clamped(section_kv_heads, 1, problem.kv.heads) * problem.group;
    const int per_head = ceil_div(s.queries, kBlockM);
    const int first_head = (number - first_work(b)) / (per_head * section_heads) * section_heads;
    const int heads = smaller(section_heads, problem.heads - first_head);
    const int within = number - first_work(b) - first_head * per_head;

    work.sequence = s;
    work.head = first_head + within % heads;
    work.first_query = (per_head - 1 - within / heads) * kBlockM;
    const int last_query = smaller(work.first_query + kBlockM, s.queries) - 1;
    const KeyRange seen = problem.visible(s, work.first_query, last_query);
    work.keys = {seen.begin / kBlockN * kBlockN, larger(seen.end, seen.begin / kBlockN * kBlockN + 1)};
    work.live = problem.visible(s, 0, s.queries - 1);
    work.unmasked = unmasked_keys(problem, s, work.first_query, last_query);
    return work;
  }
};

}  // namespace tenon::hopper
