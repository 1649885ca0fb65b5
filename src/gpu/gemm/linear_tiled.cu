// Linear layers with many rows, on any GPU.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem. The weight is plain, shuffled
// or packed, and rows are aligned (realign.cu). Rows past the last of either operand repeat it.
//
// A block computes one tile by the double-buffered mainloop of mainloop.h, and in the epilogue a lane stores
// eight adjacent outputs at a time. Of the three tiles in tile_shape.h, a call gets the one that should
// finish first. Each of AMD's dies (XCDs) takes a run of tiles, in raster groups, so that the blocks which
// share an L2 cache share operands too.
#include "gpu/common/raster.h"
#include "gpu/gemm/mainloop.h"
#include "gpu/gemm/operands.h"
#include "gpu/gemm/realign.h"
#include "ops/gemm/plan.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kRasterGroup = 8;  ///< Tiles along M: those on an XCD's 32 or 38 CUs then form nearly a square

template <class T, class Shape>
union Smem {
  OperandBuffers<Shape> buffers;
  EpilogueScales<T, Shape> factors;
};

/// Writes what there is of out[m, n ... n + 7]. `aligned` promises that rows start on 16 bytes.
TENON_DEVICE void write_eight(const LinearProblem& problem, int m, int n, const Floats& results,
                              bool aligned) {
  const bool wide = aligned && n + 8 <= problem.n;
  if (problem.out_dtype == DType::F32) {
    store(problem.out.row<float>(m) + n, from_floats<float>(results), problem.n - n, wide);
  } else {
    store(problem.out.row<F16>(m) + n, from_floats(problem.out_dtype, results), problem.n - n, wide);
  }
}

template <class W, class Shape, class Row>
TENON_DEVICE auto weight_loader(const LinearProblem& problem, int chunks, Row n_of) {
  if constexpr (kIsPacked<W>) {
    static_assert(Shape::kThreads == 2 * Shape::kBlockN, "two threads share a row");
    return PackedLoader<Operand<W>>(problem.packed, 0, n_of);
  } else {
    return ChunkLoader<Shape::kBlockN, Shape::kThreads, true, Shape::kCopies>(
        chunks, problem.shuffled, [&](int column) {
          return static_cast<const W*>(problem.weight.data) + problem.weight_row(n_of(column));
        });
  }
}

template <class W, bool kBlockScales, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(Shape::kThreads, Shape::kBlocks)
    linear_tiled_kernel(const LinearProblem problem, const XcdOrder dies, const RasterOrder order,
                        const bool aligned_out) {
  using T = Operand<W>;
  auto& smem = large_smem<Smem<T, Shape>>();
  const TileCoord place = order.place(dies.block());
  const int first_m = place.row * Shape::kBlockM;
  const int first_n = place.column * Shape::kBlockN;
  const auto m_of = [&](int row) { return smaller(first_m + row, problem.m - 1); };
  const auto n_of = [&](int column) { return smaller(first_n + column, problem.n - 1); };
  const int chunks = kIsPacked<W> ? ceil_div(problem.k, kChunk<T>) : problem.k / kChunk<T>;
  const ChunkLoader<Shape::kBlockM, Shape::kThreads, false, Shape::kCopies> x(
      chunks, false, [&](int row) { return problem.x.row<T>(m_of(row)); });
  const auto weight = weight_loader<W, Shape>(problem, chunks, n_of);
  grid_dependency_wait();

  const int wave_column = uniform(Shape::wave_column());
  // The branches on this keep ptxas from reading a whole pass's operands at once, which spills.
  const int columns = kWave == 32 ? problem.n - first_n - wave_column : Shape::kWaveN;
  Accumulators<T, Shape> acc;
  if constexpr (kBlockScales) {
    const BlockScales<Shape> scales(
        [&](int row) { return problem.x_scale.address(m_of(row)); }, problem.x_scale.block_stride,
        [&](int column) { return problem.weight_scale.address(n_of(column) / ops::kScaleBlock); },
        problem.weight_scale.block_stride);
    mainloop(acc, smem.buffers, x, weight, scales, ceil_div(chunks, 8), columns);
  } else {
    mainloop(acc, smem.buffers, x, weight, NoBlockScales{}, ceil_div(chunks, 8), columns);
  }

  if (thread_index() < Shape::kBlockM)
    smem.factors.rows[thread_index()] = row_scale<T>(problem, first_m + thread_index());
  if (thread_index() < Shape::kBlockN) {
    smem.factors.columns[thread_index()] = kIsPacked<W> ? packed_column<T>(problem, first_n + thread_index())
                                                        : Column<T>(problem, first_n + thread_index());
  }
  __syncthreads();
  const int own = wave_column + 8 * lane_quad();
  acc.drain(problem.m - first_m, [&](int row, const auto& groups) {
    TENON_UNROLL
    for (int g = 0; g < Shape::kWaveN / 32; ++g)
      write_eight(problem, first_m + row, first_n + own + 32 * g,
                  smem.factors.results(groups[g], row, own + 32 * g), aligned_out);
  });
}

