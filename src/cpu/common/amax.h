// The largest magnitude of a run of values, from which a quantiser takes its scale.
#pragma once

#include "cpu/common/convert.h"

namespace tenon::cpu {

/// NaN if any value is: magnitudes order like their bits, and NaN's are the highest.
class Amax {
 public:
  template <class T>
  TENON_INLINE Amax& add(const T* values, int count) {
    for (int i = 0; i < count; i += kLanes) lanes_ = higher(lanes_, abs(load(values + i, count - i)));
    return *this;
  }
  TENON_INLINE float value() const { return fold(lanes_); }

 private:
  TENON_INLINE static Floats higher(Floats a, Floats b) {
    const Ints x = as<Ints>(a), y = as<Ints>(b);
    return as<Floats>(x > y ? x : y);
  }
  template <int kBit = kLanes / 2>
  TENON_INLINE static float fold(Floats x) {
    if constexpr (kBit == 0) {
      return x[0];
    } else {
      return fold<kBit / 2>(higher(x, swap_lanes<kBit>(x)));
    }
  }

  Floats lanes_{};
};

TENON_INLINE Floats infinity_to_nan(Floats x) { return x + 0 * x; }

/// Ignores NaN and infinity.
template <class T>
TENON_INLINE float finite_amax(const T* values, int count) {
  Floats amax{};
  for (int i = 0; i < count; i += kLanes) amax = max(abs(infinity_to_nan(load(values + i, count - i))), amax);
  return max_lanes(amax);
}

}  // namespace tenon::cpu
