// Stands in for src/gpu/arch/{cuda,amd}/counters.h.
#pragma once

#include <algorithm>
#include <vector>

#include "core/backend.h"

namespace tenon::gpu {

/// A kernel that uses more than it asked for finds no zeros there, and goes wrong.
inline std::span<int> kept_counters(int count, const ops::Launch& /*launch*/) {
  thread_local std::vector<int> counters;
  counters.assign(count + kMaxCounters, 1 << 30);
  std::fill_n(counters.begin(), count, 0);
  return std::span(counters).first(count);
}

}  // namespace tenon::gpu
