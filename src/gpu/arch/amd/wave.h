// The vocabulary of arch.h on AMD Instinct.
#pragma once

#include <type_traits>

#include "gpu/arch/types.h"
#include "ops/quant/problem.h"

namespace tenon::gpu {

inline constexpr int kWave = 64;
inline constexpr bool kCanStage = false;
inline constexpr int kLaneRows = 16;
inline constexpr int kRowsPerLane = 1;
inline constexpr int kLaneColumns = 4;
inline constexpr int kQuadStride = 16;  ///< The distance between lanes of one row

#ifdef TENON_GFX950
inline constexpr float kFp8Max = 448;  // e4m3fn
inline constexpr int kSmemBytes = 160 * 1024;
#else
inline constexpr float kFp8Max = 240;  // e4m3fnuz
inline constexpr int kSmemBytes = 64 * 1024;
#endif

struct Fragment {
  float v[kRowsPerLane][kLaneColumns];
};

TENON_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWave); }
// Never called, without kCanStage
TENON_DEVICE Pack* stage_base(Pack* own) { return own; }
TENON_DEVICE void stage_chunk(Pack* /*target*/, const void* /*source*/, bool /*live*/) {}
TENON_DEVICE void stage_shared_chunk(Pack* /*target*/, const void* /*source*/, bool /*live*/) {}
TENON_DEVICE void wait_staged() {}
TENON_DEVICE Pack read_y_transposed(const Pack* /*row*/) { return {}; }

TENON_DEVICE int lane_row() { return lane() % 16; }
TENON_DEVICE int lane_quad() { return lane() / 16; }

TENON_DEVICE uint32_t shuffle_word(uint32_t value, int source) {
  return cdna::ds_bpermute(4 * source, value);
}
TENON_DEVICE uint32_t shuffle_word_xor(uint32_t value, int mask) {
  return shuffle_word(value, lane() ^ mask);
}
TENON_DEVICE uint32_t uniform_word(uint32_t value) { return cdna::readlane<0>(value); }

namespace cdna {

// DPP controls. An instruction can take an operand from the lane that one names, at no cost.
inline constexpr int kSwapOnes = 0xb1, kSwapTwos = 0x4e, kMirrorEight = 0x141, kMirrorSixteen = 0x140;
inline constexpr int kFromLane15 = 0x142, kFromLane31 = 0x143;  // Of the 16 or 32 lanes before

template <int kControl, class V, class Combine>
TENON_DEVICE V combine_dpp(V value, Combine combine) {
  return combine(value, map_words(value, [](uint32_t word) { return dpp<kControl>(word); }));
}

/// With the lane whose number differs by kLanes, 16 or 32, which DPP does not reach.
template <int kLanes, class V, class Combine>
TENON_DEVICE V combine_across(V value, Combine combine) {
#ifdef TENON_GFX950
  const auto side = [&](int i) {
    return map_words(value, [&](uint32_t word) { return permlane_swap<kLanes>(word, word).word[i]; });
  };
  // Unfenced, clang 20 sinks the swap into a branch that uses its result, where its other lanes are off.
  return map_words(combine(side(0), side(1)), [](uint32_t word) {
    fence_operand(word);
    return word;
  });
#else
  return combine(value, map_words(value, [](uint32_t word) { return shuffle_word_xor(word, kLanes); }));
#endif
}

}  // namespace cdna

template <class V, class Combine>
TENON_DEVICE V reduce_group(V value, int lanes, Combine combine) {
  if (lanes > 1) value = cdna::combine_dpp<cdna::kSwapOnes>(value, combine);
  if (lanes > 2) value = cdna::combine_dpp<cdna::kSwapTwos>(value, combine);
  if (lanes > 4) value = cdna::combine_dpp<cdna::kMirrorEight>(value, combine);
  if (lanes > 8) value = cdna::combine_dpp<cdna::kMirrorSixteen>(value, combine);
  if (lanes <= 16) return value;
  if (lanes == 32) return cdna::combine_across<16>(value, combine);
  value = cdna::combine_dpp<cdna::kFromLane15>(value, combine);
  value = cdna::combine_dpp<cdna::kFromLane31>(value, combine);
  return map_words(value, [](uint32_t word) { return cdna::readlane<63>(word); });
}

