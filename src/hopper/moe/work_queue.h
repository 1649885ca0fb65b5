// The queue in smem through which the scheduler of Hopper's grouped GEMMs (scheduler.h) gives work to the
// block's other warps, and learns that they have finished it.
#pragma once

#include "hopper/common/pipeline.h"
#include "hopper/gemm/epilogue_scales.h"

namespace tenon::hopper {

/// In the place of a GEMM's number: a sum of y (resident_sum.h), and the end of the work.
inline constexpr int kSumWork = 2, kNoWork = 3;
/// What a finished tile adds to its counter. Below that, a word of Layer::block_rows keeps its rows.
inline constexpr int kFinishedTile = 256;

/// A tile, once it has been looked up. One with no rows ends the list. A sum's rows are tokens.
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

/// Counts a block's finished tiles. The scheduler's warp does it, since the fence would stall a consumer.
/// Neighbours in the queue that have one counter are counted at once.
template <class T>
class Announcer {
 public:
  TENON_DEVICE explicit Announcer(WorkQueue<T>& queue) : queue_(queue) {}

  /// Waits for all but the last `spared` of the tiles that have been `queued`.
  TENON_DEVICE void catch_up(int queued, int spared) {
    TENON_NO_UNROLL
    for (; next_ < queued - spared; ++next_) {
      int* const counter = counter_of(next_);
      if (counter == nullptr) continue;
      term_ += kFinishedTile;
      if (next_ + 1 < queued && counter_of(next_ + 1) == counter) continue;
      queue_.pipeline.acquire(next_ + WorkQueue<T>::kStages);
      if (lane() == 0) count_arrival(counter, term_);
      term_ = 0;
    }
  }

 private:
  /// Lane 0 wrote it, and will overwrite it.
  TENON_DEVICE int* counter_of(int tile) const {
    return uniform(lane() == 0 ? queue_.tiles[tile].counter : nullptr);
  }

  WorkQueue<T>& queue_;
  int next_ = 0, term_ = 0;
};

}  // namespace tenon::hopper
