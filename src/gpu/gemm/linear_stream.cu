// Linear layers at decode, where the time is that of reading the weights once.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]      for at most kTokens rows of x
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// The weight is plain or shuffled. Either way a lane's 16-byte load is already its share of a matrix operand,
// so weights go from memory to the matrix cores without passing through shared memory.
// Rows that are not aligned are cut from aligned loads (unaligned.h).
//
// A block owns kRowTiles * 16 rows of the weight. Its waves take turns along K, each with 4 KB of weights in
// flight, and at the end add their sums through shared memory in a fixed order. Before it waits for the
// kernel ahead of it, a block asks L2 for its first weights, so that memory does not idle between layers.
#include "core/cost.h"
#include "gpu/common/unaligned.h"
#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/operands.h"
#include "gpu/gemm/realign.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;

struct Schedule {
  int early_blocks;              ///< Those that may start before the kernel ahead has ended
  bool x_framed, weight_framed;  ///< See `is_framed`.
};

template <class T, int kRowTiles, int kTokens, bool kAligned>
class Stream {
 public:
  static constexpr int kRows = 16 * kRowTiles;

  TENON_DEVICE Stream(const LinearProblem& problem, Schedule schedule)
      : problem_(problem),
        schedule_(schedule),
        first_row_(static_cast<int>(block_index()) * kRows),
        k_(uniform(wave_index()) * kTurn) {
    const int k = k_ + own_k();
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) weights_[i] = weight_at(i * kLaneRows + lane_row(), k);
    TENON_UNROLL
    for (int t = 0; t < kTokenTiles; ++t)
      tokens_[t] = problem.x.row<T>(smaller(t * kLaneRows + lane_row(), problem.m - 1)) + k;
  }

  /// A 128-byte line is eight chunks of one row, or if shuffled, one chunk of eight rows.
  TENON_DEVICE void prefetch_first_turns() const {
    const int row = thread_index() % kRows;
    const int k = thread_index() / kRows * 8 * kChunk<T>;
    if (k < problem_.k)
      prefetch(problem_.shuffled ? weight_at(row & ~7, k + row % 8 * kChunk<T>) : weight_at(row, k));
  }

  TENON_DEVICE void run() {
    Tile sums[kRowTiles][kTokenTiles] = {};
    Turn turn;
    if (kAligned) load(turn);
    const Column<T> column(problem_, first_row_ + thread_index() % kRows);
    const float token_scale = row_scale<T>(problem_, thread_index());
    while (k_ < problem_.k) {
      if (!kAligned) load(turn);  // This waits for its loads, to cut them.
      multiply(sums, turn);
      advance();
      if (kAligned && k_ < problem_.k) load(turn);
    }
    add_up_and_write(sums, column, token_scale);
  }

 private:
  static constexpr int kTokenTiles = kTokens / kLaneRows;
  static constexpr int kRowLoads = kRowTiles * kRowsPerLane;
  static constexpr int kSteps = 4 / kRowTiles;  ///< Along K, in a wave's turn
  static constexpr int kTurn = kStep<T> * kSteps;
  static constexpr int kBlocks = (kSteps + 1) / 2;  ///< Of fp8 scales in a turn
  static constexpr int kScaleLoads = ceil_div(kTokens, kWave);
  static constexpr int kSlab = smaller(kTokens, 16);  ///< Tokens added up at a time

  struct Turn {
    Pack weights[kSteps][kRowTiles][kRowsPerLane];
    Pack tokens[kSteps][kTokenTiles];
    float weight_scales[kBlocks];
    float token_scales[kBlocks][kScaleLoads];  ///< Lane l has those of tokens l, l + kWave and so on.
  };

  /// Where a lane starts in a turn. In unaligned rows its chunks are neighbours, so that three loads give
  /// two.
  static TENON_DEVICE int own_k() { return (kAligned ? 1 : kSteps) * kChunk<T> * lane_quad(); }

  TENON_DEVICE const T* weight_at(int row, int k) const {
    return static_cast<const T*>(problem_.weight.data) +
           problem_.weight_row(smaller(first_row_ + row, problem_.n - 1)) +
           int64_t{k / kChunk<T>} * problem_.weight_chunk_stride();
  }

  TENON_DEVICE void advance() {
    k_ += kWaves * kTurn;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) weights_[i] += kWaves * kSteps * 4 * problem_.weight_chunk_stride();
    TENON_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) tokens_[t] += kWaves * kTurn;
  }

  /// What lies past the end of K is zeros, and is not read.
  TENON_DEVICE void load(Turn& turn) const {
    if constexpr (kAligned) {
      k_ + kTurn <= problem_.k ? load_chunks(turn, kTurn) : load_chunks(turn, problem_.k - k_ - own_k());
      load_scales(turn);
    } else {
      load_scales(turn);
      load_windows(turn);
    }
  }

  /// `left` is the elements from the lane's first. In a whole turn it is a constant, and no bound is tested.
  TENON_DEVICE void load_chunks(Turn& turn, int left) const {
    TENON_UNROLL
    for (int i = 0; i < kSteps * kRowLoads; ++i) {
      const int step = i % kSteps;
      turn.weights[step][i / kSteps / kRowsPerLane][i / kSteps % kRowsPerLane] = load_chunk<true>(
          weights_[i / kSteps] + step * 4 * problem_.weight_chunk_stride(), left - step * kStep<T>, true);
    }
    TENON_UNROLL
    for (int i = 0; i < kSteps * kTokenTiles; ++i) {
      const int step = i % kSteps;
      turn.tokens[step][i / kSteps] =
          load_chunk<false>(tokens_[i / kSteps] + step * kStep<T>, left - step * kStep<T>, true);
    }
  }

  TENON_DEVICE void load_windows(Turn& turn) const {
    static_assert(kSteps == 2);
    constexpr int kBytes = sizeof(T);
    const int bytes = (problem_.k - k_ - own_k()) * kBytes;
    const bool not_last = k_ + kTurn + kChunk<T> <= problem_.k;
    Window<2> windows[kRowLoads + kTokenTiles];
    const auto open = [&](Window<2>* own, const auto& rows, int apart, bool framed, bool once) {
      const auto each_row = [&](auto read) {
        TENON_UNROLL
        for (int i = 0; i < static_cast<int>(sizeof(rows) / sizeof(T*)); ++i) read(own[i], rows[i]);
      };
      if (not_last && apart == 16 && (framed || k_ > 0)) {
        each_row([&](Window<2>& window, const T* row) { window.load_whole(row, once); });
      } else if (framed) {
        each_row([&](Window<2>& window, const T* row) { window.load(row, bytes, apart); });
      } else {
        each_row([&](Window<2>& window, const T* row) { window.gather(row, bytes, apart); });
      }
    };
    open(windows, weights_, problem_.weight_chunk_stride() * kBytes, schedule_.weight_framed, true);
    open(windows + kRowLoads, tokens_, 16, schedule_.x_framed, false);
    TENON_UNROLL
    for (Window<2>& window : windows) window.cut();
    if (k_ + kTurn > problem_.k) {
      TENON_UNROLL
      for (Window<2>& window : windows) window.trim(bytes);
    }
    TENON_UNROLL
    for (int step = 0; step < 2; ++step) {
      TENON_UNROLL
      for (int i = 0; i < kRowLoads; ++i)
        turn.weights[step][i / kRowsPerLane][i % kRowsPerLane] = windows[i].chunk(step);
      TENON_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) turn.tokens[step][t] = windows[kRowLoads + t].chunk(step);
    }
  }

  TENON_DEVICE void load_scales(Turn& turn) const {
    TENON_UNROLL
    for (int b = 0; b < (kTwoLevels<T> ? kBlocks : 0); ++b) {
      const int k = k_ + b * ops::kScaleBlock;
      turn.weight_scales[b] = weight_block_scale(problem_, first_row_, k);
      TENON_UNROLL
      for (int i = 0; i < kScaleLoads; ++i)
        turn.token_scales[b][i] = x_block_scale(problem_, i * kWave + lane(), k);
    }
  }

  TENON_DEVICE void multiply(Tile (&sums)[kRowTiles][kTokenTiles], const Turn& turn) const {
    TENON_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      TENON_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) {
        float scales[kLaneColumns] = {};
        TENON_UNROLL
        for (int j = 0; j < (kTwoLevels<T> ? kLaneColumns : 0); ++j) {
          scales[j] =
              shuffle(turn.weight_scales[step / 2] * turn.token_scales[step / 2][t * kLaneRows / kWave],
                      t * kLaneRows % kWave + kLaneColumns * lane_quad() + j);
        }
        TENON_UNROLL
        for (int r = 0; r < kRowTiles; ++r) {
          multiply_step<T>(sums[r][t], turn.weights[step][r], turn.tokens[step][t],
                           [&](int /*i*/, int j) { return scales[j]; });
        }
      }
    }
  }

  /// Thread m holds the scale of token m.
  TENON_DEVICE void add_up_and_write(const Tile (&sums)[kRowTiles][kTokenTiles], Column<T> column,
                                     float token_scale) const {
    __shared__ float partials[kWaves][kSlab][kRows + 4];
    __shared__ float token_scales[kTokens];
    if (thread_index() < kTokens) token_scales[thread_index()] = token_scale;
    TENON_UNROLL
    for (int slab = 0; slab < kTokens; slab += kSlab) {
      if (slab > 0) __syncthreads();
      TENON_UNROLL
      for (int c = 0; c < kSlab / kLaneRows * kLaneColumns; ++c) {
        const int t = c / kLaneColumns;
        const int j = c % kLaneColumns;
        TENON_UNROLL
        for (int i = 0; i < kRowLoads; ++i) {
          partials[wave_index()][t * kLaneRows + kLaneColumns * lane_quad() + j][i * kLaneRows + lane_row()] =
              sums[i / kRowsPerLane][slab / kLaneRows + t].v[i % kRowsPerLane][j];
        }
      }
      __syncthreads();
      const int row = thread_index() % kRows;
      for (int m = thread_index() / kRows; m < smaller(kSlab, problem_.m - slab); m += kThreads / kRows) {
        float sum = 0;
        TENON_UNROLL
        for (int wave = 0; wave < kWaves; ++wave) sum = add_sums<T>(sum, partials[wave][m][row]);
        write_output(problem_, slab + m, first_row_ + row, column.result(sum, token_scales[slab + m]));
      }
    }
  }

  const LinearProblem& problem_;
  const Schedule schedule_;
  const int first_row_;
  int k_;  ///< Where the wave's turn starts
  const T* weights_[kRowLoads];
  const T* tokens_[kTokenTiles];
};

