// The validation that gated activations share with their quantising form and the expert layer.
#pragma once

#include "core/call.h"
#include "ops/activation/problem.h"

namespace tenon::ops {

/// Only the function and its constants.
ActivationProblem activation_function(Activation activation, float limit, float beta, float linear_beta);
/// Leaves `out` unset.
ActivationProblem activation_problem(const Argument& x, Activation activation, float limit, float beta,
                                     float linear_beta);

}  // namespace tenon::ops
