// The stored types, and loads and stores that convert them from and to fp32. Rounding is to nearest even.
// `count` is how many elements are left in the row: lanes past it load as zero and are not stored.
#pragma once

#include <type_traits>

#include "cpu/common/simd.h"

namespace tenon::cpu {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};
enum class E4m3fn : uint8_t {};    ///< Bias 7, with NaN at both signs of 0x7F
enum class E4m3fnuz : uint8_t {};  ///< Bias 8, with NaN in place of -0
enum class Int8 : uint8_t {};
enum class E2m1x2 : uint8_t {};  ///< Two fp4 numbers, the first in the low nibble

/// The magnitude of a float narrower than fp32. Infinity, NaN and overflow are left to the caller.
template <int kMantissa, int kBias>
struct SmallFloat {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  static constexpr float kLeastNormal = 1.0F / (1 << (kBias - 1));
  /// Floats from this one on are spaced like the subnormals, so adding it rounds to them.
  static constexpr float kSubnormalBase = kLeastNormal * (1 << kDropped);

  TENON_INLINE static Floats decode(Bits code) {
    const Floats subnormal = to_floats(as<Ints>(code)) * (kLeastNormal / (1 << kMantissa));
    return as<Ints>(code) < (1 << kMantissa) ? subnormal : as<Floats>((code << kDropped) + kRebias);
  }
  TENON_INLINE static Bits encode(Floats magnitude) {
    const Bits bits = as<Bits>(magnitude) - kRebias;
    const Bits normal = (bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
    const Bits subnormal = as<Bits>(magnitude + kSubnormalBase) - as<uint32_t>(kSubnormalBase);
    return magnitude < kLeastNormal ? subnormal : normal;
  }
};

TENON_INLINE Ints is_nan(Floats x) { return as<Ints>(abs(x)) > as<int>(kInfinity); }

TENON_INLINE Floats decode(Halves code, Bf16 /*type*/) { return as<Floats>(widen(code) << 16); }
TENON_INLINE Halves encode(Floats x, Bf16 /*type*/) {
#ifdef __AVX512BF16__
  // The instruction takes subnormal numbers as zero.
  constexpr int kSubnormal = 0x20;
  if (_mm512_fpclass_ps_mask(x, kSubnormal) == 0) [[likely]]
    return as<Halves>(_mm512_cvtneps_pbh(x));
#endif
  const Bits bits = as<Bits>(x);
  return narrow((is_nan(x) ? bits | 0x400000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

#if defined(__AVX512F__)
TENON_INLINE Floats decode(Halves code, F16 /*type*/) { return _mm512_cvtph_ps(as<__m256i>(code)); }
TENON_INLINE Halves encode(Floats x, F16 /*type*/) {
  return as<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
TENON_INLINE Floats decode(Halves code, F16 /*type*/) { return _mm256_cvtph_ps(as<__m128i>(code)); }
TENON_INLINE Halves encode(Floats x, F16 /*type*/) {
  return as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
TENON_INLINE Floats decode(Halves code, F16 /*type*/) {
  const Bits bits = widen(code);
  const Bits magnitude = as<Bits>(SmallFloat<10, 15>::decode(bits & 0x7FFF));
  const Bits special = as<Bits>((bits & 0x7C00) == 0x7C00) & as<uint32_t>(kInfinity);
  return as<Floats>(magnitude | special | ((bits << 16) & kSignBit));
}
TENON_INLINE Halves encode(Floats x, F16 /*type*/) {
  const Bits magnitude = SmallFloat<10, 15>::encode(min(abs(x), splat(65536)));  // 2^16 encodes as infinity.
  const Bits nan = as<Bits>(is_nan(x)) & 0x200;
  return __builtin_convertvector(magnitude | nan | ((as<Bits>(x) & kSignBit) >> 16), Halves);
}
#endif

/// For an x that the type holds exactly.
TENON_INLINE Halves encode_exact(Floats x, Bf16 /*type*/) { return narrow(as<Bits>(x) >> 16); }
TENON_INLINE Halves encode_exact(Floats x, F16 type) { return encode(x, type); }

/// Moved into the fields of an fp16, an fp8 number differs from it by the bias alone, subnormals included.
template <class Fp8>
TENON_INLINE Floats decode(Bytes stored, Fp8 /*type*/) {
  constexpr bool kFnuz = std::is_same_v<Fp8, E4m3fnuz>;
  const Halves code = widen_to_halves(stored);
  const Halves nan = as<Halves>(kFnuz ? code == 0x80 : (code & 0x7F) == 0x7F);
  return decode(((code + (code & 0x80)) << 7) | nan, F16{}) * (kFnuz ? 0x1p7F : 0x1p8F);
}
/// Saturates.
template <class Fp8>
  requires(sizeof(Fp8) == 1)
TENON_INLINE Bytes encode(Floats x, Fp8 /*type*/) {
  constexpr bool kFnuz = std::is_same_v<Fp8, E4m3fnuz>;
  constexpr float kMost = ops::fp8_max(kFnuz ? DType::E4M3FNUZ : DType::E4M3FN);
  const Bits magnitude = SmallFloat<3, (kFnuz ? 8 : 7)>::encode(min(abs(x), splat(kMost)));
  Bits code = magnitude | ((as<Bits>(x) & kSignBit) >> 24);
  if constexpr (kFnuz) code = magnitude == 0 ? magnitude : code;
  return __builtin_convertvector(narrow(is_nan(x) ? Bits{} + (kFnuz ? 0x80 : 0x7F) : code), Bytes);
}

/// Saturates at +-127. NaN gives 0.
TENON_INLINE Bytes encode(Floats x, Int8 /*type*/) {
  constexpr float kRound = 0x1.8p23F;  // Adding this leaves the nearest integer in the low bits.
  const Floats limited = is_nan(x) ? Floats{} : max(min(x, splat(127)), splat(-127));
  return __builtin_convertvector(narrow(as<Bits>(limited + kRound) & 0xFF), Bytes);
}

/// One fp4 code in each lane, as ops::to_e2m1 and ops::from_e2m1.
TENON_INLINE Bits to_e2m1(Floats x) {
  return SmallFloat<1, 1>::encode(min(max(abs(x), Floats{}), splat(6))) | (as<Bits>(x < 0) & 8);
}
TENON_INLINE Floats from_e2m1(Bits code) {
  return as<Floats>(as<Bits>(SmallFloat<1, 1>::decode(code & 7)) | (code & 8) << 28);
}

template <class T>
TENON_INLINE Floats load(const T* source, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return load_bytes<Floats>(source, 4 * count);
  } else {
    using Stored = std::conditional_t<sizeof(T) == 2, Halves, Bytes>;
    return decode(load_bytes<Stored>(source, int64_t{sizeof(T)} * count), T{});
  }
}
template <class T>
TENON_INLINE void store(T* target, Floats x, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    store_bytes(target, x, 4 * count);
  } else {
    store_bytes(target, encode(x, T{}), int64_t{sizeof(T)} * count);
  }
}

/// What storing x as T and loading it again gives.
template <class T>
TENON_INLINE Floats rounded(Floats x) {
  if constexpr (sizeof(T) == 4) {
    return x;
  } else {
    return decode(encode(x, T{}), T{});
  }
}

/// Calls body(T{}) with the T that stores `type`, which is bf16 or fp16.
template <class F>
void with_16_bit_type(DType type, const F& body) {
  type == DType::BF16 ? body(Bf16{}) : body(F16{});
}
/// The same for bf16, fp16 or fp32.
template <class F>
void with_float_type(DType type, const F& body) {
  type == DType::F32 ? body(float{}) : with_16_bit_type(type, body);
}

/// The same for either flavour of fp8.
template <class F>
void with_fp8_type(DType type, const F& body) {
  type == DType::E4M3FN ? body(E4m3fn{}) : body(E4m3fnuz{});
}

/// The same for int8 or fp8.
template <class F>
void with_8_bit_type(DType type, const F& body) {
  type == DType::I8 ? body(Int8{}) : with_fp8_type(type, body);
}

/// Where element `index` of an array of `type` is.
TENON_INLINE void* element(void* base, DType type, int64_t index) {
  return static_cast<char*>(base) + index * size_of(type);
}
TENON_INLINE const void* element(const void* base, DType type, int64_t index) {
  return static_cast<const char*>(base) + index * size_of(type);
}

/// Whole rows of any float type, fp8 included, for code outside the inner loops. The fp32 side is padded to
/// whole vectors. Writing multiplies by `factor` first, and saturates fp8.
void read_row(float* target, const void* source, DType type, int count);
void write_row(void* target, DType type, const float* source, int count, float factor = 1);

}  // namespace tenon::cpu
