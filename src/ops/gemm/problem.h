#pragma once

#include "core/views.h"
#include "ops/activation/problem.h"
#include "ops/gemm/packed.h"

namespace tenon::ops {

/// The columns of K, and rows of the weight, that share a block scale.
inline constexpr int kScaleBlock = 128;

/// The scales of a quantised operand. A stride is 0 along an axis that they do not vary over.
struct OperandScales {
  const float* data = nullptr;
  int64_t row_stride = 0, block_stride = 0;
  TENON_INLINE const float* address(int row, int block = 0) const {
    return data + row * row_stride + block * block_stride;
  }
  TENON_INLINE float at(int row, int block = 0) const { return *address(row, block); }
};

/// Serves linear and scaled_linear: `dtype` is 16-bit, or else int8 or fp8 with both scales. With
/// `block_scales`,
///   out[m, n] = sum over blocks b of x_scale.at(m, b) * weight_scale.at(n / 128, b) * (the sum over b's
///   columns)
/// and otherwise x_scale.at(m) * weight_scale.at(n) multiplies the whole sum. The bias is added last.
/// k may be 0, which leaves the bias. A shuffled weight has n % 16 == 0, and rows of weight_k >= k elements
/// in whole chunks of 16 bytes.
struct LinearProblem {
  DType dtype = DType::Other;
  DType out_dtype = DType::Other;
  DType bias_dtype = DType::Other;
  int m = 0, n = 0, k = 0;
  Rows out, x, weight;
  const void* bias = nullptr;
  bool shuffled = false;
  int weight_k = 0;
  int chunk = 8;  ///< Elements in 16 bytes
  OperandScales x_scale, weight_scale;
  bool block_scales = false;
  PackedMatrices packed;  ///< In a PackedLinearProblem, in the place of `weight`

  /// Weight (row, column) is at weight_row(row) + (column / chunk) * weight_chunk_stride() + column % chunk.
  TENON_INLINE int64_t weight_row(int row) const {
    return shuffled ? int64_t{row & ~15} * weight_k + (row & 15) * chunk : weight.offset(row);
  }
  TENON_INLINE int weight_chunk_stride() const { return shuffled ? 16 * chunk : chunk; }
  /// For a weight that is not packed, and has a row.
  Extent weight_extent() const {
    return {weight.data, (shuffled ? int64_t{n} * weight_k : weight.offset(n - 1) + k) * (16 / chunk)};
  }
  /// Whether an operand can be read 16 bytes at a time.
  /// Rows of no columns are never read, so they count as aligned.
  bool in_chunks(const Rows& operand) const {
    return k == 0 || (k % chunk == 0 && operand.aligned(16 / chunk, chunk));
  }
  bool weight_aligned() const { return packed || in_chunks(weight); }
  bool aligned() const { return in_chunks(x) && weight_aligned(); }
};

/// `dtype` is 16-bit and k is positive. The weight is `packed`.
struct PackedLinearProblem : LinearProblem {};

/// `dtype` is 16-bit, and so is out_dtype. The weight is plain, and has n / 2 gate rows and then their up
/// rows. `out` has n / 2 columns. Both halves are rounded to `dtype` before the activation.
struct GatedLinearProblem : LinearProblem {
  ActivationProblem activation;  ///< Only the function and its constants
};

/// `dtype` is fp8, with block scales. But x is 16-bit and has none: each 128 elements of a row are quantised
/// by ScaleRule::Exact.
struct QuantizingLinearProblem : LinearProblem {
  DType x_dtype = DType::Other;
};

/// Element (batch, row, column) of a tensor with any strides.
struct Strided3 {
  const void* data = nullptr;
  int64_t batch_stride = 0, row_stride = 0, column_stride = 0;
  TENON_INLINE int64_t offset(int batch, int row, int column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }
};

/// See BatchedLinearArgs. k counts elements, so a column of an fp4 weight holds two. The last group may be
/// short.
struct BatchedLinearProblem {
  DType dtype = DType::Other;
  DType weight_dtype = DType::Other;
  DType out_dtype = DType::Other;
  DType bias_dtype = DType::Other;
  int batch = 0, m = 0, n = 0, k = 0;
  int group = 0;
  Rows out;  ///< By (batch, row)
  Strided3 x, weight;
  Strided3 weight_scale;  ///< For fp8, one float and no strides; none for a 16-bit weight
  Strided3 bias;          ///< At (batch, 0, n)
  const float* out_scale = nullptr;
};

/// Here strides count bytes. The weight is indexed by (matrix, row); neither pointer need be aligned.
struct ShuffleProblem {
  void* out = nullptr;
  Rows weight;
  int64_t matrices = 0;
  int rows = 0;
  int row_chunks = 0;
  int block_rows = 0;
  int chunk_bytes = 0;
  bool interleave_halves = false;

  TENON_INLINE int64_t chunks() const { return matrices * rows * row_chunks; }
  /// Where the chunk that belongs at out + chunk * chunk_bytes comes from.
  TENON_INLINE const char* source(int64_t chunk) const {
    const int blocks = rows / block_rows;
    const int64_t column = chunk / block_rows;
    const int64_t flat_block = column / row_chunks;
    int64_t block = flat_block % blocks;
    if (interleave_halves) block = block / 2 + block % 2 * (blocks / 2);
    return weight.row<char>(flat_block / blocks, block * block_rows + chunk % block_rows) +
           column % row_chunks * chunk_bytes;
  }
};

}  // namespace tenon::ops
