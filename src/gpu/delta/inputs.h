// The steps before the delta rule, for one channel: the convolution and the gates.
#pragma once

#include "gpu/gate/gate.h"
#include "ops/delta/problem.h"

namespace tenon::gpu {

using ops::DeltaInput;
using ops::DeltaProblem;
using ops::DeltaSequence;
using ops::kHistory;

inline constexpr int kDeltaSize = ops::kMaxDeltaSize;

// Converting an element waits for its load. So these classes first ask for all their bits, and convert them
// later.

template <int kCount>
TENON_DEVICE void convert(DType type, const uint32_t (&bits)[kCount], float (&values)[kCount]) {
  with_stored_type(type, [&]<class T>(T /*tag*/) {
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = sizeof(T) == 4 ? __builtin_bit_cast(float, bits[i]) : unpack_pair<T>(bits[i]).low;
  });
}

/// Elements `stride` apart. Those from `count` on are zeros.
template <int kCount>
TENON_DEVICE void fetch(uint32_t (&bits)[kCount], const ops::FloatArray& array, int64_t first, int64_t stride,
                        int count) {
  const auto each = [&](const auto* source) {
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i, source += stride) bits[i] = i < count ? *source : 0;
  };
  array.dtype == DType::F32 ? each(static_cast<const uint32_t*>(array.data) + first)
                            : each(static_cast<const std::uint16_t*>(array.data) + first);
}

/// A column of a head of q, k or v, for kTokens tokens from a sequence's `first`. One past the head's end is
/// zeros.
template <int kTokens>
class Channel {
 public:
  Channel() = default;
  TENON_DEVICE Channel(const DeltaProblem& problem, const DeltaSequence& s, const DeltaInput& x, int head,
                       int column, int first) {
    const bool live = column < x.size, convolves = live && problem.conv.data != nullptr;
    fetch(inputs_, {x.rows.data, DType::F16}, x.rows.offset(s.first + first, head) + column,
          x.rows.outer_stride, live ? s.length - first : 0);
    TENON_UNROLL
    for (int j = 0; j < kHistory; ++j) {
      const int token = first - kHistory + j;
      const std::uint16_t* const source = problem.input(s, x, head, column, token);
      past_[j] = convolves && (token >= 0 || s.resumes != 0) ? *source : 0;
    }
    fetch(taps_, problem.conv_weight, 4 * x.channel(head, column), 1, convolves ? kHistory + 1 : 0);
  }

  /// Past the sequence's end they mean nothing.
  TENON_DEVICE void values(const DeltaProblem& problem, float (&values)[kTokens]) const {
    convert(problem.dtype, inputs_, values);
    if (problem.conv.data == nullptr) return;
    float past[kHistory], taps[kHistory + 1];
    convert(problem.dtype, past_, past);
    convert(problem.conv_weight.dtype, taps_, taps);
    TENON_UNROLL
    for (int t = kTokens - 1; t >= 0; --t) {
      float sum = 0;
      TENON_UNROLL
      for (int j = 0; j <= kHistory; ++j)
        sum += taps[j] * (t + j < kHistory ? past[t + j] : values[t + j - kHistory]);
      values[t] = sum * sigmoid(sum);
    }
  }

 private:
  uint32_t inputs_[kTokens], past_[kHistory], taps_[kHistory + 1];
};

/// What multiplies a column of the state at each of kTokens tokens. One past the last column repeats that.
template <int kTokens>
class ColumnDecay {
 public:
  ColumnDecay() = default;
  TENON_DEVICE ColumnDecay(const DeltaProblem& problem, const DeltaSequence& s, int head, int column,
                           int first) {
    column = smaller(column, problem.k.size - 1);
    const int raw = problem.a_log.data != nullptr ? 1 : 0;
    fetch(inputs_, {problem.a.rows.data, problem.a.dtype}, problem.a.offset(s.first + first, head, column),
          problem.a.rows.outer_stride, s.length - first);
    fetch(a_log_, problem.a_log, head, 0, raw);
    fetch(bias_, problem.dt_bias, problem.bias_index(head, column), 0, raw);
  }

  /// Past the sequence's end they mean nothing.
  TENON_DEVICE void values(const DeltaProblem& problem, float (&values)[kTokens]) const {
    logarithms(problem, values);
    TENON_UNROLL
    for (float& value : values) value = fast_exp2(value);
  }
  /// The same in base 2.
  TENON_DEVICE void logarithms(const DeltaProblem& problem, float (&values)[kTokens]) const {
    convert(problem.a.dtype, inputs_, values);
    const float rate = fast_exp2(kLog2E * from_bits(problem.a_log.dtype, a_log_[0]));
    const float bias = from_bits(problem.dt_bias.dtype, bias_[0]);
    const auto each = [&](auto log2_of) {
      TENON_UNROLL
      for (float& value : values) value = log2_of(value);
    };
    if (problem.a_log.data == nullptr) return each([](float g) { return kLog2E * g; });
    if (problem.lower_bound < 0)
      return each([&](float a) { return kLog2E * problem.lower_bound * sigmoid(rate * (a + bias)); });
    each([&](float a) { return -kLog2E * rate * softplus(a + bias); });
  }

 private:
  /// log(1 + e^x), as max(x, 0) + 2 atanh(e / (2 + e)) for e = exp(-|x|).
  static TENON_DEVICE float softplus(float x) {
    const float e = fast_exp2(-kLog2E * fabsf(x)), s = e * fast_reciprocal(2 + e);
    float series = 0;
    TENON_UNROLL
    for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 2.0F / static_cast<float>(odd);
    return fmaxf(x, 0) + s * series;
  }

  uint32_t inputs_[kTokens], a_log_[1], bias_[1];
};

TENON_DEVICE uint32_t fetch_beta(const DeltaProblem& problem, int token, int head) {
  return load_bits(problem.b.dtype, problem.b.rows.data, problem.b.offset(token, head, 0));
}
TENON_DEVICE float beta_of(const DeltaProblem& problem, uint32_t bits) {
  const float b = from_bits(problem.b.dtype, bits);
  return problem.beta_scale * (problem.sigmoid_beta ? sigmoid(b) : b);
}

/// What multiplies a head of q or k whose squares add up to `squares`.
TENON_DEVICE float l2_scale(const DeltaProblem& problem, float squares) {
  return problem.l2_norm ? rsqrtf(squares + ops::kL2Eps) : 1;
}

}  // namespace tenon::gpu
