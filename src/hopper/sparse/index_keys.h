// The indexer's keys, as a warp streams them into its registers.
#pragma once

#include "hopper/ptx/ptx.h"
#include "ops/sparse/problem.h"

namespace tenon::hopper {

using ops::IndexLogitsProblem;

inline constexpr int kWarpKeys = 16;

TENON_DEVICE Pack load_codes(const char* source, bool live = true) {
  return load_chunk<false>(reinterpret_cast<const Fp8*>(source), live ? 16 : 0, true);
}

/// Goes through 16 keys of every kStride. They start at a multiple of 16, and so lie in one page. The next
/// are on their way to the registers, and later ones to L2. A key from `end` on stands in for the last before
/// it.
template <int kStride>
class IndexKeyStream {
 public:
  Pack chunks[2][2];  ///< By half of the key, and the lane's row
  float scale;        ///< Of its row lane_quad() % 2

  TENON_DEVICE IndexKeyStream(const IndexLogitsProblem& problem, const int* table, int first, int end)
      : problem_(problem), table_(table), last_(end - 1) {
    int entries[kAhead + 1];
    TENON_UNROLL
    for (int i = 0; i <= kAhead; ++i) entries[i] = entry_of(first + i * kStride);
    load_keys(entries[0], first);
    TENON_UNROLL
    for (int i = 1; i < kAhead; ++i) prefetch_keys(entries[i], first + i * kStride);
    near_ = entries[1];
    far_ = entries[kAhead];
  }

  /// Leaves the keys from `first`. An entry is used a step after it was asked for, so nothing waits for it.
  TENON_DEVICE void advance(int first) {
    load_keys(near_, first + kStride);
    prefetch_keys(far_, first + kAhead * kStride);
    near_ = entry_of(first + 2 * kStride);
    far_ = entry_of(first + (kAhead + 1) * kStride);
  }

 private:
  static constexpr int kAhead = 4;

  TENON_DEVICE int entry_of(int first) const {
    return table_ != nullptr ? table_[problem_.keys.page.divide(smaller(first, last_))] : 0;
  }
  TENON_DEVICE ops::KeyPlace place_of(int entry, int first, int row) const {
    const int key = smaller(first + row, last_);
    if (table_ == nullptr) return {0, key};
    const ops::Divisor& page = problem_.keys.page;
    return {clamped(entry, 0, problem_.keys.blocks - 1),
            key - page.divide(smaller(first, last_)) * page.value};
  }

  TENON_DEVICE void load_keys(int entry, int first) {
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      chunks[i / 2][i % 2] = load_codes(problem_.keys.row(place_of(entry, first, i % 2 * 8 + lane_row())) +
                                        (i / 2 * 4 + lane_quad()) * problem_.keys.chunk_stride());
    }
    scale = *problem_.keys.scale(place_of(entry, first, lane_quad() % 2 * 8 + lane_row()));
  }
  /// In either order of a page, the codes of 16 keys are 16 lines in a row.
  TENON_DEVICE void prefetch_keys(int entry, int first) const {
    if (table_ == nullptr || first > last_) return;
    const ops::KeyPlace place = place_of(entry, first, 0);
    prefetch(lane() < kWarpKeys ? problem_.keys.row(place) + 128 * lane()
                                : reinterpret_cast<const char*>(problem_.keys.scale(place)));
  }

  const IndexLogitsProblem& problem_;
  const int* const table_;
  const int last_;
  int near_, far_;
};

}  // namespace tenon::hopper
