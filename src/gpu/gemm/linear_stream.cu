// Linear layers at decode, where the time is that of reading the weights once.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]      for at most kBlockM rows of x
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem. The weight is plain or shuffled.
// The kernel also takes the step after or before the product: a gated activation of the result, for which a
// block has gate rows and their up rows; or the quantisation of x, which each block does into smem.
// If that cannot hold all of x, each slice of its rows has blocks of its own.
//
// A block owns kBlockN rows of the weight. Its waves run split-K in the mainloop of stream.h, and the
// epilogue reduces their accumulators through smem in a fixed order. So that memory does not idle between
// launches, a block asks for its first weights before the grid dependency wait: to smem if it has a head
// start, and otherwise to L2.
#include "gpu/activation/activate.h"
#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/realign.h"
#include "gpu/gemm/stream.h"
#include "gpu/quant/groups.h"
#include "ops/gemm/plan.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;
/// Prefetched for each SM. Between a layer's other kernels, 32 to 64 KB are best on an H100 and an H200.
constexpr int64_t kEarlyBytes = 32 << 10;
using QuantizedX = QuantizedRows<112>;  ///< All that the stages leave of 48 KB

struct Schedule {
  int early_blocks;              ///< Those that may start before the previous kernel has ended
  int early_lines;               ///< What each of those prefetches
  bool x_framed, weight_framed;  ///< See `is_framed`.
  bool head_start;               ///< See gpu/arch/head_start.h.
  bool gated = false;
  SigmoidGate activation{};
  ops::Divisor groups{};  ///< Of a row that is quantised
  ops::Divisor slices{};  ///< Of such an x, each with blocks of its own,
  int slice_rows = 0;     ///< and the rows in each
};

/// In is x's type.
template <class T, class In, int kRowFrags, int kBlockM, bool kAligned>
class Stream {
 public:
  static constexpr int kBlockN = 16 * kRowFrags;

  /// The block has tile number `tile` of the weight's rows.
  TENON_DEVICE Stream(const LinearProblem& problem, const Schedule& schedule, int tile)
      : problem_(problem),
        schedule_(schedule),
        gated_(sizeof(T) == 2 && kAligned && schedule.gated),
        first_column_(tile * (gated_ ? kBlockN / 2 : kBlockN)) {}

  TENON_DEVICE void run(bool prefetches = true) const {
    __shared__ WaveSmem smem[kWaves];
    prefetches = prefetches && block_number() < schedule_.early_blocks;
    TENON_NO_UNROLL
    for (int line = thread_index(); line < schedule_.early_lines && prefetches; line += kThreads)
      prefetch_line(line);
    const SplitOfK split{uniform(wave_index()), kWaves};
    Weights weights(
        [&](int r) { return weight_at(r, 0); },
        {problem_.k, problem_.weight_chunk_stride(), schedule_.weight_framed}, problem_.block_scales,
        [&](int /*r*/) { return problem_.weight_scale.address(first_column_ / ops::kScaleBlock); },
        problem_.weight_scale.block_stride, split, smem[split.first].stage);
    Tokens x = tokens(split);
    x.live_rows = problem_.m;
    const int own_row = weight_row(thread_index() % kBlockN);
    if (schedule_.head_start) weights.start();
    grid_dependency_wait();

    if (!schedule_.head_start) weights.start();
    const LateColumn<T> column(problem_, own_row);
    const float token_scale = row_scale<T>(problem_, thread_index());
    if constexpr (kQuantises) {
      quantized().template fill<In>(problem_.dtype, problem_.m, problem_.k, schedule_.groups, kThreads,
                                    [&](int m) { return problem_.x.row<In>(m); });
    }
    Fragment acc[kRowFrags][kTokenFrags] = {};
    stream_mainloop(acc, weights, x, problem_.k, split);
    split_k_epilogue(acc, smem, column.arrived(problem_), token_scale);
  }

