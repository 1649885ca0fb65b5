// How query rows and heads map to tiles.
#pragma once

#include "gpu/attention/softmax.h"

namespace tenon::gpu {

/// GQA packing. The query heads that share a KV head are packed into one matrix, so that they share each load
/// of its keys: row r is query r / group, and the group's head r % group.
struct PackedRow {
  bool live;
  int query, token, head;

  /// A row past the sequence's last stands in for that one.
  TENON_DEVICE PackedRow(const AttentionProblem& problem, const Sequence& s, int kv_head, int row)
      : live(row < s.queries * problem.group) {
    row = smaller(row, s.queries * problem.group - 1);
    query = problem.by_group.divide(row);
    token = s.first_query + query;
    head = kv_head * problem.group + row - query * problem.group;
  }
};

/// The last index below `count` whose start(index), which never falls, is at most `value`.
template <class Start>
TENON_DEVICE int last_at_most(int count, int value, Start start) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (start(middle) <= value) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/// Numbers the tiles of a ragged batch without a prefix sum: sequence b starts at slot (its first row) / rows
/// + b, which leaves it room for all its tiles and at most one slot to spare.
struct TileSlots {
  int rows_per_query;
  int tile_rows;

  TENON_INLINE int64_t count(const AttentionProblem& problem) const {
    return int64_t{problem.tokens} * rows_per_query / tile_rows + problem.batch;
  }
  TENON_DEVICE int first(const AttentionProblem& problem, int b) const {
    const int query = problem.cu_seqlens_q != nullptr ? clamped(problem.cu_seqlens_q[b], 0, problem.tokens)
                                                      : b * problem.max_queries;
    return query * rows_per_query / tile_rows + b;
  }
  TENON_DEVICE int owner(const AttentionProblem& problem, int slot) const {
    return last_at_most(problem.batch, slot, [&](int b) { return first(problem, b); });
  }
};

/// Calls body<kDimQk, kDimV>() with the smallest head sizes of the tiled kernels that hold the problem's. A
/// kernel pads V to at least `least_v`.
template <class Body>
void with_head_sizes(const ops::Cache& kv, int least_v, Body body) {
  const auto fits = [&](int qk, int v) {
    return kv.k.head_size <= qk && kv.v.head_size <= larger(v, least_v);
  };
  if (fits(64, 64)) return body.template operator()<64, 64>();
  if (fits(128, 128)) return body.template operator()<128, 128>();
  fits(192, 128) ? body.template operator()<192, 128>() : body.template operator()<256, 256>();
}

}  // namespace tenon::gpu
