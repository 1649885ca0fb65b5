// RMSNorm and LayerNorm over the last dimension, with an optional residual add.
#pragma once

#include "tenon/context.h"

namespace tenon {

/// s = x + residual;  residual_out = s;  out = s * rsqrt(mean(s^2) + eps) * (weight + weight_offset).
/// All tensors share one type: bf16, fp16 or fp32. An output may be the same view as x or residual.
struct RmsNormArgs {
  Tensor out;           ///< [..., N]
  Tensor x;             ///< [..., N]
  Tensor weight;        ///< [N]; ones if absent
  Tensor residual;      ///< [..., N], optional
  Tensor residual_out;  ///< [..., N], given exactly when residual is
  float eps = 1e-6F;
  float weight_offset = 0;   ///< 1 for Gemma
  bool round_steps = false;  ///< Round s, and the normalised value before the weight, to the tensors' type.
};
TENON_API Status rms_norm(const RmsNormArgs& args, const Context& context = {});

/// s = x + x_bias + residual;  residual_out = s;  out = (s - mean(s)) * rsqrt(var(s) + eps) * weight + bias.
struct LayerNormArgs {
  Tensor out;           ///< [..., N]
  Tensor x;             ///< [..., N]
  Tensor weight;        ///< [N]; ones if absent
  Tensor bias;          ///< [N], optional
  Tensor x_bias;        ///< [N], optional
  Tensor residual;      ///< [..., N], optional
  Tensor residual_out;  ///< [..., N], given exactly when residual is
  float eps = 1e-5F;
};
TENON_API Status layer_norm(const LayerNormArgs& args, const Context& context = {});

}  // namespace tenon
