// Linear layers with packed weights on wgmma.
//
//   out[m, n] = row_scale[n] * sum_k x[m, k] * (code[n, k] - zero[n, g]) * scale[n, g] + bias[n],   g = k /
//   group
//
// A tile is up to 128 rows of x by 64 rows of the weight for each consumer warpgroup (packed.h). The tile
// scheduler and split-K are those of linear.cu. A producer warp loads each operand by TMA. Smem holds the
// barriers, the stages and any partial sums. Results leave from the registers: the eight lanes of a token
// fill a sector.
#include "gpu/gemm/realign.h"
#include "hopper/gemm/loaders.h"
#include "hopper/gemm/packed.h"
#include "hopper/gemm/scheduler.h"
#include "hopper/gemm/split_k.h"
#include "ops/gemm/fused.h"
#include "ops/gemm/plan.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kMaxStages = 16;

struct alignas(1024) Smem {
  Pipeline<kMaxStages> pipeline;
  Mbarrier partials_arrived[16];

  TENON_DEVICE char* first_stage() { return reinterpret_cast<char*>(this + 1); }
};

/// What follows Smem.
struct Layout {
  PackedStage stage;
  SplitK split_k;
  int stages;

  Layout(const LinearProblem& problem, const Config& config)
      : stage(problem.packed, smaller(problem.m, config.block_m), config.block_n),
        split_k(config.block_n / 16, ceil_div(smaller(problem.m, config.block_m), 8) * 8, config),
        stages(smaller((kMaxSmemBytes - static_cast<int>(sizeof(Smem)) - split_k.bytes()) / stage.bytes,
                       kMaxStages)) {}

  int bytes() const { return static_cast<int>(sizeof(Smem)) + stages * stage.bytes + split_k.bytes(); }
};

struct Params {
  TileMaps x;
  PackedLoader weight;
  LinearProblem problem;
  DenseScheduler scheduler;
  Layout layout;
  bool read_once;
  bool stores_pairs;  ///< The output has x's type, and rows of whole words.
  int tile_strips;
  int prefetched;  ///< K blocks of the weight
};

/// For one thread, while the kernel before this one may still run.
TENON_DEVICE void prefetch_weight(const Params& params) {
  const auto [row, column] = params.scheduler.first_place();
  const int k_blocks = row == 0 ? smaller(params.prefetched, params.scheduler.k_blocks()) : 0;
  TENON_NO_UNROLL
  for (int i = 0; i < k_blocks; ++i)
    params.weight.prefetch(column * params.tile_strips, params.scheduler.first_k_block() + i);
}

/// For one warp. In one lane, calls load(first_m, first_n, k_block, stage, full) for each stage of the block.
template <class Load>
TENON_DEVICE void produce(const Params& params, Smem& smem, Load load) {
  const int first = params.scheduler.first_k_block();
  const int end = first + params.scheduler.k_blocks();
  PipelineState<kMaxStages> state;
  params.scheduler.each_tile([&](int first_m, int first_n) {
    grid_dependency_wait();
    TENON_NO_UNROLL
    for (int k_block = first; k_block < end; ++k_block, state.advance(params.layout.stages)) {
      Mbarrier& full = smem.pipeline.acquire(state);
      if (elect_one())
        load(first_m, first_n, k_block, smem.first_stage() + state.stage * params.layout.stage.bytes, full);
    }
  });
}

TENON_DEVICE void load_weight(const Params& params, Smem& smem) {
  produce(params, smem, [&](int /*first_m*/, int first_n, int k_block, char* stage, Mbarrier& full) {
    full.arrive_expect_tx(params.layout.stage.weight_bytes);
    params.weight.load(stage, first_n / ops::kStripRows, k_block, full, params.read_once);
  });
}

TENON_DEVICE void load_x(const Params& params, Smem& smem) {
  produce(params, smem, [&](int first_m, int /*first_n*/, int k_block, char* stage, Mbarrier& full) {
    TileLoader x(params.x, first_m, 2 * k_block);
    full.arrive_expect_tx(2 * x.bytes());
    x.load(stage, full);
    x.advance();
    x.load(stage + params.layout.stage.box_bytes, full);
  });
}