 private:
  static constexpr int kTokenFrags = kBlockM / kLaneRows;
  static constexpr int kSlab = smaller(kBlockM, 16);  ///< Tokens reduced at a time
  using Weights = PlainWeights<T, kRowFrags, kAligned, 32>;
  using Tokens = StreamTokens<T, kTokenFrags, Weights>;

  static constexpr bool kQuantises = !std::is_same_v<T, In>;

  union WaveSmem {
    WaveStage stage;
    float partials[kSlab][kBlockN + 4];
  };
  static TENON_DEVICE QuantizedX& quantized() {
    __shared__ QuantizedX x;
    return x;
  }

  /// Of the block's row r. One past the last repeats that.
  TENON_DEVICE int weight_row(int r) const {
    if (!gated_) return smaller(first_column_ + r, problem_.n - 1);
    const int gates = problem_.n / 2;
    return r / (kBlockN / 2) * gates + smaller(first_column_ + r % (kBlockN / 2), gates - 1);
  }
  TENON_DEVICE const T* weight_at(int r, int k) const {
    return static_cast<const T*>(problem_.weight.data) + problem_.weight_row(weight_row(r)) +
           int64_t{k / kChunk<T>} * problem_.weight_chunk_stride();
  }

  /// A 128-byte line is eight chunks of one row, or if shuffled, one chunk of eight rows.
  TENON_DEVICE void prefetch_line(int line) const {
    const int r = line % kBlockN;
    const int k = line / kBlockN * 8 * kChunk<T>;
    if (k < problem_.k)
      prefetch(problem_.shuffled ? weight_at(r & ~7, k + r % 8 * kChunk<T>) : weight_at(r, k));
  }

  /// A token past the last repeats that.
  TENON_DEVICE Tokens tokens(SplitOfK split) const {
    const auto token = [&](int index) { return smaller(index, problem_.m - 1); };
    const auto own = [&](int t) { return token(t * kLaneRows + lane_row()); };
    if constexpr (kQuantises) {
      const int groups = schedule_.groups.value;
      return {[&](int t) { return quantized().row(own(t), groups); },
              problem_.k,
              false,
              quantized().scales(groups),
              true,
              token,
              split};
    } else {
      return {[&](int t) { return problem_.x.row<T>(own(t)); },
              problem_.k,
              schedule_.x_framed,
              problem_.x_scale,
              problem_.block_scales,
              token,
              split};
    }
  }

  /// Thread m holds the scale of token m.
  TENON_DEVICE void split_k_epilogue(const Fragment (&acc)[kRowFrags][kTokenFrags], WaveSmem* smem,
                                     Column<T> column, float token_scale) const {
    __shared__ float token_scales[kBlockM];
    if (thread_index() < kBlockM) token_scales[thread_index()] = token_scale;
    TENON_UNROLL
    for (int slab = 0; slab < kBlockM; slab += kSlab) {
      slab > 0 ? __syncthreads() : wave_sync();
      TENON_UNROLL
      for (int c = 0; c < kSlab / kLaneRows * kLaneColumns; ++c) {
        const int t = c / kLaneColumns;
        const int j = c % kLaneColumns;
        TENON_UNROLL
        for (int i = 0; i < kRowFrags * kRowsPerLane; ++i) {
          smem[wave_index()]
              .partials[t * kLaneRows + kLaneColumns * lane_quad() + j][i * kLaneRows + lane_row()] =
              acc[i / kRowsPerLane][slab / kLaneRows + t].v[i % kRowsPerLane][j];
        }
      }
      __syncthreads();
      const int r = thread_index() % kBlockN;
      const int end = smaller(kSlab, problem_.m - slab);
      TENON_NO_UNROLL
      for (int first = wave_index() * (kWave / kBlockN); first < end; first += kThreads / kBlockN) {
        const int m = first + lane() / kBlockN;
        float sum = 0;
        TENON_UNROLL
        for (int wave = 0; wave < kWaves; ++wave) sum = add_acc<T>(sum, smem[wave].partials[m][r]);
        write(slab + m, r, column.result(sum, token_scales[slab + m]));
      }
    }
  }

