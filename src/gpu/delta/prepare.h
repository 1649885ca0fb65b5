// The first launch of the chunked delta rule: all that does not depend on the state. A block has a chunk of
// one value head, and a thread one column of its q, k and decays d, for all the tokens.
//
// The pair matrices have terms q_i k_j d_(j+1) ... d_i, which no single scaling of the operands gives without
// overflow, since the decays have no lower bound. So the triangle is cut in halves, five times over. At each
// level the pairs have j in the first half of a span and i in the second, and both operands decay to or from
// the point between those, by factors of at most 1. Each level is two 16 x 16 products, and extends the
// factors for the next. After the last they reach the chunk's ends.
#pragma once

#include "gpu/delta/chunk.h"

namespace tenon::gpu {

class ChunkPreparation {
 public:
  static constexpr int kThreads = kDeltaSize;

  struct Smem {
    /// q and k; or at a level, the second halves of both and the first halves of k. The padding avoids bank
    /// conflicts.
    Pack rows[2 * kChunkTokens][kDeltaSize / 8 + 4];
    alignas(16) float a[kChunkTokens][kChunkTokens];
    Square p;
    alignas(16) float q_scales[kChunkTokens], k_scales[kChunkTokens], betas[kChunkTokens],
        decays[kChunkTokens];
  };

  TENON_DEVICE ChunkPreparation(const DeltaProblem& problem, const Chunk<ChunkRecord>& chunk, Smem& smem)
      : problem_(problem), chunk_(chunk), smem_(smem) {}

  TENON_DEVICE void run() {
    read_inputs();
    normalise();
    pair_levels<1>();
    __syncthreads();  // The pair matrices are whole.

    const auto v_channel = channel(problem_.v, chunk_.head);
    ChunkOperands& operands = chunk_.record->operands;
    reinterpret_cast<Pack*>(&operands.p)[column()] = reinterpret_cast<const Pack*>(&smem_.p)[column()];
    operands.decay[column() / 4].v[column() % 4] = decays_[0];
    TENON_UNROLL
    for (int i = 0; i < kChunkTokens / 8; ++i)
      operands.k[column() / 32].eight(column() % 32, i) = pack(k_to_end_ + 8 * i);
    TENON_UNROLL
    for (int t = 0; t < kChunkTokens; ++t)
      operands.q[column() / 32].at(t, column() % 32) = from_float<Bf16>(q_[t]);

    Column v;
    v_channel.values(problem_, v);
    solve(k_, v);
    TENON_UNROLL
    for (int t = 0; t < kChunkTokens; ++t)
      operands.w[column() / 32].at(t, column() % 32) = from_float<Bf16>(-k_[t]);
    TENON_UNROLL
    for (int i = 0; i < kChunkTokens / 8; ++i) chunk_.record->values[column()][i] = pack(v + 8 * i);
  }

 private:
  using Column = float[kChunkTokens];
  static constexpr int kHalf = kChunkTokens / 2;

  static TENON_DEVICE int column() { return thread_index(); }
  static TENON_DEVICE Pack pack(const float* x) {
    return from_floats<Bf16>({x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]});
  }
  TENON_DEVICE void put(int row, float value) const {
    reinterpret_cast<Bf16*>(smem_.rows[row])[column()] = from_float<Bf16>(value);
  }

  TENON_DEVICE Channel<kChunkTokens> channel(const DeltaInput& x, int head) const {
    return {problem_, chunk_.s, x, head, column(), chunk_.first};
  }
  /// Gives the tokens past the last a value that changes nothing.
  TENON_DEVICE void pad(Column& values, float neutral) const {
    if (chunk_.tokens == kChunkTokens) return;
    TENON_UNROLL
    for (int t = 1; t < kChunkTokens; ++t) values[t] = t < chunk_.tokens ? values[t] : neutral;
  }

  /// The betas go through smem, and so do decays that all columns share.
  TENON_DEVICE void read_inputs() {
    const int key_head = problem_.group.divide(chunk_.head), own = smaller(thread_index(), chunk_.tokens - 1);
    const auto q = channel(problem_.q, key_head), k = channel(problem_.k, key_head);
    const uint32_t beta = fetch_beta(problem_, chunk_.s.first + chunk_.first + own, chunk_.head);
    if (problem_.a.by_column) {
      ColumnDecay<kChunkTokens>(problem_, chunk_.s, chunk_.head, column(), chunk_.first)
          .values(problem_, decays_);
    } else if (thread_index() < kChunkTokens) {
      float decay[1];
      ColumnDecay<1>(problem_, chunk_.s, chunk_.head, 0, chunk_.first + own).values(problem_, decay);
      smem_.decays[thread_index()] = decay[0];
    }
    if (thread_index() < kChunkTokens)
      smem_.betas[thread_index()] = thread_index() == own ? beta_of(problem_, beta) : 0;
    q.values(problem_, q_);
    k.values(problem_, k_);
    pad(k_, 0);
  }