template <class T, int kRowTiles, int kTokens, bool kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kTokens <= 16 * sizeof(T) ? 2 : 1)
    linear_stream_kernel(const LinearProblem problem, const Schedule schedule) {
  Stream<T, kRowTiles, kTokens, kAligned> stream(problem, schedule);
  if (block_index() < schedule.early_blocks) stream.prefetch_first_turns();
  await_inputs();
  stream.run();
}

template <class T, int kRowTiles, int kTokens, bool kAligned>
void launch_stream(const LinearProblem& problem, const ops::Launch& launch) {
  const Schedule schedule{2 * launch.device->sms, is_framed(problem.x, problem.m, problem.k, sizeof(T)),
                          is_framed(problem.weight, problem.n, problem.k, sizeof(T), problem.shuffled)};
  launch_kernel(linear_stream_kernel<T, kRowTiles, kTokens, kAligned>,
                {ceil_div(problem.n, 16 * kRowTiles), kThreads}, launch, problem, schedule);
}

constexpr Config tile(int tokens, int row_tiles) {
  return {.block_m = tokens, .block_n = 16 * row_tiles, .splits = kWaves};
}
constexpr Config kConfigs[] = {tile(kLaneRows, 1), tile(kLaneRows, 2), tile(16, 1),
                               tile(16, 2),        tile(32, 2),        tile(64, 2)};

