// The arithmetic of a norm, eight elements at a time.
#pragma once

#include "gpu/common/elements.h"
#include "gpu/common/teams.h"
#include "ops/norm/problem.h"

namespace tenon::gpu {

using ops::NormProblem;

inline bool is_plain(const NormProblem& problem) {
  return problem.inner_rows == 1 && !problem.centre && problem.bias == nullptr && problem.x_bias == nullptr;
}

/// Lets the compiler know that `is_plain`.
TENON_DEVICE NormProblem as_plain(NormProblem problem) {
  problem.inner_rows = 1;
  problem.centre = false;
  problem.bias = problem.x_bias = nullptr;
  return problem;
}

/// One row, as seen by one thread. A row past the last has width 0.
template <class T>
struct NormRow {
  const NormProblem& problem;
  int64_t outer, inner;
  int width;
  bool aligned;

  TENON_DEVICE Raw<T> read(const void* row, int column) const {
    return load(static_cast<const T*>(row) + column, row != nullptr ? width - column : 0, aligned);
  }
  TENON_DEVICE Raw<T> read(const ops::Rows& rows, int column) const {
    return load(rows.row<T>(outer, inner) + column, rows.data != nullptr ? width - column : 0, aligned);
  }

  /// Prefetches a pack of the inputs to L2. That also works out their addresses before the wait.
  TENON_DEVICE void prefetch_pack(int column) const {
    const auto ask = [&](const void* data, const T* row) {
      if (data != nullptr && column < width) prefetch(row + column);
    };
    ask(problem.x.data, problem.x.row<T>(outer, inner));
    ask(problem.residual.data, problem.residual.row<T>(outer, inner));
    ask(problem.weight, static_cast<const T*>(problem.weight));
  }

  TENON_DEVICE Floats sum(const Raw<T>& x, const Raw<T>& residual, int column) const {
    Floats s = to_floats<T>(x);
    const auto add = [&](const Raw<T>& raw) {
      const Floats term = to_floats<T>(raw);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) s.v[e] += term.v[e];
    };
    if (problem.x_bias != nullptr) add(read(problem.x_bias, column));
    add(residual);
    return problem.round_steps ? to_floats<T>(from_floats<T>(s)) : s;
  }

  /// What normalises a row whose squares add up to `squares`.
  TENON_DEVICE float scale(float squares) const { return rms_scale(squares, problem.width, problem.eps); }

  TENON_DEVICE Floats normalised(Floats s, const Raw<T>& raw_weight, int column, float mean,
                                 float scale) const {
    TENON_UNROLL
    for (float& value : s.v) value = (value - mean) * scale;
    if (problem.round_steps) s = to_floats<T>(from_floats<T>(s));
    const Floats weight = to_floats<T>(raw_weight);
    const float offset = problem.weight_offset + (problem.weight == nullptr ? 1.0F : 0.0F);
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) s.v[e] *= weight.v[e] + offset;
    if (problem.bias != nullptr) {
      const Floats bias = to_floats<T>(read(problem.bias, column));
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) s.v[e] += bias.v[e];
    }
    return s;
  }

  TENON_DEVICE void write(const ops::Rows& rows, const Floats& values, int column) const {
    if (rows.data != nullptr)
      store(rows.row<T>(outer, inner) + column, from_floats<T>(values), width - column, aligned);
  }
};

inline bool is_aligned(const NormProblem& problem) {
  const int bytes = size_of(problem.dtype);
  bool aligned = problem.width % 8 == 0;
  for (const ops::Rows& rows : {problem.x, problem.residual, problem.out, problem.residual_out})
    aligned &= rows.aligned(bytes);
  for (const void* vector : {problem.weight, problem.bias, problem.x_bias})
    aligned &= ops::is_aligned(vector, 8 * bytes);
  return aligned;
}

}  // namespace tenon::gpu
