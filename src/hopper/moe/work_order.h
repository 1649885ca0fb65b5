// The order in which Hopper's grouped GEMMs deal out their work (scheduler.h).
//
// A tile is a block of the sorted list, which is up to 128 pairs of one expert, by 256 weight rows. In the
// first GEMM those are 128 gate rows and then their up rows. A claim is one tile, or if K is very short, two
// neighbours, for the scheduler would not keep up.
//
// Where the second GEMM also sums y, its columns are cut into bands whose y fits L2, and it goes through the
// list once for each. A band's sums follow its tiles, but `sum_lag` tiles late, so that they seldom wait.
#pragma once

#include "gpu/common/raster.h"
#include "gpu/moe/layer.h"
#include "hopper/gemm/epilogue_scales.h"

namespace tenon::hopper {

inline constexpr int kSumWidth = 512;  ///< The columns of a token that a warp sums at a time

/// About twice what all blocks' queues hold
inline int sum_lag(const ops::DeviceInfo& device) { return 15 * device.sms / 2; }

/// In the place of a GEMM's number: a sum of y (resident_sum.h), and the end of the work.
inline constexpr int kSumWork = 2, kNoWork = 3;

/// A tile, once it has been looked up. A sum's rows are tokens.
template <class T>
struct WorkTile {
  static constexpr int kBlockM = 128, kBlockN = 256;

  EpilogueScales<T, kBlockM, kBlockN> scales;
  alignas(16) int in_rows[kBlockM];  ///< Past the last row, 0
  int pairs[kBlockM];
  int gemm, expert, rows, first_column;
  int first_token;  ///< Of a sum
  int* counter;     ///< Null unless other blocks wait for it
};

/// A GEMM, cut into tiles.
struct TiledGemm : GroupedGemm {
  static constexpr int kBlockM = WorkTile<Bf16>::kBlockM, kBlockN = WorkTile<Bf16>::kBlockN;

  int k_blocks = 0;
  int run = 1, runs = 0;    ///< The tiles in a claim, and the claims in a block of the list
  bool scales_acc = false;  ///< Whether a tile's `scales` are set, and apply

  TiledGemm() = default;
  TiledGemm(const MoeProblem& problem, const GroupedGemm& gemm, int tile_k_blocks, int most_run = 1)
      : GroupedGemm(gemm),
        k_blocks(tile_k_blocks),
        run(!first && k_blocks <= 4 ? most_run : 1),
        runs(ceil_div(columns - first_column, run * tile_columns())),
        scales_acc(scales_rows || w.bias.data != nullptr || w.packed || (first && problem.weight_first)) {}

  TENON_INLINE int tile_columns() const { return first ? kBlockN / 2 : kBlockN; }

  /// The stride of `in`. Producers find a row by a 32-bit count of chunks, for `lea`.
  template <class T>
  TENON_DEVICE uint32_t row_chunks() const {
    return static_cast<uint32_t>(in.outer_stride / kChunk<T>);
  }
  static ops::Need row_chunks_need(const MoeProblem& problem) {
    const int64_t widest =
        larger<int64_t>(problem.x.outer_stride, int64_t{problem.inner() + 32} * problem.choices.top_k);
    return ops::unless(widest < (int64_t{1} << 35) / problem.choices.tokens,
                       "x and h of under 2^35 elements");
  }

  /// The weight's row that is row r of the tile from that column; one past the last repeats that.
  TENON_DEVICE int weight_row(int column, int r) const {
    if (!first) return smaller(column + r, columns - 1);
    return r / 128 * columns + smaller(column + r % 128, columns - 1);
  }
};

/// A claim: a GEMM's number or another kind of work, its band, and its place among the band's.
struct Claim {
  int kind, band, index;
};

/// The order of a launch's last GEMM.
class Bands {
 public:
  int sum_tokens = 0;  ///< In one sum; 0 if y is summed by a later launch

  Bands(const MoeProblem& problem, const Layer& layer, const TiledGemm& gemm, const ops::DeviceInfo& device)
      : runs_(gemm.runs), width_(runs_) {
    if (gemm.first || layer.band == 0) return;
    constexpr int kWarpTurns = 16;  // In one sum: two for each consumer warp
    sum_tokens = ceil_div(kWarpTurns, ceil_div(layer.band, kSumWidth));
    sums_ = ceil_div(problem.choices.tokens, sum_tokens);
    width_ = layer.band / (gemm.run * TiledGemm::kBlockN);
    lag_ = sum_lag(device) / gemm.run;
  }

  /// In claims
  TENON_DEVICE int width(int band) const { return smaller(width_, runs_ - band * width_); }

  /// For GEMM `number`, over a list of `blocks`.
  TENON_DEVICE Claim at(int index, int number, int blocks) const {
    const int all = blocks * runs_, each = blocks * width_;
    if (sums_ == 0) return {index < all ? number : kNoWork, 0, index};
    TENON_NO_UNROLL
    for (int band = 0; band * width_ < runs_; ++band, index -= sums_) {
      const int before = smaller((band + 1) * each + lag_, all);
      if (index < before) return {number, index / each, index % each};
      if (index < before + sums_) return {kSumWork, band, index - before};
    }
    return {kNoWork, 0, 0};
  }

 private:
  int runs_, width_;
  int sums_ = 0, lag_ = 0;
};

/// Claim `index` of `blocks` by `runs`. Up to `group` blocks of the list go together, as they may share an
/// expert's weights in L2.
TENON_DEVICE TileCoord place_in_list(int index, int blocks, int runs, int group) {
  const int first_block = index / (group * runs) * group;
  const int within = index - first_block * runs;
  const int height = smaller(group, blocks - first_block);
  return {first_block + within % height, within / height};
}

}  // namespace tenon::hopper
