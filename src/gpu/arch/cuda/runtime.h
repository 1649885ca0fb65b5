// Devices, launches and copies through the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <map>
#include <mutex>

#include "core/backend.h"
#include "gpu/arch/cuda/capture.h"
#include "gpu/arch/cuda/targets.h"
#include "gpu/arch/types.h"

namespace tenon::gpu {

inline constexpr DeviceType kMemory = DeviceType::Gpu;

struct Card {
  ops::DeviceInfo info;
  std::string problem;  ///< Why no kernel can run on it, or empty
};

inline Card describe_card(int index) {
  std::array targets{__CUDA_ARCH_LIST__};  // In rising order, and sm_90 is 900.
  for (int& target : targets) target /= 10;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index));
  const int card = 10 * properties.major + properties.minor;
  const std::string missing = missing_code(card, targets);
  int memory_khz = 0;
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index));
  const double bandwidth = 2e-3 * memory_khz * properties.memoryBusWidth / 8;  // Two transfers a cycle
  return {{.name = properties.name,
           .vendor = ops::Vendor::Nvidia,
           .sms = properties.multiProcessorCount,
           .hopper = properties.major == 9 && std::ranges::find(targets, 90) != targets.end(),
           .sm_bandwidth = ops::larger(bandwidth / properties.multiProcessorCount, 1e3),
           .overlaps = overlaps_launches(card, targets)},
          missing.empty() ? "" : "device " + std::to_string(index) + " (" + properties.name + ") " + missing};
}

inline const std::vector<Card>& cards() {
  static const std::vector<Card> kCards = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count));
    std::vector<Card> found(count);
    for (int index = 0; index < count; ++index) found[index] = describe_card(index);
    return found;
  }();
  return kCards;
}

/// A card that cannot run keeps its place, so that the others keep their indices. Its calls are refused.
inline std::vector<ops::DeviceInfo> query_devices() {
  const auto refused = [](const Card& card) { return !card.problem.empty(); };
  if (!cards().empty() && std::ranges::all_of(cards(), refused))
    throw ops::Error{StatusCode::Unsupported, cards().front().problem};
  std::vector<ops::DeviceInfo> devices;
  for (const Card& card : cards()) devices.push_back(card.info);
  return devices;
}

/// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    const std::string& problem = cards()[index].problem;
    if (!problem.empty()) throw ops::Error{StatusCode::Unsupported, problem};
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

inline void set_to_zero(std::span<char> memory, const ops::Launch& launch) {
  check(cudaMemsetAsync(memory.data(), 0, memory.size(), static_cast<cudaStream_t>(launch.stream)));
}

inline void copy_to_host(void* host, const void* source, std::size_t bytes, const ops::Launch& launch) {
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
}

/// The limit belongs to the kernel, not to a launch, so it only rises: other threads may be launching it too.
inline void allow_smem(const void* kernel, int device, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, const ops::Launch& launch,
                   const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks > INT_MAX) throw ops::Error{StatusCode::Unsupported, "the call needs 2^31 blocks or more"};
  if (grid.dynamic_shared_bytes > 0)
    allow_smem(reinterpret_cast<const void*>(kernel), launch.device_index, grid.dynamic_shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.dynamic_shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  config.attrs = attributes;
  if (launch.device->overlaps) config.numAttrs = grid.cluster > 1 ? 2 : 1;
  const std::optional<GraphNode> predecessor = last_node(launch);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
  if (predecessor) record_launch(*predecessor, launch, arguments...);
}

}  // namespace tenon::gpu