template <class V, class Combine>
TENON_DEVICE V reduce_row(V value, Combine combine) {
  return cdna::combine_across<32>(cdna::combine_across<16>(value, combine), combine);
}

TENON_DEVICE uint32_t wave_max(uint32_t value) {
  return reduce_group(value, kWave, [](uint32_t a, uint32_t b) { return ops::larger(a, b); });
}

/// MFMA leaves a lane with results for its own row of the second operand, so X goes second.
template <class T>
TENON_DEVICE void mma(Fragment& acc, const Pack (&x)[kRowsPerLane], const Pack& y) {
#ifdef TENON_GFX950
  cdna::mfma_16_bytes<T>(acc.v[0], y, x[0]);
#else
  TENON_UNROLL
  for (int w = 0; w < 4; w += 2)
    cdna::mfma_8_bytes<T>(acc.v[0], {y.word[w], y.word[w + 1]}, {x[0].word[w], x[0].word[w + 1]});
#endif
}

TENON_DEVICE void mma_fp8(Fragment& acc, const Pack (&x)[2][kRowsPerLane], const Pack (&y)[2]) {
#ifdef TENON_GFX950
  const auto join = [](const Pack& a, const Pack& b) {
    return Words<8>{a.word[0], a.word[1], a.word[2], a.word[3], b.word[0], b.word[1], b.word[2], b.word[3]};
  };
  cdna::mfma_16x16x128_fp8(acc.v[0], join(y[0], y[1]), join(x[0][0], x[1][0]));
#else
  mma<Fp8>(acc, x[0], y[0]);
  mma<Fp8>(acc, x[1], y[1]);
#endif
}

TENON_DEVICE void mma_fp8_promoted(Fragment& acc, const Pack (&x)[2][kRowsPerLane], const Pack (&y)[2]) {
  mma_fp8(acc, x, y);
}

template <class At>
TENON_DEVICE Pack read_y(At at) {
  return *at(lane_row(), lane_quad());
}

template <class At>
TENON_DEVICE void read_x(Pack (&x)[kRowsPerLane], At at) {
  x[0] = read_y(at);
}

#ifdef TENON_GFX950
/// Half of the wide instruction takes no longer than two narrow ones.
template <>
TENON_DEVICE void mma<Fp8>(Fragment& acc, const Pack (&x)[kRowsPerLane], const Pack& y) {
  mma_fp8(acc, {{x[0]}, {}}, {y, {}});
}
#endif

/// Half `half` of a, below the same half of b.
TENON_DEVICE uint32_t join_halves(uint32_t a, uint32_t b, int half) {
  return cdna::perm(b, a, 0x05040100 + 0x02020202 * half);
}

/// The bytes of half `half` of a and of b, alternating.
TENON_DEVICE uint32_t zip_bytes(uint32_t a, uint32_t b, int half) {
  return cdna::perm(b, a, 0x05010400 + 0x02020202 * half);
}

/// `pack_pair` for the softmax's P, which may round a tie either way and leave a NaN to the row sum.
template <class T>
TENON_DEVICE uint32_t pack_p_pair(float low, float high) {
#ifndef TENON_GFX950
  if constexpr (std::is_same_v<T, Bf16>) {
    return join_halves(__builtin_bit_cast(uint32_t, low) + 0x8000,
                       __builtin_bit_cast(uint32_t, high) + 0x8000, 1);
  }
#endif
  return pack_pair<T>(low, high);
}

/// The two fp8 bytes in half `half` of a word as fp16, which holds them exactly.
TENON_DEVICE uint32_t widen_fp8(uint32_t word, int half) {
#ifdef TENON_GFX950
  return cdna::cvt_pk_f16_fp8(word, half);
#else
  const FloatPair pair = cdna::cvt_pk_f32_fp8(word, half);
  return cdna::cvt_pkrtz_f16_f32(pair.low, pair.high);
#endif
}