  /// Scales q and k, sets the diagonal of P and clears the rest, and starts the factors at one token.
  TENON_DEVICE void normalise() {
    TENON_UNROLL
    for (int t = 0; t < kChunkTokens; ++t) {
      put(t, q_[t]);
      put(kChunkTokens + t, k_[t]);
    }
    reinterpret_cast<Pack*>(&smem_.p)[column()] = {};
    __syncthreads();
    const int token = thread_index() / 4;
    float qq = 0, kk = 0, qk = 0;
    TENON_UNROLL
    for (int i = 0; i < kDeltaSize / 32; ++i) {
      const Floats q = to_floats<Bf16>(smem_.rows[token][4 * i + thread_index() % 4]);
      const Floats k = to_floats<Bf16>(smem_.rows[kChunkTokens + token][4 * i + thread_index() % 4]);
      qq = sum_of_squares(q, qq);
      kk = sum_of_squares(k, kk);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) qk += q.v[e] * k.v[e];
    }
    const float q_scale = problem_.scale * l2_scale(problem_, group_sum(qq, 4));
    const float k_scale = l2_scale(problem_, group_sum(kk, 4));
    qk = group_sum(qk, 4);
    if (thread_index() % 4 == 0) {
      smem_.q_scales[token] = q_scale;
      smem_.k_scales[token] = k_scale;
      smem_.p.at(token, token) = from_float<Bf16>(q_scale * k_scale * qk);
    }
    __syncthreads();
    if (!problem_.a.by_column) {
      TENON_UNROLL
      for (int t = 0; t < kChunkTokens; ++t) decays_[t] = smem_.decays[t];
    }
    pad(decays_, 1);
    TENON_UNROLL
    for (int t = 0; t < kChunkTokens; ++t) {
      k_to_end_[t] = k_[t] * smem_.k_scales[t];
      k_[t] = k_to_end_[t] * decays_[t];
      q_[t] *= smem_.q_scales[t] * decays_[t];
    }
  }

  /// On entry the factors reach the ends of each run of kRun tokens, and decays_ has a run's product at its
  /// start.
  template <int kRun>
  TENON_DEVICE void pair_levels() {
    const auto earlier = [](int r) { return r / kRun * 2 * kRun + r % kRun; };  // Its partner is kRun later.
    if (kRun > 1) __syncthreads();  // The last level has been read.
    TENON_UNROLL
    for (int r = 0; r < kHalf; ++r) {
      const int j = earlier(r), i = j + kRun, start = j - r % kRun;
      put(r, q_[i]);
      put(kHalf + r, k_[i]);
      put(2 * kHalf + r, k_to_end_[j]);
      q_[i] *= decays_[start];
      k_[i] *= decays_[start];
      k_to_end_[j] *= decays_[start + kRun];
    }
    TENON_UNROLL
    for (int start = 0; start < kChunkTokens; start += 2 * kRun) decays_[start] *= decays_[start + kRun];
    __syncthreads();

    const int of_k = wave_index() % 2, first_column = wave_index() / 2 * kLaneRows;
    Fragment pairs{};
    TENON_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      Pack x[kRowsPerLane];
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i)
        x[i] = smem_.rows[of_k * kHalf + i * kLaneRows + lane_row()][4 * step + lane_quad()];
      mma<Bf16>(pairs, x, smem_.rows[2 * kHalf + first_column + lane_row()][4 * step + lane_quad()]);
    }
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int r = e / kLaneColumns * kLaneRows + lane_row(),
                c = first_column + kLaneColumns * lane_quad() + e % kLaneColumns;
      const float value = pairs.v[e / kLaneColumns][e % kLaneColumns];
      if (r / kRun != c / kRun) continue;
      if (of_k != 0) {
        smem_.a[earlier(r) + kRun][earlier(c)] = value;
      } else {
        smem_.p.at(earlier(r) + kRun, earlier(c)) = from_float<Bf16>(value);
      }
    }
    if constexpr (kRun < kHalf) pair_levels<2 * kRun>();
  }

  /// x_i = beta_i (x_i - sum_(j < i) a_ij x_j), by forward substitution in fp32, for two columns at once.
  TENON_DEVICE void solve(Column& x, Column& y) const {
    TENON_UNROLL
    for (int i = 0; i < kChunkTokens; ++i) {
      TENON_UNROLL
      for (int j = 0; j < kChunkTokens; ++j) {
        if (j >= i) continue;
        x[i] -= smem_.a[i][j] * x[j];
        y[i] -= smem_.a[i][j] * y[j];
      }
      x[i] *= smem_.betas[i];
      y[i] *= smem_.betas[i];
      sched_barrier();
    }
  }

  const DeltaProblem& problem_;
  const Chunk<ChunkRecord>& chunk_;
  Smem& smem_;
  Column q_, k_;     ///< Times the decays from the start of their run up to and including their own
  Column k_to_end_;  ///< Times those after it in its run
  Column decays_;
};

}  // namespace tenon::gpu
