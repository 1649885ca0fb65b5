#pragma once

#include "core/views.h"

namespace tenon::ops {

/// RMSNorm, or LayerNorm if `centre`. Row r is at (r / inner_rows, r % inner_rows).
/// A matrix has inner_rows = 1, so that a kernel can find its rows without dividing.
struct NormProblem {
  DType dtype = DType::Other;
  int64_t rows = 0;
  int64_t inner_rows = 1;
  int width = 0;
  Rows out, x, residual, residual_out;
  const void* weight = nullptr;
  const void* bias = nullptr;
  const void* x_bias = nullptr;
  float eps = 0;
  float weight_offset = 0;
  bool centre = false;
  bool round_steps = false;
};

}  // namespace tenon::ops
