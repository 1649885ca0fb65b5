// The expert layer with packed weights, as two grouped GEMMs on wgmma.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of gpu/moe/layer.h
//
// A tile is up to 128 pairs of one expert by 256 weight rows (work_order.h). Weights are wgmma's operand A
// (hopper/gemm/packed.h), so each tile takes the narrowest wgmma that holds its pairs. Smem holds three or
// four stages.
//
// The kernel is warp-specialised, with one persistent block on each SM. Of the producer warps, one schedules
// tiles, two gather the rows by cp.async and load the weights by TMA, and one passes the rows on to wgmma.
// Four consumer warpgroups take 64 weight rows each, and store their results from the registers.
#include "gpu/activation/activate.h"
#include "hopper/gemm/packed.h"
#include "hopper/moe/scheduler.h"
#include "ops/moe/plan.h"

namespace tenon::hopper {
namespace {

constexpr int kBlockM = TiledGemm::kBlockM;
constexpr int kBlockN = TiledGemm::kBlockN;
constexpr int kConsumerWarps = kBlockN / 16;
constexpr int kMaxStages = 4;

template <class T>
struct alignas(1024) Smem {
  TileQueue<T> queue;
  Pipeline<kMaxStages> pipeline;
  Mbarrier gathered[kMaxStages];

  TENON_DEVICE char* first_stage() { return reinterpret_cast<char*>(this + 1); }
};

int num_stages(const PackedStage& stage) {
  return smaller((kMaxSmemBytes - static_cast<int>(sizeof(Smem<Bf16>))) / stage.bytes, kMaxStages);
}

struct Params {
  PackedLoader weight;
  GroupedScheduler<1> scheduler;
  PackedStage stage;
  int stages;
};

/// Calls visit(work, rows, k_block, state) for each stage that the block goes through.
template <class T, class Visit>
TENON_DEVICE void each_stage(const Params& params, Smem<T>& smem, Visit visit) {
  PipelineState<kMaxStages> state;
  smem.queue.each_work([&](const WorkTile<T>& work, int rows) {
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < params.scheduler.gemms[0].k_blocks;
         ++k_block, state.advance(params.stages))
      visit(work, rows, k_block, state);
  });
}

template <class T>
TENON_DEVICE void load_weights(const Params& params, Smem<T>& smem, const WorkTile<T>& work, int rows,
                               int k_block, char* stage, Mbarrier& full) {
  const int strip = uniform(work.expert * params.scheduler.gemms[0].w.packed.strips() +
                            work.first_column / ops::kStripRows);
  if (!elect_one()) return;
  full.arrive_expect_tx(params.stage.weight_bytes);
  params.weight.load(stage, strip, k_block, full, params.scheduler.reads_once(rows));
  params.scheduler.note_loaded(smem.queue, params.scheduler.gemms[0], k_block);
}

/// For two warps, which take 16 rows in turn: beside the consumers, a warp issues an instruction only every
/// 15 cycles or so. Eight lanes copy four neighbouring rows. Rows past a tile's last hold anything, and so do
/// their results. The second warp, which few rows leave idle, also loads the weights.
template <class T>
TENON_DEVICE void load_operands(const Params& params, Smem<T>& smem, int turn) {
  const TiledGemm& gemm = params.scheduler.gemms[0];
  const uint32_t row_chunks = gemm.row_chunks<T>();
  const int own_row = lane() / 8 * 4;
  const auto copy = [&](const WorkTile<T>& work, int rows, int k_block, PipelineState<kMaxStages> state) {
    const int column = k_block * kPackedKBlock + lane() % 8 * 8;
    const int live_rows[2] = {column < gemm.w.k ? rows - own_row : 0,
                              column + kBoxWidth < gemm.w.k ? rows - own_row : 0};
    const auto* const source = reinterpret_cast<const Pack*>(gemm.in.row<T>(0) + column);
    auto* const boxes = reinterpret_cast<Box<16>*>(smem.first_stage() + state.stage * params.stage.bytes);
    Mbarrier& full = smem.pipeline.acquire(state);
    if (turn == 1) load_weights(params, smem, work, rows, k_block, reinterpret_cast<char*>(boxes), full);
    TENON_NO_UNROLL
    for (int first = 16 * turn; first < rows; first += 32) {
      const Pack in_rows = reinterpret_cast<const Pack&>(work.in_rows[first + own_row]);
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) {
        cp_async_row<2, sizeof(Box<kBlockM>), 2 * kBoxWidth, false>(
            &boxes[first / 16].chunk(own_row + i, lane() % 8), lea(source, in_rows.word[i] * row_chunks),
            [&](int box) { return first + i < live_rows[box]; });
      }
    }
    smem.gathered[state.stage].cp_async_arrive();
  };
  each_stage(params, smem, copy);
}

