// Gated activations: out = f(g, u), where g is the first half of x's last dimension and u the second.
#pragma once

#include "tenon/context.h"

namespace tenon {

enum class Activation : std::uint8_t {
  Silu,      ///< g * sigmoid(g) * u
  Gelu,      ///< g/2 * (1 + erf(g / sqrt 2)) * u
  GeluTanh,  ///< g/2 * (1 + tanh(sqrt(2/pi) * (g + 0.044715 g^3))) * u
  Swiglu,    ///< g * sigmoid(1.702 g) * (u + 1)
  Situ,      ///< beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta)
};

struct GatedActivationArgs {
  Tensor out;  ///< [..., N], of x's type
  Tensor x;    ///< [..., 2N]; bf16, fp16 or fp32
  Activation activation = Activation::Silu;
  float limit = 0;        ///< If positive, first g = min(g, limit) and u = clamp(u, -limit, limit).
  float beta = 1;         ///< Situ only
  float linear_beta = 0;  ///< Situ only; 0 leaves u as it is
};
TENON_API Status gated_activation(const GatedActivationArgs& args, const Context& context = {});

}  // namespace tenon
