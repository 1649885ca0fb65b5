// How query rows and heads map to tiles, and how finished rows are written.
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

/// A tile of the output: packed rows from first_row, and elements of the head from first_dim.
struct RowTile {
  Sequence sequence;  ///< Has no queries in the tile that ends a list of them.
  int kv_head, first_row, first_dim;

  TENON_DEVICE PackedRow row(const AttentionProblem& problem, int index) const {
    return {problem, sequence, kv_head, first_row + index};
  }
  /// To the sequence's end, which may be past the tile's.
  TENON_DEVICE int rows_left(const AttentionProblem& problem) const {
    return sequence.queries * problem.group - first_row;
  }
  /// The keys that any of its first `rows` rows sees.
  TENON_DEVICE KeyRange visible(const AttentionProblem& problem, int rows) const {
    return problem.visible(sequence, row(problem, 0).query, row(problem, rows - 1).query);
  }
  /// The keys that they all see; a KV tile inside these needs no mask.
  template <class Problem>
  TENON_DEVICE KeyRange unmasked(const Problem& problem, int rows) const {
    return {problem.seen_by(sequence, row(problem, rows - 1).query).begin,
            problem.seen_by(sequence, row(problem, 0).query).end};
  }
};

/// Writes the first kCount of `values`, 4 or 8, to a finished row from element d. kRegular promises that they
/// are all within it, aligned, and of 16 bits.
template <int kCount, bool kRegular = false>
TENON_DEVICE void write_elements(const AttentionProblem& problem, const PackedRow& row, int d,
                                 const Floats& values) {
  const int count = smaller(problem.kv.v.head_size - d, kCount);
  const int64_t first = problem.out.offset(row.token, row.head) + d;
  if (!kRegular && ops::is_fp8(problem.out_dtype))
    return scatter(static_cast<Fp8*>(problem.out.data) + first, from_floats<Fp8>(values), count);
  F16* const target = static_cast<F16*>(problem.out.data) + first;
  const Pack rounded = from_floats(problem.out_dtype, values);
  if (!kRegular && (count < kCount || reinterpret_cast<std::uintptr_t>(target) % (2 * kCount) != 0))
    return scatter(target, rounded, count);
  if constexpr (kCount == 8) {
    *reinterpret_cast<Pack*>(target) = rounded;
  } else {
    *reinterpret_cast<Words<2>*>(target) = {rounded.word[0], rounded.word[1]};
  }
}

/// Calls body(T, Stored), for 16-bit activations and a cache of the same type or of fp8.
template <class Body>
void with_cache_types(const AttentionProblem& problem, Body body) {
  with_16_bit_type(problem.dtype,
                   [&](auto tag) { ops::is_fp8(problem.kv.dtype) ? body(tag, Fp8{}) : body(tag, tag); });
}

/// Calls body<kDimQk, kDimV>() with the smallest head sizes, up to kMost, that kernels are compiled for and
/// that hold the problem's. A kernel pads V to at least `least_v`.
template <int kMost, class Body>
void with_head_sizes(const ops::Cache& kv, int least_v, Body body) {
  const auto fits = [&](int qk, int v) {
    return kv.k.head_size <= qk && kv.v.head_size <= larger(v, least_v);
  };
  if (fits(64, 64)) return body.template operator()<64, 64>();
  if (fits(128, 128)) return body.template operator()<128, 128>();
  if (fits(192, 128)) return body.template operator()<192, 128>();
  fits(256, 256) ? body.template operator()<256, 256>() : body.template operator()<kMost, kMost>();
}

/// Calls `body` with a value of the Shape<T, Stored, kDimQk, kDimV> for the problem's types and head sizes.
template <template <class, class, int, int> class Shape, class Body>
void with_shape(const AttentionProblem& problem, Body body) {
  with_cache_types(problem, [&]<class T, class Stored>(T /*q*/, Stored /*kv*/) {
    with_head_sizes<512>(problem.kv, 0,
                         [&]<int kDimQk, int kDimV>() { body(Shape<T, Stored, kDimQk, kDimV>{}); });
  });
}

}  // namespace tenon::gpu
