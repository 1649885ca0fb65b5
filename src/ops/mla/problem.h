#pragma once

#include "ops/attention/problem.h"
#include "ops/rope/problem.h"

namespace tenon::ops {

inline constexpr int kMaxLatent = 512;
inline constexpr int kMaxRope = 64;

/// Attention with one KV head. `q`, kv.k and kv.v are the latent parts, and a row's rope part follows its
/// latent one in the cache. `dtype` is the output's. `sequence`, `visible` and `seen_by` replace those of the
/// base.
struct MlaProblem : AttentionProblem {
  Rows q_rope;
  int rope_size = 0;

  const int* cu_pages = nullptr;
  int table_size = 0;              ///< With cu_pages
  bool lens_of_last_page = false;  ///< What kv_lens holds
  bool causal = true;
  int rank = 0, ranks = 1, interleave = 1;
  const int* global_lens = nullptr;
  bool global_lens_summed = false;

  TENON_INLINE int latent_size() const { return kv.k.head_size; }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): kernels take a problem by its own type
  TENON_INLINE Sequence sequence(int b) const {
    Sequence s = queries_of(b);
    int64_t keys = kv_lens[b];
    int64_t room = max_keys;
    if (cu_pages != nullptr) {
      s.first_key = clamped(cu_pages[b], 0, table_size);
      const int64_t pages = clamped(cu_pages[b + 1], s.first_key, table_size) - s.first_key;
      room = smaller(pages * kv.page.value, room);
      if (lens_of_last_page) keys += (pages - 1) * kv.page.value;
    }
    s.keys = static_cast<int>(clamped<int64_t>(keys, 0, room));
    return s;
  }
  TENON_INLINE static KeyRange visible(const Sequence& s, int /*first*/, int /*last*/) { return {0, s.keys}; }

  /// A query sees the keys below this.
  TENON_INLINE int limit(const Sequence& s, int query) const {
    if (!causal) return s.keys;
    if (global_lens == nullptr) return clamped(s.position(query) + 1, 0, s.keys);
    const int64_t length =
        global_lens_summed ? int64_t{global_lens[s.index + 1]} - global_lens[s.index] : global_lens[s.index];
    const auto seen = static_cast<int>(clamped<int64_t>(length - s.queries + query + 1, 0, INT32_MAX));
    const int round = ranks * interleave;
    return smaller(seen / round * interleave + clamped(seen % round - rank * interleave, 0, interleave),
                   s.keys);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): as above
  TENON_INLINE KeyRange seen_by(const Sequence& s, int query) const { return {0, limit(s, query)}; }

  TENON_INLINE int64_t row_offset(int entry, int key) const {
    return clamped(entry, 0, kv.blocks - 1) * kv.k.block_stride +
           (key - kv.page.divide(key) * kv.page.value) * kv.k.token_stride;
  }

  /// Whether the sizes are the largest, and every row can be read 16 bytes at a time.
  bool regular() const {
    const int q_bytes = size_of(q_dtype);
    const int bytes = size_of(kv.dtype);
    return latent_size() == kMaxLatent && rope_size == kMaxRope && q.aligned(q_bytes) &&
           q_rope.aligned(q_bytes) && out.aligned(2) &&
           Rows{kv.k.data, kv.k.block_stride, kv.k.token_stride}.aligned(bytes, 16 / bytes);
  }
};

/// Serves write_mla_cache and mla_prepare. `rope` has the rope parts as its q and k (with one head), the
/// rotation, the slots, and the cache in cache.k, whose head_size is a whole row's. Its outputs are unused.
struct MlaPrepareProblem {
  RopeProblem rope;
  int query_tokens = 0;
  int latent_size = 0;
  Rows q_latent, kv_latent, q_out;
  DType q_out_dtype = DType::Other;
  const float* q_scale = nullptr;
  int latent_begin = 0, rope_begin = 0;  ///< In a row that is written
  bool all_queries = false;
};

}  // namespace tenon::ops
