// Load-time rewrites of bytes: the other fp8 flavour, and the scale shuffle.
//
//   out[i] = RecodeProblem::byte(i)
//
// A block writes 2,048 bytes, neighbouring threads neighbouring ones.
#include "core/kernel.h"
#include "gpu/common/lanes.h"
#include "ops/quant/problem.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockBytes = 8 * kThreads;

__global__ void __launch_bounds__(kThreads) recode_kernel(const ops::RecodeProblem problem) {
  grid_dependency_wait();
  const int64_t end = smaller((block_index() + 1) * kBlockBytes, problem.size);
  for (int64_t i = block_index() * kBlockBytes + thread_index(); i < end; i += kThreads)
    problem.out[i] = problem.byte(i);
}

void launch_recode(const ops::RecodeProblem& problem, const ops::Launch& launch) {
  launch_kernel(recode_kernel, {ceil_div(problem.size, kBlockBytes), kThreads}, launch, problem);
}

const ops::Entry<ops::RecodeProblem> kEntry({.name = "gpu.recode", .launch = launch_recode});

}  // namespace
}  // namespace tenon::gpu