  /// For a whole wave, whose lanes hold the block's rows in order.
  TENON_DEVICE void write(int m, int r, float result) const {
    if constexpr (sizeof(T) == 2) {
      if (gated_) {
        const float gate = to_float(from_float<T>(result));
        const float up = shuffle(gate, lane() ^ kBlockN / 2);
        if (r >= kBlockN / 2 || m >= problem_.m || first_column_ + r >= problem_.n / 2) return;
        problem_.out.row<T>(m)[first_column_ + r] = from_float<T>(schedule_.activation(gate, up));
        return;
      }
    }
    write_output(problem_, m, first_column_ + r, result);
  }

  const LinearProblem& problem_;
  const Schedule& schedule_;
  const bool gated_;
  const int first_column_;
};

/// Those that an SM's registers hold
template <class T, int kBlockM>
constexpr int kBlocksPerSm = kBlockM == 8 && !kPromotes<T> ? 3
                             : kBlockM <= 16 * sizeof(T)   ? 2
                                                           : 1;

template <class T, int kRowFrags, int kBlockM, bool kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, (kBlocksPerSm<T, kBlockM>))
    linear_stream_kernel(const LinearProblem problem, const Schedule schedule) {
  Stream<T, T, kRowFrags, kBlockM, kAligned>(problem, schedule, block_number()).run();
}

template <class In, int kRowFrags>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kWave == 32 ? 2 : 1)
    quantizing_linear_kernel(const LinearProblem problem, const Schedule schedule) {
  const int tile = schedule.slices.divide(block_number());
  const int first = (block_number() - tile * schedule.slices.value) * schedule.slice_rows;
  LinearProblem slice = problem;
  slice.m = smaller(schedule.slice_rows, problem.m - first);
  slice.x.data = problem.x.row<In>(first);
  slice.out.data = static_cast<char*>(problem.out.data) +
                   problem.out.offset(first) * (problem.out_dtype == DType::F32 ? 4 : 2);
  Stream<Fp8, In, kRowFrags, kLaneRows, true>(slice, schedule, tile).run(first == 0);
}

constexpr Config tile(int tokens, int row_tiles) {
  return {.block_m = tokens, .block_n = 16 * row_tiles, .splits = kWaves};
}
constexpr Config kConfigs[] = {tile(kLaneRows, 1), tile(kLaneRows, 2), tile(16, 1),
                               tile(16, 2),        tile(32, 2),        tile(64, 2)};

/// One tile also has a kernel for rows that are not aligned.
bool reads_any_rows(const Config& config) { return config.block_m == 16 && config.block_n == 32; }

Grid grid_of(const LinearProblem& problem, const Config& config) {
  return {ceil_div(problem.n, config.block_n), kThreads};
}

Schedule schedule_of(const LinearProblem& problem, const ops::Launch& launch) {
  const ops::DeviceInfo& device = *launch.device;
  const int bytes = 16 / problem.chunk;
  const int early = 2 * device.sms;
  const int64_t blocks = smaller<int64_t>(grid_of(problem, launch.config).blocks, early);
  const int64_t lines = smaller(int64_t{launch.config.block_n} * ops::num_k_blocks(problem),
                                kEarlyBytes / 128 * device.sms / blocks);
  const bool head_start = problem.aligned() && has_head_start(launch, problem.weight_extent());
  return {early, device.overlaps && !head_start ? static_cast<int>(lines) : 0,
          is_framed(problem.x, problem.m, problem.k, bytes),
          is_framed(problem.weight, problem.n, problem.k, bytes, problem.shuffled), head_start};
}

void launch_scheduled(const LinearProblem& problem, const Schedule& schedule, const ops::Launch& launch) {
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    const auto run = [&](auto* kernel) {
      launch_kernel(kernel, grid_of(problem, launch.config), launch, problem, schedule);
    };
    if (!problem.aligned()) return run(linear_stream_kernel<T, 2, 16, false>);
    with_value<8, 16, 32, 64>(launch.config.block_m, [&]<int kBlockM>() {
      if constexpr (kBlockM >= kLaneRows) {
        if (launch.config.block_n == 32) return run(linear_stream_kernel<T, 2, kBlockM, true>);
        if constexpr (kBlockM <= 16) run(linear_stream_kernel<T, 1, kBlockM, true>);
      }
    });
  });
}

