#include "tenon/routing.h"

#include "torch/operator.h"

namespace tenon::torch {

template <>
inline constexpr auto kChoices<Scoring> = std::array{"softmax", "sigmoid"};

namespace {

TENON_OPERATOR(route) {
  TENON_FIELD(weights, .written = 'a');
  TENON_FIELD(ids, .written = 'b');
  TENON_FIELD(logits);
  TENON_FIELD(bias, .optional = true);
  TENON_FIELD(scoring);
  TENON_FIELD(renormalize);
  TENON_FIELD(scale);
  TENON_FIELD(groups);
  TENON_FIELD(kept_groups);
  TENON_FIELD(shared);
  TENON_FIELD(source_rows, .written = 'c', .optional = true);
  TENON_FIELD(padding, .optional = true, .defaulted = true);
}

TENON_OPERATOR(sort_experts) {
  TENON_FIELD(pairs, .written = 'a');
  TENON_FIELD(pair_weights, .written = 'b');
  TENON_FIELD(block_experts, .written = 'c');
  TENON_FIELD(totals, .written = 'd');
  TENON_FIELD(ids);
  TENON_FIELD(weights);
  TENON_FIELD(experts);
  TENON_FIELD(block);
  TENON_FIELD(expert_mask, .optional = true);
  TENON_FIELD(live_tokens, .optional = true);
}

}  // namespace
}  // namespace tenon::torch
