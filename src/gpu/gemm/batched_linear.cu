// MLA's small batched GEMMs, on fp8, MXFP4 or 16-bit weights.
//
//   out[b, m, n] = (sum over groups g of s[b, m, g] * ws[b, n, g] * sum_{k in g} Q(x)[b, m, k] * w[b, n, k] +
//   bias) / out_scale
//
// x, the weight and its scales have any strides. The codes of both formats are exact in fp16, so that is what
// the matrix cores multiply. 16-bit weights have no Q and no scales.
//
// A wave computes 16 rows by 32 columns of one batch. If that leaves the GPU idle, a block instead runs
// split-K: its waves take the groups of one such tile in turn, and reduce their accumulators in a fixed
// order. With aligned fp8 or 16-bit operands a wave loads 128 columns at once, so a usual group costs one
// trip to memory. The rest of a longer group is read once for its amax and again, from cache, to be
// quantised. The scales are applied in fp32.
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {
namespace {

using ops::BatchedLinearProblem;

constexpr int kThreads = 128;
constexpr int kWaves = kThreads / kWave;
constexpr int kBlockN = 32;
constexpr int kFrags = kBlockN / kLaneRows;

struct Alignment {
  bool x, weight;
};

template <class T>
TENON_DEVICE Raw<T> load_strided(const ops::Strided3& tensor, int batch, int row, int column, int count,
                                 bool aligned) {
  const T* source = static_cast<const T*>(tensor.data) + tensor.offset(batch, row, column);
  return aligned ? load(source, count, true) : gather(source, count, tensor.column_stride);
}

/// Rounds values that are already divided by their scale to codes.
template <bool kFp4>
TENON_DEVICE Pack to_codes(Floats x) {
  if constexpr (kFp4) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] = ops::from_e2m1(ops::to_e2m1(x.v[e]));
    return from_floats<F16>(x);
  } else {
    return widen(from_floats<Fp8>(x));
  }
}

template <class W>
using Stored = std::conditional_t<std::is_same_v<W, Fp4>, Fp8, W>;

/// The bytes of eight weights from column k. They are zero from column `end`.
template <class W>
TENON_DEVICE Raw<Stored<W>> load_weights(const BatchedLinearProblem& problem, int batch, int n, int k,
                                         int end, bool aligned) {
  if constexpr (std::is_same_v<W, Fp4>) {
    return load_strided<Fp8>(problem.weight, batch, n, k / 2, smaller((end - k) / 2, 4), false);
  } else {
    return load_strided<W>(problem.weight, batch, n, k, end - k, aligned);
  }
}

template <class W>
TENON_DEVICE Pack widen_weights(const Raw<Stored<W>>& bytes) {
  if constexpr (std::is_same_v<W, Fp4>) {
    Floats values;
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) values.v[e] = ops::from_e2m1(static_cast<int>(bytes.word[0] >> (4 * e) & 15));
    return from_floats<F16>(values);
  } else {
    return widen(bytes);
  }
}

/// For a 16-bit weight whose rows are neighbours in memory, as W_UK is stored. A lane loads kFrags rows from
/// `n` in each of eight columns, and transposes them.
TENON_DEVICE void load_transposed(Pack (&rows)[kFrags], const BatchedLinearProblem& problem, int batch, int n,
                                  int k, int end) {
  Words<kFrags / 2> columns[8] = {};
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) {
    const auto* const source =
        static_cast<const F16*>(problem.weight.data) + problem.weight.offset(batch, n, k + e);
    if (k < end && n < problem.n) columns[e] = *reinterpret_cast<const Words<kFrags / 2>*>(source);
  }
  TENON_UNROLL
  for (int t = 0; t < kFrags; ++t) {
    TENON_UNROLL
    for (int w = 0; w < 4; ++w)
      rows[t].word[w] = join_halves(columns[2 * w].word[t / 2], columns[2 * w + 1].word[t / 2], t % 2);
  }
}

