// The module's entry point. The core loads it only on a processor that has its instruction set.
#include "core/backend.h"

#include <cstring>
#include <fstream>

#include "cpu/kernels.h"

namespace tenon::cpu {
namespace {

using ops::Launch;

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuBackend final : public ops::Backend {
 public:
  const char* name() const override { return TENON_BACKEND_NAME; }
  DeviceType memory() const override { return DeviceType::Cpu; }
  std::vector<ops::DeviceInfo> devices() const override { return {{.name = processor_name()}}; }
  void read(void* host, const void* source, std::size_t bytes, const Launch&) const override {
    std::memcpy(host, source, bytes);
  }

  std::size_t workspace_bytes(const ops::LinearProblem& p, const Launch&) const override {
    return linear_workspace_bytes(p);
  }
  std::size_t workspace_bytes(const ops::AttentionProblem& p, const Launch&) const override {
    return attention_workspace_bytes(p);
  }
  std::size_t workspace_bytes(const ops::QuantizeProblem&, const Launch&) const override { return 0; }
  std::size_t workspace_bytes(const ops::MlaProblem& p, const Launch&) const override {
    return mla_workspace_bytes(p);
  }
  std::size_t workspace_bytes(const ops::MoeProblem& p, const Launch&) const override {
    return moe_workspace_bytes(p);
  }

  void run(const ops::NormProblem& p, const Launch&) const override { run_norm(p); }
  void run(const ops::ActivationProblem& p, const Launch&) const override { run_activation(p); }
  void run(const ops::ShuffleProblem& p, const Launch&) const override { run_shuffle(p); }
  void run(const ops::RopeProblem& p, const Launch&) const override { run_rope(p); }
  void run(const ops::MergeProblem& p, const Launch&) const override { run_merge(p); }
  void run(const ops::QuantizeProblem& p, const Launch&) const override { run_quantize(p); }
  void run(const ops::RecodeProblem& p, const Launch&) const override { run_recode(p); }
  void run(const ops::BatchedLinearProblem& p, const Launch&) const override { run_batched_linear(p); }
  void run(const ops::LinearProblem& p, const Launch& launch) const override {
    run_linear(p, launch.workspace);
  }
  void run(const ops::AttentionProblem& p, const Launch& launch) const override {
    run_attention(p, launch.workspace);
  }
  void run(const ops::MlaProblem& p, const Launch& launch) const override { run_mla(p, launch.workspace); }
  void run(const ops::MoeProblem& p, const Launch& launch) const override { run_moe(p, launch.workspace); }
  void run(const ops::MlaPrepareProblem& p, const Launch&) const override { run_mla_prepare(p); }
  void run(const ops::MergePartsProblem& p, const Launch&) const override { run_merge_parts(p); }
  void run(const ops::RouteProblem& p, const Launch&) const override { run_route(p); }
  void run(const ops::SortProblem& p, const Launch&) const override { run_sort(p); }
};

}  // namespace
}  // namespace tenon::cpu

const tenon::ops::Backend* tenon_backend() {
  static const tenon::cpu::CpuBackend backend;
  return &backend;
}
