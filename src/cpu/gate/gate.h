// The arithmetic of a gated row, which the delta rule shares.
#pragma once

#include "cpu/common/convert.h"
#include "cpu/common/functions.h"
#include "ops/gate/problem.h"

namespace tenon::cpu {

TENON_INLINE Floats load_any(const ops::FloatArray& array, int64_t index, int64_t count = kLanes) {
  Floats values{};
  with_float_type(array.dtype,
                  [&]<class T>(T) { values = load(static_cast<const T*>(array.data) + index, count); });
  return values;
}

/// What RMSNorm multiplies by.
inline float rms_factor(Floats squares, int64_t width, float eps) {
  const float variance = sum_lanes(squares) / static_cast<float>(width) + eps;
  return variance == 0 ? 0 : 1 / __builtin_sqrtf(variance);
}

/// `out` may be x.
template <class T, class In>
void gate_row(const ops::RowGate& p, T* out, const In* x, const T* gate, int64_t width) {
  Floats squares{};
  for (int64_t i = 0; p.normalises && i < width; i += kLanes) {
    const Floats value = load(x + i, width - i);
    squares = fma(value, value, squares);
  }
  const float factor = p.normalises ? rms_factor(squares, width, p.eps) : 1;
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats y = load(x + i, width - i) * factor;
    if (p.weight.data) y *= load_any(p.weight, i, width - i);
    const Floats z = load(gate + i, width - i);
    store(out + i, y * (p.function == GateFunction::Silu ? z * sigmoid(z) : sigmoid(z)), width - i);
  }
}

}  // namespace tenon::cpu
