// Lets HIP 5.2's headers, which Debian 12 ships, work with clang 17 to 23 and ROCm 6's device libraries.
// cmake/hip.cmake includes it ahead of each source, except when it builds with a whole ROCm.
#pragma once

#include <hip/hip_version.h>

#if HIP_VERSION_MAJOR < 6

#if __clang_major__ >= 22  // The headers expect the compiler to define it.
#define __AMDGCN_WAVEFRONT_SIZE 64
#endif

#if __clang_major__ >= 23  // The headers expect the compiler to declare these.
extern "C" {
__attribute__((device)) double __ocml_ceil_f64(double);
__attribute__((device)) double __ocml_floor_f64(double);
__attribute__((device)) double __ocml_rint_f64(double);
}
#endif

#include <hip/hip_runtime.h>

// `__syncthreads` and `__threadfence` call this OpenCL function, which the device libraries have dropped.
// Every order is served by the strongest.
extern "C" __device__ inline __attribute__((always_inline)) void __atomic_work_item_fence(
    __cl_mem_fence_flags /*flags*/, __memory_order /*order*/, __memory_scope scope) {
  if (scope == __memory_scope_work_group) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  } else if (scope == __memory_scope_device) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
  } else {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
  }
}

#endif
