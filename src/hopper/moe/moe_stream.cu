// The whole expert layer in one launch, at decode, where the time is that of reading the active experts once.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T;   out[token] = the weighted sum of its y
//
// The layer is bf16, and its weights are plain, in bf16 or block fp8. They are wgmma's operand A, so a tile
// is 128 weight rows by up to 32 pairs of one expert, or by 16 if that holds them, and smem is nearly all
// weights in flight. In the first GEMM, eight gate rows alternate with their up rows, so a lane has both
// arguments of the activation.
//
// Each SM has one persistent block, which lists the pairs for itself (pair_list.h). Three warps then schedule
// (stream_scheduler.h). Each stage has a producer warp of its own, which loads the weights by TMA, and then
// the rows of x or h, quantising them on the way. So no load waits for another, and the weights of the second
// GEMM do not wait for h. Two consumer warpgroups take 64 weight rows each. When all tiles are done, all
// warps sum y, which is still in L2.
#include "gpu/activation/activate.h"
#include "gpu/arch/ceiling.h"
#include "gpu/moe/sum.h"
#include "gpu/quant/groups.h"
#include "hopper/gemm/mainloop.h"
#include "hopper/moe/stream_scheduler.h"
#include "ops/moe/plan.h"
#include "ops/moe/slices.h"

namespace tenon::hopper {
namespace {

constexpr int kRows = StreamWork::kRows;
constexpr int kBlockN = StreamedGemm::kBlockN;
constexpr int kStages = 9;  ///< Of 20 KB each. More gain nothing.
// The warps, in this order: consumers, producers, finders and the scheduler
constexpr int kConsumerWarps = kBlockN / 16;
constexpr int kFirstFinder = kConsumerWarps + kStages;
constexpr int kSchedulerWarp = kFirstFinder + StreamScheduler::kFinders;
constexpr int kThreads = (kSchedulerWarp + 1) * kWave;

struct Smem {
  struct Stage {
    Box<kBlockN> weight;
    Box<kRows> rows;
  };

  Ring<Stage, kStages> stages;
  Box<16> out[kConsumerWarps / 4];
  Ring<TransposedScales<kRows>, kStages> block_scales;
  PairList<kRows, kThreads> list;
  StreamQueue queue;
  Pipeline<kStages> pipeline;
};

struct Params {
  TensorMap routed_and_shared[2][2];  ///< For each GEMM
  MoeProblem problem;
  StreamScheduler scheduler;
  bool aligned_out;
};

/// For one warp: a K block of the work's rows. Eight lanes take a row. The rows past the last hold anything,
/// and so do their results.
template <class T>
TENON_DEVICE void load_rows(const StreamedGemm& gemm, const StreamWork& work, int column, int k_block,
                            Box<kRows>& box, TransposedScales<kRows>& scales) {
  constexpr int kPasses = 4, kPacks = 2 / sizeof(T);
  const int k = (8 * k_block + lane() % 8) * kChunk<T>;
  const int rows = uniform(work.rows);
  FloatPair weight_scales{};
  if constexpr (kPromotes<T>) {
    const ops::OperandScales own = gemm.w.scales_of(work.expert);
    weight_scales = {own.at(column / ops::kScaleBlock, k_block),
                     own.at((column + (gemm.first ? gemm.columns : 0)) / ops::kScaleBlock, k_block)};
  }
  TENON_NO_UNROLL
  for (int first = 0; first < rows; first += 4 * kPasses) {
    Pack packs[kPasses][kPacks];
    TENON_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (first + 4 * pass >= rows) break;
      const int row = first + 4 * pass + lane() / 8;
      const Bf16* const source = gemm.in.row<Bf16>(work.in_rows[smaller(row, rows - 1)]) + k;
      TENON_UNROLL
      for (int p = 0; p < kPacks; ++p) packs[pass][p] = load(source + 8 * p, gemm.w.k - k, true);
    }
    TENON_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (first + 4 * pass >= rows) break;
      const int row = first + 4 * pass + lane() / 8;
      if constexpr (kPromotes<T>) {
        const auto [codes, scale] = quantize_share<Bf16>(packs[pass], DType::E4M3FN);
        box.chunk(row, lane() % 8) = codes;
        if (lane() % 8 == 0) scales.columns[row] = {weight_scales.low * scale, weight_scales.high * scale};
      } else {
        box.chunk(row, lane() % 8) = packs[pass][0];
      }
    }
  }
}

