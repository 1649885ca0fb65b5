#pragma once

#include "ops/activation/problem.h"
#include "ops/gemm/problem.h"
#include "ops/routing/problem.h"
#include "tenon/moe.h"

namespace tenon::ops {

/// The matrices [n, k] of all local experts. A row is logical (gate rows, then up rows) unless it is called
/// stored.
struct ExpertMatrices {
  int n = 0, k = 0;
  int row_bytes = 0;
  const std::uint8_t* data = nullptr;
  int64_t expert_stride = 0, row_stride = 0;  ///< In bytes
  bool shuffled = false;                      ///< Then n % 16 == 0 and row_bytes % 16 == 0.
  int run = 0;  ///< Gate and up rows alternate in runs of so many, 1 or 16, unless it is 0.

  /// fp32: at (expert, row, 0), or for blocks at (expert, row / 128, column / 128). e8m0: see e8m0_row.
  Strided3 scales;
  int shuffled_scale_columns = 0;  ///< 0 unless e8m0 scales are shuffled
  Rows bias;
  DType bias_dtype = DType::Other;
  PackedMatrices packed;  ///< In a PackedMoeProblem, in the place of `data` and `scales`

  int shared = -1;  ///< The number of the expert that has tensors of its own, these three
  const std::uint8_t* shared_data = nullptr;
  int64_t shared_row_stride = 0;
  OperandScales shared_scales;

  TENON_INLINE const std::uint8_t* matrix(int expert) const {
    return expert == shared ? shared_data : data + expert * expert_stride;
  }
  TENON_INLINE int64_t row_stride_of(int expert) const {
    return expert == shared ? shared_row_stride : row_stride;
  }

  TENON_INLINE int stored_row(int row) const {
    if (run == 0) return row;
    const int within = row < n / 2 ? row : row - n / 2;
    return within + (within & -run) + (row < n / 2 ? 0 : run);
  }
  /// Byte b of the row is at row(...)[(b / 16) * chunk_stride() + b % 16].
  TENON_INLINE const std::uint8_t* row(int expert, int logical) const {
    const int r = stored_row(logical);
    const int64_t stride = row_stride_of(expert);
    return matrix(expert) + (shuffled ? (r & ~15) * stride + (r & 15) * 16 : r * stride);
  }
  TENON_INLINE int chunk_stride() const { return shuffled ? 256 : 16; }

  /// The fp32 ones
  TENON_INLINE OperandScales scales_of(int expert) const {
    if (expert == shared) return shared_scales;
    return {static_cast<const float*>(scales.data) + scales.offset(expert, 0, 0), scales.row_stride,
            scales.column_stride};
  }
  /// The scale of the row's elements 32c ... 32c + 31 is at e8m0_row(...)[e8m0_offset(c)].
  TENON_INLINE const std::uint8_t* e8m0_row(int expert, int logical) const {
    const auto* first = static_cast<const std::uint8_t*>(scales.data);
    if (shuffled_scale_columns == 0) return first + scales.offset(expert, stored_row(logical), 0);
    const int64_t r = int64_t{expert} * n + stored_row(logical);
    return first + r / 32 * 32 * shuffled_scale_columns + r % 16 * 4 + r / 16 % 2;
  }
  TENON_INLINE int e8m0_offset(int c) const {
    return shuffled_scale_columns == 0 ? c : c / 8 * 256 + c % 4 * 64 + c / 4 % 2 * 2;
  }

  /// Whether rows can be read 16 bytes at a time.
  bool aligned() const {
    return is_aligned(data, 16) && row_bytes % 16 == 0 && row_stride % 16 == 0 && expert_stride % 16 == 0 &&
           is_aligned(shared_data, 16) && shared_row_stride % 16 == 0;
  }
};

/// See MoeArgs. hidden() and inner() are positive. A computed scale of MoeScheme::Tensor covers every live
/// token of x, and every row of h that is computed.
struct MoeProblem {
  DType dtype = DType::Other;  ///< Of out, h and y
  DType x_dtype = DType::Other;
  DType weight_dtype = DType::Other;
  MoeScheme scheme = MoeScheme::None;
  Choices choices;
  Rows x, out;
  ExpertMatrices w1, w2;
  ActivationProblem activation;  ///< Only the function and its constants
  bool weight_first = false;
  bool found_x_scale = false, found_h_scale = false;  ///< A pass over all slices computed it.
  OperandScales x_scale;                              ///< Those of a quantised x, or a static scale, or null
  const float* h_scale = nullptr;

  TENON_INLINE int hidden() const { return w1.k; }
  TENON_INLINE int inner() const { return w2.k; }
  TENON_INLINE bool gated() const { return w1.n != w2.k; }
  TENON_INLINE bool quantises() const { return scheme != MoeScheme::None && scheme != MoeScheme::Mxfp4; }
  /// Whether the weights and x can be read 16 bytes at a time.
  bool aligned() const {
    const int bytes = size_of(x_dtype);
    return w1.aligned() && w2.aligned() && x.aligned(bytes, 16 / bytes);
  }
  /// Whether the rows of all routed experts are one axis, with gate rows before up rows.
  bool stacked() const {
    const auto is_stacked = [&](const ExpertMatrices& w) {
      return w.run == 0 && w.expert_stride == w.n * w.row_stride &&
             int64_t{choices.local_experts} * w.n <= kMaxLength;
    };
    return is_stacked(w1) && is_stacked(w2);
  }
  /// Whether scales apply to whole sums, after a product.
  TENON_INLINE bool has_late_scales() const { return quantises() && scheme != MoeScheme::Block; }
};

/// The scheme is MoeScheme::None, and both weights are `packed`, in one format.
struct PackedMoeProblem : MoeProblem {};

}  // namespace tenon::ops
