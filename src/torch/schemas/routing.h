// The schemas of the choice and sorting of experts.
#pragma once

#include "tenon/routing.h"
#include "torch/stack.h"

namespace tenon::torch {

struct Route {
  static constexpr auto kRun = route;
  static constexpr const char* kName = "route";
  static constexpr const char* kArguments =
      "Tensor(a!) weights, Tensor(b!) ids, Tensor logits, Tensor? bias, str scoring, bool renormalize, "
      "float scale, int groups, int kept_groups, int shared, Tensor(c!)? source_rows, "
      "Tensor? padding=None";
  static RouteArgs read(Stack& in) {
    return {.weights = in.tensor("weights"),
            .ids = in.tensor("ids"),
            .logits = in.tensor("logits"),
            .bias = in.optional_tensor("bias"),
            .scoring = in.choice<Scoring>("scoring", {"softmax", "sigmoid"}),
            .renormalize = in.flag(),
            .scale = in.real(),
            .groups = in.integer("groups"),
            .kept_groups = in.integer("kept_groups"),
            .shared = in.integer("shared"),
            .source_rows = in.optional_tensor("source_rows"),
            .padding = in.optional_tensor("padding")};
  }
};

struct SortExperts {
  static constexpr auto kRun = sort_experts;
  static constexpr const char* kName = "sort_experts";
  static constexpr const char* kArguments =
      "Tensor(a!) pairs, Tensor(b!) pair_weights, Tensor(c!) block_experts, Tensor(d!) totals, Tensor ids, "
      "Tensor weights, int experts, int block, Tensor? expert_mask, Tensor? live_tokens";
  static SortExpertsArgs read(Stack& in) {
    return {.pairs = in.tensor("pairs"),
            .pair_weights = in.tensor("pair_weights"),
            .block_experts = in.tensor("block_experts"),
            .totals = in.tensor("totals"),
            .ids = in.tensor("ids"),
            .weights = in.tensor("weights"),
            .experts = in.integer("experts"),
            .block = in.integer("block"),
            .expert_mask = in.optional_tensor("expert_mask"),
            .live_tokens = in.optional_tensor("live_tokens")};
  }
};

}  // namespace tenon::torch
