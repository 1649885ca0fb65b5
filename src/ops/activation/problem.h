#pragma once

#include "core/views.h"
#include "tenon/activation.h"

namespace tenon::ops {

/// Row r is at (r / inner_rows, r % inner_rows); a row of x holds 2 * width elements.
struct ActivationProblem {
  DType dtype = DType::Other;
  int64_t rows = 0;
  int64_t inner_rows = 1;
  int width = 0;
  Rows out, x;
  Activation activation = Activation::Silu;
  float limit = 0;
  float beta = 1;
  float linear_beta = 0;
};

}  // namespace tenon::ops
