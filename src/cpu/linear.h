// What the linear kernels share. All compute out[m, n] = sum over k of x[m, k] * weight[n, k], scaled if the
// operands are quantised, plus bias[n]. Both weight layouts are read where they lie, and give the same bits.
// No sum is split between threads.
#pragma once

#include <cstddef>

#include "cpu/product.h"
#include "ops/problem/gemm.h"

namespace tenon::cpu {

using ops::LinearProblem;

inline constexpr int kMostStreamTokens = kLanes / 2;
inline constexpr int kStreamBlock = 16;
inline constexpr int64_t kPrefetchDistance = 8192;

/// The stored bits of a vector of weights from `column` on, in a row that has `count` left.
template <bool kShuffled, class T>
TENON_INLINE Bits load_weights(const T* row, int64_t column, int64_t count) {
  const int64_t bytes = int64_t{sizeof(T)} * count;
  if constexpr (kShuffled) {
    const Bits chunks = load_chunks(row + 16 * column, 16 * kChunkBytes, ceil_div(bytes, kChunkBytes));
    // Only a quantised row may end inside a chunk, and what follows it there may be NaN.
    if (sizeof(T) == 2 || bytes >= int64_t{sizeof(Bits)}) return chunks;
    const Bits whole = chunks;
    return load_bytes<Bits>(&whole, bytes);
  } else {
    return load_bytes<Bits>(row + column, bytes);
  }
}

/// Adds the bias to one token's sums for `count` rows from `first_row` on, and stores them.
template <int kWidth>
void finish(const LinearProblem& p, int64_t token, int64_t first_row, int count, float (&sums)[kWidth]) {
  if (p.bias) {
    alignas(kCacheLine) float bias[kWidth];
    read_row(bias, element(p.bias, p.bias_dtype, first_row), p.bias_dtype, count);
    for (int i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) + load(bias + i));
  }
  write_row(element(p.out.data, p.out_dtype, p.out.offset(token) + first_row), p.out_dtype, sums, count);
}

/// Streaming, for int8 and fp8
std::size_t scaled_stream_workspace_bytes(const LinearProblem& p);
void run_scaled_stream(const LinearProblem& p, float* workspace);

/// Tiled, for every type
std::size_t tiled_workspace_bytes(const LinearProblem& p);
void run_tiled(const LinearProblem& p, float* workspace);

}  // namespace tenon::cpu
