// cpu/common/parallel.h on std::thread, which takes the place of OpenMP under ThreadSanitizer.
//
// TSan cannot see the barriers inside an uninstrumented OpenMP runtime, but it sees threads start and join,
// so nothing needs suppressing. Even the smallest loop is shared out, and neighbouring items go to different
// threads, so that small cases show two items that touch the same memory.
#include <algorithm>
#include <thread>
#include <vector>

#include "cpu/common/parallel.h"

namespace tenon::cpu {

int thread_count() { return 3; }

void parallel_queue(int64_t items, LoopBody body) {
  const int64_t shares = std::min<int64_t>(items, thread_count());
  const auto run_share = [&](int64_t share) {
    for (int64_t item = share; item < items; item += shares) body(item);
  };
  std::vector<std::jthread> threads;
  for (int64_t share = 1; share < shares; ++share) threads.emplace_back(run_share, share);
  run_share(0);
}

void parallel_for(int64_t items, int64_t /*item_elements*/, LoopBody body) { parallel_queue(items, body); }

}  // namespace tenon::cpu
