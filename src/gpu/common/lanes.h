// Exchanges between the lanes of a wave. Every lane of the wave must make each call.
#pragma once

#include "core/views.h"
#include "gpu/arch/arch.h"

namespace tenon::gpu {

using ops::ceil_div;
using ops::clamped;
using ops::larger;
using ops::smaller;

TENON_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TENON_DEVICE int wave_index() { return thread_index() / kWave; }
TENON_DEVICE int block_number() { return static_cast<int>(blockIdx.x); }
/// The same, for products that may pass 2^31.
TENON_DEVICE int64_t block_index() { return blockIdx.x; }

/// `?:` between two elements of an array chooses an address, which can move the array out of registers.
template <class V>
TENON_DEVICE V select(bool condition, V if_true, V if_false) {
  return condition ? if_true : if_false;
}

/// The `value` of lane `source`, for a type of whole words.
template <class V>
TENON_DEVICE V shuffle(V value, int source) {
  return map_words(value, [&](uint32_t word) { return shuffle_word(word, source); });
}

/// For a value that all lanes share: tells the compiler so, which keeps what follows from it in scalar
/// registers.
template <class V>
TENON_DEVICE V uniform(V value) {
  return map_words(value, [](uint32_t word) { return uniform_word(word); });
}

struct Sum {
  TENON_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  TENON_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
/// For numbers without a sign. Unlike Max, it keeps NaN.
struct Amax {
  TENON_DEVICE float operator()(float a, float b) const { return larger_magnitude(a, b); }
};

// Over each aligned group of `lanes` lanes, a power of two. All of the group get the same bits.
TENON_DEVICE float group_sum(float value, int lanes = kWave) { return reduce_group(value, lanes, Sum{}); }
TENON_DEVICE float group_max(float value, int lanes = kWave) { return reduce_group(value, lanes, Max{}); }
TENON_DEVICE float group_amax(float value, int lanes = kWave) { return reduce_group(value, lanes, Amax{}); }

TENON_DEVICE int first_lane_of_row(int row) { return kQuadStride == 1 ? 4 * row : row; }

// Over the four lanes that share a row of a Fragment.
TENON_DEVICE float quad_sum(float value) { return reduce_row(value, Sum{}); }
TENON_DEVICE float quad_max(float value) { return reduce_row(value, Max{}); }
TENON_DEVICE float quad_amax(float value) { return reduce_row(value, Amax{}); }

/// Calls visit(value, row, frag, column) for each of a lane's accumulators.
template <int kFrags, class Visit>
TENON_DEVICE void each_acc(Fragment (&acc)[kFrags], Visit visit) {
  TENON_UNROLL
  for (int t = 0; t < kFrags; ++t) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      TENON_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) visit(acc[t].v[i][j], i, t, j);
    }
  }
}

template <int kFrags>
TENON_DEVICE void clear(Fragment (&acc)[kFrags]) {
  each_acc(acc, [](float& sum, int, int, int) { sum = 0; });
}

/// The sum over this lane and those below it.
template <class Count>
TENON_DEVICE Count inclusive_scan(Count value) {
  TENON_UNROLL
  for (int distance = 1; distance < kWave; distance *= 2) {
    const Count below = shuffle(value, larger(lane() - distance, 0));
    if (lane() >= distance) value += below;
  }
  return value;
}

/// Of a word that has one
TENON_DEVICE int lowest_bit(uint32_t word) { return __builtin_popcount(~word & (word - 1)); }

/// The lowest lane whose `condition` holds, or kWave.
TENON_DEVICE int first_lane(bool condition) {
  return kWave - static_cast<int>(wave_max(condition ? kWave - lane() : 0));
}

}  // namespace tenon::gpu
