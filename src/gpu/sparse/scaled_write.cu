// Writes the indexer's cache, and MLA's scaled one.
//
//   scale = 2^ceil(log2(max(amax / largest code, least scale)));   code = x / scale      for each 128
//   elements
//
// Sixteen lanes own such a group, with eight elements each. Those of a token's first group also copy its rope
// part.
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/sparse/problem.h"

namespace tenon::gpu {
namespace {

using ops::ScaledWriteProblem;

constexpr int kThreads = 128, kGroupLanes = ops::kIndexSize / 8;

__global__ void __launch_bounds__(kThreads)
    scaled_write_kernel(const ScaledWriteProblem problem, const bool aligned) {
  const int64_t item = block_index() * (kThreads / kGroupLanes) + thread_index() / kGroupLanes;
  const auto token = static_cast<int>(smaller<int64_t>(item / problem.groups, problem.tokens - 1));
  const auto group = static_cast<int>(item % problem.groups);
  const int own = thread_index() % kGroupLanes, column = group * ops::kIndexSize + 8 * own;
  const bool copies = problem.rope.data != nullptr && column < ops::kMaxRope;
  grid_dependency_wait();
  const ops::KeyPlace place = problem.place(token);
  const Pack rope = load(problem.rope.row<F16>(token) + column, copies ? 8 : 0, aligned);
  const Floats x = to_floats(problem.dtype, load(problem.x.row<F16>(token) + column, 8, aligned));
  const float scale = problem.scale(group_amax(amax_of(x), kGroupLanes));
  if (place.block < 0 || item >= int64_t{problem.tokens} * problem.groups) return;

  char* const row = problem.cache.row(place);
  const Raw<Fp8> codes = from_floats<Fp8>(scaled(x, 1 / scale));
  auto* const words =
      reinterpret_cast<uint32_t*>(row + column / 16 * problem.cache.chunk_stride() + column % 16);
  words[0] = codes.word[0];
  words[1] = codes.word[1];
  if (own == 0) problem.cache.scale(place)[group] = scale;
  if (copies) reinterpret_cast<Pack*>(row + ops::kRowRopeAt)[own] = rope;
}

void launch_write(const ScaledWriteProblem& problem, const ops::Launch& launch) {
  launch_kernel(scaled_write_kernel,
                {ceil_div(int64_t{problem.tokens} * problem.groups, kThreads / kGroupLanes), kThreads},
                launch, problem, problem.x.aligned(2) && problem.rope.aligned(2));
}

const ops::Entry<ScaledWriteProblem> kEntry({.name = "gpu.scaled_write", .launch = launch_write});

}  // namespace
}  // namespace tenon::gpu
