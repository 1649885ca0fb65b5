// The main loop of Hopper's matrix products, and the weight layouts that feed it.
//
// A stage holds 64 columns of K from both operands. One thread fills stages by TMA, and each consumer
// warpgroup multiplies 64 rows of operand A by all of operand B. A kernel chooses which of x and the weight
// is A, which tiles a block takes, and what becomes of the sums.
#pragma once

#include "hopper/box.h"
#include "hopper/pipeline.h"
#include "ops/problem/gemm.h"

namespace tenon::hopper {

inline constexpr int kStageColumns = kBoxWidth;

/// An operand's place in stage 0.
struct Operand {
  Descriptor first;
  int step_bytes;  ///< To the next 16 of K
};

template <int kRows>
TENON_DEVICE Operand activation_operand(const Box<kRows>& box, int first_row) {
  return {k_along_rows(box.pieces[first_row]), 32};
}

/// A stage's kRows rows of the weight arrive in two halves, so that the blocks of a pair can load one each. A
/// plain weight is halved by rows and swizzled. A shuffled one is halved along K and needs no swizzle: its
/// pieces of 16 rows x 16 bytes are already wgmma's unswizzled layout.
template <int kRows>
struct WeightTile {
  static TensorMap map(const ops::LinearProblem& p) {
    if (!p.shuffled) return matrix_map(p.weight, p.n, p.k, kRows / 2);
    return tensor_map(p.weight.data,
                      {{{128, 1, 128}, {p.n / 16, int64_t{16} * p.k, kRows / 16}, {p.k / 8, 128, 4}}}, false);
  }
  static TENON_DEVICE Corner corner(const ops::LinearProblem& p, int first_row, int k, int half) {
    return p.shuffled ? Corner{0, first_row / 16, k / 8 + 4 * half} : Corner{k, first_row + half * kRows / 2};
  }
  static TENON_DEVICE void* target(Box<kRows>& box, int half) { return box.pieces[half * kRows / 2]; }
  static TENON_DEVICE Operand operand(const ops::LinearProblem& p, const Box<kRows>& box, int first_row) {
    if (!p.shuffled) return activation_operand(box, first_row);
    return {k_in_pieces(&box.pieces[first_row / 8], kRows), 32 * kRows};
  }
};

template <int kTokens, int kWeightRows>
struct Stage {
  Box<kTokens> x;
  Box<kWeightRows> weight;
};

/// Sets `sums` to the product over the next `steps` (at least 1) stages, and moves `count` past them. With
/// `paired`, both blocks of the cluster write to each stage. A stage is released one step late, so the tensor
/// cores always have work queued; meanwhile(step) runs under that work.
template <class T, int kStageBytes, int kStages, int kTiles, class Meanwhile>
TENON_DEVICE void multiply(Tile (&sums)[kTiles], Operand a, Operand b, Pipeline<kStages>& pipeline,
                           uint32_t& count, int steps, bool paired, Meanwhile meanwhile) {
  const auto release = [&](uint32_t stage) {
    paired ? pipeline.release_to_pair(stage) : pipeline.release(stage);
  };
  for (int step = 0; step < steps; ++step, ++count) {
    const int stage = static_cast<int>(count % kStages) * kStageBytes;
    pipeline.wait(count);
    pin(sums);
    begin_products();
    TENON_UNROLL
    for (int i = 0; i < kStageColumns / 16; ++i) {
      wgmma<T>(sums, a.first + (stage + i * a.step_bytes), b.first + (stage + i * b.step_bytes),
               step + i > 0);
    }
    commit_products();
    await_products<1>();
    if (step > 0) release(count - 1);
    meanwhile(step);
  }
  await_products<0>();
  pin(sums);
  release(count - 1);
}

}  // namespace tenon::hopper
