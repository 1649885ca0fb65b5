#include "tenon/mla.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

void shard_fields(auto& fields, Shard& args) {
  TENON_FIELD(rank);
  TENON_FIELD(ranks);
  TENON_FIELD(global_lens, .optional = true);
  TENON_FIELD(interleave);
}

void write_fields(auto& fields, WriteMlaCacheArgs& args) {
  TENON_FIELD(kv_latent);
  TENON_FIELD(k_rope);
  TENON_FIELD(cache, .written = 'z');
  TENON_FIELD(slots);
  TENON_FIELD(kv_scale, .optional = true);
}

TENON_OPERATOR(mla_attention) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(lse, .written = 'b', .optional = true);
  TENON_FIELD(q_latent);
  TENON_FIELD(q_rope);
  TENON_FIELD(cache);
  TENON_FIELD(block_table);
  TENON_FIELD(cu_pages, .optional = true);
  TENON_FIELD(kv_lens, .optional = true);
  TENON_FIELD(last_page_lens, .optional = true);
  TENON_FIELD(cu_seqlens_q, .optional = true);
  TENON_FIELD(max_query_len, .symbolic = true);
  TENON_FIELD(scale);
  TENON_FIELD(causal);
  TENON_FIELD(q_scale, .optional = true);
  TENON_FIELD(kv_scale, .optional = true);
  shard_fields(fields, args.shard);
  TENON_FIELD(may_skip, .defaulted = true);
  TENON_FIELD(clear_lse, .defaulted = true);
}

TENON_OPERATOR(write_mla_cache) { write_fields(fields, args); }

TENON_OPERATOR(mla_prepare) {
  TENON_FIELD(q_out, .written = 'a');
  TENON_FIELD(q_latent);
  TENON_FIELD(q_rope);
  write_fields(fields, args.write);
  rotation_fields(fields, args.rotation, /*optional=*/true);
  TENON_FIELD(q_scale, .optional = true);
  TENON_FIELD(rope_first);
  TENON_FIELD(all_queries);
  axes_field(fields, args.rotation);
}

TENON_OPERATOR(merge_parts) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(lse, .written = 'b', .optional = true);
  TENON_FIELD(parts);
  TENON_FIELD(part_lse);
}

}  // namespace
}  // namespace tenon::torch
