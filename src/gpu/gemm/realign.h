// Runs a linear kernel that needs aligned rows on any operands. realign.cu has the copies.
#pragma once

#include "core/kernel.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {

using LinearLauncher = void(const ops::LinearProblem&, const ops::Launch&);
using LinearCost = double(const ops::LinearProblem&, const ops::DeviceInfo&, const Config&);

/// For `rows` rows of k 16-bit elements: the size of an aligned copy, and the copy, with zeros up to a whole
/// chunk.
std::size_t aligned_copy_bytes(int rows, int k);
ops::Rows aligned_copy(const ops::Rows& source, int rows, int k, void* target, const ops::Launch& launch);

std::size_t realigned_bytes(const ops::LinearProblem& problem);
/// Calls `launcher` on aligned operands: those of `problem`, or copies.
void launch_realigned(LinearLauncher* launcher, const ops::LinearProblem& problem, const ops::Launch& launch);
/// The cost of those calls and copies.
double realigned_cost(LinearCost* cost, const ops::LinearProblem& problem, const ops::DeviceInfo& device,
                      const Config& config);

// The same as functions of an entry.
template <class Problem>
ops::Scratch realign_scratch(const Problem& problem, const ops::Launch& /*launch*/) {
  return {realigned_bytes(problem)};
}
template <LinearLauncher* kLauncher, class Problem = ops::LinearProblem>
void realigned(const Problem& problem, const ops::Launch& launch) {
  launch_realigned(kLauncher, problem, launch);
}
template <LinearCost* kCost, class Problem = ops::LinearProblem>
double with_realigning(const Problem& problem, const ops::DeviceInfo& device, const Config& config) {
  return problem.aligned() ? kCost(problem, device, config) : realigned_cost(kCost, problem, device, config);
}

}  // namespace tenon::gpu
