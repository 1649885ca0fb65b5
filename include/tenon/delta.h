// The gated delta rule: the linear attention of Kimi (KDA) and Qwen (GDN).
#pragma once

#include <optional>

#include "tenon/gate.h"

namespace tenon {

/// A causal convolution of each of the C channels [q | k | v]: y_t = silu(sum_j weight[c, j] x_(t - 3 + j)).
struct ShortConv {
  Tensor weight;  ///< [C, 4]; bf16, fp16 or fp32
  /// [slots, 3 or more, C], of q's type and with any strides: past inputs, oldest first. A call with n
  /// columns of slots needs 2 + n of them.
  Tensor state;
};

/// Makes the log decay from `a`. With x = a + dt_bias and A = exp(a_log), it is -A softplus(x), or if there
/// is a lower bound, lower_bound * sigmoid(A x).
struct Decay {
  Tensor a_log;           ///< [Hv]; bf16, fp16 or fp32
  Tensor dt_bias;         ///< Shaped like a token of `a`; likewise
  float lower_bound = 0;  ///< Negative, or 0 for none
};

/// As gated_rms_norm, over each head's V.
struct GatedNorm {
  Tensor gate;    ///< [T, Hv, V], of q's type
  Tensor weight;  ///< [V]; bf16, fp16 or fp32; ones if absent
  float eps = 1e-6F;
  GateFunction function = GateFunction::Silu;
};

/// Also stores both states of sequence i in slots[i], as they are after offsets[i] of its tokens. An offset
/// that is not a positive multiple of 32 within the sequence is skipped.
struct Checkpoints {
  Tensor offsets;  ///< [B]; int32
  Tensor slots;    ///< [B]; int32
};

/// Each value head of a sequence has a state S [V, K], and reads q and k of head h / (Hv / Hk). For a token:
///   S = S diag(exp g);  u = beta (v - S k);  S += u k^T;  out = scale * S q
/// The parts that are given come before it (conv, decay) or after (norm). A sequence whose slot is 0, which
/// is vLLM's null slot, or outside the states gets zeros and touches no state.
struct GatedDeltaRuleArgs {
  Tensor out;    ///< [T, Hv, V], of q's type
  Tensor q;      ///< [T, Hk, K]; bf16 or fp16; K <= 128
  Tensor k;      ///< Like q
  Tensor v;      ///< [T, Hv, V], of q's type; V <= 128
  Tensor a;      ///< [T, Hv] or [T, Hv, K]; bf16, fp16 or fp32. Without `decay` it is g.
  Tensor b;      ///< [T, Hv]; likewise
  Tensor state;  ///< [slots, Hv, V, K]; likewise; updated in place
  /// int32. [B], with any stride, names each sequence's slot. [B, n] is for drafts: a sequence of at most n
  /// tokens starts from column accepted - 1, and its state after token t goes to column t. Its convolution
  /// has column 0's slot. If absent, sequence i has slot i, and none is null.
  Tensor slots;
  Tensor cu_seqlens;  ///< [B + 1]; int32; if absent, every sequence has T / B tokens
  Tensor has_state;   ///< [B]; uint8; optional. Where it is 0, both states count as zeros and are not read.
  Tensor accepted;    ///< [B]; int32; only for drafts; 1 if absent. The tokens that the last step kept.
  ShortConv conv;
  Decay decay;
  GatedNorm norm;
  Checkpoints checkpoints;     ///< Not for drafts
  std::optional<float> scale;  ///< 1 / sqrt(K) if absent
  bool l2_norm = true;         ///< Multiply q and k by rsqrt(their sum of squares + 1e-6).
  bool sigmoid_beta = true;    ///< beta is beta_scale * sigmoid(b), or else beta_scale * b.
  float beta_scale = 1;
};
TENON_API Status gated_delta_rule(const GatedDeltaRuleArgs& args, const Context& context = {});

}  // namespace tenon
