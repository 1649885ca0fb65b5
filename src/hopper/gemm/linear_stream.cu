// Linear layers for a batch of decodes, where the time is still that of reading the weights.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// x and the weight swap roles: 128 rows of the weight take wgmma's fixed side, and kTokens rows of x its
// narrow one. Six stages fill more than half of shared memory, so that no two blocks share a multiprocessor.
//
// One warp loads the operands, one the block scales, and two warpgroups multiply. When tiles are too few to
// fill the GPU, the blocks of a cluster split K, then add their sums in a fixed order through each other's
// shared memory: no workspace, no atomics.
#include "core/cost.h"
#include "gpu/gemm/realign.h"
#include "hopper/gemm/mainloop.h"
#include "hopper/gemm/tile_scales.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kRows = 128;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = (kConsumerWarps + 2) * kWave;
constexpr int kMaxSplits = 8;
constexpr int kStages = 6;

template <class T, int kTokens>
struct Shared {
  using Buffer = Stage<kTokens, kRows>;
  union {
    Ring<Buffer, kStages> stages;
    float sums[kTokens][kRows + 4];
  };
  Ring<StageScales<kTokens>, kStages> scales;
  TileScales<T, kTokens, kRows> results;
  Pipeline<kStages> pipeline;
};

struct Parameters {
  TokenMaps x;
  TensorMap weight;
  LinearProblem problem;
  int steps;
  ops::Divisor splits;  ///< Blocks in a cluster; no more than K has stages
  ops::Divisor token_tiles;
};

/// A block's share of the product.
struct Part {
  int rank, first_m, first_n, first_step, steps;

  TENON_DEVICE Part(const Parameters& params, int tokens) {
    const int tile = params.splits.divide(static_cast<int>(blockIdx.x));
    const int column = params.token_tiles.divide(tile);
    rank = static_cast<int>(blockIdx.x) - tile * params.splits.value;
    first_m = (tile - column * params.token_tiles.value) * tokens;
    first_n = column * kRows;
    first_step = params.splits.divide(params.steps * rank);
    steps = params.splits.divide(params.steps * (rank + 1)) - first_step;
  }
};

/// For one warp.
template <class T, int kTokens>
TENON_DEVICE void produce(const Parameters& params, const Part& part, Shared<T, kTokens>& shared) {
  WeightWalk weight(params.problem.shuffled, part.first_n, part.first_step);
  const TokenLoader<kTokens> x(params.x, params.problem.m, part.first_m);
  if (lane() == 0) x.prefetch();
  Slot<kStages> slot;
  await_inputs();
  TENON_NO_UNROLL
  for (int step = 0; step < part.steps; ++step, slot.advance(), weight.advance()) {
    Barrier& full = shared.pipeline.acquire(slot);
    auto& stage = shared.stages[slot];
    if (elect()) {
      full.arrive_expecting(sizeof(stage.weight) + x.bytes());
      load_box(&stage.weight, params.weight, weight.corner, full, params.token_tiles.value == 1);
      x.load(stage.x, part.first_step + step, full);
    }
  }
}

/// For one warp.
template <class T, int kTokens>
TENON_DEVICE void load_block_scales(const Parameters& params, const Part& part, Shared<T, kTokens>& shared) {
  ScaleLoader<kTokens> scales(params.problem, part.first_m, part.first_n, part.first_step);
  Slot<kStages> slot;
  await_inputs();
  TENON_NO_UNROLL
  for (int step = 0; step < part.steps; ++step, slot.advance())
    scales.load(shared.scales[slot], shared.pipeline.acquire(slot));
}

/// The block scales of a lane's sums. A block's rows of the weight share one.
template <int kTokens>
struct ColumnScales {
  float tokens[kTokens / 4];

  TENON_DEVICE void read(const StageScales<kTokens>& scales, bool given) {
    TENON_UNROLL
    for (int c = 0; c < kTokens / 4; ++c)
      tokens[c] = given ? scales.weights[0] * scales.tokens[c / 2 * 8 + 2 * lane_quad() + c % 2] : 1;
  }
  TENON_DEVICE float operator()(int /*row*/, int tile, int column) const { return tokens[2 * tile + column]; }
};

template <class T, int kTokens>
TENON_DEVICE void consume(const Parameters& params, const Part& part, Shared<T, kTokens>& shared, int warp) {
  Multiplier<T, sizeof(shared.stages[0]), kStages> multiplier{
      weight_operand(params.problem.shuffled, shared.stages[0].weight, warp / 4 * 64),
      activation_operand(shared.stages[0].x, 0), shared.pipeline, params.problem.block_scales};
  Tile sums[kTokens / 8] = {};
  ColumnScales<kTokens> scale;
  multiplier.multiply(sums, part.steps, scale, [&](int /*step*/) {
    if (kTwoLevels<T>) scale.read(shared.scales[multiplier.slot], params.problem.block_scales);
  });
  named_wait(1, kConsumerWarps * kWave);  // The sums take the place of the stages.
  TENON_UNROLL
  for (int c = 0; c < kTokens / 4; ++c) {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      shared.sums[c / 2 * 8 + 2 * lane_quad() + c % 2][16 * warp + 8 * i + lane_row()] =
          sums[c / 2].v[i][c % 2];
    }
  }
}

