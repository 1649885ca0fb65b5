// Gated activations: out = f(g, u), where a row of x is g followed by u (tenon/activation.h lists each f).
// An item is a piece of a row, so that a few wide rows still spread over the threads.
#include "cpu/convert.h"
#include "cpu/functions.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"

namespace tenon::cpu {
namespace {

constexpr int64_t kPiece = 4096;

TENON_INLINE Floats gated(const ops::ActivationProblem& p, Floats g, Floats u) {
  if (p.limit > 0) {
    g = min(splat(p.limit), g);
    u = max(splat(-p.limit), min(splat(p.limit), u));
  }
  switch (p.activation) {
    case Activation::Silu:
      break;
    case Activation::Gelu:
      return g * normal_cdf(g) * u;
    case Activation::GeluTanh: {
      constexpr float kTwiceRoot2OverPi = 1.59576912F;  // (1 + tanh y) / 2 is sigmoid(2y).
      return g * sigmoid(kTwiceRoot2OverPi * g * (1 + 0.044715F * g * g)) * u;
    }
    case Activation::Swiglu:
      return g * sigmoid(1.702F * g) * (u + 1);
    case Activation::Situ:
      if (p.linear_beta != 0) u = p.linear_beta * tanh(u / p.linear_beta);
      return p.beta * tanh(g / p.beta) * sigmoid(g) * u;
  }
  return g * sigmoid(g) * u;
}

template <class T>
void activate(const ops::ActivationProblem& p, int64_t row, int64_t begin) {
  const T* gate = p.x.row<T>(row / p.inner_rows, row % p.inner_rows);
  const T* up = gate + p.width;
  T* out = p.out.row<T>(row / p.inner_rows, row % p.inner_rows);
  const int64_t end = smaller<int64_t>(begin + kPiece, p.width);
  const int64_t next_x = to_next_row<T>(p.x, p.inner_rows), next_out = to_next_row<T>(p.out, p.inner_rows);
  for (int64_t i = begin; i < end; i += kLanes) {
    prefetch(gate + i, next_x);
    prefetch(up + i, next_x);
    prefetch(out + i, next_out);
    store(out + i, gated(p, load(gate + i, end - i), load(up + i, end - i)), end - i);
  }
}

}  // namespace

void run_activation(const ops::ActivationProblem& p) {
  const int64_t pieces = ceil_div<int64_t>(p.width, kPiece);
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.rows * pieces, 2 * int64_t{p.width} / pieces,
                 [&](int64_t item) { activate<T>(p, item / pieces, item % pieces * kPiece); });
  });
}

}  // namespace tenon::cpu
