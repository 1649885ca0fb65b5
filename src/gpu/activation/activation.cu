// Gated activations.
//
//   out[r, c] = f(x[r, c], x[r, width + c])
//
// Rows are contiguous and lie at any stride. A thread computes eight neighbouring outputs.
#include "core/kernel.h"
#include "gpu/activation/activate.h"
#include "ops/activation/problem.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const Release release, const ActivationProblem problem) {
  release_successor(release);
  const int packs = ceil_div(problem.width, 8);
  const int64_t index = block_index() * kThreads + thread_index();
  const int64_t row = index / packs;
  const int column = 8 * static_cast<int>(index % packs);
  const int count = row < problem.rows ? problem.width - column : 0;
  const T* x = problem.x.row<T>(row / problem.inner_rows, row % problem.inner_rows) + column;
  T* out = problem.out.row<T>(row / problem.inner_rows, row % problem.inner_rows) + column;
  grid_dependency_wait();
  const Raw<T> gate = load(x, count, kAligned);
  const Raw<T> up = load(x + problem.width, count, kAligned);
  store(out, from_floats<T>(activate(problem, to_floats<T>(gate), to_floats<T>(up))), count, kAligned);
}

void launch_activation(const ActivationProblem& problem, const ops::Launch& launch) {
  with_float_type(problem.dtype, [&]<class T>(T /*tag*/) {
    const bool aligned =
        problem.width % 8 == 0 && problem.x.aligned(sizeof(T)) && problem.out.aligned(sizeof(T));
    launch_kernel(aligned ? activation_kernel<T, true> : activation_kernel<T, false>,
                  {ceil_div(problem.rows * ceil_div(problem.width, 8), kThreads), kThreads}, launch,
                  Release{}, problem);
  });
}

const ops::Entry<ops::ActivationProblem> kEntry({.name = "gpu.activation", .launch = launch_activation});

}  // namespace
}  // namespace tenon::gpu
