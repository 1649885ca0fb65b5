// Linear layers at prefill, where the time is that of the tensor cores.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// x is row-major and the weight is plain or shuffled (gemm_loop.h). Shared memory holds four to six stages,
// and 128 columns of the output on their way out.
//
// One persistent block on each multiprocessor computes tiles of 128 x kWidth; the width is the one that
// wastes least of the last wave. One thread loads, and two warpgroups multiply 64 rows each. Blocks may pair
// up along M, each loading half of the weight tile for both. Every warp sends its own results off by TMA and
// starts the next tile without waiting for them.
#include "gpu/linear_output.h"
#include "gpu/tile_order.h"
#include "hopper/gemm_loop.h"
#include "hopper/kernels.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kHeight = 128;
constexpr int kBand = 16;  ///< Row tiles that are walked together
constexpr int kConsumerWarps = 8;
constexpr int kOutBoxes = 2;  ///< For each of them

template <int kWidth>
struct Shared {
  using Buffer = Stage<kHeight, kWidth>;
  static constexpr int kStages =
      (kSharedLimit - 1024 - kConsumerWarps * kOutBoxes * sizeof(Box<16>)) / sizeof(Buffer);
  Ring<Buffer, kStages> stages;
  Box<16> out[kConsumerWarps][kOutBoxes];
  Pipeline<kStages> pipeline;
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

template <int kWidth>
TENON_DEVICE void produce(const Parameters& a, Shared<kWidth>& shared) {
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

/// Sends a warp's 16 rows off by TMA, in boxes of 64 columns; if the width is no multiple of 64, the last two
/// overlap. The whole GPU finishes its tiles at once, so a box is slow to drain. Rather than wait for one,
/// the warp keeps the columns that do not fit in registers, and sends them from within the next tile's loop.
template <class T, int kTiles>
class Sender {
 public:
  TENON_DEVICE Sender(const Parameters& a, Box<16> (&boxes)[kOutBoxes]) : a_(a), boxes_(boxes) {}

  TENON_DEVICE void send(const Tile (&results)[kTiles], int first_m, int first_n) {
    const bool bf16 = sizeof(T) == 2 ? std::is_same_v<T, Bf16> : a_.p.out_dtype == DType::BF16;
    bf16 ? pack<Bf16>(results) : pack<F16>(results);
    corner_ = {first_n, first_m};
    send_boxes<0, kOutBoxes>();
    keeps_some_ = kBoxes > kOutBoxes;
  }

  TENON_DEVICE void send_kept() {
    if (keeps_some_) send_boxes<kOutBoxes, kBoxes>();
    keeps_some_ = false;
  }

 private:
  static constexpr int kBoxes = ceil_div(kTiles, 8);
  static_assert(kBoxes >= kOutBoxes && kBoxes <= 2 * kOutBoxes);

  static TENON_DEVICE int first_tile(int box) { return smaller(8 * box, kTiles - 8); }

  template <class Out>
  TENON_DEVICE void pack(const Tile (&results)[kTiles]) {
    TENON_UNROLL
    for (int i = 0; i < 4 * kBoxes; ++i) {
      const int tile = first_tile(i / 4) + i % 4 * 2;
      packed_[i / 4][i % 4] = pack_tiles<Out>(results[tile], results[tile + 1]);
    }
  }

  template <int kFirst, int kEnd>
  TENON_DEVICE void send_boxes() {
    if (lane() == 0) await_stores();
    wave_sync();
    TENON_UNROLL
    for (int i = 4 * kFirst; i < 4 * kEnd; ++i)
      store_tiles(boxes_[i / 4 - kFirst], i % 4, packed_[i / 4][i % 4]);
    fence_async_reads();
    wave_sync();
    TENON_UNROLL
    for (int i = kFirst; i < kEnd; ++i) {
      if (lane() == 0) store_box(&boxes_[i - kFirst], a_.out, {corner_.x + 8 * first_tile(i), corner_.y});
    }
  }

  const Parameters& a_;
  Box<16> (&boxes_)[kOutBoxes];
  Corner corner_;
  bool keeps_some_ = false;
  Pack packed_[kBoxes][4];
};

/// For an output that TMA cannot write: 32 columns at a time pass through shared memory, and leave row by
/// row.
template <int kTiles>
TENON_DEVICE void write_rows(const LinearProblem& p, const Tile (&sums)[kTiles], Box<16>& box, int first_m,
                             int first_n) {
  auto& rows = reinterpret_cast<float (&)[16][32]>(box);
  TENON_UNROLL
  for (int first = 0; first < kTiles; first += 4) {
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < 2 * smaller(4, kTiles - first); ++i) {
      const int row = lane_row() + i % 2 * 8;
      const float* pair = sums[first + i / 2].v[i % 2];
      *reinterpret_cast<FloatPair*>(&rows[row][(i / 2 ^ row % 4) * 8 + 2 * lane_quad()]) = {pair[0], pair[1]};
    }
    wave_sync();
    if (lane() >= 8 * (kTiles - first)) continue;
    const int n = first_n + 8 * first + lane();
    TENON_NO_UNROLL
    for (int row = 0; row < 16; ++row) write_output(p, first_m + row, n, rows[row][lane() ^ row % 4 * 8]);
  }
}

/// Turns a warp's sums into results.
template <class T, int kTiles>
TENON_DEVICE void scale_and_add_bias(const LinearProblem& p, Tile (&sums)[kTiles], int own_m, int first_n) {
  if (p.bias == nullptr && (sizeof(T) == 2 || (kTwoLevels<T> && p.block_scales))) return;
  const float scales[2] = {row_scale<T>(p, own_m), row_scale<T>(p, own_m + 8)};
  TENON_UNROLL
  for (int c = 0; c < 2 * kTiles; ++c) {
    const Column<T> column(p, first_n + c / 2 * 8 + 2 * lane_quad() + c % 2);
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) sums[c / 2].v[i][c % 2] = column.result(sums[c / 2].v[i][c % 2], scales[i]);
  }
}

