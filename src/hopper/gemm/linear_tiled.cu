// Linear layers at prefill, where the time is that of the tensor cores.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// x and the weight are K-major, and the weight is plain or shuffled (mainloop.h). Smem holds three to six
// stages, and the epilogue's boxes (epilogue.h).
//
// The kernel is warp-specialised, with one persistent block on each SM. Tiles are 128 x kBlockN, in raster
// groups; block N is the one that wastes least of the last round of tiles over the SMs (wave quantisation).
// One producer warp loads the operands by TMA and two the scales, and two consumer warpgroups take 64 rows
// each. In a cluster of 2 along M, each block loads half of the weight tile and multicasts it. Every consumer
// warp runs its own epilogue, with TMA stores if the output is 16-bit and aligned, and starts the next tile.
#include "gpu/common/raster.h"
#include "gpu/gemm/realign.h"
#include "hopper/gemm/epilogue.h"
#include "hopper/gemm/epilogue_scales.h"
#include "hopper/gemm/mainloop.h"
#include "ops/gemm/plan.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kBlockM = 128;
constexpr int kRasterGroup = 16;  ///< Tiles along M: 132 SMs' tiles of 128 x 256 then form a square
constexpr int kConsumerWarps = 8;

template <class T, int kBlockN>
struct Smem {
  using Buffer = Stage<kBlockM, kBlockN>;
  /// For each consumer warp. fp8 promotion leaves no registers in which to defer stores.
  static constexpr int kOutBoxes = kPromotes<T> ? ceil_div(kBlockN, kBoxWidth) : 2;
  using Scales = StageScales<kPromotes<T> ? kBlockM : 1>;
  static constexpr int kStages = (kMaxSmemBytes - kConsumerWarps * kOutBoxes * sizeof(Box<16>) -
                                  sizeof(EpilogueScales<T, kBlockM, kBlockN>) - sizeof(Pipeline<1>)) /
                                 (sizeof(Buffer) + sizeof(Scales) + sizeof(Pipeline<1>));
  Ring<Buffer, kStages> stages;
  Box<16> out[kConsumerWarps][kOutBoxes];
  Ring<Scales, kStages> block_scales;
  EpilogueScales<T, kBlockM, kBlockN> scales;
  Pipeline<kStages> pipeline;
  Pipeline<1> scale_pipeline;
};

// The fourth stage only just fits.
static_assert(Smem<Bf16, 256>::kStages == 4);

struct Params {
  TokenMaps x;
  TensorMap weight, out;
  LinearProblem problem;
  RasterOrder order;  ///< Of a cluster's tiles
  int k_blocks;
  int multicast;  ///< 1 in a cluster of 2, else 0
  bool tma_out;
};

/// The static persistent tile scheduler: calls visit(first_m, first_n) for each of the block's tiles.
template <int kBlockN, class Visit>
TENON_DEVICE void each_tile(const Params& params, Visit visit) {
  const int block = block_number();
  for (int index = block >> params.multicast; index < params.order.tiles;
       index += static_cast<int>(gridDim.x >> params.multicast)) {
    const TileCoord place = params.order.place(index);
    visit(((place.row << params.multicast) + (block & params.multicast)) * kBlockM, place.column * kBlockN);
  }
}

/// For one warp.
template <class T, int kBlockN>
TENON_DEVICE void produce(const Params& params, Smem<T, kBlockN>& smem) {
  const int half = block_number() & params.multicast;
  // On an H100, wider tiles lose by evict_first.
  const bool read_once = kBlockN == 128 && params.problem.m <= (kBlockM << params.multicast);
  PipelineState<Smem<T, kBlockN>::kStages> state;
  each_tile<kBlockN>(params, [&](int first_m, int first_n) {
    WeightIterator weight(params.problem.shuffled,
                          first_n + (params.problem.shuffled ? 0 : half * kBlockN / 2), 0);
    weight.coord.w += half * weight.w_step / 2;
    const TokenLoader<kBlockM> x(params.x, params.problem.m, first_m);
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < params.k_blocks; ++k_block, state.advance(), weight.advance()) {
      Mbarrier& full = smem.pipeline.acquire(state);
      auto& stage = smem.stages[state];
      if (elect_one()) {
        full.arrive_expect_tx(sizeof(stage.weight) + x.bytes());
        x.load(stage.x, k_block, full);
        if (params.multicast != 0) {
          tma_load_multicast(stage.weight.chunks[half * kBlockN / 2], params.weight, weight.coord, full,
                             read_once);
        } else {
          tma_load(&stage.weight, params.weight, weight.coord, full, read_once);
        }
      }
    }
  });
}

/// For a warp of its own: one warp would take nearly as long over both loops as the tensor cores over a
/// stage.
template <class T, int kBlockN>
TENON_DEVICE void load_block_scales(const Params& params, Smem<T, kBlockN>& smem) {
  PipelineState<Smem<T, kBlockN>::kStages> state;
  each_tile<kBlockN>(params, [&](int first_m, int first_n) {
    ScaleLoader<kBlockM> scales(params.problem, first_m, first_n, 0);
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < params.k_blocks; ++k_block, state.advance())
      scales.load(smem.block_scales[state], smem.pipeline.acquire(state));
  });
}

template <class T, int kBlockN>
TENON_DEVICE void load_scales(const Params& params, Smem<T, kBlockN>& smem) {
  uint32_t count = 0;
  each_tile<kBlockN>(params, [&](int first_m, int first_n) {
    Mbarrier& full = smem.scale_pipeline.acquire(count++);
    smem.scales.load(params.problem, first_m, first_n, lane(), kWave);
    full.arrive();
  });
}

