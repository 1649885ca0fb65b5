// The tile scheduler of Hopper's grouped GEMMs. One warp looks tiles up in the sorted list, and queues them
// in smem for the block's other warps.
//
// A tile is a block of the list, which is up to 128 pairs of one expert, by 256 weight rows. In the first
// GEMM those are 128 gate rows and then their up rows.
//
// Tiles are dealt dynamically: blocks take them from an atomic counter, and as late as they can. So tiles
// that share weights start together, and L2 still has what the first of them has read. Short tiles of packed
// weights take little longer than the counter does to answer, so those are dealt in turn.
#pragma once

#include "gpu/moe/layer.h"
#include "hopper/common/pipeline.h"
#include "hopper/gemm/epilogue_scales.h"

namespace tenon::hopper {

/// A tile, once it has been looked up. One with no rows ends the list.
template <class T>
struct WorkTile {
  static constexpr int kBlockM = 128, kBlockN = 256;

  EpilogueScales<T, kBlockM, kBlockN> scales;
  alignas(16) int in_rows[kBlockM];  ///< Past the last row, 0
  int pairs[kBlockM];
  int expert, rows, first_column;
};

template <class T>
struct WorkQueue {
  static constexpr int kStages = 4;

  Ring<WorkTile<T>, kStages> tiles;
  Pipeline<kStages> pipeline;
  Mbarrier nearly_loaded;

  /// Three warps of producers read it too.
  TENON_DEVICE void init(int consumer_warps) {
    pipeline.init((consumer_warps + 3) * kWave, kWave);
    nearly_loaded.init(1);
  }

  /// Calls visit(work, rows) for each of the block's tiles.
  template <class Visit>
  TENON_DEVICE void each_tile(Visit visit) {
    for (PipelineState<kStages> state;; state.advance()) {
      pipeline.wait(state);
      const int rows = uniform(tiles[state].rows);
      if (rows == 0) return;
      visit(tiles[state], rows);
      pipeline.release_lanes(state);
    }
  }
};

class GroupedScheduler {
 public:
  static constexpr int kBlockM = WorkTile<Bf16>::kBlockM, kBlockN = WorkTile<Bf16>::kBlockN;

  MoeProblem problem;
  Layer layer;
  GroupedGemm gemm;
  int k_blocks;
  bool scales_acc;  ///< Whether a tile's `scales` are set, and apply

  GroupedScheduler(const MoeProblem& whole, const Layer& scratch, const GroupedGemm& product,
                   int tile_k_blocks)
      : problem(whole),
        layer(scratch),
        gemm(product),
        k_blocks(tile_k_blocks),
        scales_acc(gemm.scales_rows || gemm.w.bias.data != nullptr || gemm.w.packed ||
                   (gemm.first && problem.weight_first)),
        n_blocks_(ceil_div(gemm.columns - gemm.first_column, gemm.first ? kBlockN / 2 : kBlockN)),
        raster_group_(
            clamped(problem.choices.pairs() / (layer.sorted.block * problem.choices.local_experts), 1, 16)),
        few_pairs_(problem.choices.pairs() <= layer.sorted.block / 2 * problem.choices.local_experts) {}

  int64_t blocks(const ops::DeviceInfo& device) const {
    return smaller<int64_t>(int64_t{layer.most_blocks} * n_blocks_, device.sms);
  }

  /// Whether a tile is likely to be the only one that reads its weights.
  TENON_DEVICE bool reads_once(int rows) const { return few_pairs_ && rows < layer.sorted.block; }

  /// The weight's row that is row r of a tile; one past the last repeats that.
  TENON_DEVICE int weight_row(int first_column, int r) const {
    if (!gemm.first) return smaller(first_column + r, gemm.columns - 1);
    return r / 128 * gemm.columns + smaller(first_column + r % 128, gemm.columns - 1);
  }

  /// For the one thread that has just begun to load that K block of a tile's weights.
  template <class T>
  TENON_DEVICE void note_loaded(WorkQueue<T>& queue, int k_block) const {
    if (k_block + kLookahead + 1 == k_blocks) queue.nearly_loaded.arrive();
  }

  /// For one warp.
  template <class T>
  TENON_DEVICE void run(WorkQueue<T>& queue) const {
    const int list_blocks = layer.sorted.totals[0] / layer.sorted.block;
    PipelineState<WorkQueue<T>::kStages> state;
    for (int count = 0;; ++count, state.advance()) {
      Mbarrier& full = queue.pipeline.acquire(state);
      int index = block_number() + count * static_cast<int>(gridDim.x);
      if (count > 0 && (k_blocks > kLookahead || !gemm.w.packed)) {
        if (k_blocks > kLookahead) queue.nearly_loaded.wait((count - 1) % 2);
        index = uniform(lane() == 0 ? atomicAdd(&layer.tile_counters[gemm.first ? 0 : 1], 1) : 0) +
                static_cast<int>(gridDim.x);
      }
      const bool more = index < list_blocks * n_blocks_;
      if (more) look_up(queue.tiles[state], index, list_blocks);
      if (!more && lane() == 0) queue.tiles[state].rows = 0;
      full.arrive();
      if (!more) return;
    }
  }

 private:
  /// K blocks still to be loaded when the next tile is taken: time for the scheduler's dependent loads.
  static constexpr int kLookahead = 6;

  template <class T>
  TENON_DEVICE void look_up(WorkTile<T>& work, int index, int list_blocks) const {
    const int first_block = index / (raster_group_ * n_blocks_) * raster_group_;
    const int within = index - first_block * n_blocks_;
    const int height = smaller(raster_group_, list_blocks - first_block);
    const int block = first_block + within % height;
    const int first_column = gemm.first_column + within / height * (gemm.first ? kBlockN / 2 : kBlockN);
    const int expert = layer.sorted.block_experts[block];
    const int rows = layer.block_rows[block];
    int entries[kBlockM / kWave];
    TENON_UNROLL
    for (int i = 0; i < kBlockM / kWave; ++i)
      entries[i] = layer.sorted.pairs[int64_t{block} * layer.sorted.block +
                                      smaller(i * kWave + lane(), layer.sorted.block - 1)];
    TENON_UNROLL
    for (int i = 0; i < kBlockM / kWave; ++i) {
      const int r = i * kWave + lane();
      work.in_rows[r] = r < rows ? gemm.in_row(problem, entries[i]) : 0;
      if (r >= rows) continue;
      work.pairs[r] = GroupedGemm::pair(problem, entries[i]);
      if (scales_acc) work.scales.rows[r] = gemm.row_factor(problem, entries[i]);
    }
    for (int first = 0; first < kBlockN && scales_acc; first += 4 * kWave) {
      Column<T> columns[4];
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = weight_row(first_column, first + i * kWave + lane());
        columns[i] = {gemm.column_factor(problem, expert, row), gemm.bias(expert, row)};
      }
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) work.scales.columns[first + i * kWave + lane()] = columns[i];
    }
    if (lane() > 0) return;
    work.expert = expert;
    work.rows = rows;
    work.first_column = first_column;
  }

  int n_blocks_;
  int raster_group_;  ///< In blocks of the list, which share an expert's weights in L2
  bool few_pairs_;    ///< Most experts have a single tile of rows.
};

}  // namespace tenon::hopper
