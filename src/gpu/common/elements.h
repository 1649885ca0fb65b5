// Moving and converting elements, mostly eight at a time.
#pragma once

#include <type_traits>

#include "gpu/common/lanes.h"

namespace tenon::gpu {

inline constexpr float kLog2E = 1.44269504F;

struct Floats {
  float v[8];
};

TENON_DEVICE Floats scaled(Floats x, float factor) {
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) x.v[e] *= factor;
  return x;
}

/// Ignores NaN.
TENON_DEVICE float largest_magnitude(const Floats& x) {
  float largest = 0;
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) largest = fmaxf(largest, fabsf(x.v[e]));
  return largest;
}

/// The largest of `amax` and x's magnitudes, or NaN if any is.
TENON_DEVICE float amax_of(const Floats& x, float amax = 0) {
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) amax = larger_magnitude(amax, fabsf(x.v[e]));
  return amax;
}

TENON_DEVICE Floats infinity_to_nan(Floats x) {
  TENON_UNROLL
  for (float& value : x.v) value += 0 * value;
  return x;
}

/// What RMSNorm multiplies by, for `width` elements whose squares add up to `squares`.
TENON_DEVICE float rms_scale(float squares, int width, float eps) {
  const float variance = squares * (1.0F / static_cast<float>(width)) + eps;
  return variance == 0 ? 0 : rsqrtf(variance);
}

template <class T>
TENON_DEVICE FloatPair unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return {__builtin_bit_cast(float, pair << 16), __builtin_bit_cast(float, pair & 0xffff0000U)};
  } else {
    return {half_to_float(pair & 0xffff), half_to_float(pair >> 16)};
  }
}

template <class T>
TENON_DEVICE float to_float(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return unpack_pair<T>(value.bits).low;
  }
}

template <class T>
TENON_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, Fp8>) {
    return {static_cast<std::uint8_t>(narrow_fp8(value, 0))};
  } else {
    return {static_cast<std::uint16_t>(pack_pair<T>(value, 0))};
  }
}

template <class T>
TENON_DEVICE Floats to_floats(const Raw<T>& raw) {
  if constexpr (std::is_same_v<T, float>) {
    return __builtin_bit_cast(Floats, raw);
  } else {
    Floats floats;
    TENON_UNROLL
    for (int w = 0; w < 4; ++w) {
      const FloatPair pair = unpack_pair<T>(raw.word[w]);
      floats.v[2 * w] = pair.low;
      floats.v[2 * w + 1] = pair.high;
    }
    return floats;
  }
}

/// The byte of an int8 code: rounded to nearest even and saturated, and 0 for NaN.
TENON_DEVICE uint32_t narrow_int8(float value) {
  const float code = __builtin_isnan(value) != 0 ? 0 : rintf(clamped(value, -127.0F, 127.0F));
  return static_cast<uint32_t>(static_cast<int>(code)) & 0xff;
}

/// Two codes of int8 or fp8, in the low half of a word.
template <class T>
TENON_DEVICE uint32_t narrow_pair(float low, float high) {
  return std::is_same_v<T, I8> ? narrow_int8(low) | narrow_int8(high) << 8 : narrow_fp8(low, high);
}

template <class T>
TENON_DEVICE Raw<T> from_floats(const Floats& floats) {
  Raw<T> raw{};
  TENON_UNROLL
  for (int e = 0; e < 8; e += 2) {
    if constexpr (std::is_same_v<T, float>) {
      raw.word[e] = __builtin_bit_cast(uint32_t, floats.v[e]);
      raw.word[e + 1] = __builtin_bit_cast(uint32_t, floats.v[e + 1]);
    } else if constexpr (sizeof(T) == 1) {
      raw.word[e / 4] |= narrow_pair<T>(floats.v[e], floats.v[e + 1]) << (e % 4 * 8);
    } else {
      raw.word[e / 2] = pack_pair<T>(floats.v[e], floats.v[e + 1]);
    }
  }
  return raw;
}

/// Sixteen values, times the inverse of their scale, as int8 or fp8.
template <class Code>
TENON_DEVICE Pack chunk_of_codes(const Floats& low, const Floats& high, float inverse) {
  const Raw<Code> first = from_floats<Code>(scaled(low, inverse)),
                  second = from_floats<Code>(scaled(high, inverse));
  return {first.word[0], first.word[1], second.word[0], second.word[1]};
}

/// Element e of a pack; e must be known at compile time, or the pack leaves its registers.
template <class T>
TENON_DEVICE T element(const Raw<T>& raw, int e) {
  constexpr int kPerWord = 4 / sizeof(T);
  if constexpr (std::is_same_v<T, float>) {
    return __builtin_bit_cast(float, raw.word[e]);
  } else {
    return {static_cast<decltype(T::bits)>(raw.word[e / kPerWord] >> (e % kPerWord * 8 * sizeof(T)))};
  }
}

/// The first `count` of eight elements, one access each; the rest are zero.
template <class T>
TENON_DEVICE Raw<T> gather(const T* source, int count, int64_t stride = 1) {
  constexpr int kPerWord = 4 / sizeof(T);
  Raw<T> raw{};
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) {
    if (e >= count) continue;
    if constexpr (std::is_same_v<T, float>) {
      raw.word[e] = __builtin_bit_cast(uint32_t, source[e * stride]);
    } else {
      raw.word[e / kPerWord] |= uint32_t{source[e * stride].bits} << (e % kPerWord * 8 * sizeof(T));
    }
  }
  return raw;
}

