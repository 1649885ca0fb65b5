// The arithmetic of a norm, eight elements at a time.
#pragma once

#include "gpu/common/elements.h"
#include "gpu/common/teams.h"
#include "ops/norm/problem.h"

namespace tenon::gpu {

using ops::NormProblem;

inline bool is_plain(const NormProblem& p) {
  return p.inner_rows == 1 && !p.centre && p.bias == nullptr && p.x_bias == nullptr;
}

/// Lets the compiler know that `is_plain`.
TENON_DEVICE NormProblem as_plain(NormProblem p) {
  p.inner_rows = 1;
  p.centre = false;
  p.bias = p.x_bias = nullptr;
  return p;
}

/// One row, as seen by one thread. A row past the last has width 0.
template <class T>
struct NormRow {
  const NormProblem& p;
  int64_t outer, inner;
  int width;
  bool aligned;

  TENON_DEVICE Raw<T> read(const void* row, int column) const {
    return load(static_cast<const T*>(row) + column, row != nullptr ? width - column : 0, aligned);
  }
  TENON_DEVICE Raw<T> read(const ops::Rows& rows, int column) const {
    return load(rows.row<T>(outer, inner) + column, rows.data != nullptr ? width - column : 0, aligned);
  }

  /// Asks L2 for a pack of the inputs. That also works out their addresses before the wait.
  TENON_DEVICE void prefetch_pack(int column) const {
    const auto ask = [&](const void* data, const T* row) {
      if (data != nullptr && column < width) prefetch(row + column);
    };
    ask(p.x.data, p.x.row<T>(outer, inner));
    ask(p.residual.data, p.residual.row<T>(outer, inner));
    ask(p.weight, static_cast<const T*>(p.weight));
  }

  TENON_DEVICE Floats sum(const Raw<T>& x, const Raw<T>& residual, int column) const {
    Floats s = to_floats<T>(x);
    const auto add = [&](const Raw<T>& raw) {
      const Floats term = to_floats<T>(raw);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) s.v[e] += term.v[e];
    };
    if (p.x_bias != nullptr) add(read(p.x_bias, column));
    add(residual);
    return p.round_steps ? to_floats<T>(from_floats<T>(s)) : s;
  }

  /// What normalises a row whose squares add up to `squares`.
  TENON_DEVICE float scale(float squares) const { return rms_scale(squares, p.width, p.eps); }

  TENON_DEVICE Floats normalised(Floats s, const Raw<T>& raw_weight, int column, float mean,
                                 float scale) const {
    TENON_UNROLL
    for (float& value : s.v) value = (value - mean) * scale;
    if (p.round_steps) s = to_floats<T>(from_floats<T>(s));
    const Floats weight = to_floats<T>(raw_weight);
    const float offset = p.weight_offset + (p.weight == nullptr ? 1.0F : 0.0F);
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) s.v[e] *= weight.v[e] + offset;
    if (p.bias != nullptr) {
      const Floats bias = to_floats<T>(read(p.bias, column));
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

inline bool is_aligned(const NormProblem& p) {
  const int bytes = size_of(p.dtype);
  bool aligned = p.width % 8 == 0;
  for (const ops::Rows& rows : {p.x, p.residual, p.out, p.residual_out}) aligned &= rows.aligned(bytes);
  for (const void* vector : {p.weight, p.bias, p.x_bias}) aligned &= ops::is_aligned(vector, 8 * bytes);
  return aligned;
}

}  // namespace tenon::gpu
