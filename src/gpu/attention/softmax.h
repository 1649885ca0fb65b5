// Scores, masks and the online softmax, for every attention kernel. Scores are held as Fragments whose rows
// are queries and whose columns are keys, and logarithms are base 2 until a result is written.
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
  float scale[kRowsPerLane];  ///< Turns the row's dot products into logits, and is positive.

  TENON_DEVICE void set(int i, const AttentionProblem& problem, const Sequence& s, int query, int head) {
    position[i] = s.position(query);
    slope[i] = problem.slope(s.index, head) * kLog2E;
  }
};

// Below, the key of a lane's score is first_key + key_offset(frag, column), and the offsets are constants.

TENON_DEVICE bool is_biased(const AttentionProblem& problem) {
  return problem.soft_cap > 0 || problem.alibi_slopes != nullptr;
}

/// cap * tanh(logit / cap)
TENON_DEVICE float soft_capped(const AttentionProblem& problem, float logit) {
  const float cap = problem.soft_cap * kLog2E;
  return cap - 2 * cap * fast_reciprocal(fast_exp2(logit * (2 * fast_reciprocal(problem.soft_cap))) + 1);
}

/// Turns dot products into logits: scale, soft cap and ALiBi.
template <int kFrags, class KeyOffset>
TENON_DEVICE void to_logits(Fragment (&scores)[kFrags], const AttentionProblem& problem,
                            const QueryRows& rows, int first_key, KeyOffset key_offset) {
  each_acc(scores, [&](float& z, int i, int, int) { z *= rows.scale[i]; });
  if (problem.soft_cap > 0) each_acc(scores, [&](float& z, int, int, int) { z = soft_capped(problem, z); });
  if (problem.alibi_slopes != nullptr) {
    each_acc(scores, [&](float& z, int i, int t, int j) {
      const auto distance = static_cast<float>(rows.position[i] - first_key);
      z -= rows.slope[i] * fabsf(distance - static_cast<float>(key_offset(t, j)));
    });
  }
}

template <int kFrags, class KeyOffset>
TENON_DEVICE void mask(Fragment (&scores)[kFrags], const AttentionProblem& problem, const QueryRows& rows,
                       int keys, int first_key, KeyOffset key_offset) {
  each_acc(scores, [&](float& z, int i, int t, int j) {
    const int lowest = rows.position[i] - problem.window_left - first_key;
    const int highest = smaller(rows.position[i] + problem.window_right, keys - 1) - first_key;
    z = key_offset(t, j) < lowest ? -INFINITY : z;
    z = key_offset(t, j) > highest ? -INFINITY : z;
  });
}

/// What P is counted from. For a row that has seen no key, 0 keeps it from being NaN.
TENON_DEVICE float base_of(float row_max) { return row_max == -INFINITY ? 0 : row_max; }

/// Whether a P that is rounded to this type has less range than fp32.
template <class P>
inline constexpr bool kNarrow = std::is_same_v<P, F16>;

/// The floor of log2, for a positive number; -127 for 0.
TENON_DEVICE int exponent_of(float value) { return (__builtin_bit_cast(int, value) >> 23 & 0xff) - 127; }

TENON_DEVICE float power_of_two_below(float value) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & 0x7f800000);
}

/// What turns a row's accumulators into its result.
struct RowTotal {
  float factor;
  float lse;  ///< In base 2
};

/// For a row whose P is exp2(logit - row_max) and adds up to row_sum; `sink` is one more logit, or -inf.
template <class P = float>
TENON_DEVICE RowTotal row_total(float row_max, float row_sum, float sink) {
  if constexpr (kNarrow<P>) {
    // row_max may have sunk far below the LSE, so the sum's exponent goes back to it.
    const int exponent = larger(exponent_of(row_sum), 0);
    const float scale = fast_exp2(static_cast<float>(-exponent));
    const RowTotal total = row_total(row_max + static_cast<float>(exponent), row_sum * scale, sink);
    return {total.factor * scale, total.lse};
  }
  const float new_max = fmaxf(row_max, sink);
  const float base = base_of(new_max);
  const float rescale = fast_exp2(row_max - base);
  const float total = row_sum * rescale + fast_exp2(sink - base);
  return {total == 0 ? 0 : rescale / total, base + log2f(total)};
}

/// `row_total` for a row that has seen all its keys: adds the head's sink and the output scale, and writes
/// the LSE if `writes_lse`. Returns the factor.
template <class P = float>
TENON_DEVICE float finalize_row(const AttentionProblem& problem, int token, int head, float row_max,
                                float row_sum, bool writes_lse) {
  const RowTotal total =
      row_total<P>(row_max, row_sum, problem.sinks != nullptr ? problem.sinks[head] * kLog2E : -INFINITY);
  if (writes_lse && problem.lse.data != nullptr) problem.lse.at(token, head) = total.lse * kLn2;
  return problem.out_scale != nullptr ? total.factor / *problem.out_scale : total.factor;
}

