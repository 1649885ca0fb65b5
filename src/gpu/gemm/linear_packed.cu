// Linear layers with packed weights at decode, where the time is that of reading the weights once.
//
//   out[m, n] = row_scale[n] * sum_k x[m, k] * widened[n, k] + bias[n]
//
// A block owns one or two strips of the weight, and kBlockM rows of x. Its waves run split-K, taking the
// steps of stream.h in turn, and the epilogue reduces their accumulators through smem in a fixed
// order. Before the grid dependency wait, the first blocks prefetch the start of their strips to L2. Blocks
// that share weights are neighbours.
#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/realign.h"
#include "gpu/gemm/stream_packed.h"
#include "ops/gemm/plan.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

/// A narrow tile takes few registers, and suits a small N, where more waves make the chain of loads shorter.
constexpr int most_waves(int strips) { return strips == 1 ? 512 / kWave : 8; }
template <int kStrips>
constexpr int kMostWaves = most_waves(kStrips);

/// For each SM: the waves that may start before the previous kernel has ended, and what they prefetch in all.
/// More was slower on an H100.
constexpr int kEarlyWaves = 24;
constexpr int64_t kEarlyBytes = 96 << 10;

struct Schedule {
  ops::Divisor m_blocks;
  int waves;
  int early_blocks, early_chunks;  ///< What is prefetched
};

template <WeightFormat kFormat, class T, int kStrips, int kTokenFrags>
__global__ void TENON_LAUNCH_BOUNDS(kMostWaves<kStrips>* kWave,
                                    kStrips == 1 ? 2 : (kWave == 32 ? 4 : 3) - kTokenFrags)
    packed_linear_stream_kernel(const LinearProblem problem, const Schedule schedule) {
  using Weights = PackedWeights<kFormat, T, kStrips>;
  constexpr int kBlockM = kTokenFrags * kLaneRows, kBlockN = kStrips * ops::kStripRows;
  __shared__ float partials[kMostWaves<kStrips>][kBlockM][kBlockN + 4];
  const int n_block = schedule.m_blocks.divide(block_number());
  const int first_m = (block_number() - n_block * schedule.m_blocks.value) * kBlockM;
  const int wave = uniform(wave_index());
  const auto first_row = [&](int s) {
    return smaller(n_block * kStrips + s, problem.packed.strips() - 1) * ops::kStripRows;
  };
  if (block_number() < schedule.early_blocks && first_m == 0 && wave < kStrips && lane() == 0)
    prefetch_strip(problem.packed, 0, first_row(wave), schedule.early_chunks);
  const SplitOfK split{wave, schedule.waves};
  const Weights weights(problem.packed, 0, first_row, split);
  const StreamTokens<T, kTokenFrags, Weights> tokens(
      [&](int t) { return problem.x.row<T>(smaller(first_m + t * kLaneRows + lane_row(), problem.m - 1)); },
      problem.k, split);
  grid_dependency_wait();

  const int row = thread_index() % kBlockN;
  const Column<T> column = packed_column<T>(problem, n_block * kBlockN + row);
  Fragment acc[kStrips][kTokenFrags] = {};
  stream_mainloop(acc, weights, tokens, problem.k, split);

  TENON_UNROLL
  for (int s = 0; s < kStrips; ++s) {
    each_acc(acc[s], [&](float& sum, int i, int t, int j) {
      partials[wave][t * kLaneRows + kLaneColumns * lane_quad() + j][16 * s + i * kLaneRows + lane_row()] =
          sum;
    });
  }
  __syncthreads();
  for (int m = thread_index() / kBlockN; m < smaller(kBlockM, problem.m - first_m);
       m += schedule.waves * kWave / kBlockN) {
    float sum = 0;
    TENON_UNROLL
    for (int other = 0; other < kMostWaves<kStrips>; ++other)
      sum += other < schedule.waves ? partials[other][m][row] : 0;
    write_output(problem, first_m + m, n_block * kBlockN + row, column.result(sum, 1));
  }
}

