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
  TENON_DEVICE Widener(uint32_t scale, uint32_t zero) {
    if constexpr (kFormat == WeightFormat::Fp4) {  // Times 2^126 or 2^14, which mends the codes' bias
      scale_ = kBf16 ? scale * (kBoth << 4) + 0x7000 * kBoth : scale * (kBoth << 7);
    } else {
      scale_ = scale * kBoth;
    }
    if constexpr (kFormat == WeightFormat::Int8 && kBf16) {
      offsets_[0] = offsets_[1] = zero + kFloatUnits;
    } else {
      offsets_[0] = zero * kBoth + (kUnits | kSigns);
      offsets_[1] = zero * (kBoth << 4) + (kSixteenths | kSigns);
    }
  }

  TENON_DEVICE uint32_t pair(uint32_t word, int i) const { return times(unscaled(word, i), scale_); }

 private:
  // Numbers whose last bit is worth 1, so that a code put there is added to them: 128 or 1024, and 2^23. In
  // fp16's 64 it is worth 1/16, which serves a code that lies four bits higher.
  static constexpr uint32_t kUnits = (kBf16 ? 0x4300 : 0x6400) * kBoth, kFloatUnits = 0x4b000000;
  static constexpr uint32_t kSixteenths = 0x5400 * kBoth;
  static constexpr uint32_t kSigns = 0x8000 * kBoth;

  static TENON_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    return kBf16 ? ptx::fma_bf16x2(a, b, c) : ptx::fma_f16x2(a, b, c);
  }
  static TENON_DEVICE uint32_t times(uint32_t a, uint32_t b) { return multiply_add(a, b, kSigns); }
  static TENON_DEVICE uint32_t plus(uint32_t a, uint32_t b) { return multiply_add(a, kOne * kBoth, b); }

  /// Exactly code - zero, or for fp4 a power of two times that.
  TENON_DEVICE uint32_t unscaled(uint32_t word, int i) const {
    if constexpr (kFormat == WeightFormat::Int4) {
      if (kBf16 || i % 2 == 0) return plus(ptx::and_or(word >> 4 * i, 0xf * kBoth, kUnits), offsets_[0]);
      return plus(ptx::and_or(word >> 4 * (i - 1), 0xf0 * kBoth, kSixteenths), offsets_[1]);
    } else if constexpr (kFormat == WeightFormat::Fp4 && kBf16) {
      // One product copies a nibble to the sign and to the foot of the exponent.
      const uint32_t nibbles = word >> (i / 2 * 8) & 0xf * kBoth << (i % 2 * 4);
      return nibbles * (0x1040U >> (i % 2 * 4)) & 0x81c0 * kBoth;
    } else if constexpr (kFormat == WeightFormat::Fp4) {  // Here the two copies would overlap.
      const uint32_t magnitudes = i < 3 ? word << (9 - 4 * i) : word >> 3;
      return ptx::and_or(magnitudes, 0x0e00 * kBoth, word << (12 - 4 * i) & kSigns);
    } else if constexpr (kFormat == WeightFormat::Fp8) {
      return kBf16 ? widen_fp8_to_bf16(word, i) : widen_fp8(word, i);
    } else if constexpr (kBf16) {  // Its mantissa is too short for a byte.
      const auto element = [&](int byte) {
        const auto code = __builtin_bit_cast(float, ptx::prmt(word, kFloatUnits, 0x7440 + byte));
        return __builtin_bit_cast(uint32_t, code - __builtin_bit_cast(float, offsets_[0]));
      };
      return join_halves(element(2 * i), element(2 * i + 1), 1);
    } else {
      return plus(ptx::prmt(word, kUnits, 0x5150 + 0x0202 * i), offsets_[0]);
    }
  }

  uint32_t scale_;
  uint32_t offsets_[2];  ///< What takes kUnits or kSixteenths off again, and the zero point with it
};

}  // namespace tenon::gpu
