// What the two attention kernels share. attention.cpp cuts a call into jobs and finishes their rows.
#pragma once

#include "cpu/functions.h"
#include "cpu/product.h"
#include "ops/problem/attention.h"

namespace tenon::cpu {

using ops::AttentionProblem;
using ops::kMaxHeadSize;

/// Up to kPanel rows of one sequence and KV head, over a range of keys. A row is one query head of one
/// query; a sequence's rows are numbered query * group + head in the group.
struct AttentionJob {
  ops::Sequence sequence;
  int kv_head = 0;
  int group = 1;
  int64_t first_row = 0;
  int rows = 0;
  ops::KeyRange keys;
  float* partials = nullptr;  ///< Where the rows go if other jobs have the rest of their keys

  int query(int row) const { return static_cast<int>((first_row + row) / group); }
  int token(int row) const { return sequence.first_query + query(row); }
  int head(int row) const { return kv_head * group + static_cast<int>((first_row + row) % group); }
  int position(int row) const { return sequence.position(query(row)); }
};

/// A row's softmax over some keys: `sum` adds up exp(z - peak), and is 0 if the row saw none of them.
struct SoftmaxState {
  float peak = 0, sum = 0;
};

/// The peak before any key. It is finite so that a masked score minus the peak is -inf, not NaN.
inline constexpr float kNoPeak = -__FLT_MAX__;

/// Takes a row's result, where `values` is the sum of exp(z - peak) * v, padded to whole vectors.
void deliver_row(const AttentionProblem& p, const AttentionJob& job, int row, const float* values,
                 SoftmaxState state);

inline constexpr int kMostStreamRows = kLanes == 16 ? 8 : 4;
void attend_stream(const AttentionProblem& p, const AttentionJob& job);
void attend_tiled(const AttentionProblem& p, const AttentionJob& job);

/// Turns products q.k into scores, which are z / unit(). Usually the product itself will do, and the scale
/// costs nothing: it joins the factor that the exponential needs anyway.
class Scoring {
 public:
  explicit Scoring(const AttentionProblem& p)
      : p_(p),
        scale_(p.scale * (p.kv.k.scale && !p.kv.k.token_scales ? *p.kv.k.scale : 1)),
        plain_(p.soft_cap == 0 && !p.alibi_slopes && !p.kv.k.token_scales && scale_ > 1e-20F && scale_ <= 1) {
  }

  float unit() const { return plain_ ? scale_ : 1; }
  /// Whether `score` would change no product of the job's rows with the keys from begin to end.
  bool leaves_products(const AttentionJob& job, int begin, int end) const {
    return plain_ && job.position(job.rows - 1) - begin <= p_.window_left &&
           end - 1 - job.position(0) <= p_.window_right;
  }
  /// `distance` is the query's position minus the key's.
  TENON_INLINE Floats score(Floats product, Floats key_scale, Ints distance, Floats slope) const {
    Floats z = product;
    if (!plain_) {
      z *= key_scale * scale_;
      if (p_.soft_cap != 0) z = p_.soft_cap * tanh(z / p_.soft_cap);
      z -= slope * abs(to_floats(distance));
    }
    z = distance > p_.window_left ? splat(-kInfinity) : z;
    return distance < -p_.window_right ? splat(-kInfinity) : z;
  }

 private:
  const AttentionProblem& p_;
  float scale_;
  bool plain_;
};

inline constexpr int kBlockKeys = 64;

/// Where a block of keys, or of their values, is stored.
struct KeyBlock {
  int count = 0;
  /// Element 0 of each head. Entries past `count` are not in the cache: they point to a row of zeros.
  const void* rows[kBlockKeys];
  alignas(kCacheLine) float scales[kBlockKeys];  ///< Each token's own scale, or 1

  /// Finds the job's keys from `first` on; there may be none.
  void locate(const AttentionProblem& p, const ops::CacheSide& side, const AttentionJob& job, int first);

  WantedRows wanted(const AttentionProblem& p, const ops::CacheSide& side) const {
    return {rows, rows + (side.row_major() ? count : 0), int64_t{side.head_size} * size_of(p.kv.dtype)};
  }

  using Buffer = uint16_t[kBlockKeys][kMaxHeadSize];
  /// Makes each row contiguous, of q's type, and padded with zeros to whole runs. The rows of most caches
  /// are so already; others are copied to `buffer`.
  void make_readable(const AttentionProblem& p, const ops::CacheSide& side, Buffer& buffer);

  template <class T>
  TENON_INLINE const T* row(int key) const {
    return static_cast<const T*>(rows[key]);
  }
};

}  // namespace tenon::cpu
