// Load-time rewrites of bytes: the other fp8 flavour, and the scale shuffle.
//
//   out[i] = RecodeProblem::byte(i)
//
// A block writes 2,048 bytes, neighbouring threads neighbouring ones.
#include "gpu/common/lanes.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockBytes = 8 * kThreads;

__global__ void __launch_bounds__(kThreads) recode_kernel(const ops::RecodeProblem p) {
  await_inputs();
  const int64_t end = smaller((block_index() + 1) * kBlockBytes, p.size);
  for (int64_t i = block_index() * kBlockBytes + thread_index(); i < end; i += kThreads) p.out[i] = p.byte(i);
}

}  // namespace

void recode(const ops::RecodeProblem& p, const ops::Launch& where) {
  launch(recode_kernel, {ceil_div(p.size, kBlockBytes), kThreads}, where, p);
}

}  // namespace tenon::gpu
