// The merge of attention results over disjoint sets of keys, by their log-sum-exps:
//
//   lse = log sum_i exp lse_i;   out = sum_i exp(lse_i - lse) out_i
#pragma once

#include "gpu/attention/softmax.h"

namespace tenon::gpu {

/// A lane's elements of a merged row, before they are divided by `sum`. Both are relative to exp(max). One
/// result alone is {out, lse, 1}. Logarithms are natural, or with kBase2 base 2.
template <class Values, bool kBase2>
struct Merged {
  Values values;
  float max, sum;

  static TENON_DEVICE Merged empty() { return {{}, -INFINITY, 0}; }

  /// Adds the first `count` of read(0) ... read(kInFlight - 1), in a fixed order. All are read, with no
  /// branch between the loads.
  template <int kInFlight, class Read>
  TENON_DEVICE void add(int count, Read read) {
    Merged parts[kInFlight + 1];
    parts[kInFlight] = *this;
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) parts[i] = read(i);
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) max = fmaxf(max, parts[i].max);
    const float base = base_of(max);
    values = {};
    sum = 0;
    TENON_UNROLL
    for (int i = 0; i <= kInFlight; ++i) {
      const float weight = i < count || i == kInFlight ? exp(parts[i].max - base) : 0;
      sum += parts[i].sum * weight;
      TENON_UNROLL
      for (int e = 0; e < kElements; ++e) values.v[e] += parts[i].values.v[e] * weight;
    }
  }

 private:
  static constexpr int kElements = sizeof(Values) / sizeof(float);
  static TENON_DEVICE float exp(float x) { return kBase2 ? fast_exp2(x) : expf(x); }
};

}  // namespace tenon::gpu
