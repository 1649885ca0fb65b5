// Vectors of 32-bit lanes, as wide as the module's instruction set. They are the compiler's own vector types,
// so arithmetic, comparison and `mask ? a : b` need no wrapper; intrinsics fill in the rest.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/views.h"

#ifdef __AVX2__
// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

/// Unrolls a loop over an array of vectors, which lets the array live in registers.
#define TENON_UNROLL _Pragma("GCC unroll 16")

namespace tenon::cpu {

using ops::ceil_div;
using ops::larger;
using ops::smaller;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint8_t;

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

inline constexpr int kCacheLine = 64;
inline constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class To, class From>
TENON_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
TENON_INLINE constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Reads the first `bytes` of a vector, or all of it if that is fewer. The rest is zero and is not touched.
template <class V>
TENON_INLINE V load_bytes(const void* source, int64_t bytes = sizeof(V)) {
  if (bytes >= int64_t{sizeof(V)}) [[likely]] {
    V whole;
    std::memcpy(&whole, source, sizeof(V));
    return whole;
  }
#ifdef __AVX512F__
  const std::uint64_t mask = (std::uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return as<V>(_mm512_maskz_loadu_epi8(mask, source));
  if constexpr (sizeof(V) == 32) return as<V>(_mm256_maskz_loadu_epi8(mask, source));
  if constexpr (sizeof(V) == 16) return as<V>(_mm_maskz_loadu_epi8(mask, source));
#endif
  V part{};
  std::memcpy(&part, source, bytes);
  return part;
}

template <class V>
TENON_INLINE void store_bytes(void* target, V value, int64_t bytes = sizeof(V)) {
  if (bytes >= int64_t{sizeof(V)}) [[likely]] {
    std::memcpy(target, &value, sizeof(V));
    return;
  }
#ifdef __AVX512F__
  const std::uint64_t mask = (std::uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(target, mask, as<__m512i>(value));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(target, mask, as<__m256i>(value));
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(target, mask, as<__m128i>(value));
#endif
  const V part = value;  // Taking the address of `value` itself would keep it in memory on both paths.
  std::memcpy(target, &part, bytes);
}

inline constexpr int64_t kChunkBytes = 16;

/// Joins chunks that lie `stride` bytes apart. Those from `chunks` on are zero and are not touched.
TENON_INLINE Bits load_chunks(const void* first, int64_t stride, int64_t chunks) {
  using Chunk = long long __attribute__((vector_size(kChunkBytes)));
  const auto chunk = [&](int i) __attribute__((always_inline)) {
    return i < chunks ? load_bytes<Chunk>(static_cast<const char*>(first) + i * stride) : Chunk{};
  };
#if defined(__AVX512F__)
  const __m512i low = _mm512_castsi256_si512(_mm256_set_m128i(chunk(1), chunk(0)));
  return as<Bits>(_mm512_inserti64x4(low, _mm256_set_m128i(chunk(3), chunk(2)), 1));
#elif defined(__AVX2__)
  return as<Bits>(_mm256_set_m128i(chunk(1), chunk(0)));
#else
  return as<Bits>(chunk(0));
#endif
}

// max and min return b if either argument is NaN.
#if defined(__AVX512F__)
TENON_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
TENON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TENON_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TENON_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TENON_INLINE Bits widen(Halves x) { return as<Bits>(_mm512_cvtepu16_epi32(as<__m256i>(x))); }
TENON_INLINE Halves widen_to_halves(Bytes x) { return as<Halves>(_mm256_cvtepu8_epi16(as<__m128i>(x))); }
#elif defined(__AVX2__)
TENON_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
TENON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TENON_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TENON_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TENON_INLINE Bits widen(Halves x) { return as<Bits>(_mm256_cvtepu16_epi32(as<__m128i>(x))); }
TENON_INLINE Halves widen_to_halves(Bytes x) {
  return as<Halves>(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(as<long long>(x))));
}
#else
TENON_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
TENON_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
TENON_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
TENON_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
TENON_INLINE Bits widen(Halves x) { return __builtin_convertvector(x, Bits); }
TENON_INLINE Halves widen_to_halves(Bytes x) { return __builtin_convertvector(x, Halves); }
#endif

/// Each lane must fit 16 bits.
TENON_INLINE Halves narrow(Bits x) {
#if defined(__AVX512F__)
  return as<Halves>(_mm512_cvtepi32_epi16(as<__m512i>(x)));
#elif defined(__AVX2__)
  const auto lanes = as<__m256i>(x);
  return as<Halves>(_mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

inline constexpr uint32_t kSignBit = 0x80000000U;

TENON_INLINE Floats abs(Floats x) { return as<Floats>(as<Bits>(x) & ~kSignBit); }
TENON_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

using EveryLane = std::make_integer_sequence<int, kLanes>;

/// The first (0) or second (1) half of a vector's bytes.
template <int kWhich>
TENON_INLINE Halves half_of(Bits x) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return as<Halves>(__builtin_shufflevector(x, x, (kWhich * kLanes / 2 + kLane)...));
  }(std::make_integer_sequence<int, kLanes / 2>{});
}

/// Each byte, taken as signed.
TENON_INLINE Shorts widen_signed(Halves bytes) {
#if defined(__AVX512F__)
  return as<Shorts>(_mm512_cvtepi8_epi16(as<__m256i>(bytes)));
#elif defined(__AVX2__)
  return as<Shorts>(_mm256_cvtepi8_epi16(as<__m128i>(bytes)));
#else
  using Signed = std::int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(as<Signed>(bytes), Shorts);
#endif
}

/// 0, 1, 2, ...
TENON_INLINE Ints lane_indices() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Ints{kLane...}; }(EveryLane{});
}

