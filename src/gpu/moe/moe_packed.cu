// The expert layer with packed weights at decode, where the time is that of reading the active experts once.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of layer.h
//
// stream_block.h has the schedule and the epilogue. A wave's 32 rows are two of the weight's strips.
#include "gpu/moe/stream_block.h"
#include "ops/moe/plan.h"

namespace tenon::gpu {
namespace {

/// With a token or two, twice the waves halve each one's chain of loads.
template <int kTokenFrags>
constexpr int kMostWaves = kTokenFrags == 1 ? 8 : StreamSchedule::kWaves;

/// The bound is the waves that an SM's registers, or on AMD its smem, hold.
template <WeightFormat kFormat, class T, int kTokenFrags>
__global__ void TENON_LAUNCH_BOUNDS(kMostWaves<kTokenFrags>* kWave,
                                    kWave == 32 ? 2 + kTokenFrags : 1 + kTokenFrags)
    packed_moe_stream_kernel(const MoeProblem problem, const Layer layer, const GroupedGemm gemm,
                             const StreamSchedule schedule) {
  StreamBlock<PackedAs<kFormat>, T, kTokenFrags * kLaneRows, true, kMostWaves<kTokenFrags>>(problem, layer,
                                                                                            gemm, schedule)
      .run();
}

void launch_gemm(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                 const ops::Launch& launch) {
  const StreamSchedule schedule(problem, gemm, launch);
  with_format(gemm.w.packed.format, [&]<WeightFormat kFormat>() {
    with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
      auto* kernel = launch.config.block_m > kLaneRows ? packed_moe_stream_kernel<kFormat, T, 2>
                                                       : packed_moe_stream_kernel<kFormat, T, 1>;
      launch_kernel(kernel, schedule.grid(layer), launch, problem, layer, gemm, schedule);
    });
  });
}

Layer lay_out(const MoeProblem& problem, const ops::Launch& launch, void* workspace) {
  return {problem, launch.config.block_m, true, problem.dtype == DType::F16, workspace};
}

ops::Need needs(const ops::PackedMoeProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::unless(!problem.gated() || problem.inner() % ops::kStripRows == 0,
                     "an intermediate size that is a multiple of 16");
}

double cost(const ops::PackedMoeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (!StreamSchedule::takes_splits(problem, config.splits)) return ops::kUnfit;
  double steps = 0;  // Of all waves, for one block of the list
  double tail = 0;   // Of one wave, in both products
  for (const ops::ExpertMatrices* w : {&problem.w1, &problem.w2}) {
    const double splits = StreamSchedule::splits_of(*w, config.splits);
    steps += w->n / 32.0 * (packed_steps(w->packed) + 2 * splits);
    tail += packed_steps(w->packed) / splits;
  }
  const ops::MoeLoad load(problem, device);
  const double busy = load.blocks(config.block_m) * steps * (0.028 + 3.73e-3 * config.block_m) / device.sms;
  return 8.4 + ops::well_overlapped(load.reading, busy) + 0.717 * tail;
}

constexpr Config tile(int token_frags, int splits) {
  return {.block_m = token_frags * kLaneRows, .block_n = 32, .splits = splits};
}
/// The splits are those of the GEMM with the longer K.
constexpr Config kConfigs[] = {tile(1, 1), tile(1, 2), tile(1, 4), tile(1, 8),
                               tile(2, 1), tile(2, 2), tile(2, 4)};
const ops::Entry<ops::PackedMoeProblem> kEntry({.name = "gpu.packed_moe_stream",
                                                .configs = kConfigs,
                                                .needs = needs,
                                                .cost = cost,
                                                .scratch = moe_scratch<lay_out>,
                                                .launch = launch_moe<lay_out, launch_gemm>});

}  // namespace
}  // namespace tenon::gpu
