// The tile scheduler of Hopper's grouped GEMMs. One warp looks tiles up in the sorted list, and queues them
// in smem for the block's other warps.
//
// A tile is a block of the list, which is up to 128 pairs of one expert, by 256 weight rows. In the first
// GEMM those are 128 gate rows and then their up rows.
//
// Tiles are dealt dynamically: blocks take them from an atomic counter, and a long one as late as they can.
// So tiles that share weights start together, and L2 still has what the first of them has read. A short tile
// takes little longer than the counter does to answer, so the one after it is claimed ahead.
//
// One launch may take both GEMMs, so that the second's tiles fill the SMs that the first's last round leaves
// idle. A tile of the second waits for its block's h. All tiles of that come earlier in the order, so running
// blocks have claimed them, and the wait ends however few blocks are resident.
#pragma once

#include <climits>

#include "gpu/common/raster.h"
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
  int gemm, expert, rows, first_column;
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

/// A GEMM, cut into tiles.
struct TiledGemm : GroupedGemm {
  static constexpr int kBlockM = WorkTile<Bf16>::kBlockM, kBlockN = WorkTile<Bf16>::kBlockN;

  int k_blocks = 0, n_blocks = 0;
  bool scales_acc = false;  ///< Whether a tile's `scales` are set, and apply

  TiledGemm() = default;
  TiledGemm(const MoeProblem& problem, const GroupedGemm& gemm, int tile_k_blocks)
      : GroupedGemm(gemm),
        k_blocks(tile_k_blocks),
        n_blocks(ceil_div(columns - first_column, tile_columns())),
        scales_acc(scales_rows || w.bias.data != nullptr || w.packed || (first && problem.weight_first)) {}

  TENON_INLINE int tile_columns() const { return first ? kBlockN / 2 : kBlockN; }

  /// The weight's row that is row r of the tile from that column; one past the last repeats that.
  TENON_DEVICE int weight_row(int column, int r) const {
    if (!first) return smaller(column + r, columns - 1);
    return r / 128 * columns + smaller(column + r % 128, columns - 1);
  }
};

/// For launches of up to kGemms.
template <int kGemms>
class GroupedScheduler {
 public:
  MoeProblem problem;
  Layer layer;
  TiledGemm gemms[kGemms];  ///< One that is not given has no tiles.

  template <class... Gemms>
  GroupedScheduler(const MoeProblem& whole, const Layer& scratch, const Gemms&... given)
      : problem(whole),
        layer(scratch),
        gemms{given...},
        raster_group_(
            clamped(problem.choices.pairs() / (layer.sorted.block * problem.choices.local_experts), 1, 16)),
        few_pairs_(problem.choices.pairs() <= layer.sorted.block / 2 * problem.choices.local_experts) {}

  int64_t blocks(const ops::DeviceInfo& device) const {
    const int widest = larger(gemms[0].n_blocks, gemms[kGemms - 1].n_blocks);
    return smaller<int64_t>(int64_t{layer.most_blocks} * widest, device.sms);
  }

  /// Whether a tile is likely to be the only one that reads its weights.
  TENON_DEVICE bool reads_once(int rows) const { return few_pairs_ && rows < layer.sorted.block; }

  /// For the one thread that has just begun to load that K block of a tile's weights.
  template <class T>
  static TENON_DEVICE void note_loaded(WorkQueue<T>& queue, const TiledGemm& gemm, int k_block) {
    if (k_block + kLookahead + 1 == gemm.k_blocks) queue.nearly_loaded.arrive();
  }

