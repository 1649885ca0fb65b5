// Attention at decode, for draft tokens, and for any other sequence of few rows: stream.h has the kernel.
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size.
#include "hopper/attention/stream.h"
#include "ops/attention/plan.h"

namespace tenon::hopper {
namespace {

using Params = StreamParams<AttentionProblem>;
template <class T, class Stored, int kDimQk, int kDimV>
using HeadShape = StreamShape<T, Stored, kDimQk, kDimV>;

template <class Shape>
__global__ void __launch_bounds__(kStreamThreads<Shape>, Shape::kBlocksPerSm)
    attention_stream_kernel(const __grid_constant__ Params params) {
  stream<Shape>(params);
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  with_shape<HeadShape>(problem, [&]<class Shape>(Shape shape) {
    const Params params(problem, launch, shape);
    release_early(launch);
    launch_kernel(attention_stream_kernel<Shape>,
                  {params.schedule.teams, kStreamThreads<Shape>, sizeof(StreamSmem<Shape>)}, launch, params);
  });
}

ops::Scratch scratch(const AttentionProblem& problem, const ops::Launch& launch) {
  ops::Scratch own;
  with_shape<HeadShape>(problem,
                        [&](auto shape) { own = Params(problem, launch, shape).partials.scratch(); });
  return own;
}

ops::Need needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::needs_rows(problem, 16, false) : "a Hopper GPU";
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
  with_shape<HeadShape>(problem,
                        [&]<class Shape>(Shape /*tag*/) { Params::derive<Shape>(problem, device, config); });
}

double cost(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  return 0.8 * ops::passes(problem, config.block_m);
}

constexpr Config kConfigs[] = {{.splits = ops::kAnySplits}};
const ops::Entry<AttentionProblem> kEntry({.name = "hopper.attention_stream",
                                           .configs = kConfigs,
                                           .needs = needs,
                                           .derive = derive,
                                           .cost = cost,
                                           .scratch = scratch,
                                           .launch = launch_attention});

}  // namespace
}  // namespace tenon::hopper
