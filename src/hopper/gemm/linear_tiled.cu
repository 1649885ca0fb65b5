// Linear layers at prefill, where the time is that of the tensor cores.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// x is row-major and the weight is plain or shuffled (gemm_loop.h). Shared memory holds three to six
// stages, and results on their way out (linear_results.h).
//
// One persistent block on each multiprocessor computes tiles of 128 x kWidth; the width is the one that
// wastes least of the last wave. One warp loads the operands, two others the scales, and two warpgroups
// multiply 64 rows each. Blocks may pair up along M, each loading half of the weight tile for both. Every
// warp sends its own results off, by TMA if they are 16-bit and aligned, and starts the next tile.
#include "core/cost.h"
#include "gpu/common/tile_order.h"
#include "gpu/gemm/realign.h"
#include "hopper/gemm/epilogue.h"
#include "hopper/gemm/mainloop.h"
#include "hopper/gemm/tile_scales.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kHeight = 128;
constexpr int kBand = 16;  ///< Row tiles that are walked together
constexpr int kConsumerWarps = 8;

template <class T, int kWidth>
struct Shared {
  using Buffer = Stage<kHeight, kWidth>;
  /// For each consumer warp. Two levels of sums leave no registers in which to keep results.
  static constexpr int kOutBoxes = kTwoLevels<T> ? ceil_div(kWidth, kBoxWidth) : 2;
  using Scales = StageScales<kTwoLevels<T> ? kHeight : 1>;
  static constexpr int kStages = (kSharedLimit - kConsumerWarps * kOutBoxes * sizeof(Box<16>) -
                                  sizeof(TileScales<T, kHeight, kWidth>) - sizeof(Pipeline<1>)) /
                                 (sizeof(Buffer) + sizeof(Scales) + sizeof(Pipeline<1>));
  Ring<Buffer, kStages> stages;
  Box<16> out[kConsumerWarps][kOutBoxes];
  Ring<Scales, kStages> block_scales;
  TileScales<T, kHeight, kWidth> scales;
  Pipeline<kStages> pipeline;
  Pipeline<1> scale_pipeline;
};

// The fourth stage only just fits.
static_assert(Shared<Bf16, 256>::kStages == 4);

struct Parameters {
  TokenMaps x;
  TensorMap weight, out;
  LinearProblem problem;
  TileOrder order;  ///< Of a cluster's tiles
  int steps;
  int paired;  ///< 1 if a cluster has two blocks, else 0
  bool out_in_boxes;
};

/// Calls visit(first_m, first_n) for each of the block's tiles.
template <int kWidth, class Visit>
TENON_DEVICE void each_tile(const Parameters& params, Visit visit) {
  const int block = static_cast<int>(blockIdx.x);
  for (int index = block >> params.paired; index < params.order.tiles;
       index += static_cast<int>(gridDim.x >> params.paired)) {
    const TilePlace place = params.order.place(index);
    visit(((place.row << params.paired) + (block & params.paired)) * kHeight, place.column * kWidth);
  }
}

/// For one warp.
template <class T, int kWidth>
TENON_DEVICE void produce(const Parameters& params, Shared<T, kWidth>& shared) {
  const int half = static_cast<int>(blockIdx.x) & params.paired;
  const bool read_once =
      kWidth == 128 && params.problem.m <= kHeight << params.paired;  // Wider tiles lose by the hint.
  Slot<Shared<T, kWidth>::kStages> slot;
  each_tile<kWidth>(params, [&](int first_m, int first_n) {
    WeightWalk weight(params.problem.shuffled, first_n + (params.problem.shuffled ? 0 : half * kWidth / 2),
                      0);
    weight.corner.w += half * weight.w_step / 2;
    const TokenLoader<kHeight> x(params.x, params.problem.m, first_m);
    TENON_NO_UNROLL
    for (int step = 0; step < params.steps; ++step, slot.advance(), weight.advance()) {
      Barrier& full = shared.pipeline.acquire(slot);
      auto& stage = shared.stages[slot];
      if (elect()) {
        full.arrive_expecting(sizeof(stage.weight) + x.bytes());
        x.load(stage.x, step, full);
        if (params.paired != 0) {
          load_box_to_pair(stage.weight.pieces[half * kWidth / 2], params.weight, weight.corner, full,
                           read_once);
        } else {
          load_box(&stage.weight, params.weight, weight.corner, full, read_once);
        }
      }
    }
  });
}

/// For a warp of its own: one warp would take nearly as long over both loops as the tensor cores over a
/// stage.
template <class T, int kWidth>
TENON_DEVICE void load_block_scales(const Parameters& params, Shared<T, kWidth>& shared) {
  Slot<Shared<T, kWidth>::kStages> slot;
  each_tile<kWidth>(params, [&](int first_m, int first_n) {
    ScaleLoader<kHeight> scales(params.problem, first_m, first_n, 0);
    TENON_NO_UNROLL
    for (int step = 0; step < params.steps; ++step, slot.advance())
      scales.load(shared.block_scales[slot], shared.pipeline.acquire(slot));
  });
}

template <class T, int kWidth>
TENON_DEVICE void load_scales(const Parameters& params, Shared<T, kWidth>& shared) {
  uint32_t count = 0;
  each_tile<kWidth>(params, [&](int first_m, int first_n) {
    Barrier& full = shared.scale_pipeline.acquire(count++);
    shared.scales.load(params.problem, first_m, first_n, lane(), kWave);
    full.arrive();
  });
}

