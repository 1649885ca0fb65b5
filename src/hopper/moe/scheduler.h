// The tile scheduler of Hopper's grouped GEMMs. One warp looks tiles up in the sorted list (work_order.h),
// and queues them for the block's other warps (work_queue.h).
//
// Tiles are dealt dynamically: blocks take them from an atomic counter, and a long one as late as they can.
// So tiles that share weights start together, and L2 still has what the first of them has read. A short tile
// takes little longer than the counter does to answer, so the one after it is claimed ahead.
//
// One launch may take both GEMMs, so that the second's tiles fill the SMs that the first's last round leaves
// idle. A tile of the second waits for its block's h, and a sum for its band's y. All tiles of those come
// earlier in the order, so running blocks have claimed them, and the wait ends however few blocks are
// resident.
#pragma once

#include <climits>

#include "hopper/moe/work_order.h"
#include "hopper/moe/work_queue.h"

namespace tenon::hopper {

/// What a finished tile adds to its counter. Below that, a word of Layer::block_rows keeps its rows.
inline constexpr int kFinishedTile = 256;

template <class T>
using TileQueue = WorkQueue<WorkTile<T>>;

/// Counts a block's finished tiles. The scheduler's warp does it, since the fence would stall a consumer.
/// Neighbours in the queue that have one counter are counted at once.
template <class T>
class Announcer {
 public:
  TENON_DEVICE explicit Announcer(TileQueue<T>& queue) : queue_(queue) {}

  /// Waits for all but the last `spared` of the tiles that have been `queued`.
  TENON_DEVICE void catch_up(int queued, int spared) {
    TENON_NO_UNROLL
    for (; next_ < queued - spared; ++next_) {
      int* const counter = counter_of(next_);
      if (counter == nullptr) continue;
      term_ += kFinishedTile;
      if (next_ + 1 < queued && counter_of(next_ + 1) == counter) continue;
      queue_.pipeline.acquire(next_ + TileQueue<T>::kStages);
      if (lane() == 0) count_arrival(counter, term_);
      term_ = 0;
    }
  }

 private:
  /// Lane 0 wrote it, and will overwrite it.
  TENON_DEVICE int* counter_of(int tile) const {
    return uniform(lane() == 0 ? queue_.works[tile].counter : nullptr);
  }

  TileQueue<T>& queue_;
  int next_ = 0, term_ = 0;
};

/// For launches of up to kGemms. With room for only one, nothing waits, and a claim is one tile.
template <int kGemms>
class GroupedScheduler {
 public:
  MoeProblem problem;
  Layer layer;
  TiledGemm gemms[kGemms];

  template <class... Gemms>
  GroupedScheduler(const MoeProblem& whole, const Layer& scratch, const ops::DeviceInfo& device,
                   const Gemms&... given)
      : problem(whole),
        layer(scratch),
        gemms{given...},
        last_(sizeof...(given) - 1),
        bands_(problem, layer, gemms[last_], device),
        raster_group_(
            clamped(problem.choices.pairs() / (layer.sorted.block * problem.choices.local_experts), 1, 16)),
        few_pairs_(problem.choices.pairs() <= layer.sorted.block / 2 * problem.choices.local_experts) {}

  int64_t blocks(const ops::DeviceInfo& device) const {
    return smaller<int64_t>(int64_t{layer.most_blocks} * larger(gemms[0].runs, last().runs), device.sms);
  }

  TENON_INLINE const TiledGemm& last() const { return gemms[kWaits ? last_ : 0]; }

  /// Whether a tile is likely to be the only one that reads its weights.
  TENON_DEVICE bool reads_once(int rows) const { return few_pairs_ && rows < layer.sorted.block; }

  /// For the one thread that has just begun to load that K block of a tile's weights.
  template <class T>
  static TENON_DEVICE void note_loaded(TileQueue<T>& queue, const TiledGemm& gemm, int k_block) {
    if (k_block + kLookahead + 1 == gemm.k_blocks) queue.nearly_loaded.arrive();
  }

  /// For one warp.
  template <class T>
  TENON_DEVICE void run(TileQueue<T>& queue) const {
    int claimed = claim();
    const int list_blocks = uniform(layer.sorted.totals[0] / layer.sorted.block);
    int index = uniform(claimed);
    Announcer<T> announcer(queue);
    uint32_t long_tiles = 0;
    bool follows_h = false;
    for (int count = 0;;) {
      const auto announce_all = [&] {
        if (kWaits) announcer.catch_up(count, 0);
      };
      const auto post = [&](Mbarrier& full) {
        full.arrive();
        ++count;
        if (!kWaits) return;
        queue.pipeline.wait(count - 1);  // To read it back. A wave_sync would cost the uniform registers.
        // A tile of h is long, and wanted soon. To wait for any other would leave the queue short.
        announcer.catch_up(count, follows_h ? 1 : TileQueue<T>::kStages - 1);
      };
      Mbarrier& full = queue.pipeline.acquire(count);
      WorkTile<T>& work = queue.works[count];
      const Claim own = decode(index, list_blocks);
      if (own.kind == kNoWork) {
        if (lane() == 0) work.rows = 0;
        full.arrive();
        return announce_all();
      }
      const bool sums = kWaits && own.kind == kSumWork;
      const bool is_long = !sums && gemms[kWaits ? own.kind : 0].k_blocks > kLookahead;
      if (!is_long) claimed = claim();
      bool has_second = false;
      if (sums) {
        look_up_sum(work, own, list_blocks, announce_all);
      } else {
        has_second = look_up(work, own, list_blocks, announce_all);
      }
      post(full);
      follows_h = own.kind < last_;
      if (has_second) {
        Mbarrier& second_full = queue.pipeline.acquire(count);
        repeat(queue.works[count], work);
        post(second_full);
      }
      if (is_long) {
        queue.nearly_loaded.wait(long_tiles++ % 2);
        wave_sync();  // Or ptxas takes the warp to have diverged, and gives up the uniform registers.
        claimed = claim();
      }
      index = uniform(claimed);
    }
  }