/// The same as bf16.
TENON_DEVICE uint32_t widen_fp8_to_bf16(uint32_t word, int half) {
#ifdef TENON_GFX950
  return cdna::cvt_pk_bf16_fp8(word, half);
#else
  const FloatPair pair = cdna::cvt_pk_f32_fp8(word, half);
  return join_halves(__builtin_bit_cast(uint32_t, pair.low), __builtin_bit_cast(uint32_t, pair.high), 1);
#endif
}

/// Two fp8 bytes, rounded to nearest even and saturated.
TENON_DEVICE uint32_t narrow_fp8(float low, float high) {
  const auto saturate = [](float x) {  // The comparison lets NaN through.
    return __builtin_fabsf(x) > kFp8Max ? __builtin_copysignf(kFp8Max, x) : x;
  };
  return cdna::cvt_pk_fp8_f32(saturate(low), saturate(high)) & 0xffff;
}

/// Every product with such a scale is a normal bf16 number.
TENON_DEVICE bool is_usual_scale(uint32_t e8m0) { return e8m0 - 2 <= 250; }

#ifdef TENON_GFX950

TENON_DEVICE Pack in_fp4_order(const Pack& elements) { return elements; }

template <bool kUsual>
TENON_DEVICE Pack widen_fp4(uint32_t word, uint32_t e8m0) {
  const float scale = kUsual ? __builtin_bit_cast(float, e8m0 << 23) : 1;
  // Before clang 22, asking for byte 1 gives byte 2 and the reverse. So those two move to the ends.
  const uint32_t middle = cdna::perm(0, word, 0x02000001);
  Pack wide = {cdna::cvt_pk_bf16_fp4<0>(word, scale), cdna::cvt_pk_bf16_fp4<0>(middle, scale),
               cdna::cvt_pk_bf16_fp4<3>(middle, scale), cdna::cvt_pk_bf16_fp4<3>(word, scale)};
  if (kUsual) return wide;
  return map_words(wide, [&](uint32_t pair) {
    return pack_pair<Bf16>(__builtin_bit_cast(float, pair << 16) * ops::from_e8m0(e8m0),
                           __builtin_bit_cast(float, pair & 0xffff0000U) * ops::from_e8m0(e8m0));
  });
}

#else

/// Elements 0, 2, 4, 6, 1, 3, 5, 7.
TENON_DEVICE Pack in_fp4_order(const Pack& elements) {
  const auto& w = elements.word;
  return {join_halves(w[0], w[1], 0), join_halves(w[2], w[3], 0), join_halves(w[0], w[1], 1),
          join_halves(w[2], w[3], 1)};
}

/// There is no fp4 conversion and no bf16 product, but `perm` looks four bytes up in a table of eight at
/// once. One table holds the high bytes of the eight scaled magnitudes, and one their low bytes.
template <bool kUsual>
TENON_DEVICE Pack widen_fp4(uint32_t word, uint32_t e8m0) {
  const uint32_t spread = kUsual ? cdna::perm(0, e8m0, 0) : 0x7f7f7f7f;
  const uint32_t exponents[2] = {(spread & 0xffffff00) - 0x100, spread + 0x02020101};  // 0 .5 1 1.5, 2 3 4 6
  const uint32_t high[2] = {exponents[0] >> 1 & 0x7f7f7f7f, exponents[1] >> 1 & 0x7f7f7f7f};
  const uint32_t low[2] = {(exponents[0] << 7 & 0x80808080) | 0x40000000,
                           (exponents[1] << 7 & 0x80808080) | 0x40004000};
  Pack wide;
  TENON_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    const uint32_t magnitudes = word >> (4 * odd) & 0x07070707;
    const uint32_t highs = cdna::perm(high[1], high[0], magnitudes) | (word << (4 - 4 * odd) & 0x80808080);
    const uint32_t lows = cdna::perm(low[1], low[0], magnitudes);
    wide.word[2 * odd] = zip_bytes(lows, highs, 0);
    wide.word[2 * odd + 1] = zip_bytes(lows, highs, 1);
  }
  if (kUsual) return wide;
  return map_words(wide, [&](uint32_t pair) {
    const auto times_scale = [&](uint32_t bits) {
      return __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, bits) * ops::from_e8m0(e8m0));
    };
    return join_halves(times_scale(pair << 16), times_scale(pair & 0xffff0000U), 1);
  });
}

#endif

}  // namespace tenon::gpu
