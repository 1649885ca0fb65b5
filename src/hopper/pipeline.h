// Buffers in shared memory that pass from a producer to its consumers and back.
#pragma once

#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// A ring of buffers between one producer and its consumers. Each side counts the buffers that it has been
/// through, from 0, and names a buffer by that count.
template <class Buffer, int kStages>
struct Ring {
  Buffer buffers[kStages];
  TENON_DEVICE Buffer& operator[](uint32_t count) { return buffers[count % kStages]; }
};

/// The barriers of a Ring.
template <int kStages>
class Pipeline {
 public:
  TENON_DEVICE void init(int releases) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(1);
      empty_[stage].init(releases);
    }
  }
  /// Producer: waits until the buffer is free, and returns the barrier on which to announce that it is full.
  TENON_DEVICE Barrier& acquire(uint32_t count) {
    empty_[count % kStages].wait((count / kStages & 1) ^ 1);
    return full_[count % kStages];
  }
  TENON_DEVICE void wait(uint32_t count) { full_[count % kStages].wait(count / kStages & 1); }
  /// One release for the calling warp.
  TENON_DEVICE void release(uint32_t count) {
    if (lane() == 0) empty_[count % kStages].arrive();
  }
  /// The same in both blocks of a cluster of two, for a buffer that both write to.
  TENON_DEVICE void release_to_pair(uint32_t count) {
    if (lane() < 2) empty_[count % kStages].arrive_in_block(lane());
  }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

}  // namespace tenon::hopper
