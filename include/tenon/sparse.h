// Sparse MLA: an indexer chooses keys for each query token, and all its heads attend to just those.
#pragma once

#include "tenon/context.h"

namespace tenon {

/// An index cache is fp8 [blocks, page, 132], with contiguous blocks that are aligned to 4 bytes. A block
/// holds page * 128 codes, and then an fp32 scale for each key. If it is shuffled, the page is a multiple of
/// 16, and code d of key t lies at t / 16 * 2048 + d / 16 * 256 + t % 16 * 16 + d % 16.
///
/// Stores each key with the scale 2^ceil(log2(max(amax, 1e-4) / m)), where m is 448, or 224 in e4m3fnuz. A
/// slot that is negative or past the cache is skipped.
struct WriteIndexCacheArgs {
  Tensor k;  ///< [T or more, 128]; bf16 or fp16
  Tensor cache;
  Tensor slots;  ///< [T]; int64
  bool shuffled = false;
};
TENON_API Status write_index_cache(const WriteIndexCacheArgs& args, const Context& context = {});

/// Token t scores the keys i from starts[t] up to ends[t]:
///   logit[t, i] = scale_i * sum_j weights[t, j] * max(0, q[t, j] . key_i)
struct IndexScores {
  Tensor q;            ///< [T, J, 128]; fp8; J <= 64
  Tensor weights;      ///< [T, J]; fp32
  Tensor keys;         ///< An index cache; or with key_scales, [N, 128] of q's type
  Tensor ends;         ///< [T]; int32
  Tensor starts;       ///< [T]; int32; zeros if absent
  Tensor key_scales;   ///< [N]; fp32
  Tensor block_table;  ///< [B, pages]; int32; for a cache
  Tensor sequences;    ///< [T]; int32; each token's row of the table. If absent, each row has T / B tokens.
  bool shuffled = false;
};

/// Columns outside a token's keys are left untouched.
struct IndexLogitsArgs {
  Tensor out;  ///< [T, any width]; fp32
  IndexScores scores;
};
TENON_API Status index_logits(const IndexLogitsArgs& args, const Context& context = {});

/// Lists the k largest of logits[t, starts[t] : ends[t]] by their places in that range, in rising order and
/// then padded with -1. A tie goes to the lower place, and NaN is the least.
struct TopKeysArgs {
  Tensor out;     ///< [T, k]; int32
  Tensor logits;  ///< [T, any width]; fp32
  Tensor ends;    ///< [T]; int32
  Tensor starts;  ///< [T]; int32; zeros if absent
};
TENON_API Status top_keys(const TopKeysArgs& args, const Context& context = {});

/// top_keys of index_logits. The logits pass through the workspace, a slice of the tokens at a time.
struct SelectKeysArgs {
  Tensor out;  ///< [T, k]; int32
  IndexScores scores;
};
TENON_API Status select_keys(const SelectKeysArgs& args, const Context& context = {});

/// A scaled latent cache is fp8 [blocks, page, 656], with rows that are aligned to 16 bytes. A row is 512
/// codes, an fp32 scale for each 128 of them, and the 64 elements of the rope part in bf16.
///
/// Stores each token with the scales 2^ceil(log2(max(amax / m, 1e-4))), for m as above.
struct WriteScaledMlaCacheArgs {
  Tensor kv_latent;  ///< [T or more, 512]; bf16
  Tensor k_rope;     ///< [as many, 64]; bf16
  Tensor cache;
  Tensor slots;  ///< [T]; int64
};
TENON_API Status write_scaled_mla_cache(const WriteScaledMlaCacheArgs& args, const Context& context = {});

/// mla_attention over each token's own keys, with no further mask. An index outside the cache or the table
/// stands for no key, and a row with none gets zeros and an lse of -inf.
struct SparseMlaAttentionArgs {
  Tensor out;       ///< [T, H, L], of q_latent's type
  Tensor lse;       ///< [H, T]; fp32, any strides; optional
  Tensor q_latent;  ///< [T, H, L]; bf16 or fp16
  Tensor q_rope;    ///< [T, H, R]
  /// [blocks, page, L + R] of the queries' type; or for bf16 a scaled cache, whose values are rounded to that
  Tensor cache;
  Tensor indices;      ///< [T, k]; int32; k <= 16,384. Slots, or with a table places in the sequence.
  Tensor counts;       ///< [T]; int32; optional. Only so many of a token's indices are read.
  Tensor block_table;  ///< [B, pages]; int32; optional
  Tensor sequences;    ///< As in IndexScores
  float scale = 1;
};
TENON_API Status sparse_mla_attention(const SparseMlaAttentionArgs& args, const Context& context = {});

}  // namespace tenon
