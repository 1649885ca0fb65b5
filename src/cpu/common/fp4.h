// Widening MXFP4 in registers. A group is 32 codes with one e8m0 scale, and fills one chunk of 16 bytes.
#pragma once

#include <array>

#include "cpu/common/convert.h"
#include "ops/quant/problem.h"

namespace tenon::cpu {

inline constexpr int kFp4Group = 32;
inline constexpr int kVectorGroups = sizeof(Bits) / kChunkBytes;

/// What each scale byte stands for.
inline constexpr std::array<float, 256> kE8m0 = [] {
  std::array<float, 256> values{};
  for (int byte = 0; byte < 256; ++byte) values[byte] = ops::from_e8m0(static_cast<uint8_t>(byte));
  return values;
}();

using Octets = uint8_t __attribute__((vector_size(sizeof(Bits))));

/// Within each chunk, alternates the bytes of the first (0) or second (1) halves of a and b.
template <int kWhich>
TENON_INLINE Octets zip(Octets a, Octets b) {
  return [&]<int... kByte>(std::integer_sequence<int, kByte...>) {
    return __builtin_shufflevector(
        a, b, (kByte / 16 * 16 + 8 * kWhich + kByte % 16 / 2 + kByte % 2 * 4 * kLanes)...);
  }(std::make_integer_sequence<int, 4 * kLanes>{});
}

/// The low (0) or high (1) byte of each code's value as a bf16.
template <int kWhich>
TENON_INLINE Octets bf16_byte(Octets codes) {
#ifdef __AVX2__
  const __m128i table = kWhich == 0
                            ? _mm_set1_epi64x(static_cast<long long>(0xC0804000C0800000))
                            : _mm_set_epi64x(static_cast<long long>(0xC0C0C0C0BFBFBF80), 0x404040403F3F3F00);
#ifdef __AVX512F__
  return as<Octets>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), as<__m512i>(codes)));
#else
  return as<Octets>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), as<__m256i>(codes)));
#endif
#else
  if constexpr (kWhich == 0) return as<Octets>(as<Bits>(codes & 3) << 6) & ~as<Octets>((codes & 6) == 0);
  const Octets magnitude = (0x40 + as<Octets>((codes & 4) == 0)) & ~as<Octets>((codes & 7) == 0);
  return magnitude | as<Octets>(as<Bits>(codes & 8) << 4);
#endif
}

/// Widens a group in each chunk to bf16, unscaled. That chunk of runs[j] gets its elements 8j ... 8j + 7.
TENON_INLINE void widen_fp4(Bits (&runs)[4], Bits packed) {
  const auto even = as<Octets>(packed & 0x0F0F0F0F), odd = as<Octets>((packed >> 4) & 0x0F0F0F0F);
  const Octets codes[] = {zip<0>(even, odd), zip<1>(even, odd)};
  TENON_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Octets low = bf16_byte<0>(codes[half]), high = bf16_byte<1>(codes[half]);
    runs[2 * half] = as<Bits>(zip<0>(low, high));
    runs[2 * half + 1] = as<Bits>(zip<1>(low, high));
  }
}

/// Stores the scaled values of one group in order.
template <class T>
TENON_INLINE void widen_fp4_group(T* target, const void* codes, float scale) {
#ifdef __AVX2__
  // Each lane takes the 32 bits that hold its code, and shifts that down to index a table.
  const Bits shifts = as<Bits>(lane_indices() % 8 * 4);
  const Floats table = from_e2m1(as<Bits>(lane_indices())) * scale;
  TENON_UNROLL
  for (int i = 0; i < kFp4Group; i += kLanes) {
    const auto word = [&](int byte) {
      return Bits{} + load_bytes<uint32_t>(static_cast<const char*>(codes) + i / 2 + byte);
    };
#ifdef __AVX512F__
    const Bits code = (lane_indices() < 8 ? word(0) : word(4)) >> shifts;
    store(target + i, _mm512_permutexvar_ps(as<__m512i>(code), table));
#else
    const Bits code = word(0) >> shifts;
    store(target + i, as<Floats>(as<Bits>(_mm256_permutevar8x32_ps(table, as<__m256i>(code))) |
                                 ((code << 28) & kSignBit)));
#endif
  }
#else
  Bits runs[4];
  widen_fp4(runs, load_bytes<Bits>(codes));
  TENON_UNROLL
  for (int j = 0; j < 4; ++j) {
    store(target + 8 * j, decode(half_of<0>(runs[j]), Bf16{}) * scale);
    store(target + 8 * j + 4, decode(half_of<1>(runs[j]), Bf16{}) * scale);
  }
#endif
}

}  // namespace tenon::cpu
