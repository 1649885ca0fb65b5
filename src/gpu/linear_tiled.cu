// Linear layers with many rows, on any GPU.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// The weight is plain or shuffled, and rows are aligned (linear_realign.cu). Shared memory (32 KB) holds
// operands in the order that lanes read them, so no access has a bank conflict on either vendor.
//
// A block computes 128 x 128 outputs, 128 bytes of K at a time, and loads the next 128 into registers while
// it multiplies. Its waves form two rows, each 64 outputs high. Blocks are numbered in bands of 8 row tiles,
// so that those running together share operands in L2.
#include "gpu/kernels.h"
#include "gpu/linear_operands.h"
#include "gpu/linear_output.h"
#include "gpu/tile_order.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWave;
constexpr int kSide = 128;
constexpr int kSteps = 2;                   ///< In one pass of the loop
constexpr int kStrips = kSide / kLaneRows;  ///< A strip is the rows that one load of a wave covers.
constexpr int kLoaded = kStrips / kWaves;   ///< Strips of each operand that a wave loads
constexpr int kRowTiles = kSide / 2 / 16;   ///< Of a wave's outputs
constexpr int kColumnTiles = 2 * kStrips / kWaves;

struct Staged {
  Pack x[kLoaded][kSteps];
  Pack weight[kLoaded][kSteps];
};

template <class T>
TENON_DEVICE Staged load_operands(const LinearProblem& p, int first_m, int first_n, int first_k) {
  Staged staged;
  TENON_UNROLL
  for (int i = 0; i < kLoaded; ++i) {
    const int row = (wave_index() * kLoaded + i) * kLaneRows + lane_row();
    const T* x = p.x.row<T>(smaller(first_m + row, p.m - 1));
    const T* weight = static_cast<const T*>(p.weight.data) + p.weight_row(smaller(first_n + row, p.n - 1));
    TENON_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k = first_k + kStep<T> * step + kChunk<T> * lane_quad();
      staged.x[i][step] = load_chunk<false>(x + k, p.k - k, true);
      staged.weight[i][step] =
          load_chunk<false>(weight + int64_t{k / kChunk<T>} * p.weight_chunk_stride(), p.k - k, true);
    }
  }
  return staged;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    linear_tiled_kernel(const LinearProblem p, const TileOrder order) {
  __shared__ Pack x[kSteps][kStrips][kWave];
  __shared__ Pack weight[kSteps][kStrips][kWave];
  const TilePlace place = order.place(static_cast<int>(block_index()));
  const int first_m = place.row * kSide;
  const int first_n = place.column * kSide;
  const int x_strip = wave_index() % 2 * (kStrips / 2);
  const int weight_strip = wave_index() / 2 * kColumnTiles;
  const auto row_of = [&](int i) { return first_m + (x_strip + i) * kLaneRows + lane_row(); };
  await_inputs();

  Tile sums[kRowTiles][kColumnTiles] = {};
  Staged staged = load_operands<T>(p, first_m, first_n, 0);
  for (int k = 0; k < p.k; k += kStep<T> * kSteps) {
    float scales[kRowTiles * kRowsPerLane];  // For fp8, whose pass is one block
    TENON_UNROLL
    for (int i = 0; i < (kTwoLevels<T> ? kRowTiles * kRowsPerLane : 0); ++i) {
      scales[i] = x_block_scale(p, row_of(i), k) * weight_block_scale(p, first_n, k);
    }
    __syncthreads();
    TENON_UNROLL
    for (int i = 0; i < kLoaded * kSteps; ++i) {
      x[i % kSteps][wave_index() * kLoaded + i / kSteps][lane()] = staged.x[i / kSteps][i % kSteps];
      weight[i % kSteps][wave_index() * kLoaded + i / kSteps][lane()] = staged.weight[i / kSteps][i % kSteps];
    }
    __syncthreads();
    staged = load_operands<T>(p, first_m, first_n, k + kStep<T> * kSteps);

    Pack columns[kColumnTiles][kSteps];
    TENON_UNROLL
    for (int c = 0; c < kColumnTiles * kSteps; ++c)
      columns[c / kSteps][c % kSteps] = weight[c % kSteps][weight_strip + c / kSteps][lane()];
    TENON_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      Pack rows[kSteps][kRowsPerLane];
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane * kSteps; ++i)
        rows[i % kSteps][i / kSteps] = x[i % kSteps][x_strip + r * kRowsPerLane + i / kSteps][lane()];
      TENON_UNROLL
      for (int c = 0; c < kColumnTiles; ++c) {
        multiply_block<T>(sums[r][c], rows, columns[c],
                          [&](int i, int /*j*/) { return scales[r * kRowsPerLane + i]; });
      }
    }
  }

  float row_scales[kRowTiles * kRowsPerLane];
  TENON_UNROLL
  for (int i = 0; i < kRowTiles * kRowsPerLane; ++i) row_scales[i] = row_scale<T>(p, row_of(i));
  TENON_UNROLL
  for (int j = 0; j < kColumnTiles * kLaneColumns; ++j) {
    const int c = j / kLaneColumns;
    const int n = first_n + (weight_strip + c) * kLaneRows + kLaneColumns * lane_quad() + j % kLaneColumns;
    const Column<T> column(p, n);
    TENON_UNROLL
    for (int i = 0; i < kRowTiles * kRowsPerLane; ++i) {
      const float sum = sums[i / kRowsPerLane][c].v[i % kRowsPerLane][j % kLaneColumns];
      write_output(p, row_of(i), n, column.result(sum, row_scales[i]));
    }
  }
}

}  // namespace

void linear_tiled(const LinearProblem& p, const ops::Launch& where) {
  const TileOrder order(ceil_div(p.m, kSide), ceil_div(p.n, kSide), 8);
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) {
    launch(linear_tiled_kernel<T>, {order.tiles, kThreads}, where, p, order);
  });
}

}  // namespace tenon::gpu
