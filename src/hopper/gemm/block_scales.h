// The kinds of block scales that a stage of the mainloop may hold.
//
// Each has of_lane(stage, first_row), which reads what a lane needs for kFrags of a tile's kTileFrags from
// kFirst. It returns scale(i, t, j), the factor of the accumulator acc[t].v[i][j].
#pragma once

#include <numeric>

#include "hopper/ptx/types.h"
#include "ops/gemm/problem.h"

namespace tenon::hopper {

struct NoScales {
  template <int kTileFrags, int kFirst, int kFrags>
  static TENON_DEVICE auto of_lane(const NoScales* /*stage*/, int /*first_row*/) {
    return [](int /*i*/, int /*t*/, int /*j*/) { return 1.0F; };
  }
};

/// A tile starts at a multiple of its width, so its fragments share a block scale in runs of this many.
template <int kTileFrags>
inline constexpr int kSharedScaleFrags = std::gcd(kTileFrags, ops::kScaleBlock / 8);

/// One for each 16 rows of the weight, and one for each row of x, which is operand A.
struct alignas(16) StageScales {
  float weights[16], tokens[128];

  template <int kTileFrags, int kFirst, int kFrags>
  static TENON_DEVICE auto of_lane(const StageScales* stage, int first_row) {
    constexpr int kRun = kSharedScaleFrags<kTileFrags>;
    constexpr int kRuns = ceil_div(kFirst % kRun + kFrags, kRun);
    float of_rows[2], of_runs[kRuns];
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) of_rows[i] = stage->tokens[first_row + lane_row() + 8 * i];
    TENON_UNROLL
    for (int run = 0; run < kRuns; ++run) of_runs[run] = stage->weights[(kFirst / kRun + run) * kRun / 2];
    return [=](int i, int t, int /*j*/) { return of_runs[(kFirst % kRun + t) / kRun] * of_rows[i]; };
  }
};

/// Where the weight is operand A: for each row of x, its scale times those of a lane's two weight rows, which
/// all lanes share.
template <int kColumns>
struct alignas(16) TransposedScales {
  FloatPair columns[kColumns];

  template <int kTileFrags, int kFirst, int kFrags>
  static TENON_DEVICE auto of_lane(const TransposedScales* stage, int /*first_row*/) {
    Four own[kFrags];
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t)
      own[t] = reinterpret_cast<const Four&>(stage->columns[8 * (kFirst + t) + 2 * lane_quad()]);
    return [=](int i, int t, int j) { return own[t].v[2 * j + i]; };
  }
};

/// Those of a GEMM whose operand A is x
template <bool kBlockScales>
using ScalesIf = std::conditional_t<kBlockScales, StageScales, NoScales>;

}  // namespace tenon::hopper
