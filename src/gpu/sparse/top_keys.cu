// The places of a row's k largest logits, with a block for each row: selection.h has the kernel.
#include "gpu/sparse/selection.h"

namespace tenon::gpu::selection {
namespace {

struct LoneBlock {
  int blocks = 1, rank = 0;

  static TENON_DEVICE void sync() { __syncthreads(); }
  static TENON_DEVICE Pack read(const Pack& own, int /*rank*/) { return own; }
};

__global__ void TENON_LAUNCH_BOUNDS(kThreads, 2)
    top_keys_kernel(const TopKeysProblem problem, const bool aligned) {
  __shared__ Smem smem;
  clear_counts(smem);
  grid_dependency_wait();
  select_row(problem, block_number(), problem.ranges.of(block_number()), aligned, LoneBlock{}, smem);
}

void launch_top(const TopKeysProblem& problem, const ops::Launch& launch) {
  launch_kernel(top_keys_kernel, {problem.tokens, kThreads}, launch, problem, problem.aligned());
}

const ops::Entry<TopKeysProblem> kEntry({.name = "gpu.top_keys", .cost = cost, .launch = launch_top});

}  // namespace
}  // namespace tenon::gpu::selection
