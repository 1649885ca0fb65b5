// Gated activations.
//
//   out[r, c] = f(x[r, c], x[r, width + c])
//
// Rows are contiguous and lie at any stride. A thread computes eight neighbouring outputs.
#include "gpu/activation/activate.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) activation_kernel(const ActivationProblem p) {
  const int packs = ceil_div(p.width, 8);
  const int64_t index = block_index() * kThreads + thread_index();
  const int64_t row = index / packs;
  const int column = 8 * static_cast<int>(index % packs);
  const int count = row < p.rows ? p.width - column : 0;
  const T* x = p.x.row<T>(row / p.inner_rows, row % p.inner_rows) + column;
  T* out = p.out.row<T>(row / p.inner_rows, row % p.inner_rows) + column;
  await_inputs();
  const Raw<T> gate = load(x, count, kAligned);
  const Raw<T> up = load(x + p.width, count, kAligned);
  store(out, from_floats<T>(activate(p, to_floats<T>(gate), to_floats<T>(up))), count, kAligned);
}

}  // namespace

void activation(const ActivationProblem& p, const ops::Launch& where) {
  with_float_type(p.dtype, [&]<class T>(T /*tag*/) {
    const bool aligned = p.width % 8 == 0 && p.x.aligned(sizeof(T)) && p.out.aligned(sizeof(T));
    launch(aligned ? activation_kernel<T, true> : activation_kernel<T, false>,
           {ceil_div(p.rows * ceil_div(p.width, 8), kThreads), kThreads}, where, p);
  });
}

}  // namespace tenon::gpu
