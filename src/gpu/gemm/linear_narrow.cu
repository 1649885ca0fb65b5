// 16-bit linear layers with few columns at decode, such as a router's, where the time is the latency of
// loads.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]      for at most kBlockM rows of x
//
// The weight is plain, and rows are aligned.
//
// Tiles of 16 rows of the weight would leave most SMs idle, and give each block a long chain of loads. So a
// block has only kBlockN rows, and its threads take neighbouring chunks along K, kDepth at a time. The mma
// serves for dot products: each of its rows holds another part of K, in both operands, so the sums lie on its
// diagonal. They meet in smem, and are added in a fixed order. Before the grid dependency wait, a block
// prefetches its rows to L2.
#include "core/kernel.h"
#include "gpu/gemm/epilogue.h"
#include "ops/gemm/plan.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kThreads = 256;
constexpr int kSweep = 8 * kThreads;                  ///< The elements that one load of the block covers
constexpr int kParts = kThreads / kWave * kLaneRows;  ///< Of a result: one from each row of each wave's mmas
constexpr int kTeam = 8;                              ///< The lanes that add them

constexpr int depth(int block_m) { return block_m <= 2 ? 4 : 2; }

template <class T, int kBlockM, int kBlockN>
class Narrow {
 public:
  TENON_DEVICE explicit Narrow(const LinearProblem& problem)
      : problem_(problem), first_column_(block_number() * kBlockN) {}

  TENON_DEVICE void run() {
    TENON_NO_UNROLL
    for (int k = 64 * thread_index(); k < problem_.k; k += 64 * kThreads) {
      TENON_UNROLL
      for (int r = 0; r < kBlockN; ++r) prefetch(weight_row(r) + k);
    }
    grid_dependency_wait(problem_);
    const int result = thread_index() / kTeam % (kBlockM * kBlockN);
    const LateColumn<T> column(problem_, smaller(first_column_ + result % kBlockN, problem_.n - 1));
    TENON_NO_UNROLL
    for (int k = 0; k < problem_.k; k += kDepth * kSweep) multiply(k);

    const float sum = total(result);
    if (thread_index() == kTeam * result)
      write_output(problem_, result / kBlockN, first_column_ + result % kBlockN,
                   column.arrived(problem_).result(sum, 1));
  }

 private:
  static constexpr int kDepth = depth(kBlockM);
  static_assert(kTeam * kBlockM * kBlockN <= kThreads);

  /// Of the block's row r. One past the last repeats that.
  TENON_DEVICE const T* weight_row(int r) const {
    return problem_.weight.row<T>(smaller(first_column_ + r, problem_.n - 1));
  }

  /// What lies past the end of K or of x is zeros, and is not read.
  TENON_DEVICE void multiply(int first_k) {
    Pack weights[kBlockN / kRowsPerLane][kDepth][kRowsPerLane], x[kBlockM][kDepth];
    const int k = first_k + 8 * thread_index();
    TENON_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      const int left = problem_.k - k - d * kSweep;
      TENON_UNROLL
      for (int r = 0; r < kBlockN; ++r)
        weights[r / kRowsPerLane][d][r % kRowsPerLane] = stream(weight_row(r) + k + d * kSweep, left, true);
      TENON_UNROLL
      for (int m = 0; m < kBlockM; ++m)
        x[m][d] = load(problem_.x.row<T>(m) + k + d * kSweep, m < problem_.m ? left : 0, true);
    }
    TENON_UNROLL
    for (int i = 0; i < kBlockM * kBlockN / kRowsPerLane; ++i) {
      const int m = i % kBlockM, frag = i / kBlockM;
      Fragment acc{};
      TENON_UNROLL
      for (int d = 0; d < kDepth; ++d) mma<T>(acc, weights[frag][d], x[m][d]);
      TENON_UNROLL
      for (int r = 0; r < kRowsPerLane; ++r)
        sums_[m * kBlockN + frag * kRowsPerLane + r] += diagonal(acc.v[r]);
    }
  }

  static TENON_DEVICE bool holds_diagonal() { return lane_row() / kLaneColumns == lane_quad(); }
  static TENON_DEVICE float diagonal(const float (&columns)[kLaneColumns]) {
    float own = columns[0];
    TENON_UNROLL
    for (int j = 1; j < kLaneColumns; ++j) own = select(lane_row() % kLaneColumns == j, columns[j], own);
    return own;
  }

  /// For the whole block, whose teams each ask for one result.
  TENON_DEVICE float total(int result) const {
    __shared__ float parts[kBlockM * kBlockN][kParts + kTeam];
    TENON_UNROLL
    for (int i = 0; i < kBlockM * kBlockN; ++i) {
      if (holds_diagonal()) parts[i][wave_index() * kLaneRows + lane_row()] = sums_[i];
    }
    __syncthreads();
    float sum = 0;
    TENON_UNROLL
    for (int first = 0; first < kParts; first += kTeam) sum += parts[result][first + lane() % kTeam];
    return group_sum(sum, kTeam);
  }

  const LinearProblem& problem_;
  const int first_column_;
  float sums_[kBlockM * kBlockN] = {};
};

template <class T, int kBlockM, int kBlockN>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 1) linear_narrow_kernel(const LinearProblem problem) {
  Narrow<T, kBlockM, kBlockN>(problem).run();
}

void launch_narrow(const LinearProblem& problem, const ops::Launch& launch) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<2, 8>(launch.config.block_m, [&]<int kBlockM>() {
      with_value<2, 4>(launch.config.block_n, [&]<int kBlockN>() {
        launch_kernel(linear_narrow_kernel<T, kBlockM, kBlockN>, {ceil_div(problem.n, kBlockN), kThreads},
                      launch, problem);
      });
    });
  });
}

ops::Need needs(const LinearProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (problem.chunk != 8 || problem.m > 8) return "at most 8 rows in x, of 16 bits";
  return ops::unless(problem.aligned() && !problem.shuffled, "aligned rows, and a plain weight");
}

/// Fitted on an H200, between a layer's other kernels. A turn is a trip to memory, and an SM has registers
/// for two blocks of only the smallest tile.
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (problem.m > config.block_m) return ops::kUnfit;
  const int area = config.block_m * config.block_n;
  const int rounds = ceil_div(ceil_div(problem.n, config.block_n), (area <= 4 ? 2 : 1) * device.sms);
  const double turns = 1.0 * rounds * ceil_div(problem.k, kSweep * depth(config.block_m));
  return 0.55 + turns * (0.94 + 0.021 * area) + ops::memory_time(problem, device);
}

constexpr Config kConfigs[] = {{.block_m = 2, .block_n = 2},
                               {.block_m = 2, .block_n = 4},
                               {.block_m = 8, .block_n = 2},
                               {.block_m = 8, .block_n = 4}};
const ops::Entry<LinearProblem> kEntry({.name = "gpu.linear_narrow",
                                        .configs = kConfigs,
                                        .needs = needs,
                                        .cost = cost,
                                        .launch = launch_narrow});

}  // namespace
}  // namespace tenon::gpu
