// The GPU back end: sends each problem to the launcher of the kernel that was chosen.
#include "gpu/arch/arch.h"
#include "gpu/kernels.h"

#ifdef TENON_HOPPER
#include "hopper/kernels.h"
#endif

namespace tenon::gpu {
namespace {

using ops::Kernel;
using ops::Launch;

template <class Problem>
void on_device(void (*launcher)(const Problem&, const Launch&), const Problem& p, const Launch& where) {
  const DeviceScope scope(where.device_index);
  launcher(p, where);
}

bool takes_any_rows(const ops::LinearProblem& p, const Launch& where) {
  return where.kernel == Kernel::GpuStream && p.m <= 16;
}

/// Calls visit(part, launch) for each launch of an attention call. A mixed kernel has one each for the
/// decodes, the drafts and the prompts of a batch: the streaming kernel deals out its waves by its longest
/// sequence.
template <class Visit>
void each_part(const ops::AttentionProblem& p, Launch where, Visit visit) {
  if (where.kernel != Kernel::GpuMixed && where.kernel != Kernel::HopperMixed) return visit(p, where);
  const Kernel tiled = where.kernel == Kernel::GpuMixed ? Kernel::GpuTiled : Kernel::HopperTiled;
  ops::AttentionProblem part = p;
  for (const int most : {p.decode_queries(), ops::kStreamQueries, p.max_queries}) {
    part.max_queries = ops::smaller(most, p.max_queries);
    if (part.min_queries > part.max_queries) continue;
    where.kernel = part.max_queries <= ops::kStreamQueries ? Kernel::GpuStream : tiled;
    visit(part, where);
    part.min_queries = part.max_queries + 1;
  }
}

std::size_t attention_workspace(const ops::AttentionProblem& p, const Launch& where) {
#ifdef TENON_HOPPER
  if (where.kernel == Kernel::HopperTiled) return hopper::attention_tiled_workspace(p);
#endif
  return where.kernel == Kernel::GpuStream ? attention_stream_workspace(p, *where.device) : 0;
}

void attention(const ops::AttentionProblem& p, const Launch& where) {
#ifdef TENON_HOPPER
  if (where.kernel == Kernel::HopperTiled) return hopper::attention_tiled(p, where);
#endif
  where.kernel == Kernel::GpuStream ? attention_stream(p, where) : attention_tiled(p, where);
}

class GpuBackend final : public ops::Backend {
 public:
  const char* name() const override { return TENON_BACKEND_NAME; }
  DeviceType memory() const override { return kMemory; }

  std::vector<ops::DeviceInfo> devices() const override {
    std::vector<ops::DeviceInfo> found = query_devices();
    if (found.empty()) throw ops::Error{StatusCode::Unsupported, "no device was found"};
#ifndef TENON_HOPPER
    for (ops::DeviceInfo& device : found) device.hopper = false;
#endif
    return found;
  }

  void read(void* host, const void* source, std::size_t bytes, const Launch& where) const override {
    const DeviceScope scope(where.device_index);
    copy_to_host(host, source, bytes, where);
  }

  std::size_t workspace_bytes(const ops::LinearProblem& p, const Launch& where) const override {
    return takes_any_rows(p, where) ? 0 : linear_realign_workspace(p);
  }

  std::size_t workspace_bytes(const ops::AttentionProblem& p, const Launch& where) const override {
    std::size_t bytes = 0;  // The parts run one after another.
    each_part(p, where, [&](const ops::AttentionProblem& part, const Launch& launch) {
      bytes = ops::larger(bytes, attention_workspace(part, launch));
    });
    return bytes;
  }

  std::size_t workspace_bytes(const ops::QuantizeProblem& p, const Launch& /*where*/) const override {
    return quantize_workspace(p);
  }

  std::size_t workspace_bytes(const ops::MlaProblem& p, const Launch& where) const override {
#ifdef TENON_HOPPER
    if (where.kernel == Kernel::HopperTiled) return hopper::mla_tiled_workspace(p, *where.device);
#endif
    if (where.kernel == Kernel::GpuTiled) return mla_tiled_workspace(p, *where.device);
    return mla_stream_workspace(p, *where.device);
  }

  std::size_t workspace_bytes(const ops::MoeProblem& p, const Launch& where) const override {
#ifdef TENON_HOPPER
    if (where.kernel == Kernel::HopperTiled) return hopper::moe_tiled_workspace(p);
#endif
    return where.kernel == Kernel::GpuTiled ? moe_tiled_workspace(p) : moe_stream_workspace(p);
  }

  void run(const ops::MlaPrepareProblem& p, const Launch& where) const override {
    on_device(mla_prepare, p, where);
  }
  void run(const ops::MergePartsProblem& p, const Launch& where) const override {
    on_device(merge_parts, p, where);
  }
  void run(const ops::RouteProblem& p, const Launch& where) const override { on_device(route, p, where); }
  void run(const ops::SortProblem& p, const Launch& where) const override {
    on_device(sort_experts, p, where);
  }
  void run(const ops::QuantizeProblem& p, const Launch& where) const override {
    on_device(quantize, p, where);
  }
  void run(const ops::RecodeProblem& p, const Launch& where) const override { on_device(recode, p, where); }
  void run(const ops::BatchedLinearProblem& p, const Launch& where) const override {
    on_device(batched_linear, p, where);
  }
  void run(const ops::NormProblem& p, const Launch& where) const override { on_device(norm, p, where); }
  void run(const ops::RopeProblem& p, const Launch& where) const override { on_device(rope, p, where); }
  void run(const ops::MergeProblem& p, const Launch& where) const override { on_device(merge, p, where); }
  void run(const ops::ActivationProblem& p, const Launch& where) const override {
    on_device(activation, p, where);
  }
  void run(const ops::ShuffleProblem& p, const Launch& where) const override {
    on_device(shuffle_weight, p, where);
  }

  void run(const ops::LinearProblem& p, const Launch& where) const override {
    auto* launcher = where.kernel == Kernel::GpuStream ? linear_stream : linear_tiled;
#ifdef TENON_HOPPER
    if (where.kernel == Kernel::HopperStream) launcher = hopper::linear_stream;
    if (where.kernel == Kernel::HopperTiled) launcher = hopper::linear_tiled;
#endif
    const DeviceScope scope(where.device_index);
    takes_any_rows(p, where) ? launcher(p, where) : linear_realign(launcher, p, where);
  }

  void run(const ops::AttentionProblem& p, const Launch& where) const override {
    const DeviceScope scope(where.device_index);
    each_part(p, where, attention);
  }

  void run(const ops::MlaProblem& p, const Launch& where) const override {
#ifdef TENON_HOPPER
    if (where.kernel == Kernel::HopperTiled) return on_device(hopper::mla_tiled, p, where);
#endif
    on_device(where.kernel == Kernel::GpuTiled ? mla_tiled : mla_stream, p, where);
  }

  void run(const ops::MoeProblem& p, const Launch& where) const override {
#ifdef TENON_HOPPER
    if (where.kernel == Kernel::HopperTiled) return on_device(hopper::moe_tiled, p, where);
#endif
    on_device(where.kernel == Kernel::GpuTiled ? moe_tiled : moe_stream, p, where);
  }
};

}  // namespace
}  // namespace tenon::gpu

const tenon::ops::Backend* tenon_backend() {
  static const tenon::gpu::GpuBackend backend;
  return &backend;
}