template <class T, int kWidth>
TENON_DEVICE void consume(const Parameters& params, Shared<T, kWidth>& shared, int warp) {
  using Layout = Shared<T, kWidth>;
  Multiplier<T, sizeof(shared.stages[0]), Layout::kStages, Filling::Clustered> multiplier{
      activation_operand(shared.stages[0].x, warp / 4 * 64),
      weight_operand(params.problem.shuffled, shared.stages[0].weight, 0), shared.pipeline,
      params.problem.block_scales, 1 + params.paired};
  Tile sums[kWidth / 8] = {};
  Sender<kWidth / 8, Layout::kOutBoxes> sender(params.problem, params.out_in_boxes ? &params.out : nullptr,
                                               shared.out[warp]);
  uint32_t count = 0;
  each_tile<kWidth>(params, [&](int first_m, int first_n) {
    RowScales<kWidth> scale(first_n);
    multiplier.multiply(sums, params.steps, scale, [&](int step) {
      if constexpr (kTwoLevels<T>) {
        if (params.problem.block_scales) scale.read(shared.block_scales[multiplier.slot], 16 * warp);
      } else if (step == params.steps / 2) {
        sender.send_kept();
      }
    });
    if (shared.scales.needed(params.problem)) {
      shared.scale_pipeline.wait(count);
      shared.scales.apply(sums, warp);
      shared.scale_pipeline.release_lanes(count++);
    }
    sender.take(sums);  // On both paths, or the last tile's results would hold registers until here.
    if (params.problem.out_dtype != DType::F32) {
      sender.send(first_m + 16 * warp, first_n);
    } else {
      write_floats(params.problem, sums, shared.out[warp][0], first_m + 16 * warp, first_n);
    }
  });
  sender.send_kept();
  if (lane() == 0) await_stores();
}

template <class T, int kWidth>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    linear_tiled_kernel(const __grid_constant__ Parameters params) {
  auto& shared = shared_memory<Shared<T, kWidth>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    for (const TensorMap& map : params.x.last_and_whole) prefetch_map(map);
    prefetch_map(params.weight);
    init_stages(shared.pipeline, kConsumerWarps, params.problem.block_scales, 1, 1 + params.paired);
    shared.scale_pipeline.init(kConsumerWarps * kWave, kWave);
    Barrier::publish_inits();
  }
  cluster_sync();
  await_inputs();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps) produce(params, shared);
    if (warp == kConsumerWarps + 1 && shared.scales.needed(params.problem)) load_scales(params, shared);
    if constexpr (kTwoLevels<T>) {
      if (warp == kConsumerWarps + 2 && params.problem.block_scales) load_block_scales(params, shared);
    }
  } else {
    claim_registers<232>();
    consume(params, shared, warp);
  }
  cluster_meet();  // The other block may still be releasing this one's stages.
}

/// Calls body<T, kWidth>().
template <class Body>
void with_variant(const LinearProblem& problem, const Config& config, Body body) {
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<256, 176, 128>(config.block_n, [&]<int kWidth> { body.template operator()<T, kWidth>(); });
  });
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const int cluster = launch.config.cluster;
  const int width = launch.config.block_n;
  const TileOrder order(ceil_div(problem.m, kHeight * cluster), ceil_div(problem.n, width), kBand / cluster);
  const bool out_in_boxes = problem.out_dtype != DType::F32 && problem.n % 8 == 0 && problem.out.aligned(2);
  const Parameters params{TokenMaps(problem, kHeight),
                          weight_map(problem, width, cluster),
                          out_in_boxes ? matrix_map(problem.out, problem.m, problem.n, 16) : TensorMap{},
                          problem,
                          order,
                          stages_in_k(problem),
                          cluster - 1,
                          out_in_boxes};
  const int blocks = smaller(order.tiles, launch.device->sms / cluster) * cluster;
  with_variant(problem, launch.config, [&]<class T, int kWidth> {
    launch_kernel(linear_tiled_kernel<T, kWidth>,
                  {blocks, 3 * kWarpgroup, sizeof(Shared<T, kWidth>), cluster}, launch, params);
  });
}

void derive(const LinearProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  with_variant(problem, config, [&]<class T, int kWidth> { config.stages = Shared<T, kWidth>::kStages; });
}

/// Waves, times a tile's columns plus what it pays for its loads: less when a cluster shares them.
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (config.cluster > device.sms) return ops::kUnfit;
  const int64_t tiles =
      int64_t{ceil_div(problem.m, kHeight * config.cluster)} * ceil_div(problem.n, config.block_n);
  const double waves = ceil_div(tiles, device.sms / config.cluster);
  return 5 + waves * stages_in_k(problem) * 0.0024 * (config.block_n + (config.cluster == 2 ? 24 : 40));
}

constexpr Config tile(int width, int cluster) {
  return {.block_m = kHeight, .block_n = width, .cluster = cluster};
}
constexpr Config kConfigs[] = {tile(256, 2), tile(256, 1), tile(176, 2),
                               tile(176, 1), tile(128, 2), tile(128, 1)};
const ops::Entry<LinearProblem> kEntry({
    .name = "hopper.linear_tiled",
    .configs = kConfigs,
    .needs = tma_needs,
    .derive = derive,
    .cost = with_realigning<cost>,
    .workspace = realign_workspace,
    .launch = realigned<launch_linear>,
});

}  // namespace
}  // namespace tenon::hopper
