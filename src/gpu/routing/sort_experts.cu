// Lists the tokens of each expert. ids and weights are [tokens, k], and moe/sort.h has the schedule.
#include "gpu/kernels.h"
#include "gpu/routing/sort.h"

namespace tenon::gpu {
namespace {

__global__ void __launch_bounds__(kSortThreads) sort_experts_kernel(const Sort sort) {
  __shared__ Sorter::Shared shared;
  Sorter sorter(sort, shared);
  await_inputs();
  sorter.run();
}

}  // namespace

void sort_experts(const ops::SortProblem& p, const ops::Launch& where) {
  const Sort sort(p, nullptr, nullptr, where.device->units);
  launch(sort_experts_kernel, {sort.blocks, kSortThreads}, where, sort);
}

}  // namespace tenon::gpu
