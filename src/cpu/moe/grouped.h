// A grouped product: each expert's matrix times that expert's rows of x, which are in sorted order.
//
// A group is up to kGroupTokens rows of one expert, and is one problem for the linear kernels. Groups run in
// waves, as many at once as the scratch holds: one loop packs a wave's tokens and another multiplies all its
// blocks of weight rows. Groups of a few tokens stream and the others are tiled, in separate waves, since the
// first want contiguous shares of the weights and the second a queue. An expert with no rows is never read.
#pragma once

#include "cpu/gemm/linear.h"
#include "cpu/routing/sort.h"

namespace tenon::cpu {

/// Rows of 16-bit numbers, or of codes with their scales.
struct Operand {
  DType dtype = DType::Other;
  ops::Rows rows;
  ops::OperandScales scales;
};

struct GroupedProduct {
  const ops::MoeProblem& p;
  const ExpertSort& sort;
  const ops::ExpertMatrices& w;
  Operand x;
  float* scratch = nullptr;  ///< [wave_rows, scratch_width(w.k)]

  /// The most rows in a wave, counted as scratch_rows does.
  static int wave_rows(const ops::MoeProblem& p) {
    return smaller(2 * kGroupTokens, round_up(p.choices.pairs(), kPanel));
  }

  /// Takes one row's product: its expert, its place in the sorted order, and w.n sums.
  using Epilogue = FunctionRef<int, int, const float*>;
  /// Leaves out the bias, and passes fp32 results to `epilogue` through `sums`, which is [wave_rows, w.n].
  void run(float* sums, Epilogue epilogue) const;
  /// Adds the bias, and stores results of p.dtype in sorted order.
  void run(const ops::Rows& out) const;
};

}  // namespace tenon::cpu
