// The weight shuffle: a permutation of chunks of bytes, given by ShuffleProblem::source.
//
// A thread moves 16 bytes, and neighbouring threads write neighbouring bytes.
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    shuffle_kernel(const ops::ShuffleProblem problem, const bool aligned) {
  grid_dependency_wait();
  const int64_t byte = 16 * (block_index() * kThreads + thread_index());
  if (byte >= problem.chunks() * problem.chunk_bytes) return;
  const char* source = problem.source(byte / problem.chunk_bytes) + byte % problem.chunk_bytes;
  char* target = static_cast<char*>(problem.out) + byte;
  if (aligned) {
    *reinterpret_cast<Pack*>(target) = *reinterpret_cast<const Pack*>(source);
  } else {
    for (int i = 0; i < 16; ++i) target[i] = source[i];
  }
}

void launch_shuffle_weight(const ops::ShuffleProblem& problem, const ops::Launch& launch) {
  const bool aligned = problem.weight.aligned(1, 16) && ops::is_aligned(problem.out, 16);
  launch_kernel(shuffle_kernel, {ceil_div(problem.chunks() * problem.chunk_bytes, 16 * kThreads), kThreads},
                launch, problem, aligned);
}

const ops::Entry<ops::ShuffleProblem> kEntry({.name = "gpu.shuffle", .launch = launch_shuffle_weight});

}  // namespace
}  // namespace tenon::gpu
