// The validation that the norms share with their quantising form.
#pragma once

#include "core/call.h"
#include "ops/norm/problem.h"

namespace tenon::ops {

NormProblem norm_problem(Call& call, const Argument& x, const Argument& out, const Tensor& weight,
                         const Tensor& residual, const Tensor& residual_out, float eps);

}  // namespace tenon::ops