template <class T, int kFrags>
TENON_DEVICE void store_results(const Params& params, const Fragment (&acc)[kFrags], int first_m, int tokens,
                                int first_n, WarpRows rows) {
  const LinearProblem& problem = params.problem;
  const int n[2] = {first_n + rows(lane_row(), 0), first_n + rows(lane_row(), 1)};
  Column<T> columns[2];
  TENON_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int row = smaller(n[i], problem.n - 1);
    columns[i] = {problem.packed.row_scale(0, row),
                  problem.bias != nullptr ? load_as(problem.bias_dtype, problem.bias, row) : 0};
  }
  if (!params.stores_pairs) {
    return each_token(acc, tokens, [&](FloatPair sums, int token) {
      write_output(problem, first_m + token, n[0], columns[0].result(sums.low, 1));
      write_output(problem, first_m + token, n[1], columns[1].result(sums.high, 1));
    });
  }
  T* const target = problem.out.row<T>(first_m) + (n[0] & ~1);
  each_token_unrolled(acc, tokens, [&](FloatPair sums, int token, bool live) {
    const uint32_t pair = WarpRows::pack<T>(columns[0].result(sums.low, 1), columns[1].result(sums.high, 1));
    if (live && n[0] < problem.n)
      *reinterpret_cast<uint32_t*>(target + token * problem.out.outer_stride) = pair;
  });
}

template <class T>
TENON_DEVICE void consume(const Params& params, Smem& smem, int warp) {
  const LinearProblem& problem = params.problem;
  const DenseScheduler& scheduler = params.scheduler;
  const Layout& layout = params.layout;
  const WarpRows rows{warp, false};
  const LanePlaces places(problem.packed, layout.stage, smem.first_stage(), rows);
  Mainloop<T, kMaxStages, kPackedRegisters> mainloop{{},
                                                     swizzled_operand(smem.first_stage()),
                                                     smem.pipeline,
                                                     layout.stages,
                                                     static_cast<uint32_t>(layout.stage.bytes)};

  grid_dependency_wait();
  scheduler.each_tile([&](int first_m, int first_n) __attribute__((always_inline)) {
    if (first_n + warp / 4 * 64 >= problem.n) return mainloop.skip(scheduler.k_blocks());
    const int first_row = smaller(first_n + 16 * warp, problem.n - 1);
    if (problem.packed.row_scales != nullptr) prefetch(problem.packed.row_scales + first_row);
    const int tokens = smaller(problem.m - first_m, params.x.block);
    with_accumulators(
        scheduler.splits() > 1 ? smaller(problem.m, params.x.block) : tokens,
        [&](auto& acc) __attribute__((always_inline)) {
          multiply_packed(mainloop, acc, scheduler.k_blocks(), problem.packed, layout.stage, places);
          char* const inboxes = smem.first_stage() + layout.stages * layout.stage.bytes;
          if (scheduler.splits() == 1 ||
              layout.split_k.reduce<T>(acc, inboxes, smem.partials_arrived[warp], warp, scheduler.split()))
            store_results<T>(params, acc, first_m, tokens, first_n, rows);
        });
  });
}

template <class T>
__global__ void __launch_bounds__(kPackedThreads, 1)
    packed_linear_kernel(const __grid_constant__ Params params) {
  auto& smem = dynamic_smem<Smem>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    smem.pipeline.init(static_cast<int>(blockDim.x) / kWave - 4, 2);
    for (Mbarrier& barrier : smem.partials_arrived) barrier.init(1);
    Mbarrier::fence_init();
  }
  if (warp == 1 && elect_one()) {
    params.weight.prefetch_maps();
    params.x.prefetch();
  }
  params.scheduler.sync();
  if (warp == 4 && elect_one()) prefetch_weight(params);
  if (warp < 4) {
    setmaxnreg_dec<kPackedProducerRegisters>();
    if (warp == 0) load_weight(params, smem);
    if (warp == 1) load_x(params, smem);
  } else {
    setmaxnreg_inc<kPackedRegisters>();
    consume<T>(params, smem, warp - 4);
  }
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  const Layout layout(problem, config);
  const DenseScheduler scheduler(problem.m, problem.n, ceil_div(problem.k, kPackedKBlock), config,
                                 *launch.device);
  const Params params{{problem, problem.x, problem.m, config.block_m},
                      {problem.packed, 1, config.block_n, 0, layout.stage},
                      problem,
                      scheduler,
                      layout,
                      scheduler.reads_n_once(),
                      problem.out_dtype == problem.dtype && problem.n % 2 == 0 && problem.out.aligned(2, 2),
                      config.block_n / ops::kStripRows,
                      ceil_div(kPrefetchBytes, layout.stage.weight_bytes)};
  release_early(launch);
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(packed_linear_kernel<T>,
                  {scheduler.blocks(), kWarpgroup + 2 * config.block_n, layout.bytes(), config.cluster},
                  launch, params);
  });
}

ops::Need needs(const ops::PackedLinearProblem& /*problem*/, const ops::DeviceInfo& device) {
  return ops::unless(device.hopper, "a Hopper GPU");
}

