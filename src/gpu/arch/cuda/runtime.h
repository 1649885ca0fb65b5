// Devices, launches and copies through the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "gpu/arch/types.h"
#include "ops/backend.h"

namespace tenon::gpu {

inline constexpr DeviceType kMemory = DeviceType::Gpu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw ops::Error{StatusCode::DeviceError, std::string("CUDA reports: ") + cudaGetErrorString(status)};
}

inline std::vector<ops::DeviceInfo> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  std::vector<ops::DeviceInfo> devices;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index));
    devices.push_back({properties.name, ops::Vendor::Nvidia, properties.multiProcessorCount, DType::E4M3FN,
                       properties.major == 9});
  }
  return devices;
}

/// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    check(cudaGetDevice(&before_));
    check(cudaSetDevice(index));  // Also gives a new thread the context that driver calls need.
  }
  ~DeviceScope() {
    if (before_ != index_) static_cast<void>(cudaSetDevice(before_));
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int index_;
  int before_ = 0;
};

inline void copy_to_host(void* host, const void* source, std::size_t bytes, const ops::Launch& where) {
  auto* stream = static_cast<cudaStream_t>(where.stream);
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, const ops::Launch& where,
            const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks > INT_MAX) throw ops::Error{StatusCode::Unsupported, "the call needs 2^31 blocks or more"};
  if (grid.dynamic_shared_bytes > 0) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.dynamic_shared_bytes));
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.dynamic_shared_bytes;
  config.stream = static_cast<cudaStream_t>(where.stream);
  config.attrs = attributes;
  if (where.device->hopper) config.numAttrs = grid.cluster > 1 ? 2 : 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace tenon::gpu
