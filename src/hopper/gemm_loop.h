// The main loop of Hopper's matrix products, and the weight layouts that feed it.
//
// A stage holds 128 bytes of K from both operands. One thread fills stages by TMA, and each consumer
// warpgroup multiplies 64 rows of operand A by all of operand B. A kernel chooses which of x and the weight
// is A, which tiles a block takes, and what becomes of the sums.
//
// TMA sees every operand as 16-bit words, so the loaders are the same for int8 and fp8.
#pragma once

#include "gpu/linear_operands.h"
#include "hopper/box.h"
#include "hopper/pipeline.h"

namespace tenon::hopper {

TENON_INLINE int stages_in_k(const ops::LinearProblem& p) { return ceil_div(p.k, 8 * p.chunk); }

/// For x or a plain weight.
inline TensorMap operand_map(const ops::LinearProblem& p, const ops::Rows& matrix, int rows, int box_rows) {
  return matrix_map({matrix.data, matrix.outer_stride / p.chunk * 8, 0}, rows, p.k / p.chunk * 8, box_rows);
}
TENON_DEVICE Corner operand_corner(int first_row, int step) { return {step * kBoxWidth, first_row}; }

/// An operand's place in stage 0.
struct Operand {
  Descriptor first;
  int step_bytes;  ///< To the next 32 bytes of K
  int row_bytes;   ///< To the next row, taken over a multiple of 16
};

template <int kRows>
TENON_DEVICE Operand activation_operand(const Box<kRows>& box, int first_row) {
  return {k_along_rows(box.pieces[first_row]), 32, 128};
}

/// A stage's kRows rows of the weight arrive in two halves, so that the blocks of a pair can load one each. A
/// plain weight is halved by rows and swizzled. A shuffled one is halved along K and needs no swizzle: its
/// pieces of 16 rows x 16 bytes are already wgmma's unswizzled layout.
template <int kRows>
struct WeightTile {
  static TensorMap map(const ops::LinearProblem& p) {
    if (!p.shuffled) return operand_map(p, p.weight, p.n, kRows / 2);
    return tensor_map(p.weight.data,
                      {{{128, 1, 128},
                        {p.n / 16, int64_t{128} * (p.weight_k / p.chunk), kRows / 16},
                        {p.k / p.chunk, 128, 4}}},
                      false);
  }
  static TENON_DEVICE Corner corner(const ops::LinearProblem& p, int first_row, int step, int half) {
    return p.shuffled ? Corner{0, first_row / 16, 8 * step + 4 * half}
                      : operand_corner(first_row + half * kRows / 2, step);
  }
  static TENON_DEVICE void* target(Box<kRows>& box, int half) { return box.pieces[half * kRows / 2]; }
  static TENON_DEVICE Operand operand(const ops::LinearProblem& p, const Box<kRows>& box, int first_row) {
    if (!p.shuffled) return activation_operand(box, first_row);
    return {k_in_pieces(&box.pieces[first_row / 8], kRows), 32 * kRows, 16};
  }
};

template <int kTokens, int kWeightRows>
struct Stage {
  Box<kTokens> x;
  Box<kWeightRows> weight;
};

/// A consumer warpgroup's side of the pipeline. With `paired`, both blocks of the cluster write to each
/// stage.
template <class T, int kStageBytes, int kStages>
struct Multiplier {
  Operand a, b;
  Pipeline<kStages>& pipeline;
  bool paired;
  uint32_t count = 0;

  /// Sets `sums` to the product over the next `steps` (at least 1) stages; meanwhile(step) runs under the
  /// tensor cores' work. For fp8, scales(step) loads a step's block scales, as a function of (row, tile,
  /// column).
  template <int kTiles, class Scales, class Meanwhile>
  TENON_DEVICE void multiply(Tile (&sums)[kTiles], int steps, Scales scales, Meanwhile meanwhile) {
    if constexpr (kTwoLevels<T>) {
      // fp8 products keep about 14 bits, so each stage is summed apart and added in fp32, while the other
      // warpgroup has the tensor cores. The widest tile leaves registers for only half of that at a time.
      constexpr int kPart = kTiles == 32 ? 16 : kTiles;
      Tile part[kPart];
      each_sum(sums, [](float& sum, int, int, int) { sum = 0; });
      auto scale = scales(0);
      for (int step = 0; step < steps; ++step, ++count) {
        const auto next = scales(step + 1);
        pipeline.wait(count);
        TENON_UNROLL
        for (int first = 0; first < kTiles; first += kPart) {
          start(part, 8 * first, false);
          if (first == 0) meanwhile(step);
          finish(part);
          if (first + kPart == kTiles) release(count);
          each_sum(part, [&](float& term, int i, int t, int j) {
            sums[first + t].v[i][j] += term * scale(i, first + t, j);
          });
        }
        scale = next;
      }
    } else {
      // A stage is released one step late, so the tensor cores always have work queued.
      for (int step = 0; step < steps; ++step, ++count) {
        pipeline.wait(count);
        start(sums, 0, step > 0);
        await_products<1>();
        if (step > 0) release(count - 1);
        meanwhile(step);
      }
      finish(sums);
      release(count - 1);
    }
  }

  /// Multiplies stage `count`, from row `first_row` of operand B.
  template <int kTiles>
  TENON_DEVICE void start(Tile (&d)[kTiles], int first_row, bool accumulate) {
    const int stage = static_cast<int>(count % kStages) * kStageBytes;
    pin<T>(d);
    begin_products();
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      wgmma<T>(d, a.first + (stage + i * a.step_bytes),
               b.first + (stage + first_row * b.row_bytes + i * b.step_bytes), accumulate || i > 0);
    }
    commit_products();
  }

  template <int kTiles>
  static TENON_DEVICE void finish(Tile (&d)[kTiles]) {
    await_products<0>();
    pin<T>(d);
  }

  TENON_DEVICE void release(uint32_t stage) {
    paired ? pipeline.release_to_pair(stage) : pipeline.release(stage);
  }
};

}  // namespace tenon::hopper