/// An fp8 tile lies within one block of the weight's rows.
struct BlockScales {
  float weight, rows[2];
  TENON_DEVICE float operator()(int i, int /*tile*/, int /*column*/) const { return weight * rows[i]; }
};

template <class T, int kWidth>
TENON_DEVICE void consume(const Parameters& a, Shared<kWidth>& shared, int warp) {
  static_assert(!kTwoLevels<T> || kWidth == ops::kScaleBlock);
  Multiplier<T, sizeof(shared.stages[0]), Shared<kWidth>::kStages> multiplier{
      activation_operand(shared.stages[0].x, warp / 4 * 64),
      WeightTile<kWidth>::operand(a.p, shared.stages[0].weight, 0), shared.pipeline, a.pair == 2};
  const int steps = stages_in_k(a.p);
  Tile sums[kWidth / 8] = {};
  Sender<T, kWidth / 8> sender(a, shared.out[warp]);
  const auto send_midway = [&](int step) {
    if (step == steps / 2) sender.send_kept();
  };
  each_tile<kWidth>(a, [&](int first_m, int first_n) {
    const int own_m = first_m + 16 * warp + lane_row();
    const auto scales = [&](int step) {
      const int k = step * ops::kScaleBlock;
      return BlockScales{weight_block_scale(a.p, first_n, k),
                         {x_block_scale(a.p, own_m, k), x_block_scale(a.p, own_m + 8, k)}};
    };
    multiplier.multiply(sums, steps, scales, send_midway);
    scale_and_add_bias<T>(a.p, sums, own_m, first_n);
    if (a.out_by_tma) {
      sender.send(sums, first_m + 16 * warp, first_n);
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
  auto& shared = shared_memory<Shared<kWidth>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(a.x);
    prefetch_map(a.weight);
    shared.pipeline.init(kConsumerWarps * a.pair);
    Barrier::publish_inits();
  }
  cluster_sync();
  await_inputs();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps && lane() == 0) produce(a, shared);
  } else {
    claim_registers<232>();
    consume<T>(a, shared, warp);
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
  launch(linear_tiled_kernel<T, kWidth>, {blocks, 3 * kWarpgroup, sizeof(Shared<kWidth>), shape.pair}, where,
         a);
}

}  // namespace

void linear_tiled(const LinearProblem& p, const ops::Launch& where) {
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) {
    constexpr int kWidest = kTwoLevels<T> ? 128 : 256;  // Two levels of sums take twice the registers.
    Shape best{kWidest, 2};
    for (const Shape shape : {Shape{256, 1}, {176, 2}, {176, 1}, {128, 2}, {128, 1}}) {
      if (shape.width <= kWidest && shape.cost(p, where.device->units) < best.cost(p, where.device->units))
        best = shape;
    }
    if constexpr (kWidest == 256) {
      if (best.width == 256) return launch_tiled<T, 256>(p, best, where);
      if (best.width == 176) return launch_tiled<T, 176>(p, best, where);
    }
    return launch_tiled<T, 128>(p, best, where);
  });
}

}  // namespace tenon::hopper
