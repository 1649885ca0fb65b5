// The rotation of one token's heads. Its table row is spread once to an entry for each element, with the
// sine's sign folded in, so that both styles are y[i] = x[i] cos[i] + x[partner of i] sin[i].
#pragma once

#include "core/half_range.h"
#include "cpu/common/convert.h"
#include "ops/rope/problem.h"

namespace tenon::cpu {

using ops::RopeProblem;

/// A head, with room to read a whole vector from any element.
struct Head {
  alignas(kCacheLine) float values[ops::kMaxHeadSize + kLanes] = {};
};

/// The end of a step: rounds to T's precision, in fp32's range.
template <class T>
TENON_INLINE Floats held(Floats x) {
  if (std::is_same_v<T, Bf16> || max_lanes(abs(x)) <= 65504) return rounded<T>(x);
  for (int i = 0; i < kLanes; ++i) x[i] = ops::to_half_precision(x[i]);
  return x;
}

class Rotation {
 public:
  Rotation(const RopeProblem& p, int token) : width_(p.positions ? p.rotary_width : 0), neox_(p.neox) {
    if (width_ == 0) return;
    spread(p, token, p.cos, 1, cos_.values);
    spread(p, token, p.sin, -1, sin_.values);
  }

  /// Rotates the elements from x on, in place.
  void apply(float* x) const {
    const float *cos = cos_.values, *sin = sin_.values;
    if (neox_) {
      const int half = width_ / 2;
      for (int i = 0, j = half; i < half; i += kLanes, j += kLanes) {
        const Floats a = load(x + i), b = load(x + j);
        store(x + i, fma(a, load(cos + i), b * load(sin + i)), half - i);
        store(x + j, fma(b, load(cos + j), a * load(sin + j)), half - i);
      }
    } else {
      for (int i = 0; i < width_; i += kLanes) {
        const Floats a = load(x + i);
        store(x + i, fma(a, load(cos + i), swap_lanes<1>(a) * load(sin + i)), width_ - i);
      }
    }
  }

 private:
  /// `first_sign` multiplies the entry of the first element of each pair.
  void spread(const RopeProblem& p, int token, const ops::Rows& table, float first_sign,
              float* target) const {
    const int half = width_ / 2;
    alignas(kCacheLine) float entries[ops::kMaxHeadSize + kLanes];  // A read stores whole vectors.
    const auto read = [&](int pair, int first, int count) {
      const int64_t start = table.offset(p.table_row(token, pair)) + first;
      read_row(entries + first, element(table.data, p.table_dtype, start), p.table_dtype, count);
    };
    if (!p.axes) read(0, 0, p.entry_per_element ? width_ : half);
    for (int pair = 0; pair < half; ++pair) {
      const int a = neox_ ? pair : 2 * pair, b = neox_ ? pair + half : a + 1;
      const int entry_a = p.entry_per_element ? a : pair, entry_b = p.entry_per_element ? b : pair;
      if (p.axes) read(pair, entry_a, 1);
      if (p.axes && entry_b != entry_a) read(pair, entry_b, 1);
      target[a] = first_sign * entries[entry_a];
      target[b] = entries[entry_b];
    }
  }

  int width_;
  bool neox_;
  Head cos_, sin_;
};

}  // namespace tenon::cpu
