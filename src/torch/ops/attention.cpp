#include "tenon/attention.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

void cache_fields(auto& fields, KvCache& args) {
  TENON_FIELD(k, .label = "cache.k");
  TENON_FIELD(v, .label = "cache.v");
  TENON_FIELD(layout, .label = "cache.layout");
  TENON_FIELD(k_scale, .optional = true);
  TENON_FIELD(v_scale, .optional = true);
}

TENON_OPERATOR(attention) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(lse, .written = 'b', .optional = true);
  TENON_FIELD(q);
  cache_fields(fields, args.kv);
  TENON_FIELD(block_table, .optional = true);
  TENON_FIELD(cu_seqlens_q, .optional = true);
  TENON_FIELD(cu_seqlens_k, .optional = true);
  TENON_FIELD(kv_lens, .optional = true);
  TENON_FIELD(min_query_len, .symbolic = true);
  TENON_FIELD(max_query_len, .symbolic = true);
  TENON_FIELD(scale);
  TENON_FIELD(causal);
  TENON_FIELD(window_left);
  TENON_FIELD(window_right);
  TENON_FIELD(soft_cap);
  TENON_FIELD(alibi_slopes, .optional = true);
  TENON_FIELD(sinks, .optional = true);
  TENON_FIELD(out_scale, .optional = true);
  TENON_FIELD(may_skip, .defaulted = true);
  TENON_FIELD(zero_out, .defaulted = true);
  TENON_FIELD(q_scale, .optional = true, .defaulted = true);
}

TENON_OPERATOR(merge_attention) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(lse, .written = 'b', .optional = true);
  TENON_FIELD(a);
  TENON_FIELD(lse_a);
  TENON_FIELD(b);
  TENON_FIELD(lse_b);
  TENON_FIELD(out_scale, .optional = true);
  std::optional<int> tokens_with_a;
  fields.add(tokens_with_a, {.member = "tokens_with_a", .symbolic = true});
  args.tokens_with_a = tokens_with_a.value_or(-1);
}

}  // namespace
}  // namespace tenon::torch
