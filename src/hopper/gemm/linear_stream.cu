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
#include "hopper/gemm/mainloop.h"
#include "hopper/gemm/tile_scales.h"
#include "hopper/kernels.h"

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
  LinearProblem p;
  int steps;
  ops::Divisor splits;  ///< Blocks in a cluster; no more than K has stages
  ops::Divisor token_tiles;
};

/// A block's share of the product.
struct Part {
  int rank, first_m, first_n, first_step, steps;

  TENON_DEVICE Part(const Parameters& a, int tokens) {
    const int tile = a.splits.divide(static_cast<int>(blockIdx.x));
    const int column = a.token_tiles.divide(tile);
    rank = static_cast<int>(blockIdx.x) - tile * a.splits.value;
    first_m = (tile - column * a.token_tiles.value) * tokens;
    first_n = column * kRows;
    first_step = a.splits.divide(a.steps * rank);
    steps = a.splits.divide(a.steps * (rank + 1)) - first_step;
  }
};

/// For one warp.
template <class T, int kTokens>
TENON_DEVICE void produce(const Parameters& a, const Part& part, Shared<T, kTokens>& shared) {
  WeightWalk weight(a.p.shuffled, part.first_n, part.first_step);
  const TokenLoader<kTokens> x(a.x, a.p.m, part.first_m);
  if (lane() == 0) x.prefetch();
  Slot<kStages> slot;
  await_inputs();
  TENON_NO_UNROLL
  for (int step = 0; step < part.steps; ++step, slot.advance(), weight.advance()) {
    Barrier& full = shared.pipeline.acquire(slot);
    auto& stage = shared.stages[slot];
    if (elect()) {
      full.arrive_expecting(sizeof(stage.weight) + x.bytes());
      load_box(&stage.weight, a.weight, weight.corner, full, a.token_tiles.value == 1);
      x.load(stage.x, part.first_step + step, full);
    }
  }
}

/// For one warp.
template <class T, int kTokens>
TENON_DEVICE void load_block_scales(const Parameters& a, const Part& part, Shared<T, kTokens>& shared) {
  ScaleLoader<kTokens> scales(a.p, part.first_m, part.first_n, part.first_step);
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
TENON_DEVICE void consume(const Parameters& a, const Part& part, Shared<T, kTokens>& shared, int warp) {
  Multiplier<T, sizeof(shared.stages[0]), kStages> multiplier{
      weight_operand(a.p.shuffled, shared.stages[0].weight, warp / 4 * 64),
      activation_operand(shared.stages[0].x, 0), shared.pipeline, a.p.block_scales};
  Tile sums[kTokens / 8] = {};
  ColumnScales<kTokens> scale;
  multiplier.multiply(sums, part.steps, scale, [&](int /*step*/) {
    if (kTwoLevels<T>) scale.read(shared.scales[multiplier.slot], a.p.block_scales);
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
TENON_DEVICE void add_up_and_write(const Parameters& a, const Part& part, const Shared<T, kTokens>& shared,
                                   int warp) {
  const int n = part.first_n + 4 * lane();
  const int splits = a.splits.value;
  const int tokens = smaller(kTokens, a.p.m - part.first_m);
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
    write_four_outputs(a.p, part.first_m + token, n, sum.v);
  }
}

template <class T, int kTokens>
__global__ void __launch_bounds__(kThreads, 1) linear_stream_kernel(const __grid_constant__ Parameters a) {
  auto& shared = shared_memory<Shared<T, kTokens>>();
  const Part part(a, kTokens);
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(a.weight);
    init_stages(shared.pipeline, kConsumerWarps, a.p.block_scales);
    Barrier::publish_inits();
  }
  __syncthreads();
  if (warp == kConsumerWarps) {
    produce<T>(a, part, shared);
  } else if (warp > kConsumerWarps) {
    if (kTwoLevels<T> && a.p.block_scales) load_block_scales<T>(a, part, shared);
  } else {
    await_inputs();
    shared.results.load(a.p, part.first_m, part.first_n, thread_index(), kConsumerWarps * kWave);
    consume<T>(a, part, shared, warp);
  }
  cluster_sync();
  if (warp < kConsumerWarps) add_up_and_write<T>(a, part, shared, warp);
  cluster_meet();  // The other blocks may still be reading this one's sums.
}

/// The most splits at which all clusters run at once. A cluster lies within one group of multiprocessors, so
/// clusters of more than two leave some unused. How many varies from card to card, but a result must not.
int splits_for(int64_t tiles, int steps, int units) {
  for (const int splits : {kMaxSplits, 6, 4, 3, 2}) {
    if (tiles * splits <= (splits == 2 ? units : 6 * units / 7) && steps >= 2 * splits) return splits;
  }
  return 1;
}

template <class T, int kTokens>
void launch_stream(const LinearProblem& p, const ops::Launch& where) {
  const int64_t tiles = int64_t{ceil_div(p.m, kTokens)} * ceil_div(p.n, kRows);
  const int splits = splits_for(tiles, stages_in_k(p), where.device->units);
  const Parameters a{TokenMaps(p, kTokens), weight_map(p, kRows, 1), p,
                     stages_in_k(p),        ops::Divisor(splits),    ops::Divisor(ceil_div(p.m, kTokens))};
  launch(linear_stream_kernel<T, kTokens>, {tiles * splits, kThreads, sizeof(Shared<T, kTokens>), splits},
         where, a);
}

}  // namespace

void linear_stream(const LinearProblem& p, const ops::Launch& where) {
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) {
    if (p.m <= 32) return launch_stream<T, 32>(p, where);
    // Adding up the splits takes time in proportion to a tile's tokens, which counts when tiles are few.
    const bool few_tiles = 10 * int64_t{ceil_div(p.m, 128)} * ceil_div(p.n, kRows) <= where.device->units;
    if (p.m <= 64 || few_tiles) return launch_stream<T, 64>(p, where);
    return launch_stream<T, kTwoLevels<T> ? 64 : 128>(p, where);
  });
}

}  // namespace tenon::hopper
