// The expert layer as two grouped GEMMs on wgmma, for prefill and decode alike.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      between the steps of gpu/moe/layer.h
//
// Weights are plain or shuffled, and smem holds four stages (hopper/gemm/mainloop.h). A tile is up to 128
// pairs of one expert by 256 weight rows; in the first GEMM those are 128 gate rows and their up rows, so a
// lane has both arguments of the activation, and a row of the tile is a whole block of h's scales
// (epilogue.h). Both GEMMs are one launch, unless a scale covers more than that or h is fp16: a launch that
// quantises h then comes between. The consumers also sum y, if bands of it fit L2 (resident_sum.h).
//
// The kernel is warp-specialised, with one persistent block on each SM. One warp schedules tiles from the
// sorted list (scheduler.h). Of the producers, one loads the weights by TMA and two gather the rows by
// cp.async. Two consumer warpgroups take 64 rows each. Tiles of at most 64 rows go to the two in turn
// (ping-pong), which at decode leaves the loads as the only limit.
#include "hopper/gemm/loaders.h"
#include "hopper/moe/epilogue.h"
#include "hopper/moe/resident_sum.h"
#include "hopper/moe/scheduler.h"
#include "ops/moe/plan.h"

namespace tenon::hopper {
namespace {

constexpr int kBlockM = TiledGemm::kBlockM;
constexpr int kBlockN = TiledGemm::kBlockN;
constexpr int kStages = 4;  ///< Of 48 KB each: all that smem holds
constexpr int kConsumerWarps = 8;
constexpr int kGatherers = 2 * kWave;

struct Stage {
  Box<kBlockM> x;
  Box<kBlockN> weight;
};

template <class T>
struct Smem {
  Ring<Stage, kStages> stages;
  Box<16> out[kConsumerWarps];
  Ring<StageScales, kStages> block_scales;
  TileQueue<T> queue;
  Pipeline<kStages> pipeline;
};

struct Params {
  TensorMap routed_and_shared[2][2];  ///< For each GEMM
  GroupedScheduler<2> scheduler;
  ResidentSum sum;
};

/// Eight threads copy a row. Rows past a tile's last hold anything, and so do their results.
template <class T>
TENON_DEVICE void gather_rows(const Params& params, Smem<T>& smem, int thread) {
  constexpr int kPass = kGatherers / 8;
  PipelineState<kStages> state;
  smem.queue.each_work([&](const WorkTile<T>& work, int rows) {
    if (uniform(work.gemm) == kSumWork) return;
    const TiledGemm& gemm = params.scheduler.gemms[uniform(work.gemm)];
    uint32_t starts[kBlockM / kPass];  // In chunks
    TENON_UNROLL
    for (int i = 0; i < kBlockM / kPass; ++i)
      starts[i] = work.in_rows[smaller(thread / 8 + i * kPass, rows - 1)] * gemm.row_chunks<T>();
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < gemm.k_blocks; ++k_block, state.advance()) {
      const bool live = 128 * k_block + thread % 8 * 16 < gemm.w.row_bytes;
      const uint32_t chunk = live ? 8 * k_block + thread % 8 : 0;
      const Pack* const source = lea(static_cast<const Pack*>(gemm.in.data), chunk);
      Pack* const target = &smem.stages[state].x.chunk(thread / 8, thread % 8);
      Mbarrier& full = smem.pipeline.acquire(state);
      TENON_UNROLL
      for (int i = 0; i < kBlockM / kPass; ++i) {
        if (i % 2 == 0 && i * kPass >= rows) break;
        cp_async(target + i * kPass * 8, lea(source, starts[i]), live);
      }
      full.cp_async_arrive();
    }
  });
}

/// For one warp.
template <class T, bool kBlockScales>
TENON_DEVICE void load_weights_and_scales(const Params& params, Smem<T>& smem) {
  PipelineState<kStages> state;
  smem.queue.each_work([&](const WorkTile<T>& work, int rows) {
    const int number = uniform(work.gemm);
    if (number == kSumWork) return;
    const TiledGemm& gemm = params.scheduler.gemms[number];
    const int expert = uniform(work.expert);
    const bool shared = expert == gemm.w.shared;
    const TensorMap& map = params.routed_and_shared[number][shared ? 1 : 0];
    KIterator weight(gemm.w.shuffled ? TileOrder::Shuffled : TileOrder::Plain,
                     (shared ? 0 : expert * gemm.w.n) + uniform(work.first_column), 0);
    const bool read_once = params.scheduler.reads_once(rows);
    const int row = gemm.weight_row(work.first_column, lane() % 16 * 16);
    const ops::OperandScales own = gemm.w.scales_of(expert);
    ScaleLoader<kBlockM> scales(own.address(row / ops::kScaleBlock), own.block_stride, gemm.in_scale, 0,
                                [&](int r) { return work.in_rows[smaller(r, rows - 1)]; });
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < gemm.k_blocks; ++k_block, state.advance(), weight.advance()) {
      Mbarrier& full = smem.pipeline.acquire(state);
      if (elect_one()) {
        full.arrive_expect_tx(sizeof(Box<kBlockN>));
        tma_load(&smem.stages[state].weight, map, weight.coord, full, read_once);
        params.scheduler.note_loaded(smem.queue, gemm, k_block);
      }
      if (kBlockScales) scales.load(smem.block_scales[state], full);
    }
  });
}