/// For the warp that owns that stage.
template <class T>
TENON_DEVICE void produce(const Params& params, Smem& smem, int stage) {
  PipelineState<kStages> state(stage);
  int turn = stage;  // Its next, among the K blocks of all of a work's tiles
  PipelineState<StreamQueue::kStages> place;
  smem.queue.each_work([&](StreamWork& work, int /*rows*/) {
    const int number = uniform(work.gemm), expert = uniform(work.expert);
    const StreamedGemm& gemm = params.scheduler.gemms[number];
    const bool shared = expert == gemm.w.shared;
    const int turns = uniform(work.tiles) * gemm.k_blocks.value;
    TENON_NO_UNROLL
    for (; turn < turns; turn += kStages, state.phase ^= 1) {
      const int tile = gemm.k_blocks.divide(turn), k_block = turn - tile * gemm.k_blocks.value;
      const int column = uniform(work.first_column) + tile * gemm.tile_columns();
      const int row = (shared ? 0 : expert * gemm.w.n) + column;
      Mbarrier& full = smem.pipeline.acquire(state);
      if (elect_one()) {
        full.arrive_expect_tx(sizeof(Box<kBlockN>));
        tma_load(&smem.stages[state].weight, params.routed_and_shared[number][shared ? 1 : 0],
                 {k_block * kBoxWidth, gemm.first ? 0 : row, 0, gemm.first ? row / 8 : 0}, full,
                 work.read_once != 0);
        if (turn == work.last_call) smem.queue.nearly_loaded.arrive();
      }
      work.found.wait(place.phase);
      wave_sync();
      load_rows<T>(gemm, work, column, k_block, smem.stages[state].rows, smem.block_scales[state]);
      fence_proxy_async();
      full.arrive();
    }
    turn -= turns;
    place.advance();
  });
}

/// A warp's results for 16 pairs, from `first`. It has 16 columns of y, or 8 of h, which leave transposed
/// through its part of `box`.
TENON_DEVICE void epilogue(const Params& params, const StreamedGemm& gemm, const StreamWork& work,
                           Fragment (&acc)[2], int first, int column, Box<16>& box) {
  const MoeProblem& problem = params.problem;
  const int rows = work.rows - first;
  if (gemm.first && problem.weight_first) {
    each_acc(acc, [&](float& sum, int /*i*/, int t, int j) {
      const int row = first + smaller(8 * t + 2 * lane_quad() + j, rows - 1), token = work.in_rows[row];
      sum *= problem.choices.weight(token, work.pairs[row] - token * problem.choices.top_k);
    });
  }
  if (gemm.w.bias.data != nullptr) {
    const int own = column + lane_row();
    const float biases[2] = {
        gemm.bias(work.expert, own),
        gemm.bias(work.expert, gemm.first ? own + gemm.columns : smaller(own + 8, gemm.columns - 1))};
    each_acc(acc, [&](float& sum, int i, int /*t*/, int /*j*/) { sum += biases[i]; });
  }
  if (gemm.first) {
    with_activation(problem.activation, [&](auto f) {
      each_acc(acc,
               [&](float& gate, int i, int t, int j) { gate = i == 0 ? f(gate, acc[t].v[1][j]) : gate; });
    });
  }
  const int step = wave_index() % 4, row = lane() / 2, half = lane() % 2;
  stmatrix_16x16_transposed(box, step, pack_fragments<Bf16>(acc[0], acc[1]));
  wave_sync();
  const Pack results = box.chunk(row, 2 * step + half);
  if (row < rows && (half == 0 || (!gemm.first && column + 8 < gemm.columns)))
    *reinterpret_cast<Pack*>(gemm.out.row<Bf16>(work.pairs[first + row]) + column + 8 * half) = results;
  wave_sync();
}

