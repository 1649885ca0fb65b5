// The vocabulary of arch.h on NVIDIA.
#pragma once

#include <type_traits>

#include "gpu/arch/types.h"
#include "ops/quant/problem.h"

namespace tenon::gpu {

inline constexpr int kWave = 32;
inline constexpr int kLaneRows = 8;
inline constexpr int kRowsPerLane = 2;
inline constexpr int kLaneColumns = 2;
inline constexpr int kQuadStride = 1;  ///< The distance between lanes of one row
inline constexpr bool kCanStage = true;
inline constexpr float kFp8Max = 448;
inline constexpr int kSmemBytes = 99 * 1024;  ///< The limit of sm_86 and sm_89

struct Fragment {
  float v[kRowsPerLane][kLaneColumns];
};

TENON_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWave); }
TENON_DEVICE int lane_row() { return lane() / 4; }
TENON_DEVICE int lane_quad() { return lane() % 4; }

TENON_DEVICE uint32_t shuffle_word(uint32_t value, int source) { return ptx::shfl_idx(value, source); }
TENON_DEVICE uint32_t shuffle_word_xor(uint32_t value, int mask) { return ptx::shfl_bfly(value, mask); }
TENON_DEVICE uint32_t uniform_word(uint32_t value) { return shuffle_word(value, 0); }

template <class V, class Combine>
TENON_DEVICE V reduce_group(V value, int lanes, Combine combine) {
  TENON_UNROLL
  for (int mask = kWave / 2; mask > 0; mask /= 2) {
    if (mask < lanes)
      value = combine(value, map_words(value, [&](uint32_t word) { return shuffle_word_xor(word, mask); }));
  }
  return value;
}

template <class V, class Combine>
TENON_DEVICE V reduce_row(V value, Combine combine) {
  return reduce_group(value, 4, combine);
}

TENON_DEVICE uint32_t wave_max(uint32_t value) { return ptx::redux_max(value); }

/// Calls mma(a, b) with the registers of each of a step's two instructions. They number a lane's elements
/// differently, but do so alike for both operands.
template <class Mma>
TENON_DEVICE void each_half(const Pack (&x)[kRowsPerLane], const Pack& y, Mma mma) {
  TENON_UNROLL
  for (int w = 0; w < 4; w += 2)
    mma(Words<4>{x[0].word[w], x[1].word[w], x[0].word[w + 1], x[1].word[w + 1]},
        Words<2>{y.word[w], y.word[w + 1]});
}

template <class T>
TENON_DEVICE void mma(Fragment& acc, const Pack (&x)[kRowsPerLane], const Pack& y) {
  each_half(x, y, [&](const Words<4>& a, const Words<2>& b) {
    if constexpr (std::is_same_v<T, I8>) {
      ptx::mma_m16n8k32_s8(acc.v, a, b);
    } else {
      ptx::mma_m16n8k16<T>(acc.v, a, b);
    }
  });
}

/// An mma wants its words of x[0] and x[1] in alternate registers. Plain loads would need moves for that.
template <class At>
TENON_DEVICE void read_x(Pack (&x)[kRowsPerLane], At at) {
  TENON_UNROLL
  for (int w = 0; w < 4; w += 2) {
    const Words<4> a = ptx::ldmatrix<false>(at(lane() % 16, w + lane() / 16));
    TENON_UNROLL
    for (int r = 0; r < 4; ++r) x[r % 2].word[w + r / 2] = a.word[r];
  }
}

template <class At>
TENON_DEVICE Pack read_y(At at) {
  return ptx::ldmatrix<false>(at(lane() % 8, lane() / 8));
}

TENON_DEVICE Pack read_y_transposed(const Pack* row) { return ptx::ldmatrix<true>(row); }

/// Half `half` of a, below the same half of b.
TENON_DEVICE uint32_t join_halves(uint32_t a, uint32_t b, int half) {
  return ptx::prmt(a, b, 0x5410 + 0x2222 * half);
}

/// The bytes of half `half` of a and of b, alternating.
TENON_DEVICE uint32_t zip_bytes(uint32_t a, uint32_t b, int half) {
  return ptx::prmt(a, b, 0x5140 + 0x2222 * half);
}

