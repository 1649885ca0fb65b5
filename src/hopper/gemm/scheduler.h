// The tile scheduler of Hopper's dense GEMMs. It is static.
//
// A pair of blocks may take two neighbouring tiles, and multicast the operand that they share. Without splits
// a cluster is a block or a pair, which is persistent and walks the tiles in raster groups. With splits it is
// several, which divide the K of just one tile or pair of tiles (split_k.h).
#pragma once

#include "gpu/common/raster.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// Of each block's weights, before the kernel before it has ended. On an H200, twice as much delays the loads
/// that queue behind it.
inline constexpr int kPrefetchBytes = 24 * 1024;

/// The tiles that a cluster takes, along M and N.
struct ClusterShape {
  int m = 1, n = 1;

  /// A pair lies along M, unless that leaves a block without a tile.
  ClusterShape(int rows, const Config& config) {
    if (config.cluster > config.splits) (ceil_div(rows, config.block_m) % 2 == 0 ? m : n) = 2;
  }
};

/// The clusters that run at once on any card. Each lies within one GPC, which has about 16 SMs, so those of
/// more than two blocks leave at least one SM in seven unused.
inline int resident_clusters(const ops::DeviceInfo& device, int cluster) {
  if (cluster <= 2) return larger(device.sms / cluster, 1);
  return larger(smaller(6 * device.sms / 7 / cluster, ceil_div(device.sms - 8, 16) * (16 / cluster)), 1);
}

class DenseScheduler {
 public:
  DenseScheduler(int m, int n, int k_blocks, const Config& config, const ops::DeviceInfo& device)
      : shape_(m, config),
        order_(ceil_div(m, config.block_m * shape_.m), ceil_div(n, config.block_n * shape_.n),
               kGroupRows / (config.block_m * shape_.m)),
        cluster_(config.cluster),
        splits_(config.splits),
        clusters_(config.splits > 1 ? order_.tiles
                                    : smaller(order_.tiles, resident_clusters(device, config.cluster))),
        block_m_(config.block_m),
        block_n_(config.block_n),
        k_blocks_(k_blocks) {}

  int64_t blocks() const { return int64_t{clusters_} * cluster_.value; }
  /// Whether each row of the operand along M, or along N, is loaded by just one cluster.
  bool reads_m_once() const { return order_.tiles == order_.rows; }
  bool reads_n_once() const { return order_.rows == 1; }

  TENON_INLINE int splits() const { return splits_.value; }
  /// Whether the blocks of a pair have the same rows of that operand.
  bool shares_m() const { return shape_.n > 1; }
  bool shares_n() const { return shape_.m > 1; }
  TENON_INLINE bool multicasts() const { return cluster_.value > splits_.value; }
  TENON_DEVICE int rank() const { return block_number() - cluster() * cluster_.value; }
  TENON_DEVICE int split() const { return multicasts() ? rank() / 2 : rank(); }
  /// The rank of the first block that loads this one's stages.
  TENON_DEVICE int first_writer() const { return multicasts() ? rank() & ~1 : rank(); }

  /// Of each of the block's tiles.
  TENON_DEVICE int first_k_block() const { return splits() > 1 ? splits_.divide(k_blocks_ * split()) : 0; }
  TENON_DEVICE int k_blocks() const {
    return splits() > 1 ? splits_.divide(k_blocks_ * (split() + 1)) - first_k_block() : k_blocks_;
  }

  /// Calls visit(first_m, first_n) for each of the block's tiles. In a pair, one may lie past the end.
  template <class Visit>
  TENON_DEVICE void each_tile(Visit visit) const {
    TENON_NO_UNROLL
    for (int index = cluster(); index < order_.tiles; index += clusters_) {
      const TileCoord tile = place(index);
      visit(tile.row * block_m_, tile.column * block_n_);
    }
  }
  /// Of the block's first tile, in tiles.
  TENON_DEVICE TileCoord first_place() const { return place(cluster()); }

  /// After the barriers' initialisation, and before any use of them.
  TENON_DEVICE void sync() const { cluster_.value > 1 ? cluster_sync_relaxed() : __syncthreads(); }

 private:
  /// Along M in a raster group: 132 tiles of 128 x 256 then form a square.
  static constexpr int kGroupRows = 2048;

  TENON_DEVICE int cluster() const { return cluster_.divide(block_number()); }
  TENON_DEVICE TileCoord place(int index) const {
    const TileCoord tiles = order_.place(index);
    return {tiles.row * shape_.m + (block_number() & (shape_.m - 1)),
            tiles.column * shape_.n + (block_number() & (shape_.n - 1))};
  }

  ClusterShape shape_;
  RasterOrder order_;  ///< Of the clusters' tiles
  ops::Divisor cluster_, splits_;
  int clusters_, block_m_, block_n_, k_blocks_;
};

}  // namespace tenon::hopper
