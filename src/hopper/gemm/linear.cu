// Linear layers on wgmma, with 16-bit, int8 or fp8 operands: linear.h has the kernel.
#include "hopper/gemm/linear.h"

#include "gpu/gemm/realign.h"

namespace tenon::hopper::dense {
namespace {

template <class T, Form kForm>
__global__ void __launch_bounds__(Shape<T, 64>::kThreads, 1)
    linear_stream_kernel(const __grid_constant__ Params params) {
  run_block<Shape<T, 64, kForm>>(params);
}

template <class T, Form kForm>
__global__ void __launch_bounds__(Shape<T, 128>::kThreads, 1)
    linear_tiled_kernel(const __grid_constant__ Params params) {
  run_block<Shape<T, 128, kForm>>(params);
}

template <class T>
__global__ void __launch_bounds__(Shape<T, 128>::kThreads, 1)
    linear_transposed_kernel(const __grid_constant__ Params params) {
  run_block<Shape<T, 128, Form::Transposed>>(params);
}

/// Calls body(a Shape, its kernel).
template <class Body>
void with_variant(const LinearProblem& problem, const Product& product, Body body) {
  const auto with_height = [&]<class T, Form kForm>() {
    product.config.block_m == 64 ? body(Shape<T, 64, kForm>{}, linear_stream_kernel<T, kForm>)
                                 : body(Shape<T, 128, kForm>{}, linear_tiled_kernel<T, kForm>);
  };
  if (problem.block_scales) return with_height.template operator()<Fp8, Form::BlockScaled>();
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    if (product.transposed) return body(Shape<T, 128, Form::Transposed>{}, linear_transposed_kernel<T>);
    with_height.template operator()<T, Form::Plain>();
  });
}

template <bool kTransposed>
void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  const TileMaps weight = problem.shuffled ? TileMaps(problem, config.block_n)
                                           : TileMaps(problem, problem.weight, problem.n, config.block_n,
                                                      weight_fetch(problem, *launch.device));
  const OutputMaps out(problem, config.block_n);
  with_variant(problem, {problem, config, kTransposed}, [&]<class S>(S /*shape*/, auto kernel) {
    launch_shape<S>(kernel, problem, weight, out, launch);
  });
}

ops::Need needs(const LinearProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.k > 0, "at least one column in x") : "a Hopper GPU";
}

ops::Need transposed_needs(const LinearProblem& problem, const ops::DeviceInfo& device) {
  if (const ops::Need need = needs(problem, device)) return need;
  if (problem.block_scales) return "no block scales";
  return ops::unless(problem.aligned() && OutputMaps::is_aligned(problem),
                     "aligned rows, and a 16-bit result");
}

template <bool kTransposed>
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return linear_time(problem, device, {problem, config, kTransposed});
}

template <bool kTransposed>
void derive(const LinearProblem& problem, const ops::DeviceInfo& device, Config& config) {
  int& width = kTransposed ? config.block_m : config.block_n;
  if (width == ops::kAnyWidth) width = best_width(problem, device, {problem, config, kTransposed});
  const Product product(problem, config, kTransposed);
  if (!product.is_built()) return;
  with_variant(problem, product, [&]<class S>(S /*shape*/, auto /*kernel*/) {
    config.stages = Layout::of<S>(problem, product).stages;
  });
}

constexpr Config transposed_tile(int cluster, int splits) {
  return {.block_m = ops::kAnyWidth, .block_n = 128, .cluster = cluster, .splits = splits};
}
constexpr Config kStreamConfigs[] = {tile(64, 1, 1), tile(64, 2, 1), tile(64, 2, 2), tile(64, 4, 2),
                                     tile(64, 3, 3), tile(64, 4, 4), tile(64, 6, 6), tile(64, 8, 8)};
constexpr Config kTiledConfigs[] = {tile(128, 1, 1), tile(128, 2, 1), tile(128, 2, 2), tile(128, 4, 2),
                                    tile(128, 3, 3), tile(128, 6, 3), tile(128, 4, 4)};
constexpr Config kTransposedConfigs[] = {transposed_tile(1, 1), transposed_tile(2, 1), transposed_tile(2, 2),
                                         transposed_tile(3, 3), transposed_tile(6, 3), transposed_tile(4, 4)};

constexpr ops::Kernel<LinearProblem> entry(std::string_view name, std::span<const Config> configs) noexcept {
  return {.name = name,
          .configs = configs,
          .needs = needs,
          .derive = derive<false>,
          .cost = with_realigning<cost<false>>,
          .scratch = realign_scratch,
          .launch = realigned<launch_linear<false>>};
}
const ops::Entry<LinearProblem> kStreamEntry(entry("hopper.linear_stream", kStreamConfigs));
const ops::Entry<LinearProblem> kTiledEntry(entry("hopper.linear_tiled", kTiledConfigs));
const ops::Entry<LinearProblem> kTransposedEntry({.name = "hopper.linear_transposed",
                                                  .configs = kTransposedConfigs,
                                                  .needs = transposed_needs,
                                                  .derive = derive<true>,
                                                  .cost = cost<true>,
                                                  .launch = launch_linear<true>});

}  // namespace
}  // namespace tenon::hopper::dense
