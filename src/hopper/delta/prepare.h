// The first launch of the chunked delta rule: all that does not depend on the state. A warpgroup has a chunk
// of one value head, and a thread four tokens by eight columns of q, k and v.
//
// With G the running sum of the log decays, the pair matrices have terms x_i k_j exp(G_i - G_j). One wgmma
// gives both. Where a head has one decay, its results take that factor. Where each column has its own, the
// operands take exp(G_i - G_m) and exp(G_m - G_j), for the middle token m; a bound on the decays keeps those
// in range.
#pragma once

#include "hopper/delta/record.h"

namespace tenon::hopper::delta {

/// Sixteen tokens then decay by at most exp(80), which bf16 holds.
inline constexpr float kLeastBound = -5;

template <bool kByColumn>
class Preparation {
 public:
  static constexpr int kOwn = 4, kGroups = kChunkTokens / kOwn;  ///< A thread's tokens, and their groups

  struct Smem {
    Tile<2 * kChunkTokens> later;                         ///< k and then q, as token i
    Tile<kChunkTokens> earlier;                           ///< k as token j, if that differs
    alignas(16) float a[kChunkTokens][kChunkTokens + 4];  ///< Transposed, and times beta_i
    /// The sums of each group's log decays, and then G - G_m at its start
    Floats sums[kGroups][kDeltaSize / 8];
    Floats to_middle[kDeltaSize / 8], from_middle[kDeltaSize / 8];  ///< The decays of the chunk's halves
  };

  TENON_DEVICE Preparation(const DeltaProblem& problem, const Chunk<Record>& chunk, Smem& smem)
      : problem_(problem), chunk_(chunk), record_(*chunk.record), smem_(smem) {}

  /// A block that starts as this one ends is `ahead` tokens on.
  TENON_DEVICE void run(int ahead) {
    const int key_head = problem_.group.divide(chunk_.head);
    const int lane_token = chunk_.first + smaller(lane(), chunk_.tokens - 1);
    const uint32_t beta = fetch_beta(problem_, chunk_.s.first + lane_token, chunk_.head);
    ColumnDecay<1> head_decay{};
    if constexpr (!kByColumn) head_decay = {problem_, chunk_.s, chunk_.head, 0, lane_token};
    ColumnGates gates{};
    if constexpr (kByColumn) gates = read_gates();
    Rows raw_v, raw_a, raw_k, raw_q;
    read(raw_v, problem_.v.rows, chunk_.head);
    if constexpr (kByColumn) read(raw_a, problem_.a.rows, chunk_.head);
    read(raw_k, problem_.k.rows, key_head);
    read(raw_q, problem_.q.rows, key_head);

    prefetch_successor(key_head, ahead);

    Block x;
    convolve(x, raw_v, problem_.v, chunk_.head);
    each_token([&](int t) { record_.values.chunk(token(t), column()) = from_floats<Bf16>(x[t]); });
    if constexpr (kByColumn) {
      Block up;
      sum_columns(up, raw_a, gates);
      decay_columns(up, raw_k, raw_q, key_head);
    } else {
      decay_heads(head_decay, raw_k, raw_q, key_head);
    }
    beta_ = lane() < chunk_.tokens ? beta_of(problem_, beta) : 0;
    fence_proxy_async();
    __syncthreads();  // The operands are whole.
    multiply_pairs();
    __syncthreads();                                   // A is whole.
    if (wave_index() == block_number() % 4) invert();  // In turn, so that the schedulers share this
  }

 private:
  using Rows = Pack[kOwn];
  using Block = Floats[kOwn];

  static TENON_DEVICE int column() { return thread_index() % 16; }  ///< In chunks
  static TENON_DEVICE int group() { return thread_index() / 16; }
  static TENON_DEVICE int token(int t) { return kOwn * group() + t; }
  template <class Visit>
  static TENON_DEVICE void each_token(Visit visit) {
    TENON_UNROLL
    for (int t = 0; t < kOwn; ++t) visit(t);
  }
  template <class Map>
  static TENON_DEVICE Floats each_column(Map map) {
    Floats x;
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] = map(e);
    return x;
  }
  static TENON_DEVICE Floats times(const Floats& x, const Floats& y) {
    return each_column([&](int e) { return x.v[e] * y.v[e]; });
  }

