// How rows map to threads. A team owns a row: part of a wave for a short row, else the whole block.
#pragma once

#include <bit>

#include "gpu/common/lanes.h"

namespace tenon::gpu {

struct Teams {
  ops::Divisor size;
  int threads;  ///< In a block

  explicit Teams(int wanted)
      : size(wanted <= kWave ? static_cast<int>(std::bit_ceil<unsigned>(wanted))
                             : ceil_div(wanted, kWave) * kWave),
        threads(size.value <= kWave ? 256 : size.value) {}

  TENON_INLINE int64_t blocks(int64_t rows) const { return ceil_div(rows, size.divide(threads)); }
  TENON_DEVICE int64_t row(int64_t block) const {
    return block * size.divide(threads) + size.divide(thread_index());
  }
  /// Where this thread's pack of eight elements number `pack` starts.
  TENON_DEVICE int column(int pack) const {
    return 8 * ((pack - size.divide(thread_index())) * size.value + thread_index());
  }

  // Every thread of the block must call these. `partials` has kWave floats of shared memory that no earlier
  // call used.
  TENON_DEVICE float sum(float value, float* partials) const { return reduce(value, partials, 0, Sum{}); }
  TENON_DEVICE float max(float value, float* partials) const {
    return reduce(value, partials, -INFINITY, Max{});
  }
  TENON_DEVICE float amax(float value, float* partials) const { return reduce(value, partials, 0, Amax{}); }

 private:
  template <class Combine>
  TENON_DEVICE float reduce(float value, float* partials, float neutral, Combine combine) const {
    if (size.value <= kWave) return reduce_group(value, size.value, combine);
    value = reduce_group(value, kWave, combine);
    if (lane() == 0) partials[wave_index()] = value;
    __syncthreads();
    return reduce_group(lane() < size.value / kWave ? partials[lane()] : neutral, kWave, combine);
  }
};

struct Scanned {
  int before, total;
};

/// For all kThreads of a block: the sum of `value` over the threads before this one, and over all.
/// `wave_sums` has an int of shared memory for each wave, which no earlier call used.
template <int kThreads>
TENON_DEVICE Scanned block_scan(int value, int* wave_sums) {
  const int through = inclusive_scan(value);
  if (lane() == kWave - 1) wave_sums[wave_index()] = through;
  __syncthreads();
  Scanned sums{through - value, 0};
  TENON_UNROLL
  for (int wave = 0; wave < kThreads / kWave; ++wave) {
    sums.before += wave < wave_index() ? wave_sums[wave] : 0;
    sums.total += wave_sums[wave];
  }
  return sums;
}

/// A row kernel's tile is the elements that a thread keeps in registers, or 1 if each pass reads them again.
constexpr Config keeping(int packs) { return {.block_m = 1, .block_n = larger(8 * packs, 1)}; }
constexpr int kept_packs(const Config& config) { return config.block_n / 8; }

/// With few rows, latency is all that counts, and the widest team is the quickest. With many, two packs a
/// thread keep the most loads in flight.
inline double row_cost(int packs, bool few_rows) {
  if (packs == 0) return 8;
  return packs == 1 && !few_rows ? 3 : packs;
}

}  // namespace tenon::gpu
