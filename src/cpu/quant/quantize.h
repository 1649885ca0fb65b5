#pragma once

#include "core/backend.h"
#include "ops/quant/problem.h"

namespace tenon::cpu {

/// The kernel of quantize.cpp, which the expert layer runs too.
void run_quantize(const ops::QuantizeProblem& p, const ops::Launch& launch = {});

}  // namespace tenon::cpu
