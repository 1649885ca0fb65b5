// Softmax attention over a ragged batch, with keys that are packed or paged; prefill and decode alike.
#pragma once

#include <optional>

#include "tenon/cache.h"

namespace tenon {

/// Query i of a sequence with Lq queries and Lk keys stands at p = i + Lk - Lq. Head h reads KV head
/// h / (H / Hk). For key j:
///   z = scale * q.k;  z = soft_cap * tanh(z / soft_cap);  z -= slope * |p - j|
///   j is visible when p - window_left <= j <= p + window_right
///   out = softmax(z, sink) v / out_scale;  lse = ln(sum exp z + exp sink)
/// A row that sees no key gets zeros, and an lse of -inf (or its sink). Those of q, kv and out that are
/// not fp8 share one type; if all are, the call's 16-bit type is bf16.
struct AttentionArgs {
  Tensor out;  ///< [T, H, Dv]; the call's 16-bit type, or fp8
  Tensor lse;  ///< [H, T]; fp32, any strides; optional
  Tensor q;    ///< [T, H, D]; bf16, fp16 or fp8; D and Dv <= 512
  /// With a block table, a paged cache. Without, kv.k is [Tk, Hk, D] and kv.v is [Tk, Hk, Dv], and their
  /// scales are those of one block with a page of Tk.
  KvCache kv;
  Tensor block_table;   ///< [B, pages]; int32; entries that no visible key needs are never followed
  Tensor cu_seqlens_q;  ///< [B + 1]; int32; if absent, every sequence has T / B queries
  Tensor cu_seqlens_k;  ///< [B + 1]; int32
  Tensor kv_lens;       ///< [B]; int32; replaces cu_seqlens_k when there is a block table
  /// With cu_seqlens_q, a sequence whose Lq is outside [min_query_len, max_query_len] is left untouched, so
  /// two calls can share a batch of prefills and decodes. A max_query_len of 0 means T.
  int min_query_len = 0;
  int max_query_len = 0;
  std::optional<float> scale;  ///< 1 / sqrt(D) if absent
  bool causal = false;         ///< Sets window_right to 0.
  int window_left = -1;        ///< -1: no bound
  int window_right = -1;       ///< -1: no bound
  float soft_cap = 0;          ///< 0: none
  Tensor alibi_slopes;         ///< [H] or [B, H]; fp32; optional
  Tensor sinks;                ///< [H]; fp32; optional
  Tensor out_scale;            ///< One fp32 element; optional
  /// If false, every sequence is attended, whatever its length.
  bool may_skip = true;
  bool zero_out = false;  ///< First fill `out`, which must be contiguous, so that rows of no sequence are 0.
  /// fp32, with any strides; only for an fp8 q, which it multiplies; 1 if absent. One element, [B, Hk] for
  /// each sequence and KV head, or [T, H, 1] for each row.
  Tensor q_scale;
};
TENON_API Status attention(const AttentionArgs& args, const Context& context = {});

/// Joins attention over two disjoint sets of keys:
///   lse = ln(exp lse_a + exp lse_b);  out = (exp(lse_a - lse) a + exp(lse_b - lse) b) / out_scale
/// A side whose lse is infinite, of either sign, is empty: its values do not matter. Two empty sides give
/// zeros and -inf. `out` may be the same view as a or b, and `lse` as lse_a or lse_b.
struct MergeAttentionArgs {
  Tensor out;                       ///< [T, H, D]; a's type, or fp8
  Tensor lse;                       ///< [H, T]; fp32, any strides; optional
  Tensor a;                         ///< [T, H, D]; bf16, fp16 or fp32
  Tensor lse_a;                     ///< [H, T]
  Tensor b;                         ///< Like a
  Tensor lse_b;                     ///< [H, T]
  Tensor out_scale;                 ///< One fp32 element; optional
  std::int64_t tokens_with_a = -1;  ///< Side a is empty from this token on; -1 means T.
};
TENON_API Status merge_attention(const MergeAttentionArgs& args, const Context& context = {});

}  // namespace tenon
