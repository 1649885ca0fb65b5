// The gated delta rule, token by token and in fp32:
//
//   S = S diag(exp g);  u = beta (v - S k);  out = S q + (k . q) u;  S += u k^T
//
// An item is a value head of a sequence. A run of tokens is prepared at a time. Rows of S do not depend on
// each other, so a vector's worth of them then goes through the whole run while it is in L1. The chunked form
// would need as much arithmetic, and pays only with a matrix unit. The convolution's state moves on in a
// second loop, since value heads share the channels of q and k.
#include <cmath>

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "cpu/gate/gate.h"
#include "ops/delta/problem.h"

namespace tenon::cpu {
namespace {

using ops::DeltaInput;
using ops::DeltaProblem;
using ops::DeltaSequence;
using ops::kHistory;

constexpr int kSize = ops::kMaxDeltaSize;
constexpr int kRun = 16;

using Row = float[kSize];

/// log(1 + e^x), as max(x, 0) + 2 atanh(e / (2 + e)) for e = exp(-|x|).
Floats softplus(Floats x) {
  const Floats e = exp2_negative(abs(x) * -kLog2E), s = e / (2 + e);
  return max(Floats{}, x) +
         2 * s * polynomial(s * s, 1.0F, 1.0F / 3, 1.0F / 5, 1.0F / 7, 1.0F / 9, 1.0F / 11, 1.0F / 13);
}

float dot(const Row& a, const Row& b, int size) {
  Floats sum{};
  for (int i = 0; i < size; i += kLanes) sum = fma(load(a + i), load(b + i), sum);
  return sum_lanes(sum);
}

/// One head of q, k or v, read a token at a time through the convolution.
template <class T>
class Reader {
 public:
  Reader(const DeltaProblem& p, const DeltaSequence& s, const DeltaInput& x, int head)
      : x_(x), first_(s.first), head_(head), convolves_(p.conv.data != nullptr) {
    if (!convolves_) return;
    alignas(kCacheLine) float weights[4 * kSize] = {};
    read_row(weights, element(p.conv_weight.data, p.conv_weight.dtype, 4 * x.channel(head, 0)),
             p.conv_weight.dtype, 4 * x.size);
    for (int i = 0; i < 4 * kSize; ++i) taps_[i % 4][i / 4] = weights[i];
    for (int age = 0; age < kHistory; ++age) {
      uint16_t bits[kSize] = {};
      for (int c = 0; s.resumes != 0 && c < x.size; ++c) bits[c] = *p.input(s, x, head, c, age - kHistory);
      read_row(past_[age], bits, p.dtype, x.size);
    }
  }

  /// Tokens come in order. The row is padded with zeros to whole vectors.
  void read(Row& row, int token) {
    for (int i = 0; i < x_.size; i += kLanes) {
      Floats value = load(x_.rows.row<T>(first_ + token, head_) + i, x_.size - i);
      if (convolves_) {
        Floats sum = value * load(taps_[kHistory] + i);
        TENON_UNROLL
        for (int age = kHistory - 1; age >= 0; --age) {
          const Floats older = load(past_[age] + i);
          store(past_[age] + i, std::exchange(value, older));
          sum = fma(older, load(taps_[age] + i), sum);
        }
        value = sum * sigmoid(sum);
      }
      store(row + i, value);
    }
  }

 private:
  alignas(kCacheLine) Row taps_[kHistory + 1], past_[kHistory];
  const DeltaInput& x_;
  const int first_, head_;
  const bool convolves_;
};

/// A token, ready for the recurrence. `v` becomes its output.
struct alignas(kCacheLine) Token {
  Row q, k, v, decay;
  float beta, qk;
};

template <class T>
class Head {
 public:
  Head(const DeltaProblem& p, const DeltaSequence& s, int head)
      : p_(p),
        s_(s),
        head_(head),
        q_(p, s, p.q, p.group.divide(head)),
        k_(p, s, p.k, p.group.divide(head)),
        v_(p, s, p.v, head) {}

  void run() {
    for (int first = 0; first < s_.length; first += kRun) {
      const int count = smaller(kRun, s_.length - first);
      for (int t = 0; t < count; ++t) prepare(tokens_[t], first + t);
      for (int row = 0; row < p_.v.size; row += kLanes) {
        if (first == 0) load_rows(row);
        for (int t = 0; t < count; ++t) {
          step(tokens_[t], row);
          for (const int which : {0, 1}) store_rows(row, p_.target(s_, first + t + 1, which));
        }
      }
      for (int t = 0; t < count; ++t) finish(tokens_[t].v, s_.first + first + t);
    }
  }

 private:
  void prepare(Token& token, int index) {
    const int size = p_.k.size;
    q_.read(token.q, index);
    k_.read(token.k, index);
    v_.read(token.v, index);
    const auto unit = [&](const Row& x) {
      return p_.l2_norm ? 1 / std::sqrt(dot(x, x, size) + ops::kL2Eps) : 1;
    };
    const float q_scale = p_.scale * unit(token.q), k_scale = unit(token.k);
    for (int i = 0; i < size; i += kLanes) {
      store(token.q + i, load(token.q + i) * q_scale);
      store(token.k + i, load(token.k + i) * k_scale);
      store(token.decay + i, i == 0 || p_.a.by_column ? decay(s_.first + index, i) : load(token.decay));
    }
    token.qk = dot(token.q, token.k, size);
    const Floats b = load_any({p_.b.rows.data, p_.b.dtype}, p_.b.offset(s_.first + index, head_, 0), 1);
    token.beta = p_.beta_scale * (p_.sigmoid_beta ? sigmoid(b) : b)[0];
  }

