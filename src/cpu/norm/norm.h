// LayerNorm, and RMSNorm, which takes the mean as 0:
//   s = x + x_bias + residual;  out = (s - mean) * rsqrt(mean((s - mean)^2) + eps) * weight + bias
//
// Every pass over a row forms s again from the inputs, which are in cache by then, so no buffer limits the
// width. Only the last pass writes, and only what it has just read, so an output may be an input.
#pragma once

#include "core/backend.h"
#include "cpu/common/convert.h"
#include "cpu/common/prefetch.h"
#include "ops/norm/problem.h"

namespace tenon::cpu {

template <class T>
class RowNorm {
 public:
  /// Measures the row.
  TENON_INLINE RowNorm(const ops::NormProblem& p, int64_t row)
      : p_(p),
        x_(row_of(p.x, row)),
        residual_(row_of(p.residual, row)),
        x_bias_(static_cast<const T*>(p.x_bias)),
        out_(row_of(p.out, row)),
        residual_out_(row_of(p.residual_out, row)),
        width_(p.width),
        round_steps_(p.round_steps) {
    if (p.centre) {
      Floats sum{};
      for (int64_t i = 0; i < width_; i += kLanes) sum += input(i);
      mean_ = sum_lanes(sum) / static_cast<float>(width_);
    }
    Floats squares{};
    for (int64_t i = 0; i < width_; i += kLanes) {
      const Floats deviation = keep_first(input(i) - mean_, width_ - i);
      squares = fma(deviation, deviation, squares);
    }
    factor_ = 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width_) + p.eps);
  }

  /// Calls take(i, result) for each vector of columns from `begin` to `end`. The last pass over them also
  /// writes the problem's outputs.
  template <class F>
  TENON_INLINE void pass(int64_t begin, int64_t end, bool last, const F& take) const {
    const T* weight = static_cast<const T*>(p_.weight);
    const T* bias = static_cast<const T*>(p_.bias);
    const int64_t next_x = to_next_row<T>(p_.x, p_.inner_rows),
                  next_residual = to_next_row<T>(p_.residual, p_.inner_rows);
    for (int64_t i = begin; i < end; i += kLanes) {
      prefetch(x_ + i, next_x);
      if (residual_) prefetch(residual_ + i, next_residual);
      const Floats s = input(i);
      Floats y = (s - mean_) * factor_;
      if (round_steps_) y = rounded<T>(y);
      y *= (weight ? load(weight + i, width_ - i) : splat(1)) + p_.weight_offset;
      if (bias) y += load(bias + i, width_ - i);
      if (last && residual_out_) store(residual_out_ + i, s, width_ - i);
      if (last && out_) store(out_ + i, y, width_ - i);
      take(i, y);
    }
  }

 private:
  TENON_INLINE T* row_of(const ops::Rows& rows, int64_t row) const {
    return rows.data ? rows.row<T>(row / p_.inner_rows, row % p_.inner_rows) : nullptr;
  }
  TENON_INLINE Floats input(int64_t i) const {
    Floats s = load(x_ + i, width_ - i);
    if (x_bias_) s += load(x_bias_ + i, width_ - i);
    if (residual_) s += load(residual_ + i, width_ - i);
    return round_steps_ && residual_ ? rounded<T>(s) : s;
  }

  const ops::NormProblem& p_;
  const T *x_, *residual_, *x_bias_;
  T *out_, *residual_out_;
  int64_t width_;
  bool round_steps_;
  float mean_ = 0, factor_ = 0;
};

/// The kernel of norm.cpp, which the quantisers run too.
void run_norm(const ops::NormProblem& p, const ops::Launch& launch = {});

}  // namespace tenon::cpu
