#pragma once

#include "core/views.h"
#include "tenon/gate.h"

namespace tenon::ops {

/// Contiguous elements of bf16, fp16 or fp32.
struct FloatArray {
  const void* data = nullptr;
  DType dtype = DType::Other;
};

/// What multiplies a row: f(gate), and if it `normalises`, the RMSNorm's factor and weight.
struct RowGate {
  Rows gate;
  GateFunction function = GateFunction::Silu;
  bool normalises = false;
  FloatArray weight;
  float eps = 0;
};

/// Row r is at (r / inner_rows, r % inner_rows).
struct GateProblem : RowGate {
  DType dtype = DType::Other;
  int64_t rows = 0, inner_rows = 1;
  int width = 0;
  Rows out, x;
};

inline constexpr int kMaxResidualWidth = 8192;

struct AttentionResidualProblem {
  DType dtype = DType::Other;
  int tokens = 0, width = 0;
  int banked = 0;  ///< The candidates before the last
  Rows out, x, residual, residual_out, bank, bank_out;
  const void *key_weight = nullptr, *query = nullptr, *weight = nullptr;
  float eps = 0, out_eps = 0;
};

}  // namespace tenon::ops
