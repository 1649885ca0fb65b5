// The arithmetic of a gated row, which the delta rule shares.
#pragma once

#include "gpu/activation/activate.h"
#include "ops/gate/problem.h"

namespace tenon::gpu {

/// Eight elements from `index` on, of which `count` exist. See `load`.
TENON_DEVICE Floats load_floats(DType type, const void* data, int64_t index, int count, bool aligned) {
  if (type == DType::F32)
    return to_floats<float>(load(static_cast<const float*>(data) + index, count, aligned));
  return to_floats(type, load(static_cast<const F16*>(data) + index, count, aligned));
}

TENON_DEVICE void store_floats(DType type, void* data, int64_t index, const Floats& values, int count,
                               bool aligned) {
  if (type == DType::F32)
    return store(static_cast<float*>(data) + index, from_floats<float>(values), count, aligned);
  store(static_cast<F16*>(data) + index, from_floats(type, values), count, aligned);
}

TENON_DEVICE float sum_of_squares(const Floats& x, float sum = 0) {
  TENON_UNROLL
  for (const float value : x.v) sum += value * value;
  return sum;
}

TENON_DEVICE float gate_value(const ops::RowGate& gate, float z) {
  return (gate.function == GateFunction::Silu ? z : 1) * sigmoid(z);
}

/// x * weight * f(z), for eight elements of a row from `column` on.
TENON_DEVICE Floats gated(const ops::RowGate& gate, Floats x, const Floats& z, int column, int count,
                          bool aligned) {
  if (gate.weight.data != nullptr) {
    const Floats weight = load_floats(gate.weight.dtype, gate.weight.data, column, count, aligned);
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] *= weight.v[e];
  }
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) x.v[e] *= gate_value(gate, z.v[e]);
  return x;
}

inline bool is_aligned(const ops::RowGate& gate, DType dtype) {
  return gate.gate.aligned(size_of(dtype)) && ops::is_aligned(gate.weight.data, 16);
}

}  // namespace tenon::gpu
