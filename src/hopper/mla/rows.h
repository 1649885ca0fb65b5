// How cache rows reach a stage of tiled.h. kLanes neighbouring lanes `copy` a row, each its `part` of every
// box. Codes land in the first of the two chunks that they will fill, and the same lane then `widen`s them.
// Both take one of kPieces at a time, in order.
#pragma once

#include "gpu/mla/operands.h"
#include "hopper/common/box.h"

namespace tenon::hopper::mla_tiled {

inline constexpr int kBlockN = 64;
inline constexpr int kLatentBoxes = kMaxLatent / kBoxWidth;

/// The last box is the rope part.
using Stage = Box<kBlockN>[kLatentBoxes + 1];

/// Rows of 16-bit or fp8 elements.
template <class Stored>
struct PlainRows {
  using Element = Stored;
  using T = Operand<Stored>;
  static constexpr int kLanes = kBoxWidth * sizeof(Stored) / 16;

  static constexpr int kPieces = sizeof(Stored) == 1 ? 3 : 1;

  /// Unless it is `live`, the row is zeros.
  template <int kBoxes = (kLatentBoxes + 1) / kPieces>
  static TENON_DEVICE void copy(Stage& stage, int row, int part, int piece, const Element* source,
                                bool live) {
    cp_async_row<kBoxes, sizeof(Box<kBlockN>), kBoxWidth * sizeof(Stored), false>(
        &stage[piece * kBoxes].chunk(row, part * (8 / kLanes)),
        source + part * (kBoxWidth / kLanes) + piece * kBoxes * kBoxWidth, [&](int /*box*/) { return live; });
  }

  static TENON_DEVICE void widen(Stage& stage, int row, int part, int piece) {
    Pack packed[3];
    TENON_UNROLL
    for (int i = 0; i < 3; ++i) packed[i] = stage[3 * piece + i].chunk(row, 2 * part);
    TENON_UNROLL
    for (int i = 0; i < 6; ++i)
      stage[3 * piece + i / 2].chunk(row, 2 * part + i % 2) = widen_part<Fp8>(packed[i / 2], i % 2);
  }
};

}  // namespace tenon::hopper::mla_tiled
