// The order in which the output tiles of a matrix product are computed.
#pragma once

#include "gpu/lanes.h"

namespace tenon::gpu {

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
