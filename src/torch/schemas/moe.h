// The schema of the expert layer.
#pragma once

#include "tenon/moe.h"
#include "torch/schemas/activation.h"
#include "torch/schemas/gemm.h"
#include "torch/stack.h"

namespace tenon::torch {

struct Moe {
  static constexpr auto kRun = moe;
  static constexpr const char* kName = "moe";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, Tensor weights, Tensor ids, Tensor w1, Tensor? w1_scales, Tensor? w1_bias, "
      "Tensor w2, Tensor? w2_scales, Tensor? w2_bias, str scheme, str layout, bool shuffled_scales, "
      "bool interleaved, str activation, float limit, float beta, float linear_beta, bool weight_first, "
      "Tensor? x_scale, Tensor? h_scale, Tensor? expert_mask, Tensor? live_tokens";
  static MoeArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .weights = in.tensor("weights"),
            .ids = in.tensor("ids"),
            .w1 = {in.tensor("w1.weight"), in.optional_tensor("w1.scales"), in.optional_tensor("w1.bias")},
            .w2 = {in.tensor("w2.weight"), in.optional_tensor("w2.scales"), in.optional_tensor("w2.bias")},
            .scheme = in.choice<MoeScheme>("scheme", {"none", "tensor", "token", "block", "mxfp4"}),
            .layout = read_layout(in),
            .shuffled_scales = in.flag(),
            .interleaved = in.flag(),
            .activation = read_activation(in),
            .limit = in.real(),
            .beta = in.real(),
            .linear_beta = in.real(),
            .weight_first = in.flag(),
            .x_scale = in.optional_tensor("x_scale"),
            .h_scale = in.optional_tensor("h_scale"),
            .expert_mask = in.optional_tensor("expert_mask"),
            .live_tokens = in.optional_tensor("live_tokens")};
  }
};

}  // namespace tenon::torch
