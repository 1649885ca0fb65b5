// Linear layers at prefill, where the time is that of the tensor cores.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// x is row-major and the weight is plain or shuffled (gemm_loop.h). Shared memory holds three to six
// stages, and results on their way out (linear_results.h).
//
// One persistent block on each multiprocessor computes tiles of 128 x kWidth; the width is the one that
// wastes least of the last wave. One warp loads the operands, two others the scales, and two warpgroups
// multiply 64 rows each. Blocks may pair up along M, each loading half of the weight tile for both. Every
// warp sends its own results off, by TMA if they are 16-bit and aligned, and starts the next tile.
#include "gpu/common/tile_order.h"
#include "hopper/gemm/epilogue.h"
#include "hopper/gemm/mainloop.h"
#include "hopper/gemm/tile_scales.h"
#include "hopper/kernels.h"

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
  using Scales = StageScales<kTwoLevels<T> ? kHeight : 1>;
  static constexpr int kStages = (kSharedLimit - kConsumerWarps * kOutBoxes * sizeof(Box<16>) -
                                  sizeof(TileScales<T, kHeight, kWidth>) - sizeof(Pipeline<1>)) /
                                 (sizeof(Buffer) + sizeof(Scales) + sizeof(Pipeline<1>));
  Ring<Buffer, kStages> stages;
  Box<16> out[kConsumerWarps][kOutBoxes];
  Ring<Scales, kStages> block_scales;
  TileScales<T, kHeight, kWidth> scales;
  Pipeline<kStages> pipeline;
  Pipeline<1> scale_pipeline;
};

// The fourth stage only just fits.
static_assert(Shared<Bf16, 256>::kStages == 4);

struct Parameters {
  TokenMaps x;
  TensorMap weight, out;
  LinearProblem p;
  TileOrder order;  ///< Of a cluster's tiles
  int steps;
  int paired;  ///< 1 if a cluster has two blocks, else 0
  bool out_in_boxes;
};

/// Calls visit(first_m, first_n) for each of the block's tiles.
template <int kWidth, class Visit>
TENON_DEVICE void each_tile(const Parameters& a, Visit visit) {
  const int block = static_cast<int>(blockIdx.x);
  for (int index = block >> a.paired; index < a.order.tiles;
       index += static_cast<int>(gridDim.x >> a.paired)) {
    const TilePlace place = a.order.place(index);
    visit(((place.row << a.paired) + (block & a.paired)) * kHeight, place.column * kWidth);
  }
}

/// For one warp.
template <class T, int kWidth>
TENON_DEVICE void produce(const Parameters& a, Shared<T, kWidth>& shared) {
  const int half = static_cast<int>(blockIdx.x) & a.paired;
  const bool read_once = kWidth == 128 && a.p.m <= kHeight << a.paired;  // Wider tiles lose by the hint.
  Slot<Shared<T, kWidth>::kStages> slot;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    WeightWalk weight(a.p.shuffled, first_n + (a.p.shuffled ? 0 : half * kWidth / 2), 0);
    weight.corner.w += half * weight.w_step / 2;
    const TokenLoader<kHeight> x(a.x, a.p.m, first_m);
    TENON_NO_UNROLL
    for (int step = 0; step < a.steps; ++step, slot.advance(), weight.advance()) {
      Barrier& full = shared.pipeline.acquire(slot);
      auto& stage = shared.stages[slot];
      if (elect()) {
        full.arrive_expecting(sizeof(stage.weight) + x.bytes());
        x.load(stage.x, step, full);
        if (a.paired != 0) {
          load_box_to_pair(stage.weight.pieces[half * kWidth / 2], a.weight, weight.corner, full, read_once);
        } else {
          load_box(&stage.weight, a.weight, weight.corner, full, read_once);
        }
      }
    }
  });
}

