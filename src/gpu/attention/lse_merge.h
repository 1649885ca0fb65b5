// The merge of attention results over disjoint sets of keys, by their log-sum-exps:
//
//   lse = log sum_i exp lse_i;   out = sum_i exp(lse_i - lse) out_i
#pragma once

#include "gpu/attention/softmax.h"

namespace tenon::gpu {

/// A lane's kEights * 8 elements of a merged row, before they are divided by `sum`. Both are relative to
/// exp(max). One result alone is {out, lse, 1}. Logarithms are natural, or with kBase2 base 2.
template <int kEights, bool kBase2>
struct Merged {
  Floats values[kEights];
  float max, sum;

  static TENON_DEVICE Merged empty() { return {{}, -INFINITY, 0}; }

  /// Adds read(0) ... read(kInFlight - 1), in a fixed order. All are read before any is used.
  template <int kInFlight, class Read>
  TENON_DEVICE void add(Read read) {
    Merged parts[kInFlight];
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) parts[i] = read(i);
    float largest = max;
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) largest = fmaxf(largest, parts[i].max);
    rebase(largest);
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) plus(parts[i], exp(parts[i].max - base_of(max)));
  }

  /// Adds those of each aligned group of `lanes` lanes, a power of two. All of the group get the same bits.
  TENON_DEVICE void add_lanes(int lanes) {
    rebase(group_max(max, lanes));
    *this = reduce_group(*this, lanes, [](Merged a, const Merged& b) {
      a.plus(b, 1);
      return a;
    });
  }

 private:
  static TENON_DEVICE float exp(float x) { return kBase2 ? fast_exp2(x) : expf(x); }

  TENON_DEVICE void rebase(float new_max) {
    const float weight = exp(max - base_of(new_max));
    max = new_max;
    sum *= weight;
    TENON_UNROLL
    for (Floats& eight : values) eight = scaled(eight, weight);
  }
  TENON_DEVICE void plus(const Merged& other, float weight) {
    sum += other.sum * weight;
    TENON_UNROLL
    for (int e = 0; e < 8 * kEights; ++e) values[e / 8].v[e % 8] += other.values[e / 8].v[e % 8] * weight;
  }
};

}  // namespace tenon::gpu
