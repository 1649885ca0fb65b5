// The vocabulary of arch.h on AMD Instinct.
#pragma once

#include <type_traits>

#include "gpu/arch/types.h"
#include "ops/problem/quant.h"

namespace tenon::gpu {

inline constexpr int kWave = 64;
inline constexpr int kLaneRows = 16;
inline constexpr int kRowsPerLane = 1;
inline constexpr int kLaneColumns = 4;
inline constexpr int kQuadStride = 16;  ///< The distance between lanes of one row

struct Tile {
  float v[kRowsPerLane][kLaneColumns];
};

TENON_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWave); }
TENON_DEVICE int lane_row() { return lane() % 16; }
TENON_DEVICE int lane_quad() { return lane() / 16; }

TENON_DEVICE uint32_t shuffle_word(uint32_t value, int source) {
  return cdna::ds_bpermute(4 * source, value);
}
TENON_DEVICE uint32_t shuffle_word_xor(uint32_t value, int mask) {
  return shuffle_word(value, lane() ^ mask);
}

TENON_DEVICE uint32_t wave_max(uint32_t value) {
  for (int mask = 1; mask < kWave; mask *= 2) {
    const uint32_t other = shuffle_word_xor(value, mask);
    value = other > value ? other : value;
  }
  return value;
}

template <class T>
TENON_DEVICE void mma(Tile& tile, const Pack (&x)[kRowsPerLane], const Pack& y) {
  // MFMA leaves a lane with results for its own row of the second operand, so X goes second.
  TENON_UNROLL
  for (int w = 0; w < 4; w += 2) {
    const Words<2> a = {y.word[w], y.word[w + 1]};
    const Words<2> b = {x[0].word[w], x[0].word[w + 1]};
    if constexpr (std::is_same_v<T, I8>) {
      cdna::mfma_16x16x32_i8(tile.v[0], a, b);
    } else {
      cdna::mfma_16x16x16<T>(tile.v[0], a, b);
    }
  }
}

/// Half `half` of a, below the same half of b.
TENON_DEVICE uint32_t join_halves(uint32_t a, uint32_t b, int half) {
  return cdna::perm(b, a, 0x05040100 + 0x02020202 * half);
}

/// The bytes of half `half` of a and of b, alternating.
TENON_DEVICE uint32_t zip_bytes(uint32_t a, uint32_t b, int half) {
  return cdna::perm(b, a, 0x05010400 + 0x02020202 * half);
}

/// The two fp8 bytes in half `half` of a word as fp16, which holds them exactly.
TENON_DEVICE uint32_t widen_fp8(uint32_t word, int half) {
  return pack_pair<F16>(cdna::cvt_f32_fp8(word >> (16 * half)), cdna::cvt_f32_fp8(word >> (16 * half + 8)));
}

/// Nibbles i and i + 4 of a word of fp4 as bf16, times an e8m0 scale. With kSmall, that is at most 2.
template <bool kSmall>
TENON_DEVICE uint32_t widen_fp4(uint32_t word, int i, uint32_t scale) {
  const auto value =
      [&](uint32_t nibble) {  // At the foot of the exponent, a nibble makes 2^-126 of its value.
        const auto tiny = __builtin_bit_cast(float, (nibble & 8) << 28 | (nibble & 7) << 22);
        return __builtin_bit_cast(uint32_t, kSmall ? tiny* __builtin_bit_cast(float, (scale + 126) << 23)
                                                   : tiny * 0x1p126F * ops::from_e8m0(scale));
      };
  return join_halves(value(word >> (4 * i)), value(word >> (4 * i + 16)), 1);
}

/// Two fp8 bytes, rounded to nearest even and saturated.
TENON_DEVICE uint32_t narrow_fp8(float low, float high) {
  const auto saturate = [](float x) {  // By comparisons, which let NaN through.
    if (x > kFp8Max) return kFp8Max;
    return x < -kFp8Max ? -kFp8Max : x;
  };
  return cdna::cvt_pk_fp8_f32(saturate(low), saturate(high)) & 0xffff;
}

}  // namespace tenon::gpu
