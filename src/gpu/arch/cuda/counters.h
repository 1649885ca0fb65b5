// The kept counters, through the CUDA runtime.
#pragma once

#include <memory>

#include "gpu/arch/counter_pool.h"
#include "gpu/arch/cuda/runtime.h"

namespace tenon::gpu {

struct CounterRuntime {
  static std::optional<LaunchOrder> order_of(void* handle) {
    auto* const stream = static_cast<cudaStream_t>(handle);
    if (stream == cudaStreamPerThread) return {};  // One handle for many streams
    cudaStreamCaptureStatus status{};
    unsigned long long id = 0;
    check(cudaStreamGetCaptureInfo(stream, &status, &id));
    if (status == cudaStreamCaptureStatusActive) return LaunchOrder{id, std::bit_cast<std::uint64_t>(handle)};
    if (status != cudaStreamCaptureStatusNone) return {};
    // A destroyed stream's work may still be running when its handle is used again; its id never is.
    check(cudaStreamGetId(stream, &id));
    return LaunchOrder{{}, id};
  }

  static void* allocate_zeros(std::size_t bytes) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // Or these calls would end any capture
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    void* memory = nullptr;
    cudaStream_t aside = nullptr;
    cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaSuccess) status = cudaStreamCreateWithFlags(&aside, cudaStreamNonBlocking);
    if (status == cudaSuccess) status = cudaMemsetAsync(memory, 0, bytes, aside);
    if (status == cudaSuccess) status = cudaStreamSynchronize(aside);
    if (status == cudaSuccess) status = cudaStreamDestroy(aside);
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      return nullptr;
    }
    check(status);
    return memory;
  }

  /// A graph hands its user objects on to its executables, which keep them until their last launch has ended.
  static void after_graph(void* stream, std::function<void()> function) {
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, &graph));
    const auto run = [](void* kept) {
      const std::unique_ptr<std::function<void()>> owned(static_cast<std::function<void()>*>(kept));
      (*owned)();
    };
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, new std::function<void()>(std::move(function)), run, 1,
                               cudaUserObjectNoDestructorSync));
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  }
};

inline std::span<int> kept_counters(int count, const ops::Launch& launch) {
  return pooled_counters<CounterRuntime>(count, launch, cards().size());
}

}  // namespace tenon::gpu
