// Linear layers at decode, where the time is that of reading the weights once.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]      for at most kTokens rows of x
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// The weight is plain or shuffled. Either way a lane's 16-byte load is already its share of a matrix operand,
// so weights go from memory to the matrix cores without passing through shared memory.
//
// A block owns kRowTiles * 16 rows of the weight. Its waves take turns along K, each with 4 KB of weights in
// flight, and at the end add their sums through shared memory in a fixed order. Before it waits for the
// kernel ahead of it, a block asks L2 for its first weights, so that memory does not idle between layers.
#include "gpu/kernels.h"
#include "gpu/linear_operands.h"
#include "gpu/linear_output.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWave;
constexpr int kSlab = 16;  ///< Tokens added up at a time

template <class T, int kRowTiles, int kTokens, bool kAligned>
struct Stream {
  static constexpr int kRows = 16 * kRowTiles;
  static constexpr int kTokenTiles = kTokens / kLaneRows;
  /// A wave's turn is this many steps along K.
  static constexpr int kSteps = 4 / kRowTiles;
  static constexpr int kTurn = kStep<T> * kSteps;

  const LinearProblem& p;
  const int first_row;
  Tile sums[kRowTiles][kTokenTiles] = {};

  TENON_DEVICE const T* weight_at(int row, int k) const {
    return static_cast<const T*>(p.weight.data) + p.weight_row(smaller(first_row + row, p.n - 1)) +
           int64_t{k / kChunk<T>} * p.weight_chunk_stride();
  }

  TENON_DEVICE void prefetch_first_turns() const {
    const int columns = smaller(kWaves * kTurn, p.k);
    for (int line = thread_index(); line < kRows * (columns / (8 * kChunk<T>)); line += kThreads) {
      // A 128-byte line is eight chunks of one row, or if shuffled, one chunk of eight rows.
      const int row = line % kRows;
      const int k = line / kRows * 8 * kChunk<T>;
      prefetch(p.shuffled ? weight_at(row & ~7, k + row % 8 * kChunk<T>) : weight_at(row, k));
    }
  }

  struct Turn {
    Pack weights[kSteps][kRowTiles][kRowsPerLane];
    Pack tokens[kSteps][kTokenTiles];
    // For fp8; two steps share a block.
    float weight_scales[(kSteps + 1) / 2];
    float token_scales[(kSteps + 1) / 2][kTokenTiles][kLaneColumns];
  };

  /// A turn past the end of K is zeros, and reads nothing.
  TENON_DEVICE void load_turn(Turn& turn, int first_k) const {
    if (!kAligned && first_k > 0 && first_k + kTurn + kChunk<T> <= p.k) {
      fill(turn, first_k,
           [](const T* source, int /*count*/, bool /*once*/) { return load_inner_chunk(source); });
    } else {
      fill(turn, first_k, [](const T* source, int count, bool once) {
        return once ? load_chunk<true>(source, count, kAligned) : load_chunk<false>(source, count, kAligned);
      });
    }
  }

