// What the three launches of the chunked delta rule (delta_chunked.cu) pass on through the workspace.
#pragma once

#include "gpu/attention/panels.h"
#include "gpu/delta/chunk_table.h"

namespace tenon::gpu {

inline constexpr int kKeySteps = kDeltaSize / 32;
static_assert(kChunkTokens == kPanelKeys);

/// A 32 x 32 matrix in bf16, as the second operand of kKeyFrags mmas. Its rows are in the order of
/// `panel_key`, so a lane's results are the columns 8 * quad ... 8 * quad + 7, and packed, its share of the
/// next first operand.
struct Square {
  Pack packs[kKeyFrags][kWave];

  TENON_DEVICE Pack& eight(int row, int quad) {
    return packs[row % 8 / kLaneColumns]
                [first_lane_of_row(row / 8 * kLaneColumns + row % kLaneColumns) + quad * kQuadStride];
  }
  TENON_DEVICE Bf16& at(int row, int column) {
    return reinterpret_cast<Bf16*>(&eight(row, column / 8))[column % 8];
  }
};

/// All that every row of the state needs to pass a chunk.
struct ChunkOperands {
  Square w[kKeySteps], q[kKeySteps];  ///< -W and Q+, by token and key column
  Square k[kKeySteps];                ///< K', by key column and token
  Square p;                           ///< By token and earlier token
  Four decay[kDeltaSize / 4];         ///< Over the whole chunk
};

/// For one chunk and value head.
struct ChunkRecord {
  ChunkOperands operands;
  Pack values[kDeltaSize]
             [kChunkTokens / 8];  ///< By row of the state and token: U0, and after the scan the output
};

}  // namespace tenon::gpu
