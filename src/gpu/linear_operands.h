// The operands of the linear kernels, in any of their types. A chunk is 16 bytes of a row, and a step along K
// is the four chunks that one product takes.
#pragma once

#include "gpu/elements.h"
#include "ops/problem/gemm.h"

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

/// The first `bytes` of a chunk at any address, and zeros, cut from the aligned chunks that hold them. Those
/// must lie within the tensor.
TENON_DEVICE Pack cut_chunk(const void* source, int bytes) {
  const auto offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(source) % 16);
  const auto* around = reinterpret_cast<const F16*>(static_cast<const char*>(source) - offset);
  const Pack low = load(around, bytes, true);
  const Pack high = load(around + 8, offset + smaller(bytes, 16) - 16, true);
  uint32_t words[8];
  TENON_UNROLL
  for (int w = 0; w < 8; ++w) words[w] = (w < 4 ? low : high).word[w % 4];
  TENON_UNROLL
  for (int w = 0; w < 6; ++w) words[w] = (offset & 8) != 0 ? words[w + 2] : words[w];
  TENON_UNROLL
  for (int w = 0; w < 5; ++w) words[w] = (offset & 4) != 0 ? words[w + 1] : words[w];
  Pack chunk;
  TENON_UNROLL
  for (int w = 0; w < 4; ++w) {
    const auto kept = static_cast<uint32_t>((std::uint64_t{1} << 8 * clamped(bytes - 4 * w, 0, 4)) - 1);
    chunk.word[w] =
        static_cast<uint32_t>((std::uint64_t{words[w + 1]} << 32 | words[w]) >> (offset % 4 * 8)) & kept;
  }
  return chunk;
}

// The block scales for column k, of a row that may be past the last. They are 1 if there are none.
TENON_DEVICE float x_block_scale(const ops::LinearProblem& p, int m, int k) {
  return p.block_scales && m < p.m && k < p.k ? p.x_scale.at(m, k / ops::kScaleBlock) : 1.0F;
}
TENON_DEVICE float weight_block_scale(const ops::LinearProblem& p, int n, int k) {
  return p.block_scales && k < p.k ? p.weight_scale.at(n / ops::kScaleBlock, k / ops::kScaleBlock) : 1.0F;
}

/// Adds two steps, 128 bytes of K, to a tile. An fp8 product is multiplied by scale(i, j) for the tile's
/// v[i][j].
template <class T, class Scale>
TENON_DEVICE void multiply_block(Tile& tile, const Pack (&x)[2][kRowsPerLane], const Pack (&y)[2],
                                 Scale scale) {
  if constexpr (kTwoLevels<T>) {
    Tile part{};
    mma_fp8(part, x, y);
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int i = e / kLaneColumns;
      const int j = e % kLaneColumns;
      tile.v[i][j] += part.v[i][j] * scale(i, j);
    }
  } else {
    mma<T>(tile, x[0], y[0]);
    mma<T>(tile, x[1], y[1]);
  }
}

}  // namespace tenon::gpu
