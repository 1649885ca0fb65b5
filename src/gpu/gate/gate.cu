// Gated rows.
//
//   out = x * f(gate),   or with the norm   x * rsqrt(mean(x^2) + eps) * weight * f(gate)
//
// Rows are contiguous and lie at any stride. A team of threads owns a row, and each keeps its first eight
// elements in registers. The rest of a row of over 8,192 is read twice.
#include "core/kernel.h"
#include "gpu/common/teams.h"
#include "gpu/gate/gate.h"

namespace tenon::gpu {
namespace {

using ops::GateProblem;

constexpr int kMostThreads = 1024;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    gate_kernel(const Release release, const GateProblem problem, const Teams teams) {
  release_successor(release);
  __shared__ float partials[kWave];
  const int64_t row = teams.row(block_index());
  const int64_t outer = row / problem.inner_rows, inner = row % problem.inner_rows;
  const int width = row < problem.rows ? problem.width : 0;
  const auto read = [&](const ops::Rows& rows, int column) {
    return to_floats<T>(load(rows.row<T>(outer, inner) + column, width - column, kAligned));
  };
  const int first = teams.column(0), step = 8 * teams.size.value;
  grid_dependency_wait();

  Floats x = read(problem.x, first), z = read(problem.gate, first);
  float factor = 1;
  if (problem.normalises) {
    float squares = sum_of_squares(x);
    TENON_NO_UNROLL
    for (int column = first + step; column < width; column += step)
      squares = sum_of_squares(read(problem.x, column), squares);
    factor = rms_scale(teams.sum(squares, partials), problem.width, problem.eps);
  }
  TENON_NO_UNROLL
  for (int column = first; column < width; column += step) {
    const Floats result = gated(problem, scaled(x, factor), z, column, width - column, kAligned);
    store(problem.out.row<T>(outer, inner) + column, from_floats<T>(result), width - column, kAligned);
    x = read(problem.x, column + step);
    z = read(problem.gate, column + step);
  }
}

void launch_gate(const GateProblem& problem, const ops::Launch& launch) {
  const Teams teams(smaller(ceil_div(problem.width, 8), kMostThreads));
  with_float_type(problem.dtype, [&]<class T>(T /*tag*/) {
    const bool aligned = problem.width % 8 == 0 && problem.x.aligned(sizeof(T)) &&
                         problem.out.aligned(sizeof(T)) && is_aligned(problem, problem.dtype);
    launch_kernel(aligned ? gate_kernel<T, true> : gate_kernel<T, false>,
                  {teams.blocks(problem.rows), teams.threads}, launch, Release{}, problem, teams);
  });
}

const ops::Entry<GateProblem> kEntry({.name = "gpu.gate", .launch = launch_gate});

}  // namespace
}  // namespace tenon::gpu
