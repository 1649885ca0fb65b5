#include "tenon/gemm.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

TENON_OPERATOR(linear) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weight);
  TENON_FIELD(bias, .optional = true);
  TENON_FIELD(layout);
}

TENON_OPERATOR(scaled_linear) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weight);
  TENON_FIELD(x_scale);
  TENON_FIELD(weight_scale);
  TENON_FIELD(bias, .optional = true);
  TENON_FIELD(layout);
}

TENON_OPERATOR(gated_linear) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weight);
  TENON_FIELD(bias, .optional = true);
  activation_fields(fields, args);
}

TENON_OPERATOR(quantizing_linear) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weight);
  TENON_FIELD(weight_scale);
  TENON_FIELD(bias, .optional = true);
  TENON_FIELD(layout);
}

TENON_OPERATOR(packed_linear) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_PACKED_FIELDS(weight);
  TENON_FIELD(bias, .optional = true);
}

TENON_OPERATOR(batched_linear) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weight);
  TENON_FIELD(weight_scale, .optional = true);
  TENON_FIELD(bias, .optional = true);
  TENON_FIELD(out_scale, .optional = true);
  TENON_FIELD(group);
}

TENON_OPERATOR(shuffle_weight) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(weight);
  TENON_FIELD(block_rows);
  TENON_FIELD(chunk_bytes);
  TENON_FIELD(interleave_halves);
}

}  // namespace
}  // namespace tenon::torch
