#include "tenon/sparse.h"

#include "torch/operator.h"

namespace tenon::torch {
namespace {

void score_fields(auto& fields, IndexScores& args) {
  TENON_FIELD(q);
  TENON_FIELD(weights);
  TENON_FIELD(keys);
  TENON_FIELD(ends);
  TENON_FIELD(starts, .optional = true);
  TENON_FIELD(key_scales, .optional = true);
  TENON_FIELD(block_table, .optional = true);
  TENON_FIELD(sequences, .optional = true);
  TENON_FIELD(shuffled);
}

TENON_OPERATOR(write_index_cache) {
  TENON_FIELD(k);
  TENON_FIELD(cache, .written = 'a');
  TENON_FIELD(slots);
  TENON_FIELD(shuffled);
}

TENON_OPERATOR(index_logits) {
  TENON_FIELD(out, .written = 'a');
  score_fields(fields, args.scores);
}

TENON_OPERATOR(top_keys) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(logits);
  TENON_FIELD(ends);
  TENON_FIELD(starts, .optional = true);
}

TENON_OPERATOR(select_keys) {
  TENON_FIELD(out, .written = 'a');
  score_fields(fields, args.scores);
}

TENON_OPERATOR(write_scaled_mla_cache) {
  TENON_FIELD(kv_latent);
  TENON_FIELD(k_rope);
  TENON_FIELD(cache, .written = 'a');
  TENON_FIELD(slots);
}

TENON_OPERATOR(sparse_mla_attention) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(lse, .written = 'b', .optional = true);
  TENON_FIELD(q_latent);
  TENON_FIELD(q_rope);
  TENON_FIELD(cache);
  TENON_FIELD(indices);
  TENON_FIELD(counts, .optional = true);
  TENON_FIELD(block_table, .optional = true);
  TENON_FIELD(sequences, .optional = true);
  TENON_FIELD(scale);
}

}  // namespace
}  // namespace tenon::torch
