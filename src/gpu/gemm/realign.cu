// Linear layers whose rows cannot be read 16 bytes at a time, such as those of an odd K.
//
//   copy[row, k] = k < K ? source[row, k] : 0      for k up to the next whole chunk
//
// x and the weight, whichever needs it, are copied to plain aligned rows in the workspace, and any linear
// kernel then runs on the copies. The weight goes through in slabs, each followed by its GEMM, so that the
// workspace grows with x and not with the weight. An x too large for it goes through in slices.
//
// A thread copies one chunk from each of four rows. One launch copies x and the first slab.
#include "core/cost.h"
#include "gpu/arch/ceiling.h"
#include "gpu/common/unaligned.h"
#include "gpu/gemm/realign.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kThreads = 128;
constexpr int kRowsAtOnce = 4;
constexpr int kSlabStep = 256;            ///< Rows in whole tiles and whole blocks of scales
constexpr int64_t kLeastSlab = 16 << 20;  ///< Bytes: enough to hide a launch, and still within L2

/// Rows of a copy start on whole cache lines.
int copy_chunks(int k, int chunk) { return ceil_div(ceil_div(k, chunk), 8) * 8; }
int copy_chunks(const LinearProblem& problem) { return copy_chunks(problem.k, problem.chunk); }

/// The copying of one operand. Sizes are in bytes.
struct Copy {
  const char* source = nullptr;
  int64_t row_stride = 0;
  int rows = 0;
  bool shuffled = false, framed = false;
  Pack* target = nullptr;

  TENON_DEVICE const char* chunk(int row, int index) const {
    return source + (shuffled ? (row & ~15) * row_stride + (row & 15) * 16 + int64_t{index} * 256
                              : row * row_stride + int64_t{index} * 16);
  }
};

struct Schedule {
  int row_bytes, target_chunks;
  ops::Divisor row_blocks;
  int x_groups;  ///< Of kRowsAtOnce rows; those of the weight follow.
};

__global__ void __launch_bounds__(kThreads)
    realign_kernel(const Copy x, const Copy weight, const Schedule schedule) {
  const int group = schedule.row_blocks.divide(block_number());
  const int chunk = (block_number() - group * schedule.row_blocks.value) * kThreads + thread_index();
  const Copy copy = group < schedule.x_groups ? x : weight;
  const int first_row = (group < schedule.x_groups ? group : group - schedule.x_groups) * kRowsAtOnce;
  const int bytes = schedule.row_bytes - 16 * chunk;
  grid_dependency_wait();
  if (bytes <= 0) return;
  Window<1> windows[kRowsAtOnce];
  const auto source = [&](int i) { return copy.chunk(smaller(first_row + i, copy.rows - 1), chunk); };
  if (copy.framed || (chunk > 0 && bytes >= 32)) {
    TENON_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) windows[i].load(source(i), bytes, 16);
  } else {
    TENON_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) windows[i].gather(source(i), bytes, 16);
  }
  TENON_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    windows[i].cut();
    if (bytes < 16) windows[i].trim(bytes);
    if (first_row + i < copy.rows)
      copy.target[int64_t{first_row + i} * schedule.target_chunks + chunk] = windows[i].chunk(0);
  }
}

/// Copies the operands that have a target, and returns the problem on the copies.
LinearProblem copied(LinearProblem problem, Pack* x_target, Pack* weight_target, const ops::Launch& launch) {
  const int element_bytes = 16 / problem.chunk;
  const auto redirect = [&](ops::Rows& operand, int rows, bool shuffled, Pack* target) {
    if (target == nullptr) return Copy{};
    const int64_t stride = (shuffled ? problem.weight_k : operand.outer_stride) * element_bytes;
    const bool framed = is_framed(operand, rows, problem.k, element_bytes, shuffled);
    const Copy copy{static_cast<const char*>(operand.data), stride, rows, shuffled, framed, target};
    operand = {target, int64_t{copy_chunks(problem)} * problem.chunk, 0};
    return copy;
  };
  const Copy x = redirect(problem.x, problem.m, false, x_target);
  const Copy weight = redirect(problem.weight, problem.n, problem.shuffled, weight_target);
  if (weight.rows > 0) problem.shuffled = false;
  const Schedule schedule{problem.k * element_bytes, copy_chunks(problem),
                          ops::Divisor(ceil_div(copy_chunks(problem), kThreads)),
                          ceil_div(x.rows, kRowsAtOnce)};
  const int64_t groups = schedule.x_groups + ceil_div(weight.rows, kRowsAtOnce);
  launch_kernel(realign_kernel, {groups * schedule.row_blocks.value, kThreads}, launch, x, weight, schedule);
  return problem;
}

char* skip(const void* data, int64_t elements, DType type) {
  return const_cast<char*>(static_cast<const char*>(data)) + elements * size_of(type);
}

