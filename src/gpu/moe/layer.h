// The steps of the expert layer, and the scratch that passes between them:
//
//   moe_prepare   sorts the pairs (token, column) into blocks of one expert, and quantises x
//   a GEMM        h[pair] = f(x[token] w1[expert]^T)
//   a GEMM        y[pair] = h[pair] w2[expert]^T
//   moe_sum       out[token] = the weighted sum of its y
//
// The GEMMs are grouped by expert. They gather their rows and scatter their results, so h and y have just one
// row for each pair. A row's result does not depend on its place in a block. With many pairs, the last
// two steps go through the columns in slabs, so that y stays small and no weight is read twice.
//
// h and y are bf16 in a bf16 layer. In an fp16 layer they may pass fp16's range, so they are fp32, and
// moe_quantize_h always comes between the GEMMs: for weights that are not 8-bit, h's codes are fp16 with a
// power of two for each row.
#pragma once

#include "core/half_range.h"
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/moe/problem.h"

namespace tenon::gpu {

using ops::MoeProblem;

/// One of the two grouped GEMMs.
struct GroupedGemm {
  ops::ExpertMatrices w;
  bool first = false, gated = false;
  bool scales_rows = false;  ///< in_scale applies in the epilogue.
  int columns = 0;           ///< Of the result
  ops::Rows in, out;
  ops::OperandScales in_scale;  ///< If `in` is codes
  int first_column = 0;         ///< A launch computes the columns from this up to `columns`.

  /// Of an entry of the sorted list.
  static TENON_DEVICE int token(int entry) { return entry & ((1 << ops::kTokenBits) - 1); }
  static TENON_DEVICE int pair(const MoeProblem& problem, int entry) {
    return token(entry) * problem.choices.top_k + (entry >> ops::kTokenBits);
  }
  TENON_DEVICE int in_row(const MoeProblem& problem, int entry) const {
    return first ? token(entry) : pair(problem, entry);
  }

  // What turns an accumulator into a result is row_factor * column_factor, and then the bias.
  TENON_DEVICE float row_factor(const MoeProblem& problem, int entry) const {
    const float scale = scales_rows ? in_scale.at(in_row(problem, entry)) : 1;
    if (!first || !problem.weight_first) return scale;
    return scale * problem.choices.weight(token(entry), entry >> ops::kTokenBits);
  }
  TENON_DEVICE float column_factor(const MoeProblem& problem, int expert, int row) const {
    return problem.has_late_scales() ? w.scales_of(expert).at(row) : w.packed.row_scale(expert, row);
  }
  TENON_DEVICE float bias(int expert, int row) const {
    return w.bias.data != nullptr ? load_as(w.bias_dtype, w.bias.data, w.bias.offset(expert) + row) : 0;
  }
};

/// Rows in scratch are padded to whole chunks.
struct Layer {
  /// In `kept`: the pair's h is not finite, and its scale, which is the whole tensor's, cannot say so.
  static constexpr int kSpoiled = -1;
  static constexpr int kSlabStep = 256;  ///< The widest tile

  ops::SortProblem sorted;
  int* block_rows = nullptr;  ///< A launch of both GEMMs also counts in it: hopper/moe/scheduler.h.
  int* kept = nullptr;
  /// For the GEMMs' tile schedulers, from 0: one for the first, and two for each kSlabStep columns of the
  /// second
  int* tile_counters = nullptr;
  int tile_counter_count = 0;
  int most_blocks = 0;
  int slab = 0;  ///< The columns that y holds
  int band = 0;  ///< Unless 0, the second GEMM also sums y, so many columns at a time.
  ops::Rows x_codes, h, h_codes, y;
  /// Where x_codes is made, or those that x came with; likewise for h.
  ops::OperandScales x_scale, h_scale;
  float* x_row_scales = nullptr;  ///< Of int8 codes under one scale: see QuantTarget
  int64_t raised_scales = 0;      ///< Those of h that start at 0, for `raise_scale`
  float* amax_parts = nullptr;
  char* realigned = nullptr;  ///< Room for a copy of the input of either GEMM, if `copies_input`
  std::size_t bytes = 0;

  /// For blocks of `block` pairs. `workspace` may be null, to learn `bytes`.
  Layer(const MoeProblem& problem, int block, bool wants_h, bool wants_h_codes, void* workspace);

