// Gated activations.
//
//   out[r, c] = f(x[r, c], x[r, width + c])
//
// Rows are contiguous and lie at any stride. A thread computes eight neighbouring outputs.
#include "gpu/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

using ops::ActivationProblem;

constexpr int kThreads = 128;

TENON_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.44269504F * x)); }

TENON_DEVICE Floats activate(const ActivationProblem& p, Floats gate, Floats up) {
  if (p.limit > 0) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {  // By comparisons, which let NaN through.
      gate.v[e] = smaller(gate.v[e], p.limit);
      up.v[e] = larger(smaller(up.v[e], p.limit), -p.limit);
    }
  }
  const auto apply = [&](auto f) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) gate.v[e] = f(gate.v[e], up.v[e]);
  };
  switch (p.activation) {
    case Activation::Silu:
      apply([](float g, float u) { return g * sigmoid(g) * u; });
      break;
    case Activation::Gelu:  // erfc, because 1 + erf cancels for negative g.
      apply([](float g, float u) { return 0.5F * g * erfcf(-0.70710678F * g) * u; });
      break;
    case Activation::GeluTanh:  // (1 + tanh y) / 2 = sigmoid(2y)
      apply([](float g, float u) { return g * sigmoid(1.59576912F * (g + 0.044715F * g * g * g)) * u; });
      break;
    case Activation::Swiglu:
      apply([](float g, float u) { return g * sigmoid(1.702F * g) * (u + 1); });
      break;
    case Activation::Situ:
      apply([&, per_beta = 1 / p.beta, per_linear = 1 / p.linear_beta](float g, float u) {
        const float bounded = p.linear_beta > 0 ? p.linear_beta * tanhf(u * per_linear) : u;
        return p.beta * tanhf(g * per_beta) * sigmoid(g) * bounded;
      });
      break;
  }
  return gate;
}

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
