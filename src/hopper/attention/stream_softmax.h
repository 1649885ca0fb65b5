// The online softmax of the streaming kernel (stream.h), whose scores are transposed: a Fragment's rows are
// keys and its columns are query rows, so a row's scores are spread over all four warps.
//
// To find each row's largest would cost a step more than its exponentials do. But the row max need only be
// near it (`next_row_max`). So the warps vote on whether every row's still is, and look for the largest only
// if not. Thread r keeps row r's max, in smem.
#pragma once

#include "hopper/attention/stream_smem.h"
#include "hopper/attention/team.h"

namespace tenon::hopper {

template <class Shape, int kFrags>
class TransposedSoftmax {
 public:
  using Smem = StreamSoftmaxSmem<Shape>;
  using P = Shape::Pv;
  using Scores = Fragment[kFrags];

  TENON_DEVICE TransposedSoftmax(Smem& smem, const WarpgroupTeam<>& team) : smem_(smem), team_(team) {}

  /// The first of a lane's two keys in a step; the other is 8 on.
  static TENON_DEVICE int own_key() { return 16 * WarpgroupTeam<>::wave() + lane_row(); }

  /// For one thread of each row, before a barrier.
  template <class Problem>
  static TENON_DEVICE void begin_row(Smem& smem, const Problem& problem, const Sequence& s,
                                     const PackedRow& row, int index, float scale) {
    smem.pairs[index / 2].scale[index % 2] = scale;
    smem.pairs[index / 2].max[index % 2] = -INFINITY;
    smem.seen[index] = problem.seen_by(s, row.query);
    if (!Shape::kLatent)
      smem.biases[index] = {s.position(row.query), problem.slope(s.index, row.head) * kLog2E};
  }

  /// Replaces the dot products of the keys from `key` by P. Returns whether the accumulators must be rescaled
  /// by `factors`. Every warp has finished all that it did before when this returns.
  TENON_DEVICE bool step(const AttentionProblem& problem, Scores& scores, int key, bool masked) {
    float max[kFrags][2];
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) {
      const typename Smem::TwoRows rows = smem_.pairs[4 * t + lane_quad()];
      TENON_UNROLL
      for (int n = 0; n < 4; ++n) scores[t].v[n / 2][n % 2] *= rows.scale[n % 2];
      max[t][0] = rows.max[0];
      max[t][1] = rows.max[1];
    }
    if (masked || (!Shape::kLatent && is_biased(problem))) bias_and_mask(problem, scores, key + own_key());

    const bool moves = must_move(scores, max);
    if (moves) move(scores, max);
    each_column([&](int t, int j) {
      const float base = base_of(max[t][j]);
      scores[t].v[0][j] = fast_exp2(scores[t].v[0][j] - base);
      scores[t].v[1][j] = fast_exp2(scores[t].v[1][j] - base);
      sums_[t][j] += scores[t].v[0][j] + scores[t].v[1][j];
    });
    return moves;
  }

  /// Sets `factors` to factor_of(row, its max, its sum).
  template <class FactorOf>
  TENON_DEVICE void finish(FactorOf factor_of) {
    const Four sums = gather([&](int t, int j) { return sums_[t][j]; }, Sum{});
    if (thread() < kRows)
      smem_.factors[thread()] =
          factor_of(thread(), own_max(), (sums.v[0] + sums.v[1]) + (sums.v[2] + sums.v[3]));
    team_.sync();
  }

  /// Of the lane's two rows in fragment t
  TENON_DEVICE FloatPair factors(int t) const {
    return *reinterpret_cast<const FloatPair*>(&smem_.factors[row(t, 0)]);
  }

 private:
  static constexpr int kRows = 8 * kFrags;

  static TENON_DEVICE int thread() { return static_cast<int>(threadIdx.x % kWarpgroup); }
  static TENON_DEVICE int row(int t, int j) { return 8 * t + 2 * lane_quad() + j; }
  TENON_DEVICE float& own_max() const { return smem_.pairs[thread() / 2].max[thread() % 2]; }

  template <class Visit>
  static TENON_DEVICE void each_column(Visit visit) {
    TENON_UNROLL
    for (int n = 0; n < 2 * kFrags; ++n) visit(n / 2, n % 2);
  }