// In load, stream and store, `count` is the number of elements left in the row: any integer. `aligned`
// promises that it is a multiple of 8, and that the address is aligned for one wide access.

template <class T>
TENON_DEVICE Raw<T> load(const T* source, int count, bool aligned) {
  if (!aligned) return gather(source, count);
  Raw<T> raw{};
  if (count > 0) raw = *reinterpret_cast<const Raw<T>*>(source);
  return raw;
}

/// `load`, for data that is read once.
template <class T>
TENON_DEVICE Raw<T> stream(const T* source, int count, bool aligned) {
  if (!aligned) return gather(source, count);
  Raw<T> raw{};
  if (count > 0) raw = load_once(reinterpret_cast<const Raw<T>*>(source));
  return raw;
}

template <class T>
TENON_DEVICE void scatter(T* target, const Raw<T>& raw, int count, int64_t stride = 1) {
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) {
    if (e < count) target[e * stride] = element<T>(raw, e);
  }
}

template <class T>
TENON_DEVICE void store(T* target, const Raw<T>& raw, int count, bool aligned) {
  if (!aligned) {
    scatter(target, raw, count);
  } else if (count > 0) {
    *reinterpret_cast<Raw<T>*>(target) = raw;
  }
}

/// Like `load`, or `stream` if kOnce, for a chunk: 16 bytes of elements.
template <bool kOnce, class T>
TENON_DEVICE Pack load_chunk(const T* source, int count, bool aligned) {
  if constexpr (sizeof(T) == 1) {
    if (!aligned) {
      const Raw<T> low = gather(source, count);
      const Raw<T> high = gather(source + 8, count - 8);
      return {low.word[0], low.word[1], high.word[0], high.word[1]};
    }
  }
  const auto* words = reinterpret_cast<const F16*>(source);
  return kOnce ? stream(words, count, aligned) : load(words, count, aligned);
}

/// The two fp8 bytes in half `half` of a word as T.
template <class T>
TENON_DEVICE uint32_t widen_pair(uint32_t word, int half) {
  return std::is_same_v<T, Bf16> ? widen_fp8_to_bf16(word, half) : widen_fp8(word, half);
}

/// Eight fp8 elements as T. 16-bit ones stay as they are.
template <class T = F16>
TENON_DEVICE Pack widen(const Raw<Fp8>& raw) {
  return {widen_pair<T>(raw.word[0], 0), widen_pair<T>(raw.word[0], 1), widen_pair<T>(raw.word[1], 0),
          widen_pair<T>(raw.word[1], 1)};
}
template <class T = F16>
TENON_DEVICE Pack widen(const Pack& raw) {
  return raw;
}
/// The same for the first or second eight elements of a chunk.
template <class T>
TENON_DEVICE Pack widen_part(const Pack& chunk, int part) {
  return sizeof(T) == 2 ? chunk : widen(Raw<Fp8>{chunk.word[2 * part], chunk.word[2 * part + 1]});
}

// For bf16 or fp16 elements whose type is known only at run time.
TENON_DEVICE Floats to_floats(DType type, const Pack& raw) {
  return type == DType::BF16 ? to_floats<Bf16>(raw) : to_floats<F16>(raw);
}
TENON_DEVICE Pack from_floats(DType type, const Floats& floats) {
  return type == DType::BF16 ? from_floats<Bf16>(floats) : from_floats<F16>(floats);
}

// For a bf16, fp16 or fp32 tensor whose type is known only at run time. Converting waits for the load, so the
// two can be taken apart.
TENON_DEVICE uint32_t load_bits(DType type, const void* data, int64_t index) {
  return type == DType::F32 ? static_cast<const uint32_t*>(data)[index]
                            : static_cast<const std::uint16_t*>(data)[index];
}
TENON_DEVICE float from_bits(DType type, uint32_t bits) {
  return type == DType::F16 ? unpack_pair<F16>(bits).low
                            : __builtin_bit_cast(float, bits << (type == DType::BF16 ? 16 : 0));
}
TENON_DEVICE float load_as(DType type, const void* data, int64_t index) {
  return from_bits(type, load_bits(type, data, index));
}

TENON_DEVICE void store_as(DType type, void* data, int64_t index, float value) {
  if (type == DType::F32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        type == DType::BF16 ? from_float<Bf16>(value).bits : from_float<F16>(value).bits;
  }
}

/// `with_float_type`, in a kernel.
template <class Body>
TENON_DEVICE void with_stored_type(DType type, Body body) {
  if (type == DType::F32) return body(float{});
  type == DType::BF16 ? body(Bf16{}) : body(F16{});
}

/// Calls `body` with a value of the 16-bit element type that `type` names.
template <class Body>
void with_16_bit_type(DType type, Body body) {
  type == DType::BF16 ? body(Bf16{}) : body(F16{});
}

template <class Body>
void with_float_type(DType type, Body body) {
  type == DType::F32 ? body(float{}) : with_16_bit_type(type, body);
}

/// Calls body<value>(), for a `value` that is one of kValues.
template <int... kValues, class Body>
void with_value(int value, Body body) {
  ((value == kValues ? body.template operator()<kValues>() : void()), ...);
}

}  // namespace tenon::gpu
