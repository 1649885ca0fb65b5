// The schema of the gated activations.
#pragma once

#include "tenon/activation.h"
#include "torch/stack.h"

namespace tenon::torch {

inline Activation read_activation(Stack& in) {
  return in.choice<Activation>("activation", {"silu", "gelu", "gelu_tanh", "swiglu", "situ"});
}

struct GatedActivation {
  static constexpr auto kRun = gated_activation;
  static constexpr const char* kName = "gated_activation";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, str activation, float limit, float beta, float linear_beta";
  static GatedActivationArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .activation = read_activation(in),
            .limit = in.real(),
            .beta = in.real(),
            .linear_beta = in.real()};
  }
};

}  // namespace tenon::torch
