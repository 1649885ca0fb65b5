// Linear layers whose rows cannot be read 16 bytes at a time, such as those of an odd K.
//
//   copy[row, k] = k < K ? source[row, k] : 0      for k up to the next whole chunk
//
// x and the weight, whichever needs it, are copied to plain aligned rows in the workspace, and any linear
// kernel then runs on the copies. The weight goes through in slabs, each followed by its product, so that
// the workspace grows with x and not with the weight.
//
// A thread copies a chunk.
#include "gpu/kernels.h"
#include "gpu/linear_operands.h"

namespace tenon::gpu {
namespace {

using ops::LinearProblem;

constexpr int kThreads = 256;
constexpr int kSlabStep = 256;            ///< Rows in whole tiles and whole blocks of scales
constexpr int64_t kLeastSlab = 16 << 20;  ///< Bytes: enough to hide a launch, and still within L2

/// Rows of a copy start on whole cache lines.
TENON_INLINE int copy_chunks(const LinearProblem& p) { return ceil_div(ceil_div(p.k, p.chunk), 8) * 8; }

/// Copies the weight of `p`.
__global__ void __launch_bounds__(kThreads) realign_kernel(const LinearProblem p, Pack* copy) {
  const int row_chunks = ceil_div(p.k, p.chunk);
  const int row_blocks = ceil_div(row_chunks, kThreads);
  const int row = static_cast<int>(blockIdx.x / row_blocks);
  const int chunk = static_cast<int>(blockIdx.x % row_blocks) * kThreads + thread_index();
  const int element_bytes = 16 / p.chunk;
  const I8* source = static_cast<const I8*>(p.weight.data) +
                     (p.weight_row(row) + int64_t{chunk} * p.weight_chunk_stride()) * element_bytes;
  const int bytes_left = p.k * element_bytes - 16 * chunk;
  await_inputs();
  if (chunk >= row_chunks) return;
  copy[int64_t{row} * copy_chunks(p) + chunk] =
      chunk > 0 && bytes_left >= 32 ? cut_chunk(source, 16) : load_chunk<false>(source, bytes_left, false);
}

ops::Rows copy_weight(const LinearProblem& p, char* copy, const ops::Launch& where) {
  const int row_chunks = ceil_div(p.k, p.chunk);
  launch(realign_kernel, {int64_t{p.n} * ceil_div(row_chunks, kThreads), kThreads}, where, p,
         reinterpret_cast<Pack*>(copy));
  return {copy, int64_t{copy_chunks(p)} * p.chunk, 0};
}

/// Rows first ... first + rows - 1 of the weight, and their columns of the output.
LinearProblem slab(LinearProblem p, int first, int rows) {
  const auto skip = [](const void* data, int64_t elements, DType type) {
    return const_cast<char*>(static_cast<const char*>(data)) + elements * size_of(type);
  };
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
    if (p.k == 0) return;
    if (!p.in_chunks(p.x)) x_rows = p.m;
    const int64_t rows = ceil_div(larger<int64_t>(p.m, kLeastSlab / row_bytes), kSlabStep) * kSlabStep;
    if (!p.in_chunks(p.weight)) weight_rows = static_cast<int>(smaller<int64_t>(rows, p.n));
  }
};

}  // namespace

std::size_t linear_realign_workspace(const LinearProblem& p) {
  const Copies copies(p);
  return (copies.x_rows + copies.weight_rows) * copies.row_bytes;
}

void linear_realign(LinearLauncher* launcher, LinearProblem p, const ops::Launch& where) {
  const Copies copies(p);
  auto* const workspace = static_cast<char*>(where.workspace);
  if (copies.x_rows > 0) {
    LinearProblem x_as_weight = p;
    x_as_weight.weight = p.x;
    x_as_weight.n = p.m;
    x_as_weight.shuffled = false;
    p.x = copy_weight(x_as_weight, workspace, where);
  }
  if (copies.weight_rows == 0) return launcher(p, where);
  for (int first = 0; first < p.n; first += copies.weight_rows) {
    LinearProblem part = slab(p, first, copies.weight_rows);
    part.weight = copy_weight(part, workspace + copies.x_rows * copies.row_bytes, where);
    part.shuffled = false;
    part.k = ceil_div(p.k, p.chunk) * p.chunk;
    launcher(part, where);
  }
}

}  // namespace tenon::gpu
