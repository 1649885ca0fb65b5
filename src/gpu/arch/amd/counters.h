// The kept counters, through the HIP runtime.
#pragma once

#include "gpu/arch/amd/runtime.h"
#include "gpu/arch/counter_pool.h"

namespace tenon::gpu {

struct CounterRuntime {
  /// HIP finishes a stream's work before it destroys it, so a handle that is used again is still in order.
  static std::optional<LaunchOrder> order_of(void* handle) {
    auto* const stream = static_cast<hipStream_t>(handle);
    if (stream == hipStreamPerThread) return {};  // One handle for many streams
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    unsigned long long id = 0;
    if (stream != nullptr) check(hipStreamGetCaptureInfo(stream, &status, &id));
    if (status == hipStreamCaptureStatusInvalidated) return {};
    LaunchOrder order{{}, std::bit_cast<std::uint64_t>(handle)};
    if (status == hipStreamCaptureStatusActive) order.capture = id;
    return order;
  }

  static void* allocate_zeros(std::size_t bytes) {
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;  // Or these calls would end any capture
    check(hipThreadExchangeStreamCaptureMode(&mode));
    void* memory = nullptr;
    hipStream_t aside = nullptr;
    hipError_t status = hipMalloc(&memory, bytes);
    if (status == hipSuccess) status = hipStreamCreateWithFlags(&aside, hipStreamNonBlocking);
    if (status == hipSuccess) status = hipMemsetAsync(memory, 0, bytes, aside);
    if (status == hipSuccess) status = hipStreamSynchronize(aside);
    if (status == hipSuccess) status = hipStreamDestroy(aside);
    check(hipThreadExchangeStreamCaptureMode(&mode));
    if (status == hipErrorOutOfMemory) {
      static_cast<void>(hipGetLastError());
      return nullptr;
    }
    check(status);
    return memory;
  }

  /// Not every HIP that Tenon builds with has user objects, so a graph's counters never come back.
  static void after_graph(void* /*stream*/, const std::function<void()>& /*function*/) {}
};

inline std::span<int> kept_counters(int count, const ops::Launch& launch) {
  return pooled_counters<CounterRuntime>(count, launch, cards().size());
}

}  // namespace tenon::gpu
