// What the two attention kernels share. schedule.h cuts a call into jobs.
#pragma once

#include "cpu/common/functions.h"
#include "cpu/common/product.h"
#include "ops/mla/problem.h"

namespace tenon::cpu {

using ops::AttentionProblem;

inline constexpr int kMostKeySize = ops::kMaxLatent + ops::kMaxRope;
inline constexpr int kMostValueSize = ops::kMaxLatent;
static_assert(ops::kMaxHeadSize <= kMostValueSize);
inline constexpr int kLatentPanels = 2;

/// A panel of rows (for MLA, up to kLatentPanels) of one sequence and KV head, over a range of keys. A row is
/// one query head of one query; a sequence's rows are numbered query * group + head in the group.
struct AttentionJob {
  ops::Sequence sequence;
  int kv_head = 0;
  int group = 1;
  int64_t first_row = 0;
  int rows = 0;
  ops::KeyRange keys;
  float* partials = nullptr;  ///< Where the rows go if other jobs have the rest of their keys
  /// For MLA, whose queries come in two parts and whose values are the start of their keys
  const ops::MlaProblem* latent = nullptr;

  int query(int row) const { return static_cast<int>((first_row + row) / group); }
  int token(int row) const { return sequence.first_query + query(row); }
  int head(int row) const { return kv_head * group + static_cast<int>((first_row + row) % group); }
  /// For MLA, that of the last key that the row sees
  int position(int row) const {
    return latent ? latent->limit(sequence, query(row)) - 1 : sequence.position(query(row));
  }

  /// The row's query as one run of p.dtype: where it lies, or else in `spare`.
  const void* query_row(const AttentionProblem& p, int row, uint16_t (&spare)[kMostKeySize]) const;
  /// Leaves the job one of `parts` shares of its keys, which may be empty.
  void keep_part(int part, int parts);
};

/// A row's softmax over some keys: `sum` adds up exp(z - row_max), and is 0 if the row saw none of them.
struct SoftmaxState {
  float row_max = 0, sum = 0;
};

/// The row max before any key. It is finite so that a masked score minus the row max is -inf, not NaN.
inline constexpr float kNoMax = -__FLT_MAX__;

/// Takes a row's result, where `values` is the sum of exp(z - row_max) * v, padded to whole vectors.
void deliver_row(const AttentionProblem& p, const AttentionJob& job, int row, const float* values,
                 SoftmaxState state);

/// Floats in one row of partial results: its values, then its softmax state in a vector of its own.
inline int64_t partial_size(const AttentionProblem& p) { return round_up(p.kv.v.head_size, kLanes) + kLanes; }
/// Finishes a row from the partial results of `parts` jobs, which lie `stride` floats apart from `partials`
/// on.
void join_row(const AttentionProblem& p, const AttentionJob& job, int row, const float* partials, int parts,
              int64_t stride);

inline constexpr int kMostStreamRows = kLanes == 16 ? 8 : 4;
void attend_stream(const AttentionProblem& p, const AttentionJob& job);
std::size_t tiled_scratch_bytes(bool latent);
void attend_tiled(const AttentionProblem& p, const AttentionJob& job, void* scratch);
inline void attend(const AttentionProblem& p, const AttentionJob& job, void* scratch) {
  job.rows <= kMostStreamRows ? attend_stream(p, job) : attend_tiled(p, job, scratch);
}

/// Turns products q.k into scores, which are z / unit(). Usually the product itself will do, and the scale
/// costs nothing: it joins the factor that the exponential needs anyway.
class Scoring {
 public:
  explicit Scoring(const AttentionProblem& p)
      : p_(p),
        scale_(p.scale * (p.kv.k.scale && !p.kv.k.token_scales ? *p.kv.k.scale : 1) *
               (p.one_query_scale() ? p.query_scale(0, 0, 0) : 1)),
        plain_(p.soft_cap == 0 && !p.alibi_slopes && !p.kv.k.token_scales && p.one_query_scale() &&
               scale_ > 1e-20F && scale_ <= 1) {}

  float unit() const { return plain_ ? scale_ : 1; }
  /// Whether `score` would change no product of the job's rows with the keys from begin to end.
  bool leaves_products(const AttentionJob& job, int begin, int end) const {
    return plain_ && job.position(job.rows - 1) - begin <= p_.window_left &&
           end - 1 - job.position(0) <= p_.window_right;
  }
  /// The row's own scale, or 1.
  float row_scale(const AttentionJob& job, int row) const {
    return p_.one_query_scale() ? 1 : p_.query_scale(job.sequence.index, job.token(row), job.head(row));
  }
  /// `own_scales` is the row's times the key's, and `distance` the query's position minus the key's.
  TENON_INLINE Floats score(Floats product, Floats own_scales, Ints distance, Floats slope) const {
    Floats z = product;
    if (!plain_) {
      z *= own_scales * scale_;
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

  using Buffer = uint16_t[kBlockKeys][kMostKeySize];
  /// Makes each row contiguous, of p.dtype, and padded with zeros to whole runs. The rows of most caches
  /// are so already; others are copied to `buffer`.
  void make_readable(const AttentionProblem& p, const ops::CacheSide& side, Buffer& buffer);

  template <class T>
  TENON_INLINE const T* row(int key) const {
    return static_cast<const T*>(rows[key]);
  }
};

/// Walks through a job's keys a block at a time. Each step makes one side of the block that starts at `first`
/// readable, and returns the rows to prefetch while it is multiplied.
class BlockReader {
 public:
  BlockReader(const AttentionProblem& p, const AttentionJob& job) : p_(p), job_(job) {
    keys.locate(p, p.kv.k, job, job.keys.begin);
  }
  WantedRows read_keys(int first);
  /// `keys` moves on to the next block.
  WantedRows read_values(int first);

  KeyBlock keys, values;

 private:
  alignas(kCacheLine) KeyBlock::Buffer buffer_;
  const AttentionProblem& p_;
  const AttentionJob& job_;
};

}  // namespace tenon::cpu
