// Runs a linear kernel that needs aligned rows on any operands. realign.cu has the copies.
#pragma once

#include "core/kernel.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {

using LinearLauncher = void(const ops::LinearProblem&, const ops::Launch&);
using LinearCost = double(const ops::LinearProblem&, const ops::DeviceInfo&, const Config&);

std::size_t realign_workspace(const ops::LinearProblem& problem, const ops::Launch& launch);
/// Calls `launcher` on aligned operands: those of `problem`, or copies.
void launch_realigned(LinearLauncher* launcher, const ops::LinearProblem& problem, const ops::Launch& launch);
/// The cost of those calls and copies.
double realigned_cost(LinearCost* cost, const ops::LinearProblem& problem, const ops::DeviceInfo& device,
                      const Config& config);

// The same as functions of an entry.
template <LinearLauncher* kLauncher>
void realigned(const ops::LinearProblem& problem, const ops::Launch& launch) {
  launch_realigned(kLauncher, problem, launch);
}
template <LinearCost* kCost>
double with_realigning(const ops::LinearProblem& problem, const ops::DeviceInfo& device,
                       const Config& config) {
  return problem.aligned() ? kCost(problem, device, config) : realigned_cost(kCost, problem, device, config);
}

}  // namespace tenon::gpu
