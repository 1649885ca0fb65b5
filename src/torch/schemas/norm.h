// The schemas of the norms.
#pragma once

#include "tenon/norm.h"
#include "torch/stack.h"

namespace tenon::torch {

template <class Args>
Args read_norm(Stack& in) {
  Args args;
  args.out = in.tensor("out");
  args.residual_out = in.optional_tensor("residual_out");
  args.x = in.tensor("x");
  args.residual = in.optional_tensor("residual");
  args.weight = in.optional_tensor("weight");
  return args;
}
#define TENON_NORM "Tensor(a!) out, Tensor(b!)? residual_out, Tensor x, Tensor? residual, Tensor? weight"

struct RmsNorm {
  static constexpr auto kRun = rms_norm;
  static constexpr const char* kName = "rms_norm";
  static constexpr const char* kArguments = TENON_NORM ", float eps, float weight_offset, bool round_steps";
  static RmsNormArgs read(Stack& in) {
    auto args = read_norm<RmsNormArgs>(in);
    args.eps = in.real();
    args.weight_offset = in.real();
    args.round_steps = in.flag();
    return args;
  }
};

struct LayerNorm {
  static constexpr auto kRun = layer_norm;
  static constexpr const char* kName = "layer_norm";
  static constexpr const char* kArguments = TENON_NORM ", Tensor? bias, Tensor? x_bias, float eps";
  static LayerNormArgs read(Stack& in) {
    auto args = read_norm<LayerNormArgs>(in);
    args.bias = in.optional_tensor("bias");
    args.x_bias = in.optional_tensor("x_bias");
    args.eps = in.real();
    return args;
  }
};

}  // namespace tenon::torch
