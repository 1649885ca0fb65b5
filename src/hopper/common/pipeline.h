// The producer/consumer pipeline: a ring of stages in smem, each with a full and an empty mbarrier.
#pragma once

#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// A place in a ring of kStages. Each side counts the stages that it has been through, from 0, and names a
/// stage by that count; or, to spare a tight loop the division, it advances one of these.
template <int kStages>
struct PipelineState {
  uint32_t stage, phase;

  TENON_DEVICE PipelineState(uint32_t count = 0)  // NOLINT(google-explicit-constructor)
      : stage(count % kStages), phase(count / kStages & 1) {}
  /// A ring may use only its first `stages`.
  TENON_DEVICE void advance(uint32_t stages = kStages) {
    const bool wraps = stage == stages - 1;
    stage = wraps ? 0 : stage + 1;
    phase ^= wraps ? 1 : 0;
  }
};

template <class Buffer, int kStages>
struct Ring {
  Buffer buffers[kStages];
  TENON_DEVICE Buffer& operator[](PipelineState<kStages> state) { return buffers[state.stage]; }
};

/// The barriers of a Ring.
template <int kStages>
class Pipeline {
 public:
  TENON_DEVICE void init(int releases, int producers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producers);
      empty_[stage].init(releases);
    }
  }
  /// Producer: waits until the stage is empty, and returns its full barrier.
  TENON_DEVICE Mbarrier& acquire(PipelineState<kStages> state) {
    empty_[state.stage].wait(state.phase ^ 1);
    return full_[state.stage];
  }
  TENON_DEVICE void wait(PipelineState<kStages> state) { full_[state.stage].wait(state.phase); }
  TENON_DEVICE bool is_full(PipelineState<kStages> state) { return full_[state.stage].test(state.phase); }
  /// Consumer: one release for the calling warp.
  TENON_DEVICE void release(PipelineState<kStages> state) {
    if (lane() == 0) empty_[state.stage].arrive();
  }
  /// The same in `blocks` of the cluster from rank `first`, for a stage that they all multicast to.
  TENON_DEVICE void release_to(int blocks, PipelineState<kStages> state, int first = 0) {
    if (lane() < blocks) empty_[state.stage].arrive_remote(first + lane());
  }
  /// One release for each lane, for what lanes read with ordinary loads. compute-sanitizer's racecheck can
  /// follow that, and not a warp's barrier with one arrival after it.
  TENON_DEVICE void release_lanes(PipelineState<kStages> state) { empty_[state.stage].arrive(); }

 private:
  Mbarrier full_[kStages];
  Mbarrier empty_[kStages];
};

}  // namespace tenon::hopper
