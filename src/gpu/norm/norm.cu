// RMSNorm and LayerNorm.
//
//   s = x + x_bias + residual;   out = (s - mean) * rsqrt(mean((s - mean)^2) + eps) * weight + bias
//
// where RMSNorm takes the mean as 0. Rows are contiguous and lie at any stride.
//
// A team of threads owns a row: part of a wave for a short row, else the whole block. Each thread keeps
// kPacks packs of s in registers, so memory is crossed once. With kPacks = 0, for rows that are unaligned or
// too long, each pass reads the row again; outputs are written only in the last, so they may be the inputs.
//
// kPacks = 1 is for few rows, where the time is that of one block's loads and instructions. The block
// prefetches its row to L2 before the grid dependency wait, as one block on each SM does in any launch; four
// are 25% slower at 512 x 4,096 on an H200. With kPlain, the options that a plain RMSNorm lacks are compiled
// out.
#include "core/kernel.h"
#include "gpu/norm/row.h"

namespace tenon::gpu {
namespace {

/// An NVIDIA SM has 64 registers for each of 1,024 threads, and more packs need more.
constexpr int max_threads(int packs) { return packs == 1 ? 1024 : 512; }

/// Four packs of 16 bits fit in 80 registers, which a bound of 768 threads holds them to. With any more, an
/// SM has two blocks of 256 threads for three, and a LayerNorm of 8,192 is 24% slower on an H200.
template <class T, int kPacks>
constexpr int kThreadBound = kPacks == 4 && sizeof(T) == 2 ? 768 : max_threads(kPacks);

/// Whether s is stored before the reduction, which keeps memory busy during it: 5% quicker at a width of
/// 7,168 on an H200. No AMD card has timed that.
template <int kPacks>
constexpr bool kStoresEarly = kPacks == 1 || (kPacks > 1 && kWave == 32);

template <class T, int kPacks, bool kPlain>
__global__ void __launch_bounds__((kThreadBound<T, kPacks>))
    norm_kernel(const Release release, const NormProblem given, const Teams teams, const bool aligned,
                const int early_blocks) {
  release_successor(release);
  const NormProblem problem = kPlain ? as_plain(given) : given;
  __shared__ float partials[2][kWave];
  const int64_t index = teams.row(block_index());
  const NormRow<T> row{problem, index / problem.inner_rows, index % problem.inner_rows,
                       index < problem.rows ? problem.width : 0, kPacks > 0 || aligned};
  const auto column_of = [&](int pack) { return teams.column(pack); };
  if (kPacks == 1 || block_number() < early_blocks) {
    TENON_UNROLL
    for (int i = 0; i < kPacks; ++i) row.prefetch_pack(column_of(i));
  }
  grid_dependency_wait();

  constexpr int kSlots = kPacks > 0 ? kPacks : 1;
  Raw<T> x[kSlots];
  Raw<T> residual[kSlots];
  Raw<T> weight[kSlots];
  Floats kept[kSlots];
  TENON_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    x[i] = row.read(problem.x, column_of(i));
    residual[i] = row.read(problem.residual, column_of(i));
    weight[i] = row.read(problem.weight, column_of(i));
  }
  TENON_UNROLL
  for (int i = 0; i < kPacks; ++i) kept[i] = row.sum(x[i], residual[i], column_of(i));
  if constexpr (kStoresEarly<kPacks>) {
    TENON_UNROLL
    for (int i = 0; i < kPacks; ++i) row.write(problem.residual_out, kept[i], column_of(i));
  }

  // Calls visit(s, weight, column) for each of this thread's packs.
  const auto each_pack = [&](auto visit) {
    if constexpr (kPacks > 0) {
      TENON_UNROLL
      for (int i = 0; i < kPacks; ++i) visit(kept[i], weight[i], column_of(i));
    } else {
      for (int c = column_of(0); c < row.width; c += 8 * teams.size.value) {
        visit(row.sum(row.read(problem.x, c), row.read(problem.residual, c), c), row.read(problem.weight, c),
              c);
      }
    }
  };

  float mean = 0;
  if (problem.centre) {
    each_pack([&](const Floats& s, const Raw<T>& /*weight*/, int /*column*/) {
      TENON_UNROLL
      for (const float value : s.v) mean += value;
    });
    mean = teams.sum(mean, partials[0]) / static_cast<float>(problem.width);
  }
  float squares = 0;
  each_pack([&](const Floats& s, const Raw<T>& /*weight*/, int column) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {
      if (column + (kPacks > 0 ? 0 : e) < row.width) squares += (s.v[e] - mean) * (s.v[e] - mean);
    }
  });
  const float scale = row.scale(teams.sum(squares, partials[1]));
  each_pack([&](const Floats& s, const Raw<T>& w, int column) {
    const Floats result = row.normalised(s, w, column, mean, scale);
    if constexpr (!kStoresEarly<kPacks>) row.write(problem.residual_out, s, column);
    row.write(problem.out, result, column);
  });
}

void launch_norm(const NormProblem& problem, const ops::Launch& launch) {
  with_float_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_value<0, 1, 2, 4>(kept_packs(launch.config), [&]<int kPacks>() {
      const Teams teams(smaller(ceil_div(problem.width, 8 * larger(kPacks, 1)), max_threads(kPacks)));
      auto* kernel = is_plain(problem) ? norm_kernel<T, kPacks, kPacks != 0> : norm_kernel<T, kPacks, false>;
      launch_kernel(kernel, {teams.blocks(problem.rows), teams.threads}, launch, Release{}, problem, teams,
                    is_aligned(problem), launch.device->sms);
    });
  });
}

double cost(const NormProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int packs = kept_packs(config);
  if (packs > 0 && (problem.width > 8 * packs * max_threads(packs) || !is_aligned(problem)))
    return ops::kUnfit;
  // On an H200, one pack a thread is the quickest only while an SM has one row, or a few short ones, and a
  // block 512 threads at most.
  const int row_packs = ceil_div(problem.width, 8);
  const bool few_rows = row_packs <= 512 && problem.rows <= clamped(256 / row_packs, 1, 4) * device.sms;
  // With many rows, the general kernel is 4% slower there in blocks of over 256 threads.
  const bool large_blocks = !is_plain(problem) && problem.rows > 2 * device.sms && packs > 0 && packs < 4 &&
                            row_packs > packs * 256;
  return row_cost(packs, few_rows) + (large_blocks ? 3 : 0);
}

constexpr Config kConfigs[] = {keeping(1), keeping(2), keeping(4), keeping(0)};
const ops::Entry<NormProblem> kEntry(
    {.name = "gpu.norm", .configs = kConfigs, .cost = cost, .launch = launch_norm});

}  // namespace
}  // namespace tenon::gpu
