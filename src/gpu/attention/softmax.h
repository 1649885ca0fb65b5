// Scores, masks and the running softmax, for every attention kernel. Scores are held as Tiles whose rows are
// queries and whose columns are keys, and logarithms are base 2 until a result is written.
#pragma once

#include "gpu/common/elements.h"
#include "ops/attention/problem.h"

namespace tenon::gpu {

using ops::AttentionProblem;
using ops::KeyRange;
using ops::Sequence;

inline constexpr float kLn2 = 0.69314718F;

/// A scale that is one number for the whole cache, or 1.
TENON_DEVICE float common_scale(const ops::CacheSide& side) {
  return side.scale != nullptr && !side.token_scales ? *side.scale : 1.0F;
}

/// What a lane needs to know about its rows of the scores.
struct QueryRows {
  int position[kRowsPerLane];
  float slope[kRowsPerLane];
  float scale[kRowsPerLane];  ///< Of the row's dot products

  TENON_DEVICE void set(int i, const AttentionProblem& problem, const Sequence& s, int query, int head) {
    position[i] = s.position(query);
    slope[i] = problem.slope(s.index, head) * kLog2E;
    scale[i] = problem.scale * common_scale(problem.kv.k);
  }
};

// Below, the key of a lane's score is first_key + key_offset(tile, column), and the offsets are constants.

/// Turns dot products into logits: scale, soft cap and ALiBi.
template <int kTiles, class KeyOffset>
TENON_DEVICE void to_logits(Tile (&scores)[kTiles], const AttentionProblem& problem, const QueryRows& rows,
                            int first_key, KeyOffset key_offset) {
  if (problem.soft_cap > 0) {
    const float inner = 2 * kLog2E * fast_reciprocal(problem.soft_cap);
    const float cap = problem.soft_cap * kLog2E;
    each_sum(scores, [&](float& z, int i, int, int) {
      z = cap - 2 * cap * fast_reciprocal(fast_exp2(z * (rows.scale[i] * inner)) + 1);  // cap * tanh
    });
  } else {
    each_sum(scores, [&](float& z, int i, int, int) { z *= rows.scale[i] * kLog2E; });
  }
  if (problem.alibi_slopes != nullptr) {
    each_sum(scores, [&](float& z, int i, int t, int j) {
      const auto distance = static_cast<float>(rows.position[i] - first_key);
      z -= rows.slope[i] * fabsf(distance - static_cast<float>(key_offset(t, j)));
    });
  }
}

template <int kTiles, class KeyOffset>
TENON_DEVICE void mask(Tile (&scores)[kTiles], const AttentionProblem& problem, const QueryRows& rows,
                       int keys, int first_key, KeyOffset key_offset) {
  each_sum(scores, [&](float& z, int i, int t, int j) {
    const int lowest = rows.position[i] - problem.window_left - first_key;
    const int highest = smaller(rows.position[i] + problem.window_right, keys - 1) - first_key;
    z = key_offset(t, j) < lowest ? -INFINITY : z;
    z = key_offset(t, j) > highest ? -INFINITY : z;
  });
}

/// The keys that every one of the queries first..last sees; a tile inside them needs no mask.
TENON_DEVICE KeyRange unmasked_keys(const AttentionProblem& problem, const Sequence& s, int first, int last) {
  return {s.position(last) - problem.window_left,
          smaller(s.position(first) + problem.window_right + 1, s.keys)};
}

/// What weights are counted from. For a row that has seen no key, 0 keeps them from being NaN.
TENON_DEVICE float base_of(float top) { return top == -INFINITY ? 0 : top; }

/// Whether weights that are rounded to this type have less range than fp32.
template <class Weight>
inline constexpr bool kNarrow = std::is_same_v<Weight, F16>;

/// The floor of log2, for a positive number; -127 for 0.
TENON_DEVICE int exponent_of(float value) { return (__builtin_bit_cast(int, value) >> 23 & 0xff) - 127; }

/// What turns a row's weighted sum of values into its result.
struct RowTotal {
  float factor;
  float log2_sum;
};

/// For a row whose weights are exp2(logit - top) and add up to `sum`; `sink` is one more logit, or -inf.
template <class Weight = float>
TENON_DEVICE RowTotal row_total(float top, float sum, float sink) {
  if constexpr (kNarrow<Weight>) {
    // The top may have sunk far below the LSE, so the sum's exponent goes back to it.
    const int exponent = larger(exponent_of(sum), 0);
    const float unit = fast_exp2(static_cast<float>(-exponent));
    const RowTotal total = row_total(top + static_cast<float>(exponent), sum * unit, sink);
    return {total.factor * unit, total.log2_sum};
  }
  const float new_top = fmaxf(top, sink);
  const float base = base_of(new_top);
  const float shrink = fast_exp2(top - base);
  const float total = sum * shrink + fast_exp2(sink - base);
  return {total == 0 ? 0 : shrink / total, base + log2f(total)};
}

/// `row_total` for a row that has seen all its keys: adds the head's sink and the output scale, and writes
/// the LSE if `writes_lse`. Returns the factor.
template <class Weight = float>
TENON_DEVICE float close_row(const AttentionProblem& problem, int token, int head, float top, float sum,
                             bool writes_lse) {
  const RowTotal total =
      row_total<Weight>(top, sum, problem.sinks != nullptr ? problem.sinks[head] * kLog2E : -INFINITY);
  if (writes_lse && problem.lse.data != nullptr) problem.lse.at(token, head) = total.log2_sum * kLn2;
  return problem.out_scale != nullptr ? total.factor / *problem.out_scale : total.factor;
}

/// The logit whose weight is 1, for a step whose largest is `largest`. Weights are rounded to Weight, and
/// largest_sum() gives the largest of the lanes' sums of the row's earlier ones. For a whole wave.
///
/// bf16 has the range of fp32, so the largest logit so far will do. fp16 would lose a faint key, and many
/// faint keys may outweigh a heavy one. So there the top follows the logits down as well as up, and gives the
/// heaviest key of each step a weight from 1 to 2^15. It moves only when it must, because the sums move with
/// it; for that reason it also lags for an fp8 cache, whose widening leaves no time to spare.
template <class Weight, class Stored, class Sum>
TENON_DEVICE float moved_top(float top, float largest, Sum largest_sum) {
  if constexpr (!kNarrow<Weight> && !std::is_same_v<Stored, Fp8>) return fmaxf(top, largest);
  const auto is_fine = [](float logit) { return fabsf(logit) < 0x1p20F; };  // Coarser floats could overshoot.
  const auto wanted = [&] { return is_fine(largest) ? largest - 11 : largest; };
  const bool rises = largest - top > 15;
  if constexpr (!kNarrow<Weight>) return rises ? wanted() : top;

  const bool moves = rises || (largest < top && largest != -INFINITY && is_fine(top));
  if (!any_lane(moves)) return top;
  const float lowest = top + static_cast<float>(exponent_of(largest_sum()) - 80);  // The sums must fit fp32.
  return moves ? fmaxf(wanted(), lowest) : top;
}

template <class Weight, class Stored>
struct Softmax {
  float top[kRowsPerLane];     ///< See `moved_top`.
  float sum[kRowsPerLane];     ///< This lane's share of the sum of weights
  float shrink[kRowsPerLane];  ///< What the last step multiplied earlier weights by

