// What the linear kernels share. All compute out[m, n] = sum over k of x[m, k] * weight[n, k], scaled if the
// operands are quantised, plus bias[n]. Both weight layouts are read where they lie, and give the same bits.
// No sum is split between threads.
#pragma once

#include <cstddef>

#include "cpu/common/product.h"
#include "ops/moe/problem.h"

namespace tenon::cpu {

inline constexpr int kMostStreamTokens = kLanes / 2;
inline constexpr int kStreamBlock = 16;
inline constexpr int64_t kPrefetchDistance = 8192;
/// The tiled kernel stages weights once for this many tokens.
inline constexpr int kGroupTokens = 4 * kPanel;

/// A linear problem whose weight may be an expert's. Then its rows may be stored interleaved, while the
/// scales and the output keep their order; or it may be MXFP4, and then its strides and weight_k count bytes.
struct LinearProblem : ops::LinearProblem {
  const ops::ExpertMatrices* experts = nullptr;
  int expert = 0;
  bool fp4 = false;

  TENON_INLINE int stored_row(int row) const { return experts ? experts->stored_row(row) : row; }
  TENON_INLINE int64_t row_offset(int row) const { return weight_row(stored_row(row)); }
  /// The first row of a streamed block. Blocks are numbered in the order of memory.
  int stream_block_row(int block) const {
    return experts && experts->run > 0 ? block / 2 * kStreamBlock + block % 2 * (n / 2)
                                       : block * kStreamBlock;
  }
};

/// A kernel cut into items, for a caller that runs many problems of at most kGroupTokens tokens in one loop.
/// Each kLanes tokens are packed into the scratch, and then each block of weight rows is multiplied.
struct LinearSteps {
  void (*pack)(const LinearProblem& p, float* scratch,
               int first_token) = nullptr;  ///< Null if x is read in place
  void (*multiply)(const LinearProblem& p, const float* scratch, int block) = nullptr;
  int block_rows = kStreamBlock;
};
/// The steps depend on the types, and on whether the tokens are few enough to stream.
LinearSteps linear_steps(const LinearProblem& p);
inline bool streams(int tokens) { return tokens <= kMostStreamTokens; }
/// The steps' scratch is scratch_rows(m) * scratch_width(k) floats.
inline int scratch_rows(int tokens) { return streams(tokens) ? tokens : round_up(tokens, kPanel); }
inline int64_t scratch_width(int k) { return round_up(k, 128) * int64_t{17} / 16 + 16; }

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
LinearSteps scaled_stream_steps(const LinearProblem& p);

/// Streaming, for MXFP4
LinearSteps fp4_stream_steps();

/// Streaming, for packed weights
LinearSteps packed_stream_steps(const LinearProblem& p);

/// Tiled, for every type
std::size_t tiled_workspace_bytes(const LinearProblem& p);
void run_tiled(const LinearProblem& p, float* workspace);
LinearSteps tiled_steps(const LinearProblem& p);

}  // namespace tenon::cpu