template <class T, bool kBlockScales>
TENON_DEVICE void consume(const Params& params, Smem<T>& smem, int warp) {
  Mainloop<T, kStages, 232, Loads::CpAsync, ScalesIf<kBlockScales>> mainloop{
      {}, {}, smem.pipeline, kStages, sizeof(Stage)};
  if constexpr (kBlockScales) mainloop.scale_ring = smem.block_scales.buffers;
  Fragment acc[kBlockN / 8] = {};
  int turn = 0;
  smem.queue.each_work([&](const WorkTile<T>& work, int rows) {
    if (uniform(work.gemm) == kSumWork) {
      params.sum.run(params.scheduler.problem, params.scheduler.layer, params.scheduler.last(), work, warp,
                     kConsumerWarps);
      return clear(acc);
    }
    const TiledGemm& gemm = params.scheduler.gemms[uniform(work.gemm)];
    const bool cooperative = rows > kBlockM / 2;
    turn ^= 1;
    if (!cooperative && turn == warp / 4) return mainloop.skip(gemm.k_blocks);
    const int strip = cooperative ? warp : warp % 4;
    mainloop.a = swizzled_operand(smem.stages[0].x.chunks[strip / 4 * 64]);
    mainloop.b = weight_operand(gemm.w.shuffled, &smem.stages[0].weight, kBlockN);
    mainloop.first_row = 16 * strip;
    mainloop.run(acc, gemm.k_blocks, [](int /*k_block*/) {});
    if (16 * strip >= rows) return;
    if (gemm.scales_acc) work.scales.apply(acc, strip);
    ScatterEpilogue epilogue(params.scheduler.problem, params.scheduler.layer, gemm, smem.out[warp],
                             &work.pairs[16 * strip], rows - 16 * strip, work.first_column);
    if (!gemm.first) return epilogue.write<T, kBlockN / 8>(acc);
    epilogue.write_h<T>(acc);
    clear(acc);  // Or the sums would hold registers through the activation, as inputs of the next wgmma.
  });
}

template <class T, bool kBlockScales>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) moe_tiled_kernel(const __grid_constant__ Params params) {
  auto& smem = dynamic_smem<Smem<T>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_tensormap(params.routed_and_shared[0][0]);
    smem.pipeline.init(kConsumerWarps, 1 + kGatherers + (kBlockScales ? kWave : 0));
    smem.queue.init(kConsumerWarps + 3, kWave);  // All but the scheduler read it.
    Mbarrier::fence_init();
  }
  __syncthreads();
  grid_dependency_wait();
  if (warp >= kConsumerWarps) {
    setmaxnreg_dec<40>();
    const int role = warp - kConsumerWarps;
    if (role < 2) gather_rows(params, smem, role * kWave + lane());
    if (role == 2) load_weights_and_scales<T, kBlockScales>(params, smem);
    if (role == 3) params.scheduler.run(smem.queue);
  } else {
    setmaxnreg_inc<232>();
    consume<T, kBlockScales>(params, smem, warp);
  }
}

