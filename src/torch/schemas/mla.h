// The schemas of MLA.
#pragma once

#include "tenon/mla.h"
#include "torch/schemas/rope.h"
#include "torch/stack.h"

namespace tenon::torch {

struct MlaAttention {
  static constexpr auto kRun = mla_attention;
  static constexpr const char* kName = "mla_attention";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor(b!)? lse, Tensor q_latent, Tensor q_rope, Tensor cache, Tensor block_table, "
      "Tensor? cu_pages, Tensor? kv_lens, Tensor? last_page_lens, Tensor? cu_seqlens_q, "
      "SymInt max_query_len, float scale, bool causal, Tensor? q_scale, Tensor? kv_scale, int rank, "
      "int ranks, Tensor? global_lens, int interleave, bool may_skip=True, bool clear_lse=False";
  static MlaAttentionArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .lse = in.optional_tensor("lse"),
            .q_latent = in.tensor("q_latent"),
            .q_rope = in.tensor("q_rope"),
            .cache = in.tensor("cache"),
            .block_table = in.tensor("block_table"),
            .cu_pages = in.optional_tensor("cu_pages"),
            .kv_lens = in.optional_tensor("kv_lens"),
            .last_page_lens = in.optional_tensor("last_page_lens"),
            .cu_seqlens_q = in.optional_tensor("cu_seqlens_q"),
            .max_query_len = in.integer("max_query_len"),
            .scale = in.real(),
            .causal = in.flag(),
            .q_scale = in.optional_tensor("q_scale"),
            .kv_scale = in.optional_tensor("kv_scale"),
            .shard = {in.integer("rank"), in.integer("ranks"), in.optional_tensor("global_lens"),
                      in.integer("interleave")},
            .may_skip = in.flag(),
            .clear_lse = in.flag()};
  }
};

#define TENON_MLA_WRITE "Tensor kv_latent, Tensor k_rope, Tensor(z!) cache, Tensor slots, Tensor? kv_scale"

struct WriteMlaCache {
  static constexpr auto kRun = write_mla_cache;
  static constexpr const char* kName = "write_mla_cache";
  static constexpr const char* kArguments = TENON_MLA_WRITE;
  static WriteMlaCacheArgs read(Stack& in) {
    return {in.tensor("kv_latent"), in.tensor("k_rope"), in.tensor("cache"), in.tensor("slots"),
            in.optional_tensor("kv_scale")};
  }
};

struct MlaPrepare {
  static constexpr auto kRun = mla_prepare;
  static constexpr const char* kName = "mla_prepare";
  static constexpr const char* kArguments =
      "Tensor(a!) q_out, Tensor q_latent, Tensor q_rope, " TENON_MLA_WRITE
      ", Tensor? positions, Tensor? cos, Tensor? sin, str style, int width, bool tail, Tensor? offsets, "
      "Tensor? q_scale, bool rope_first, bool all_queries";
  static MlaPrepareArgs read(Stack& in) {
    return {.q_out = in.tensor("q_out"),
            .q_latent = in.tensor("q_latent"),
            .q_rope = in.tensor("q_rope"),
            .write = WriteMlaCache::read(in),
            .rotation = read_rotation(in, true),
            .q_scale = in.optional_tensor("q_scale"),
            .rope_first = in.flag(),
            .all_queries = in.flag()};
  }
};

struct MergeParts {
  static constexpr auto kRun = merge_parts;
  static constexpr const char* kName = "merge_parts";
  static constexpr const char* kArguments = "Tensor(a!) out, Tensor(b!)? lse, Tensor parts, Tensor part_lse";
  static MergePartsArgs read(Stack& in) {
    return {in.tensor("out"), in.optional_tensor("lse"), in.tensor("parts"), in.tensor("part_lse")};
  }
};

}  // namespace tenon::torch
