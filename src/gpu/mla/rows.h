// How the portable MLA kernels pass cache rows, and then results, through shared memory.
#pragma once

#include "gpu/mla/operands.h"

namespace tenon::gpu {

/// A panel's keys, each as kChunks chunks of 16 bytes. They are written, or read as key operands, four chunks
/// of a key at a time, and read as value operands across the keys.
template <int kChunks>
class KeyRows {
 public:
  /// Two keys alternate every four chunks, and each eight start two chunks later, so neither order of access
  /// has a bank conflict.
  static TENON_DEVICE unsigned place(unsigned key, unsigned index) {
    return key / 2 * 2 * kChunks + key % 2 * 4 + key / 8 * 2 + index / 4 * 8 + index % 4;
  }
  TENON_DEVICE Pack* at(unsigned key, unsigned index) { return &chunks_[place(key, index)]; }

 private:
  Pack chunks_[kPanelKeys * kChunks + 8];
};

/// A wave's shared memory for `write_latent_rows`.
template <int kFrags>
using StagedRows = Four[8][kFrags * kLaneRows / 4];

/// The epilogue: writes acc * factors, for the 16 rows of the tile from first_row and whole panels from
/// first_dim. They pass through shared memory, eight rows at a time, so that they leave in whole lines.
template <bool kRegular, int kFrags>
TENON_DEVICE void write_latent_rows(const MlaProblem& problem, const Partials& partials, const Work& work,
                                    int first_row, int first_dim, const Fragment (&acc)[kFrags],
                                    const float (&factors)[kRowsPerLane], StagedRows<kFrags>& staged) {
  constexpr int kFours = kFrags * kLaneRows / 4;
  int written_row = lane_row() % 8;
  unsigned reader = lane();
  fence_operand(written_row);  // Or the addresses below would hold registers throughout the kernel.
  fence_operand(reader);
  const auto own_four = static_cast<int>(reader % kFours);
  const int d = first_dim + 4 * own_four;
  const int live_rows = work.rows_left(problem) - first_row;
  TENON_UNROLL
  for (int first = 0; first < 16; first += 8) {
    const int i = first / kLaneRows;
    wave_sync();
    TENON_UNROLL
    for (int c = 0; c < kFrags / 4 * kLaneColumns; ++c) {
      const int frag = c / kLaneColumns * 4;
      const int j = c % kLaneColumns;
      const int four = frag / 8 * kPanelDims / 4 + 2 * (kLaneColumns * lane_quad() + j) + frag / 4 % 2;
      if (lane_row() / 8 != first % kLaneRows / 8) continue;
      staged[written_row][four ^ written_row] = {
          acc[frag].v[i][j] * factors[i], acc[frag + 1].v[i][j] * factors[i],
          acc[frag + 2].v[i][j] * factors[i], acc[frag + 3].v[i][j] * factors[i]};
    }
    wave_sync();
    TENON_UNROLL
    for (int step = 0; step < 8; step += kWave / kFours) {
      const int r = step + static_cast<int>(reader % kWave / kFours);
      const Four values = staged[r][own_four ^ r];
      if (first + r < live_rows) partials.write<kRegular>(problem, work, first_row + first + r, d, values);
    }
  }
}

}  // namespace tenon::gpu