template <class W, bool kBlockScales>
void launch_tiles(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  const RasterOrder order(ceil_div(problem.m, config.block_m), ceil_div(problem.n, config.block_n),
                          kRasterGroup);
  const int64_t out_bytes = size_of(problem.out_dtype);
  using Smallest = std::conditional_t<kIsPacked<W>, MediumTile, SmallTile>;
  using Largest = std::conditional_t<kTakesLargeTile<W> && !kIsPacked<W>, LargeTile, TallTile>;
  with_tile<Smallest, MediumTile, Largest>(config, [&]<class Shape>(Shape /*tag*/) {
    launch_kernel(linear_tiled_kernel<W, kBlockScales, Shape>,
                  {order.tiles, Shape::kThreads, sizeof(Smem<Operand<W>, Shape>)}, launch, problem,
                  XcdOrder(order.tiles, *launch.device), order,
                  problem.out.aligned(out_bytes, 16 / out_bytes));
  });
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  if (problem.packed) {
    return with_16_bit_type(problem.dtype,
                            [&]<class T>(T /*tag*/) { launch_tiles<Packed<T>, false>(problem, launch); });
  }
  if (problem.block_scales) return launch_tiles<Fp8, true>(problem, launch);
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) { launch_tiles<T, false>(problem, launch); });
}

double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const bool fp8 = ops::is_fp8(problem.dtype);
  if (config == LargeTile::kConfig && fp8 && !kTakesLargeTile<Fp8>) return ops::kUnfit;
  const int64_t tiles = int64_t{ceil_div(problem.m, config.block_m)} * ceil_div(problem.n, config.block_n);
  const double tile = (ops::num_k_blocks(problem) + 1) * tile_work(config) * (fp8 ? 60e-6 : 43.4e-6);
  return 2.78 + ops::well_overlapped(ops::memory_time(problem, device), ceil_div(tiles, device.sms) * tile);
}

constexpr Config kConfigs[] = {LargeTile::kConfig, MediumTile::kConfig, SmallTile::kConfig};
const ops::Entry<LinearProblem> kEntry({.name = "gpu.linear_tiled",
                                        .configs = kConfigs,
                                        .cost = with_realigning<cost>,
                                        .scratch = realign_scratch,
                                        .launch = realigned<launch_linear>});

double packed_cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int64_t tiles = int64_t{ceil_div(problem.m, config.block_m)} * ceil_div(problem.n, config.block_n);
  return 3 + ceil_div(tiles, device.sms) * (ops::num_k_blocks(problem) + 1) * tile_work(config) * 38e-6;
}

constexpr Config kPackedConfigs[] = {TallTile::kConfig, MediumTile::kConfig};
const ops::Entry<ops::PackedLinearProblem> kPackedEntry({.name = "gpu.packed_linear_tiled",
                                                         .configs = kPackedConfigs,
                                                         .cost = with_realigning<packed_cost>,
                                                         .scratch = realign_scratch,
                                                         .launch = realigned<launch_linear>});

}  // namespace
}  // namespace tenon::gpu
