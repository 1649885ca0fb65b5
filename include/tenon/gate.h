// Rows that are weighted by a gate: elementwise, or by a softmax over depth.
#pragma once

#include "tenon/context.h"

namespace tenon {

enum class GateFunction : std::uint8_t { Silu, Sigmoid };

/// out = x * rsqrt(mean(x^2) + eps) * weight * f(gate). The rows share one type: bf16, fp16 or fp32.
struct GatedRmsNormArgs {
  Tensor out;     ///< [..., N]; may be the same view as x
  Tensor x;       ///< [..., N]
  Tensor gate;    ///< [..., N]
  Tensor weight;  ///< [N]; any of those types; ones if absent
  float eps = 1e-6F;
  GateFunction function = GateFunction::Silu;
};
TENON_API Status gated_rms_norm(const GatedRmsNormArgs& args, const Context& context = {});

/// out = x * f(gate)
struct OutputGateArgs {
  Tensor out;   ///< [..., N]; may be the same view as x
  Tensor x;     ///< [..., N]; bf16, fp16 or fp32
  Tensor gate;  ///< Like x
  GateFunction function = GateFunction::Sigmoid;
};
TENON_API Status output_gate(const OutputGateArgs& args, const Context& context = {});

/// Attention over depth. With RMS(x) = x * rsqrt(mean(x^2) + eps), a token's candidates c_i are its rows of
/// the bank and then s = residual + x, rounded:
///   y = sum_i softmax_i(RMS(c_i) . (key_weight * query)) c_i;  out = RMS(y) * weight, or y with no weight
/// All tensors share one type: bf16 or fp16.
struct AttentionResidualArgs {
  Tensor out;           ///< [T, N]; N <= 8,192
  Tensor residual;      ///< [T, N]
  Tensor bank;          ///< [T, n, N]; n may be 0
  Tensor key_weight;    ///< [N]
  Tensor query;         ///< [N]
  Tensor weight;        ///< [N], optional
  Tensor x;             ///< [T, N], optional
  Tensor residual_out;  ///< Gets s. Given exactly when x is, and may be the same view as residual.
  Tensor bank_out;      ///< [T, N], optional; gets s too
  float eps = 1e-5F;
  float out_eps = 1e-5F;  ///< For RMS(y)
};
TENON_API Status attention_residual(const AttentionResidualArgs& args, const Context& context = {});

}  // namespace tenon
