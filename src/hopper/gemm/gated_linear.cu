// The gate-and-up product of an MLP with its activation, on wgmma.
//
//   out[m, n] = f(sum_k x[m, k] * weight[n, k], sum_k x[m, k] * weight[N + n, k])
//
// Operands are 16-bit and K-major. The kernel and its tiles are those of linear.h, with the weight loaded in
// TileOrder::Gated and the epilogue of epilogue_gated.h.
#include "hopper/gemm/linear.h"

namespace tenon::hopper::dense {
namespace {

using ops::GatedLinearProblem;

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1) gated_linear_kernel(const __grid_constant__ Params params) {
  run_block<S>(params);
}

template <class Body>
void with_variant(const GatedLinearProblem& problem, const Config& config, Body body) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    config.block_m == 64 ? body(Shape<T, 64, Form::Gated>{}) : body(Shape<T, 128, Form::Gated>{});
  });
}

/// As the stores see it
LinearProblem halved(LinearProblem problem) {
  problem.n /= 2;
  return problem;
}

void launch_gated(const GatedLinearProblem& problem, const ops::Launch& launch) {
  const int width = launch.config.block_n;
  with_variant(problem, launch.config, [&]<class S>(S /*shape*/) {
    launch_shape<S>(gated_linear_kernel<S>, problem,
                    TileMaps(problem, width, weight_fetch(problem, *launch.device)),
                    OutputMaps(halved(problem), width / 2), launch, SigmoidGate(problem.activation));
  });
}

ops::Need needs(const GatedLinearProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (!SigmoidGate::computes(problem.activation)) return SigmoidGate::kNeed;
  if (problem.bias != nullptr) return "no bias";
  return ops::unless(problem.k > 0 && problem.aligned() && OutputMaps::is_aligned(halved(problem)),
                     "aligned rows");
}

double cost(const GatedLinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return linear_time(problem, device, {problem, config, false});
}

void derive(const GatedLinearProblem& problem, const ops::DeviceInfo& device, Config& config) {
  if (config.block_n == ops::kAnyWidth)
    config.block_n = best_width(problem, device, {problem, config, false});
  const Product product(problem, config, false);
  if (!product.is_built()) return;
  with_variant(problem, config,
               [&]<class S>(S /*shape*/) { config.stages = Layout::of<S>(problem, product).stages; });
}

constexpr Config kConfigs[] = {tile(64, 1, 1), tile(64, 2, 1), tile(128, 1, 1), tile(128, 2, 1)};
const ops::Entry<GatedLinearProblem> kEntry({.name = "hopper.gated_linear",
                                             .configs = kConfigs,
                                             .needs = needs,
                                             .derive = derive,
                                             .cost = cost,
                                             .launch = launch_gated});

}  // namespace
}  // namespace tenon::hopper::dense
