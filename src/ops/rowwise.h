// The validation that the norms and activations share with their quantising forms.
#pragma once

#include "ops/call.h"

namespace tenon::ops {

/// An optional [width] vector of the problem's type.
const void* column_vector(Call& call, const char* name, const Tensor& tensor, const NormProblem& p);

NormProblem norm_problem(Call& call, const Argument& x, const Argument& out, const Tensor& weight,
                         const Tensor& residual, const Tensor& residual_out, float eps);

/// Only the function and its constants.
ActivationProblem activation_function(Activation activation, float limit, float beta, float linear_beta);
/// Leaves `out` unset.
ActivationProblem activation_problem(const Argument& x, Activation activation, float limit, float beta,
                                     float linear_beta);

}  // namespace tenon::ops
