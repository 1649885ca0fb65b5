// Linear layers at decode, where the time is that of reading the weights once.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]      for at most kBlockM rows of x
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem.
//
// The weight is plain or shuffled. Either way a lane's 16-byte load is already its share of a matrix operand,
// so weights go from memory to the matrix cores without passing through shared memory. Rows that are not
// aligned are cut from aligned loads (gpu/common/unaligned.h).
//
// A block owns kBlockN rows of the weight. Its waves run split-K, taking K blocks in turn, each with 4 KB of
// weights in flight, and the epilogue reduces their accumulators through smem in a fixed order. Before the
// grid dependency wait, a block prefetches its first weights to L2, so that memory does not idle between
// layers.
#include "gpu/common/unaligned.h"
#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/operands.h"
#include "gpu/gemm/realign.h"
#include "ops/gemm/plan.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;

struct Schedule {
  int early_blocks;              ///< Those that may start before the previous kernel has ended
  bool x_framed, weight_framed;  ///< See `is_framed`.
};

template <class T, int kRowFrags, int kBlockM, bool kAligned>
class Stream {
 public:
  static constexpr int kBlockN = 16 * kRowFrags;

  TENON_DEVICE Stream(const LinearProblem& problem, Schedule schedule)
      : problem_(problem),
        schedule_(schedule),
        first_row_(static_cast<int>(block_index()) * kBlockN),
        k_(uniform(wave_index()) * kBlockK) {
    const int k = k_ + own_k();
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) weights_[i] = weight_at(i * kLaneRows + lane_row(), k);
    TENON_UNROLL
    for (int t = 0; t < kTokenFrags; ++t)
      tokens_[t] = problem.x.row<T>(smaller(t * kLaneRows + lane_row(), problem.m - 1)) + k;
  }

  /// A 128-byte line is eight chunks of one row, or if shuffled, one chunk of eight rows.
  TENON_DEVICE void prefetch_weights() const {
    const int row = thread_index() % kBlockN;
    const int k = thread_index() / kBlockN * 8 * kChunk<T>;
    if (k < problem_.k)
      prefetch(problem_.shuffled ? weight_at(row & ~7, k + row % 8 * kChunk<T>) : weight_at(row, k));
  }

  TENON_DEVICE void run() {
    Fragment acc[kRowFrags][kTokenFrags] = {};
    KBlock k_block;
    if (kAligned) load(k_block);
    const Column<T> column(problem_, first_row_ + thread_index() % kBlockN);
    const float token_scale = row_scale<T>(problem_, thread_index());
    while (k_ < problem_.k) {
      if (!kAligned) load(k_block);  // This waits for its loads, to cut them.
      multiply(acc, k_block);
      advance();
      if (kAligned && k_ < problem_.k) load(k_block);
    }
    split_k_epilogue(acc, column, token_scale);
  }

 private:
  static constexpr int kTokenFrags = kBlockM / kLaneRows;
  static constexpr int kRowLoads = kRowFrags * kRowsPerLane;
  static constexpr int kSteps = 4 / kRowFrags;  ///< Along K, in a K block
  static constexpr int kBlockK = kStep<T> * kSteps;
  static constexpr int kScaleBlocks = (kSteps + 1) / 2;  ///< Of fp8 scales in a K block
  static constexpr int kScaleLoads = ceil_div(kBlockM, kWave);
  static constexpr int kSlab = smaller(kBlockM, 16);  ///< Tokens reduced at a time

  struct KBlock {
    Pack weights[kSteps][kRowFrags][kRowsPerLane];
    Pack tokens[kSteps][kTokenFrags];
    float weight_scales[kScaleBlocks];
    float token_scales[kScaleBlocks][kScaleLoads];  ///< Lane l has those of tokens l, l + kWave and so on.
  };

  /// Where a lane starts in a K block. In unaligned rows its chunks are neighbours, so that three loads give
  /// two.
  static TENON_DEVICE int own_k() { return (kAligned ? 1 : kSteps) * kChunk<T> * lane_quad(); }

  TENON_DEVICE const T* weight_at(int row, int k) const {
    return static_cast<const T*>(problem_.weight.data) +
           problem_.weight_row(smaller(first_row_ + row, problem_.n - 1)) +
           int64_t{k / kChunk<T>} * problem_.weight_chunk_stride();
  }

  TENON_DEVICE void advance() {
    k_ += kWaves * kBlockK;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) weights_[i] += kWaves * kSteps * 4 * problem_.weight_chunk_stride();
    TENON_UNROLL
    for (int t = 0; t < kTokenFrags; ++t) tokens_[t] += kWaves * kBlockK;
  }

  /// What lies past the end of K is zeros, and is not read.
  TENON_DEVICE void load(KBlock& k_block) const {
    if constexpr (kAligned) {
      k_ + kBlockK <= problem_.k ? load_chunks(k_block, kBlockK)
                                 : load_chunks(k_block, problem_.k - k_ - own_k());
      load_scales(k_block);
    } else {
      load_scales(k_block);
      load_windows(k_block);
    }
  }

  /// `left` is the elements from the lane's first. In a whole K block it is a constant, and no bound is
  /// tested.
  TENON_DEVICE void load_chunks(KBlock& k_block, int left) const {
    TENON_UNROLL
    for (int i = 0; i < kSteps * kRowLoads; ++i) {
      const int step = i % kSteps;
      k_block.weights[step][i / kSteps / kRowsPerLane][i / kSteps % kRowsPerLane] = load_chunk<true>(
          weights_[i / kSteps] + step * 4 * problem_.weight_chunk_stride(), left - step * kStep<T>, true);
    }
    TENON_UNROLL
    for (int i = 0; i < kSteps * kTokenFrags; ++i) {
      const int step = i % kSteps;
      k_block.tokens[step][i / kSteps] =
          load_chunk<false>(tokens_[i / kSteps] + step * kStep<T>, left - step * kStep<T>, true);
    }
  }

  TENON_DEVICE void load_windows(KBlock& k_block) const {
    static_assert(kSteps == 2);
    constexpr int kBytes = sizeof(T);
    const int bytes = (problem_.k - k_ - own_k()) * kBytes;
    const bool not_last = k_ + kBlockK + kChunk<T> <= problem_.k;
    Window<2> windows[kRowLoads + kTokenFrags];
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
    if (k_ + kBlockK > problem_.k) {
      TENON_UNROLL
      for (Window<2>& window : windows) window.trim(bytes);
    }
    TENON_UNROLL
    for (int step = 0; step < 2; ++step) {
      TENON_UNROLL
      for (int i = 0; i < kRowLoads; ++i)
        k_block.weights[step][i / kRowsPerLane][i % kRowsPerLane] = windows[i].chunk(step);
      TENON_UNROLL
      for (int t = 0; t < kTokenFrags; ++t) k_block.tokens[step][t] = windows[kRowLoads + t].chunk(step);
    }
  }

  TENON_DEVICE void load_scales(KBlock& k_block) const {
    TENON_UNROLL
    for (int b = 0; b < (kPromotes<T> ? kScaleBlocks : 0); ++b) {
      const int k = k_ + b * ops::kScaleBlock;
      k_block.weight_scales[b] = weight_block_scale(problem_, first_row_, k);
      TENON_UNROLL
      for (int i = 0; i < kScaleLoads; ++i)
        k_block.token_scales[b][i] = x_block_scale(problem_, i * kWave + lane(), k);
    }
  }

  TENON_DEVICE void multiply(Fragment (&acc)[kRowFrags][kTokenFrags], const KBlock& k_block) const {
    TENON_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      TENON_UNROLL
      for (int t = 0; t < kTokenFrags; ++t) {
        float scales[kLaneColumns] = {};
        TENON_UNROLL
        for (int j = 0; j < (kPromotes<T> ? kLaneColumns : 0); ++j) {
          scales[j] =
              shuffle(k_block.weight_scales[step / 2] * k_block.token_scales[step / 2][t * kLaneRows / kWave],
                      t * kLaneRows % kWave + kLaneColumns * lane_quad() + j);
        }
        TENON_UNROLL
        for (int r = 0; r < kRowFrags; ++r) {
          mma_step<T>(acc[r][t], k_block.weights[step][r], k_block.tokens[step][t],
                      [&](int /*i*/, int j) { return scales[j]; });
        }
      }
    }
  }

  /// Thread m holds the scale of token m.
  TENON_DEVICE void split_k_epilogue(const Fragment (&acc)[kRowFrags][kTokenFrags], Column<T> column,
                                     float token_scale) const {
    __shared__ float partials[kWaves][kSlab][kBlockN + 4];
    __shared__ float token_scales[kBlockM];
    if (thread_index() < kBlockM) token_scales[thread_index()] = token_scale;
    TENON_UNROLL
    for (int slab = 0; slab < kBlockM; slab += kSlab) {
      if (slab > 0) __syncthreads();
      TENON_UNROLL
      for (int c = 0; c < kSlab / kLaneRows * kLaneColumns; ++c) {
        const int t = c / kLaneColumns;
        const int j = c % kLaneColumns;
        TENON_UNROLL
        for (int i = 0; i < kRowLoads; ++i) {
          partials[wave_index()][t * kLaneRows + kLaneColumns * lane_quad() + j][i * kLaneRows + lane_row()] =
              acc[i / kRowsPerLane][slab / kLaneRows + t].v[i % kRowsPerLane][j];
        }
      }
      __syncthreads();
      const int row = thread_index() % kBlockN;
      for (int m = thread_index() / kBlockN; m < smaller(kSlab, problem_.m - slab); m += kThreads / kBlockN) {
        float sum = 0;
        TENON_UNROLL
        for (int wave = 0; wave < kWaves; ++wave) sum = add_acc<T>(sum, partials[wave][m][row]);
        write_output(problem_, slab + m, first_row_ + row, column.result(sum, token_scales[slab + m]));
      }
    }
  }

  const LinearProblem& problem_;
  const Schedule schedule_;
  const int first_row_;
  int k_;  ///< Where the wave's K block starts
  const T* weights_[kRowLoads];
  const T* tokens_[kTokenFrags];
};

