#pragma once

#include "ops/mla/problem.h"

namespace tenon::ops {

inline constexpr int kIndexSize = 128;  ///< Of an indexer's key, and the codes that share a scale
inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kMaxChosenKeys = 16384;

// A row of a scaled latent cache, in bytes
inline constexpr int kRowScalesAt = kMaxLatent;
inline constexpr int kRowRopeAt = kRowScalesAt + 4 * kMaxLatent / kIndexSize;
inline constexpr int kScaledRowBytes = kRowRopeAt + 2 * kMaxRope;

/// Rows of fp8 codes with their fp32 scales, found by block and row. Strides are in bytes. A row's codes lie
/// in chunks of 16.
struct ScaledRows {
  DType dtype = DType::Other;
  char *codes = nullptr, *scales = nullptr;
  int blocks = 0;
  Divisor page;
  int64_t block_stride = 0, row_stride = 0, scale_stride = 0;
  bool shuffled = false;

  TENON_INLINE int chunk_stride() const { return shuffled ? 256 : 16; }
  TENON_INLINE char* row(KeyPlace at) const {
    return codes + at.block * block_stride +
           (shuffled ? at.token / 16 * int64_t{2048} + at.token % 16 * 16 : at.token * row_stride);
  }
  TENON_INLINE float* scale(KeyPlace at) const {
    return reinterpret_cast<float*>(scales + at.block * block_stride + at.token * scale_stride);
  }
  bool aligned() const { return is_aligned(codes, 16) && block_stride % 16 == 0 && row_stride % 16 == 0; }
};

/// Each token's row of a block table.
struct TokenPages {
  const int *table = nullptr, *sequences = nullptr;
  int64_t stride = 0;
  int rows = 0;
  Divisor each;  ///< A row's tokens, without `sequences`
  int first_token = 0;

  TENON_INLINE const int* of(int token) const {
    token += first_token;
    return table +
           (sequences != nullptr ? clamped(sequences[token], 0, rows - 1) : each.divide(token)) * stride;
  }
};

/// Each token's range of keys.
struct TokenRanges {
  const int *starts = nullptr, *ends = nullptr;
  int limit = 0;

  TENON_INLINE KeyRange of(int token) const {
    const int begin = starts != nullptr ? clamped(starts[token], 0, limit) : 0;
    return {begin, clamped(ends[token], begin, limit)};
  }
};

/// Serves both caches. A token has `groups` runs of 128 elements, and perhaps a rope part that is copied.
struct ScaledWriteProblem {
  DType dtype = DType::Other;
  int tokens = 0, groups = 0;
  Rows x, rope;
  ScaledRows cache;
  const int64_t* slots = nullptr;
  float largest_code = 0, least_scale = 0;

  /// A block of -1 is none.
  TENON_INLINE KeyPlace place(int token) const {
    const int64_t slot = slots[token];
    if (slot < 0 || slot >= int64_t{cache.blocks} * cache.page.value) return {-1, 0};
    const int block = cache.page.divide(static_cast<int>(slot));
    return {block, static_cast<int>(slot) - block * cache.page.value};
  }
  /// A power of two, or NaN if amax is not finite.
  TENON_INLINE float scale(float amax) const {
    const auto bits = __builtin_bit_cast(std::uint32_t, larger(least_scale, amax / largest_code));
    return __builtin_bit_cast(float, (bits + 0x7fffff) & 0x7f800000) + 0 * amax;
  }
};

struct IndexLogitsProblem {
  int tokens = 0, heads = 0;
  Rows q, weights, out;
  ScaledRows keys;  ///< With no table, one block of them
  TokenPages pages;
  TokenRanges ranges;
  int unscored = 0;  ///< A token with at most so many keys gets no logits, since its top k are all of them.

  TENON_INLINE KeyRange scored(int token) const {
    const KeyRange keys = ranges.of(token);
    return {keys.begin, keys.end - keys.begin > unscored ? keys.end : keys.begin};
  }
  TENON_INLINE KeyPlace place(const int* table, int key) const {
    if (pages.table == nullptr) return {0, key};
    const int page = keys.page.divide(key);
    return {clamped(table[page], 0, keys.blocks - 1), key - page * keys.page.value};
  }
  bool aligned() const { return keys.aligned() && q.aligned(1, 16); }
};

struct TopKeysProblem {
  int tokens = 0, k = 0;
  Rows logits, out;
  TokenRanges ranges;
  bool padded = false;  ///< A row of logits may be read up to the next multiple of 8.

  /// Orders as the logits do. Both zeros are alike, and NaN is the least. No rank is 0.
  TENON_INLINE static std::uint32_t rank(float logit) {
    const auto bits = __builtin_bit_cast(std::uint32_t, logit);
    const std::uint32_t sign = -(bits >> 31);
    return __builtin_isnan(logit) != 0 ? 1 : ((bits & 0x7fffffff) ^ sign) - sign + 0x80000000;
  }
  /// Whether the logits can be read eight at a time.
  bool aligned() const { return (ranges.limit % 8 == 0 || padded) && logits.aligned(4); }
};

/// No kernel does both steps yet, so this only names the call to the planner.
struct SelectKeysProblem {};

/// Each token is a sequence, whose keys are its indices. With `scaled`, kv is bytes and stands for bf16.
struct SparseMlaProblem : MlaProblem {
  Rows indices;
  TokenPages pages;
  int index_limit = 0;
  bool scaled = false;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): kernels take a problem by its own type
  TENON_INLINE Sequence sequence(int token) const {
    return {token, token, 1, 0, kv_lens != nullptr ? clamped(kv_lens[token], 0, max_keys) : max_keys};
  }

  /// Of so many heads by so many keys, if every token has all its keys.
  double steps(int step_heads, int step_keys) const {
    return 1.0 * tokens * ceil_div(heads, step_heads) * ceil_div(max_keys, step_keys);
  }

  // Finding a key takes three steps, so that a kernel can work while each is being read.
  TENON_INLINE int index_of(const Sequence& s, int key) const {
    return key < s.keys ? indices.row<int>(s.index)[key] : -1;
  }
  TENON_INLINE bool is_live(int index) const { return index >= 0 && index < index_limit; }
  TENON_INLINE int block_of(const int* table, int index) const {
    const int page = kv.page.divide(larger(index, 0));
    return pages.table != nullptr && is_live(index) ? table[page] : page;
  }
  /// Null for no key.
  template <class Stored>
  TENON_INLINE const Stored* row(int index, int block) const {
    return is_live(index) ? static_cast<const Stored*>(kv.k.data) + row_offset(block, index) : nullptr;
  }
};

}  // namespace tenon::ops
