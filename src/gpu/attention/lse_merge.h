// The merge of attention results over disjoint sets of keys, by their log-sum-exps:
//
//   lse = log sum_i exp lse_i;   out = sum_i exp(lse_i - lse) out_i
#pragma once

#include "gpu/attention/softmax.h"

namespace tenon::gpu {

/// A lane's elements of a merged row, before they are divided by `sum`. Both are relative to exp(max). One
/// result alone is {out, lse, 1}. Logarithms are natural, or with kBase2 base 2.
template <bool kBase2>
struct Merged {
  Floats values;
  float max, sum;

  static TENON_DEVICE Merged empty() { return {{}, -INFINITY, 0}; }

  /// Adds read(0) ... read(kInFlight - 1), in a fixed order. All are read before any is used.
  template <int kInFlight, class Read>
  TENON_DEVICE void add(Read read) {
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
      const float weight = exp(parts[i].max - base);
      sum += parts[i].sum * weight;
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) values.v[e] += parts[i].values.v[e] * weight;
    }
  }

  /// Adds those of each aligned group of `lanes` lanes, a power of two. All of the group get the same bits.
  TENON_DEVICE void add_lanes(int lanes) {
    const float own = max;
    max = group_max(max, lanes);
    const float weight = exp(own - base_of(max));
    sum = group_sum(sum * weight, lanes);
    values = reduce_group(scaled(values, weight), lanes, [](Floats a, const Floats& b) {
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) a.v[e] += b.v[e];
      return a;
    });
  }

 private:
  static TENON_DEVICE float exp(float x) { return kBase2 ? fast_exp2(x) : expf(x); }
};

}  // namespace tenon::gpu