template <class T, int kBlockN>
TENON_DEVICE void consume(const Params& params, Smem<T, kBlockN>& smem, int warp) {
  using Layout = Smem<T, kBlockN>;
  Mainloop<T, sizeof(smem.stages[0]), Layout::kStages, Loads::TmaMulticast> mainloop{
      activation_operand(smem.stages[0].x, warp / 4 * 64),
      weight_operand(params.problem.shuffled, smem.stages[0].weight, 0), smem.pipeline,
      params.problem.block_scales, 1 + params.multicast};
  Fragment acc[kBlockN / 8] = {};
  Epilogue<kBlockN / 8, Layout::kOutBoxes> epilogue(params.problem, params.tma_out ? &params.out : nullptr,
                                                    smem.out[warp]);
  uint32_t count = 0;
  each_tile<kBlockN>(params, [&](int first_m, int first_n) {
    RowScales<kBlockN> scale(first_n);
    mainloop.run(acc, params.k_blocks, scale, [&](int k_block) {
      if constexpr (kPromotes<T>) {
        if (params.problem.block_scales) scale.read(smem.block_scales[mainloop.state], 16 * warp);
      } else if (k_block == params.k_blocks / 2) {
        epilogue.store_deferred();
      }
    });
    if (smem.scales.needed(params.problem)) {
      smem.scale_pipeline.wait(count);
      smem.scales.apply(acc, warp);
      smem.scale_pipeline.release_lanes(count++);
    }
    epilogue.convert(acc);  // On both paths, or the last tile's results would hold registers until here.
    if (params.problem.out_dtype != DType::F32) {
      epilogue.store(first_m + 16 * warp, first_n);
    } else {
      epilogue_fp32(params.problem, acc, smem.out[warp][0], first_m + 16 * warp, first_n);
    }
  });
  epilogue.store_deferred();
  if (lane() == 0) tma_store_wait();
}

template <class T, int kBlockN>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    linear_tiled_kernel(const __grid_constant__ Params params) {
  auto& smem = dynamic_smem<Smem<T, kBlockN>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    for (const TensorMap& map : params.x.last_and_whole) prefetch_tensormap(map);
    prefetch_tensormap(params.weight);
    init_stages(smem.pipeline, kConsumerWarps, params.problem.block_scales, 1, 1 + params.multicast);
    smem.scale_pipeline.init(kConsumerWarps * kWave, kWave);
    Mbarrier::fence_init();
  }
  cluster_sync();
  grid_dependency_wait();
  if (warp >= kConsumerWarps) {
    setmaxnreg_dec<40>();
    if (warp == kConsumerWarps) produce(params, smem);
    if (warp == kConsumerWarps + 1 && smem.scales.needed(params.problem)) load_scales(params, smem);
    if constexpr (kPromotes<T>) {
      if (warp == kConsumerWarps + 2 && params.problem.block_scales) load_block_scales(params, smem);
    }
  } else {
    setmaxnreg_inc<232>();
    consume(params, smem, warp);
  }
  cluster_sync_relaxed();  // The other block may still be releasing this one's stages.
}

/// Calls body<T, kBlockN>().
template <class Body>
void with_variant(const LinearProblem& problem, const Config& config, Body body) {
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<256, 176, 128>(config.block_n, [&]<int kBlockN> { body.template operator()<T, kBlockN>(); });
  });
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const int cluster = launch.config.cluster;
  const int block_n = launch.config.block_n;
  const RasterOrder order(ceil_div(problem.m, kBlockM * cluster), ceil_div(problem.n, block_n),
                          kRasterGroup / cluster);
  const bool tma_out = problem.out_dtype != DType::F32 && problem.n % 8 == 0 && problem.out.aligned(2);
  const TokenMaps x(problem, kBlockM);
  const TensorMap weight = weight_map(problem, block_n, cluster);
  const TensorMap out = tma_out ? matrix_map(problem.out, problem.m, problem.n, 16) : TensorMap{};
  const Params params{x, weight, out, problem, order, ops::num_k_blocks(problem), cluster - 1, tma_out};
  const int blocks = smaller(order.tiles, launch.device->sms / cluster) * cluster;
  with_variant(problem, launch.config, [&]<class T, int kBlockN> {
    launch_kernel(linear_tiled_kernel<T, kBlockN>,
                  {blocks, 3 * kWarpgroup, sizeof(Smem<T, kBlockN>), cluster}, launch, params);
  });
}

void derive(const LinearProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  with_variant(problem, config, [&]<class T, int kBlockN> { config.stages = Smem<T, kBlockN>::kStages; });
}

/// A cluster's multicast spares L2 part of the weight's loads. Block scales cost more where they straddle
/// tiles.
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (config.cluster > device.sms) return ops::kUnfit;
  const int width = config.block_n;
  const int64_t tiles =
      int64_t{ceil_div(problem.m, config.block_m * config.cluster)} * ceil_div(problem.n, width);
  const double wgmma = (ops::is_fp8(problem.dtype) ? 2.44e-3 : 1.88e-3) * width;
  const double loads =
      1.13e-3 * (smaller(problem.m, config.block_m) + (config.cluster > 1 ? 0.573 : 1) * width);
  const double scales = problem.block_scales && width % ops::kScaleBlock != 0 ? 0.0175 : 0;
  const double epilogue = 0.787 + 2.23e-3 * width;
  const double tile = ops::num_k_blocks(problem) * (ops::well_overlapped(wgmma, loads) + scales) + epilogue;
  const double rounds = ceil_div(tiles, device.sms / config.cluster);
  return 0.45 + 12.1e-3 * width + ops::overlapped(ops::memory_time(problem, device), rounds * tile);
}

constexpr Config tile(int block_n, int cluster) {
  return {.block_m = kBlockM, .block_n = block_n, .cluster = cluster};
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