/// Zeroes the lanes from `count` on.
TENON_INLINE Floats keep_first(Floats x, int64_t count) {
  return count >= kLanes ? x : (lane_indices() < static_cast<int>(count) ? x : Floats{});
}

/// Lane l of the result is lane l ^ kBit of x.
template <int kBit>
TENON_INLINE Floats swap_lanes(Floats x) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(x, x, (kLane ^ kBit)...);
  }(EveryLane{});
}

template <int kBit = kLanes / 2>
TENON_INLINE float sum_lanes(Floats x) {
  if constexpr (kBit == 0) {
    return x[0];
  } else {
    return sum_lanes<kBit / 2>(x + swap_lanes<kBit>(x));
  }
}

template <int kBit = kLanes / 2>
TENON_INLINE float max_lanes(Floats x) {
  if constexpr (kBit == 0) {
    return x[0];
  } else {
    return max_lanes<kBit / 2>(max(x, swap_lanes<kBit>(x)));
  }
}

/// Trades a's lanes that have kBit set for b's lanes that do not: one step of a transposition.
template <int kBit, class V, int... kLane>
TENON_INLINE void exchange(V& a, V& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  const V low = __builtin_shufflevector(a, b, ((kLane & kBit) != 0 ? kLanes + kLane - kBit : kLane)...);
  b = __builtin_shufflevector(a, b, ((kLane & kBit) != 0 ? kLanes + kLane : kLane + kBit)...);
  a = low;
}

template <int kBit = kLanes / 2>
TENON_INLINE void transpose(Floats (&rows)[kLanes]) {
  TENON_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kBit) == 0) exchange<kBit>(rows[i], rows[i + kBit], EveryLane{});
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(rows);
}

/// Lane i of the result is the sum of rows[i], which is overwritten.
template <int kBit = kLanes / 2, class V>
TENON_INLINE V sum_each(V (&rows)[kLanes]) {
  TENON_UNROLL
  for (int i = 0; i < kBit; ++i) {
    exchange<kBit>(rows[i], rows[i + kBit], EveryLane{});
    rows[i] += rows[i + kBit];
  }
  if constexpr (kBit > 1) {
    return sum_each<kBit / 2>(rows);
  } else {
    return rows[0];
  }
}

}  // namespace tenon::cpu
