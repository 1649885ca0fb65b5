// The operands of the linear kernels, in any of their types. A chunk is 16 bytes of a row, and a step along K
// is the four chunks that one product takes.
#pragma once

#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {

template <class T>
inline constexpr int kChunk = 16 / sizeof(T);
template <class T>
inline constexpr int kStep = 4 * kChunk<T>;
/// fp8 is summed in two levels, a part of K at a time, so that block scales can be applied.
template <class T>
inline constexpr bool kTwoLevels = std::is_same_v<T, Fp8>;

template <class Body>
void with_operand_type(DType type, Body body) {
  if (type == DType::I8) return body(I8{});
  ops::is_fp8(type) ? body(Fp8{}) : with_16_bit_type(type, body);
}

// The block scales for column k, of a row that may be past the last. They are 1 if there are none.
TENON_DEVICE float x_block_scale(const ops::LinearProblem& problem, int m, int k) {
  return problem.block_scales && m < problem.m && k < problem.k ? problem.x_scale.at(m, k / ops::kScaleBlock)
                                                                : 1.0F;
}
TENON_DEVICE float weight_block_scale(const ops::LinearProblem& problem, int n, int k) {
  return problem.block_scales && k < problem.k
             ? problem.weight_scale.at(n / ops::kScaleBlock, k / ops::kScaleBlock)
             : 1.0F;
}

/// Adds part.v[i][j] * scale(i, j) to each of a tile's sums.
template <class Scale>
TENON_DEVICE void add_scaled(Tile& tile, const Tile& part, Scale scale) {
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) {
    const int i = e / kLaneColumns;
    const int j = e % kLaneColumns;
    tile.v[i][j] += part.v[i][j] * scale(i, j);
  }
}

/// Adds one step to a tile. An fp8 product is multiplied by scale(i, j).
template <class T, class Scale>
TENON_DEVICE void multiply_step(Tile& tile, const Pack (&x)[kRowsPerLane], const Pack& y, Scale scale) {
  Tile part{};
  mma<T>(kTwoLevels<T> ? part : tile, x, y);
  if (kTwoLevels<T>) add_scaled(tile, part, scale);
}

}  // namespace tenon::gpu
