// LayerNorm, and RMSNorm, which takes the mean as 0:
//   s = x + x_bias + residual;  out = (s - mean) * rsqrt(mean((s - mean)^2) + eps) * weight + bias
//
// An item is a row. Every pass forms s again from the inputs, which are in cache by then, so no buffer limits
// the width. Only the last pass writes, and only what it has just read, so an output may be an input.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"

namespace tenon::cpu {
namespace {

template <class T>
void normalise_row(const ops::NormProblem& p, int64_t row) {
  const int64_t outer = row / p.inner_rows, inner = row % p.inner_rows;
  const auto row_of = [&](const ops::Rows& rows) { return rows.data ? rows.row<T>(outer, inner) : nullptr; };
  const T *x = row_of(p.x), *residual = row_of(p.residual);
  T *out = row_of(p.out), *residual_out = row_of(p.residual_out);
  const T* x_bias = static_cast<const T*>(p.x_bias);
  const T* weight = static_cast<const T*>(p.weight);
  const T* bias = static_cast<const T*>(p.bias);
  const int64_t width = p.width;
  const bool round_steps = p.round_steps;

  const auto input = [&](int64_t i) __attribute__((always_inline)) {
    Floats s = load(x + i, width - i);
    if (x_bias) s += load(x_bias + i, width - i);
    if (residual) s += load(residual + i, width - i);
    return round_steps && residual ? rounded<T>(s) : s;
  };

  float mean = 0;
  if (p.centre) {
    Floats sum{};
    for (int64_t i = 0; i < width; i += kLanes) sum += input(i);
    mean = sum_lanes(sum) / static_cast<float>(width);
  }
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats deviation = keep_first(input(i) - mean, width - i);
    squares = fma(deviation, deviation, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width) + p.eps);

  const int64_t next_x = to_next_row<T>(p.x, p.inner_rows),
                next_residual = to_next_row<T>(p.residual, p.inner_rows);
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch(x + i, next_x);
    if (residual) prefetch(residual + i, next_residual);
    const Floats s = input(i);
    Floats y = (s - mean) * factor;
    if (round_steps) y = rounded<T>(y);
    y *= (weight ? load(weight + i, width - i) : splat(1)) + p.weight_offset;
    if (bias) y += load(bias + i, width - i);
    if (residual_out) store(residual_out + i, s, width - i);
    store(out + i, y, width - i);
  }
}

}  // namespace

void run_norm(const ops::NormProblem& p) {
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.rows, p.width, [&](int64_t row) { normalise_row<T>(p, row); });
  });
}

}  // namespace tenon::cpu
