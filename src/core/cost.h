// What the costs that are in microseconds share. Their constants were fitted to sweeps of every configuration
// on an H100 and an H200 (docs/performance.md), and are taken to hold for each SM of any other card.
#pragma once

#include <cmath>

#include "core/backend.h"

namespace tenon::ops {

/// To move that many bytes to or from device memory, at 90% of its peak rate.
inline double memory_time(double bytes, const DeviceInfo& device) {
  return bytes / (0.9 * device.sm_bandwidth * device.sms);
}

/// The places for `resident` blocks that an SM leaves empty while it runs `blocks`. The next launch then
/// fills the SMs unevenly.
inline double spare_places(int64_t blocks, int resident) {
  return blocks > 1 ? static_cast<double>(ceil_div(blocks, resident) * resident - blocks) : 0;
}
/// The same as a share of all its places.
inline double empty_places(int64_t blocks, int resident) {
  const double spare = spare_places(blocks, resident);
  return blocks > 1 ? spare / (static_cast<double>(blocks) + spare) : 0;
}

/// For two kinds of work that run side by side, but not perfectly: 1.41 times either if they take equally
/// long.
inline double overlapped(double a, double b) { return std::sqrt(a * a + b * b); }
/// Likewise, 1.19 times.
inline double well_overlapped(double a, double b) { return std::sqrt(overlapped(a * a, b * b)); }

}  // namespace tenon::ops