 private:
  static constexpr bool kWaits = kGemms > 1;
  /// K blocks still to be loaded when the next tile is taken: time for the scheduler's dependent loads.
  static constexpr int kLookahead = 6;

  /// Gives lane 0 the next claim's index.
  TENON_DEVICE int claim() const {
    return lane() == 0 ? count_round(layer.counters_of(gemms[0]), INT_MAX) : 0;
  }

  TENON_DEVICE Claim decode(int index, int list_blocks) const {
    const int earlier = !kWaits || last_ > 0 ? list_blocks * gemms[0].runs : 0;
    if (index < earlier) return {0, 0, index};
    return kWaits ? bands_.at(index - earlier, last_, list_blocks) : Claim{kNoWork, 0, 0};
  }

  TENON_DEVICE int* band_counter(int band) const { return layer.counters_of(last()) + 1 + band; }

  /// Of a block, once GEMM `number` may read them.
  template <class BeforeWaiting>
  TENON_DEVICE int ready_rows(int number, int block, BeforeWaiting before_waiting) const {
    const int* const word = &layer.block_rows[block];
    for (;; before_waiting()) {
      const int seen = kWaits ? uniform(load_counter(word)) : *word;
      if (number == 0 || seen >= gemms[0].runs * kFinishedTile) return seen % kFinishedTile;
    }
  }

  /// Returns whether the claim has a second tile.
  template <class T, class BeforeWaiting>
  TENON_DEVICE bool look_up(WorkTile<T>& work, Claim own, int list_blocks,
                            BeforeWaiting before_waiting) const {
    constexpr int kLaneRows = TiledGemm::kBlockM / kWave;
    const int number = kWaits ? own.kind : 0;
    const TiledGemm& gemm = gemms[number];
    const bool is_last = kWaits && number == last_;
    const TileCoord place =
        place_in_list(own.index, list_blocks, is_last ? bands_.width(own.band) : gemm.runs, raster_group_);
    const int first_column =
        gemm.first_column + own.band * layer.band + place.column * gemm.run * gemm.tile_columns();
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
    int* const of_band = bands_.sum_tokens > 0 ? band_counter(own.band) : nullptr;
    place_tile(work, number, expert, rows, first_column,
               select(is_last, of_band, &layer.block_rows[place.row]));
    return kWaits && gemm.run > 1 && first_column + TiledGemm::kBlockN < gemm.columns;
  }

  /// A claim's second tile has the rows of its first.
  template <class T>
  TENON_DEVICE void repeat(WorkTile<T>& work, const WorkTile<T>& first) const {
    TENON_UNROLL
    for (int i = 0; i < TiledGemm::kBlockM / kWave; ++i) {
      const int r = i * kWave + lane();
      work.in_rows[r] = first.in_rows[r];
      work.pairs[r] = first.pairs[r];
      if (last().scales_acc) work.scales.rows[r] = first.scales.rows[r];
    }
    place_tile(work, last_, first.expert, first.rows, first.first_column + TiledGemm::kBlockN, first.counter);
  }

  template <class T>
  TENON_DEVICE void place_tile(WorkTile<T>& work, int number, int expert, int rows, int first_column,
                               int* counter) const {
    const TiledGemm& gemm = gemms[number];
    if (lane() == 0) {
      work.gemm = number;
      work.expert = expert;
      work.rows = rows;
      work.first_column = first_column;
      if (kWaits) work.counter = counter;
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

  template <class T, class BeforeWaiting>
  TENON_DEVICE void look_up_sum(WorkTile<T>& work, Claim own, int list_blocks,
                                BeforeWaiting before_waiting) const {
    const int first_column = last().first_column + own.band * layer.band;
    const int tiles =
        list_blocks * ceil_div(smaller(layer.band, last().columns - first_column), TiledGemm::kBlockN);
    while (uniform(load_counter(band_counter(own.band))) / kFinishedTile < tiles) before_waiting();
    if (lane() == 0) {
      work.gemm = kSumWork;
      work.first_token = own.index * bands_.sum_tokens;
      work.rows = bands_.sum_tokens;
      work.first_column = first_column;
      work.counter = nullptr;
    }
  }

  int last_;  ///< The number of the launch's last GEMM
  Bands bands_;
  int raster_group_;
  bool few_pairs_;  ///< Most experts have a single tile of rows.
};

}  // namespace tenon::hopper
