// The schemas of attention.
#pragma once

#include "tenon/attention.h"
#include "torch/schemas/cache.h"
#include "torch/stack.h"

namespace tenon::torch {

struct Attention {
  static constexpr auto kRun = attention;
  static constexpr const char* kName = "attention";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k, Tensor v, str layout, Tensor? k_scale, "
      "Tensor? v_scale, Tensor? block_table, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? kv_lens, "
      "SymInt min_query_len, SymInt max_query_len, float? scale, bool causal, int window_left, "
      "int window_right, float soft_cap, Tensor? alibi_slopes, Tensor? sinks, Tensor? out_scale, "
      "bool may_skip=True";
  static AttentionArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .lse = in.optional_tensor("lse"),
            .q = in.tensor("q"),
            .kv = read_cache(in),
            .block_table = in.optional_tensor("block_table"),
            .cu_seqlens_q = in.optional_tensor("cu_seqlens_q"),
            .cu_seqlens_k = in.optional_tensor("cu_seqlens_k"),
            .kv_lens = in.optional_tensor("kv_lens"),
            .min_query_len = in.integer("min_query_len"),
            .max_query_len = in.integer("max_query_len"),
            .scale = in.optional_real(),
            .causal = in.flag(),
            .window_left = in.integer("window_left"),
            .window_right = in.integer("window_right"),
            .soft_cap = in.real(),
            .alibi_slopes = in.optional_tensor("alibi_slopes"),
            .sinks = in.optional_tensor("sinks"),
            .out_scale = in.optional_tensor("out_scale"),
            .may_skip = in.flag()};
  }
};

struct MergeAttention {
  static constexpr auto kRun = merge_attention;
  static constexpr const char* kName = "merge_attention";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor(b!)? lse, Tensor a, Tensor lse_a, Tensor b, Tensor lse_b, Tensor? out_scale, "
      "SymInt? tokens_with_a";
  static MergeAttentionArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .lse = in.optional_tensor("lse"),
            .a = in.tensor("a"),
            .lse_a = in.tensor("lse_a"),
            .b = in.tensor("b"),
            .lse_b = in.tensor("lse_b"),
            .out_scale = in.optional_tensor("out_scale"),
            .tokens_with_a = in.optional_integer("tokens_with_a").value_or(-1)};
  }
};

}  // namespace tenon::torch