/// The cluster's consumer warps take the tokens in turn, each lane four outputs.
template <class T, int kTokens>
TENON_DEVICE void add_up_and_write(const Parameters& params, const Part& part,
                                   const Shared<T, kTokens>& shared, int warp) {
  const int n = part.first_n + 4 * lane();
  const int splits = params.splits.value;
  const int tokens = smaller(kTokens, params.problem.m - part.first_m);
  for (int token = warp * splits + part.rank; token < tokens; token += kConsumerWarps * splits) {
    Four parts[kMaxSplits] = {};
    TENON_UNROLL
    for (int rank = 0; rank < kMaxSplits; ++rank) {
      if (rank < splits) parts[rank] = load_from_block(&shared.sums[token][4 * lane()], rank);
    }
    Four sum = {};
    TENON_UNROLL
    for (int i = 0; i < 4 * kMaxSplits; ++i) sum.v[i % 4] = add_sums<T>(sum.v[i % 4], parts[i / 4].v[i % 4]);
    TENON_UNROLL
    for (int e = 0; e < 4; ++e)
      sum.v[e] = shared.results.columns[4 * lane() + e].result(sum.v[e], shared.results.rows[token]);
    write_four_outputs(params.problem, part.first_m + token, n, sum.v);
  }
}

template <class T, int kTokens>
__global__ void __launch_bounds__(kThreads, 1)
    linear_stream_kernel(const __grid_constant__ Parameters params) {
  auto& shared = shared_memory<Shared<T, kTokens>>();
  const Part part(params, kTokens);
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(params.weight);
    init_stages(shared.pipeline, kConsumerWarps, params.problem.block_scales);
    Barrier::publish_inits();
  }
  __syncthreads();
  if (warp == kConsumerWarps) {
    produce<T>(params, part, shared);
  } else if (warp > kConsumerWarps) {
    if (kTwoLevels<T> && params.problem.block_scales) load_block_scales<T>(params, part, shared);
  } else {
    await_inputs();
    shared.results.load(params.problem, part.first_m, part.first_n, thread_index(), kConsumerWarps * kWave);
    consume<T>(params, part, shared, warp);
  }
  cluster_sync();
  if (warp < kConsumerWarps) add_up_and_write<T>(params, part, shared, warp);
  cluster_meet();  // The other blocks may still be reading this one's sums.
}

int64_t tiles(const LinearProblem& problem, const Config& config) {
  return int64_t{ceil_div(problem.m, config.block_m)} * ceil_div(problem.n, kRows);
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  const Parameters params{TokenMaps(problem, config.block_m),
                          weight_map(problem, kRows, 1),
                          problem,
                          stages_in_k(problem),
                          ops::Divisor(config.splits),
                          ops::Divisor(ceil_div(problem.m, config.block_m))};
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<32, 64, 128>(config.block_m, [&]<int kTokens> {
      if constexpr (kTokens < 128 || !kTwoLevels<T>) {
        launch_kernel(
            linear_stream_kernel<T, kTokens>,
            {tiles(problem, config) * config.splits, kThreads, sizeof(Shared<T, kTokens>), config.cluster},
            launch, params);
      }
    });
  });
}

double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int steps = stages_in_k(problem);
  if (config.splits > steps || (config.block_m == 128 && ops::is_fp8(problem.dtype))) return ops::kUnfit;
  // A cluster lies within one GPC, so clusters of more than two leave some SMs unused.
  const int sms = config.cluster <= 2 ? device.sms : larger(6 * device.sms / 7, 1);
  const double waves = ceil_div(tiles(problem, config) * config.splits, sms);
  return 4 +
         larger(ops::memory_time(128.0 * steps * problem.n, device),
                waves * ceil_div(steps, config.splits) * (0.25 + 0.002 * config.block_m)) +
         waves * (1 + 0.01 * config.block_m) + 0.01 * config.splits;
}

constexpr Config tile(int tokens) { return {.block_m = tokens, .block_n = kRows, .stages = kStages}; }
constexpr auto kConfigs = ops::with_splits({tile(32), tile(64), tile(128)}, {1, 2, 3, 4, 6, kMaxSplits});
const ops::Entry<LinearProblem> kEntry({
    .name = "hopper.linear_stream",
    .configs = kConfigs,
    .needs = tma_needs,
    .derive = [](const auto&, const auto&, Config& config) { config.cluster = config.splits; },
    .cost = with_realigning<cost>,
    .workspace = realign_workspace,
    .launch = realigned<launch_linear>,
});

}  // namespace
}  // namespace tenon::hopper
