// MLA at decode with up to 64 query rows (token, head): hopper/attention/stream.h has the kernel.
//
//   out = softmax(scale * q . row) row[:512]      with the options of ops::MlaProblem
//
// A slot holds 64 whole cache rows, and serves as both K and V. Q takes 72 KB, which leaves two slots of
// 16-bit rows or four of fp8.
#include "gpu/mla/operands.h"
#include "hopper/attention/stream.h"

namespace tenon::hopper {
namespace {

template <class Stored>
using Shape = StreamShape<Operand<Stored>, Stored, kMaxLatent + kMaxRope, kMaxLatent, true>;
using Params = StreamParams<MlaProblem>;

template <class Stored>
__global__ void __launch_bounds__(kStreamThreads<Shape<Stored>>, 1)
    mla_stream_kernel(const __grid_constant__ Params params) {
  stream<Shape<Stored>>(params);
  if (wave_index() == 4) clear_unattended_lse(params.problem);
}

/// The type of the cache does not change them.
Params params_of(const MlaProblem& problem, const ops::Launch& launch) {
  return {problem, launch, Shape<F16>{}};
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Params params = params_of(problem, launch);
  with_cache_type(problem, [&]<class Stored>(Stored /*tag*/) {
    release_early(launch);
    launch_kernel(mla_stream_kernel<Stored>,
                  {params.schedule.teams, kStreamThreads<Shape<Stored>>, sizeof(StreamSmem<Shape<Stored>>)},
                  launch, params);
  });
}

ops::Scratch scratch(const MlaProblem& problem, const ops::Launch& launch) {
  return params_of(problem, launch).partials.scratch();
}

ops::Need needs(const MlaProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? regular_needs(problem, device) : "a Hopper GPU";
}

void derive(const MlaProblem& problem, const ops::DeviceInfo& device, Config& config) {
  with_cache_type(
      problem, [&]<class Stored>(Stored /*tag*/) { Params::derive<Shape<Stored>>(problem, device, config); });
}

/// In passes of gpu.mla_stream over the same cache. Each warpgroup widens all of an fp8 cache for itself. A
/// block fills its SM, so the next kernel starts 2 us later, which counts where sequences are few.
double cost(const MlaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  const double blocks = typical_m_blocks(problem, config.block_m);
  const bool narrow = typical_m_blocks(problem, 16) == 1;
  if (ops::is_fp8(problem.kv.dtype)) return narrow ? 1.3 : 2.2 * blocks;
  return narrow ? 0.95 + 0.18 / problem.batch : 1.3 * blocks;
}

constexpr Config kConfigs[] = {{.splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "hopper.mla_stream",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .derive = derive,
                                     .cost = cost,
                                     .scratch = scratch,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::hopper
