// Devices, launches and copies through the HIP runtime.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#include "gpu/arch/types.h"
#include "ops/backend.h"

namespace tenon::gpu {

inline constexpr DeviceType kMemory = DeviceType::Gpu;

inline void check(hipError_t status) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());
  throw ops::Error{StatusCode::DeviceError, std::string("HIP reports: ") + hipGetErrorString(status)};
}

inline std::vector<ops::DeviceInfo> query_devices() {
  int count = 0;
  check(hipGetDeviceCount(&count));
  std::vector<ops::DeviceInfo> devices;
  for (int index = 0; index < count; ++index) {
    hipDeviceProp_t properties{};
    check(hipGetDeviceProperties(&properties, index));
    const bool fnuz = std::string_view(properties.gcnArchName).starts_with("gfx942");
    devices.push_back({properties.name, ops::Vendor::Amd, properties.multiProcessorCount,
                       fnuz ? DType::E4M3FNUZ : DType::E4M3FN});
  }
  return devices;
}

/// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    check(hipGetDevice(&before_));
    if (before_ != index) check(hipSetDevice(index));
  }
  ~DeviceScope() {
    if (before_ != index_) static_cast<void>(hipSetDevice(before_));
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int index_;
  int before_ = 0;
};

inline void copy_to_host(void* host, const void* source, std::size_t bytes, const ops::Launch& where) {
  auto* stream = static_cast<hipStream_t>(where.stream);
  check(hipMemcpyAsync(host, source, bytes, hipMemcpyDeviceToHost, stream));
  check(hipStreamSynchronize(stream));
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, const ops::Launch& where,
            std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks * grid.threads > UINT32_MAX) {
    throw ops::Error{StatusCode::Unsupported, "the call needs 2^32 threads or more"};
  }
  void* addresses[] = {&arguments...};
  check(hipLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(grid.blocks)),
                        dim3(grid.threads), addresses, 0, static_cast<hipStream_t>(where.stream)));
}

}  // namespace tenon::gpu
