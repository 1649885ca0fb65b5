// The producers' side of Hopper's GEMMs. A lone warp issues an instruction only every five cycles or so, so a
// loader works out its addresses before the loop. TMA sees every operand as 16-bit words, so the same loaders
// serve int8 and fp8.
#pragma once

#include "core/kernel.h"
#include "hopper/gemm/mainloop.h"

namespace tenon::hopper {

/// How an operand's rows reach smem. Gated alternates eight rows from its first half with eight from its
/// second.
enum class TileOrder : std::uint8_t { Plain, Shuffled, Gated };

/// An operand in tiles of `block` rows. On an H100, TMA is several times slower at filling rows past the end
/// with zeros than at loading them, so the last tile has a box of just its own rows. The rest of its stage
/// may hold anything: a row touches no accumulators but its own, and those are not stored.
struct TileMaps {
  TensorMap last_and_whole[2];
  int rows, block;
  TileOrder order = TileOrder::Plain;

  /// For x or a plain weight.
  TileMaps(const ops::LinearProblem& problem, const ops::Rows& matrix, int all_rows, int block_rows,
           Fetch fetch = Fetch::Pair)
      : last_and_whole{}, rows(all_rows), block(block_rows) {
    const auto map = [&](int box_rows) {
      return matrix_map({matrix.data, matrix.outer_stride / problem.chunk * 8, 0}, rows,
                        ceil_div(problem.k, problem.chunk) * 8, box_rows, fetch);
    };
    if (rows % block != 0) last_and_whole[0] = map(rows % block);
    if (rows >= block) last_and_whole[1] = map(block);
  }

  /// For a shuffled weight, whose last axis counts chunks. Its layout in smem depends on the box, so all are
  /// whole.
  TileMaps(const ops::LinearProblem& problem, int block_rows)
      : last_and_whole{},
        rows(ceil_div(problem.n, block_rows) * block_rows),
        block(block_rows),
        order(TileOrder::Shuffled) {
    last_and_whole[1] =
        tensor_map(problem.weight.data,
                   {{{128, 1, 128},
                     {problem.n / 16, int64_t{128} * (problem.weight_k / problem.chunk), block / 16},
                     {},
                     {problem.k / problem.chunk, 128, 8}}},
                   false);
  }

  /// For a 16-bit weight whose halves are whole eights of rows.
  TileMaps(const ops::GatedLinearProblem& problem, int block_rows, Fetch fetch)
      : last_and_whole{}, rows(problem.n), block(block_rows), order(TileOrder::Gated) {
    const int64_t stride = problem.weight.outer_stride;
    const auto map = [&](int box_rows) {
      return tensor_map(problem.weight.data,
                        {{{problem.k, 1, kBoxWidth},
                          {8, stride, 8},
                          {2, rows / 2 * stride, 2},
                          {rows / 16, 8 * stride, box_rows / 16}}},
                        true, fetch);
    };
    if (rows % block != 0) last_and_whole[0] = map(rows % block);
    if (rows >= block) last_and_whole[1] = map(block);
  }

  /// Prefetches the map that most tiles use.
  TENON_DEVICE void prefetch() const { prefetch_tensormap(last_and_whole[rows >= block ? 1 : 0]); }
};

/// Up to 128 rows of x, a weight's reading bounds the time.
inline Fetch weight_fetch(const ops::LinearProblem& problem, const ops::DeviceInfo& device) {
  return problem.m <= 128 ? streamed_fetch(device) : Fetch::Pair;
}

/// Walks along K through a tensor map.
struct KIterator {
  Coord coord;
  int x_step, w_step;

  TENON_DEVICE KIterator(TileOrder order, int first_row, int first_k_block)
      : x_step(order == TileOrder::Shuffled ? 0 : kBoxWidth), w_step(order == TileOrder::Shuffled ? 8 : 0) {
    const bool gated = order == TileOrder::Gated;
    coord = {first_k_block * x_step,
             order == TileOrder::Plain ? first_row
             : gated                   ? 0
                                       : first_row / 16,
             0, gated ? first_row / 16 : first_k_block * w_step};
  }
  TENON_DEVICE void advance() {
    coord.x += x_step;
    coord.w += w_step;
  }
};

/// Loads one tile's K blocks in turn. A tile past the end has none.
class TileLoader {
 public:
  // ptxas 13.0 gets `rows_ == block` wrong after a clamp, so this compares what was clamped.
  TENON_DEVICE TileLoader(const TileMaps& maps, int first_row, int first_k_block)
      : at_(maps.order, first_row, first_k_block),
        rows_(clamped(maps.rows - first_row, 0, maps.block)),
        map_(maps.last_and_whole[static_cast<uint32_t>(maps.block - 1 - maps.rows + first_row) >> 31]) {}

  TENON_DEVICE int bytes() const { return 128 * rows_; }
  TENON_DEVICE void advance() { at_.advance(); }

  TENON_DEVICE void prefetch() const {
    if (rows_ > 0) tma_prefetch(map_, at_.coord);
  }
  TENON_DEVICE void load(void* target, Mbarrier& full, bool read_once = false) const {
    if (rows_ > 0) tma_load(target, map_, at_.coord, full, read_once);
  }
  TENON_DEVICE void multicast(void* target, Mbarrier& full, int first_rank, bool read_once) const {
    tma_load_multicast(target, map_, at_.coord, full, first_rank, read_once);
  }

 private:
  KIterator at_;
  const int rows_;
  const TensorMap& map_;
};

/// Copies the block scales of one tile's stages in turn. For one warp. Lane i has the weight's rows from 16
/// i.
template <int kBlockM>
class ScaleLoader {
 public:
  /// `weight` is the lane's first scale, and row r of the tile is x's row(r).
  template <class Row>
  TENON_DEVICE ScaleLoader(const float* weight, int64_t weight_stride, const ops::OperandScales& x,
                           int first_k_block, Row row)
      : weight_(weight + first_k_block * weight_stride),
        weight_stride_(weight_stride),
        token_stride_(x.block_stride) {
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i) tokens_[i] = x.address(row(i * kWave + lane()), first_k_block);
  }

  /// For a dense GEMM. A row past the last repeats that one.
  TENON_DEVICE ScaleLoader(const ops::LinearProblem& problem, int first_m, int first_n, int first_k_block)
      : ScaleLoader(
            problem.weight_scale.address(smaller(first_n + 16 * lane(), problem.n - 1) / ops::kScaleBlock),
            problem.weight_scale.block_stride, problem.x_scale, first_k_block,
            [&](int r) { return smaller(first_m + r, problem.m - 1); }) {}

  /// It arrives once for each lane.
  TENON_DEVICE void load(StageScales& scales, Mbarrier& full) {
    if (lane() < 16) cp_async(&scales.weights[lane()], weight_);
    weight_ += weight_stride_;
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      cp_async(&scales.tokens[i * kWave + lane()], tokens_[i]);
      tokens_[i] += token_stride_;
    }
    full.cp_async_arrive();
  }

 private:
  static constexpr int kRounds = kBlockM / kWave;
  const float* weight_;
  const int64_t weight_stride_, token_stride_;
  const float* tokens_[kRounds];
};

}  // namespace tenon::hopper
