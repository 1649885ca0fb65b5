// The choice of a tile for Hopper's dense GEMM (linear.h).
#pragma once

#include "core/kernel.h"
#include "hopper/gemm/scheduler.h"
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
  int most_width() const { return 2 * config.block_m; }
  bool is_built() const {
    return config.block_n % 16 == 0 && config.block_n >= least_width() && config.block_n <= most_width();
  }
};

/// The microseconds that an SM takes for a K block of a tile: those of the tensor cores, of the 140 bytes a
/// nanosecond that reach an SM, or of the instructions that issue it. Where warpgroups take turns to promote,
/// each turn's passes through smem count too.
inline double stage_time(const ops::LinearProblem& problem, const Config& config, double rows) {
  const int width = config.block_n;
  const bool fp8 = ops::is_fp8(problem.dtype), turns = config.block_m > 64;
  const bool short_runs = problem.block_scales && turns && width % 32 != 0;  // See StageScales.
  const double rate = problem.block_scales ? 22.0e-6 : fp8 ? 20.7e-6 : 18.1e-6;
  const double wgmma = rate * config.block_m * (width + (short_runs ? 8 : 0));
  const double smem = fp8 && turns ? 308e-6 * (2 * (64 + width) + rows + width) : 0;
  return ops::well_overlapped(ops::well_overlapped(wgmma, smem),
                              ops::well_overlapped(887e-6 * (rows + width), 0.118));
}

/// In microseconds, fitted on an H200. Besides its stages, the whole may be bound by L2, which is slower
/// where neighbouring SMs read different parts of K; or by device memory, which falls short of its rate if
/// SMs are idle or several clusters read each weight.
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
  const bool split = config.splits > 1;
  const double tile = ceil_div(k_blocks, config.splits) * stage_time(problem, config, rows) +
                      (config.block_m > 64 ? 0.688 : 0.551);
  const double l2 =
      (split ? 1.32e-3 : 0.904e-3) * k_blocks * tiles * (shape.m * rows + shape.n * width) / device.sms;
  const double idle = larger(1 - tiles * config.cluster / (rounds * device.sms), 0.0);
  const double reread = 1 - 1 / (product.transposed ? column_tiles : row_tiles);
  const double memory = ops::memory_time(problem, device) * (1.04 + 0.15 * idle + 0.655 * reread);
  const double sent = rows * width * (1 - 1.0 / config.splits);
  const double exchange = split ? rounds * (0.408 + 181e-6 * sent + 1.17e-3 * config.splits * width) : 0;
  // Fitted against the portable kernel within decoder layers. That one's small blocks share SMs with their
  // neighbours', which pays for a small weight; but each of them reads x, which costs for a large one.
  const double in_layer = problem.m <= 8 ? 1.3 - 0.08 * memory : 0;
  const double start = in_layer + 1.87 + 0.157 * config.cluster + (product.transposed ? 0.1 : 0);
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
