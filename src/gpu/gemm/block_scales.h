// The block scales of an fp8 GEMM in mainloop.h. They pass through registers alone, since the operands may
// fill shared memory: a lane loads the scale of one row, and shuffles bring each lane those of its own.
#pragma once

#include "gpu/gemm/tile_shape.h"

namespace tenon::gpu {

/// For operands that have none.
struct NoBlockScales {
  struct Staged {};
  static TENON_DEVICE Staged load(int /*k_block*/) { return {}; }
};

template <class Shape>
class BlockScales {
 public:
  static constexpr int kRowLoads = ceil_div(Shape::kWaveM, kWave);
  static constexpr int kGroups = Shape::kWaveN / 32;

  /// One K block's scales.
  struct Staged {
    float rows[kRowLoads];
    float groups[kGroups];  ///< Of each 32 of the wave's columns

    /// Of the wave's row first + lane_row, where `first` is a constant multiple of kLaneRows.
    TENON_DEVICE float of_row(int first) const {
      return shuffle(rows[first / kWave], first % kWave + lane_row());
    }
  };

  /// The first scale of the tile's row r is at of_row(r), and that of its columns c ... c + 31 at
  /// of_columns(c). The strides lead to the next K block's.
  template <class OfRow, class OfColumns>
  TENON_DEVICE BlockScales(OfRow of_row, int64_t row_stride, OfColumns of_columns, int64_t column_stride)
      : row_stride_(row_stride), column_stride_(column_stride) {
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i)
      rows_[i] = of_row(Shape::wave_row() + (i * kWave + lane()) % Shape::kWaveM);
    TENON_UNROLL
    for (int g = 0; g < kGroups; ++g) groups_[g] = of_columns(uniform(Shape::wave_column()) + 32 * g);
  }

  TENON_DEVICE Staged load(int k_block) const {
    Staged staged;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) staged.rows[i] = rows_[i][k_block * row_stride_];
    TENON_UNROLL
    for (int g = 0; g < kGroups; ++g) staged.groups[g] = groups_[g][k_block * column_stride_];
    return staged;
  }

 private:
  const float* rows_[kRowLoads];
  const float* groups_[kGroups];
  int64_t row_stride_, column_stride_;
};

}  // namespace tenon::gpu