void launch_tiles(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  const int m_blocks = ceil_div(problem.m, config.block_m), n_blocks = ceil_div(problem.n, config.block_n);
  const int early_blocks = kEarlyWaves / config.splits * launch.device->sms;
  const int64_t early_rows = int64_t{smaller(ceil_div(early_blocks, m_blocks), n_blocks)} * config.block_n;
  const int64_t early_chunks = kEarlyBytes * launch.device->sms / (16 * larger<int64_t>(early_rows, 1));
  const Schedule schedule{ops::Divisor(m_blocks), config.splits, early_blocks,
                          static_cast<int>(clamped<int64_t>(early_chunks, 1, problem.packed.chunks))};
  const Grid grid{int64_t{m_blocks} * n_blocks, schedule.waves * kWave};
  with_format(problem.packed.format, [&]<WeightFormat kFormat>() {
    with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
      auto* kernel = config.block_m > kLaneRows ? packed_linear_stream_kernel<kFormat, T, 2, 2>
                                                : packed_linear_stream_kernel<kFormat, T, 2, 1>;
      if (config.block_n == ops::kStripRows) kernel = packed_linear_stream_kernel<kFormat, T, 1, 1>;
      launch_kernel(kernel, grid, launch, problem, schedule);
    });
  });
}

/// Fitted on an H200, with int4 in groups of 128. Where an SM has room for more blocks than its share, an
/// overlapped launch fills the SMs unevenly.
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const double steps = packed_steps(problem.packed), area = config.block_m * config.block_n;
  const double blocks = std::ceil(1.0 * ceil_div(problem.m, config.block_m) *
                                  ceil_div(problem.n, config.block_n) / device.sms);  // Of an SM
  const int resident_waves = config.block_m > kLaneRows ? 16 : config.block_n == ops::kStripRows ? 32 : 24;
  const int places = larger(resident_waves / config.splits, 1);
  const double filled = larger(1.0, blocks / places);
  const double spare =
      smaller(ops::spare_places(static_cast<int64_t>(blocks), places), larger(blocks - 1, 0.0));
  const double step =
      (0.486e-3 * config.block_n + 0.739e-3 * smaller(problem.m, config.block_m) + 16.9e-6 * area) * 4 /
      ops::code_bits(problem.packed.format);
  const double block = (steps + 1.12 * config.splits) * step;
  const double busy = (blocks + 0.23 * spare) * block;
  // After a kernel that frees its SMs one by one, such as attention, those take all that they can hold.
  const double crowding =
      device.overlaps && problem.m <= kLaneRows ? 0.5 * clamped(places - blocks, 0.0, 2.0) * block : 0;
  const double rounds = (filled + std::ceil(filled)) / 2;  // A last one that is partly empty is quicker.
  const double latency = rounds * std::ceil(steps / config.splits) * (0.519 + 541e-6 * area);
  const double reading = ops::memory_time(1.0 * problem.n * problem.packed.row_bytes(), device);
  return 1.16 + ops::well_overlapped(ops::well_overlapped(reading, busy), latency) + 1.85 * busy + crowding;
}

constexpr Config tile(int token_frags, int strips, int waves) {
  return {.block_m = token_frags * kLaneRows, .block_n = strips * ops::kStripRows, .splits = waves};
}
constexpr Config kConfigs[] = {tile(1, 1, 8), tile(1, 1, most_waves(1)),
                               tile(1, 2, 2), tile(1, 2, 4),
                               tile(1, 2, 8), tile(2, 2, 2),
                               tile(2, 2, 4), tile(2, 2, 8)};
const ops::Entry<ops::PackedLinearProblem> kEntry({.name = "gpu.packed_linear_stream",
                                                   .configs = kConfigs,
                                                   .cost = with_realigning<cost>,
                                                   .scratch = realign_scratch,
                                                   .launch = realigned<launch_tiles>});

}  // namespace
}  // namespace tenon::gpu
