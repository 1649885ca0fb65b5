// The gated activations.
#pragma once

#include "gpu/common/elements.h"
#include "ops/activation/problem.h"

namespace tenon::gpu {

using ops::ActivationProblem;

TENON_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }

TENON_INLINE float bound_of(const ActivationProblem& problem) {
  return problem.limit > 0 ? problem.limit : INFINITY;
}

/// f(gate, up), after the limit. By comparisons, which let NaN through.
template <class Function>
TENON_DEVICE float limited(float bound, float g, float u, Function f) {
  return f(smaller(g, bound), larger(smaller(u, bound), -bound));
}

/// g * sigmoid(g * (a + b g^2)) * (u + c): three of the functions in a few instructions and no branch, which
/// is what an epilogue has room for. GeluTanh is one, since (1 + tanh y) / 2 = sigmoid(2y).
class SigmoidGate {
 public:
  static constexpr const char* kNeed = "silu, gelu_tanh or swiglu";
  static bool computes(const ActivationProblem& problem) {
    return problem.activation != Activation::Gelu && problem.activation != Activation::Situ;
  }

  SigmoidGate() = default;
  TENON_INLINE explicit SigmoidGate(const ActivationProblem& problem) : bound_(bound_of(problem)) {
    if (problem.activation == Activation::GeluTanh) {
      a_ *= 1.59576912F;
      b_ = a_ * 0.044715F;
    } else if (problem.activation == Activation::Swiglu) {
      a_ *= 1.702F;
      c_ = 1;
    }
  }

  TENON_DEVICE float operator()(float gate, float up) const {
    return limited(bound_, gate, up, [&](float g, float u) {
      return g * fast_reciprocal(1 + fast_exp2(g * (a_ + b_ * g * g))) * (u + c_);
    });
  }

 private:
  float bound_ = 0;
  float a_ = -kLog2E, b_ = 0, c_ = 0;  ///< The first two are times -log2 e.
};

/// Calls body(f), where f(gate, up) is the problem's function.
template <class Body>
TENON_DEVICE void with_activation(const ActivationProblem& problem, Body body) {
  const auto apply = [&, bound = bound_of(problem)](auto f) {
    body([&](float g, float u) { return limited(bound, g, u, f); });
  };
  switch (problem.activation) {
    case Activation::Silu:
      apply([](float g, float u) { return g * sigmoid(g) * u; });
      break;
    case Activation::Gelu:  // erfc, because 1 + erf cancels for negative g.
      apply([](float g, float u) { return 0.5F * g * erfcf(-0.70710678F * g) * u; });
      break;
    case Activation::GeluTanh:
    case Activation::Swiglu:
      body(SigmoidGate(problem));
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
