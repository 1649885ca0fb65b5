// Batched products of 16-bit operands at decode, such as MLA's W_UK and W_UV, where the time is that of one
// trip to memory and of the instructions round it.
//
//   out[b, m, n] = (sum_k x[b, m, k] * weight[b, n, k] + bias[b, n]) / out_scale
//
// Rows of x are aligned. The weight is aligned along K or, as one of MLA's two always is, along N.
//
// A block computes 16 rows by 32 columns of one batch. Its waves take steps of 32 along K in turn, kDepth
// steps at a time, and reduce their accumulators through smem in a fixed order. Before the grid dependency
// wait, each lane works out its addresses and prefetches its first weights to L2.
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {
namespace {

using ops::BatchedLinearProblem;

constexpr int kWaves = 4;
constexpr int kThreads = kWaves * kWave;
constexpr int kBlockM = 16, kBlockN = 32;
constexpr int kFrags = kBlockN / kLaneRows;
constexpr int kSweep = 32 * kWaves;  ///< The part of K that one step of each wave covers

/// A lane's eight columns of K, in each of its kFrags rows of a weight that is contiguous along K.
template <class T>
class AlongK {
 public:
  using Step = Pack[kFrags];

  TENON_DEVICE AlongK(const BatchedLinearProblem& problem, int batch, int first_n) {
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) {
      const int n = smaller(first_n + row(t, lane_row()), problem.n - 1);
      rows_[t] = static_cast<const T*>(problem.weight.data) + problem.weight.offset(batch, n, 0);
    }
  }

  /// The tile's row that is row r of fragment t.
  static TENON_DEVICE int row(int t, int r) { return t * kLaneRows + r; }

  TENON_DEVICE void prefetch_step(int k) const {
    TENON_UNROLL
    for (const T* start : rows_) prefetch(start + k);
  }
  TENON_DEVICE void load_step(Step& step, int k) const {
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) step[t] = load(rows_[t] + k, 8, true);
  }
  static TENON_DEVICE Pack operand(const Step& step, int t) { return step[t]; }

 private:
  const T* rows_[kFrags];
};

/// The same for a weight that is contiguous along N. A lane's rows are neighbours, which it transposes.
template <class T>
class AlongN {
 public:
  using Step = Words<kFrags / 2>[8];

  TENON_DEVICE AlongN(const BatchedLinearProblem& problem, int batch, int first_n)
      : first_(static_cast<const T*>(problem.weight.data) +
               problem.weight.offset(batch, smaller(first_n + row(0, lane_row()), problem.n - kFrags), 0)),
        stride_(problem.weight.column_stride) {}

  static TENON_DEVICE int row(int t, int r) { return r * kFrags + t; }

  TENON_DEVICE void prefetch_step(int k) const { prefetch(first_ + (k + lane_row() % 8) * stride_); }
  TENON_DEVICE void load_step(Step& step, int k) const {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) step[e] = *reinterpret_cast<const Words<kFrags / 2>*>(first_ + (k + e) * stride_);
  }
  static TENON_DEVICE Pack operand(const Step& step, int t) {
    Pack pack;
    TENON_UNROLL
    for (int w = 0; w < 4; ++w)
      pack.word[w] = join_halves(step[2 * w].word[t / 2], step[2 * w + 1].word[t / 2], t % 2);
    return pack;
  }

 private:
  const T* first_;
  int64_t stride_;
};

using Partials = float[kWaves][kBlockM][kBlockN + 1];

/// Adds the waves' sums. A thread has one column, in every few rows.
TENON_DEVICE void write_tile(const BatchedLinearProblem& problem, const Partials& partials, int batch,
                             int first_m, int first_n) {
  const int column = thread_index() % kBlockN, n = first_n + column;
  if (n >= problem.n) return;
  const float bias = problem.bias.data != nullptr
                         ? load_as(problem.bias_dtype, problem.bias.data, problem.bias.offset(batch, 0, n))
                         : 0;
  const float factor = problem.out_scale != nullptr ? 1 / *problem.out_scale : 1;
  with_stored_type(problem.out_dtype, [&]<class Out>(Out /*tag*/) {
    TENON_NO_UNROLL
    for (int m = thread_index() / kBlockN; m < smaller(kBlockM, problem.m - first_m); m += kThreads / kBlockN) {
      float sum = 0;
      TENON_UNROLL
      for (int wave = 0; wave < kWaves; ++wave) sum += partials[wave][m][column];
      problem.out.row<Out>(batch, first_m + m)[n] = from_float<Out>((sum + bias) * factor);
    }
  });
}

