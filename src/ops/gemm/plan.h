// What the costs of the GPU's linear kernels share. They are in microseconds.
#pragma once

#include "core/cost.h"
#include "ops/gemm/problem.h"

namespace tenon::ops {

/// A k-block is 128 bytes of a row, in any type.
inline int num_k_blocks(const LinearProblem& p) { return ceil_div(p.k, 8 * p.chunk); }

/// To read both operands and write the result, once each.
inline double memory_time(const LinearProblem& p, const DeviceInfo& device) {
  return memory_time(128.0 * num_k_blocks(p) * (p.m + p.n) + 2.0 * p.m * p.n, device);
}

}  // namespace tenon::ops
