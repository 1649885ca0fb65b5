// Software prefetch. The hardware's own stops at each page and is slow to pick up a new row.
#pragma once

#include <cstdint>

#include "cpu/common/simd.h"

namespace tenon::cpu {

/// The address `bytes` past `base`, which need not be inside any object.
TENON_INLINE const void* beyond(const void* base, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes);
}

/// Asks for a line in the L2 cache, which can have more misses in flight than the L1.
TENON_INLINE void prefetch(const void* base, int64_t bytes) { __builtin_prefetch(beyond(base, bytes), 0, 2); }

/// The usual distance in bytes from one row to the next.
template <class T>
int64_t to_next_row(const ops::Rows& rows, int64_t inner_rows) {
  return int64_t{sizeof(T)} * (inner_rows > 1 ? rows.inner_stride : rows.outer_stride);
}

/// Rows that will be needed soon. A burst of prefetches stalls as soon as the core's few miss buffers are
/// full, so a loop that is bound by arithmetic takes this and asks for one row now and then.
struct WantedRows {
  const void* const* next = nullptr;
  const void* const* end = nullptr;
  int64_t bytes = 0;  ///< In each row

  TENON_INLINE void prefetch_next(int rows = 1) {
    for (; rows > 0 && next != end; --rows, ++next) {
      for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch(*next, i);
      prefetch(*next, bytes - 1);  // A row that is not aligned reaches into one more line.
    }
  }
};

}  // namespace tenon::cpu