template <class T, int kRowFrags, int kBlockM, bool kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kBlockM <= 16 * sizeof(T) ? 2 : 1)
    linear_stream_kernel(const LinearProblem problem, const Schedule schedule) {
  Stream<T, kRowFrags, kBlockM, kAligned> stream(problem, schedule);
  if (block_index() < schedule.early_blocks) stream.prefetch_weights();
  grid_dependency_wait();
  stream.run();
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
    const Schedule schedule{2 * launch.device->sms, is_framed(problem.x, problem.m, problem.k, sizeof(T)),
                            is_framed(problem.weight, problem.n, problem.k, sizeof(T), problem.shuffled)};
    const auto run = [&](auto* kernel, int block_n) {
      launch_kernel(kernel, {ceil_div(problem.n, block_n), kThreads}, launch, problem, schedule);
    };
    if (!problem.aligned()) return run(linear_stream_kernel<T, 2, 16, false>, 32);
    with_value<8, 16, 32, 64>(launch.config.block_m, [&]<int kBlockM> {
      if constexpr (kBlockM >= kLaneRows) {
        if (launch.config.block_n == 32) return run(linear_stream_kernel<T, 2, kBlockM, true>, 32);
        if constexpr (kBlockM <= 16) run(linear_stream_kernel<T, 1, kBlockM, true>, 16);
      }
    });
  });
}