/// For one warp. wgmma sees what cp.async has written only after a proxy fence, which in a consumer would
/// wait for the stores of its last epilogue.
template <class T>
TENON_DEVICE void fence_rows(const Params& params, Smem<T>& smem) {
  each_stage(
      params, smem,
      [&](const WorkTile<T>& /*work*/, int /*rows*/, int /*k_block*/, PipelineState<kMaxStages> state) {
        smem.gathered[state.stage].wait(state.phase);
        fence_proxy_async();
        Mbarrier& full = smem.pipeline.acquire(state);
        if (elect_one()) full.arrive();
      });
}

/// h and y are bf16, or in an fp16 layer fp32 with fp16's precision. Their rows are padded to whole words.
template <class T, int kFrags>
TENON_DEVICE void store_results(const GroupedScheduler<1>& scheduler, const WorkTile<T>& work,
                                const Fragment (&acc)[kFrags], int tokens, WarpRows rows) {
  constexpr bool kBf16 = std::is_same_v<T, Bf16>;
  using Out = std::conditional_t<kBf16, Bf16, float>;
  const GroupedGemm& gemm = scheduler.gemms[0];
  const Column<T> columns[2] = {work.scales.columns[rows(lane_row(), 0)],
                                work.scales.columns[rows(lane_row(), 1)]};
  const int column = work.first_column + (rows(lane_row(), 0) & (gemm.first ? ~0 : ~1));
  Out* const first = gemm.out.row<Out>(0) + column;
  const auto results = [&](FloatPair sums, int token) {
    return FloatPair{columns[0].result(sums.low, work.scales.rows[token]),
                     columns[1].result(sums.high, work.scales.rows[token])};
  };
  if (column >= gemm.columns) return;
  if (gemm.first) {
    return with_activation(scheduler.problem.activation, [&](auto f) {
      each_token(acc, tokens, [&](FloatPair sums, int token) {
        const auto [gate, up] = results(sums, token);
        const float h = f(gate, up);
        first[gemm.out.offset(work.pairs[token])] = from_float<Out>(kBf16 ? h : ops::to_half_precision(h));
      });
    });
  }
  each_token_unrolled(acc, tokens, [&](FloatPair sums, int token, bool live) {
    const auto [low, high] = results(sums, token);
    const int pair = work.pairs[token];
    if (!live) return;
    if constexpr (kBf16) {
      *reinterpret_cast<uint32_t*>(first + gemm.out.offset(pair)) = WarpRows::pack<T>(low, high);
    } else {
      const bool swapped = rows(lane_row(), 0) % 2 != 0;
      *reinterpret_cast<FloatPair*>(first + gemm.out.offset(pair)) = {
          ops::to_half_precision(swapped ? high : low), ops::to_half_precision(swapped ? low : high)};
    }
  });
}

