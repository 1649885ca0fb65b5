// The validation that MLA's cache writers share with the RoPE operators.
#pragma once

#include "core/call.h"
#include "ops/rope/problem.h"
#include "tenon/rope.h"

namespace tenon::ops {

/// Needs the problem's type, tokens and head size.
void add_rotation(Call& call, const Rotation& rotation, RopeProblem& p);
/// Needs its tokens and cache.
void add_slots(Call& call, const Tensor& tensor, RopeProblem& p);

}  // namespace tenon::ops
