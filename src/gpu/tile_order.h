// The order in which the output tiles of a matrix product are computed.
#pragma once

#include "gpu/lanes.h"

namespace tenon::gpu {

struct TilePlace {
  int row, column;
};

/// Walks bands of `band` rows, column by column, so that tiles with nearby numbers share both operands.
TENON_DEVICE TilePlace banded_tile(int64_t index, int rows, int columns, int band) {
  const int64_t band_tiles = int64_t{band} * columns;
  const int first_row = static_cast<int>(index / band_tiles) * band;
  const int height = smaller(band, rows - first_row);
  const int within = static_cast<int>(index % band_tiles);
  return {first_row + within % height, within / height};
}

}  // namespace tenon::gpu
