// How the portable MLA kernels pass cache rows, and then results, through shared memory.
#pragma once

#include "gpu/arch/hints.h"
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
template <int kTiles>
using StagedRows = Four[8][kTiles * kLaneRows / 4];

/// Writes sums * factors, for the 16 query rows from first_row and whole panels from first_dim. They pass
/// through shared memory, eight rows at a time, so that they leave in whole lines.
template <bool kRegular, int kTiles>
TENON_DEVICE void write_latent_rows(const MlaProblem& problem, const Split& split, const Piece& piece,
                                    int first_row, int first_dim, const Tile (&sums)[kTiles],
                                    const float (&factors)[kRowsPerLane], StagedRows<kTiles>& staged) {
  constexpr int kFours = kTiles * kLaneRows / 4;
  const auto row = [&](int index) { return PackedRow(problem, piece.sequence, 0, first_row + index); };
  int written_row = lane_row() % 8;
  unsigned reader = lane();
  compute_now(written_row);  // Or the addresses below would hold registers throughout the kernel.
  compute_now(reader);
  const auto own_four = static_cast<int>(reader % kFours);
  const int d = first_dim + 4 * own_four;
  const int live_rows =
      kRegular || d < problem.latent_size() ? piece.sequence.queries * problem.heads - first_row : 0;
  const int width = kRegular ? kMaxLatent : split.partial_width;
  float* const partial = split.values + split.partial_row(problem, piece, row(0)) * width + d;
  TENON_UNROLL
  for (int first = 0; first < 16; first += 8) {
    const int i = first / kLaneRows;
    wave_sync();
    TENON_UNROLL
    for (int c = 0; c < kTiles / 4 * kLaneColumns; ++c) {
      const int tile = c / kLaneColumns * 4;
      const int j = c % kLaneColumns;
      const int four = tile / 8 * kPanelDims / 4 + 2 * (kLaneColumns * lane_quad() + j) + tile / 4 % 2;
      if (lane_row() / 8 != first % kLaneRows / 8) continue;
      staged[written_row][four ^ written_row] = {
          sums[tile].v[i][j] * factors[i], sums[tile + 1].v[i][j] * factors[i],
          sums[tile + 2].v[i][j] * factors[i], sums[tile + 3].v[i][j] * factors[i]};
    }
    wave_sync();
    const auto each_row = [&](auto visit) {
      TENON_UNROLL
      for (int step = 0; step < 8; step += kWave / kFours) {
        const int r = step + static_cast<int>(reader % kWave / kFours);
        const Four values = staged[r][own_four ^ r];
        if (first + r < live_rows) visit(first + r, values);
      }
    };
    if (piece.whole()) {
      each_row([&](int r, Four values) {
        write_four<kRegular>(problem, row(r).token, row(r).head, d, values, 1);
      });
    } else {
      each_row([&](int r, Four values) { *reinterpret_cast<Four*>(partial + r * width) = values; });
    }
  }
}

}  // namespace tenon::gpu
