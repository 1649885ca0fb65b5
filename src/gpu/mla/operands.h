// What the MLA kernels share: their queries, their workers and the rows of the cache.
#pragma once

#include "gpu/attention/split_kv.h"
#include "ops/mla/problem.h"

namespace tenon::gpu {

using ops::kMaxLatent;
using ops::kMaxRope;
using ops::MlaProblem;

/// Calls `body` with a value of the cache's element type.
template <class Body>
void with_latent_type(const MlaProblem& problem, Body body) {
  ops::is_fp8(problem.kv.dtype) ? body(Fp8{}) : with_16_bit_type(problem.kv.dtype, body);
}

/// The blocks in a worker: one for each tile of query rows.
inline int m_blocks(const MlaProblem& problem, const Config& config) {
  return ceil_div(problem.max_queries * problem.heads, config.block_m);
}

/// For a kernel of which an SM holds one block.
inline void derive_workers(const MlaProblem& problem, const ops::DeviceInfo& device, Config& config) {
  derive_splits(problem, device.sms / m_blocks(problem, config), config);
}

inline ops::Need regular_needs(const MlaProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::unless(problem.regular(), "aligned rows of 512 + 64");
}

/// A lane's share of a query row: kLatent packs of its latent part, and then the rest of its rope part.
template <int kLatent, int kPacks>
struct LatentQuery {
  Pack packs[kPacks];
  float q_scale, kv_scale;

  LatentQuery() = default;
  /// Starts to load pack i from element dim(i).
  template <class Dim>
  TENON_DEVICE LatentQuery(const MlaProblem& problem, const PackedRow& row, bool regular, Dim dim) {
    const auto read = [&]<class Q>(Q /*tag*/) {
      const Q* latent = problem.q.row<Q>(row.token, row.head);
      const Q* rope = problem.q_rope.row<Q>(row.token, row.head);
      TENON_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        const int count = regular ? 8 : (i < kLatent ? problem.latent_size() : problem.rope_size) - dim(i);
        const Raw<Q> raw = load((i < kLatent ? latent : rope) + dim(i), row.live ? count : 0, regular);
        if constexpr (sizeof(Q) == 1) {
          packs[i] = {raw.word[0], raw.word[1], 0, 0};
        } else {
          packs[i] = raw;
        }
      }
    };
    q_scale = problem.q_scale != nullptr ? *problem.q_scale : 1;
    kv_scale = common_scale(problem.kv.k);
    ops::is_fp8(problem.q_dtype) ? read(Fp8{}) : read(F16{});
  }

  /// Makes them operands for a cache of Stored. Returns the positive factor that turns products into base-2
  /// logits.
  template <class Stored>
  TENON_DEVICE float finish(const MlaProblem& problem) {
    float scale = problem.scale * kLog2E * q_scale * kv_scale;
    if (ops::is_fp8(problem.q_dtype)) {
      TENON_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        packs[i] = widen<Operand<Stored>>(Raw<Fp8>{packs[i].word[0], packs[i].word[1]});
      }
    } else if (std::is_same_v<Stored, Fp8> && problem.q_dtype == DType::BF16) {
      scale *= fit_to_fp16(packs);
    }
    TENON_UNROLL
    for (int i = 0; i < 4 * kPacks; ++i) packs[i / 4].word[i % 4] ^= scale < 0 ? 0x80008000U : 0;
    return fmaxf(fabsf(scale), 0x1p-126F);
  }
};

/// A key whose entry in the table has been asked for. Loads come back in order, so that is done before the
/// rows of its time are. One from `end` on stands in for the last before: it will be masked, and no unused
/// slot or entry is ever read.
struct LatentKey {
  int key, entry;

  TENON_DEVICE LatentKey(int live_key, int its_entry) : key(live_key), entry(its_entry) {}
  TENON_DEVICE LatentKey(const MlaProblem& problem, const Sequence& s, int wanted, int end)
      : key(smaller(wanted, end - 1)), entry(problem.table_entry(s, key)) {}

  template <class Stored>
  TENON_DEVICE const Stored* row(const MlaProblem& problem) const {
    return static_cast<const Stored*>(problem.kv.k.data) + problem.row_offset(entry, key);
  }
  /// Four threads, numbered by `part`, prefetch a row of the largest size to L2.
  template <class Stored>
  TENON_DEVICE void prefetch_row(const MlaProblem& problem, int part) const {
    constexpr int kLine = 128 / sizeof(Stored);
    const Stored* own = row<Stored>(problem) + part * kLine;
    TENON_UNROLL
    for (int d = 0; d < kMaxLatent + kMaxRope; d += 4 * kLine) {
      if (d < kMaxLatent || part == 0) prefetch(own + d);
    }
  }
};

}  // namespace tenon::gpu
