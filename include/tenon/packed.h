// Weights of 4 or 8 bits that meet 16-bit activations. They stay packed in memory, and widen in registers.
#pragma once

#include "tenon/tensor.h"

namespace tenon {

enum class WeightFormat : std::uint8_t {
  Int4,  ///< Codes 0 ... 15, less a zero point that is 8 by default
  Fp4,   ///< e2m1: both MXFP4 and NVFP4
  Int8,  ///< Codes 0 ... 255, less a zero point that is 128 by default
  Fp8,   ///< e4m3
};

/// A matrix [N, K], or with one more leading axis on each tensor, a matrix for each expert:
///   w[n, k] = (code[n, k] - zero[n, k / group]) * scale[n, k / group] * row_scale[n]
/// A kernel may round the product of the first two factors to x's type. All tensors are contiguous, and all
/// but `row_scales` start on a multiple of 16 bytes.
///
/// Rows lie in S = ceil(N / 16) strips. A chunk is 16 bytes of a row: 32 or 16 columns. A strip holds chunk 0
/// of each of its rows, then chunk 1 of each, and so on, for K rounded up to a multiple of 32. Word j of a
/// chunk holds its columns 8i + 2j and 8i + 2j + 1, in nibbles i and i + 4, or in bytes 2i and 2i + 1. That
/// is one lane's share of a matrix instruction's operand. Padding may hold any finite code.
struct PackedWeight {
  Tensor codes;  ///< [S, chunks, 256]; uint8, or for Fp8 the device's e4m3
  /// [S, ceil(that K / group), 16], of x's type; none if `group` is 0. For Fp4 they are uint8: the byte 8e +
  /// m, with e from 1 to 30, stands for (1 + m / 8) * 2^(e - 29).
  Tensor scales;
  Tensor zeros;       ///< uint8 of that shape, or [S, 1, 16] if `group` is 0; optional, and only for integers
  Tensor row_scales;  ///< fp32 [N]; optional
  WeightFormat format = WeightFormat::Int4;
  int group = 0;  ///< 16 or 32 for Fp4. Otherwise a power of two from 32 to 1024, or 0 for the whole row.
  int n = 0, k = 0;
};

}  // namespace tenon
