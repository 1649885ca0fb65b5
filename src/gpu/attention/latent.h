// What the MLA kernels share: their queries, their mask and the rows of the cache.
#pragma once

#include "gpu/attention/split.h"
#include "ops/problem/mla.h"

namespace tenon::gpu {

using ops::kMaxLatent;
using ops::kMaxRope;
using ops::MlaProblem;

/// Calls `body` with a value of the cache's element type.
template <class Body>
void with_latent_type(const MlaProblem& p, Body body) {
  ops::is_fp8(p.kv.dtype) ? body(Fp8{}) : with_16_bit_type(p.kv.dtype, body);
}

/// Loads packs of a query row as operands for a cache of Stored: kLatent of its latent part and then the rest
/// of its rope part, pack i from element dim(i). Returns what turns their products into base-2 logits.
template <class Stored, int kLatent, int kPacks, class Dim>
TENON_DEVICE float load_latent_query(Pack (&packs)[kPacks], const MlaProblem& p, const PackedRow& row, bool regular, Dim dim) {
  const auto read = [&]<class Q>(Q /*tag*/) {
    TENON_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const Q* source = i < kLatent ? p.q.row<Q>(row.token, row.head) : p.q_rope.row<Q>(row.token, row.head);
      const int count = regular ? 8 : (i < kLatent ? p.latent_size() : p.rope_size) - dim(i);
      packs[i] = widen(load(source + dim(i), row.live ? count : 0, regular));
    }
  };
  float scale = p.scale * kLog2E * common_scale(p.kv.k);
  if (ops::is_fp8(p.q_dtype)) {
    read(Fp8{});
    if (p.q_scale != nullptr) scale *= *p.q_scale;
    TENON_UNROLL
    for (int i = 0; i < (std::is_same_v<Stored, Bf16> ? kPacks : 0); ++i) packs[i] = from_floats<Bf16>(to_floats<F16>(packs[i]));
  } else {
    read(F16{});
    if (std::is_same_v<Stored, Fp8> && p.q_dtype == DType::BF16) scale *= fit_to_fp16(packs);
  }
  return scale;
}

/// Hides the keys from limits[row] on. The key of a lane's score is first_key + key_offset(tile, column).
template <int kTiles, class KeyOffset>
TENON_DEVICE void mask_from(Tile (&scores)[kTiles], const int (&limits)[kRowsPerLane], int first_key, KeyOffset key_offset) {
  each_sum(scores, [&](float& z, int i, int t, int j) { z = key_offset(t, j) < limits[i] - first_key ? z : -INFINITY; });
}

/// A key whose entry in the table has been asked for. One past the end of a sequence, which must not be empty,
/// stands in for its last: it will be masked, and no unused slot or entry is ever read.
struct LatentKey {
  int key, entry;

  LatentKey() = default;
  TENON_DEVICE LatentKey(const MlaProblem& p, const Sequence& s, int wanted)
      : key(smaller(wanted, s.keys - 1)), entry(p.table_entry(s, key)) {}

  template <class Stored>
  TENON_DEVICE const Stored* row(const MlaProblem& p) const {
    return static_cast<const Stored*>(p.kv.k.data) + p.row_offset(entry, key);
  }
  /// Four threads, numbered by `part`, ask L2 for a row of the largest size.
  template <class Stored>
  TENON_DEVICE void prefetch_row(const MlaProblem& p, int part) const {
    constexpr int kLine = 128 / sizeof(Stored);
    const Stored* own = row<Stored>(p) + part * kLine;
    TENON_UNROLL
    for (int d = 0; d < kMaxLatent + kMaxRope; d += 4 * kLine) {
      if (d < kMaxLatent || part == 0) prefetch(own + d);
    }
  }
};

}  // namespace tenon::gpu