/// Fitted on an H200, with int4 in groups of 128.
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int k_blocks = ceil_div(problem.k, kPackedKBlock);
  if (config.block_n % 64 != 0 || config.block_n > 256 || config.splits > k_blocks ||
      Layout(problem, config).stages < 2)
    return ops::kUnfit;
  const int rows = smaller(problem.m, config.block_m);
  const int64_t tiles = int64_t{ceil_div(problem.m, config.block_m)} * ceil_div(problem.n, config.block_n);
  const auto rounds = static_cast<double>(ceil_div(tiles, resident_clusters(device, config.splits)));
  const double results = rows * config.block_n;
  const double tile =
      ceil_div(k_blocks, config.splits) * packed_stage_time(config.block_n, packed_width(rows)) + 0.941 +
      51.1e-6 * results;
  const double bytes =
      1.0 * problem.n * problem.packed.row_bytes() + 2.0 * problem.m * (problem.k + problem.n);
  const double exchange = config.splits > 1 ? rounds * (0.491 + 116e-6 * results) : 0;
  const double time = 1.5 + ops::well_overlapped(ops::memory_time(bytes, device), rounds * tile) + exchange;
  // Within decoder layers, several rounds of split tiles lose to the portable kernel.
  return time * (problem.m <= 8 && config.splits > 1 && rounds > 1 ? 1.15 : 1);
}

void derive(const ops::PackedLinearProblem& problem, const ops::DeviceInfo& device, Config& config) {
  config.cluster = config.splits;
  if (config.block_n == ops::kAnyWidth) {
    config.block_n = 64;
    double least = cost(problem, device, config);
    for (Config wider = config; (wider.block_n += 64) <= 256;) {
      const double time = cost(problem, device, wider);
      if (time < least) config = wider;
      least = smaller(least, time);
    }
  }
  if (config.block_n <= 256) config.stages = Layout(problem, config).stages;
}

constexpr auto kConfigs = ops::with_splits({{.block_m = 64, .block_n = ops::kAnyWidth},
                                            {.block_m = 96, .block_n = ops::kAnyWidth},
                                            {.block_m = 128, .block_n = ops::kAnyWidth}},
                                           {1, 2, 3, 4, 5, 6, 8});
const ops::Entry<ops::PackedLinearProblem> kEntry({
    .name = "hopper.packed_linear",
    .configs = kConfigs,
    .needs = needs,
    .derive = derive,
    .cost = with_realigning<cost>,
    .scratch = realign_scratch,
    .launch = realigned<launch_linear>,
});

// Where the last round of the largest tiles would leave many SMs idle, its rows of x are a launch of their
// own, which can take smaller tiles or split K.
constexpr Config kLargest = {.block_m = 128, .block_n = 256, .splits = 1};

/// The rows of the rounds before the last, or 0 if there is just one.
int rows_of_whole_rounds(const LinearProblem& problem, const ops::DeviceInfo& device) {
  const int64_t across = ceil_div(problem.n, kLargest.block_n);
  const int64_t rounds = (across * ceil_div(problem.m, kLargest.block_m) - 1) / device.sms;
  return static_cast<int>(rounds * device.sms / across) * kLargest.block_m;
}

std::vector<ops::Part<ops::PackedLinearProblem>> parts(const ops::PackedLinearProblem& problem,
                                                       const ops::DeviceInfo& device) {
  ops::PackedLinearProblem head = problem, tail = problem;
  head.m = larger(rows_of_whole_rounds(problem, device), kLargest.block_m);
  tail.m -= head.m;
  tail.x = ops::from_row(problem.x, head.m, problem.dtype);
  tail.out = ops::from_row(problem.out, head.m, problem.out_dtype);
  return {{head, "hopper.packed_linear"}, {tail, "hopper.packed_linear"}};
}

ops::Need tail_needs(const ops::PackedLinearProblem& problem, const ops::DeviceInfo& device) {
  if (const ops::Need need = needs(problem, device)) return need;
  return ops::unless(problem.m > kLargest.block_m && problem.aligned(), "over 128 aligned rows of x");
}

double tail_cost(const ops::PackedLinearProblem& problem, const ops::DeviceInfo& device,
                 const Config& /*config*/) {
  const auto both = parts(problem, device);
  double least = cost(both[1].problem, device, kLargest);
  if (rows_of_whole_rounds(problem, device) > 0) {
    for (Config config : kConfigs) {
      derive(both[1].problem, device, config);
      least = smaller(least, cost(both[1].problem, device, config));
    }
  }
  return cost(both[0].problem, device, kLargest) + least + 1;
}

const ops::Entry<ops::PackedLinearProblem> kTailEntry(
    {.name = "hopper.packed_linear_tail", .needs = tail_needs, .cost = tail_cost, .parts = parts});

}  // namespace
}  // namespace tenon::hopper
