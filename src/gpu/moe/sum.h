// The last step of the expert layer.
//
//   out[t] = sum_j weights[t, j] * y[t * k + j]      in fp32, and in the order of j
#pragma once

#include "gpu/moe/layer.h"

namespace tenon::gpu {

inline constexpr int kUsualChoices = 10;  ///< The most that common models have, a shared expert included

/// y's type in a layer of type T
template <class T>
using Summand = std::conditional_t<std::is_same_v<T, F16>, float, T>;

/// One thread's sum of kPacks packs of a token, a wave's width apart from `column` and before `end`. It loads
/// kInFlight rows of y at a time. kept(pair) is as in Layer::kept; a row that was not kept holds anything.
template <class T, int kInFlight, int kPacks = 1, class Kept>
TENON_DEVICE void sum_choices(const MoeProblem& problem, const ops::Rows& y, int token, int column, int end,
                              bool aligned_out, Kept kept) {
  using Y = Summand<T>;
  constexpr int kApart = 8 * kWave;
  const int top_k = problem.choices.top_k;
  Floats sums[kPacks] = {};
  for (int first = 0; first < top_k; first += kInFlight) {
    Raw<Y> rows[kInFlight][kPacks];
    float weights[kInFlight];
    int states[kInFlight];
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int j = smaller(first + i, top_k - 1);
      TENON_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const Y* const source = y.row<Y>(token * top_k + j) + column + p * kApart;
        const int left = p == 0 || column + p * kApart < end ? top_k - first - i : 0;
        if constexpr (std::is_same_v<Y, float>) {
          rows[i][p] = load(source, left, true);  // Its two loads share sectors, so they go through L1.
        } else {
          rows[i][p] = stream(source, left, true);
        }
      }
      weights[i] = problem.weight_first ? 1 : problem.choices.weight(token, j);
      states[i] = kept(token * top_k + j);
    }
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= top_k || states[i] == 0) continue;
      const float weight = states[i] == Layer::kSpoiled ? ops::kNan : weights[i];
      TENON_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const Floats terms = to_floats<Y>(rows[i][p]);
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) sums[p].v[e] += weight * terms.v[e];
      }
    }
  }
  TENON_UNROLL
  for (int p = 0; p < kPacks; ++p) {
    store(problem.out.row<T>(token) + column + p * kApart, from_floats<T>(sums[p]), end - column - p * kApart,
          aligned_out);
  }
}

inline bool has_aligned_out(const MoeProblem& problem) {
  return problem.hidden() % 8 == 0 && problem.out.aligned(2);
}

}  // namespace tenon::gpu
