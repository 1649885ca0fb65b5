// The gated activations.
#pragma once

#include "gpu/common/elements.h"
#include "ops/activation/problem.h"

namespace tenon::gpu {

using ops::ActivationProblem;

TENON_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }

/// Calls body(f), where f(gate, up) is the problem's function.
template <class Body>
TENON_DEVICE void with_activation(const ActivationProblem& problem, Body body) {
  const auto apply = [&, limit = problem.limit > 0 ? problem.limit : INFINITY](auto f) {
    // By comparisons, which let NaN through.
    body([&](float g, float u) { return f(smaller(g, limit), larger(smaller(u, limit), -limit)); });
  };
  switch (problem.activation) {
    case Activation::Silu:
      apply([](float g, float u) { return g * sigmoid(g) * u; });
      break;
    case Activation::Gelu:  // erfc, because 1 + erf cancels for negative g.
      apply([](float g, float u) { return 0.5F * g * erfcf(-0.70710678F * g) * u; });
      break;
    case Activation::GeluTanh:  // (1 + tanh y) / 2 = sigmoid(2y)
      apply([](float g, float u) { return g * sigmoid(1.59576912F * (g + 0.044715F * g * g * g)) * u; });
      break;
    case Activation::Swiglu:
      apply([](float g, float u) { return g * sigmoid(1.702F * g) * (u + 1); });
      break;
    case Activation::Situ:
      apply([&, per_beta = 1 / problem.beta, per_linear = 1 / problem.linear_beta](float g, float u) {
        const float bounded = problem.linear_beta > 0 ? problem.linear_beta * tanhf(u * per_linear) : u;
        return problem.beta * tanhf(g * per_beta) * sigmoid(g) * bounded;
      });
      break;
  }
}

TENON_DEVICE Floats activate(const ActivationProblem& problem, Floats gate, const Floats& up) {
  with_activation(problem, [&](auto f) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) gate.v[e] = f(gate.v[e], up.v[e]);
  });
  return gate;
}

}  // namespace tenon::gpu
