#pragma once

#include "ops/cache/problem.h"

namespace tenon::ops {

/// fp32 [heads, tokens].
struct Lse {
  float* data = nullptr;
  int64_t head_stride = 0, token_stride = 0;
  TENON_INLINE float& at(int64_t token, int head) const {
    return data[head * head_stride + token * token_stride];
  }
};

/// A half-open range of keys.
struct KeyRange {
  int begin = 0, end = 0;
};

/// One sequence of the batch, clamped to the tensors. One that is skipped has no queries.
struct Sequence {
  int index = 0;
  int first_query = 0, queries = 0;
  int first_key = 0, keys = 0;  ///< first_key is where packed keys, or pages in their list, start.
  TENON_INLINE int position(int query) const { return query + keys - queries; }
};

struct KeyPlace {
  int block = 0, token = 0;
};

struct AttentionProblem {
  DType dtype = DType::Other;    ///< The 16-bit type
  DType q_dtype = DType::Other;  ///< `dtype`, or fp8
  DType out_dtype = DType::Other;
  int batch = 0, tokens = 0, heads = 0;
  int group = 0;  ///< Query heads for each KV head
  Divisor by_group;
  Rows q, out;
  Lse lse;
  Cache kv;

  const int* block_table = nullptr;
  int64_t block_table_stride = 0;
  const int* cu_seqlens_q = nullptr;  ///< If null, every sequence has max_queries queries.
  const int* cu_seqlens_k = nullptr;
  const int* kv_lens = nullptr;
  bool paged = false;
  bool clears_lse = false;               ///< For MLA: a row that is not attended gets an LSE of -inf.
  int min_queries = 0, max_queries = 0;  ///< A sequence outside these bounds is skipped.
  /// If not 0, another launch runs beside this one and takes the sequences within these bounds.
  int other_min_queries = 0, other_max_queries = 0;
  int max_keys = 0;  ///< What the block table, or the packed keys, can hold

  float scale = 0;
  float soft_cap = 0;
  int window_left = kMaxLength, window_right = kMaxLength;
  const float* alibi_slopes = nullptr;
  int64_t alibi_batch_stride = 0;
  const float* sinks = nullptr;
  const float* out_scale = nullptr;
  const float* q_scale = nullptr;  ///< Only with fp8 queries
  int64_t q_scale_sequence_stride = 0, q_scale_token_stride = 0;
  int64_t q_scale_kv_head_stride = 0, q_scale_head_stride = 0;

  /// A sequence without its keys. With `or_other`, one that the other launch takes is not skipped.
  TENON_INLINE Sequence queries_of(int b, bool or_other = false) const {
    Sequence s{b, b * (cu_seqlens_q != nullptr ? 0 : max_queries), max_queries, 0, 0};
    if (cu_seqlens_q != nullptr) {
      s.first_query = clamped(cu_seqlens_q[b], 0, tokens);
      s.queries = clamped(cu_seqlens_q[b + 1], s.first_query, tokens) - s.first_query;
      const bool other = or_other && s.queries >= other_min_queries && s.queries <= other_max_queries;
      if (!takes(s) && !other) s.queries = 0;
    }
    return s;
  }
  TENON_INLINE bool takes(const Sequence& s) const {
    return s.queries >= min_queries && s.queries <= max_queries;
  }
  TENON_INLINE Sequence sequence(int b, bool or_other = false) const {
    Sequence s = queries_of(b, or_other);
    if (kv_lens != nullptr) {
      s.keys = clamped(kv_lens[b], 0, max_keys);
    } else {
      s.first_key = paged ? 0 : clamped(cu_seqlens_k[b], 0, max_keys);
      const int64_t length = int64_t{cu_seqlens_k[b + 1]} - cu_seqlens_k[b];
      s.keys = static_cast<int>(clamped<int64_t>(length, 0, max_keys - s.first_key));
    }
    return s;
  }
  /// The keys that at least one of the queries first..last sees. When there are none, begin == end.
  TENON_INLINE KeyRange visible(const Sequence& s, int first, int last) const {
    const int end = clamped(s.position(last) + window_right + 1, 0, s.keys);
    return {clamped(s.position(first) - window_left, 0, end), end};
  }
  /// Those that one query sees.
  TENON_INLINE KeyRange seen_by(const Sequence& s, int query) const { return visible(s, query, query); }
  // Finding a key takes two steps, so that a kernel can work while the table is being read.
  TENON_INLINE int table_entry(const Sequence& s, int key) const {
    return paged ? block_table[s.index * block_table_stride + s.first_key + kv.page.divide(key)] : 0;
  }
  /// Where a key is stored. A block id outside the cache is clamped to it.
  TENON_INLINE KeyPlace place(const Sequence& s, int key, int entry) const {
    if (!paged) return {0, s.first_key + key};
    return {clamped(entry, 0, kv.blocks - 1), key - kv.page.divide(key) * kv.page.value};
  }
  TENON_INLINE KeyPlace place(const Sequence& s, int key) const { return place(s, key, table_entry(s, key)); }
  TENON_INLINE float slope(int b, int head) const {
    return alibi_slopes != nullptr ? alibi_slopes[b * alibi_batch_stride + head] : 0.0F;
  }
  /// What multiplies a row of q. `token` counts over the whole batch, and `head` over the query heads.
  TENON_INLINE float query_scale(int sequence, int token, int head) const {
    if (q_scale == nullptr) return 1;
    return q_scale[sequence * q_scale_sequence_stride + token * q_scale_token_stride +
                   by_group.divide(head) * q_scale_kv_head_stride + head * q_scale_head_stride];
  }
  /// Whether `query_scale` is the same for every row.
  TENON_INLINE bool one_query_scale() const {
    return (q_scale_sequence_stride | q_scale_token_stride | q_scale_kv_head_stride | q_scale_head_stride) ==
           0;
  }
};

/// Part 0 is `first`, and part i is `rest` moved on by i - 1 strides. Rows are found by (token, head).
struct MergeProblem {
  DType dtype = DType::Other;
  DType out_dtype = DType::Other;
  int parts = 0, tokens = 0, heads = 0, head_size = 0;
  int tokens_with_first = 0;
  Rows out, first, rest;
  Lse lse, first_lse, rest_lse;
  int64_t part_stride = 0, lse_part_stride = 0;
  const float* out_scale = nullptr;

  /// -inf for a part that is empty, or past the last.
  TENON_INLINE float part_lse(int part, int64_t token, int head) const {
    if (part >= parts || (part == 0 && token >= tokens_with_first)) return -__builtin_inff();
    const float value =
        part == 0 ? first_lse.at(token, head) : (&rest_lse.at(token, head))[(part - 1) * lse_part_stride];
    return value == __builtin_inff() ? -value : value;
  }
  template <class T>
  TENON_INLINE const T* part_row(int part, int64_t token, int head) const {
    return part == 0 ? first.row<T>(token, head) : rest.row<T>(token, head) + (part - 1) * part_stride;
  }
};

/// A type of its own, because merge_parts has its own name for the kernel.
struct MergePartsProblem : MergeProblem {};

}  // namespace tenon::ops
