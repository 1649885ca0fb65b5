// Exchanges between the lanes of a wave. Every lane of the wave must make each call.
#pragma once

#include "gpu/arch/arch.h"
#include "ops/problem/views.h"

namespace tenon::gpu {

using ops::ceil_div;
using ops::clamped;
using ops::larger;
using ops::smaller;

TENON_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TENON_DEVICE int wave_index() { return thread_index() / kWave; }
TENON_DEVICE int64_t block_index() { return blockIdx.x; }

/// The `value` of lane `source`, for a type of whole words.
template <class V>
TENON_DEVICE V shuffle(V value, int source) {
  struct Bits {
    uint32_t word[sizeof(V) / 4];
  } bits = __builtin_bit_cast(Bits, value);
  TENON_UNROLL
  for (uint32_t& word : bits.word) word = shuffle_word(word, source);
  return __builtin_bit_cast(V, bits);
}

/// For a value that all lanes share: tells the compiler so, which keeps what follows from it in scalar
/// registers.
template <class V>
TENON_DEVICE V uniform(V value) {
  return shuffle(value, 0);
}

TENON_DEVICE float shuffle_xor(float value, int mask) {
  return __builtin_bit_cast(float, shuffle_word_xor(__builtin_bit_cast(uint32_t, value), mask));
}

// Over each aligned group of `lanes` lanes, a power of two. All of the group get the same bits.
TENON_DEVICE float group_sum(float value, int lanes = kWave) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}
TENON_DEVICE float group_max(float value, int lanes = kWave) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

TENON_DEVICE int first_lane_of_row(int row) { return kQuadStride == 1 ? 4 * row : row; }

// Over the four lanes that share a row of a Tile.
TENON_DEVICE float row_sum(float value) {
  value += shuffle_xor(value, kQuadStride);
  return value + shuffle_xor(value, 2 * kQuadStride);
}
TENON_DEVICE float row_max(float value) {
  value = fmaxf(value, shuffle_xor(value, kQuadStride));
  return fmaxf(value, shuffle_xor(value, 2 * kQuadStride));
}

/// Calls visit(sum, row, tile, column) for each of a lane's sums.
template <int kTiles, class Visit>
TENON_DEVICE void each_sum(Tile (&tiles)[kTiles], Visit visit) {
  TENON_UNROLL
  for (int t = 0; t < kTiles; ++t) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      TENON_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) visit(tiles[t].v[i][j], i, t, j);
    }
  }
}

/// The sum over this lane and those below it.
TENON_DEVICE int64_t running_sum(int64_t value) {
  TENON_UNROLL
  for (int distance = 1; distance < kWave; distance *= 2) {
    const int64_t below = shuffle(value, larger(lane() - distance, 0));
    if (lane() >= distance) value += below;
  }
  return value;
}

/// The lowest lane whose `condition` holds, or kWave.
TENON_DEVICE int first_lane(bool condition) {
  return kWave - static_cast<int>(wave_max(condition ? kWave - lane() : 0));
}

}  // namespace tenon::gpu
