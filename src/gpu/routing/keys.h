// What the routers rank: integers that order like the floats, with 0 for an expert that is out.
#pragma once

#include "gpu/common/elements.h"
#include "ops/routing/problem.h"

namespace tenon::gpu {

TENON_DEVICE uint32_t key_of(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value + 0.0F);  // -0 ties with 0.
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}
TENON_DEVICE float value_of(uint32_t key) {
  return __builtin_bit_cast(float, key >> 31 != 0 ? key << 1 >> 1 : ~key);
}

TENON_DEVICE float logistic(float x) { return fast_reciprocal(1 + expf(-x)); }

struct BestTwo {
  uint32_t best, second;

  static TENON_DEVICE BestTwo of(BestTwo a, BestTwo b) {
    return {larger(a.best, b.best), larger(smaller(a.best, b.best), larger(a.second, b.second))};
  }
};

}  // namespace tenon::gpu
