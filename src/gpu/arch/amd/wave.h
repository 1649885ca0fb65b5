// The vocabulary of arch.h on AMD Instinct.
#pragma once

#include <type_traits>

#include "gpu/arch/types.h"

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

template <class T>
TENON_DEVICE void mma(Tile& tile, const Pack (&x)[kRowsPerLane], const Pack& y) {
  // MFMA leaves a lane with results for its own row of the second operand, so X goes second.
  TENON_UNROLL
  for (int w = 0; w < 4; w += 2) {
    cdna::mfma_16x16x16<T>(tile.v[0], {y.word[w], y.word[w + 1]}, {x[0].word[w], x[0].word[w + 1]});
  }
}

/// Half `i` of a, below half `j` of b.
TENON_DEVICE uint32_t join_halves(uint32_t a, int i, uint32_t b, int j) {
  return cdna::perm(b, a, 0x05040100 + 0x0202 * i + 0x02020000 * j);
}

/// fp8 byte `i` of a, below byte `j` of b, each as a T.
template <class T>
TENON_DEVICE uint32_t widen_fp8(uint32_t a, int i, uint32_t b, int j) {
  const float low = cdna::cvt_f32_fp8(a >> (8 * i));
  const float high = cdna::cvt_f32_fp8(b >> (8 * j));
  if constexpr (std::is_same_v<T, Bf16>) {  // Exact, so there is nothing to round.
    return join_halves(__builtin_bit_cast(uint32_t, low), 1, __builtin_bit_cast(uint32_t, high), 1);
  } else {
    return pack_pair<T>(low, high);
  }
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
