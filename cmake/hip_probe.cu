// Compiles if the compiler knows the target and its builtins. cmake/hip.cmake tries it for each target.
#include "gpu/arch/arch.h"

namespace tenon::gpu {

// NOLINTNEXTLINE(misc-use-internal-linkage): nothing calls it, and it must be compiled
__global__ void probe(Fragment* acc, const Pack* in) {
  const Pack x[2][1] = {{widen_fp4<true>(in[0].word[0], in[0].word[1])}, {in[1]}};
  const Pack y[2] = {in[2], {widen_fp8(in[3].word[0], 0), pack_pair<Bf16>(acc->v[0][0], acc->v[0][1])}};
  mma<Bf16>(*acc, x[0], y[0]);
  mma<F16>(*acc, x[0], y[1]);
  mma<I8>(*acc, x[1], y[0]);
  mma_fp8(*acc, x, y);
  acc->v[0][0] = reduce_row(acc->v[0][0], [](float a, float b) { return a + b; });
}

}  // namespace tenon::gpu