  TENON_INLINE bool has_h() const { return h.outer_stride != 0; }
  TENON_INLINE bool has_h_codes() const { return h_codes.outer_stride != 0; }
  /// Whether a launch between the GEMMs makes h_codes from h.
  bool recodes_h() const { return has_h() && has_h_codes(); }

  static int y_bytes(const MoeProblem& problem) { return problem.dtype == DType::F16 ? 4 : 2; }

  /// Packed weights meet only rows of whole aligned chunks, with zeros past K.
  static bool copies_input(const MoeProblem& problem, bool first) {
    if (!problem.w1.packed) return false;
    return first ? problem.hidden() % 8 != 0 || !problem.x.aligned(2) : problem.inner() % 8 != 0;
  }

  GroupedGemm first(const MoeProblem& problem) const {
    const ops::Rows& in = x_codes.outer_stride != 0 ? x_codes : problem.x;
    const ops::OperandScales scales = x_row_scales != nullptr ? ops::OperandScales{x_row_scales, 1} : x_scale;
    return {problem.w1,      true, problem.gated(),       problem.has_late_scales(),
            problem.inner(), in,   has_h() ? h : h_codes, scales};
  }
  /// For the slab that starts at `column`. `out` is placed as if y had the columns before it too.
  GroupedGemm second(const MoeProblem& problem, int column) const {
    const bool scales_rows = problem.quantises() ? problem.has_late_scales() : has_h_codes();
    const ops::Rows out{static_cast<char*>(y.data) - int64_t{column} * y_bytes(problem), y.outer_stride, 0};
    return {problem.w2,
            false,
            false,
            scales_rows,
            smaller(column + slab, problem.hidden()),
            has_h_codes() ? h_codes : h,
            out,
            h_scale,
            column};
  }

  /// The counter of claims, if a launch starts with `gemm`. The second's is followed by one for each band.
  TENON_INLINE int* counters_of(const GroupedGemm& gemm) const {
    return tile_counters + (gemm.first ? 0 : 1 + 2 * (gemm.first_column / kSlabStep));
  }

  /// Makes a scale of h cover `amax` too. Positive floats order like their bits, so the result is exact.
  TENON_DEVICE void raise_scale(const MoeProblem& problem, int pair, int column, float amax) const {
    auto* const scale = const_cast<float*>(h_scale.address(pair, column / ops::kScaleBlock));
    const float wanted = ops::scale_for(amax, problem.weight_dtype, ScaleRule::Exact).value;
    if (h_scale.row_stride != 0 || wanted > *scale) {
      atomicMax(reinterpret_cast<int*>(scale), __builtin_bit_cast(int, wanted));
    } else {
      spoil_if_nan(pair, wanted);
    }
  }
  TENON_DEVICE void spoil_if_nan(int pair, float value) const {
    if (__builtin_isnan(value) != 0) kept[pair] = kSpoiled;
  }
};

/// The steps of ops::MoeSlices but for `run`, which are the same for every kernel.
struct SliceSteps {
  const ops::Launch& launch;

  void count_live(int* own, const int* all, int first) const;
  void cover(float* all, const float* own, bool starts) const;
};

// What sets one kernel of the layer apart from the others. The rest is in layer.cu.
using LayOut = Layer(const MoeProblem&, const ops::Launch&, void* workspace);
using GemmLauncher = void(const MoeProblem&, const Layer&, const GroupedGemm&, const ops::Launch&);
/// Runs both GEMMs in one launch.
using ChainLauncher = void(const MoeProblem&, const Layer&, const GroupedGemm& first,
                           const GroupedGemm& second, const ops::Launch&);

ops::Scratch layer_scratch(LayOut* lay_out, const MoeProblem& problem, const ops::Launch& launch);
/// `launch_chain` may be null.
void launch_layer(LayOut* lay_out, GemmLauncher* launch_gemm, ChainLauncher* launch_chain,
                  const MoeProblem& problem, const ops::Launch& launch);

// The same as functions of an entry.
template <LayOut* kLayOut, class Problem = MoeProblem>
ops::Scratch moe_scratch(const Problem& problem, const ops::Launch& launch) {
  return layer_scratch(kLayOut, problem, launch);
}
template <LayOut* kLayOut, GemmLauncher* kLaunchGemm, ChainLauncher* kLaunchChain = nullptr,
          class Problem = MoeProblem>
void launch_moe(const Problem& problem, const ops::Launch& launch) {
  launch_layer(kLayOut, kLaunchGemm, kLaunchChain, problem, launch);
}

}  // namespace tenon::gpu
