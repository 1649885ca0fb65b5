// Shares out the jobs of attention or MLA. A tiled job's panels are too large for a stack, so each thread has
// its own in the workspace.
#pragma once

#include <atomic>

#include "cpu/attention/attention.h"
#include "cpu/common/parallel.h"

namespace tenon::cpu {

class JobQueue {
 public:
  /// For up to `most_items` items, whose jobs have up to `most_rows` rows.
  JobQueue(int64_t most_items, int64_t most_rows, bool latent)
      : threads_(smaller<int64_t>(thread_count(), most_items)),
        thread_bytes_(most_rows > kMostStreamRows ? tiled_scratch_bytes(latent) : 0) {}

  /// A multiple of kCacheLine.
  std::size_t scratch_bytes() const { return threads_ * thread_bytes_; }

  /// Calls body(item, the thread's scratch). Each thread takes the next item when it is free.
  template <class F>
  void run(int64_t items, void* scratch, const F& body) const {
    std::atomic<int64_t> next = 0;
    parallel_queue(smaller(threads_, items), [&](int64_t thread) {
      for (int64_t item = next++; item < items; item = next++)
        body(item, static_cast<char*>(scratch) + thread * thread_bytes_);
    });
  }

 private:
  int64_t threads_;
  std::size_t thread_bytes_;
};

}  // namespace tenon::cpu
