// Words (see product.h) of int8 and fp8 codes. Here the two operands differ: multiply_add takes words of
// tokens, made by from_row, and then words of weights, made by from_weights or store_run.
//
// A sum is held in the bits of a float. It may exceed the true one by an amount that depends on the token
// alone, which `excess` measures and `value` takes off.
#pragma once

#include "cpu/common/product.h"

namespace tenon::cpu {

/// The codes in a vector.
inline constexpr int kCodeRun = 4 * kLanes;

/// Sums are int32, and wrap around.
struct Int8Words {
  using Sums = Bits;
  TENON_INLINE static Floats value(Floats sum, Bits excess) {
    return to_floats(as<Ints>(as<Bits>(sum) - excess));
  }

#ifdef __AVX512VNNI__
  // Four bytes in a word. The instruction takes one side as unsigned, so each weight has 128 added to it.
  static constexpr int kElements = 4;
  static constexpr bool kFused = true, kOffset = true;

  TENON_INLINE static Floats from_row(const Int8* row, int64_t count) {
    return load_bytes<Floats>(row, count);
  }
  TENON_INLINE static void from_weights(Floats* words, Bits run) { words[0] = as<Floats>(run ^ 0x80808080U); }
  TENON_INLINE static Floats multiply_add(Floats tokens, Floats weights, Floats sum) {
    return as<Floats>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(weights), as<__m512i>(tokens)));
  }
#else
  // Two int16 in a word. The instruction that multiplies bytes would saturate.
  static constexpr int kElements = 2;
  static constexpr bool kFused = false, kOffset = false;

  TENON_INLINE static Floats from_row(const Int8* row, int64_t count) {
    return as<Floats>(widen_signed(load_bytes<Halves>(row, count)));
  }
  TENON_INLINE static void from_weights(Floats* words, Bits run) {
    words[0] = as<Floats>(widen_signed(half_of<0>(run)));
    words[1] = as<Floats>(widen_signed(half_of<1>(run)));
  }
  TENON_INLINE static Floats multiply_add(Floats tokens, Floats weights, Floats sum) {
#if defined(__AVX512F__)
    const Bits pairs = as<Bits>(_mm512_madd_epi16(as<__m512i>(tokens), as<__m512i>(weights)));
#elif defined(__AVX2__)
    const Bits pairs = as<Bits>(_mm256_madd_epi16(as<__m256i>(tokens), as<__m256i>(weights)));
#else
    const Bits products = as<Bits>(as<Shorts>(tokens) * as<Shorts>(weights));
    const Bits pairs = as<Bits>((as<Ints>(products << 16) >> 16) + (as<Ints>(products) >> 16));
#endif
    return as<Floats>(as<Bits>(sum) + pairs);
  }
#endif
};

/// Moves fp8 codes, each widened as a signed byte, into the fields of fp16 numbers. That divides them by 2^8,
/// or in e4m3fnuz by 2^7.
template <class Fp8>
TENON_INLINE Bits fp8_as_f16(Shorts codes) {
  // The sign lands in the top two bits, the lower of which must be set for NaN alone. In e4m3fn, only a NaN
  // carries into that bit.
  using Codes = uint16_t __attribute__((vector_size(4 * kLanes)));
  const Codes moved = as<Codes>(codes) << 7;
  return as<Bits>(std::is_same_v<Fp8, E4m3fnuz> ? (moved & 0xBFFF) | as<Codes>(moved == 0xC000)
                                                : moved ^ ((moved + 0x80) & 0x4000));
}

/// fp8 widens exactly to the words of bf16. A weight is left divided by kUnit, as it is when moved into the
/// fields of an fp16, and a token is multiplied by it.
template <class Fp8>
struct Fp8Words {
  using Sums = Floats;
  using Wide = WordsOf<Bf16>;
  static constexpr int kElements = Wide::kElements;
  static constexpr bool kFused = true, kOffset = false;

  TENON_INLINE static Floats value(Floats sum, Bits /*excess*/) { return sum; }
  TENON_INLINE static Floats from_row(const Fp8* row, int64_t count) {
    Floats values[2], words[2];
    decode_pair(values, load_bytes<Halves>(row, smaller<int64_t>(count, kElements * kLanes)));
    for (Floats& value : values) value *= kUnit * kUnit;
    pack_pair(words, values);
    return words[0];
  }
  TENON_INLINE static void from_weights(Floats* words, Bits run) {
    Floats values[2];
    decode_pair(values, half_of<0>(run));
    pack_pair(words, values);
    decode_pair(values, half_of<1>(run));
    pack_pair(words + 2 / kElements, values);
  }
  TENON_INLINE static Floats multiply_add(Floats tokens, Floats weights, Floats sum) {
    return Wide::multiply_add(tokens, weights, sum);
  }

 private:
  static constexpr bool kFnuz = std::is_same_v<Fp8, E4m3fnuz>;
  static constexpr float kUnit = kFnuz ? 0x1p7F : 0x1p8F;

  /// Two vectors of codes, divided by kUnit.
  TENON_INLINE static void decode_pair(Floats (&values)[2], Halves stored) {
    const Bits f16 = fp8_as_f16<Fp8>(widen_signed(stored));
    values[0] = decode(half_of<0>(f16), F16{});
    values[1] = decode(half_of<1>(f16), F16{});
  }
  TENON_INLINE static void pack_pair(Floats* words, const Floats (&values)[2]) {
#ifdef __AVX512BF16__
    words[0] = as<Floats>(_mm512_cvtne2ps_pbh(values[1], values[0]));
#else
    words[0] = values[0];
    words[1] = values[1];
#endif
  }
};

template <class T>
struct CodeWords : std::conditional_t<std::is_same_v<T, Int8>, Int8Words, Fp8Words<T>> {
  /// Of words, for a run of codes
  static constexpr int kVectors = 4 / CodeWords::kElements;

  TENON_INLINE static void store_run(float* target, Bits run, T /*type*/) {
    Floats words[kVectors];
    CodeWords::from_weights(words, run);
    TENON_UNROLL
    for (int v = 0; v < kVectors; ++v) store(target + v * kLanes, words[v]);
  }

  /// Lane by lane, the sums of `count` vectors of token words, `stride` words apart, with weights of zero.
  static Bits excess(const float* words, int64_t count, int64_t stride) {
    Floats zero[kVectors], sum{};
    CodeWords::from_weights(zero, Bits{});
    for (int64_t i = 0; CodeWords::kOffset && i < count; ++i) {
      sum = CodeWords::multiply_add(load(words + i * stride), zero[0], sum);
    }
    return as<Bits>(sum);
  }
};

}  // namespace tenon::cpu
