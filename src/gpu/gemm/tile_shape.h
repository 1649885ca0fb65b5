// The tiles of the portable prefill GEMMs, and how their operands lie in shared memory.
//
// A step is 64 bytes of K (operands.h), and a K block is two steps: a cache line of each row, and a block of
// fp8 scales. A plane is one step of every row of an operand.
#pragma once

#include "gpu/common/lanes.h"

namespace tenon::gpu {

/// A block computes kBlockM x kBlockN, with its waves in a grid that is kWavesN wide. An SM should hold
/// kBlocks such blocks. Loads run kAhead K blocks before the mmas.
template <int kM, int kN, int kWaves, int kWaveColumns, int kBlocksPerSm, int kKBlocksAhead>
struct TileShape {
  static constexpr int kBlockM = kM, kBlockN = kN, kWavesN = kWaveColumns;
  static constexpr int kBlocks = kBlocksPerSm, kAhead = kKBlocksAhead;
  static constexpr int kThreads = kWaves * kWave;
  static constexpr int kWaveM = kBlockM / (kWaves / kWavesN), kWaveN = kBlockN / kWavesN;
  /// A pass, the work between two barriers, is a K block if two buffers of that size fit, and else a step.
  static constexpr int kPassSteps = kBlocks * 2 * 128 * (kBlockM + kBlockN) <= kSmemBytes ? 2 : 1;
  /// Plain operands go to smem by cp.async, a pass ahead, unless a pass is too short to hide the latency.
  static constexpr bool kCopies = kCanStage && kAhead == 1;
  static constexpr Config kConfig{
      .block_m = kBlockM, .block_n = kBlockN, .cluster = 1, .stages = 2, .splits = 1};

  // Where the wave's outputs start in the tile. AMD's largest has no vector registers to spare for these.
  static TENON_DEVICE int wave() { return kWave == 64 ? uniform(wave_index()) : wave_index(); }
  static TENON_DEVICE int wave_row() { return wave() / kWavesN * kWaveM; }
  static TENON_DEVICE int wave_column() { return wave() % kWavesN * kWaveN; }
};

/// 128 accumulators in each lane. On gfx942 a wave reads 12 KiB of operands for 64 MFMAs, so with the writes
/// shared memory is busy for half as long as the matrix cores.
using LargeTile = TileShape<4 * kWave, 256, 8, 4, 1, 1>;
/// 64 accumulators in each lane; three quarters as long.
using MediumTile = TileShape<128, 128, 256 / kWave, 2, kWave / 32, 1>;
/// The large tile, unless it is no taller than the medium one.
using TallTile = std::conditional_t<(LargeTile::kBlockM > MediumTile::kBlockM), LargeTile, MediumTile>;
/// For outputs too small to fill the GPU. A K block takes less than a load's latency, so several are in
/// flight.
using SmallTile = TileShape<64, 64, 4, 2, 2, kWave / 16>;

/// Calls body(shape) with the first of Shapes that is `config`.
template <class... Shapes, class Body>
void with_tile(const Config& config, Body body) {
  static_cast<void>(((config == Shapes::kConfig && (body(Shapes{}), true)) || ...));
}

/// Whether LargeTile is worth having for operands of type T. NVIDIA widens fp8, and has no registers for
/// that.
template <class T>
inline constexpr bool kTakesLargeTile = kWave == 64 || !std::is_same_v<T, Fp8>;

/// A tile's products and operand loads for one k-block, counted in products. The loads take 1.5 times as long
/// as the products for 64 x 64, and a quarter of that for 256 x 256.
inline double tile_work(const Config& config) {
  return config.block_m * config.block_n + 48 * (config.block_m + config.block_n);
}

template <int kRows>
using Plane = Pack[4 * kRows];

/// The swizzled place of a row's chunk in a plane. Eight lanes reach all 32 banks, whether they take four
/// chunks of two rows, two chunks (c and c + 2) of four rows, or one chunk of eight.
TENON_DEVICE int plane_slot(int row, int chunk) { return 4 * row + (chunk ^ (row / 2 % 4)); }

/// Each 32 rows of an mma's Y operand are permuted among its fragments so that a lane's results belong to the
/// rows 8 * quad ... 8 * quad + 7. This is where a row goes.
TENON_DEVICE int permuted_row(int row) {
  return row / 32 * 32 + row % 8 / kLaneColumns * kLaneRows + row % 32 / 8 * kLaneColumns +
         row % kLaneColumns;
}
/// The row that goes to `place`.
TENON_DEVICE int unpermuted_row(int place) {
  return place / 32 * 32 + place % kLaneRows / kLaneColumns * 8 + place % 32 / kLaneRows * kLaneColumns +
         place % kLaneColumns;
}

}  // namespace tenon::gpu