  /// For one warp.
  template <class T>
  TENON_DEVICE void run(WorkQueue<T>& queue) const {
    int claimed = claim();
    const int list_blocks = layer.sorted.totals[0] / layer.sorted.block;
    const int first_tiles = list_blocks * gemms[0].n_blocks;
    int index = uniform(claimed);
    uint32_t long_tiles = 0;
    int awaited = -1;  // The list block of the last tile, if the second GEMM waits for its h
    for (uint32_t count = 0;; ++count) {
      const auto announce_last = [&] {
        if (kGemms == 1 || awaited < 0) return;
        queue.pipeline.acquire(count - 1 + WorkQueue<T>::kStages);
        if (lane() == 0) count_arrival(&layer.block_rows[awaited], kTileOfH);
        awaited = -1;
      };
      Mbarrier& full = queue.pipeline.acquire(count);
      WorkTile<T>& work = queue.tiles[count];
      const int number = kGemms > 1 && index >= first_tiles ? 1 : 0;
      const TiledGemm& gemm = gemms[number];
      index -= number * first_tiles;
      if (index >= list_blocks * gemm.n_blocks) {
        if (lane() == 0) work.rows = 0;
        full.arrive();
        return announce_last();
      }
      const bool is_long = gemm.k_blocks > kLookahead;
      if (!is_long) claimed = claim();
      const TileCoord place = place_of(index, list_blocks, gemm.n_blocks);
      look_up(work, number, place, announce_last);
      full.arrive();
      announce_last();
      if (kGemms > 1 && number == 0 && gemms[kGemms - 1].n_blocks > 0) awaited = place.row;
      if (is_long) {
        queue.nearly_loaded.wait(long_tiles++ % 2);
        wave_sync();  // Or ptxas takes the warp to have diverged, and gives up the uniform registers.
        claimed = claim();
      }
      index = uniform(claimed);
    }
  }

 private:
  /// K blocks still to be loaded when the next tile is taken: time for the scheduler's dependent loads.
  static constexpr int kLookahead = 6;
  /// Above its rows, a block's word of `block_rows` counts the finished tiles of its h.
  static constexpr int kTileOfH = 2 * TiledGemm::kBlockM;

  /// Gives lane 0 the next tile's index.
  TENON_DEVICE int claim() const {
    return lane() == 0 ? count_round(&layer.tile_counters[gemms[0].first ? 0 : 1], INT_MAX) : 0;
  }

  TENON_DEVICE TileCoord place_of(int index, int list_blocks, int n_blocks) const {
    const int first_block = index / (raster_group_ * n_blocks) * raster_group_;
    const int within = index - first_block * n_blocks;
    const int height = smaller(raster_group_, list_blocks - first_block);
    return {first_block + within % height, within / height};
  }

  /// Of a block, once GEMM `number` may read them.
  template <class BeforeWaiting>
  TENON_DEVICE int ready_rows(int number, int block, BeforeWaiting before_waiting) const {
    const int* const word = &layer.block_rows[block];
    for (;; before_waiting()) {
      const int seen = kGemms == 1 ? *word : uniform(load_counter(word));
      if (number == 0 || seen >= gemms[0].n_blocks * kTileOfH) return seen % kTileOfH;
    }
  }

  template <class T, class BeforeWaiting>
  TENON_DEVICE void look_up(WorkTile<T>& work, int number, TileCoord place,
                            BeforeWaiting before_waiting) const {
    constexpr int kLaneRows = TiledGemm::kBlockM / kWave;
    const TiledGemm& gemm = gemms[number];
    const int first_column = gemm.first_column + place.column * gemm.tile_columns();
    const int expert = layer.sorted.block_experts[place.row];
    int entries[kLaneRows];
    TENON_UNROLL
    for (int i = 0; i < kLaneRows; ++i)
      entries[i] = layer.sorted.pairs[int64_t{place.row} * layer.sorted.block +
                                      smaller(i * kWave + lane(), layer.sorted.block - 1)];
    const int rows = ready_rows(number, place.row, before_waiting);
    TENON_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const int r = i * kWave + lane();
      work.in_rows[r] = r < rows ? gemm.in_row(problem, entries[i]) : 0;
      if (r >= rows) continue;
      work.pairs[r] = GroupedGemm::pair(problem, entries[i]);
      if (gemm.scales_acc) work.scales.rows[r] = gemm.row_factor(problem, entries[i]);
    }
    if (lane() == 0) {
      work.gemm = number;
      work.expert = expert;
      work.rows = rows;
      work.first_column = first_column;
    }
    for (int first = 0; first < TiledGemm::kBlockN && gemm.scales_acc; first += 4 * kWave) {
      Column<T> columns[4];
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = gemm.weight_row(first_column, first + i * kWave + lane());
        columns[i] = {gemm.column_factor(problem, expert, row), gemm.bias(expert, row)};
      }
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) work.scales.columns[first + i * kWave + lane()] = columns[i];
    }
  }

  int raster_group_;  ///< In blocks of the list, which share an expert's weights in L2
  bool few_pairs_;    ///< Most experts have a single tile of rows.
};

}  // namespace tenon::hopper
