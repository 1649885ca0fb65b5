#pragma once

#include "ops/activation/problem.h"
#include "ops/norm/problem.h"
#include "tenon/quant.h"

namespace tenon::ops {

inline constexpr float kNan = __builtin_nanf("");

TENON_INLINE constexpr float largest_code(DType type) {
  if (type == DType::E2M1X2) return 6;
  return type == DType::I8 ? 127.0F : fp8_max(type);
}

TENON_INLINE constexpr float from_e8m0(std::uint8_t byte) {
  const std::uint32_t bits = byte == 0 ? 1U << 22 : byte == 255 ? 0x7fc00000 : std::uint32_t{byte} << 23;
  return __builtin_bit_cast(float, bits);
}

/// Rounds to nearest even and saturates; NaN gives 0.
TENON_INLINE int to_e2m1(float x) {
  const float m = x < 0 ? -x : x;
  const int code = int{m > 0.25F} + int{m >= 0.75F} + int{m > 1.25F} + int{m >= 1.75F} + int{m > 2.5F} +
                   int{m >= 3.5F} + int{m > 5};
  return x < 0 ? code | 8 : code;
}

TENON_INLINE float from_e2m1(int nibble) {
  const auto halves = static_cast<float>(0xc8643210U >> (4 * (nibble & 7)) & 15);
  return (nibble & 8) != 0 ? -0.5F * halves : 0.5F * halves;
}

struct Scale {
  float value, inverse;
  std::uint8_t e8m0;  ///< Unless the rule is Exact
};

TENON_INLINE Scale scale_for(float amax, DType codes, ScaleRule rule) {
  if (!(amax < __builtin_inff())) return {kNan, kNan, 255};
  if (rule == ScaleRule::Exact) {
    const float value = larger(amax, kMinAmax) / largest_code(codes);
    return {value, 1 / value, 0};
  }
  // Adding to a float's bits carries into its exponent just when the significand reaches the rule's
  // threshold.
  const auto largest = __builtin_bit_cast(std::int32_t, largest_code(codes));
  std::uint32_t carry = 0;
  if (rule == ScaleRule::RoundUp) carry = 0x7fffff - (largest & 0x7fffff);
  if (rule == ScaleRule::Ceil) carry = 0x7fffff;
  if (rule == ScaleRule::Even) carry = 0x200000;
  if (rule == ScaleRule::Nearest) carry = 0x400000;
  const auto exponent = static_cast<int>((__builtin_bit_cast(std::uint32_t, amax) + carry) >> 23);
  const auto byte = static_cast<std::uint8_t>(clamped(exponent - (largest >> 23) + 127, 0, 254));
  return {from_e8m0(byte), from_e8m0(254 - byte), byte};
}

/// Where a row's codes and scales go. The strides of `codes` count bytes.
struct QuantTarget {
  DType dtype = DType::Other;  ///< Other: there is nothing to quantise.
  Rows codes;
  void* scales = nullptr;  ///< fp32 for ScaleRule::Exact, else e8m0
  int64_t scale_row_stride = 0, scale_group_stride = 0;
  int group = kPerToken;
  ScaleRule rule = ScaleRule::Exact;
  bool static_scale = false;
  /// Optional, for a Plain source and kPerTensor: gets each row's `row_scale`, since int8 has no code for
  /// NaN.
  float* row_scales = nullptr;
  bool found_earlier = false;  ///< The static scale was computed, over more rows than these.

  TENON_INLINE bool needs_tensor_amax() const { return group == kPerTensor && !static_scale; }
  /// Under a scale that the caller chose, infinity saturates instead.
  TENON_INLINE bool infinity_is_nan() const { return needs_tensor_amax() || found_earlier; }
  /// The tensor's scale, or NaN for a row that it cannot stand for.
  TENON_INLINE float row_scale(float tensor_scale, float row_amax) const {
    const bool fits = infinity_is_nan() ? row_amax < __builtin_inff() : row_amax <= __builtin_inff();
    return fits ? tensor_scale : kNan;
  }
  TENON_INLINE void store_scale(int64_t row, int index, Scale scale) const {
    const int64_t offset = row * scale_row_stride + index * scale_group_stride;
    if (rule == ScaleRule::Exact) {
      static_cast<float*>(scales)[offset] = scale.value;
    } else {
      static_cast<std::uint8_t*>(scales)[offset] = scale.e8m0;
    }
  }
};

/// What makes the fp32 rows that are quantised.
enum class RowSource : std::uint8_t { Plain, Norm, Activation };

/// Only a Plain source has live_rows, or needs the tensor's amax; its scale is written even if no row is
/// live. The nested problems have `rows` rows and inner_rows = 1, so row r is at (r, 0).
struct QuantizeProblem {
  RowSource source = RowSource::Plain;
  DType dtype = DType::Other;
  int64_t rows = 0;
  int width = 0;  ///< Of the result; even for fp4
  QuantTarget target;

  Rows x;  ///< Plain
  const int* live_rows = nullptr;
  int live_rows_factor = 1;
  NormProblem norm;              ///< Norm; RMSNorm only. norm.out is optional.
  NormProblem second;            ///< Norm; its width is 0 if there is none.
  ActivationProblem activation;  ///< Activation; activation.out is unused.

  TENON_INLINE int64_t live() const {
    return live_rows != nullptr ? clamped<int64_t>(int64_t{*live_rows} * live_rows_factor, 0, rows) : rows;
  }
};

/// Load-time rewrites of bytes: out[i] = byte(i) for i below `size`.
struct RecodeProblem {
  enum class Kind : std::uint8_t { ToFnuz, ToFn, ShuffleScales };
  Kind kind = Kind::ToFnuz;
  std::uint8_t* out = nullptr;
  int64_t size = 0;
  Rows source;
  int rows = 0, columns = 0, padded_columns = 0, interleaved_rows = 0;  ///< ShuffleScales only

  TENON_INLINE std::uint8_t byte(int64_t i) const {
    if (kind == Kind::ShuffleScales) return shuffled_scale(i);
    const std::uint8_t code = source.row<std::uint8_t>(0)[i];
    const bool top = (code & 0x7f) == 0x7f;
    if (kind == Kind::ToFnuz) return top ? 0x80 : code == 0x80 ? 0 : code;
    return top ? code - 1 : code == 0x80 ? 0x7f : code;
  }

 private:
  TENON_INLINE std::uint8_t shuffled_scale(int64_t i) const {
    const int64_t band = int64_t{32} * padded_columns;
    int64_t row = i / band * 32 + i % 2 * 16 + i / 4 % 16;
    const int64_t column = i % band / 256 * 8 + i / 2 % 2 * 4 + i / 64 % 4;
    if (row >= rows || column >= columns) return 127;
    if (interleaved_rows != 0) {
      const int64_t within = row % interleaved_rows;
      row += within / 32 * 16 + within / 16 % 2 * (interleaved_rows / 2) + within % 16 - within;
    }
    return source.row<std::uint8_t>(row)[column];
  }
};

}  // namespace tenon::ops
