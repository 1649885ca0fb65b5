#include "tenon/norm.h"

#include "torch/operator.h"

namespace tenon::torch {
namespace {

void norm_fields(auto& fields, auto& args) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(residual_out, .written = 'b', .optional = true);
  TENON_FIELD(x);
  TENON_FIELD(residual, .optional = true);
  TENON_FIELD(weight, .optional = true);
}

TENON_OPERATOR(rms_norm) {
  norm_fields(fields, args);
  TENON_FIELD(eps);
  TENON_FIELD(weight_offset);
  TENON_FIELD(round_steps);
}

TENON_OPERATOR(layer_norm) {
  norm_fields(fields, args);
  TENON_FIELD(bias, .optional = true);
  TENON_FIELD(x_bias, .optional = true);
  TENON_FIELD(eps);
}

}  // namespace
}  // namespace tenon::torch
