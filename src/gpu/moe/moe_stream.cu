// The expert layer at decode, where the time is that of reading the active experts once. It takes any call.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of layer.h
//
// Weights are plain or shuffled. A bf16 h needs no launch of its own: the first grouped GEMM raises its
// scales, and the second quantises it as it loads.
//
// stream_block.h has the schedule and the epilogue.
#include "gpu/moe/stream_block.h"
#include "ops/moe/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = StreamSchedule::kWaves;
constexpr int kKBlockBytes = 128;
constexpr int kTall = 2 * kLaneRows;

/// The blocks that an SM's registers hold.
template <class W, class In, int kBlockM>
constexpr int blocks_per_sm() {
  if (!std::is_same_v<W, Fp4>) return kBlockM == kLaneRows ? 4 : 3;
  return (kBlockM > kLaneRows || std::is_same_v<In, F16> ? 2 : 3) * (64 / kWave);
}
template <class W, class In, int kBlockM>
constexpr int kBlocksPerSm = blocks_per_sm<W, In, kBlockM>();

template <class W, class In, int kBlockM, bool kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kWaves* kWave, (kAligned ? kBlocksPerSm<W, In, kBlockM> : 2))
    moe_stream_kernel(const MoeProblem problem, const Layer layer, const GroupedGemm gemm,
                      const StreamSchedule schedule) {
  StreamBlock<W, In, kBlockM, kAligned>(problem, layer, gemm, schedule).run();
}

void launch_gemm(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                 const ops::Launch& launch) {
  const StreamSchedule schedule(problem, gemm, launch);
  const auto multiply = [&]<class W, class In>(W /*weights*/, In /*input*/) {
    auto* kernel = layer.sorted.block == kTall ? moe_stream_kernel<W, In, kTall, true>
                                               : moe_stream_kernel<W, In, kLaneRows, true>;
    if (!problem.aligned()) kernel = moe_stream_kernel<W, In, kLaneRows, false>;
    launch_kernel(kernel, schedule.grid(layer), launch, problem, layer, gemm, schedule);
  };
  if (problem.quantises()) {
    const auto by = [&](auto codes) {
      gemm.first || layer.has_h_codes() ? multiply(codes, codes) : multiply(codes, Bf16{});
    };
    problem.weight_dtype == DType::I8 ? by(I8{}) : by(Fp8{});
  } else {
    with_16_bit_type(problem.dtype, [&](auto tag) {
      problem.scheme == MoeScheme::Mxfp4 ? multiply(Fp4{}, tag) : multiply(tag, tag);
    });
  }
}

Layer lay_out(const MoeProblem& problem, const ops::Launch& launch, void* workspace) {
  Layer layer(problem, launch.config.block_m, true, problem.dtype == DType::F16, workspace);
  if (layer.has_h_codes() && problem.scheme != MoeScheme::Tensor) layer.raised_scales = 0;
  return layer;
}

/// Split-K makes blocks short, so that the last ones leave little of the GPU idle. Widening fp4 bounds the
/// time by itself, so there the further reductions show.
double cost(const MoeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (config.block_m == kTall && !problem.aligned()) return ops::kUnfit;
  if (!StreamSchedule::takes_splits(problem, config.splits)) return ops::kUnfit;
  const bool fp4 = problem.scheme == MoeScheme::Mxfp4;
  double turns = 0;  // Of all strips, for one block of the list
  double tail = 0;   // Of one wave, in both products
  for (const ops::ExpertMatrices* w : {&problem.w1, &problem.w2}) {
    const double splits = StreamSchedule::splits_of(*w, config.splits);
    turns += w->n / 32.0 * (1.0 * w->row_bytes / kKBlockBytes + (fp4 ? 0.88 : 0.122) * splits);
    tail += w->row_bytes / (kKBlockBytes * splits);
  }
  const double turn = (0.0701 + 2.36e-3 * config.block_m) * (fp4 ? 2.18 : problem.quantises() ? 1.146 : 1);
  const ops::MoeLoad load(problem, device);
  const double busy = load.blocks(config.block_m) * turns * turn * (1 + 0.095 / config.splits) / device.sms;
  return 6.76 + ops::well_overlapped(load.reading, busy) + tail * (fp4 ? 0.748 : 0.416);
}

/// The splits are those of the GEMM with the longer K.
constexpr auto kConfigs = ops::with_splits(
    {{.block_m = kLaneRows, .block_n = 32}, {.block_m = kTall, .block_n = 32}}, {1, 2, kWaves});
const ops::Entry<MoeProblem> kEntry({.name = "gpu.moe_stream",
                                     .configs = kConfigs,
                                     .cost = cost,
                                     .scratch = moe_scratch<lay_out>,
                                     .launch = launch_moe<lay_out, launch_gemm>});

}  // namespace
}  // namespace tenon::gpu
