// What the entries of the GPU's attention kernels share.
//
// A streaming kernel is bound by memory, and takes sequences with few packed rows. A tiled one is bound by
// arithmetic. One long sequence must not decide for the short ones beside it, so a mixed kernel launches
// both, and on the device each takes the sequences that suit it.
//
// Only the device knows the lengths, so a cost is that of the tallest sequence allowed, for each of its keys.
// The unit is one pass of the portable streaming kernel over them.
#pragma once

#include <utility>

#include "core/kernel.h"
#include "ops/attention/problem.h"

namespace tenon::ops {

/// Tiles of that many rows
inline double passes(const AttentionProblem& p, int rows) { return ceil_div(p.max_queries * p.group, rows); }

inline double portable_stream_cost(const AttentionProblem& p, const DeviceInfo& /*device*/,
                                   const Config& /*config*/) {
  return passes(p, 16);
}
inline double portable_tiled_cost(const AttentionProblem& p, const DeviceInfo& /*device*/,
                                  const Config& /*config*/) {
  return 2.5 * passes(p, 128);
}
inline double portable_mixed_cost(const AttentionProblem& p, const DeviceInfo& /*device*/,
                                  const Config& /*config*/) {
  return 2 * passes(p, 128);
}

/// Heads of q, K and V that are contiguous, and aligned to 8 elements, or to `fp8_elements` in fp8.
inline Need needs_rows(const AttentionProblem& p, int fp8_elements, bool out_too) {
  const auto aligned = [&](const Rows& rows, int size, DType type) {
    const int elements = is_fp8(type) ? fp8_elements : 8;
    return size % elements == 0 && rows.aligned(size_of(type), elements);
  };
  const auto in_rows = [&](const CacheSide& side) {
    return side.row_major() &&
           aligned({side.data, side.block_stride, side.head_stride}, side.head_size, p.kv.dtype) &&
           aligned({side.data, side.token_stride, 0}, side.head_size, p.kv.dtype);
  };
  return unless(aligned(p.q, p.kv.k.head_size, p.q_dtype) && in_rows(p.kv.k) && in_rows(p.kv.v) &&
                    (!out_too || p.out.aligned(size_of(p.out_dtype))),
                fp8_elements == 8 ? "heads that are contiguous and aligned to 8 elements"
                                  : "heads that are contiguous and aligned to 16 bytes");
}

/// Some sequences may have at most `rows` packed rows, and others more.
inline Need needs_mix(const AttentionProblem& p, int rows) {
  const int64_t shortest =
      larger<int64_t>(p.tokens - int64_t{p.batch - 1} * p.max_queries, larger(p.min_queries, 1));
  const int few = rows / p.group;
  return unless(p.cu_seqlens_q != nullptr && shortest <= few && few < p.max_queries,
                "a batch that may hold both short and long queries");
}

/// The sequences with at most `rows` packed rows, and the others.
inline std::pair<AttentionProblem, AttentionProblem> divided(const AttentionProblem& p, int rows) {
  std::pair parts(p, p);
  parts.first.max_queries = rows / p.group;
  parts.second.min_queries = parts.first.max_queries + 1;
  return parts;
}

}  // namespace tenon::ops
