// Linear layers for a batch of decodes, where the time is still that of reading the weights.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// A and B are swapped: 128 rows of the weight take wgmma's fixed M, and kBlockM rows of x its N, which may be
// narrow. Both are K-major (mainloop.h).
//
// One producer warp loads the operands by TMA and one the block scales, for two consumer warpgroups. When
// tiles are too few to fill the GPU, a cluster runs split-K, and reduces its accumulators in a fixed order
// through distributed shared memory: no workspace, no atomics.
#include "gpu/gemm/realign.h"
#include "hopper/gemm/epilogue_scales.h"
#include "hopper/gemm/mainloop.h"
#include "ops/gemm/plan.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kBlockN = 128;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = (kConsumerWarps + 2) * kWave;
constexpr int kMaxSplits = 8;  ///< The largest portable cluster
constexpr int kStages = 6;     ///< At least 120 KB, over half of smem, so that no two blocks share an SM

enum NamedBarrier : std::uint8_t { kMainloopDone = 1 };

template <class T, int kBlockM>
struct Smem {
  using Buffer = Stage<kBlockM, kBlockN>;
  union {
    Ring<Buffer, kStages> stages;
    float acc[kBlockM][kBlockN + 4];  // Padded against bank conflicts
  };
  Ring<StageScales<kBlockM>, kStages> scales;
  EpilogueScales<T, kBlockM, kBlockN> epilogue;
  Pipeline<kStages> pipeline;
};

struct Params {
  TokenMaps x;
  TensorMap weight;
  LinearProblem problem;
  int k_blocks;
  ops::Divisor splits;  ///< Blocks in a cluster; no more than there are K blocks
  ops::Divisor m_blocks;
};

/// A block's output tile, and its split of K.
struct WorkTile {
  int rank, first_m, first_n, first_k_block, k_blocks;

  TENON_DEVICE WorkTile(const Params& params, int tokens) {
    const int tile = params.splits.divide(static_cast<int>(blockIdx.x));
    const int column = params.m_blocks.divide(tile);
    rank = static_cast<int>(blockIdx.x) - tile * params.splits.value;
    first_m = (tile - column * params.m_blocks.value) * tokens;
    first_n = column * kBlockN;
    first_k_block = params.splits.divide(params.k_blocks * rank);
    k_blocks = params.splits.divide(params.k_blocks * (rank + 1)) - first_k_block;
  }
};

/// For one warp.
template <class T, int kBlockM>
TENON_DEVICE void produce(const Params& params, const WorkTile& work, Smem<T, kBlockM>& smem) {
  WeightIterator weight(params.problem.shuffled, work.first_n, work.first_k_block);
  const TokenLoader<kBlockM> x(params.x, params.problem.m, work.first_m);
  if (lane() == 0) x.prefetch();
  PipelineState<kStages> state;
  grid_dependency_wait();
  TENON_NO_UNROLL
  for (int k_block = 0; k_block < work.k_blocks; ++k_block, state.advance(), weight.advance()) {
    Mbarrier& full = smem.pipeline.acquire(state);
    auto& stage = smem.stages[state];
    if (elect_one()) {
      full.arrive_expect_tx(sizeof(stage.weight) + x.bytes());
      tma_load(&stage.weight, params.weight, weight.coord, full, params.m_blocks.value == 1);
      x.load(stage.x, work.first_k_block + k_block, full);
    }
  }
}

/// For one warp.
template <class T, int kBlockM>
TENON_DEVICE void load_block_scales(const Params& params, const WorkTile& work, Smem<T, kBlockM>& smem) {
  ScaleLoader<kBlockM> scales(params.problem, work.first_m, work.first_n, work.first_k_block);
  PipelineState<kStages> state;
  grid_dependency_wait();
  TENON_NO_UNROLL
  for (int k_block = 0; k_block < work.k_blocks; ++k_block, state.advance())
    scales.load(smem.scales[state], smem.pipeline.acquire(state));
}

/// The block scales of a lane's accumulators. A block's rows of the weight share one.
template <int kBlockM>
struct ColumnScales {
  float tokens[kBlockM / 4];

  TENON_DEVICE void read(const StageScales<kBlockM>& scales, bool given) {
    TENON_UNROLL
    for (int c = 0; c < kBlockM / 4; ++c)
      tokens[c] = given ? scales.weights[0] * scales.tokens[c / 2 * 8 + 2 * lane_quad() + c % 2] : 1;
  }
  TENON_DEVICE float operator()(int /*row*/, int frag, int column) const { return tokens[2 * frag + column]; }
};

template <class T, int kBlockM>
TENON_DEVICE void consume(const Params& params, const WorkTile& work, Smem<T, kBlockM>& smem, int warp) {
  Mainloop<T, sizeof(smem.stages[0]), kStages> mainloop{
      weight_operand(params.problem.shuffled, smem.stages[0].weight, warp / 4 * 64),
      activation_operand(smem.stages[0].x, 0), smem.pipeline, params.problem.block_scales};
  Fragment acc[kBlockM / 8] = {};
  ColumnScales<kBlockM> scale;
  mainloop.run(acc, work.k_blocks, scale, [&](int /*k_block*/) {
    if (kPromotes<T>) scale.read(smem.scales[mainloop.state], params.problem.block_scales);
  });
  named_barrier_sync(kMainloopDone, kConsumerWarps * kWave);  // The accumulators overwrite the stages.
  TENON_UNROLL
  for (int c = 0; c < kBlockM / 4; ++c) {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      smem.acc[c / 2 * 8 + 2 * lane_quad() + c % 2][16 * warp + 8 * i + lane_row()] = acc[c / 2].v[i][c % 2];
    }
  }
}

