#include "cpu/common/parallel.h"

// Declared here because omp.h is private to each compiler, and clang-tidy cannot read GCC's.
extern "C" int omp_get_max_threads();

namespace tenon::cpu {
namespace {

constexpr int64_t kLeastParallelElements = 1 << 15;

void serial_for(int64_t items, LoopBody body) {
  for (int64_t item = 0; item < items; ++item) body(item);
}

}  // namespace

void parallel_for(int64_t items, int64_t item_elements, LoopBody body) {
  if (items < 2 || items * item_elements < kLeastParallelElements) return serial_for(items, body);
#pragma omp parallel for schedule(static)
  for (int64_t item = 0; item < items; ++item) body(item);
}

void parallel_queue(int64_t items, LoopBody body) {
  if (items < 2) return serial_for(items, body);
#pragma omp parallel for schedule(dynamic)
  for (int64_t item = 0; item < items; ++item) body(item);
}

int thread_count() { return omp_get_max_threads(); }

}  // namespace tenon::cpu
