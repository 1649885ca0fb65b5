#pragma once

#include "ops/quant/problem.h"

namespace tenon::cpu {

/// The kernel of quantize.cpp, which the expert layer runs too.
void run_quantize(const ops::QuantizeProblem& p);

}  // namespace tenon::cpu
