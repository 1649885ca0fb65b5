#include "tenon/moe.h"

#include "torch/ops/parts.h"

namespace tenon::torch {

template <>
inline constexpr auto kChoices<MoeScheme> = std::array{"none", "tensor", "token", "block", "mxfp4"};

namespace {

TENON_OPERATOR(moe) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weights);
  TENON_FIELD(ids);
  TENON_FIELD(w1.weight, .name = "w1");
  TENON_FIELD(w1.scales, .name = "w1_scales", .optional = true);
  TENON_FIELD(w1.bias, .name = "w1_bias", .optional = true);
  TENON_FIELD(w2.weight, .name = "w2");
  TENON_FIELD(w2.scales, .name = "w2_scales", .optional = true);
  TENON_FIELD(w2.bias, .name = "w2_bias", .optional = true);
  TENON_FIELD(scheme);
  TENON_FIELD(layout);
  TENON_FIELD(shuffled_scales);
  TENON_FIELD(interleaved);
  activation_fields(fields, args);
  TENON_FIELD(weight_first);
  TENON_FIELD(x_scale, .optional = true);
  TENON_FIELD(h_scale, .optional = true);
  TENON_FIELD(expert_mask, .optional = true);
  TENON_FIELD(live_tokens, .optional = true);
  TENON_FIELD(shared_w1.weight, .name = "shared_w1", .optional = true, .defaulted = true);
  TENON_FIELD(shared_w1.scales, .name = "shared_w1_scales", .optional = true, .defaulted = true);
  TENON_FIELD(shared_w2.weight, .name = "shared_w2", .optional = true, .defaulted = true);
  TENON_FIELD(shared_w2.scales, .name = "shared_w2_scales", .optional = true, .defaulted = true);
  TENON_FIELD(paired_rows, .defaulted = true);
}

TENON_OPERATOR(packed_moe) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  TENON_FIELD(weights);
  TENON_FIELD(ids);
  TENON_PACKED_FIELDS(w1);
  TENON_PACKED_FIELDS(w2);
  TENON_FIELD(w1_bias, .optional = true);
  TENON_FIELD(w2_bias, .optional = true);
  activation_fields(fields, args);
  TENON_FIELD(weight_first);
  TENON_FIELD(expert_mask, .optional = true);
  TENON_FIELD(live_tokens, .optional = true);
}

}  // namespace
}  // namespace tenon::torch
