// What the MLA kernels share: their parameters, their costs and the rows of the cache.
#pragma once

#include "gpu/attention/panels.h"
#include "gpu/attention/split_kv.h"
#include "gpu/common/raster.h"
#include "ops/mla/problem.h"

namespace tenon::gpu {

using ops::kMaxLatent;
using ops::kMaxRope;
using ops::MlaProblem;

/// Calls `body` with a value of the cache's element type.
template <class Body>
void with_cache_type(const AttentionProblem& problem, Body body) {
  ops::is_fp8(problem.kv.dtype) ? body(Fp8{}) : with_16_bit_type(problem.kv.dtype, body);
}

/// The tiles of query rows that a sequence is expected to have. Only the device knows the lengths, and
/// max_queries may be a loose bound.
inline int typical_m_blocks(const MlaProblem& problem, int block_m) {
  return ceil_div(smaller(ceil_div(problem.tokens, problem.batch), problem.max_queries) * problem.heads,
                  block_m);
}

inline ops::Need regular_needs(const MlaProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::unless(problem.regular(), "aligned rows of 512 + 64");
}

/// For a kernel whose teams are blocks, and whose shape is shape_of(problem, device).
template <auto kShapeOf, class Problem = MlaProblem>
struct MlaParams {
  Problem problem;
  SplitKvParams schedule;
  Partials partials;
  XcdOrder order;

  MlaParams(const Problem& whole, const ops::Launch& launch)
      : problem(whole),
        schedule(whole, launch, kShapeOf(whole, *launch.device)),
        partials(whole, launch, schedule.slots(), schedule.shape.block_m, kMaxLatent),
        order(schedule.teams, *launch.device) {}

  static void derive(const Problem& problem, const ops::DeviceInfo& device, Config& config) {
    SplitKvParams::derive(problem, device, kShapeOf(problem, device), config);
  }
};

/// Gives an LSE of -inf to the rows that are not attended, if the problem asks for that. For a wave of each
/// block. The first sequence takes the tokens before the batch, and the last those after.
TENON_DEVICE void clear_unattended_lse(const AttentionProblem& problem) {
  const auto clear = [&](int begin, int end) {
    TENON_NO_UNROLL
    for (int row = begin * problem.heads + lane(); row < end * problem.heads; row += kWave) {
      const int token = problem.by_group.divide(row);
      problem.lse.at(token, row - token * problem.heads) = -INFINITY;
    }
  };
  for (int b = block_number(); problem.clears_lse && b < problem.batch; b += static_cast<int>(gridDim.x)) {
    const Sequence s = problem.queries_of(b);
    const int end = clamped(problem.cu_seqlens_q[b + 1], 0, problem.tokens);
    if (b == 0) clear(0, s.first_query);
    if (s.queries == 0) clear(s.first_query, end);
    if (b == problem.batch - 1) clear(end, problem.tokens);
  }
}

/// A key whose entry in the table has been asked for. Loads come back in order, so that is done before the
/// rows of its time are. One from `end` on stands in for the last before: it will be masked, and no unused
/// slot or entry is ever read.
struct LatentKey {
  int key, entry;

  TENON_DEVICE LatentKey(int live_key, int its_entry) : key(live_key), entry(its_entry) {}
  TENON_DEVICE LatentKey(const MlaProblem& problem, const Sequence& s, int wanted, int end)
      : key(smaller(wanted, end - 1)), entry(problem.table_entry(s, key)) {}

  template <class Stored>
  TENON_DEVICE const Stored* row(const MlaProblem& problem) const {
    return static_cast<const Stored*>(problem.kv.k.data) + problem.row_offset(entry, key);
  }
  /// Four threads, numbered by `part`, prefetch a row of the largest size to L2.
  template <class Stored>
  TENON_DEVICE void prefetch_row(const MlaProblem& problem, int part) const {
    constexpr int kLine = 128 / sizeof(Stored);
    const Stored* own = row<Stored>(problem) + part * kLine;
    TENON_UNROLL
    for (int d = 0; d < kMaxLatent + kMaxRope; d += 4 * kLine) {
      if (d < kMaxLatent || part == 0) prefetch(own + d);
    }
  }
};

}  // namespace tenon::gpu
