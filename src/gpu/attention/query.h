// Queries of any type, as operands of QK.
#pragma once

#include "gpu/attention/rows.h"

namespace tenon::gpu {

/// The operand type of QK, and in MLA of PV too: fp8 widens to fp16 in one instruction, and to bf16 in four.
/// Attention's PV is in the type of its activations, so that bf16 keeps a key that is far fainter than the
/// rest.
template <class Stored>
using Operand = std::conditional_t<std::is_same_v<Stored, Fp8>, F16, Stored>;

/// A lane's share of a query row, which the four lanes of a quad hold between them. In MLA, the last
/// kRopePacks are of its rope part.
template <int kPacks, int kRopePacks = 0>
struct Query {
  Pack packs[kPacks];  ///< Until `finish`, eight fp8 elements fill the first half of one.
  float q_scale, k_scale;

  Query() = default;
  /// Starts to load pack i from element dim(i). Past the head's end, and in a row that is not live, are
  /// zeros.
  template <class Problem, class Dim>
  TENON_DEVICE Query(const Problem& problem, const Sequence& s, const PackedRow& row, bool aligned, Dim dim) {
    load_scales(problem, s, row);
    ops::is_fp8(problem.q_dtype) ? read<Fp8>(problem, row, aligned, dim)
                                 : read<F16>(problem, row, aligned, dim);
  }

  TENON_DEVICE void load_scales(const AttentionProblem& problem, const Sequence& s, const PackedRow& row) {
    q_scale = problem.query_scale(s.index, row.token, row.head);
    k_scale = common_scale(problem.kv.k);
  }

  /// Makes them operands of type T. Returns the positive factor that turns products into base-2 logits.
  template <class T>
  TENON_DEVICE float finish(const AttentionProblem& problem) {
    float scale = problem.scale * kLog2E * q_scale * k_scale;
    if (ops::is_fp8(problem.q_dtype)) {
      TENON_UNROLL
      for (int i = 0; i < kPacks; ++i) packs[i] = widen<T>(Raw<Fp8>{packs[i].word[0], packs[i].word[1]});
    } else if (std::is_same_v<T, F16> && problem.q_dtype == DType::BF16) {
      scale *= fit_to_fp16();
    }
    TENON_UNROLL
    for (int i = 0; i < 4 * kPacks; ++i) packs[i / 4].word[i % 4] ^= scale < 0 ? 0x80008000U : 0;
    return larger_magnitude(fabsf(scale), 0x1p-126F);
  }

 private:
  template <class Q, class Problem, class Dim>
  TENON_DEVICE void read(const Problem& problem, const PackedRow& row, bool aligned, Dim dim) {
    TENON_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const Q* source = problem.q.template row<Q>(row.token, row.head);
      int size = problem.kv.k.head_size;
      if constexpr (kRopePacks > 0) {
        if (i >= kPacks - kRopePacks) {
          source = problem.q_rope.template row<Q>(row.token, row.head);
          size = problem.rope_size;
        }
      }
      const Raw<Q> raw = load(source + dim(i), row.live ? size - dim(i) : 0, aligned);
      if constexpr (sizeof(Q) == 1) {
        packs[i] = {raw.word[0], raw.word[1], 0, 0};
      } else {
        packs[i] = raw;
      }
    }
  }

  /// Moves a row of bf16 into fp16's range by a power of two, and returns what its products must be
  /// multiplied by.
  TENON_DEVICE float fit_to_fp16() {
    uint32_t largest = 0;  // Magnitudes order like their bits, here moved up past the sign.
    TENON_UNROLL
    for (int i = 0; i < 4 * kPacks; ++i)
      largest = larger(largest, larger(packs[i / 4].word[i % 4] << 1, packs[i / 4].word[i % 4] << 17));
    const float amax = power_of_two_below(__builtin_bit_cast(float, largest >> 1));
    const float scale = fmaxf(quad_max(amax), 0x1p-100F) * 0x1p-14F;
    const float inverse = fast_reciprocal(scale);
    TENON_UNROLL
    for (int i = 0; i < kPacks; ++i) packs[i] = from_floats<F16>(scaled(to_floats<Bf16>(packs[i]), inverse));
    return scale;
  }
};

}  // namespace tenon::gpu
