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

/// Makes packed keys one page, so that the stream needs no branch to find either kind.
inline ops::ScaledRows as_pages(ops::ScaledRows keys) {
  if (keys.blocks > 0) return keys;
  keys.blocks = 1;
  keys.page = ops::Divisor(ops::kMaxLength);
  return keys;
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
      : keys_(problem.keys), table_(table), last_(end - 1) {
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
    return table_ != nullptr ? table_[keys_.page.divide(smaller(first, last_))] : 0;
  }
  /// In either order of a page, the codes of 16 keys are 16 lines in a row.
  struct Sixteen {
    const char* codes;
    const float* scales;
    uint32_t last;
  };
  TENON_DEVICE Sixteen find(int entry, int first) const {
    first = smaller(first, last_ / kWarpKeys * kWarpKeys);
    const uint32_t token = first - keys_.page.divide(first) * keys_.page.value;
    const std::uint64_t block =
        static_cast<uint32_t>(clamped(entry, 0, keys_.blocks - 1)) * keys_.block_stride;
    return {keys_.codes + block + token * std::uint64_t{row_bytes()},
            reinterpret_cast<const float*>(keys_.scales + block) + token,
            static_cast<uint32_t>(last_ - first)};
  }
  TENON_DEVICE uint32_t row_bytes() const { return static_cast<uint32_t>(keys_.row_stride); }

  TENON_DEVICE void load_keys(int entry, int first) {
    const Sixteen keys = find(entry, first);
    const uint32_t row_step = keys_.shuffled ? 16 : row_bytes(), chunk_step = keys_.chunk_stride();
    const auto row = [&](int i) { return smaller<uint32_t>(8 * i + lane_row(), keys.last); };
    TENON_UNROLL
    for (int i = 0; i < 4; ++i)
      chunks[i / 2][i % 2] =
          load_codes(keys.codes + (row(i % 2) * row_step + (i / 2 * 4 + lane_quad()) * chunk_step));
    scale = keys.scales[row(lane_quad() % 2)];
  }
  TENON_DEVICE void prefetch_keys(int entry, int first) const {
    const Sixteen keys = find(entry, first);
    const char* const line = keys.codes + lane() % kWarpKeys * 128;
    if (table_ != nullptr) prefetch(select<const void*>(lane() < kWarpKeys, line, keys.scales));
  }

  const ops::ScaledRows& keys_;
  const int* const table_;
  const int last_;
  int near_, far_;
};

}  // namespace tenon::hopper