/// How far a logit may lie above the row max.
template <class P>
inline constexpr float kHeadroom = kNarrow<P> ? 15 : 3;

/// The row max, the logit whose P is 1, after a step whose largest is step_max. largest_sum() gives the
/// largest of the lanes' row sums so far. For a whole wave.
///
/// It is not a true maximum: it moves only when it must, because each move costs a rescale. In bf16, which
/// has the range of fp32, it lags just so little that a key which outweighs the rest still gets an exact 1.
/// fp16 would lose a faint key, and many faint keys may outweigh a heavy one. So there it follows the logits
/// down as well as up, and gives the heaviest key of each step a P from 1 to 2^15.
template <class P, class Sum>
TENON_DEVICE float next_row_max(float row_max, float step_max, Sum largest_sum) {
  const bool rises = step_max - row_max > kHeadroom<P>;
  if constexpr (!kNarrow<P>) return rises ? step_max : row_max;

  const auto is_fine = [](float logit) { return fabsf(logit) < 0x1p20F; };  // Coarser floats could overshoot.
  const bool moves = rises || (step_max < row_max && step_max != -INFINITY && is_fine(row_max));
  if (!any_lane(moves)) return row_max;
  // The accumulators must stay within fp32's range.
  const float lowest = row_max + static_cast<float>(exponent_of(largest_sum()) - 80);
  return moves ? fmaxf(is_fine(step_max) ? step_max - 11 : step_max, lowest) : row_max;
}

/// With a scale for each token of V, P carries the scale, and the accumulators count in multiples of `unit`.
/// To keep P within fp16 that is near the step's largest scale, as far down as the accumulators have room
/// for.
struct ValueUnit {
  float unit = 0x1p-100F;
  float least = 0x1p-100F;

  /// Returns what the accumulators must be multiplied by.
  TENON_DEVICE float move_to(float largest_scale) {
    const float wanted = power_of_two_below(largest_scale * 1.9999999F);
    const float before = unit;
    least = fmaxf(least, wanted * 0x1p-14F);
    unit = fmaxf(least, wanted);
    return before * fast_reciprocal(unit);
  }
  /// What multiplies the accumulators in the end
  TENON_DEVICE float of(const ops::CacheSide& v) const { return v.token_scales ? unit : common_scale(v); }
};

template <class P>
struct OnlineSoftmax {
  float row_max[kRowsPerLane];  ///< See `next_row_max`.
  float row_sum[kRowsPerLane];  ///< This lane's share of the sum of P
  float rescale[kRowsPerLane];  ///< The last step's rescale factor

  TENON_DEVICE OnlineSoftmax() {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      row_max[i] = -INFINITY;
      row_sum[i] = 0;
      rescale[i] = 1;
    }
  }

  /// Replaces the scores by P. A logit is its score times scale(row), which is positive.
  template <int kFrags, class Scale>
  TENON_DEVICE void step(Fragment (&scores)[kFrags], Scale scale) {
    float step_max[kRowsPerLane] = {};
    float base[kRowsPerLane];
    each_acc(scores,
             [&](float& z, int i, int t, int j) { step_max[i] = t + j == 0 ? z : fmaxf(step_max[i], z); });
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) step_max[i] = quad_max(step_max[i]) * scale(i);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const float new_max = next_row_max<P>(row_max[i], step_max[i], [&] { return quad_max(row_sum[i]); });
      base[i] = base_of(new_max);
      rescale[i] = fast_exp2(row_max[i] - base[i]);
      row_max[i] = new_max;
      row_sum[i] *= rescale[i];
    }
    each_acc(scores, [&](float& z, int i, int, int) {
      z = fast_exp2(z * scale(i) - base[i]);
      if constexpr (!kNarrow<P>) row_sum[i] += z;
    });
    if constexpr (kNarrow<P>) {
      // Added one by one to a heavy key's, faint terms would be rounded away, as fp16 results show.
      float run[kRowsPerLane] = {};
      each_acc(scores, [&](float& z, int i, int t, int j) {
        const int place = (t * kLaneColumns + j) % 8;
        run[i] = place == 0 ? z : run[i] + z;
        if (place == 7 || t * kLaneColumns + j == kFrags * kLaneColumns - 1) row_sum[i] += run[i];
      });
    }
  }

  /// Makes the next rescale of the accumulators, but not of the sums, multiply by this too.
  TENON_DEVICE void rescale_by(float factor) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) rescale[i] *= factor;
  }

  /// False once the largest logits have been seen, which is most of the time in a long sequence.
  TENON_DEVICE bool rescaled() const {
    bool any = false;
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) any |= rescale[i] != 1;
    return any_lane(any);
  }

  /// Brings the accumulators of PV into line with the new row max.
  template <int kFrags>
  TENON_DEVICE void rescale_o(Fragment (&acc)[kFrags]) const {
    each_acc(acc, [&](float& value, int i, int, int) { value *= rescale[i]; });
  }
};

}  // namespace tenon::gpu
