// Linear layers whose rows cannot be read 16 bytes at a time, such as those of an odd K.
//
//   copy[row, k] = k < K ? source[row, k] : 0      for k up to the next whole chunk
//
// x and the weight, whichever needs it, are copied to plain aligned rows in the workspace, and any linear
// kernel then runs on the copies. The weight goes through in slabs, each followed by its product, so that
// the workspace grows with x and not with the weight. An x too large for it goes through in slices.
//
// A thread copies one chunk from each of four rows. One launch copies x and the first slab.
#include "gpu/arch/ceiling.h"
#include "gpu/common/unaligned.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kThreads = 128;
constexpr int kRowsAtOnce = 4;
constexpr int kSlabStep = 256;            ///< Rows in whole tiles and whole blocks of scales
constexpr int64_t kLeastSlab = 16 << 20;  ///< Bytes: enough to hide a launch, and still within L2

/// Rows of a copy start on whole cache lines.
int copy_chunks(const LinearProblem& p) { return ceil_div(ceil_div(p.k, p.chunk), 8) * 8; }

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
  const int group = schedule.row_blocks.divide(static_cast<int>(block_index()));
  const int chunk =
      (static_cast<int>(block_index()) - group * schedule.row_blocks.value) * kThreads + thread_index();
  const Copy copy = group < schedule.x_groups ? x : weight;
  const int first_row = (group < schedule.x_groups ? group : group - schedule.x_groups) * kRowsAtOnce;
  const int bytes = schedule.row_bytes - 16 * chunk;
  await_inputs();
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
LinearProblem realigned(LinearProblem p, Pack* x_target, Pack* weight_target, const ops::Launch& where) {
  const int element_bytes = 16 / p.chunk;
  const auto redirect = [&](ops::Rows& operand, int rows, bool shuffled, Pack* target) {
    if (target == nullptr) return Copy{};
    const Copy copy{static_cast<const char*>(operand.data),
                    (shuffled ? p.weight_k : operand.outer_stride) * element_bytes,
                    rows,
                    shuffled,
                    is_framed(operand, rows, p.k, element_bytes, shuffled),
                    target};
    operand = {target, int64_t{copy_chunks(p)} * p.chunk, 0};
    return copy;
  };
  const Copy x = redirect(p.x, p.m, false, x_target);
  const Copy weight = redirect(p.weight, p.n, p.shuffled, weight_target);
  if (weight.rows > 0) p.shuffled = false;
  const Schedule schedule{p.k * element_bytes, copy_chunks(p),
                          ops::Divisor(ceil_div(copy_chunks(p), kThreads)), ceil_div(x.rows, kRowsAtOnce)};
  const int64_t groups = schedule.x_groups + ceil_div(weight.rows, kRowsAtOnce);
  launch(realign_kernel, {groups * schedule.row_blocks.value, kThreads}, where, x, weight, schedule);
  return p;
}

char* skip(const void* data, int64_t elements, DType type) {
  return const_cast<char*>(static_cast<const char*>(data)) + elements * size_of(type);
}

/// Rows first ... first + rows - 1 of x and of the output.
LinearProblem slice(LinearProblem p, int first, int rows) {
  p.m = smaller(rows, p.m - first);
  p.x.data = skip(p.x.data, p.x.offset(first), p.dtype);
  p.out.data = skip(p.out.data, p.out.offset(first), p.out_dtype);
  p.x_scale.data = p.x_scale.address(first);
  return p;
}

/// Rows first ... first + rows - 1 of the weight, and their columns of the output.
LinearProblem slab(LinearProblem p, int first, int rows) {
  p.n = smaller(rows, p.n - first);
  p.weight.data = skip(p.weight.data, p.weight_row(first), p.dtype);
  p.out.data = skip(p.out.data, first, p.out_dtype);
  if (p.bias != nullptr) p.bias = skip(p.bias, first, p.bias_dtype);
  p.weight_scale.data += (p.block_scales ? first / ops::kScaleBlock : first) * p.weight_scale.row_stride;
  return p;
}

/// The rows that the workspace holds.
struct Copies {
  int64_t row_bytes;
  int x_rows = 0, weight_rows = 0;

  explicit Copies(const LinearProblem& p) : row_bytes(int64_t{16} * copy_chunks(p)) {
    if (p.aligned()) return;
    const auto room = static_cast<int64_t>(workspace_ceiling()) / 2 / row_bytes;  // For each operand
    if (!p.in_chunks(p.x)) x_rows = static_cast<int>(ceil_div(p.m, ceil_div(p.m, larger<int64_t>(room, 1))));
    const int64_t wanted = ceil_div(larger<int64_t>(p.m, kLeastSlab / row_bytes), kSlabStep);
    const int64_t rows = clamped<int64_t>(room / kSlabStep, 1, wanted) * kSlabStep;
    if (!p.in_chunks(p.weight)) weight_rows = static_cast<int>(smaller<int64_t>(rows, p.n));
  }
};

void multiply_slice(LinearLauncher* launcher, LinearProblem p, const Copies& copies,
                    const ops::Launch& where) {
  auto* const workspace = static_cast<Pack*>(where.workspace);
  Pack* x_target = copies.x_rows > 0 ? workspace : nullptr;
  if (copies.weight_rows == 0)
    return launcher(x_target != nullptr ? realigned(p, x_target, nullptr, where) : p, where);
  Pack* const weight_target = workspace + int64_t{copies.x_rows} * copy_chunks(p);
  for (int first = 0; first < p.n; first += copies.weight_rows) {
    LinearProblem part = realigned(slab(p, first, copies.weight_rows), x_target, weight_target, where);
    p.x = part.x;
    x_target = nullptr;
    part.k = ceil_div(p.k, p.chunk) * p.chunk;
    launcher(part, where);
  }
}

}  // namespace

std::size_t linear_realign_workspace(const LinearProblem& p) {
  const Copies copies(p);
  return (copies.x_rows + copies.weight_rows) * copies.row_bytes;
}

void linear_realign(LinearLauncher* launcher, LinearProblem p, const ops::Launch& where) {
  const Copies copies(p);
  const int rows = copies.x_rows > 0 ? copies.x_rows : p.m;
  for (int first = 0; first < p.m; first += rows)
    multiply_slice(launcher, slice(p, first, rows), copies, where);
}

}  // namespace tenon::gpu