  TENON_DEVICE Softmax() {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      top[i] = -INFINITY;
      sum[i] = 0;
      shrink[i] = 1;
    }
  }

  /// Replaces each score by its weight. A logit is score * scale, with scale > 0.
  template <int kTiles>
  TENON_DEVICE void step(Tile (&scores)[kTiles], float scale = 1) {
    step_rows(scores, [&](int /*row*/) { return scale; });
  }
  /// The same with a scale(row).
  template <int kTiles, class Scale>
  TENON_DEVICE void step_rows(Tile (&scores)[kTiles], Scale scale) {
    float largest[kRowsPerLane] = {};
    float base[kRowsPerLane];
    each_sum(scores,
             [&](float& z, int i, int t, int j) { largest[i] = t + j == 0 ? z : fmaxf(largest[i], z); });
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) largest[i] = row_max(largest[i]) * scale(i);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const float new_top = moved_top<Weight, Stored>(top[i], largest[i], [&] { return row_max(sum[i]); });
      base[i] = base_of(new_top);
      shrink[i] = fast_exp2(top[i] - base[i]);
      top[i] = new_top;
      sum[i] *= shrink[i];
    }
    each_sum(scores, [&](float& z, int i, int, int) {
      z = fast_exp2(z * scale(i) - base[i]);
      if constexpr (!kNarrow<Weight>) sum[i] += z;
    });
    if constexpr (kNarrow<Weight>) {
      // Added one by one to a heavy key's, faint weights would be rounded away, as fp16 results show.
      static_assert(kTiles * kLaneColumns % 8 == 0);
      float run[kRowsPerLane] = {};
      each_sum(scores, [&](float& z, int i, int t, int j) {
        const int place = (t * kLaneColumns + j) % 8;
        run[i] = place == 0 ? z : run[i] + z;
        if (place == 7) sum[i] += run[i];
      });
    }
  }

  /// False once the largest logits have been seen, which is most of the time in a long sequence.
  TENON_DEVICE bool shrank() const {
    bool any = false;
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) any |= shrink[i] != 1;
    return any_lane(any);
  }

  /// Brings a weighted sum from before the last step into line with the new weights.
  template <int kTiles>
  TENON_DEVICE void rescale(Tile (&sums)[kTiles]) const {
    each_sum(sums, [&](float& value, int i, int, int) { value *= shrink[i]; });
  }
};

}  // namespace tenon::gpu
