// The validation that the gated norm shares with the delta rule.
#pragma once

#include "core/call.h"
#include "ops/gate/problem.h"

namespace tenon::ops {

/// `gate` must be like `rows`, which it gates. The weight may be absent.
RowGate gated_norm(const Argument& rows, const Argument& gate, const Argument& weight, float eps,
                   GateFunction function);

}  // namespace tenon::ops