  /// A token past the last repeats that. With no decay and a beta of 0 it changes nothing.
  TENON_DEVICE void read(Rows& raw, const ops::Rows& rows, int head) const {
    const F16* const first = rows.row<F16>(chunk_.s.first + chunk_.first, head) + 8 * column();
    each_token([&](int t) {
      raw[t] = load(first + smaller(token(t), chunk_.tokens - 1) * rows.outer_stride, 8, true);
    });
  }

  /// A block loads only as it starts, so memory would be idle without this. A warp takes an input.
  TENON_DEVICE void prefetch_successor(int key_head, int ahead) const {
    const int token = chunk_.s.first + chunk_.first + ahead + lane();
    if (token >= problem_.tokens || (wave_index() == 3 && !kByColumn)) return;
    const F16* const row = wave_index() == 0   ? problem_.q.rows.row<F16>(token, key_head)
                           : wave_index() == 1 ? problem_.k.rows.row<F16>(token, key_head)
                           : wave_index() == 2 ? problem_.v.rows.row<F16>(token, chunk_.head)
                                               : problem_.a.rows.row<F16>(token, chunk_.head);
    prefetch(row);
    prefetch(row + kDeltaSize / 2);
  }

  TENON_DEVICE void convolve(Block& x, const Rows& raw, const DeltaInput& input, int head) const {
    const auto widen_all = [&](Floats* wide, const Pack* packs, int count) {
      const auto as = [&]<class T>(T /*tag*/) {
        TENON_UNROLL
        for (int t = 0; t < count; ++t) wide[t] = to_floats<T>(packs[t]);
      };
      problem_.dtype == DType::BF16 ? as(Bf16{}) : as(F16{});
    };
    widen_all(x, raw, kOwn);
    if (problem_.conv.data == nullptr) return;
    Pack raw_past[kHistory] = {};
    const int own = chunk_.first + smaller(token(0), (chunk_.tokens - 1) / kOwn * kOwn);
    if (own > 0) {
      const F16* const first = input.rows.row<F16>(chunk_.s.first + own - kHistory, head) + 8 * column();
      TENON_UNROLL
      for (int j = 0; j < kHistory; ++j) raw_past[j] = load(first + j * input.rows.outer_stride, 8, true);
    } else if (chunk_.s.resumes != 0) {
      const auto* const first =
          reinterpret_cast<const F16*>(problem_.input(chunk_.s, input, head, 8 * column(), -kHistory));
      TENON_UNROLL
      for (int j = 0; j < kHistory; ++j)
        raw_past[j] = gather(first + j * problem_.conv.entry_stride, 8, problem_.conv.channel_stride);
    }
    Floats past[kHistory];
    widen_all(past, raw_past, kHistory);
    TENON_UNROLL
    for (int pair = 0; pair < 8; pair += 2) {
      const Floats taps = load_floats(problem_.conv_weight.dtype, problem_.conv_weight.data,
                                      4 * input.channel(head, 8 * column() + pair), 8, true);
      TENON_UNROLL
      for (int n = 2 * kOwn - 1; n >= 0; --n) {
        const int t = n / 2, e = pair + n % 2;
        float sum = 0;
        TENON_UNROLL
        for (int j = 0; j <= kHistory; ++j)
          sum += taps.v[n % 2 * 4 + j] * (t + j < kHistory ? past[t + j].v[e] : x[t + j - kHistory].v[e]);
        x[t].v[e] = sum * sigmoid(sum);
      }
    }
  }

  /// For q or k.
  TENON_DEVICE void normalised(Block& x, const Rows& raw, const DeltaInput& input, int head) const {
    convolve(x, raw, input, head);
    if (!problem_.l2_norm) return;
    each_token([&](int t) { x[t] = scaled(x[t], l2_scale(problem_, group_sum(sum_of_squares(x[t]), 16))); });
  }

