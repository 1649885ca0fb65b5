#pragma once

#include "ops/cache/problem.h"

namespace tenon::ops {

/// Serves rope, write_cache and rope_and_cache. Each head of each token goes through
///   q: norm -> rotate -> q_out, and zeros;   k: norm -> rotate -> k_out, and the cache;   v: the cache
/// and a step whose pointer is null is left out. Values are rounded to `dtype` after the norm and after the
/// rotation. The cache gets value * (1 / scale). With slots, k and v of a skipped token go nowhere.
struct RopeProblem {
  DType dtype = DType::Other;
  int tokens = 0;
  int q_heads = 0, k_heads = 0, v_heads = 0;  ///< 0 for a tensor left out
  int head_size = 0;                          ///< Of q and k; v's is cache.v.head_size
  Rows q, k, v, q_out, k_out, zeros;

  const void* q_norm_weight = nullptr;
  const void* k_norm_weight = nullptr;
  float norm_eps = 0;

  const int64_t* positions = nullptr;
  const int64_t* offsets = nullptr;
  Rows cos, sin;
  DType table_dtype = DType::Other;
  int64_t table_rows = 0;
  int rotary_begin = 0, rotary_width = 0;
  bool neox = true;
  bool entry_per_element = false;  ///< The tables are rotary_width wide, not half that.

  const int64_t* slots = nullptr;
  int slot_count = 0;
  Cache cache;  ///< cache.k.data may be null for a cache with no slots; test `caches`.
  bool caches = false;

  const int* axes = nullptr;  ///< Each pair's row of `positions`; null if that has one row
  int last_axis = 0;
  int64_t axis_stride = 0;

  TENON_INLINE int64_t clamped_row(int64_t position, int64_t offset) const {
    // Unsigned, so that the sum of two wild indices wraps instead of overflowing.
    return clamped<int64_t>(static_cast<int64_t>(position + static_cast<std::uint64_t>(offset)), 0,
                            table_rows - 1);
  }
  TENON_INLINE int64_t table_row(int token, int pair = 0) const {
    const int axis = axes != nullptr ? clamped(axes[pair], 0, last_axis) : 0;
    return clamped_row(positions[axis * axis_stride + token], offsets != nullptr ? offsets[token] : 0);
  }
  TENON_INLINE int checked_slot(int64_t given) const {
    return given >= 0 && given < int64_t{cache.blocks} * cache.page.value ? static_cast<int>(given) : -1;
  }
  /// The token's slot, or -1 if it is skipped.
  TENON_INLINE int slot(int token) const { return checked_slot(token < slot_count ? slots[token] : -1); }
};

}  // namespace tenon::ops
