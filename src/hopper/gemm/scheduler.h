// The tile scheduler of Hopper's dense GEMMs. It is static.
//
// Without splits the blocks are persistent, and walk the tiles in raster groups. A cluster of 2 then takes
// two neighbouring tiles, and multicasts the operand that they share. With splits a cluster takes just one
// tile, and divides K among its blocks (split_k.h).
#pragma once

#include "gpu/common/raster.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// Of each block's weights, before the kernel before it has ended. On an H100, four times as much delays the
/// loads that queue behind it.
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

  /// Of each of the block's tiles.
  TENON_DEVICE int first_k_block() const { return splits() > 1 ? splits_.divide(k_blocks_ * rank()) : 0; }
  TENON_DEVICE int k_blocks() const {
    return splits() > 1 ? splits_.divide(k_blocks_ * (rank() + 1)) - first_k_block() : k_blocks_;
  }

  /// Calls visit(first_m, first_n) for each of the block's tiles. In a pair, one may lie past the end.
  template <class Visit>
  TENON_DEVICE void each_tile(Visit visit) const {
    TENON_NO_UNROLL
    for (int index = cluster(); index < order_.tiles; index += clusters_) at(index, visit);
  }
  template <class Visit>
  TENON_DEVICE void first_tile(Visit visit) const {
    at(cluster(), visit);
  }

  /// After the barriers' initialisation, and before any use of them.
  TENON_DEVICE void sync() const { cluster_.value > 1 ? cluster_sync() : __syncthreads(); }

 private:
  /// Along M in a raster group: 132 tiles of 128 x 256 then form a square.
  static constexpr int kGroupRows = 2048;

  TENON_DEVICE int cluster() const { return cluster_.divide(block_number()); }
  template <class Visit>
  TENON_DEVICE void at(int index, Visit visit) const {
    const TileCoord place = order_.place(index);
    visit((place.row * shape_.m + (block_number() & (shape_.m - 1))) * block_m_,
          (place.column * shape_.n + (block_number() & (shape_.n - 1))) * block_n_);
  }

  ClusterShape shape_;
  RasterOrder order_;  ///< Of the clusters' tiles
  ops::Divisor cluster_, splits_;
  int clusters_, block_m_, block_n_, k_blocks_;
};

}  // namespace tenon::hopper
