// Gated activations: f(g, u), where a row of x is g followed by u (tenon/activation.h lists each f).
#pragma once

#include "cpu/common/convert.h"
#include "cpu/common/functions.h"
#include "cpu/common/prefetch.h"
#include "ops/activation/problem.h"

namespace tenon::cpu {

TENON_INLINE Floats gated(const ops::ActivationProblem& p, Floats g, Floats u) {
  if (p.limit > 0) {
    g = min(splat(p.limit), g);
    u = max(splat(-p.limit), min(splat(p.limit), u));
  }
  switch (p.activation) {
    case Activation::Silu:
      break;
    case Activation::Gelu:
      return g * normal_cdf(g) * u;
    case Activation::GeluTanh: {
      constexpr float kTwiceRoot2OverPi = 1.59576912F;  // (1 + tanh y) / 2 is sigmoid(2y).
      return g * sigmoid(kTwiceRoot2OverPi * g * (1 + 0.044715F * g * g)) * u;
    }
    case Activation::Swiglu:
      return g * sigmoid(1.702F * g) * (u + 1);
    case Activation::Situ:
      if (p.linear_beta != 0) u = p.linear_beta * tanh(u / p.linear_beta);
      return p.beta * tanh(g / p.beta) * sigmoid(g) * u;
  }
  return g * sigmoid(g) * u;
}

/// Calls take(i, result) for each vector of a row's columns from `begin` to `end`.
template <class T, class F>
TENON_INLINE void activate(const ops::ActivationProblem& p, int64_t row, int64_t begin, int64_t end,
                           const F& take) {
  const T* gate = p.x.row<T>(row / p.inner_rows, row % p.inner_rows);
  const T* up = gate + p.width;
  const int64_t next_x = to_next_row<T>(p.x, p.inner_rows);
  for (int64_t i = begin; i < end; i += kLanes) {
    prefetch(gate + i, next_x);
    prefetch(up + i, next_x);
    take(i, gated(p, load(gate + i, end - i), load(up + i, end - i)));
  }
}

}  // namespace tenon::cpu
