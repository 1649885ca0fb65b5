// Loops over the process's OpenMP threads. A kernel cuts its work by the problem alone, and no two items
// write the same element, so a result never depends on the number of threads.
#pragma once

#include <cstdint>

namespace tenon::cpu {

using std::int64_t;

/// A reference to a callable that returns nothing.
template <class... Arguments>
class FunctionRef {
 public:
  template <class F>
  FunctionRef(const F& body)
      : body_(&body),
        call_([](const void* f, Arguments... given) { (*static_cast<const F*>(f))(given...); }) {}
  void operator()(Arguments... given) const { call_(body_, given...); }

 private:
  const void* body_;
  void (*call_)(const void*, Arguments...);
};

/// Takes an item's index.
using LoopBody = FunctionRef<int64_t>;

/// For items of equal cost: each thread takes one contiguous share. `item_elements` is roughly how many
/// elements an item reads; a loop too small to repay waking the threads runs on the caller's.
void parallel_for(int64_t items, int64_t item_elements, LoopBody body);

/// For long or uneven items: each thread takes the next one when it is free.
void parallel_queue(int64_t items, LoopBody body);

/// How many threads a loop would get. For scratch and guesses about what to prefetch, never for cutting up
/// work.
int thread_count();

}  // namespace tenon::cpu