/// The rows of `experts` experts from `first` are one axis. For the first GEMM a box is two runs of them, I
/// rows apart.
TensorMap expert_map(const GroupedGemm& gemm, int first, int experts, Fetch fetch) {
  const ops::ExpertMatrices& w = gemm.w;
  const int64_t stride = w.row_stride_of(first);
  const int runs = gemm.first ? 2 : 1;
  const int64_t rows = int64_t{experts} * w.n - (runs - 1) * gemm.columns;
  const Axis run{runs, gemm.columns * stride / 2, runs};
  if (!w.shuffled)
    return tensor_map(w.matrix(first),
                      {{{w.row_bytes / 2, 1, kBoxWidth}, {rows, stride / 2, kBlockN / runs}, run}}, true,
                      fetch);
  return tensor_map(
      w.matrix(first),
      {{{128, 1, 128}, {rows / 16, 8 * stride, kBlockN / 16 / runs}, run, {w.row_bytes / 16, 128, 8}}},
      false);
}

template <class... Gemms>
void launch_gemms(const MoeProblem& problem, const Layer& layer, const Gemms&... gemms,
                  const ops::Launch& launch) {
  const bool shared = problem.choices.shared;
  const int routed = problem.choices.routed_experts();
  const Fetch fetch = streamed_fetch(*launch.device);
  const Params params{
      {{expert_map(gemms, 0, routed, fetch),
        shared ? expert_map(gemms, gemms.w.shared, 1, fetch) : TensorMap{}}...},
      {problem, layer, *launch.device, TiledGemm(problem, gemms, ceil_div(gemms.w.row_bytes, 128), 2)...},
      {problem, layer}};
  const int64_t blocks = params.scheduler.blocks(*launch.device);
  with_operand_type(problem.weight_dtype, [&]<class T>(T /*tag*/) {
    const auto kernel =
        problem.scheme == MoeScheme::Block ? moe_tiled_kernel<T, kPromotes<T>> : moe_tiled_kernel<T, false>;
    launch_kernel(kernel, {blocks, 3 * kWarpgroup, sizeof(Smem<T>)}, launch, params);
  });
}

Layer lay_out(const MoeProblem& problem, const ops::Launch& launch, void* workspace) {
  const bool writes_codes =
      problem.scheme == MoeScheme::Block || (problem.h_scale != nullptr && !problem.found_h_scale);
  Layer layer(problem, kBlockM, !writes_codes, problem.quantises() || problem.dtype == DType::F16, workspace);
  layer.band = ResidentSum::band_of(problem, *launch.device);
  return layer;
}

ops::Need needs(const MoeProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (problem.scheme == MoeScheme::Block && problem.inner() % ops::kScaleBlock != 0)
    return "whole blocks of scales";
  if (problem.scheme == MoeScheme::Mxfp4) return "8-bit or 16-bit weights";
  if (problem.w1.shuffled && problem.inner() % 16 != 0) return "whole blocks of shuffled rows";
  if (const ops::Need need = TiledGemm::row_chunks_need(problem)) return need;
  return ops::unless(problem.aligned() && problem.gated() && problem.stacked(),
                     "aligned rows, and evenly spaced experts with gate rows before up rows");
}

/// It takes longer to start than the portable kernel. A computed scale for whole rows of h, or an fp16 h,
/// keeps the GEMMs apart.
double cost(const MoeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  double stages = 0;  // Of all tiles, for one block of the list; an epilogue counts as nearly one.
  double tail = 0;
  for (const ops::ExpertMatrices* w : {&problem.w1, &problem.w2}) {
    const int k_blocks = ceil_div(w->row_bytes, 128);
    stages += ceil_div(w->n, config.block_n) * (k_blocks + 0.93);
    tail += 0.0985 * k_blocks;
  }
  const ops::MoeLoad load(problem, device);
  const double busy = 0.778 * load.blocks(config.block_m) * stages / device.sms;
  const bool chained = !lay_out(problem, {&device}, nullptr).recodes_h();
  return (chained ? 11 : problem.quantises() ? 37.6 : 18.8) + ops::well_overlapped(load.reading, busy) + tail;
}

constexpr Config kConfigs[] = {{.block_m = kBlockM, .block_n = kBlockN, .stages = kStages}};
const ops::Entry<MoeProblem> kEntry(
    {.name = "hopper.moe_tiled",
     .configs = kConfigs,
     .needs = needs,
     .cost = cost,
     .scratch = moe_scratch<lay_out>,
     .launch = launch_moe<lay_out, launch_gemms<GroupedGemm>, launch_gemms<GroupedGemm, GroupedGemm>>});

}  // namespace
}  // namespace tenon::hopper
