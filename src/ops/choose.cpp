#include "ops/choose.h"

#include "ops/argument.h"

namespace tenon::ops {
namespace {

Options only(const DeviceInfo& device, std::string_view cpu_name, std::string_view gpu_name) {
  return {device.vendor == Vendor::Cpu ? Option{Kernel::Cpu, cpu_name} : Option{Kernel::Gpu, gpu_name}};
}

const char* unless(bool met, const char* need) { return met ? nullptr : need; }

}  // namespace

Options options(const NormProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.norm", "gpu.norm");
}

Options options(const ActivationProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.activation", "gpu.activation");
}

Options options(const ShuffleProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.shuffle", "gpu.shuffle");
}

Options options(const RopeProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.rope", "gpu.rope");
}

Options options(const MergeProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.merge", "gpu.merge");
}

Options options(const QuantizeProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.quantize", "gpu.quantize");
}

Options options(const RecodeProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.recode", "gpu.recode");
}

Options options(const BatchedLinearProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.batched_linear", "gpu.batched_linear");
}

Options options(const LinearProblem& problem, const DeviceInfo& device) {
  if (device.vendor == Vendor::Cpu) return {Option{Kernel::Cpu, "cpu.linear"}};
  const char* const tma = device.hopper ? unless(problem.k > 0, "at least one column in x") : "a Hopper GPU";
  const Option stream{Kernel::GpuStream, "gpu.linear_stream",
                      unless(problem.m <= 64, "at most 64 rows in x")};
  const Option tiled{Kernel::GpuTiled, "gpu.linear_tiled"};
  const Option hopper_stream{Kernel::HopperStream, "hopper.linear_stream", tma};
  const Option hopper_tiled{Kernel::HopperTiled, "hopper.linear_tiled", tma};

  // The portable streaming kernel widens fp8, where wgmma takes it as it is, but it alone reads unaligned
  // rows in place.
  if (problem.m <= 16 && !(is_fp8(problem.dtype) && problem.aligned()))
    return {stream, hopper_stream, hopper_tiled, tiled};
  // The streaming kernel splits K, so it also fills the GPU when the output has few tiles.
  const int64_t tiles = ceil_div(int64_t{problem.m}, 128) * ceil_div(int64_t{problem.n}, 128);
  if (problem.m <= 128 || 2 * tiles <= device.units) return {hopper_stream, hopper_tiled, stream, tiled};
  return {hopper_tiled, hopper_stream, stream, tiled};
}

Options options(const AttentionProblem& problem, const DeviceInfo& device) {
  if (device.vendor == Vendor::Cpu) return {Option{Kernel::Cpu, "cpu.attention"}};
  const Cache& kv = problem.kv;
  const int bytes = size_of(kv.dtype);
  const char* tiles = unless(problem.q.aligned(2) && problem.out.aligned(2) && kv.k.packs_dims(bytes) &&
                                 kv.v.packs_dims(bytes) && kv.k.row_major() && kv.v.row_major(),
                             "heads that are contiguous and aligned to 8 elements");
  if (kv.k.token_scales || kv.v.token_scales) tiles = "one scale for the whole cache";
  if (is_fp8(problem.out_dtype)) tiles = "a 16-bit output";
  const char* tma = tiles != nullptr ? tiles : unless(bytes == 2, "16-bit keys and values");
  if (problem.max_keys == 0) tma = "at least one key";
  if (!device.hopper) tma = "a Hopper GPU";
  const Option stream{Kernel::GpuStream, "gpu.attention_stream"};
  const Option tiled{Kernel::GpuTiled, "gpu.attention_tiled", tiles};
  const Option hopper_tiled{Kernel::HopperTiled, "hopper.attention_tiled", tma};

  // The streaming kernel reads the keys once for every 16 query rows of a KV head; the tiled ones once for
  // every 128 queries of a query head, and they never split a sequence.
  if (problem.max_queries <= 16) return {stream, hopper_tiled, tiled};
  return {hopper_tiled, tiled, stream};
}

Option choose(const Options& options, std::string_view forced) {
  for (const Option& option : options) {
    if (option.name.empty() || (forced.empty() ? option.needs != nullptr : option.name != forced)) continue;
    if (option.needs == nullptr) return option;
    throw Error{StatusCode::Unsupported,
                "kernel " + std::string(forced) + " cannot run this call, expected " + option.needs};
  }
  std::string names;
  for (const Option& option : options) {
    if (!option.name.empty()) names += (names.empty() ? "" : ", ") + std::string(option.name);
  }
  reject("kernel", "is '" + std::string(forced) + "'", "one of " + names);
}

}  // namespace tenon::ops