template <class T>
TENON_DEVICE void consume(const Params& params, Smem& smem, int warp) {
  using Scales = std::conditional_t<kPromotes<T>, TransposedScales<kRows>, NoScales>;
  Mainloop<T, kStages, 65536 / kThreads, Loads::Tma, Scales> mainloop{
      swizzled_operand(smem.stages[0].weight.chunks[warp / 4 * 64]), swizzled_operand(&smem.stages[0].rows),
      smem.pipeline, kStages, sizeof(smem.stages[0])};
  if constexpr (kPromotes<T>) mainloop.scale_ring = smem.block_scales.buffers;
  smem.queue.each_work([&](const StreamWork& work, int rows) {
    const StreamedGemm& gemm = params.scheduler.gemms[uniform(work.gemm)];
    const int tiles = uniform(work.tiles);
    const auto multiply = [&]<int kFrags>() __attribute__((always_inline)) {
      int column = uniform(work.first_column) + warp * (gemm.first ? 8 : 16);
      TENON_NO_UNROLL
      for (int tile = 0; tile < tiles; ++tile, column += gemm.tile_columns()) {
        Fragment acc[kFrags] = {};
        mainloop.run(acc, gemm.k_blocks.value, [](int /*k_block*/) {});
        TENON_UNROLL
        for (int t = 0; t < kFrags; t += 2) {
          if (column >= gemm.columns) break;
          epilogue(params, gemm, work, reinterpret_cast<Fragment(&)[2]>(acc[t]), 8 * t, column,
                   smem.out[warp / 4]);
        }
      }
    };
    rows <= kRows / 2 ? multiply.template operator()<2>() : multiply.template operator()<4>();
    if (gemm.first) params.scheduler.counters.announce_h(work.group);
  });
}