/// The cluster's consumer warps take the tokens in turn, each lane four outputs.
template <class T, int kBlockM>
TENON_DEVICE void split_k_epilogue(const Params& params, const WorkTile& work, const Smem<T, kBlockM>& smem,
                                   int warp) {
  const int n = work.first_n + 4 * lane();
  const int splits = params.splits.value;
  const int tokens = smaller(kBlockM, params.problem.m - work.first_m);
  for (int token = warp * splits + work.rank; token < tokens; token += kConsumerWarps * splits) {
    Four partials[kMaxSplits] = {};
    TENON_UNROLL
    for (int rank = 0; rank < kMaxSplits; ++rank) {
      if (rank < splits) partials[rank] = load_dsmem(&smem.acc[token][4 * lane()], rank);
    }
    Four sum = {};
    TENON_UNROLL
    for (int i = 0; i < 4 * kMaxSplits; ++i)
      sum.v[i % 4] = add_acc<T>(sum.v[i % 4], partials[i / 4].v[i % 4]);
    TENON_UNROLL
    for (int e = 0; e < 4; ++e)
      sum.v[e] = smem.epilogue.columns[4 * lane() + e].result(sum.v[e], smem.epilogue.rows[token]);
    write_four_outputs(params.problem, work.first_m + token, n, sum.v);
  }
}

template <class T, int kBlockM>
__global__ void __launch_bounds__(kThreads, 1) linear_stream_kernel(const __grid_constant__ Params params) {
  auto& smem = dynamic_smem<Smem<T, kBlockM>>();
  const WorkTile work(params, kBlockM);
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_tensormap(params.weight);
    init_stages(smem.pipeline, kConsumerWarps, params.problem.block_scales);
    Mbarrier::fence_init();
  }
  __syncthreads();
  if (warp == kConsumerWarps) {
    produce<T>(params, work, smem);
  } else if (warp > kConsumerWarps) {
    if (kPromotes<T> && params.problem.block_scales) load_block_scales<T>(params, work, smem);
  } else {
    grid_dependency_wait();
    smem.epilogue.load(params.problem, work.first_m, work.first_n, thread_index(), kConsumerWarps * kWave);
    consume<T>(params, work, smem, warp);
  }
  cluster_sync();
  if (warp < kConsumerWarps) split_k_epilogue<T>(params, work, smem, warp);
  cluster_sync_relaxed();  // The other blocks may still be reading this one's smem.
}

int64_t num_tiles(const LinearProblem& problem, const Config& config) {
  return int64_t{ceil_div(problem.m, config.block_m)} * ceil_div(problem.n, kBlockN);
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  const TokenMaps x(problem, config.block_m);
  const TensorMap weight = weight_map(problem, kBlockN, 1);
  const ops::Divisor m_blocks(ceil_div(problem.m, config.block_m));
  const Params params{x, weight, problem, ops::num_k_blocks(problem), ops::Divisor(config.splits), m_blocks};
  const int64_t blocks = num_tiles(problem, config) * config.splits;
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<32, 64, 128>(config.block_m, [&]<int kBlockM> {
      if constexpr (kBlockM < 128 || !kPromotes<T>) {
        launch_kernel(linear_stream_kernel<T, kBlockM>,
                      {blocks, kThreads, sizeof(Smem<T, kBlockM>), config.cluster}, launch, params);
      }
    });
  });
}

double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int k_blocks = ops::num_k_blocks(problem);
  const bool fp8 = ops::is_fp8(problem.dtype);
  if (config.splits > k_blocks || (config.block_m == 128 && fp8)) return ops::kUnfit;
  // A cluster lies within one GPC, so clusters of more than two leave about one SM in seven unused.
  const int sms = config.cluster <= 2 ? device.sms : larger(6 * device.sms / 7, 1);
  const double rounds = ceil_div(num_tiles(problem, config) * config.splits, sms);
  const double tokens = smaller(problem.m, config.block_m);
  const double l2_reads =
      322e-6 * num_tiles(problem, config) * k_blocks * (config.block_n + tokens) / device.sms;
  const double stage = (problem.block_scales ? 0.179 : 0.121) + (fp8 ? 2.64e-3 : 1.54e-3) * config.block_m;
  const double mainloop = rounds * ceil_div(k_blocks, config.splits) * stage;
  const double epilogue = tokens * (0.0073 / config.splits + (config.splits > 1 ? 0.0136 : 0));
  // At up to 16 rows a layer's other kernels are portable ones, which ask for far less shared memory. With
  // this kernel among them, DeepSeek-V3's layer took 10 us longer on an H100, though each GEMM alone was
  // quicker.
  const double start = problem.m <= 16 ? 3.85 : 0.85;
  return start + ops::overlapped(ops::memory_time(problem, device) + l2_reads, mainloop) +
         rounds * (1.71 + epilogue);
}

constexpr Config tile(int tokens) { return {.block_m = tokens, .block_n = kBlockN, .stages = kStages}; }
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
