// The choice of a tile for Hopper's dense GEMM (linear.h).
#pragma once

#include "core/kernel.h"
#include "hopper/gemm/scheduler.h"
#include "hopper/gemm/split_k.h"
#include "ops/gemm/plan.h"

namespace tenon::hopper {

/// A product as wgmma sees it: operand A has m rows and B has n, and the tile is of those two.
struct Product {
  int m, n;
  Config config;
  bool transposed;  ///< A is the weight, and B is x.

  Product(const ops::LinearProblem& problem, const Config& given, bool weight_is_a)
      : m(problem.m), n(problem.n), config(given), transposed(weight_is_a) {
    if (!transposed) return;
    std::swap(m, n);
    std::swap(config.block_m, config.block_n);
  }

  int least_width() const { return config.block_m == 64 ? 16 : 48; }
  int most_width() const { return config.splits > 1 ? 8 * SplitK::kMaxFrags : 2 * config.block_m; }
  bool is_built() const {
    return config.block_n % 16 == 0 && config.block_n >= least_width() && config.block_n <= most_width();
  }
};

/// In microseconds, fitted on an H200. A stage takes the time of the tensor cores, of its passes through
/// smem, or of the instructions that issue it. The whole may also be bound by L2, or by device memory, which
/// falls short of its rate if SMs are idle or several clusters read each weight.
inline double linear_time(const ops::LinearProblem& problem, const ops::DeviceInfo& device,
                          const Product& product) {
  const Config& config = product.config;
  const int width = config.block_n;
  const int k_blocks = ops::num_k_blocks(problem);
  if (!product.is_built() || config.splits > k_blocks) return ops::kUnfit;
  const ClusterShape shape(product.m, config);
  const double row_tiles = ceil_div(product.m, config.block_m * shape.m);
  const double column_tiles = ceil_div(product.n, width * shape.n);
  const double tiles = row_tiles * column_tiles;
  const double rounds = std::ceil(tiles / resident_clusters(device, config.cluster));
  const double rows = smaller(product.m, config.block_m);
  const bool fp8 = ops::is_fp8(problem.dtype);
  const int warpgroups = config.block_m / 64;
  const bool short_runs =
      fp8 && !product.transposed && warpgroups > 1 && width % 32 != 0;  // Of PromotionScales
  const double wgmma = (!fp8                 ? 18e-6
                        : product.transposed ? 19.6e-6
                                             : 21.8e-6) *
                       config.block_m * (width + (short_runs ? 8 : 0));
  const double smem = (fp8 && warpgroups > 1 ? 403e-6 : 313e-6) * (warpgroups * (64 + width) + rows + width);
  const double stage = ops::well_overlapped(ops::well_overlapped(wgmma, smem), 0.113);
  // Many rounds of tiles of 64 rows take longer than the terms above say.
  const double slack = warpgroups == 1 && row_tiles > 1 && rounds > 1 ? 1.15 : 1;
  const double tile = ceil_div(k_blocks, config.splits) * stage * slack + 1.37 + 4.47e-3 * width;
  const double l2 = 797e-6 * k_blocks * tiles * (shape.m * rows + shape.n * width) / device.sms;
  const double idle = larger(1 - tiles * config.cluster / (rounds * device.sms), 0.0);
  const double reread = 1 - 1 / (product.transposed ? column_tiles : row_tiles);
  const double memory = ops::memory_time(problem, device) * (1.01 + 0.53 * idle + 0.627 * reread);
  const double exchange = config.splits > 1 ? rounds * (0.786 + 162e-6 * rows * width) : 0;
  // Where the portable kernel is an equal alone, it is 1 to 3 us quicker between a layer's other kernels on
  // an H100: its small blocks share SMs with theirs, so the launches overlap.
  const double alone = problem.m <= 8 ? 3 : 0;
  const double start = alone + 1.5 + (config.cluster > 1 ? 0.279 : 0) + (product.transposed ? 0.447 : 0);
  return start + ops::well_overlapped(ops::well_overlapped(memory, l2), rounds * tile) + exchange;
}

/// The narrowest with which all tiles run at once, since wider ones leave SMs idle. If there is none, the
/// cheapest.
inline int best_width(const ops::LinearProblem& problem, const ops::DeviceInfo& device, Product product) {
  Config& config = product.config;
  const ClusterShape shape(product.m, config);
  const int row_tiles = ceil_div(product.m, config.block_m * shape.m);
  const int at_once = resident_clusters(device, config.cluster);
  const int columns = larger(at_once / row_tiles, 1) * shape.n;
  const int widest =
      clamped(16 * ceil_div(product.n, 16 * columns), product.least_width(), product.most_width());
  if (config.splits > 1 || (row_tiles <= at_once && widest < product.most_width())) return widest;
  int best = widest;
  double least = ops::kUnfit;
  for (config.block_n = widest; config.block_n >= widest / 2; config.block_n -= 16) {
    const double time = linear_time(problem, device, product);
    if (time < least) best = config.block_n;
    least = smaller(least, time);
  }
  return best;
}

}  // namespace tenon::hopper
