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

  /// For one warp. All of its loads are in flight together.
  TENON_DEVICE void load(const ops::LinearProblem& problem, int first_m, int first_n) {
    float own_rows[kBlockM / kWave];
    Column<T> own_columns[kBlockN / kWave];
    TENON_UNROLL
    for (int i = 0; i < kBlockM / kWave; ++i)
      own_rows[i] = row_scale<T>(problem, first_m + i * kWave + lane());
    TENON_UNROLL
    for (int i = 0; i < kBlockN / kWave; ++i)
      own_columns[i] = Column<T>(problem, first_n + i * kWave + lane());
    TENON_UNROLL
    for (int i = 0; i < kBlockM / kWave; ++i) rows[i * kWave + lane()] = own_rows[i];
    TENON_UNROLL
    for (int i = 0; i < kBlockN / kWave; ++i) columns[i * kWave + lane()] = own_columns[i];
  }

  /// To at least the first `width` columns.
  TENON_DEVICE void apply(Fragment (&acc)[kBlockN / 8], int warp, int width = kBlockN) const {
    const float own[2] = {rows[16 * warp + lane_row()], rows[16 * warp + 8 + lane_row()]};
    TENON_UNROLL
    for (int first = 0; first < kBlockN; first += 64) {
      if (first >= width) break;
      each_acc(reinterpret_cast<Fragment(&)[8]>(acc[first / 8]), [&](float& sum, int i, int t, int j) {
        sum = columns[first + 8 * t + 2 * lane_quad() + j].result(sum, own[i]);
      });
    }
  }

  /// The same where the accumulators' rows are those of the weight.
  TENON_DEVICE void apply_transposed(Fragment (&acc)[kBlockM / 8], int warp, int width) const {
    const Column<T> own[2] = {columns[16 * warp + lane_row()], columns[16 * warp + 8 + lane_row()]};
    TENON_UNROLL
    for (int first = 0; first < kBlockM; first += 64) {
      if (first >= width) break;
      each_acc(reinterpret_cast<Fragment(&)[8]>(acc[first / 8]), [&](float& sum, int i, int t, int j) {
        sum = own[i].result(sum, sizeof(T) == 1 ? rows[first + 8 * t + 2 * lane_quad() + j] : 1);
      });
    }
  }
};

}  // namespace tenon::hopper
