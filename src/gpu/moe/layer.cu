// The order of the expert layer's launches (moe/layer.h), for each slice of its tokens.
#include "gpu/arch/ceiling.h"
#include "gpu/moe/layer.h"
#include "ops/moe/slices.h"

namespace tenon::gpu {
namespace {

__global__ void __launch_bounds__(kWave) moe_live_kernel(int* own, const int* all, const int first) {
  await_inputs();
  if (thread_index() == 0) *own = larger(*all, first) - first;
}

__global__ void __launch_bounds__(kWave) moe_cover_kernel(float* all, const float* own, const bool starts) {
  await_inputs();
  if (thread_index() == 0) *all = starts ? *own : larger(*all, *own);
}

struct Steps {
  const MoeKernel& kernel;
  const ops::Launch& where;

  const float* run(const MoeProblem& p, void* workspace, ops::MoeGoal goal) const {
    const Layer layer = kernel.lay_out(p, workspace);
    moe_prepare(p, layer, where);
    if (goal == ops::MoeGoal::XScale) return layer.x_scale.data;
    kernel.multiply(p, layer, layer.first(p), where);
    if (goal == ops::MoeGoal::HScale) return layer.h_scale.data;
    if (layer.has_h() && layer.has_h_codes()) moe_quantize_h(p, layer, where);
    kernel.multiply(p, layer, layer.second(p), where);
    moe_sum(p, layer, where);
    return nullptr;
  }
  void count_live(int* own, const int* all, int first) const {
    launch(moe_live_kernel, {1, kWave}, where, own, all, first);
  }
  void cover(float* all, const float* own, bool starts) const {
    launch(moe_cover_kernel, {1, kWave}, where, all, own, starts);
  }
};

ops::MoeSlices slices(const MoeKernel& kernel, const MoeProblem& p) {
  return {p, workspace_ceiling(),
          [&](const MoeProblem& part) { return kernel.lay_out(part, nullptr).bytes; }};
}

}  // namespace

std::size_t MoeKernel::workspace(const MoeProblem& p) const { return slices(*this, p).bytes(); }

void MoeKernel::run(const MoeProblem& p, const ops::Launch& where) const {
  slices(*this, p).run(where.workspace, Steps{*this, where});
}

}  // namespace tenon::gpu