/// Blocks that start early take whichever places are free first, so a grid that leaves some empty would load
/// the SMs unevenly.
void release_if_full(const LinearProblem& problem, const ops::Launch& launch) {
  if (grid_of(problem, launch.config).blocks > 2 * launch.device->sms) release_early(launch);
}

void launch_tiles(const LinearProblem& problem, const ops::Launch& launch) {
  release_if_full(problem, launch);
  launch_scheduled(problem, schedule_of(problem, launch), launch);
}

/// Narrow tiles spread most evenly. Wide ones share each load of x, and let the blocks that start early
/// load more of the weight, which pays between other kernels if K is short. A sweep of lone GEMMs misses
/// that.
bool suits_wide_tiles(const LinearProblem& problem, const ops::DeviceInfo& device) {
  const int short_k = problem.m > kLaneRows ? 48 : ops::is_fp8(problem.dtype) && device.overlaps ? 64 : 24;
  return problem.m > 16 || (ops::num_k_blocks(problem) <= short_k && problem.n >= 32 * device.sms);
}

double tiles_cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (problem.m > config.block_m) return ops::kUnfit;
  const double tokens = config.block_m;
  const double row_blocks =
      1.0 * ops::num_k_blocks(problem) * config.block_n;  // Of one row by one k-block, in a block
  const bool fp8 = ops::is_fp8(problem.dtype);
  const double mainloop = row_blocks * (963e-6 + (fp8 ? 116e-6 * tokens : 40.5e-6 * (tokens + problem.m)));
  const int all_blocks = ceil_div(problem.n, config.block_n);
  const int blocks = ceil_div(all_blocks, device.sms);  // Of the busiest SM
  // With only a few each, memory is partly idle while the SMs that have one more finish.
  const double uneven = blocks > 1 && blocks <= 3 ? 1 - 1.0 * all_blocks / (1.0 * blocks * device.sms) : 0;
  const double memory = ops::memory_time(problem, device) * (1 + 0.6 * uneven);
  const double busy = blocks * (mainloop + 0.06 * tokens);
  const double empty =
      config.block_m > 16 ? 0 : ops::empty_places(blocks, config.block_m == 8 && !fp8 ? 3 : 2);
  const double latency =
      std::ceil(row_blocks / 256) * (0.463 + 0.0322 * tokens);  // A turn is a trip to memory.
  const double drain = 0.16 + 0.488 * mainloop;
  const double time = ops::well_overlapped(ops::well_overlapped(memory, busy), latency) + drain;
  return 0.8 +
         time * (1 + 0.7 * empty) * ((config.block_n == 32) == suits_wide_tiles(problem, device) ? 1 : 1.2);
}

ops::Need needs(const LinearProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::unless(problem.m <= 64, "at most 64 rows in x");
}

double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return (reads_any_rows(config) ? tiles_cost : with_realigning<tiles_cost>)(problem, device, config);
}

ops::Scratch scratch(const LinearProblem& problem, const ops::Launch& launch) {
  return reads_any_rows(launch.config) ? ops::Scratch{} : realign_scratch(problem, launch);
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  (reads_any_rows(launch.config) ? launch_tiles : realigned<launch_tiles>)(problem, launch);
}

const ops::Entry<LinearProblem> kEntry({.name = "gpu.linear_stream",
                                        .configs = kConfigs,
                                        .needs = needs,
                                        .cost = cost,
                                        .scratch = scratch,
                                        .launch = launch_linear});

ops::Need gated_needs(const ops::GatedLinearProblem& problem, const ops::DeviceInfo& device) {
  if (!SigmoidGate::computes(problem.activation)) return SigmoidGate::kNeed;
  return problem.aligned() ? needs(problem, device) : "aligned rows";
}