  TENON_DEVICE void decay_heads(const ColumnDecay<1>& decay, const Rows& raw_k, const Rows& raw_q,
                                int key_head) {
    float own[1];
    decay.logarithms(problem_, own);
    // Nothing survives a decay of 2^-160, and a larger one would drown the later ones in the sum.
    log_decay_ = inclusive_scan(lane() >= chunk_.tokens ? 0 : own[0] < -160 ? -160 : own[0]);
    const float whole = shuffle(log_decay_, kWave - 1);
    record_.decay[thread_index()] = fast_exp2(whole);
    const float from_start = fast_exp2(log_decay_), to_end = fast_exp2(whole - log_decay_);
    Block x;
    normalised(x, raw_k, problem_.k, key_head);
    each_token([&](int t) {
      smem_.later.chunk(token(t), column()) = from_floats<Bf16>(x[t]);
      record_.from_start.chunk(token(t), column()) =
          from_floats<Bf16>(scaled(x[t], -shuffle(from_start, token(t))));
      record_.to_end.chunk(token(t), column()) = from_floats<Bf16>(scaled(x[t], shuffle(to_end, token(t))));
    });
    normalised(x, raw_q, problem_.q, key_head);
    each_token([&](int t) {
      smem_.later.chunk(kChunkTokens + token(t), column()) = from_floats<Bf16>(x[t]);
      record_.from_start.chunk(kChunkTokens + token(t), column()) =
          from_floats<Bf16>(scaled(x[t], problem_.scale * shuffle(from_start, token(t))));
    });
  }

  struct ColumnGates {
    uint32_t a_log;
    Floats bias;
  };
  TENON_DEVICE ColumnGates read_gates() const {
    return {load_bits(problem_.a_log.dtype, problem_.a_log.data, chunk_.head),
            load_floats(problem_.dt_bias.dtype, problem_.dt_bias.data,
                        problem_.bias_index(chunk_.head, 8 * column()), 8, true)};
  }

  /// Sets `up` to G - G_m, in base 2.
  TENON_DEVICE void sum_columns(Block& up, const Rows& raw_a, const ColumnGates& gates) const {
    const float rate = fast_exp2(kLog2E * from_bits(problem_.a_log.dtype, gates.a_log));
    const Floats& bias = gates.bias;
    Floats sum{};
    each_token([&](int t) {
      const Floats a = to_floats(problem_.a.dtype, raw_a[t]);
      const float bound = token(t) < chunk_.tokens ? kLog2E * problem_.lower_bound : 0;
      up[t] = sum =
          each_column([&](int e) { return sum.v[e] + bound * sigmoid(rate * (a.v[e] + bias.v[e])); });
    });
    smem_.sums[group()][column()] = sum;
    __syncthreads();

    const auto own = [&](Floats* row) -> float& { return row[thread_index() / 8].v[thread_index() % 8]; };
    float starts[kGroups + 1] = {};
    TENON_UNROLL
    for (int g = 0; g < kGroups; ++g) starts[g + 1] = starts[g] + own(smem_.sums[g]);
    const float middle = starts[kGroups / 2];
    TENON_UNROLL
    for (int g = 0; g < kGroups; ++g) own(smem_.sums[g]) = starts[g] - middle;
    own(smem_.to_middle) = fast_exp2(middle);
    own(smem_.from_middle) = fast_exp2(starts[kGroups] - middle);
    record_.decay[Record::decay_place(thread_index())] = fast_exp2(starts[kGroups]);
    __syncthreads();

    const Floats start = smem_.sums[group()][column()];
    each_token([&](int t) { up[t] = each_column([&](int e) { return up[t].v[e] + start.v[e]; }); });
  }

