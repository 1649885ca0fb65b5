// The weight shuffle: a permutation of chunks of bytes, given by ShuffleProblem::source.
//
// A thread moves 16 bytes, and neighbouring threads write neighbouring bytes.
#include "gpu/common/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) shuffle_kernel(const ops::ShuffleProblem p, const bool aligned) {
  await_inputs();
  const int64_t byte = 16 * (block_index() * kThreads + thread_index());
  if (byte >= p.chunks() * p.chunk_bytes) return;
  const char* source = p.source(byte / p.chunk_bytes) + byte % p.chunk_bytes;
  char* target = static_cast<char*>(p.out) + byte;
  if (aligned) {
    *reinterpret_cast<Pack*>(target) = *reinterpret_cast<const Pack*>(source);
  } else {
    for (int i = 0; i < 16; ++i) target[i] = source[i];
  }
}

}  // namespace

void shuffle_weight(const ops::ShuffleProblem& p, const ops::Launch& where) {
  const bool aligned = p.weight.aligned(1, 16) && ops::is_aligned(p.out, 16);
  launch(shuffle_kernel, {ceil_div(p.chunks() * p.chunk_bytes, 16 * kThreads), kThreads}, where, p, aligned);
}

}  // namespace tenon::gpu
