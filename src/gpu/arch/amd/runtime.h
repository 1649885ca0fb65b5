// Devices, launches and copies through the HIP runtime.
#pragma once

#include <dlfcn.h>
#include <hip/hip_runtime.h>
#include <link.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/backend.h"
#include "gpu/arch/types.h"

// The targets of the build, which the host's pass cannot see otherwise.
#ifndef TENON_HIP_TARGETS
#define TENON_HIP_TARGETS "gfx942 and gfx950"
#endif

namespace tenon::gpu {

inline constexpr DeviceType kMemory = DeviceType::Gpu;

inline void check(hipError_t status) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());
  throw ops::Error{StatusCode::DeviceError, std::string("HIP reports: ") + hipGetErrorString(status)};
}

/// PyTorch brings a runtime of its own, which this library shares if their major versions agree. Otherwise
/// its calls may go to a second one, to which a stream of the first is a stray pointer.
inline void require_first_runtime() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        if (std::string_view(library->dlpi_name).find("/libamdhip64") != std::string_view::npos)
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  Dl_info own{};
  dladdr(reinterpret_cast<const void*>(&hipGetDeviceCount), &own);
  if (paths.size() < 2 || paths[0] == own.dli_fname) return;
  throw ops::Error{StatusCode::Unsupported, "this process has two HIP runtimes, " + paths[0] + " and " +
                                                own.dli_fname +
                                                "; build Tenon with the ROCm release that PyTorch uses"};
}

struct Card {
  ops::DeviceInfo info;
  std::string problem;  ///< Why no kernel can run on it, or empty
};

inline Card describe_card(int index) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, index));
  const std::string full_target = properties.gcnArchName;  // Such as gfx942:sramecc+:xnack-
  const std::string target = full_target.substr(0, full_target.find(':'));
  const bool gfx950 = target == "gfx950";

  Card card;
  card.info.name = properties.name[0] != 0 ? properties.name : target;
  card.info.vendor = ops::Vendor::Amd;
  card.info.sms = properties.multiProcessorCount;
  card.info.fp8 = gfx950 ? DType::E4M3FN : DType::E4M3FNUZ;
  card.info.shared_bytes = (gfx950 ? 160 : 64) * 1024;
  card.info.sm_bandwidth = gfx950 ? 8e6 / 256 : 5.3e6 / 304;  // MI355X and MI300X, by their data sheets
  // A partition of a card is a device with some of its dies (XCDs). A part with smaller dies counts as one
  // die, which changes only the order of the blocks.
  const int die_cus = gfx950 ? 32 : 38;
  card.info.dies = card.info.sms % die_cus == 0 ? card.info.sms / die_cus : 1;

  const std::string subject = "device " + std::to_string(index) + " (" + card.info.name + ") is " + target;
  if (!gfx950 && target != "gfx942") {
    card.problem = subject + ", expected gfx942 or gfx950 (AMD Instinct MI300 or MI350 series)";
  } else if (std::string_view(TENON_HIP_TARGETS).find(target) == std::string_view::npos) {
    card.problem = subject + ", but this build has code only for " + TENON_HIP_TARGETS + "; rebuild with " +
                   target + " in TENON_HIP_ARCHITECTURES" + (gfx950 ? ", on ROCm 7 or later" : "");
  }
  return card;
}

inline const std::vector<Card>& cards() {
  static const std::vector<Card> kCards = [] {
    require_first_runtime();
    int count = 0;
    const hipError_t status = hipGetDeviceCount(&count);
    if (status == hipErrorNoDevice || (status == hipSuccess && count == 0)) {
      static_cast<void>(hipGetLastError());
      throw ops::Error{StatusCode::Unsupported,
                       "HIP finds no AMD GPU; it needs access to /dev/kfd and /dev/dri"};
    }
    check(status);
    std::vector<Card> found(count);
    for (int index = 0; index < count; ++index) found[index] = describe_card(index);
    return found;
  }();
  return kCards;
}

/// A card that cannot run keeps its place, so that the others keep their indices. Its calls are planned as
/// for one that can, and then refused.
inline std::vector<ops::DeviceInfo> query_devices() {
  const auto usable =
      std::find_if(cards().begin(), cards().end(), [](const Card& card) { return card.problem.empty(); });
  if (usable == cards().end()) throw ops::Error{StatusCode::Unsupported, cards().front().problem};
  std::vector<ops::DeviceInfo> devices;
  for (const Card& card : cards()) {
    devices.push_back(card.problem.empty() ? card.info : usable->info);
    devices.back().name = card.info.name;
  }
  return devices;
}

/// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    const std::string& problem = cards()[index].problem;
    if (!problem.empty()) throw ops::Error{StatusCode::Unsupported, problem};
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

inline void set_to_zero(std::span<char> memory, const ops::Launch& launch) {
  check(hipMemsetAsync(memory.data(), 0, memory.size(), static_cast<hipStream_t>(launch.stream)));
}

inline void copy_to_host(void* host, const void* source, std::size_t bytes, const ops::Launch& launch) {
  auto* stream = static_cast<hipStream_t>(launch.stream);
  check(hipMemcpyAsync(host, source, bytes, hipMemcpyDeviceToHost, stream));
  check(hipStreamSynchronize(stream));
}

inline void release_early(const ops::Launch& /*launch*/) {}
inline bool has_head_start(const ops::Launch& /*launch*/, ops::Extent /*weight*/) { return false; }

template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, const ops::Launch& launch,
                   std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks * grid.threads > UINT32_MAX) {
    throw ops::Error{StatusCode::Unsupported, "the call needs 2^32 threads or more"};
  }
  void* addresses[] = {&arguments...};
  check(hipLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(grid.blocks)),
                        dim3(grid.threads), addresses, 0, static_cast<hipStream_t>(launch.stream)));
}

}  // namespace tenon::gpu
