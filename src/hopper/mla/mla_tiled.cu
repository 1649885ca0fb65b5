// MLA at decode with many query rows: tiled.h has the kernel, and here a block table finds the keys.
//
//   out = softmax(scale * q . row) row[:512]      with the options of ops::MlaProblem
#include "hopper/mla/tiled.h"

namespace tenon::hopper::mla_tiled {
namespace {

struct TableKeys {
  using Problem = MlaProblem;
  static constexpr bool kHoles = false;

  static TENON_DEVICE int look_up(const Problem& problem, const Sequence& s, int key, int end) {
    return LatentKey(problem, s, key, end).entry;
  }
  static TENON_DEVICE int64_t offset(const Problem& problem, int entry, int key) {
    return problem.row_offset(entry, key);
  }
};

template <class Stored>
__global__ void __launch_bounds__(kThreads, 1)
    mla_tiled_kernel(const __grid_constant__ Params<TableKeys> params) {
  run_block<TableKeys, PlainRows<Stored>>(params);
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Params<TableKeys> params(problem, launch);
  with_cache_type(problem, [&]<class Stored>(Stored /*tag*/) {
    launch_kernel(mla_tiled_kernel<Stored>, {params.schedule.teams, kThreads, sizeof(Smem)}, launch, params);
  });
}

ops::Need needs(const MlaProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? regular_needs(problem, device) : "a Hopper GPU";
}

/// In passes of gpu.mla_stream over the same cache. Widening fp8 in shared memory is slow.
double cost(const MlaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  return ops::is_fp8(problem.kv.dtype) ? 0.7 + 2.35 * typical_m_blocks(problem, config.block_m)
                                       : 0.1 + typical_m_blocks(problem, config.block_m);
}

constexpr Config kConfigs[] = {
    {.block_m = kBlockM, .block_n = kBlockN, .stages = kStages, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "hopper.mla_tiled",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .derive = Params<TableKeys>::derive,
                                     .cost = cost,
                                     .scratch = scratch_of<Params<TableKeys>>,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::hopper::mla_tiled
