// Linear layers with many rows, on any GPU.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem. The weight is plain or shuffled,
// and rows are aligned (linear_realign.cu). Rows past the last of either operand repeat it.
//
// A block computes one tile by the double-buffered loop of tiled/loop.h, and a lane stores eight adjacent
// outputs at a time. Of the three tiles in tiled/shape.h, a call gets the one that should finish first. Each
// die takes a run of tiles, in bands of rows, so that the blocks which share an L2 cache share operands too.
#include "gpu/common/tile_order.h"
#include "gpu/gemm/mainloop.h"
#include "gpu/gemm/operands.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kBandTiles = 8;

template <class T, class Shape>
union Shared {
  OperandBuffers<Shape> buffers;
  TileFactors<T, Shape> factors;
};

/// Writes what there is of out[m, n ... n + 7]. `aligned` promises that rows start on 16 bytes.
TENON_DEVICE void write_eight(const LinearProblem& p, int m, int n, const Floats& results, bool aligned) {
  const bool wide = aligned && n + 8 <= p.n;
  if (p.out_dtype == DType::F32) {
    store(p.out.row<float>(m) + n, from_floats<float>(results), p.n - n, wide);
  } else {
    store(p.out.row<F16>(m) + n, from_floats(p.out_dtype, results), p.n - n, wide);
  }
}

template <class T, bool kBlockScales, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(Shape::kThreads, Shape::kBlocks)
    linear_tiled_kernel(const LinearProblem p, const DieOrder dies, const TileOrder order,
                        const bool aligned_out) {
  auto& shared = large_shared<Shared<T, Shape>>();
  const TilePlace place = order.place(dies.block());
  const int first_m = place.row * Shape::kHeight;
  const int first_n = place.column * Shape::kWidth;
  const auto m_of = [&](int row) { return smaller(first_m + row, p.m - 1); };
  const auto n_of = [&](int column) { return smaller(first_n + column, p.n - 1); };
  const int chunks = p.k / kChunk<T>;
  const ChunkLoader<Shape::kHeight, Shape::kThreads, false> x(chunks, false,
                                                              [&](int row) { return p.x.row<T>(m_of(row)); });
  const ChunkLoader<Shape::kWidth, Shape::kThreads, true> weight(chunks, p.shuffled, [&](int column) {
    return static_cast<const T*>(p.weight.data) + p.weight_row(n_of(column));
  });
  await_inputs();

  WaveSums<T, Shape> sums;
  if constexpr (kBlockScales) {
    const BlockScales<Shape> scales(
        [&](int row) { return p.x_scale.address(m_of(row)); }, p.x_scale.block_stride,
        [&](int column) { return p.weight_scale.address(n_of(column) / ops::kScaleBlock); },
        p.weight_scale.block_stride);
    multiply_tile(sums, shared.buffers, x, weight, scales, ceil_div(chunks, 8),
                  kWave == 32 ? p.n - first_n - uniform(Shape::wave_column()) : Shape::kWaveWidth);
  } else {
    multiply_tile(sums, shared.buffers, x, weight, NoBlockScales{}, ceil_div(chunks, 8));
  }

  if (thread_index() < Shape::kHeight)
    shared.factors.rows[thread_index()] = row_scale<T>(p, first_m + thread_index());
  if (thread_index() < Shape::kWidth) shared.factors.columns[thread_index()] = {p, first_n + thread_index()};
  __syncthreads();
  const int own_n = first_n + Shape::wave_column() + 8 * lane_quad();
  sums.drain(p.m - first_m, [&](int row, const auto& groups) {
    TENON_UNROLL
    for (int g = 0; g < Shape::kWaveWidth / 32; ++g)
      write_eight(p, first_m + row, own_n + 32 * g, shared.factors.results(groups[g], row, g), aligned_out);
  });
}

/// In proportion to the time that the busiest unit takes. A smaller tile moves more operand bytes for each
/// product, which is counted as 1.5 times the products themselves for 64 x 64, and a quarter of that for
/// 256 x 256.
template <class Shape>
int64_t cost(const LinearProblem& p, const ops::DeviceInfo& device) {
  const int64_t tiles = int64_t{ceil_div(p.m, Shape::kHeight)} * ceil_div(p.n, Shape::kWidth);
  return ceil_div(tiles, device.units) *
         (Shape::kHeight * Shape::kWidth + 48 * (Shape::kHeight + Shape::kWidth));
}

template <class T, bool kBlockScales, class Shape>
void launch_tiles(const LinearProblem& p, const ops::Launch& where) {
  const TileOrder order(ceil_div(p.m, Shape::kHeight), ceil_div(p.n, Shape::kWidth), kBandTiles);
  const int64_t out_bytes = size_of(p.out_dtype);
  launch(linear_tiled_kernel<T, kBlockScales, Shape>,
         {order.tiles, Shape::kThreads, sizeof(Shared<T, Shape>)}, where, p,
         DieOrder(order.tiles, *where.device), order, p.out.aligned(out_bytes, 16 / out_bytes));
}

template <class T, bool kBlockScales>
void launch_best(const LinearProblem& p, const ops::Launch& where) {
  const int64_t small = cost<SmallTile>(p, *where.device);
  const int64_t medium = cost<MediumTile>(p, *where.device);
  if constexpr (kTakesLargeTile<T>) {
    if (cost<LargeTile>(p, *where.device) <= smaller(small, medium))
      return launch_tiles<T, kBlockScales, LargeTile>(p, where);
  }
  if (medium <= small) return launch_tiles<T, kBlockScales, MediumTile>(p, where);
  launch_tiles<T, kBlockScales, SmallTile>(p, where);
}

}  // namespace

void linear_tiled(const LinearProblem& p, const ops::Launch& where) {
  if (p.block_scales) return launch_best<Fp8, true>(p, where);
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) { launch_best<T, false>(p, where); });
}

}  // namespace tenon::gpu
