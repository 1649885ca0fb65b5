// Joins any number of attention results by their log-sum-exps (lse_merge.h), and divides by out_scale.
//
// Each part and the output are [tokens, heads, D]. A team owns a head (gpu/common/teams.h). A thread takes
// eight elements at a time, has kInFlight parts in flight, and never reads one that is empty.
#include "core/kernel.h"
#include "gpu/attention/lse_merge.h"
#include "gpu/common/teams.h"

namespace tenon::gpu {
namespace {

using ops::MergeProblem;

constexpr int kMaxThreads = 256;

template <class T, int kInFlight>
__global__ void __launch_bounds__(kMaxThreads)
    merge_kernel(const MergeProblem problem, const Teams teams, const bool aligned) {
  using Row = Merged<1, false>;
  const int64_t row = teams.row(block_index());
  const int64_t token = row / problem.heads;
  const auto head = static_cast<int>(row - token * problem.heads);
  const bool live = token < problem.tokens;
  grid_dependency_wait();

  float lse = 0;
  for (int d = teams.column(0); live && d < larger(problem.head_size, 1); d += 8 * teams.size.value) {
    const int count = problem.head_size - d;
    Row merged = Row::empty();
    for (int first = 0; first < problem.parts; first += kInFlight) {
      merged.template add<kInFlight>([&](int i) {
        const float own = problem.part_lse(first + i, token, head);
        const T* const source = problem.part_row<T>(first + i, token, head) + d;
        return Row{{to_floats<T>(load(source, own == -INFINITY ? 0 : count, aligned))}, own, 1};
      });
    }
    lse = merged.max + logf(merged.sum);
    const float divisor = problem.out_scale != nullptr ? merged.sum * *problem.out_scale : merged.sum;
    const Floats result = scaled(merged.values[0], merged.sum == 0 ? 0 : 1 / divisor);
    if (ops::is_fp8(problem.out_dtype)) {
      store(problem.out.row<Fp8>(token, head) + d, from_floats<Fp8>(result), count, aligned);
    } else {
      store(problem.out.row<T>(token, head) + d, from_floats<T>(result), count, aligned);
    }
  }
  __syncthreads();  // The output's LSE may be a part's, which the whole team has now read.
  if (live && teams.column(0) == 0 && problem.lse.data != nullptr) problem.lse.at(token, head) = lse;
}

template <class Problem>
void launch_merge(const Problem& problem, const ops::Launch& launch) {
  const Teams teams(clamped(ceil_div(problem.head_size, 8), 1, kMaxThreads));
  with_float_type(problem.dtype, [&]<class T>(T /*tag*/) {
    const bool aligned = problem.head_size % 8 == 0 && problem.part_stride % 8 == 0 &&
                         problem.first.aligned(sizeof(T)) && problem.rest.aligned(sizeof(T)) &&
                         problem.out.aligned(size_of(problem.out_dtype));
    launch_kernel(problem.parts <= 2 ? merge_kernel<T, 2> : merge_kernel<T, 8>,
                  {teams.blocks(int64_t{problem.tokens} * problem.heads), teams.threads}, launch, problem,
                  teams, aligned);
  });
}

const ops::Entry<MergeProblem> kEntry({.name = "gpu.merge", .launch = launch_merge});
const ops::Entry<ops::MergePartsProblem> kPartsEntry({.name = "gpu.merge_parts", .launch = launch_merge});

}  // namespace
}  // namespace tenon::gpu
