// The validation that the expert layer shares with the sort.
#pragma once

#include "core/call.h"
#include "ops/routing/problem.h"

namespace tenon::ops {

/// Ids count over `expert_mask` if there is one, and otherwise over the local experts.
Choices read_choices(Call& call, const Argument& ids, const Tensor& weights, int local_experts,
                     const Argument& expert_mask, const Tensor& live_tokens);

}  // namespace tenon::ops