/// One tile also has a kernel for rows that are not aligned.
bool reads_any_rows(const Config& config) { return config.block_m == 16 && config.block_n == 32; }

void launch_tiles(const LinearProblem& problem, const ops::Launch& launch) {
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    if (!problem.aligned()) return launch_stream<T, 2, 16, false>(problem, launch);
    with_value<8, 16, 32, 64>(launch.config.block_m, [&]<int kTokens> {
      if constexpr (kTokens >= kLaneRows) {
        if (launch.config.block_n == 32) return launch_stream<T, 2, kTokens, true>(problem, launch);
        if constexpr (kTokens <= 16) launch_stream<T, 1, kTokens, true>(problem, launch);
      }
    });
  });
}

double tiles_cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (problem.m > config.block_m) return ops::kUnfit;
  const double bytes = 16.0 * problem.k / problem.chunk * problem.n;
  return ops::kLaunchTime +
         ops::memory_time(bytes, device) * (1 + 0.01 * config.block_m + 0.001 * config.block_n);
}

const ops::Entry<LinearProblem> kEntry({
    .name = "gpu.linear_stream",
    .configs = kConfigs,
    .needs = [](const LinearProblem& problem,
                const auto&) { return ops::unless(problem.m <= 64, "at most 64 rows in x"); },
    .cost =
        [](const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
          return (reads_any_rows(config) ? tiles_cost : with_realigning<tiles_cost>)(problem, device, config);
        },
    .workspace =
        [](const LinearProblem& problem, const ops::Launch& launch) {
          return reads_any_rows(launch.config) ? 0 : realign_workspace(problem, launch);
        },
    .launch =
        [](const LinearProblem& problem, const ops::Launch& launch) {
          (reads_any_rows(launch.config) ? launch_tiles : realigned<launch_tiles>)(problem, launch);
        },
});

}  // namespace
}  // namespace tenon::gpu
