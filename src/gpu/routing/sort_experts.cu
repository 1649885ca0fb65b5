// Lists the tokens of each expert. ids and weights are [tokens, k], and sort.h has the schedule.
#include "core/kernel.h"
#include "gpu/routing/sort.h"
#include "ops/routing/problem.h"

namespace tenon::gpu {
namespace {

__global__ void __launch_bounds__(kSortThreads) sort_experts_kernel(const Sort sort) {
  __shared__ Sorter::Smem smem;
  Sorter sorter(sort, smem);
  grid_dependency_wait();
  sorter.run();
}

void launch_sort_experts(const ops::SortProblem& problem, const ops::Launch& launch) {
  const Sort sort(problem, nullptr, nullptr, launch.device->sms);
  launch_kernel(sort_experts_kernel, {sort.blocks, kSortThreads}, launch, sort);
}

const ops::Entry<ops::SortProblem> kEntry({.name = "gpu.sort_experts", .launch = launch_sort_experts});

}  // namespace
}  // namespace tenon::gpu