  TENON_DEVICE void bias_and_mask(const AttentionProblem& problem, Scores& scores, int first_key) const {
    if (!Shape::kLatent && problem.soft_cap > 0)
      each_acc(scores, [&](float& z, int, int, int) { z = soft_capped(problem, z); });
    each_acc(scores, [&](float& z, int i, int t, int j) {
      const int key = first_key + 8 * i;
      if constexpr (!Shape::kLatent) {
        const typename Smem::Bias bias = smem_.biases[row(t, j)];
        z -= bias.slope * fabsf(static_cast<float>(bias.position - key));
      }
      const KeyRange seen = smem_.seen[row(t, j)];
      z = key >= seen.begin && key < seen.end ? z : -INFINITY;
    });
  }

  /// Whether any logit lies too far above its row max, or in fp16, whether any row has none that reaches it.
  TENON_DEVICE bool must_move(const Scores& scores, const float (&max)[kFrags][2]) const {
    constexpr int kMasks = kNarrow<P> ? ceil_div(kFrags, 4) : 0;
    uint32_t words[1 + kMasks] = {};  // Then a bit for each row
    each_column([&](int t, int j) {
      const float above = fmaxf(scores[t].v[0][j], scores[t].v[1][j]) - max[t][j];
      words[0] |= above > kHeadroom<P> ? 1 : 0;
      if constexpr (kNarrow<P>) words[1 + t / 4] |= above >= 0 ? 1U << (t % 4 * 8 + j) : 0;
    });
    TENON_UNROLL
    for (int w = 0; w <= kMasks; ++w) {
      const uint32_t vote = redux_or(words[w] << 2 * lane_quad());
      if (lane() == 0) smem_.votes[w].word[team_.wave()] = vote;
    }
    team_.sync();
    bool moves = false;
    TENON_UNROLL
    for (int w = 0; w <= kMasks; ++w) {
      const Pack votes = smem_.votes[w];
      const uint32_t all = votes.word[0] | votes.word[1] | votes.word[2] | votes.word[3];
      moves |= all != (w == 0 ? 0 : ~0U >> (32 - smaller(kRows, 32)));
    }
    return moves;
  }

  TENON_DEVICE void move(const Scores& scores, float (&max)[kFrags][2]) {
    const Four largest =
        gather([&](int t, int j) { return fmaxf(scores[t].v[0][j], scores[t].v[1][j]); }, Max{});
    if (team_.wave() * kWave < kRows) {
      const float before = thread() < kRows ? own_max() : 0;
      // A sum of 2^20 at the highest row max so far stands in for the true one, which is spread over the
      // lanes.
      const float after =
          next_row_max<P>(before, fmaxf(fmaxf(largest.v[0], largest.v[1]), fmaxf(largest.v[2], largest.v[3])),
                          [&] { return fast_exp2(highest_ - before + 20); });
      highest_ = fmaxf(highest_, after);
      if (thread() < kRows) {
        own_max() = after;
        smem_.factors[thread()] = fast_exp2(before - base_of(after));
      }
    }
    team_.sync();
    each_column([&](int t, int j) {
      max[t][j] = smem_.pairs[4 * t + lane_quad()].max[j];
      sums_[t][j] *= smem_.factors[row(t, j)];
    });
  }

  /// Combines value(t, j) over each warp's keys, and gives thread r the four results for row r.
  template <class Value, class Combine>
  TENON_DEVICE Four gather(Value value, Combine combine) const {
    each_column([&](int t, int j) {
      float total = value(t, j);
      TENON_UNROLL
      for (int mask = 4; mask < kWave; mask *= 2)
        total = combine(total, map_words(total, [&](uint32_t word) { return shuffle_word_xor(word, mask); }));
      if (lane_row() == 0) smem_.of_warps[row(t, j)].v[team_.wave()] = total;
    });
    team_.sync();
    return smem_.of_warps[thread() % kRows];
  }

  Smem& smem_;
  const WarpgroupTeam<>& team_;
  float sums_[kFrags][2] = {};  ///< Over the lane's keys
  float highest_ = -INFINITY;
};

}  // namespace tenon::hopper
