// Linear layers for a batch of decodes, where the time is still that of reading the weights.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// They swap roles: 128 rows of the weight take wgmma's fixed side, and kTokens rows of x its narrow
// one. Stages fill less than half of shared memory, so that two blocks fit, or one beside the next kernel's.
//
// One thread loads and two warpgroups multiply. When tiles are too few to fill the GPU, the blocks of a
// cluster split K, then add their sums in a fixed order through each other's shared memory: no workspace, no
// atomics.
#include "gpu/linear_output.h"
#include "hopper/gemm_loop.h"
#include "hopper/kernels.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kRows = 128;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = (kConsumerWarps + 1) * kWave;
constexpr int kMaxSplits = 8;
constexpr int kEarlySteps = 4;  ///< Stages of weights that a block asks L2 for while it waits
using Weight = WeightTile<kRows>;

template <int kTokens>
struct Shared {
  using Buffer = Stage<kTokens, kRows>;
  static constexpr int kStages = 110 * 1024 / sizeof(Buffer);
  union {
    Ring<Buffer, kStages> stages;
    float sums[kTokens][kRows + 4];
  };
  Pipeline<kStages> pipeline;
};

struct Parameters {
  TensorMap x, weight;
  LinearProblem p;
  int splits;        ///< Blocks in a cluster; no more than K has stages
  int early_blocks;  ///< Those that may start before the kernel ahead has ended
};

/// A block's share of the product.
struct Part {
  int rank, first_m, first_n, first_step, steps;

  TENON_DEVICE Part(const Parameters& a, int tokens) : rank(static_cast<int>(blockIdx.x) % a.splits) {
    const int tile = static_cast<int>(blockIdx.x) / a.splits;
    const int token_tiles = ceil_div(a.p.m, tokens);
    const int all_steps = stages_in_k(a.p);
    first_m = tile % token_tiles * tokens;
    first_n = tile / token_tiles * kRows;
    first_step = all_steps * rank / a.splits;
    steps = all_steps * (rank + 1) / a.splits - first_step;
  }
};

template <int kTokens>
TENON_DEVICE void produce(const Parameters& a, const Part& part, Shared<kTokens>& shared) {
  for (int step = 0; step < part.steps; ++step) {
    Barrier& full = shared.pipeline.acquire(step);
    auto& stage = shared.stages[step];
    full.arrive_expecting(sizeof(stage));
    for (int half = 0; half < 2; ++half) {
      load_box(Weight::target(stage.weight, half), a.weight,
               Weight::corner(a.p, part.first_n, part.first_step + step, half), full);
    }
    load_box(&stage.x, a.x, operand_corner(part.first_m, part.first_step + step), full);
  }
}

/// A block's rows of the weight share one scale.
template <int kTokens>
struct BlockScales {
  float weight, tokens[kTokens / 4];

  TENON_DEVICE BlockScales(const LinearProblem& p, const Part& part, int step) {
    const int k = (part.first_step + step) * ops::kScaleBlock;
    weight = weight_block_scale(p, part.first_n, k);
    TENON_UNROLL
    for (int c = 0; c < kTokens / 4; ++c)
      tokens[c] = x_block_scale(p, part.first_m + c / 2 * 8 + 2 * lane_quad() + c % 2, k);
  }
  TENON_DEVICE float operator()(int /*row*/, int tile, int column) const {
    return weight * tokens[2 * tile + column];
  }
};

template <class T, int kTokens>
TENON_DEVICE void consume(const Parameters& a, const Part& part, Shared<kTokens>& shared, int warp) {
  Multiplier<T, sizeof(shared.stages[0]), Shared<kTokens>::kStages> multiplier{
      Weight::operand(a.p, shared.stages[0].weight, warp / 4 * 64), activation_operand(shared.stages[0].x, 0),
      shared.pipeline, false};
  Tile sums[kTokens / 8] = {};
  multiplier.multiply(
      sums, part.steps, [&](int step) { return BlockScales<kTokens>(a.p, part, step); }, [](int /*step*/) {});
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

/// The cluster's warps take the tokens in turn, each lane four outputs.
template <class T, int kTokens>
TENON_DEVICE void add_up_and_write(const Parameters& a, const Part& part, const Shared<kTokens>& shared,
                                   int warp) {
  const int n = part.first_n + 4 * lane();
  const Column<T> columns[4] = {{a.p, n}, {a.p, n + 1}, {a.p, n + 2}, {a.p, n + 3}};
  const int tokens = smaller(kTokens, a.p.m - part.first_m);
  for (int token = warp * a.splits + part.rank; token < tokens; token += kThreads / kWave * a.splits) {
    Four parts[kMaxSplits] = {};
    TENON_UNROLL
    for (int rank = 0; rank < kMaxSplits; ++rank) {
      if (rank < a.splits) parts[rank] = load_from_block(&shared.sums[token][4 * lane()], rank);
    }
    Four sum = {};
    TENON_UNROLL
    for (int i = 0; i < 4 * kMaxSplits; ++i) sum.v[i % 4] = add_sums<T>(sum.v[i % 4], parts[i / 4].v[i % 4]);
    const float scale = row_scale<T>(a.p, part.first_m + token);
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) sum.v[e] = columns[e].result(sum.v[e], scale);
    write_four_outputs(a.p, part.first_m + token, n, sum.v);
  }
}

template <class T, int kTokens>
__global__ void __launch_bounds__(kThreads, kTwoLevels<T>&& kTokens > 32 ? 1 : 2)
    linear_stream_kernel(const __grid_constant__ Parameters a) {
  auto& shared = shared_memory<Shared<kTokens>>();
  const Part part(a, kTokens);
  const int warp = uniform(wave_index());
  const bool loader = warp == kConsumerWarps && lane() == 0;
  if (loader) {
    prefetch_map(a.x);
    shared.pipeline.init(kConsumerWarps);
    Barrier::publish_inits();
    for (int i = 0; i < 2 * smaller(kEarlySteps, part.steps) && block_index() < a.early_blocks; ++i) {
      prefetch_box(a.weight, Weight::corner(a.p, part.first_n, part.first_step + i / 2, i % 2));
    }
  }
  __syncthreads();
  await_inputs();
  if (loader) produce(a, part, shared);
  if (warp < kConsumerWarps) consume<T>(a, part, shared, warp);
  cluster_sync();
  add_up_and_write<T>(a, part, shared, warp);
  cluster_sync();  // The other blocks may still be reading this one's sums.
}

template <class T, int kTokens>
void launch_stream(const LinearProblem& p, const ops::Launch& where) {
  const int units = where.device->units;
  const int64_t tiles = int64_t{ceil_div(p.m, kTokens)} * ceil_div(p.n, kRows);
  int splits = 1;
  while (splits < kMaxSplits && 4 * tiles * splits < 3 * units && stages_in_k(p) >= 4 * splits) splits *= 2;
  const Parameters a{operand_map(p, p.x, p.m, kTokens), Weight::map(p), p, splits, 2 * units};
  launch(linear_stream_kernel<T, kTokens>, {tiles * splits, kThreads, sizeof(Shared<kTokens>), splits}, where,
         a);
}

}  // namespace

void linear_stream(const LinearProblem& p, const ops::Launch& where) {
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) {
    if (p.m <= 16) return launch_stream<T, 16>(p, where);
    if (p.m <= 32) return launch_stream<T, 32>(p, where);
    if (p.m <= 64) return launch_stream<T, 64>(p, where);
    return launch_stream<T, kTwoLevels<T> ? 64 : 128>(p, where);
  });
}

}  // namespace tenon::hopper