  Floats decay(int token, int column) const {
    const auto read = [&](const ops::FloatArray& array, int64_t index) {
      return p_.a.by_column ? load_any(array, index, p_.k.size - column)
                            : splat(load_any(array, index, 1)[0]);
    };
    Floats g = read({p_.a.rows.data, p_.a.dtype}, p_.a.offset(token, head_, column));
    if (p_.a_log.data) {
      const Floats x = g + read(p_.dt_bias, p_.bias_index(head_, column));
      g = p_.lower_bound < 0 ? p_.lower_bound * sigmoid(rate_ * x) : -rate_ * softplus(x);
    }
    const Floats below_one = exp2_negative(abs(g) * -kLog2E);
    return g > 0 ? 1 / below_one : below_one;
  }

  /// For kLanes rows of the state.
  void step(Token& token, int first_row) {
    const int size = p_.k.size;
    Floats with_k[kLanes], with_q[kLanes];
    for (int r = 0; r < kLanes; r += 4) {
      Floats k_sums[4] = {}, q_sums[4] = {};
      for (int i = 0; i < size; i += kLanes) {
        const Floats decay = load(token.decay + i), k = load(token.k + i) * decay,
                     q = load(token.q + i) * decay;
        TENON_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Floats s = load(state_[first_row + r + j] + i);
          k_sums[j] = fma(s, k, k_sums[j]);
          q_sums[j] = fma(s, q, q_sums[j]);
        }
      }
      std::memcpy(with_k + r, k_sums, sizeof(k_sums));
      std::memcpy(with_q + r, q_sums, sizeof(q_sums));
    }
    const Floats u = token.beta * (load(token.v + first_row) - sum_each(with_k));
    store(token.v + first_row, fma(u, splat(token.qk), sum_each(with_q)));
    for (int i = 0; i < size; i += kLanes) {
      const Floats decay = load(token.decay + i), k = load(token.k + i);
      TENON_UNROLL
      for (int r = 0; r < kLanes; ++r) {
        float* const s = state_[first_row + r] + i;
        store(s, fma(load(s), decay, k * u[r]));
      }
    }
  }

  void* stored_row(int slot, int row) const {
    return element(p_.state.data, p_.state_dtype, p_.state_offset(slot, head_, row));
  }
  void load_rows(int first) {
    for (int row = first; row < first + kLanes; ++row) {
      if (s_.resumes != 0 && row < p_.v.size) {
        read_row(state_[row], stored_row(s_.slot, row), p_.state_dtype, p_.k.size);
      } else {
        std::memset(state_[row], 0, sizeof(Row));
      }
    }
  }
  void store_rows(int first, int slot) const {
    for (int row = first; slot >= 0 && row < smaller(first + kLanes, p_.v.size); ++row)
      write_row(stored_row(slot, row), p_.state_dtype, state_[row], p_.k.size);
  }

  void finish(const Row& result, int token) const {
    T* const out = p_.out.row<T>(token, head_);
    if (!p_.norm.normalises) return write_row(out, p_.dtype, result, p_.v.size);
    gate_row(p_.norm, out, result, p_.norm.gate.row<T>(token, head_), p_.v.size);
  }

  const DeltaProblem& p_;
  const DeltaSequence& s_;
  const int head_;
  const float rate_ = p_.a_log.data ? std::exp(load_any(p_.a_log, head_, 1)[0]) : 0;
  Reader<T> q_, k_, v_;
  Token tokens_[kRun];
  alignas(kCacheLine) Row state_[kSize];
};

void run_head(const DeltaProblem& p, const DeltaSequence& s, int head) {
  if (s.slot < 0) {
    for (int t = 0; t < s.length; ++t) std::memset(p.out.row<uint16_t>(s.first + t, head), 0, 2 * p.v.size);
  } else if (s.length > 0) {
    with_16_bit_type(p.dtype, [&]<class T>(T) { Head<T>(p, s, head).run(); });
  }
}

void keep_history(const DeltaProblem& p, const DeltaSequence& s, int head) {
  if (s.slot < 0 || s.length == 0) return;
  for (const DeltaInput* x : {&p.q, &p.k, &p.v}) {
    for (int c = 0; c < x->size && (x == &p.v || head < p.key_heads); ++c) p.keep_history(s, *x, head, c);
  }
}

void run_delta(const DeltaProblem& p, const ops::Launch& /*launch*/) {
  const auto on_head = [&](auto* function) {
    return [&p, function](int64_t item) {
      function(p, p.sequence(static_cast<int>(item / p.heads)), static_cast<int>(item % p.heads));
    };
  };
  const int64_t items = int64_t{p.batch} * p.heads;
  parallel_queue(items, on_head(run_head));
  if (p.conv.data) parallel_for(items, 16 * kSize, on_head(keep_history));
}

const ops::Entry<DeltaProblem> kEntry({.name = "cpu.delta", .launch = run_delta});

}  // namespace
}  // namespace tenon::cpu
