// The order of the expert layer's launches (layer.h), for each slice of its tokens.
#include "gpu/arch/ceiling.h"
#include "gpu/moe/layer.h"
#include "ops/moe/slices.h"

namespace tenon::gpu {
namespace {

__global__ void __launch_bounds__(kWave) moe_live_kernel(int* own, const int* all, const int first) {
  grid_dependency_wait();
  if (thread_index() == 0) *own = larger(*all, first) - first;
}

__global__ void __launch_bounds__(kWave) moe_cover_kernel(float* all, const float* own, const bool starts) {
  grid_dependency_wait();
  if (thread_index() == 0) *all = starts ? *own : larger(*all, *own);
}

struct Steps {
  LayOut* lay_out;
  GemmLauncher* launch_gemm;
  const ops::Launch& launch;

  const float* run(const MoeProblem& problem, void* workspace, ops::MoeGoal goal) const {
    const Layer layer = lay_out(problem, launch.config, workspace);
    moe_prepare(problem, layer, launch);
    if (goal == ops::MoeGoal::XScale) return layer.x_scale.data;
    launch_gemm(problem, layer, layer.first(problem), launch);
    if (goal == ops::MoeGoal::HScale) return layer.h_scale.data;
    if (layer.has_h() && layer.has_h_codes()) moe_quantize_h(problem, layer, launch);
    launch_gemm(problem, layer, layer.second(problem), launch);
    moe_sum(problem, layer, launch);
    return nullptr;
  }
  void count_live(int* own, const int* all, int first) const {
    launch_kernel(moe_live_kernel, {1, kWave}, launch, own, all, first);
  }
  void cover(float* all, const float* own, bool starts) const {
    launch_kernel(moe_cover_kernel, {1, kWave}, launch, all, own, starts);
  }
};

ops::MoeSlices slices(LayOut* lay_out, const MoeProblem& problem, const Config& config) {
  return {problem, workspace_ceiling(),
          [&](const MoeProblem& part) { return lay_out(part, config, nullptr).bytes; }};
}

}  // namespace

std::size_t layer_workspace(LayOut* lay_out, const MoeProblem& problem, const Config& config) {
  return slices(lay_out, problem, config).bytes();
}

void launch_layer(LayOut* lay_out, GemmLauncher* launch_gemm, const MoeProblem& problem,
                  const ops::Launch& launch) {
  slices(lay_out, problem, launch.config).run(launch.workspace, Steps{lay_out, launch_gemm, launch});
}

}  // namespace tenon::gpu