template <class T, class Weights, int kDepth>
__global__ void __launch_bounds__(kThreads)
    batched_stream_kernel(const BatchedLinearProblem problem, const ops::Divisor m_tiles,
                          const ops::Divisor n_tiles) {
  __shared__ Partials partials;
  const int strip = n_tiles.divide(block_number()), batch = m_tiles.divide(strip);
  const int first_m = (strip - batch * m_tiles.value) * kBlockM;
  const int first_n = (block_number() - strip * n_tiles.value) * kBlockN;
  const int own_k = 32 * wave_index() + 8 * lane_quad();
  const auto within = [&](int k) { return smaller(k, problem.k - 8); };
  const Weights weights(problem, batch, first_n);
  TENON_UNROLL
  for (int d = 0; d < kDepth; ++d) weights.prefetch_step(within(own_k + d * kSweep));
  const T* x_rows[kRowsPerLane];
  TENON_UNROLL
  for (int i = 0; i < kRowsPerLane; ++i) {
    const int m = smaller(first_m + i * kLaneRows + lane_row(), problem.m - 1);
    x_rows[i] = static_cast<const T*>(problem.x.data) + problem.x.offset(batch, m, 0);
  }
  grid_dependency_wait(problem);

  Fragment acc[kFrags] = {};
  TENON_NO_UNROLL
  for (int first = 0; first < problem.k; first += kDepth * kSweep) {
    Pack x[kDepth][kRowsPerLane];
    typename Weights::Step steps[kDepth] = {};
    TENON_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      const int k = first + own_k + d * kSweep;
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) x[d][i] = load(x_rows[i] + k, problem.k - k, true);
      if (k < problem.k) weights.load_step(steps[d], k);
    }
    TENON_UNROLL
    for (int i = 0; i < kDepth * kFrags; ++i)
      mma<T>(acc[i % kFrags], x[i / kFrags], Weights::operand(steps[i / kFrags], i % kFrags));
  }
  each_acc(acc, [&](float& sum, int i, int t, int j) {
    partials[wave_index()][i * kLaneRows + lane_row()][Weights::row(t, kLaneColumns * lane_quad() + j)] = sum;
  });
  __syncthreads();
  write_tile(problem, partials, batch, first_m, first_n);
}

/// Whether each eight elements along the axis of stride `along` are one aligned pack.
bool has_packs(const ops::Strided3& tensor, int64_t along, int64_t across) {
  return along == 1 && across % 8 == 0 && tensor.batch_stride % 8 == 0 && ops::is_aligned(tensor.data, 16);
}
bool is_along_k(const ops::Strided3& tensor) {
  return has_packs(tensor, tensor.column_stride, tensor.row_stride);
}

int64_t tiles(const BatchedLinearProblem& problem) {
  return int64_t{problem.batch} * ceil_div(problem.m, kBlockM) * ceil_div(problem.n, kBlockN);
}

void launch_tiles(const BatchedLinearProblem& problem, const ops::Launch& launch) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<1, 4>(problem.k <= kSweep ? 1 : 4, [&]<int kDepth> {
      launch_kernel(is_along_k(problem.weight) ? batched_stream_kernel<T, AlongK<T>, kDepth>
                                               : batched_stream_kernel<T, AlongN<T>, kDepth>,
                    {tiles(problem), kThreads}, launch, problem, ops::Divisor(ceil_div(problem.m, kBlockM)),
                    ops::Divisor(ceil_div(problem.n, kBlockN)));
    });
  });
}

ops::Need needs(const BatchedLinearProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (problem.weight_dtype != problem.dtype) return "a 16-bit weight";
  const ops::Strided3& w = problem.weight;
  const bool along_n = problem.n % 8 == 0 && has_packs(w, w.row_stride, w.column_stride);
  return ops::unless(problem.k > 0 && problem.k % 8 == 0 && is_along_k(problem.x) && (is_along_k(w) || along_n),
                     "aligned rows of x, and aligned rows or columns of the weight");
}

constexpr Config kConfigs[] = {{.block_m = kBlockM, .block_n = kBlockN, .splits = kWaves}};
const ops::Entry<BatchedLinearProblem> kEntry(
    {.name = "gpu.batched_stream", .configs = kConfigs, .needs = needs, .launch = launch_tiles});

}  // namespace
}  // namespace tenon::gpu