/// kSteps of 32 columns are loaded at once. More than one takes aligned operands.
template <class T, class W, int kSteps, bool kTransposes = false>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 3)
    batched_linear_kernel(const Release release, const BatchedLinearProblem problem, const Alignment aligned,
                          const bool splits) {
  release_successor(release);
  constexpr bool kFp4 = std::is_same_v<W, Fp4>, kQuantises = !std::is_same_v<W, T>;
  const int64_t wave = splits ? block_index() : block_index() * kWaves + wave_index();
  const int first_n = static_cast<int>(wave % ceil_div(problem.n, kBlockN)) * kBlockN;
  const int64_t strip = wave / ceil_div(problem.n, kBlockN);
  const int first_m = static_cast<int>(strip % ceil_div(problem.m, 16)) * 16;
  if (strip / ceil_div(problem.m, 16) >= problem.batch) return;
  const auto batch = static_cast<int>(strip / ceil_div(problem.m, 16));
  const int first_k = splits ? wave_index() * problem.group : 0;
  const auto row_of = [&](int i) { return first_m + i * kLaneRows + lane_row(); };
  const auto column_of = [&](int t, int j) {
    const int place = kLaneColumns * lane_quad() + j;
    return first_n + (kTransposes ? place * kFrags + t : t * kLaneRows + place);
  };
  constexpr int kLine = 128 / sizeof(Stored<W>);
  TENON_UNROLL
  for (int line = lane(); kSteps > 1 && line < (kTransposes ? 128 : kBlockN * 128 / kLine); line += kWave) {
    const int n = first_n + (kTransposes ? 0 : line % kBlockN),
              k = first_k + (kTransposes ? line : line / kBlockN * kLine);
    if (n < problem.n && k < problem.k)
      prefetch(static_cast<const Stored<W>*>(problem.weight.data) + problem.weight.offset(batch, n, k));
  }
  grid_dependency_wait(problem);
  const float tensor_scale = kFp4 || !kQuantises ? 1 : *static_cast<const float*>(problem.weight_scale.data);
  const float out_scale = problem.out_scale != nullptr ? *problem.out_scale : 1;

  Fragment acc[kFrags] = {};
  for (int first = first_k; first < problem.k; first += splits ? kWaves * problem.group : problem.group) {
    const int end = smaller(first + problem.group, problem.k);
    const auto load_x = [&](int i, int column) {
      const int k = column + 8 * lane_quad();
      return load_strided<T>(problem.x, batch, row_of(i), k, row_of(i) < problem.m ? end - k : 0,
                             kSteps > 1 || aligned.x);
    };
    ops::Scale scales[kRowsPerLane] = {};
    Fragment partial[kFrags] = {};
    TENON_NO_UNROLL
    for (int k = first; k < end; k += 32 * kSteps) {
      Raw<T> x[kSteps][kRowsPerLane];
      Raw<Stored<W>> weights[kSteps][kFrags];
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) x[step][i] = load_x(i, k + 32 * step);
        if constexpr (kTransposes)
          load_transposed(weights[step], problem, batch, first_n + kFrags * lane_row(),
                          k + 32 * step + 8 * lane_quad(), end);
        TENON_UNROLL
        for (int t = 0; t < (kTransposes ? 0 : kFrags); ++t) {
          weights[step][t] =
              load_weights<W>(problem, batch, smaller(first_n + t * kLaneRows + lane_row(), problem.n - 1),
                              k + 32 * step + 8 * lane_quad(), end, kSteps > 1 || aligned.weight);
        }
      }
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) {
        if (k > first || !kQuantises) continue;
        float amax = 0;
        TENON_UNROLL
        for (int step = 0; step < kSteps; ++step) amax = amax_of(to_floats<T>(x[step][i]), amax);
        TENON_NO_UNROLL
        for (int later = k + 32 * kSteps; later < end && !kFp4; later += 32)
          amax = amax_of(to_floats<T>(load_x(i, later)), amax);
        scales[i] =
            ops::scale_for(quad_amax(amax), problem.weight_dtype, kFp4 ? ScaleRule::Even : ScaleRule::Exact);
      }
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Pack codes[kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i)
          codes[i] =
              kQuantises ? to_codes<kFp4>(scaled(to_floats<T>(x[step][i]), scales[i].inverse)) : x[step][i];
        TENON_UNROLL
        for (int t = 0; t < kFrags; ++t)
          mma<std::conditional_t<kQuantises, F16, T>>(partial[t], codes, widen_weights<W>(weights[step][t]));
      }
    }
    each_acc(acc, [&](float& sum, int i, int t, int j) {
      const int64_t offset =
          problem.weight_scale.offset(batch, smaller(column_of(t, j), problem.n - 1), first / 32);
      const float weight_scale =
          kFp4 ? ops::from_e8m0(static_cast<const std::uint8_t*>(problem.weight_scale.data)[offset])
               : tensor_scale;
      sum += kQuantises ? partial[t].v[i][j] * scales[i].value * weight_scale : partial[t].v[i][j];
    });
  }

  if (splits) {
    __shared__ Fragment partials[kWaves][kFrags][kWave];
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) partials[wave_index()][t][lane()] = acc[t];
    __syncthreads();
    if (wave_index() > 0) return;
    each_acc(acc, [&](float& sum, int i, int t, int j) {
      TENON_UNROLL
      for (int other = 1; other < kWaves; ++other) sum += partials[other][t][lane()].v[i][j];
    });
  }

  if (problem.bias.data != nullptr) {
    each_acc(acc, [&](float& sum, int /*i*/, int t, int j) {
      sum += load_as(problem.bias_dtype, problem.bias.data,
                     problem.bias.offset(batch, 0, smaller(column_of(t, j), problem.n - 1)));
    });
  }
  const float factor = 1 / out_scale;
  with_stored_type(problem.out_dtype, [&]<class Out>(Out /*tag*/) {
    each_acc(acc, [&](float& sum, int i, int t, int j) {
      if (row_of(i) < problem.m && column_of(t, j) < problem.n)
        problem.out.row<Out>(batch, row_of(i))[column_of(t, j)] = from_float<Out>(sum * factor);
    });
  });
}

