#include "tenon/gate.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

TENON_OPERATOR(gated_rms_norm) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(gate);
  TENON_FIELD(weight, .optional = true);
  TENON_FIELD(eps);
  TENON_FIELD(function);
}

TENON_OPERATOR(output_gate) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(gate);
  TENON_FIELD(function);
}

TENON_OPERATOR(attention_residual) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(residual_out, .written = 'b', .optional = true);
  TENON_FIELD(bank_out, .written = 'c', .optional = true);
  TENON_FIELD(residual);
  TENON_FIELD(x, .optional = true);
  TENON_FIELD(bank);
  TENON_FIELD(key_weight);
  TENON_FIELD(query);
  TENON_FIELD(weight, .optional = true);
  TENON_FIELD(eps);
  TENON_FIELD(out_eps);
}

}  // namespace
}  // namespace tenon::torch
