// The places of a row's k largest logits, with a block for each row: selection.h has the kernel.
#include "gpu/sparse/selection.h"

namespace tenon::gpu::selection {
namespace {

struct LoneBlock {
  int blocks = 1, rank = 0;

  static TENON_DEVICE Pack total(const Pack& own, int /*pass*/) { return own; }
  static TENON_DEVICE int64_t before(int64_t /*own*/) { return 0; }
};

__global__ void TENON_LAUNCH_BOUNDS(kThreads, kWave == 32 ? 2 : 1)
    top_keys_kernel(const TopKeysProblem problem, const bool aligned) {
  __shared__ Smem smem;
  clear_counts(smem);
  __syncthreads();
  grid_dependency_wait();
  select_row(problem, block_number(), problem.ranges.of(block_number()), aligned, LoneBlock{}, smem);
}

void launch_top(const TopKeysProblem& problem, const ops::Launch& launch) {
  launch_kernel(top_keys_kernel, {problem.tokens, kThreads}, launch, problem, problem.aligned());
}

const ops::Entry<TopKeysProblem> kEntry({.name = "gpu.top_keys", .cost = cost, .launch = launch_top});

}  // namespace
}  // namespace tenon::gpu::selection