int64_t tiles(const BatchedLinearProblem& problem) {
  return int64_t{problem.batch} * ceil_div(problem.m, 16) * ceil_div(problem.n, kBlockN);
}

/// Split-K pays until there is a tile for each of an SM's four schedulers.
double cost(const BatchedLinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (config.splits == 1) return 1;
  const bool divides = problem.k > problem.group && problem.k < ops::kMaxLength / kWaves;
  return divides ? static_cast<double>(tiles(problem)) / (4 * device.sms) : ops::kUnfit;
}

bool is_transposed(const BatchedLinearProblem& problem) {
  const ops::Strided3& w = problem.weight;
  return w.row_stride == 1 && problem.n % 8 == 0 && ops::is_aligned(w.data, 16) && w.batch_stride % 8 == 0 &&
         w.column_stride % 8 == 0;
}

void launch_batched_linear(const BatchedLinearProblem& problem, const ops::Launch& launch) {
  const auto packs = [&](const ops::Strided3& tensor, int bytes) {
    return problem.k % 8 == 0 && tensor.column_stride == 1 && ops::is_aligned(tensor.data, 8 * bytes) &&
           tensor.batch_stride % 8 == 0 && tensor.row_stride % 8 == 0;
  };
  const int64_t waves = tiles(problem);
  const bool splits = launch.config.splits > 1;
  const Alignment aligned{packs(problem.x, 2), packs(problem.weight, size_of(problem.weight_dtype))};
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    const bool wide = aligned.x && aligned.weight;
    auto* kernel = wide ? batched_linear_kernel<T, Fp8, 4> : batched_linear_kernel<T, Fp8, 1>;
    if (problem.weight_dtype == DType::E2M1X2) kernel = batched_linear_kernel<T, Fp4, 1>;
    if (problem.weight_dtype == problem.dtype)
      kernel = wide ? batched_linear_kernel<T, T, 4> : batched_linear_kernel<T, T, 1>;
    if (problem.weight_dtype == problem.dtype && aligned.x && is_transposed(problem))
      kernel = batched_linear_kernel<T, T, 4, true>;
    launch_kernel(kernel, {splits ? waves : ceil_div(waves, kWaves), kThreads}, launch, Release{}, problem,
                  aligned, splits);
  });
}

constexpr auto kConfigs = ops::with_splits({{.block_m = 16, .block_n = kBlockN}}, {1, kWaves});
const ops::Entry<BatchedLinearProblem> kEntry(
    {.name = "gpu.batched_linear", .configs = kConfigs, .cost = cost, .launch = launch_batched_linear});

}  // namespace
}  // namespace tenon::gpu
