// Intermediates with fp16's precision and fp32's range, so that only a result can overflow.
#pragma once

#include "core/views.h"

namespace tenon::ops {

TENON_INLINE int exponent_of(float x) {
  return static_cast<int>(__builtin_bit_cast(std::uint32_t, x) >> 23 & 0xff) - 127;
}

TENON_INLINE float power_of_two(int exponent) { return __builtin_bit_cast(float, (exponent + 127) << 23); }

/// Rounds as fp16 would if it had no largest exponent: the sum's last bit is the eleventh of x.
TENON_INLINE float to_half_precision(float x) {
  const float big = power_of_two(clamped(exponent_of(x), -14, 113) + 13);
  return __builtin_copysignf((__builtin_fabsf(x) + big) - big, x);
}

/// The least power of two, from 1 up, that divides such numbers of at most `amax` into fp16's range.
TENON_INLINE float half_range_scale(float amax) { return power_of_two(larger(exponent_of(amax) - 15, 0)); }

}  // namespace tenon::ops