/// Rows first ... first + rows - 1 of x and of the output.
LinearProblem slice(LinearProblem problem, int first, int rows) {
  problem.m = smaller(rows, problem.m - first);
  problem.x.data = skip(problem.x.data, problem.x.offset(first), problem.dtype);
  problem.out.data = skip(problem.out.data, problem.out.offset(first), problem.out_dtype);
  problem.x_scale.data = problem.x_scale.address(first);
  return problem;
}

/// Rows first ... first + rows - 1 of the weight, and their columns of the output.
LinearProblem slab(LinearProblem problem, int first, int rows) {
  problem.n = smaller(rows, problem.n - first);
  problem.weight.data = skip(problem.weight.data, problem.weight_row(first), problem.dtype);
  problem.out.data = skip(problem.out.data, first, problem.out_dtype);
  if (problem.bias != nullptr) problem.bias = skip(problem.bias, first, problem.bias_dtype);
  problem.weight_scale.data +=
      (problem.block_scales ? first / ops::kScaleBlock : first) * problem.weight_scale.row_stride;
  return problem;
}

/// The rows that the workspace holds.
struct Copies {
  int64_t row_bytes;
  int x_rows = 0, weight_rows = 0;

  explicit Copies(const LinearProblem& problem) : row_bytes(int64_t{16} * copy_chunks(problem)) {
    if (problem.aligned()) return;
    const auto room = static_cast<int64_t>(workspace_ceiling()) / 2 / row_bytes;  // For each operand
    if (!problem.in_chunks(problem.x))
      x_rows = static_cast<int>(ceil_div(problem.m, ceil_div(problem.m, larger<int64_t>(room, 1))));
    const int64_t wanted = ceil_div(larger<int64_t>(problem.m, kLeastSlab / row_bytes), kSlabStep);
    const int64_t rows = clamped<int64_t>(room / kSlabStep, 1, wanted) * kSlabStep;
    if (!problem.weight_aligned()) weight_rows = static_cast<int>(smaller<int64_t>(rows, problem.n));
  }
};

void multiply_slice(LinearLauncher* launcher, LinearProblem problem, const Copies& copies,
                    const ops::Launch& launch) {
  auto* const workspace = static_cast<Pack*>(launch.workspace);
  Pack* x_target = copies.x_rows > 0 ? workspace : nullptr;
  if (copies.weight_rows == 0)
    return launcher(x_target != nullptr ? copied(problem, x_target, nullptr, launch) : problem, launch);
  Pack* const weight_target = workspace + int64_t{copies.x_rows} * copy_chunks(problem);
  for (int first = 0; first < problem.n; first += copies.weight_rows) {
    LinearProblem part = copied(slab(problem, first, copies.weight_rows), x_target, weight_target, launch);
    problem.x = part.x;
    x_target = nullptr;
    part.k = ceil_div(problem.k, problem.chunk) * problem.chunk;
    launcher(part, launch);
  }
}

}  // namespace

std::size_t aligned_copy_bytes(int rows, int k) { return sizeof(Pack) * rows * copy_chunks(k, 8); }

ops::Rows aligned_copy(const ops::Rows& source, int rows, int k, void* target, const ops::Launch& launch) {
  LinearProblem problem;
  problem.m = rows;
  problem.k = k;
  problem.x = source;
  return copied(problem, static_cast<Pack*>(target), nullptr, launch).x;
}

std::size_t realigned_bytes(const LinearProblem& problem) {
  const Copies copies(problem);
  return (copies.x_rows + copies.weight_rows) * copies.row_bytes;
}

void launch_realigned(LinearLauncher* launcher, const LinearProblem& problem, const ops::Launch& launch) {
  if (problem.aligned()) return launcher(problem, launch);
  const Copies copies(problem);
  const int rows = copies.x_rows > 0 ? copies.x_rows : problem.m;
  for (int first = 0; first < problem.m; first += rows)
    multiply_slice(launcher, slice(problem, first, rows), copies, launch);
}

/// Slices of x are left out, so that the ceiling on the workspace changes no choice.
double realigned_cost(LinearCost* cost, const LinearProblem& problem, const ops::DeviceInfo& device,
                      const Config& config) {
  const Copies copies(problem);
  const int rows = copies.weight_rows > 0 ? copies.weight_rows : problem.n;
  const auto slab_cost = [&](int n) {
    LinearProblem part = problem;
    part.n = n;
    const double copy =
        2 + ops::memory_time(2.0 * n * copies.row_bytes, device);  // A launch, a read and a write
    return copy + cost(part, device, config);
  };
  const int slabs = problem.n / rows;
  return slabs * slab_cost(rows) + (problem.n % rows != 0 ? slab_cost(problem.n % rows) : 0);
}

}  // namespace tenon::gpu