void launch_gated(const ops::GatedLinearProblem& problem, const ops::Launch& launch) {
  release_if_full(problem, launch);
  Schedule schedule = schedule_of(problem, launch);
  schedule.gated = true;
  schedule.activation = SigmoidGate(problem.activation);
  launch_scheduled(problem, schedule, launch);
}

double gated_cost(const ops::GatedLinearProblem& problem, const ops::DeviceInfo& device,
                  const Config& config) {
  return tiles_cost(problem, device, config);
}

const ops::Entry<ops::GatedLinearProblem> kGatedEntry({.name = "gpu.gated_linear_stream",
                                                       .configs = kConfigs,
                                                       .needs = gated_needs,
                                                       .cost = gated_cost,
                                                       .launch = launch_gated});

ops::Need quantizing_needs(const ops::QuantizingLinearProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (problem.k == 0 || !problem.weight_aligned() || !problem.x.aligned(2)) return "aligned rows";
  return ops::unless(problem.m <= 256 && QuantizedX::most_rows(problem.k) > 0,
                     "at most 256 rows in x, of at most 14,336 elements each");
}

/// How x is cut. Blocks that start early land two to an SM, so they run in rounds of half of the SMs. There
/// are as few rounds as smem allows, and as many slices as fill them.
struct Slices {
  int rows, count;
  int64_t rounds;

  Slices(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
    const int64_t tiles = ceil_div(problem.n, config.block_n), round = ceil_div(device.sms, 2);
    const int fewest = ceil_div(problem.m, smaller(kLaneRows, QuantizedX::most_rows(problem.k)));
    rounds = ceil_div(fewest * tiles, round);
    rows = static_cast<int>(ceil_div(int64_t{problem.m}, rounds * round / tiles));
    count = ceil_div(problem.m, rows);
  }
};

/// Every block quantises all of its slice. With several slices, each round takes its whole time.
double quantizing_cost(const ops::QuantizingLinearProblem& problem, const ops::DeviceInfo& device,
                       const Config& config) {
  const Slices slices(problem, device, config);
  LinearProblem slice = static_cast<const LinearProblem&>(problem);
  slice.m = slices.rows;
  const int blocks = ceil_div(ceil_div(problem.n, config.block_n), device.sms);  // Of an SM
  const double later = slices.count > 1 ? static_cast<double>(slices.rounds - 1) : 0;
  return tiles_cost(slice, device, config) + 0.2 +
         ops::num_k_blocks(problem) *
             (4e-3 * blocks * slice.m + later * (2e-3 * config.block_n + 4e-3 * slice.m));
}

void launch_quantizing(const ops::QuantizingLinearProblem& problem, const ops::Launch& launch) {
  const Slices slices(problem, *launch.device, launch.config);
  Schedule schedule = schedule_of(problem, launch);
  schedule.groups = ops::Divisor(ceil_div(problem.k, ops::kScaleBlock));
  schedule.slices = ops::Divisor(slices.count);
  schedule.slice_rows = slices.rows;
  with_16_bit_type(problem.x_dtype, [&]<class In>(In /*tag*/) {
    launch_kernel(
        launch.config.block_n == 32 ? quantizing_linear_kernel<In, 2> : quantizing_linear_kernel<In, 1>,
        {grid_of(problem, launch.config).blocks * slices.count, kThreads}, launch, problem, schedule);
  });
}

constexpr Config kQuantizingConfigs[] = {tile(kLaneRows, 1), tile(kLaneRows, 2)};
const ops::Entry<ops::QuantizingLinearProblem> kQuantizingEntry({.name = "gpu.quantizing_linear_stream",
                                                                 .configs = kQuantizingConfigs,
                                                                 .needs = quantizing_needs,
                                                                 .cost = quantizing_cost,
                                                                 .launch = launch_quantizing});

}  // namespace
}  // namespace tenon::gpu
