// Linear layers at prefill, where the time is that of the tensor cores.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// x is row-major and the weight is plain or shuffled (gemm_loop.h). Shared memory holds three to six
// stages, and results on their way out (linear_epilogue.h).
//
// One persistent block on each multiprocessor computes tiles of 128 x kWidth; the width is the one that
// wastes least of the last wave. One thread loads, and two warpgroups multiply 64 rows each. Blocks may pair
// up along M, each loading half of the weight tile for both. Every warp sends its own results off by TMA and
// starts the next tile without waiting for them.
#include "gpu/tile_order.h"
#include "hopper/gemm_loop.h"
#include "hopper/kernels.h"
#include "hopper/linear_epilogue.h"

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
  static constexpr int kStages =
      (kSharedLimit - 3072 - kConsumerWarps * kOutBoxes * sizeof(Box<16>)) / sizeof(Buffer);
  Ring<Buffer, kStages> stages;
  Box<16> out[kConsumerWarps][kOutBoxes];
  TileScales<T, kHeight, kWidth> scales;
  Pipeline<kStages> pipeline;
  Pipeline<1> scale_pipeline;
};

struct Parameters {
  TensorMap x, weight, out;
  LinearProblem p;
  int pair;  ///< Blocks in a cluster: 1 or 2
  bool out_by_tma;
};

/// Calls visit(first_m, first_n) for each of the block's tiles.
template <int kWidth, class Visit>
TENON_DEVICE void each_tile(const Parameters& a, Visit visit) {
  const int rows = ceil_div(a.p.m, kHeight * a.pair);
  const int columns = ceil_div(a.p.n, kWidth);
  const int block = static_cast<int>(blockIdx.x);
  for (int64_t index = block / a.pair; index < int64_t{rows} * columns; index += gridDim.x / a.pair) {
    const TilePlace place = banded_tile(index, rows, columns, kBand / a.pair);
    visit((place.row * a.pair + block % a.pair) * kHeight, place.column * kWidth);
  }
}

template <class T, int kWidth>
TENON_DEVICE void produce(const Parameters& a, Shared<T, kWidth>& shared) {
  using Weight = WeightTile<kWidth>;
  uint32_t count = 0;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    for (int step = 0; step < stages_in_k(a.p); ++step, ++count) {
      Barrier& full = shared.pipeline.acquire(count);
      auto& stage = shared.stages[count];
      full.arrive_expecting(sizeof(stage));
      load_box(&stage.x, a.x, operand_corner(first_m, step), full);
      if (a.pair == 2) {
        const int half = static_cast<int>(blockIdx.x % 2);
        load_box_to_pair(Weight::target(stage.weight, half), a.weight,
                         Weight::corner(a.p, first_n, step, half), full);
      } else {
        for (int half = 0; half < 2; ++half) {
          load_box(Weight::target(stage.weight, half), a.weight, Weight::corner(a.p, first_n, step, half),
                   full);
        }
      }
    }
  });
}

template <class T, int kWidth>
TENON_DEVICE void load_scales(const Parameters& a, Shared<T, kWidth>& shared) {
  uint32_t count = 0;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    Barrier& full = shared.scale_pipeline.acquire(count++);
    shared.scales.load(a.p, first_m, first_n);
    wave_sync();
    if (lane() == 0) full.arrive();
  });
}

/// One step's block scales. Unless the width is a multiple of 128, a tile may start inside a block of rows.
template <int kWidth>
struct BlockScales {
  static constexpr bool kWhole = kWidth % ops::kScaleBlock == 0;
  static constexpr int kBlocks = ceil_div(kWidth, ops::kScaleBlock) + (kWhole ? 0 : 1);
  float weights[kBlocks], rows[2];
  int skipped;  ///< Rows of the first block that lie before the tile

  TENON_DEVICE BlockScales(const LinearProblem& p, int own_m, int first_n, int step)
      : skipped(first_n % ops::kScaleBlock) {
    const int k = step * ops::kScaleBlock;
    TENON_UNROLL
    for (int b = 0; b < kBlocks; ++b)
      weights[b] = weight_block_scale(p, smaller(first_n + b * ops::kScaleBlock, p.n - 1), k);
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) rows[i] = x_block_scale(p, own_m + 8 * i, k);
  }

  TENON_DEVICE float operator()(int i, int tile, int /*column*/) const {
    float weight = weights[tile / 16];
    if constexpr (!kWhole) weight = skipped >= 128 - tile % 16 / 2 * 16 ? weights[tile / 16 + 1] : weight;
    return weight * rows[i];
  }
};

