// The Widener of gpu/gemm/widen.h on NVIDIA, which works on both halves of a register at once.
#pragma once

#include "gpu/arch/arch.h"
#include "ops/gemm/packed.h"

namespace tenon::gpu {

template <WeightFormat kFormat, class T>
class Widener {
  static constexpr bool kBf16 = std::is_same_v<T, Bf16>;
  static constexpr uint32_t kBoth = 0x00010001;

 public:
  static constexpr uint32_t kOne = kBf16 ? 0x3f80 : 0x3c00;

  Widener() = default;
  TENON_DEVICE Widener(uint32_t scale, uint32_t zero) : scale_(scale * kBoth) {
    if constexpr (kFormat == WeightFormat::Fp4) {  // Times 2^126 or 2^14, which mends the codes' bias
      scale_ = kBf16 ? scale * (kBoth << 4) + 0x7000 * kBoth : scale * (kBoth << 7);
    } else if constexpr (ops::is_integer(kFormat) && kBf16) {
      scale_ = times(scale_, bf16_power(6));
      offsets_[0] = times(zero * kBoth, bf16_power(127) | kSigns);
    } else {
      offsets_[0] = zero * kBoth + (kUnits | kSigns);
      offsets_[1] = zero * (kBoth << 4) + (kSixteenths | kSigns);
    }
  }

  TENON_DEVICE uint32_t pair(uint32_t word, int i) const { return times(unscaled(word, i), scale_); }

 private:
  // In fp16 the last bit of 1024 is worth 1, so a code put there is added to it. In 64 it is worth 1/16,
  // which serves a code that lies four bits higher.
  static constexpr uint32_t kUnits = 0x6400 * kBoth, kSixteenths = 0x5400 * kBoth;
  static constexpr uint32_t kSigns = 0x8000 * kBoth;

  static TENON_DEVICE uint32_t bf16_power(int exponent) { return (127 + exponent) * (kBoth << 7); }
  static TENON_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    return kBf16 ? ptx::fma_bf16x2(a, b, c) : ptx::fma_f16x2(a, b, c);
  }
  static TENON_DEVICE uint32_t times(uint32_t a, uint32_t b) { return multiply_add(a, b, kSigns); }
  static TENON_DEVICE uint32_t plus(uint32_t a, uint32_t b) { return multiply_add(a, kOne * kBoth, b); }

  /// Those of pair i, in the low byte of each half.
  static TENON_DEVICE uint32_t nibbles(uint32_t word, int i) {
    return word >> (i / 2 * 8) & 0xf * kBoth << (i % 2 * 4);
  }

  /// Exactly code - zero, times the power of two that scale_ was divided by.
  TENON_DEVICE uint32_t unscaled(uint32_t word, int i) const {
    if constexpr (ops::is_integer(kFormat) && kBf16) {
      // As the bits of a bf16, a number below 256 stands for as many times 2^-133.
      if (kFormat == WeightFormat::Int8)
        return multiply_add(ptx::prmt(word, 0, 0x4140 + 0x0202 * i), bf16_power(127), offsets_[0]);
      return multiply_add(nibbles(word, i), bf16_power(127 - i % 2 * 4), offsets_[0]);
    } else if constexpr (kFormat == WeightFormat::Int4) {
      if (i % 2 == 0) return plus(ptx::and_or(word >> 4 * i, 0xf * kBoth, kUnits), offsets_[0]);
      return plus(ptx::and_or(word >> 4 * (i - 1), 0xf0 * kBoth, kSixteenths), offsets_[1]);
    } else if constexpr (kFormat == WeightFormat::Fp4 && kBf16) {
      // One product copies a nibble to the sign and to the foot of the exponent.
      return nibbles(word, i) * (0x1040U >> (i % 2 * 4)) & 0x81c0 * kBoth;
    } else if constexpr (kFormat == WeightFormat::Fp4) {  // Here the two copies would overlap.
      const uint32_t magnitudes = i < 3 ? word << (9 - 4 * i) : word >> 3;
      return ptx::and_or(magnitudes, 0x0e00 * kBoth, word << (12 - 4 * i) & kSigns);
    } else if constexpr (kFormat == WeightFormat::Fp8) {
      return kBf16 ? widen_fp8_to_bf16(word, i) : widen_fp8(word, i);
    } else {
      return plus(ptx::prmt(word, kUnits, 0x5150 + 0x0202 * i), offsets_[0]);
    }
  }

  uint32_t scale_;
  uint32_t offsets_[2];  ///< What takes the zero point off, and kUnits or kSixteenths with it
};

}  // namespace tenon::gpu
