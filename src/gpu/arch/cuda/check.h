// Turns the CUDA runtime's errors into Tenon's.
#pragma once

#include <cuda_runtime.h>

#include "core/backend.h"

namespace tenon::gpu {

/// An error is cleared, or the next library to ask would take it for its own.
inline bool succeeds(cudaError_t status) {
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
  return status == cudaSuccess;
}

inline void check(cudaError_t status) {
  if (succeeds(status)) return;
  throw ops::Error{StatusCode::DeviceError, std::string("CUDA reports: ") + cudaGetErrorString(status)};
}

}  // namespace tenon::gpu