template <class T, int kWidth>
TENON_DEVICE void consume(const Parameters& a, Shared<T, kWidth>& shared, int warp) {
  using Layout = Shared<T, kWidth>;
  Multiplier<T, sizeof(shared.stages[0]), Layout::kStages> multiplier{
      activation_operand(shared.stages[0].x, warp / 4 * 64),
      WeightTile<kWidth>::operand(a.p, shared.stages[0].weight, 0), shared.pipeline, a.pair == 2};
  const int steps = stages_in_k(a.p);
  const bool bf16 = sizeof(T) == 2 ? std::is_same_v<T, Bf16> : a.p.out_dtype == DType::BF16;
  Tile sums[kWidth / 8] = {};
  Sender<kWidth / 8, Layout::kOutBoxes> sender(a.out, shared.out[warp]);
  const auto send_midway = [&](int step) {
    if (step == steps / 2) sender.send_kept();
  };
  uint32_t count = 0;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    const int own_m = first_m + 16 * warp + lane_row();
    multiplier.multiply(
        sums, steps, [&](int step) { return BlockScales<kWidth>(a.p, own_m, first_n, step); }, send_midway);
    if (shared.scales.needed(a.p)) {
      shared.scale_pipeline.wait(count);
      shared.scales.apply(sums, warp);
      wave_sync();
      shared.scale_pipeline.release(count++);
    }
    sender.take(sums, bf16);  // On both paths, or the last tile's results would hold registers until here.
    if (a.out_by_tma) {
      sender.send(first_m + 16 * warp, first_n);
    } else {
      write_rows(a.p, sums, shared.out[warp][0], first_m + 16 * warp, first_n);
    }
  });
  sender.send_kept();
  if (lane() == 0) await_stores();
}

template <class T, int kWidth>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    linear_tiled_kernel(const __grid_constant__ Parameters a) {
  auto& shared = shared_memory<Shared<T, kWidth>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(a.x);
    prefetch_map(a.weight);
    shared.pipeline.init(kConsumerWarps * a.pair);
    shared.scale_pipeline.init(kConsumerWarps);
    Barrier::publish_inits();
  }
  cluster_sync();
  await_inputs();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps && lane() == 0) produce(a, shared);
    if (warp == kConsumerWarps + 1 && shared.scales.needed(a.p)) load_scales(a, shared);
  } else {
    claim_registers<232>();
    consume(a, shared, warp);
  }
  cluster_sync();  // The other block may still be releasing this one's stages.
}

struct Shape {
  int width, pair;

  int64_t tiles(const LinearProblem& p) const {
    return int64_t{ceil_div(p.m, kHeight * pair)} * pair * ceil_div(p.n, width);
  }
  /// Waves, times a tile's columns plus what it pays for its loads: less when a pair shares them.
  int64_t cost(const LinearProblem& p, int units) const {
    return ceil_div(tiles(p), units / pair * pair) * (width + (pair == 2 ? 24 : 40));
  }
};

template <class T, int kWidth>
void launch_tiled(const LinearProblem& p, Shape shape, const ops::Launch& where) {
  Parameters a{operand_map(p, p.x, p.m, kHeight), WeightTile<kWidth>::map(p), {}, p, shape.pair, false};
  a.out_by_tma = (sizeof(T) == 2 ? p.out_dtype == p.dtype : p.out_dtype != DType::F32) && p.n % 8 == 0 &&
                 p.out.aligned(2);
  if (a.out_by_tma) a.out = matrix_map(p.out, p.m, p.n, 16);
  const int64_t blocks = smaller<int64_t>(shape.tiles(p), where.device->units / shape.pair * shape.pair);
  launch(linear_tiled_kernel<T, kWidth>, {blocks, 3 * kWarpgroup, sizeof(Shared<T, kWidth>), shape.pair},
         where, a);
}

}  // namespace

void linear_tiled(const LinearProblem& p, const ops::Launch& where) {
  Shape best{256, 2};
  for (const Shape shape : {Shape{256, 1}, {176, 2}, {176, 1}, {128, 2}, {128, 1}}) {
    if (shape.cost(p, where.device->units) < best.cost(p, where.device->units)) best = shape;
  }
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) {
    if (best.width == 256) return launch_tiled<T, 256>(p, best, where);
    if (best.width == 176) return launch_tiled<T, 176>(p, best, where);
    return launch_tiled<T, 128>(p, best, where);
  });
}

}  // namespace tenon::hopper