  template <class Read>
  TENON_DEVICE void fill(Turn& turn, int first_k, Read read) const {
    TENON_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k = first_k + kStep<T> * step + kChunk<T> * lane_quad();
      TENON_UNROLL
      for (int i = 0; i < kRowTiles * kRowsPerLane; ++i) {
        turn.weights[step][i / kRowsPerLane][i % kRowsPerLane] =
            read(weight_at(i * kLaneRows + lane_row(), k), p.k - k, true);
      }
      TENON_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) {
        const int m = t * kLaneRows + lane_row();
        turn.tokens[step][t] = read(p.x.row<T>(smaller(m, p.m - 1)) + k, m < p.m ? p.k - k : 0, false);
      }
      if (!kTwoLevels<T> || step % 2 != 0) continue;
      const int block_k = first_k + kStep<T> * step;
      turn.weight_scales[step / 2] = weight_block_scale(p, first_row, block_k);
      TENON_UNROLL
      for (int c = 0; c < kTokenTiles * kLaneColumns; ++c) {
        const int m = c / kLaneColumns * kLaneRows + kLaneColumns * lane_quad() + c % kLaneColumns;
        turn.token_scales[step / 2][c / kLaneColumns][c % kLaneColumns] = x_block_scale(p, m, block_k);
      }
    }
  }

  TENON_DEVICE void multiply(const Turn& turn) {
    TENON_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      TENON_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        TENON_UNROLL
        for (int t = 0; t < kTokenTiles; ++t) {
          multiply_step<T>(sums[r][t], turn.weights[step][r], turn.tokens[step][t], [&](int /*i*/, int j) {
            return turn.weight_scales[step / 2] * turn.token_scales[step / 2][t][j];
          });
        }
      }
    }
  }

  TENON_DEVICE void add_up_and_write() const {
    __shared__ float partials[kWaves][kSlab][kRows + 4];
    TENON_UNROLL
    for (int slab = 0; slab < kTokens; slab += kSlab) {
      if (slab > 0) __syncthreads();
      TENON_UNROLL
      for (int t = 0; t < kSlab / kLaneRows; ++t) {
        TENON_UNROLL
        for (int i = 0; i < kRowTiles * kRowsPerLane; ++i) {
          TENON_UNROLL
          for (int j = 0; j < kLaneColumns; ++j) {
            partials[wave_index()][t * kLaneRows + kLaneColumns * lane_quad() + j]
                    [i * kLaneRows + lane_row()] =
                        sums[i / kRowsPerLane][slab / kLaneRows + t].v[i % kRowsPerLane][j];
          }
        }
      }
      __syncthreads();
      for (int i = thread_index(); i < smaller(kSlab, p.m - slab) * kRows; i += kThreads) {
        const int m = slab + i / kRows;
        const int n = first_row + i % kRows;
        float sum = 0;
        TENON_UNROLL
        for (int wave = 0; wave < kWaves; ++wave)
          sum = add_sums<T>(sum, partials[wave][i / kRows][i % kRows]);
        write_output(p, m, n, Column<T>(p, n).result(sum, row_scale<T>(p, m)));
      }
    }
  }
};

template <class T, int kRowTiles, int kTokens, bool kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kTokens <= 32 && !kTwoLevels<T> ? 2 : 1)
    linear_stream_kernel(const LinearProblem p, const int early_blocks) {
  using Work = Stream<T, kRowTiles, kTokens, kAligned>;
  Work work{p, static_cast<int>(block_index()) * Work::kRows};
  if (block_index() < early_blocks) work.prefetch_first_turns();
  await_inputs();
  typename Work::Turn turn;
  const int first_k = uniform(wave_index()) * Work::kTurn;
  work.load_turn(turn, first_k);
  for (int k = first_k; k < p.k; k += kWaves * Work::kTurn) {
    work.multiply(turn);
    work.load_turn(turn, k + kWaves * Work::kTurn);
  }
  work.add_up_and_write();
}

template <class T, int kRowTiles, int kTokens, bool kAligned>
void launch_stream(const LinearProblem& p, const ops::Launch& where) {
  launch(linear_stream_kernel<T, kRowTiles, kTokens, kAligned>, {ceil_div(p.n, 16 * kRowTiles), kThreads},
         where, p, 2 * where.device->units);
}

}  // namespace

void linear_stream(const LinearProblem& p, const ops::Launch& where) {
  with_operand_type(p.dtype, [&]<class T>(T /*tag*/) {
    if (!p.aligned()) return launch_stream<T, 2, 16, false>(p, where);
    if (p.m > 32) return launch_stream<T, 2, 64, true>(p, where);
    if (p.m > 16) return launch_stream<T, 2, 32, true>(p, where);
    // More rows a block share each load of x, as long as most of the GPU still has a block.
    const int tiles_per_unit = 4 * ceil_div(p.n, 16) / (3 * where.device->units);
    if (tiles_per_unit >= 4) return launch_stream<T, 4, 16, true>(p, where);
    if (tiles_per_unit >= 2) return launch_stream<T, 2, 16, true>(p, where);
    return launch_stream<T, 1, 16, true>(p, where);
  });
}

}  // namespace tenon::gpu