/// Narrow tiles spread most evenly. Wide ones share each load of x, and let the blocks that start early
/// prefetch more of the weight, which pays between other kernels if K is short. A sweep of lone GEMMs misses
/// that.
bool suits_wide_tiles(const LinearProblem& problem, const ops::DeviceInfo& device) {
  return problem.m > 16 ||
         (ops::num_k_blocks(problem) <= (problem.m > kLaneRows ? 48 : 24) && problem.n >= 32 * device.sms);
}

double tiles_cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (problem.m > config.block_m) return ops::kUnfit;
  const double tokens = config.block_m;
  const double row_blocks =
      1.0 * ops::num_k_blocks(problem) * config.block_n;  // Of one row by one k-block, in a block
  const bool fp8 = ops::is_fp8(problem.dtype);
  const double mainloop = row_blocks * (963e-6 + (fp8 ? 116e-6 * tokens : 40.5e-6 * (tokens + problem.m)));
  const int blocks = ceil_div(ceil_div(problem.n, config.block_n), device.sms);  // Of an SM
  const double busy = blocks * (mainloop + 0.06 * tokens);
  const double empty =
      config.block_m > 16 ? 0 : ops::empty_places(blocks, config.block_m == 8 && !fp8 ? 3 : 2);
  const double latency =
      std::ceil(row_blocks / 256) * (0.463 + 0.0322 * tokens);  // A turn is a trip to memory.
  const double drain = 0.16 + 0.488 * mainloop;
  const double time =
      ops::well_overlapped(ops::well_overlapped(ops::memory_time(problem, device), busy), latency) + drain;
  return 0.8 +
         time * (1 + 0.7 * empty) * ((config.block_n == 32) == suits_wide_tiles(problem, device) ? 1 : 1.2);
}

ops::Need needs(const LinearProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::unless(problem.m <= 64, "at most 64 rows in x");
}

double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return (reads_any_rows(config) ? tiles_cost : with_realigning<tiles_cost>)(problem, device, config);
}

std::size_t workspace(const LinearProblem& problem, const ops::Launch& launch) {
  return reads_any_rows(launch.config) ? 0 : realign_workspace(problem, launch);
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  (reads_any_rows(launch.config) ? launch_tiles : realigned<launch_tiles>)(problem, launch);
}

const ops::Entry<LinearProblem> kEntry({.name = "gpu.linear_stream",
                                        .configs = kConfigs,
                                        .needs = needs,
                                        .cost = cost,
                                        .workspace = workspace,
                                        .launch = launch_linear});

}  // namespace
}  // namespace tenon::gpu
