// Attention at decode, for draft tokens, and for any other sequence of few rows: stream.h has the kernel.
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size.
#include "hopper/attention/stream.h"
#include "ops/attention/plan.h"

namespace tenon::hopper {
namespace {

using Params = StreamParams<AttentionProblem>;

template <class Shape>
__global__ void __launch_bounds__(kStreamThreads<Shape>, Shape::kBlocksPerSm)
    attention_stream_kernel(const __grid_constant__ Params params) {
  stream<Shape>(params);
}

/// Calls `body` with a value of the problem's StreamShape.
template <class Body>
void with_shape(const AttentionProblem& problem, Body body) {
  with_cache_types(problem, [&]<class T, class Stored>(T /*q*/, Stored /*kv*/) {
    with_head_sizes<512>(problem.kv, 0,
                         [&]<int kDimQk, int kDimV> { body(StreamShape<T, Stored, kDimQk, kDimV>{}); });
  });
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  with_shape(problem, [&]<class Shape>(Shape shape) {
    const Params params(problem, launch, shape);
    launch_kernel(attention_stream_kernel<Shape>,
                  {params.schedule.teams, kStreamThreads<Shape>, sizeof(StreamSmem<Shape>)}, launch, params);
  });
}

std::size_t workspace(const AttentionProblem& problem, const ops::Launch& launch) {
  std::size_t bytes = 0;
  with_shape(problem, [&](auto shape) { bytes = Params(problem, launch, shape).partials.bytes(); });
  return bytes;
}

int counters(const AttentionProblem& problem, const ops::Launch& launch) {
  int count = 0;
  with_shape(problem, [&](auto shape) { count = Params(problem, launch, shape).partials.counters(); });
  return count;
}

ops::Need needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::needs_rows(problem, 16, false) : "a Hopper GPU";
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
  with_shape(problem, [&]<class Shape>(Shape /*tag*/) { Params::derive<Shape>(problem, device, config); });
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
                                           .workspace = workspace,
                                           .counters = counters,
                                           .launch = launch_attention});

}  // namespace
}  // namespace tenon::hopper
