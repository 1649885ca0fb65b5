// The order in which blocks take their work, so that those which run together share what they read.
#pragma once

#include "core/backend.h"
#include "gpu/common/lanes.h"

namespace tenon::gpu {

/// Renumbers the blocks of a launch so that those with nearby numbers run on one die, and share its L2 cache.
struct DieOrder {
  ops::Divisor dies;
  int each, longer;  ///< A die takes `each` blocks, and the first `longer` dies one more.

  DieOrder(int64_t blocks, const ops::DeviceInfo& device)
      : dies(device.dies),
        each(static_cast<int>(blocks / device.dies)),
        longer(static_cast<int>(blocks % device.dies)) {}

  TENON_DEVICE int block() const {
    const auto own = static_cast<int>(block_index());
    if (kWave == 32) return own;
    const int turn = dies.divide(own);
    const int die = own - turn * dies.value;
    return die * each + smaller(die, longer) + turn;
  }
};

struct TilePlace {
  int row, column;
};

/// Walks bands of rows, column by column, so that tiles with nearby numbers share both operands.
struct TileOrder {
  int rows, tiles;
  ops::Divisor band_tiles, band, last_band;

  TileOrder(int row_tiles, int columns, int band_rows)
      : rows(row_tiles),
        tiles(static_cast<int>(int64_t{rows} * columns)),
        band_tiles(band_rows * columns),
        band(band_rows),
        last_band((rows - 1) % band_rows + 1) {
    if (int64_t{rows} * columns > ops::kMaxLength) {
      throw ops::Error{StatusCode::Unsupported, "the output has more than 2^29 tiles"};
    }
  }

  TENON_DEVICE TilePlace place(int index) const {
    const int bands = band_tiles.divide(index);
    const int within = index - bands * band_tiles.value;
    const int first_row = bands * band.value;
    const bool last = first_row + band.value > rows;
    const int column = last ? last_band.divide(within) : band.divide(within);
    return {first_row + within - column * (last ? last_band.value : band.value), column};
  }
};

}  // namespace tenon::gpu