  TENON_DEVICE void decay_columns(Block& up, const Rows& raw_k, const Rows& raw_q, int key_head) const {
    Block x;
    normalised(x, raw_k, problem_.k, key_head);
    const Floats to_middle = smem_.to_middle[column()], from_middle = smem_.from_middle[column()];
    each_token([&](int t) {
      const Floats earlier = each_column([&](int e) { return x[t].v[e] * fast_exp2(-up[t].v[e]); });
      smem_.earlier.chunk(token(t), column()) = from_floats<Bf16>(earlier);
      record_.to_end.chunk(token(t), column()) = from_floats<Bf16>(times(earlier, from_middle));
      up[t] = each_column([&](int e) { return fast_exp2(up[t].v[e]); });
      const Floats later = times(x[t], up[t]);
      smem_.later.chunk(token(t), column()) = from_floats<Bf16>(later);
      record_.from_start.chunk(token(t), column()) = from_floats<Bf16>(times(later, scaled(to_middle, -1)));
    });
    normalised(x, raw_q, problem_.q, key_head);
    const Floats factors = scaled(smem_.to_middle[column()], problem_.scale);
    each_token([&](int t) {
      const Floats later = times(x[t], up[t]);
      smem_.later.chunk(kChunkTokens + token(t), column()) = from_floats<Bf16>(later);
      record_.from_start.chunk(kChunkTokens + token(t), column()) = from_floats<Bf16>(times(later, factors));
    });
  }

  /// The first two warps get A, and the others P. Above the diagonal are numbers that may have overflowed.
  TENON_DEVICE void multiply_pairs() const {
    Fragment pairs[kChunkTokens / 8];
    wgmma_fence();
    TENON_UNROLL
    for (int step = 0; step < kDeltaSize / 16; ++step) {
      const Descriptor later = k_major(&smem_.later.boxes[step / 4]) + step % 4 * 32;
      const Descriptor earlier = kByColumn ? k_major(&smem_.earlier.boxes[step / 4]) + step % 4 * 32 : later;
      wgmma<Bf16>(pairs, later, earlier, step > 0);
    }
    wgmma_commit();
    const bool of_q = wave_index() >= 2;
    const auto row = [](int i) { return wave_index() % 2 * 16 + 8 * i + lane_row(); };
    const auto key = [](int t, int j) { return 8 * t + 2 * lane_quad() + j; };
    float factors[2], row_decays[2] = {};
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      factors[i] = select(of_q, problem_.scale, shuffle(beta_, row(i)));
      if (!kByColumn) row_decays[i] = shuffle(log_decay_, row(i));
    }
    wgmma_wait<0>();
    fence_operands(pairs);
    each_acc(pairs, [&](float& value, int i, int t, int j) {
      if (!kByColumn) value *= fast_exp2(row_decays[i] - shuffle(log_decay_, key(t, j)));
      value = key(t, j) <= row(i) ? factors[i] * value : 0;
    });
    if (!of_q)
      return each_acc(pairs, [&](float value, int i, int t, int j) { smem_.a[key(t, j)][row(i)] = value; });
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto word = [&](int t) { return pack_pair<Bf16>(pairs[t].v[i][0], pairs[t].v[i][1]); };
      record_.pairs.chunk(row(i), 4 + lane_quad()) = transpose_in_row({word(0), word(1), word(2), word(3)});
    }
  }

  /// For one warp: lane j finds column j of T, by forward substitution in fp32.
  TENON_DEVICE void invert() const {
    float x[kChunkTokens];
    TENON_UNROLL
    for (int i = 0; i < kChunkTokens; ++i) x[i] = i == lane() ? beta_ : 0;
    TENON_UNROLL
    for (int j = 0; j < kChunkTokens; ++j) {
      TENON_UNROLL
      for (int first = (j + 1) / 4 * 4; first < kChunkTokens; first += 4) {
        const Four a = reinterpret_cast<const Four&>(smem_.a[j][first]);
        TENON_UNROLL
        for (int i = larger(first, j + 1); i < first + 4; ++i) x[i] -= a.v[i - first] * x[j];
      }
      reinterpret_cast<Bf16*>(&record_.pairs.chunk(j, lane() / 8))[lane() % 8] = from_float<Bf16>(x[j]);
    }
  }

  const DeltaProblem& problem_;
  const Chunk<Record>& chunk_;
  Record& record_;
  Smem& smem_;
  float beta_ = 0,
        log_decay_ = 0;  ///< Of the lane's token. The second is G in base 2, for a head's one decay.
};

}  // namespace tenon::hopper::delta
