#include "tenon/quant.h"

#include "torch/ops/parts.h"

namespace tenon::torch {

template <>
inline constexpr auto kChoices<ScaleRule> =
    std::array{"exact", "round_up", "round_down", "ceil", "even", "nearest"};

namespace {

void output_fields(auto& fields, QuantOutput& args) {
  TENON_FIELD(codes, .written = 'y', .optional = true);
  TENON_FIELD(scales, .written = 'z', .optional = true);
  Tensor static_scale;  // An argument of its own, so that the schema does not call it written
  fields.add(static_scale, {.member = "static_scale", .optional = true});
  args.static_scale = static_cast<bool>(static_scale);
  if (static_scale) args.scales = static_scale;
  TENON_FIELD(group);
  TENON_FIELD(rule);
}

TENON_OPERATOR(quantize) {
  output_fields(fields, args.out);
  TENON_FIELD(x);
  TENON_FIELD(live_rows, .optional = true);
  TENON_FIELD(live_rows_factor);
}

TENON_OPERATOR(rms_norm_quantize) {
  output_fields(fields, args.out);
  TENON_FIELD(normed, .written = 'a', .optional = true);
  TENON_FIELD(x);
  TENON_FIELD(weight, .optional = true);
  TENON_FIELD(residual, .optional = true);
  TENON_FIELD(residual_out, .written = 'b', .optional = true);
  TENON_FIELD(eps);
  TENON_FIELD(weight_offset);
  TENON_FIELD(round_steps);
  TENON_FIELD(second_x, .optional = true);
  TENON_FIELD(second_weight, .optional = true);
  TENON_FIELD(second_out, .written = 'c', .optional = true);
  TENON_FIELD(second_eps);
}

TENON_OPERATOR(gated_activation_quantize) {
  output_fields(fields, args.out);
  TENON_FIELD(x);
  activation_fields(fields, args);
}

TENON_OPERATOR(convert_fp8) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(codes);
}

TENON_OPERATOR(shuffle_scales) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(scales);
  TENON_FIELD(interleaved_rows);
}

}  // namespace
}  // namespace tenon::torch
