// The Widener of gpu/gemm/widen.h on AMD Instinct. There is no arithmetic on pairs of bf16, but one
// instruction makes a float of any byte of a word, so it works in fp32.
#pragma once

#include "gpu/arch/arch.h"
#include "ops/gemm/packed.h"

namespace tenon::gpu {

template <WeightFormat kFormat, class T>
class Widener {
  static constexpr bool kBf16 = std::is_same_v<T, Bf16>;

 public:
  static constexpr uint32_t kOne = kBf16 ? 0x3f80 : 0x3c00;

  Widener() = default;
  TENON_DEVICE Widener(uint32_t scale, uint32_t zero)
      : scale_(kFormat == WeightFormat::Fp4 ? ops::fp4_scale(scale) / 2
               : kBf16                      ? __builtin_bit_cast(float, scale << 16)
                                            : half_to_float(scale)),
        offset_(-scale_ * static_cast<float>(zero)) {}

  TENON_DEVICE uint32_t pair(uint32_t word, int i) const {
    if constexpr (kFormat == WeightFormat::Fp8) {
      const uint32_t halves = widen_fp8(word, i);
      return pack_p_pair<T>(half_to_float(halves & 0xffff) * scale_, half_to_float(halves >> 16) * scale_);
    } else if constexpr (kFormat == WeightFormat::Int8) {
      return pack_p_pair<T>(integer(word, 2 * i), integer(word, 2 * i + 1));
    } else if constexpr (kFormat == WeightFormat::Int4) {
      const uint32_t codes = word >> (i % 2 * 4) & 0x0f0f0f0f;
      return pack_p_pair<T>(integer(codes, i / 2), integer(codes, i / 2 + 2));
    } else {  // A table has twice each magnitude. Its product with a scale is exact in bf16.
      const uint32_t doubled = cdna::perm(0x0c080604, 0x03020100, word >> (i % 2 * 4) & 0x07070707);
      const float low = byte(doubled, i / 2) * scale_, high = byte(doubled, i / 2 + 2) * scale_;
      const uint32_t magnitudes =
          kBf16 ? join_halves(__builtin_bit_cast(uint32_t, low), __builtin_bit_cast(uint32_t, high), 1)
                : pack_pair<T>(low, high);
      return magnitudes | (word << (12 - 4 * i) & 0x80008000U);
    }
  }

 private:
  static TENON_DEVICE float byte(uint32_t word, int index) {
    return static_cast<float>(word >> 8 * index & 0xff);
  }
  /// Exact: a byte and a scale have 19 bits between them.
  TENON_DEVICE float integer(uint32_t word, int index) const {
    return __builtin_fmaf(byte(word, index), scale_, offset_);
  }

  float scale_, offset_;
};

}  // namespace tenon::gpu
