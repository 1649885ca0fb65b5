// What the chunked delta rule's two launches (delta_chunked.cu) pass on through the workspace.
#pragma once

#include "gpu/delta/chunk_table.h"
#include "hopper/common/box.h"

namespace tenon::hopper::delta {

/// A row of 128 elements for each of kRows.
template <int kRows>
struct Tile {
  Box<kRows> boxes[kDeltaSize / kBoxWidth];

  /// Columns 8 * index ... 8 * index + 7
  TENON_DEVICE Pack& chunk(int row, int index) { return boxes[index / 8].chunk(row, index % 8); }
};

/// For one chunk and value head, in bf16 and just as it will lie in smem. Rows are tokens.
struct Record {
  Tile<2 * kChunkTokens> from_start;  ///< -K+, and then Q+
  Tile<kChunkTokens> to_end;          ///< K'
  Tile<kChunkTokens> values;          ///< V, and in smem after the scan the output
  Box<kChunkTokens> pairs;            ///< [T | P]
  float decay[kDeltaSize];            ///< Over the whole chunk, in the order of `decay_place`

  /// A lane of the scan reads those of two fragments at once.
  static TENON_DEVICE int decay_place(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }
};

}  // namespace tenon::hopper::delta