template <class T>
TENON_DEVICE void consume(const Params& params, Smem<T>& smem, int warp) {
  const GroupedScheduler<1>& scheduler = params.scheduler;
  const WarpRows rows{warp, scheduler.gemms[0].first};
  const LanePlaces places(scheduler.gemms[0].w.packed, params.stage, smem.first_stage(), rows);
  Mainloop<T, kMaxStages, kPackedRegisters> mainloop{{},
                                                     swizzled_operand(smem.first_stage()),
                                                     smem.pipeline,
                                                     params.stages,
                                                     static_cast<uint32_t>(params.stage.bytes)};

  smem.queue.each_work([&](const WorkTile<T>& work, int tokens) __attribute__((always_inline)) {
    if (uniform(work.first_column) + warp / 4 * (rows.gated ? 32 : 64) >= scheduler.gemms[0].columns)
      return mainloop.skip(scheduler.gemms[0].k_blocks);
    with_accumulators(tokens, [&](auto& acc) __attribute__((always_inline)) {
      multiply_packed(mainloop, acc, scheduler.gemms[0].k_blocks, scheduler.gemms[0].w.packed, params.stage,
                      places);
      store_results(scheduler, work, acc, tokens, rows);
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kPackedThreads, 1)
    packed_moe_kernel(const __grid_constant__ Params params) {
  auto& smem = dynamic_smem<Smem<T>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    params.weight.prefetch_maps();
    smem.pipeline.init(kConsumerWarps, 2);
    for (Mbarrier& barrier : smem.gathered) barrier.init(2 * kWave);
    smem.queue.init(kConsumerWarps + 3, kWave);  // All but the scheduler read it.
    Mbarrier::fence_init();
  }
  __syncthreads();
  grid_dependency_wait();
  if (warp < 4) {
    setmaxnreg_dec<kPackedProducerRegisters>();
    if (warp == 0) params.scheduler.run(smem.queue);
    if (warp == 1 || warp == 2) load_operands(params, smem, warp - 1);
    if (warp == 3) fence_rows(params, smem);
  } else {
    setmaxnreg_inc<kPackedRegisters>();
    consume(params, smem, warp - 4);
  }
}

void launch_gemm(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                 const ops::Launch& launch) {
  const PackedStage stage(gemm.w.packed, kBlockM, kBlockN);
  const Params params{
      {gemm.w.packed, problem.choices.local_experts, kBlockN, gemm.first ? gemm.columns : 0, stage},
      {problem, layer, *launch.device, TiledGemm(problem, gemm, ceil_div(gemm.w.k, kPackedKBlock))},
      stage,
      num_stages(stage)};
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    const int bytes = static_cast<int>(sizeof(Smem<T>)) + params.stages * stage.bytes;
    launch_kernel(packed_moe_kernel<T>, {params.scheduler.blocks(*launch.device), kPackedThreads, bytes},
                  launch, params);
  });
}

Layer lay_out(const MoeProblem& problem, const ops::Launch& /*launch*/, void* workspace) {
  return {problem, kBlockM, true, problem.dtype == DType::F16, workspace};
}

ops::Need needs(const ops::PackedMoeProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (int64_t{problem.choices.local_experts} * larger(problem.w1.n, problem.w2.n) > ops::kMaxLength)
    return "at most 2^29 rows in all experts";
  if (const ops::Need need = TiledGemm::row_chunks_need(problem)) return need;
  return ops::unless(problem.gated() && problem.inner() % ops::kStripRows == 0,
                     "whole strips of gate rows and of up rows");
}

void derive(const ops::PackedMoeProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  config.stages = num_stages({problem.w1.packed, config.block_m, kBlockN});
}

/// Fitted on an H100. A tile's epilogue counts as a stage, and widening with a scale for each 32 columns
/// takes longer than with one for each 128.
double cost(const ops::PackedMoeProblem& problem, const ops::DeviceInfo& device, const Config& /*config*/) {
  const ops::MoeLoad load(problem, device);
  const double blocks = load.blocks(kBlockM);
  const double width = clamped(1.3 * load.pairs / blocks, 16.0, 1.0 * kBlockM);
  double stages = 0;  // That one SM goes through
  for (const ops::ExpertMatrices* w : {&problem.w1, &problem.w2})
    stages += std::ceil(blocks * ceil_div(w->n, kBlockN) / device.sms) * (ceil_div(w->k, kPackedKBlock) + 1);
  return 12 + larger(1.1 * load.reading, 1.13 * stages * packed_stage_time(kBlockN, width));
}

constexpr Config kConfigs[] = {{.block_m = kBlockM, .block_n = kBlockN}};
const ops::Entry<ops::PackedMoeProblem> kEntry({
    .name = "hopper.packed_moe",
    .configs = kConfigs,
    .needs = needs,
    .derive = derive,
    .cost = cost,
    .scratch = moe_scratch<lay_out>,
    .launch = launch_moe<lay_out, launch_gemm>,
});

}  // namespace
}  // namespace tenon::hopper
