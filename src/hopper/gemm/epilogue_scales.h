// The scales and bias that the epilogues of Hopper's GEMMs apply.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "hopper/common/box.h"

namespace tenon::hopper {

/// What turns a tile's accumulators into results. It is loaded during the mainloop.
template <class T, int kBlockM, int kBlockN>
struct EpilogueScales {
  alignas(16) Column<T> columns[kBlockN];
  float rows[kBlockM];

  static TENON_DEVICE bool needed(const ops::LinearProblem& problem) {
    return problem.bias != nullptr || (sizeof(T) == 1 && !problem.block_scales);
  }

  TENON_DEVICE void load(const ops::LinearProblem& problem, int first_m, int first_n, int thread,
                         int threads) {
    for (int c = thread; c < kBlockN; c += threads) columns[c] = Column<T>(problem, first_n + c);
    for (int r = thread; r < kBlockM; r += threads) rows[r] = row_scale<T>(problem, first_m + r);
  }

  TENON_DEVICE void apply(Fragment (&acc)[kBlockN / 8], int warp) const {
    const float own[2] = {rows[16 * warp + lane_row()], rows[16 * warp + 8 + lane_row()]};
    each_acc(acc, [&](float& sum, int i, int t, int j) {
      sum = columns[8 * t + 2 * lane_quad() + j].result(sum, own[i]);
    });
  }
};

}  // namespace tenon::hopper
