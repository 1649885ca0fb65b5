// The last step of the expert layer.
//
//   out[t] = sum_j weights[t, j] * y[t * k + j]      in fp32, and in the order of j
#pragma once

#include "gpu/common/lanes.h"
#include "gpu/moe/layer.h"

namespace tenon::gpu {

inline constexpr int kUsualChoices = 10;  ///< The most that common models have, a shared expert included

/// y's type in a layer of type T
template <class T>
using Summand = std::conditional_t<std::is_same_v<T, F16>, float, T>;

/// A wave's sum of a token's columns from `first_column`, and before `end`. A lane has kPacks packs, a wave's
/// width apart, and loads them from the usual number of rows at once, or half that in fp32. kept(pair) is as
/// in Layer::kept; a row that was not kept holds anything.
template <class T, int kPacks = 1, class Kept>
TENON_DEVICE void sum_choices(const MoeProblem& problem, const ops::Rows& y, int token, int first_column,
                              int end, bool aligned_out, Kept kept) {
  using Y = Summand<T>;
  constexpr int kInFlight = kUsualChoices * 2 / sizeof(Y), kApart = 8 * kWave;
  const int top_k = problem.choices.top_k, column = first_column + 8 * lane();
  const Y* source = y.row<Y>(token * top_k) + column;
  Floats sums[kPacks] = {};
  for (int first = 0; first < top_k; first += kInFlight) {
    Raw<Y> rows[kInFlight][kPacks];
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i, source += y.outer_stride) {
      TENON_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const int left = column + p * kApart < end ? top_k - first - i : 0;
        if constexpr (std::is_same_v<Y, float>) {  // Its two loads share sectors, so they go through L1.
          rows[i][p] = load(source + p * kApart, left, true);
        } else {
          rows[i][p] = stream(source + p * kApart, left, true);
        }
      }
    }
    // Lane i looks up row i: for each lane to find all their addresses would take longer than the sum.
    const int j = smaller(first + lane(), top_k - 1);
    const float given = problem.weight_first ? 1 : problem.choices.weight(token, j);
    const int state = kept(token * top_k + j);
    const float own_weight = state == Layer::kSpoiled ? ops::kNan : given;
    const int own_adds = first + lane() < top_k ? state : 0;
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = shuffle(own_weight, i);
      if (shuffle(own_adds, i) == 0) continue;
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