/// The two fp8 bytes in half `half` of a word as fp16, which holds them exactly.
TENON_DEVICE uint32_t widen_fp8(uint32_t word, int half) {
#ifdef TENON_HAS_FP8_CVT
  return ptx::cvt_f16x2_e4m3x2(word, half);
#else
  // Move the sign, exponent and mantissa to their places, then mend the bias. Only the NaN code lands above
  // 1.75, and the comparison's ones are a NaN to add to it.
  const uint32_t moved = ptx::prmt(word, 0, 0x9180 + 0x2222 * half) << 7 & 0xbf80bf80U;
  return ptx::fma_f16x2(moved, 0x5c005c00U, ptx::set_abs_gt_f16x2(moved, 0x3f003f00U));  // 2^8, 1.75
#endif
}

/// The same as bf16.
TENON_DEVICE uint32_t widen_fp8_to_bf16(uint32_t word, int half) {
  const uint32_t pair = widen_fp8(word, half);
  return join_halves(__builtin_bit_cast(uint32_t, half_to_float(pair & 0xffff)),
                     __builtin_bit_cast(uint32_t, half_to_float(pair >> 16)), 1);
}

/// Products are taken in fp16, which is what Hopper's mma.sync does with fp8 too.
template <>
TENON_DEVICE void mma<Fp8>(Fragment& acc, const Pack (&x)[kRowsPerLane], const Pack& y) {
  const auto wide = [](const Pack& chunk, int w) {
    return Pack{widen_fp8(chunk.word[w], 0), widen_fp8(chunk.word[w], 1), widen_fp8(chunk.word[w + 1], 0),
                widen_fp8(chunk.word[w + 1], 1)};
  };
  TENON_UNROLL
  for (int w = 0; w < 4; w += 2) mma<F16>(acc, {wide(x[0], w), wide(x[1], w)}, wide(y, w));
}

TENON_DEVICE void mma_fp8(Fragment& acc, const Pack (&x)[2][kRowsPerLane], const Pack (&y)[2]) {
  mma<Fp8>(acc, x[0], y[0]);
  mma<Fp8>(acc, x[1], y[1]);
}

TENON_DEVICE void mma_fp8_promoted(Fragment& acc, const Pack (&x)[2][kRowsPerLane], const Pack (&y)[2]) {
#ifdef TENON_HAS_FP8_MMA
  Fragment block{};
  TENON_UNROLL
  for (int step = 0; step < 2; ++step)
    each_half(x[step], y[step],
              [&](const Words<4>& a, const Words<2>& b) { ptx::mma_m16n8k32_e4m3(block.v, a, b); });
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) acc.v[e / 2][e % 2] += block.v[e / 2][e % 2];
#else
  mma_fp8(acc, x, y);
#endif
}

TENON_DEVICE bool is_usual_scale(uint32_t e8m0) { return e8m0 <= 128; }

/// Elements 0, 4, 1, 5, 2, 6, 3, 7.
TENON_DEVICE Pack in_fp4_order(const Pack& elements) {
  const auto& w = elements.word;
  return {join_halves(w[0], w[2], 0), join_halves(w[0], w[2], 1), join_halves(w[1], w[3], 0),
          join_halves(w[1], w[3], 1)};
}

template <bool kUsual>
TENON_DEVICE Pack widen_fp4(uint32_t word, uint32_t e8m0) {
  const auto factor = __builtin_bit_cast(uint32_t, ops::from_e8m0(e8m0));
  Pack wide;
  TENON_UNROLL
  for (int i = 0; i < 4; ++i) {
    // One product copies a nibble to the sign and to the foot of the exponent, which makes 2^-126 of its
    // value.
    const uint32_t nibbles = word >> (i / 2 * 8) & 0x000f000fU << (i % 2 * 4);
    const uint32_t tiny = nibbles * (0x1040U >> (i % 2 * 4)) & 0x81c081c0U;
    wide.word[i] = kUsual
                       ? ptx::mul_bf16x2(tiny, (e8m0 + 126) * 0x00800080U)
                       : ptx::mul_bf16x2(ptx::mul_bf16x2(tiny, 0x7e807e80U), join_halves(factor, factor, 1));
  }
  return wide;
}

/// For the softmax's P.
template <class T>
TENON_DEVICE uint32_t pack_p_pair(float low, float high) {
  return pack_pair<T>(low, high);
}

/// Two fp8 bytes, rounded to nearest even and saturated.
TENON_DEVICE uint32_t narrow_fp8(float low, float high) { return ptx::cvt_satfinite_e4m3x2(low, high); }

}  // namespace tenon::gpu
