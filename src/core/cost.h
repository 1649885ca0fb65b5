// What the costs that are in microseconds share.
#pragma once

#include "core/backend.h"

namespace tenon::ops {

inline constexpr double kLaunchTime = 2;

/// To read that much from device memory.
inline double memory_time(double bytes, const DeviceInfo& device) { return bytes / (28e3 * device.sms); }

}  // namespace tenon::ops