/// For a warp of its own: one warp would take nearly as long over both loops as the tensor cores over a
/// stage.
template <class T, int kWidth>
TENON_DEVICE void load_block_scales(const Parameters& a, Shared<T, kWidth>& shared) {
  Slot<Shared<T, kWidth>::kStages> slot;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    ScaleLoader<kHeight> scales(a.p, first_m, first_n, 0);
    TENON_NO_UNROLL
    for (int step = 0; step < a.steps; ++step, slot.advance())
      scales.load(shared.block_scales[slot], shared.pipeline.acquire(slot));
  });
}

template <class T, int kWidth>
TENON_DEVICE void load_scales(const Parameters& a, Shared<T, kWidth>& shared) {
  uint32_t count = 0;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    Barrier& full = shared.scale_pipeline.acquire(count++);
    shared.scales.load(a.p, first_m, first_n, lane(), kWave);
    full.arrive();
  });
}

template <class T, int kWidth>
TENON_DEVICE void consume(const Parameters& a, Shared<T, kWidth>& shared, int warp) {
  using Layout = Shared<T, kWidth>;
  Multiplier<T, sizeof(shared.stages[0]), Layout::kStages, Filling::Clustered> multiplier{
      activation_operand(shared.stages[0].x, warp / 4 * 64),
      weight_operand(a.p.shuffled, shared.stages[0].weight, 0), shared.pipeline, a.p.block_scales,
      1 + a.paired};
  Tile sums[kWidth / 8] = {};
  Sender<kWidth / 8, Layout::kOutBoxes> sender(a.p, a.out_in_boxes ? &a.out : nullptr, shared.out[warp]);
  uint32_t count = 0;
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    RowScales<kWidth> scale(first_n);
    multiplier.multiply(sums, a.steps, scale, [&](int step) {
      if constexpr (kTwoLevels<T>) {
        if (a.p.block_scales) scale.read(shared.block_scales[multiplier.slot], 16 * warp);
      } else if (step == a.steps / 2) {
        sender.send_kept();
      }
    });
    if (shared.scales.needed(a.p)) {
      shared.scale_pipeline.wait(count);
      shared.scales.apply(sums, warp);
      shared.scale_pipeline.release_lanes(count++);
    }
    sender.take(sums);  // On both paths, or the last tile's results would hold registers until here.
    if (a.p.out_dtype != DType::F32) {
      sender.send(first_m + 16 * warp, first_n);
    } else {
      write_floats(a.p, sums, shared.out[warp][0], first_m + 16 * warp, first_n);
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
    for (const TensorMap& map : a.x.last_and_whole) prefetch_map(map);
    prefetch_map(a.weight);
    init_stages(shared.pipeline, kConsumerWarps, a.p.block_scales, 1, 1 + a.paired);
    shared.scale_pipeline.init(kConsumerWarps * kWave, kWave);
    Barrier::publish_inits();
  }
  cluster_sync();
  await_inputs();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps) produce(a, shared);
    if (warp == kConsumerWarps + 1 && shared.scales.needed(a.p)) load_scales(a, shared);
    if constexpr (kTwoLevels<T>) {
      if (warp == kConsumerWarps + 2 && a.p.block_scales) load_block_scales(a, shared);
    }
  } else {
    claim_registers<232>();
    consume(a, shared, warp);
  }
  cluster_meet();  // The other block may still be releasing this one's stages.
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
  const TileOrder order(ceil_div(p.m, kHeight * shape.pair), ceil_div(p.n, kWidth), kBand / shape.pair);
  Parameters a{TokenMaps(p, kHeight),
               weight_map(p, kWidth, shape.pair),
               {},
               p,
               order,
               stages_in_k(p),
               shape.pair - 1,
               false};
  a.out_in_boxes = p.out_dtype != DType::F32 && p.n % 8 == 0 && p.out.aligned(2);
  if (a.out_in_boxes) a.out = matrix_map(p.out, p.m, p.n, 16);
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
