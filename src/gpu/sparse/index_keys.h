// The indexer's keys, as a wave streams them into its registers.
#pragma once

#include "gpu/common/elements.h"
#include "ops/sparse/problem.h"

namespace tenon::gpu {

using ops::IndexLogitsProblem;

inline constexpr int kWaveKeys = 16;

/// A lane's share of 16 keys, in the order of `mma_fp8`.
struct IndexKeys {
  Pack chunks[2][kRowsPerLane];
  float scales[kRowsPerLane];
};

template <bool kAligned>
TENON_DEVICE Pack load_codes(const char* source, bool live = true) {
  return load_chunk<false>(reinterpret_cast<const Fp8*>(source), live ? 16 : 0, kAligned);
}

/// Goes through 16 keys of every kStride. The next are on their way to the registers, and later ones to L2. A
/// key from `end` on stands in for the last before it.
template <int kStride, bool kAligned>
class IndexKeyStream {
 public:
  TENON_DEVICE IndexKeyStream(const IndexLogitsProblem& problem, const int* table, int first, int end)
      : problem_(problem), table_(table), end_(end) {
    const ops::KeyPlace own = find(first);
    near_ = find(first + kStride);
    far_ = find(first + kAhead);
    load_keys(own);
  }

  TENON_DEVICE const IndexKeys& keys() const { return keys_; }

  /// Leaves the keys from `first`.
  TENON_DEVICE void advance(int first) {
    load_keys(near_);
    prefetch(lane() < kWaveKeys ? static_cast<const void*>(problem_.keys.row(far_))
                                : problem_.keys.scale(far_));
    near_ = find(first + 2 * kStride);
    far_ = find(first + kStride + kAhead);
  }

 private:
  static constexpr int kAhead = 4 * kStride;

  /// Lane l finds key first + l % 16.
  TENON_DEVICE ops::KeyPlace find(int first) const {
    return problem_.place(table_, smaller(first + lane() % kWaveKeys, end_ - 1));
  }

  TENON_DEVICE void load_keys(ops::KeyPlace places) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const ops::KeyPlace place = shuffle(places, i * kLaneRows + lane_row());
      TENON_UNROLL
      for (int step = 0; step < 2; ++step)
        keys_.chunks[step][i] = load_codes<kAligned>(problem_.keys.row(place) +
                                                     (4 * step + lane_quad()) * problem_.keys.chunk_stride());
      keys_.scales[i] = *problem_.keys.scale(place);
    }
  }

  const IndexLogitsProblem& problem_;
  const int* const table_;
  const int end_;
  IndexKeys keys_;
  ops::KeyPlace near_, far_;
};

}  // namespace tenon::gpu
