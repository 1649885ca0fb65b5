// Multi-head latent attention in absorbed form. A cache row is [latent | rope]: L <= 512 elements and then
// R <= 64. All heads share it; the key is the whole row and the value its latent part.
#pragma once

#include "tenon/rope.h"

namespace tenon {

/// One rank's part of a cache that is dealt over `ranks`: global position p lives on rank
/// (p / interleave) % ranks.
struct Shard {
  int rank = 0;
  int ranks = 1;
  /// int32; the lengths over all ranks, [B], or their running sum, [B + 1]. A causal call with several ranks
  /// needs it.
  Tensor global_lens;
  int interleave = 1;
};

///   z = scale * (q_latent . row[:L] + q_rope . row[L:]);  out = softmax(z) row[:L];  lse = ln sum exp z
/// If causal, query t of a sequence's n sees the global positions up to length - n + t. A row that sees no
/// key gets zeros and -inf. A 16-bit query is never quantised.
struct MlaAttentionArgs {
  Tensor out;       ///< [T, H, L]; bf16 or fp16
  Tensor lse;       ///< [H, T]; fp32, any strides; optional
  Tensor q_latent;  ///< [T, H, L]; out's type, or fp8
  Tensor q_rope;    ///< [T, H, R]; of q_latent's type
  Tensor cache;     ///< [blocks, page, L + R]; out's type, or fp8
  /// int32; [B, pages], or with cu_pages one list for the batch. Entries past a length are never followed.
  Tensor block_table;
  Tensor cu_pages;  ///< [B + 1]; int32; where each sequence starts in the list; optional
  Tensor kv_lens;   ///< [B]; int32; the keys in this cache, new tokens included
  /// [B]; int32; the keys in each sequence's last page. With cu_pages, it may replace kv_lens.
  Tensor last_page_lens;
  Tensor cu_seqlens_q;    ///< [B + 1]; int32; if absent, every sequence has T / B queries
  int max_query_len = 0;  ///< A sequence with more queries is left untouched; 0 means T.
  float scale = 1;
  bool causal = true;
  Tensor q_scale;   ///< One fp32 element, only for fp8 queries; 1 if absent
  Tensor kv_scale;  ///< Likewise for an fp8 cache
  Shard shard;
  /// If false, every sequence is attended, whatever its length.
  bool may_skip = true;
  /// Gives an lse of -inf to a sequence that is skipped, and in a batch that is not empty to a token of none.
  bool clear_lse = false;
};
TENON_API Status mla_attention(const MlaAttentionArgs& args, const Context& context = {});

/// Stores [kv_latent | k_rope] / kv_scale at each slot. One that is negative or past the cache is skipped.
struct WriteMlaCacheArgs {
  Tensor kv_latent;  ///< [T, L]; bf16 or fp16
  Tensor k_rope;     ///< [T, R]
  Tensor cache;      ///< [blocks, page, L + R]; kv_latent's type, or fp8
  Tensor slots;      ///< [T or fewer]; int64; tokens past its end are skipped
  Tensor kv_scale;   ///< One fp32 element, only for an fp8 cache; 1 if absent
};
TENON_API Status write_mla_cache(const WriteMlaCacheArgs& args, const Context& context = {});

/// In one launch: rotates q_rope and k_rope, writes the cache, and sets q_out = [q_latent | q_rope] /
/// q_scale. Rotated values are rounded to the inputs' precision first, as the separate operators do, but keep
/// fp32's range. In a batch of decodes followed by prefills, the queries may cover the decodes alone.
struct MlaPrepareArgs {
  Tensor q_out;     ///< [Tq, H, L + R]; the inputs' type, or fp8
  Tensor q_latent;  ///< [Tq, H, L], with Tq <= T
  Tensor q_rope;    ///< [Tq, H, R]
  WriteMlaCacheArgs write;
  Rotation rotation;         ///< Of the R elements. With no tensors, nothing is rotated.
  Tensor q_scale;            ///< One fp32 element, only for an fp8 q_out; 1 if absent
  bool rope_first = false;   ///< Write both kinds of row as [rope | latent].
  bool all_queries = false;  ///< Also write the query of a token whose slot is skipped.
};
TENON_API Status mla_prepare(const MlaPrepareArgs& args, const Context& context = {});

/// `merge_attention` for any number of partial results.
struct MergePartsArgs {
  Tensor out;       ///< [T, H, D], of the parts' type
  Tensor lse;       ///< [H, T]; fp32, any strides; optional
  Tensor parts;     ///< [P, T, H, D]; bf16, fp16 or fp32
  Tensor part_lse;  ///< [P, H, T]; fp32, any strides
};
TENON_API Status merge_parts(const MergePartsArgs& args, const Context& context = {});

}  // namespace tenon
