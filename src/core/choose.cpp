#include "core/choose.h"

#include "core/argument.h"

namespace tenon::ops {
namespace {

Options only(const DeviceInfo& device, std::string_view cpu_name, std::string_view gpu_name) {
  return {device.vendor == Vendor::Cpu ? Option{Kernel::Cpu, cpu_name} : Option{Kernel::Gpu, gpu_name}};
}

const char* unless(bool met, const char* need) { return met ? nullptr : need; }

/// Whether some sequences may have at most `few` queries and others more. Only the device has their lengths.
bool may_mix(const AttentionProblem& p, int few) {
  const int64_t shortest = larger<int64_t>(p.tokens - int64_t{p.batch - 1} * p.max_queries, p.min_queries);
  return p.cu_seqlens_q != nullptr && shortest <= few && few < p.max_queries;
}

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

Options options(const MlaPrepareProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.mla_prepare", "gpu.mla_prepare");
}

Options options(const MergePartsProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.merge_parts", "gpu.merge_parts");
}

Options options(const RouteProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.route", "gpu.route");
}

Options options(const SortProblem& /*problem*/, const DeviceInfo& device) {
  return only(device, "cpu.sort_experts", "gpu.sort_experts");
}

Options options(const LinearProblem& problem, const DeviceInfo& device) {
  if (device.vendor == Vendor::Cpu) return {Option{Kernel::Cpu, "cpu.linear"}};
  const char* const tma = device.hopper ? unless(problem.k > 0, "at least one column in x") : "a Hopper GPU";
  const Option stream{Kernel::GpuStream, "gpu.linear_stream",
                      unless(problem.m <= 64, "at most 64 rows in x")};
  const Option tiled{Kernel::GpuTiled, "gpu.linear_tiled"};
  const Option hopper_stream{Kernel::HopperStream, "hopper.linear_stream", tma};
  const Option hopper_tiled{Kernel::HopperTiled, "hopper.linear_tiled", tma};

  if (problem.m <= 16) return {stream, hopper_stream, hopper_tiled, tiled};
  // Hopper's streaming kernel splits K, which takes multiprocessors to spare. With more than 64 rows in x,
  // that pays only if the tiled kernel's blocks would be too few to keep memory busy.
  const int64_t columns = ceil_div(int64_t{problem.n}, 128);
  const int64_t tiles = ceil_div(int64_t{problem.m}, is_fp8(problem.dtype) ? 64 : 128) * columns;
  if (2 * tiles <= device.units && (problem.m <= 64 || 3 * columns <= device.units))
    return {hopper_stream, hopper_tiled, stream, tiled};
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
  // every 128 queries of a query head, and they never split a sequence. So one long sequence must not decide
  // for the short ones beside it.
  const bool streams = problem.max_queries <= kStreamQueries;
  const char* const mix = unless(may_mix(problem, streams ? problem.decode_queries() : kStreamQueries),
                                 "a batch that may hold both short and long queries");
  if (streams) return {Option{Kernel::GpuMixed, "gpu.attention_mixed", mix}, stream, hopper_tiled, tiled};
  const Option mixed{Kernel::GpuMixed, "gpu.attention_mixed", mix != nullptr ? mix : tiles};
  const Option hopper_mixed{Kernel::HopperMixed, "hopper.attention_mixed", mix != nullptr ? mix : tma};
  return {hopper_mixed, mixed, hopper_tiled, tiled, stream};
}

Options options(const MlaProblem& problem, const DeviceInfo& device) {
  if (device.vendor == Vendor::Cpu) return {Option{Kernel::Cpu, "cpu.mla"}};
  const Option stream{Kernel::GpuStream, "gpu.mla_stream"};
  const char* const tiles = unless(problem.regular(), "aligned rows of 512 + 64");
  const Option tiled{Kernel::GpuTiled, "gpu.mla_tiled", tiles};
  const Option hopper_tiled{Kernel::HopperTiled, "hopper.mla_tiled", device.hopper ? tiles : "a Hopper GPU"};
  // The streaming kernel reads the cache once for every 16 query rows, and the tiled ones for every 64, but
  // they widen fp8 in shared memory.
  const int rows = problem.max_queries * problem.heads;
  const bool fp8 = is_fp8(problem.kv.dtype);
  if (rows <= (fp8 ? 48 : 16)) return {stream, hopper_tiled, tiled};
  // The portable one gains only on well-filled tiles, and on NVIDIA only where it saves reading 16-bit rows.
  if (rows <= 48 || (fp8 && device.vendor == Vendor::Nvidia)) return {hopper_tiled, stream, tiled};
  return {hopper_tiled, tiled, stream};
}

Options options(const MoeProblem& problem, const DeviceInfo& device) {
  if (device.vendor == Vendor::Cpu) return {Option{Kernel::Cpu, "cpu.moe"}};
  const auto stacked = [&](const ExpertMatrices& w) {
    return w.aligned() && !w.interleaved && w.expert_stride == w.n * w.row_stride &&
           int64_t{problem.choices.local_experts} * w.n <= kMaxLength;
  };
  const int x_bytes = size_of(problem.x_dtype);
  const char* tma = unless(stacked(problem.w1) && stacked(problem.w2) && problem.gated() &&
                               problem.x.aligned(x_bytes, 16 / x_bytes),
                           "aligned rows, and evenly spaced experts with gate rows before up rows");
  const int64_t widest =
      larger<int64_t>(problem.x.outer_stride, int64_t{problem.inner() + 32} * problem.choices.top_k);
  if (widest >= (int64_t{1} << 35) / problem.choices.tokens) tma = "x and h of under 2^35 elements";
  if (problem.w1.shuffled && problem.inner() % 16 != 0) tma = "whole blocks of shuffled rows";
  if (problem.scheme == MoeScheme::Mxfp4) tma = "8-bit or 16-bit weights";
  if (problem.scheme == MoeScheme::Block && problem.inner() % kScaleBlock != 0)
    tma = "whole blocks of scales";
  if (!device.hopper) tma = "a Hopper GPU";
  const Option stream{Kernel::GpuStream, "gpu.moe_stream"};
  const Option hopper_tiled{Kernel::HopperTiled, "hopper.moe_tiled", tma};
  const char* tiles =
      unless(problem.w1.aligned() && problem.w2.aligned() && problem.x.aligned(x_bytes, 16 / x_bytes),
             "rows that are aligned to 16 bytes");
  if (problem.scheme == MoeScheme::Block && problem.gated() && problem.inner() % 32 != 0)
    tiles = "an intermediate size that is a multiple of 32";
  const Option tiled{Kernel::GpuTiled, "gpu.moe_tiled", tiles};

  // With a pair or two for each expert, the streaming kernel's small blocks keep memory busier. The tiled
  // kernel also needs a fifth launch for a scale that covers whole rows of h.
  const bool row_scales = problem.has_late_scales() && problem.h_scale == nullptr;
  if (problem.choices.pairs() <= (row_scales ? 8 : 2) * problem.choices.experts)
    return {stream, hopper_tiled, tiled};
  // The streaming kernel reads an expert's weights once for every 32 pairs, and the portable tiled one for
  // every 128 or more.
  if (problem.choices.pairs() < 32 * problem.choices.experts) return {hopper_tiled, stream, tiled};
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
