#include "tenon/delta.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

TENON_OPERATOR(gated_delta_rule) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(q);
  TENON_FIELD(k);
  TENON_FIELD(v);
  TENON_FIELD(a);
  TENON_FIELD(b);
  TENON_FIELD(state, .written = 'b');
  TENON_FIELD(slots, .optional = true);
  TENON_FIELD(cu_seqlens, .optional = true);
  TENON_FIELD(has_state, .optional = true);
  TENON_FIELD(accepted, .optional = true);
  TENON_FIELD(conv.weight, .name = "conv_weight", .optional = true);
  TENON_FIELD(conv.state, .name = "conv_state", .written = 'c', .optional = true);
  TENON_FIELD(decay.a_log, .name = "a_log", .optional = true);
  TENON_FIELD(decay.dt_bias, .name = "dt_bias", .optional = true);
  TENON_FIELD(decay.lower_bound, .name = "lower_bound");
  TENON_FIELD(norm.gate, .name = "gate", .optional = true);
  TENON_FIELD(norm.weight, .name = "norm_weight", .optional = true);
  TENON_FIELD(norm.eps, .name = "eps");
  TENON_FIELD(norm.function, .name = "function");
  TENON_FIELD(checkpoints.offsets, .name = "checkpoint_offsets", .optional = true);
  TENON_FIELD(checkpoints.slots, .name = "checkpoint_slots", .optional = true);
  TENON_FIELD(scale);
  TENON_FIELD(l2_norm);
  TENON_FIELD(sigmoid_beta);
  TENON_FIELD(beta_scale);
}

}  // namespace
}  // namespace tenon::torch
