// The queue in smem through which a grouped GEMM's scheduler gives work to the block's other warps, and
// learns that they have finished it.
#pragma once

#include "hopper/common/pipeline.h"

namespace tenon::hopper {

/// A Work with no `rows` ends the list.
template <class Work>
struct WorkQueue {
  static constexpr int kStages = 4;

  Ring<Work, kStages> works;
  Pipeline<kStages> pipeline;
  Mbarrier nearly_loaded;  ///< The scheduler may claim again.

  TENON_DEVICE void init(int reading_warps, int writing_lanes) {
    pipeline.init(reading_warps * kWave, writing_lanes);
    nearly_loaded.init(1);
  }

  /// Calls visit(work, rows) for each of the block's works.
  template <class Visit>
  TENON_DEVICE void each_work(Visit visit) {
    for (PipelineState<kStages> state;; state.advance()) {
      pipeline.wait(state);
      const int rows = uniform(works[state].rows);
      if (rows == 0) return;
      visit(works[state], rows);
      pipeline.release_lanes(state);
    }
  }
};

}  // namespace tenon::hopper