/// For all warps but the scheduler's. Each takes 256 columns of a token at a time.
TENON_DEVICE void sum(const Params& params, Smem& smem, int warp) {
  const MoeProblem& problem = params.problem;
  const int blocks = static_cast<int>(gridDim.x), parts = ceil_div(problem.hidden(), 8 * kWave);
  const int shares = problem.choices.live() * parts;
  TENON_NO_UNROLL
  for (int share = warp * blocks + block_number(); share < shares; share += kSchedulerWarp * blocks) {
    sum_choices<Bf16>(problem, params.scheduler.gemms[1].out, share / parts, share % parts * 8 * kWave,
                      problem.hidden(), params.aligned_out,
                      [&](int pair) { return smem.list.keeps(pair) ? 1 : 0; });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) moe_stream_kernel(const __grid_constant__ Params params) {
  auto& smem = dynamic_smem<Smem>();
  const StreamScheduler& scheduler = params.scheduler;
  const ops::Choices& choices = params.problem.choices;
  const int warp = uniform(wave_index());
  smem.list.clear();  // After the branch, it would make ptxas take smem's address to differ by lane.
  if (thread_index() == 0) {
    for (const auto& maps : params.routed_and_shared) prefetch_tensormap(maps[0]);
    smem.pipeline.init(kConsumerWarps, 1 + kWave);
    smem.queue.init(kConsumerWarps + kStages + StreamScheduler::kFinders, 1);
    for (StreamWork& work : smem.queue.works.buffers) work.found.init(kWave);
    Mbarrier::fence_init();
  }
  __syncthreads();
  grid_dependency_wait(params.problem, scheduler);

  const int claimed = warp == kSchedulerWarp ? scheduler.counters.claim() : 0;
  const int groups = smem.list.build(choices, scheduler.top_k);
  int works = 0;
  if (warp < kConsumerWarps) {
    consume<T>(params, smem, warp);
  } else if (warp < kFirstFinder) {
    produce<T>(params, smem, warp - kConsumerWarps);
  } else if (warp < kSchedulerWarp) {
    scheduler.find_rows(smem.queue, smem.list, choices.pairs(), warp - kFirstFinder, kConsumerWarps);
  } else {
    works = scheduler.run(smem.queue, smem.list, groups, claimed);
  }

  __syncthreads();
  if (warp == kSchedulerWarp) scheduler.counters.wait_for_all(works, scheduler.works(groups));
  __syncthreads();
  if (warp == kSchedulerWarp) return scheduler.counters.leave(groups);
  sum(params, smem, warp);
}

/// The rows of `experts` experts from `first` are one axis, which for the first GEMM counts in eights.
TensorMap expert_map(const GroupedGemm& gemm, int first, int experts, Fetch fetch) {
  const ops::ExpertMatrices& w = gemm.w;
  const int64_t stride = w.row_stride_of(first) / 2, rows = int64_t{experts} * w.n;
  const Axis along{w.row_bytes / 2, 1, kBoxWidth};
  if (!gemm.first) return tensor_map(w.matrix(first), {{along, {rows, stride, kBlockN}}}, true, fetch);
  return tensor_map(w.matrix(first),
                    {{along,
                      {8, stride, 8},
                      {2, gemm.columns * stride, 2},
                      {(rows - gemm.columns) / 8, 8 * stride, kBlockN / 16}}},
                    true, fetch);
}

/// h, and then y
std::size_t h_bytes(const MoeProblem& problem) {
  return ceil_div(sizeof(Bf16) * problem.choices.pairs() * problem.inner(), 256) * 256;
}
std::size_t workspace_bytes(const MoeProblem& problem) {
  return h_bytes(problem) + sizeof(Bf16) * problem.choices.pairs() * problem.hidden();
}

ops::MoeSlices slices(const MoeProblem& problem) { return {problem, workspace_ceiling(), workspace_bytes}; }

void launch_slice(const MoeProblem& problem, void* workspace, const ops::Launch& launch) {
  const ops::Rows h{workspace, problem.inner(), 0};
  const ops::Rows y{static_cast<char*>(workspace) + h_bytes(problem), problem.hidden(), 0};
  const GroupedGemm first{problem.w1, true, true, false, problem.inner(), problem.x, h, {}};
  const GroupedGemm second{problem.w2, false, false, false, problem.hidden(), h, y, {}};
  const Fetch fetch = streamed_fetch(*launch.device);
  const auto routed = [&](const GroupedGemm& gemm) {
    return expert_map(gemm, 0, problem.choices.routed_experts(), fetch);
  };
  const auto shared = [&](const GroupedGemm& gemm) {
    return problem.choices.shared ? expert_map(gemm, gemm.w.shared, 1, fetch) : TensorMap{};
  };
  const Params params{{{routed(first), shared(first)}, {routed(second), shared(second)}},
                      problem,
                      {{StreamedGemm(first), StreamedGemm(second)},
                       StreamCounters(launch.counters.data()),
                       ops::Divisor(problem.choices.top_k)},
                      has_aligned_out(problem)};
  launch_kernel(problem.quantises() ? moe_stream_kernel<Fp8> : moe_stream_kernel<Bf16>,
                {launch.device->sms, kThreads, sizeof(Smem)}, launch, params);
}

void launch_stream(const MoeProblem& problem, const ops::Launch& launch) {
  struct Steps : SliceSteps {
    const float* run(const MoeProblem& slice, void* workspace, ops::MoeGoal /*goal*/) const {
      launch_slice(slice, workspace, launch);
      return nullptr;
    }
  };
  slices(problem).run(launch.workspace, Steps{{launch}});
}

ops::Scratch scratch(const MoeProblem& problem, const ops::Launch& /*launch*/) {
  return {slices(problem).bytes(),
          StreamCounters::size(static_cast<int>(problem.choices.padded_pairs(kRows) / kRows))};
}

ops::Need needs(const MoeProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (problem.x_dtype != DType::BF16 ||
      (problem.scheme != MoeScheme::None && problem.scheme != MoeScheme::Block))
    return "a bf16 x, and bf16 or block fp8 weights";
  if (problem.choices.pairs() > kMostListedPairs || problem.choices.experts > kThreads)
    return "at most 4,096 pairs of 640 experts";
  if (problem.quantises() && problem.inner() % 64 != 0) return "gate rows in multiples of 64";
  return ops::unless(
      problem.aligned() && problem.gated() && problem.stacked() && !problem.w1.shuffled,
      "aligned rows in the plain layout, and evenly spaced experts with gate rows before up rows");
}

/// A stage takes longer the more rows it has to load, and above all to quantise. With few experts, one
/// block's chain of stages bounds the time.
double cost(const MoeProblem& problem, const ops::DeviceInfo& device, const Config& /*config*/) {
  const ops::MoeLoad load(problem, device);
  const double groups = load.blocks(kRows);
  double stages = 0, chain = 0;
  for (const ops::ExpertMatrices* w : {&problem.w1, &problem.w2}) {
    const int k_blocks = ceil_div(w->row_bytes, 128);
    stages += groups * ceil_div(w->n, kBlockN) * k_blocks / device.sms;
    chain += k_blocks;
  }
  const double stage = 0.3 + (problem.quantises() ? 0.014 : 0.004) * load.pairs / groups;
  return 6 + 0.2 * ceil_div(problem.w1.row_bytes, 128) +
         ops::well_overlapped(0.93 * load.reading, larger(stages, chain) * stage);
}

constexpr Config kConfigs[] = {{.block_m = kRows, .block_n = kBlockN, .stages = kStages}};
const ops::Entry<MoeProblem> kEntry({.name = "hopper.moe_stream",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .cost = cost,
                                     .scratch = scratch,
                                     .launch = launch_stream});

}  // namespace
}  // namespace tenon::hopper
