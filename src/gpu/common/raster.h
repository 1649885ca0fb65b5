// Rasterisation, or block swizzling: the order in which blocks take tiles, so that those which run together
// share what they read in L2.
#pragma once

#include "core/backend.h"
#include "gpu/common/lanes.h"

namespace tenon::gpu {

/// AMD's dies (XCDs) take blocks in turn. This renumbers the blocks of a launch so that those with nearby
/// numbers run on one die, and share its L2 cache.
struct XcdOrder {
  ops::Divisor dies;
  int each, longer;  ///< A die takes `each` blocks, and the first `longer` dies one more.

  XcdOrder(int64_t blocks, const ops::DeviceInfo& device)
      : dies(device.dies),
        each(static_cast<int>(blocks / device.dies)),
        longer(static_cast<int>(blocks % device.dies)) {}

  TENON_DEVICE int block() const {
    const auto own = block_number();
    if (kWave == 32) return own;
    const int local = dies.divide(own);
    const int die = own - local * dies.value;
    return die * each + smaller(die, longer) + local;
  }
};

struct TileCoord {
  int row, column;
};

/// Walks raster groups of rows, column by column, so that tiles with nearby numbers share both operands.
struct RasterOrder {
  int rows, tiles;
  ops::Divisor group_tiles, group, last_group;

  RasterOrder(int row_tiles, int columns, int group_rows)
      : rows(row_tiles),
        tiles(static_cast<int>(int64_t{rows} * columns)),
        group_tiles(group_rows * columns),
        group(group_rows),
        last_group((rows - 1) % group_rows + 1) {
    if (int64_t{rows} * columns > ops::kMaxLength) {
      throw ops::Error{StatusCode::Unsupported, "the output has more than 2^29 tiles"};
    }
  }

  TENON_DEVICE TileCoord place(int index) const {
    const int groups = group_tiles.divide(index);
    const int within = index - groups * group_tiles.value;
    const int first_row = groups * group.value;
    const bool last = first_row + group.value > rows;
    const int column = last ? last_group.divide(within) : group.divide(within);
    return {first_row + within - column * (last ? last_group.value : group.value), column};
  }
};

}  // namespace tenon::gpu
