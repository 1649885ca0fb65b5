// The scheduler of the streaming expert kernel (moe_stream.cu). One warp claims work from an atomic counter,
// and queues it in smem for the block's other warps.
//
// A work is one group of pairs (pair_list.h) by a run of neighbouring tiles, long enough to hide its claim.
// The next is claimed only when this one is nearly loaded, so that all blocks end together.
//
// A work is queued at once, so that its weights stream in. Other warps meanwhile find its pairs, and in the
// second GEMM wait until their h is counted as written. The first GEMM's works come before the second's, so
// running blocks have claimed what is waited for, however few are resident. The same holds before the sum.
#pragma once

#include <climits>

#include "gpu/moe/layer.h"
#include "hopper/moe/pair_list.h"
#include "hopper/moe/work_queue.h"

namespace tenon::hopper {

/// One of the two GEMMs, cut into tiles of 128 weight rows. In the first, half of those are gate rows.
struct StreamedGemm : GroupedGemm {
  static constexpr int kBlockN = 128;
  static constexpr int kLeastKBlocks = 8;  ///< In a work, if the GEMM has them

  ops::Divisor k_blocks;
  ops::Divisor works;  ///< Of a group
  int tiles = 0, work_tiles = 0;

  explicit StreamedGemm(const GroupedGemm& gemm)
      : GroupedGemm(gemm), k_blocks(ceil_div(w.row_bytes, 128)), tiles(ceil_div(columns, tile_columns())) {
    work_tiles = ceil_div(tiles, ceil_div(tiles, ceil_div(kLeastKBlocks, k_blocks.value)));
    works = ops::Divisor(ceil_div(tiles, work_tiles));
  }

  TENON_INLINE int tile_columns() const { return first ? kBlockN / 2 : kBlockN; }
};

struct StreamWork {
  static constexpr int kRows = 32;

  int gemm, group, expert, rows, first_column, tiles;
  int read_once;  ///< No other work has these weights.
  int last_call;  ///< The K block, among those of all its tiles, whose load lets the scheduler claim again
  Mbarrier found;
  int pairs[kRows], in_rows[kRows];  ///< Once they are `found`, and may be read
};

using StreamQueue = WorkQueue<StreamWork>;

/// The launch's counters, which are zero before and after it.
class StreamCounters {
 public:
  explicit StreamCounters(int* counters) : counters_(counters) {}
  static int size(int groups) { return kGroups + groups; }

  /// Gives lane 0 the next work's index.
  TENON_DEVICE int claim() const { return lane() == 0 ? count_round(counters_ + kClaims, INT_MAX) : 0; }

  /// For a warp that has written its share of a work's h
  TENON_DEVICE void announce_h(int group) const {
    wave_sync();
    if (lane() == 0) count_arrival(counters_ + kGroups + group, 1);
  }
  TENON_DEVICE void wait_for_h(int group, int shares) const { wait_for(kGroups + group, shares); }

  /// For one warp of a block that has finished `own` works
  TENON_DEVICE void wait_for_all(int own, int works) const {
    if (lane() == 0 && own > 0) count_arrival(counters_ + kFinished, own);
    wait_for(kFinished, works);
  }

  /// For one warp of each block, after that wait. The last clears the counters.
  TENON_DEVICE void leave(int groups) const {
    const int blocks = static_cast<int>(gridDim.x);
    if (uniform(lane() == 0 ? count_arrival(counters_ + kLeft, 1) : 0) != blocks - 1) return;
    for (int i = lane(); i < kGroups + groups; i += kWave) counters_[i] = 0;
  }

 private:
  enum : std::uint8_t { kClaims, kFinished, kLeft, kGroups = 32 };

  TENON_DEVICE void wait_for(int counter, int value) const {
    while (uniform(load_counter(counters_ + counter)) < value) {
    }
  }

  int* counters_;
};

struct StreamScheduler {
  static constexpr int kFinders = 2;    ///< Warps
  static constexpr int kLookahead = 8;  ///< K blocks still to be loaded when the next work is claimed

  StreamedGemm gemms[2];
  StreamCounters counters;
  ops::Divisor top_k;

  TENON_DEVICE int works(int groups) const { return groups * (gemms[0].works.value + gemms[1].works.value); }

  /// For one warp, which has made its first claim. Returns how many works it queued.
  template <class List>
  TENON_DEVICE int run(StreamQueue& queue, const List& list, int groups, int claimed) const {
    for (int count = 0;; ++count) {
      const int index = uniform(claimed);
      Mbarrier& queued = queue.pipeline.acquire(count);
      if (lane() == 0) {
        describe(queue.works[count], list, groups, index);
        queued.arrive();
      }
      if (index >= works(groups)) return count;
      queue.nearly_loaded.wait(count % 2);
      wave_sync();
      claimed = counters.claim();
    }
  }

  /// For each of the finders, which take the works in turn.
  template <class List>
  TENON_DEVICE void find_rows(StreamQueue& queue, const List& list, int pairs, int finder,
                              int consumer_warps) const {
    int count = 0;
    queue.each_work([&](StreamWork& work, int /*rows*/) {
      if (count++ % kFinders != finder) return;
      const bool first = uniform(work.gemm) == 0;
      list.find(list[work.group], pairs, [&](int row, int pair) {
        work.pairs[row] = pair;
        work.in_rows[row] = first ? top_k.divide(pair) : pair;
      });
      if (!first) counters.wait_for_h(work.group, consumer_warps * gemms[0].works.value);
      work.found.arrive();
    });
  }

 private:
  template <class List>
  TENON_DEVICE void describe(StreamWork& work, const List& list, int groups, int index) const {
    work.rows = 0;
    if (index >= works(groups)) return;
    const int first_works = groups * gemms[0].works.value;
    const int number = index >= first_works ? 1 : 0;
    const StreamedGemm& gemm = gemms[number];
    index -= number * first_works;
    const int place = gemm.works.divide(index);
    const int first_tile = (index - place * gemm.works.value) * gemm.work_tiles;
    const int tiles = smaller(gemm.work_tiles, gemm.tiles - first_tile);
    const auto group = list[place];
    work.gemm = number;
    work.group = place;
    work.expert = group.local_expert;
    work.rows = group.rows;
    work.first_column = first_tile * gemm.tile_columns();
    work.tiles = tiles;
    work.read_once = static_cast<int>(list.is_whole(group));
    work.last_call = larger(tiles * gemm.k_blocks.value - kLookahead, 0);
  }
};

}  // namespace tenon::hopper
