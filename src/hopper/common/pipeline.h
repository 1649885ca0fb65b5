// Buffers in shared memory that pass from a producer to its consumers and back.
#pragma once

#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// A place in a ring of kStages buffers. Each side counts the buffers that it has been through, from 0, and
/// names a buffer by that count; or, to spare a tight loop the division, it keeps a Slot.
template <int kStages>
struct Slot {
  uint32_t stage, phase;

  TENON_DEVICE Slot(uint32_t count = 0)  // NOLINT(google-explicit-constructor)
      : stage(count % kStages), phase(count / kStages & 1) {}
  TENON_DEVICE void advance() {
    const bool wraps = stage == kStages - 1;
    stage = wraps ? 0 : stage + 1;
    phase ^= wraps ? 1 : 0;
  }
};

template <class Buffer, int kStages>
struct Ring {
  Buffer buffers[kStages];
  TENON_DEVICE Buffer& operator[](Slot<kStages> slot) { return buffers[slot.stage]; }
};

/// The barriers of a Ring.
template <int kStages>
class Pipeline {
 public:
  TENON_DEVICE void init(int releases, int fillers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(fillers);
      empty_[stage].init(releases);
    }
  }
  /// Producer: waits until the buffer is free, and returns the barrier on which to announce that it is full.
  TENON_DEVICE Barrier& acquire(Slot<kStages> slot) {
    empty_[slot.stage].wait(slot.phase ^ 1);
    return full_[slot.stage];
  }
  TENON_DEVICE void wait(Slot<kStages> slot) { full_[slot.stage].wait(slot.phase); }
  TENON_DEVICE bool is_full(Slot<kStages> slot) { return full_[slot.stage].test(slot.phase); }
  /// One release for the calling warp.
  TENON_DEVICE void release(Slot<kStages> slot) {
    if (lane() == 0) empty_[slot.stage].arrive();
  }
  /// The same in each of the cluster's first `blocks`, for a buffer that they all write to.
  TENON_DEVICE void release_to(int blocks, Slot<kStages> slot) {
    if (lane() < blocks) empty_[slot.stage].arrive_in_block(lane());
  }
  /// One release for each lane, for what lanes read with ordinary loads. compute-sanitizer's racecheck can
  /// follow that, and not a warp's barrier with one arrival after it.
  TENON_DEVICE void release_lanes(Slot<kStages> slot) { empty_[slot.stage].arrive(); }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

}  // namespace tenon::hopper
