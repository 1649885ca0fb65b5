// Stands in for src/gpu/arch/{cuda,amd}/runtime.h.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>

#include "core/backend.h"
#include "gpu/arch/types.h"
#include "wave_model/scheduler.h"

namespace tenon::gpu {

inline constexpr DeviceType kMemory = DeviceType::Cpu;

#ifdef TENON_MODEL_AMD
inline constexpr bool kModelsAmd = true;
#else
inline constexpr bool kModelsAmd = false;
#endif

/// Few SMs, so that small cases already split their work. Their number is odd, as is that of the dies, which
/// then get unequal shares of most grids.
inline std::vector<ops::DeviceInfo>& query_devices() {
#if !defined(TENON_MODEL_AMD)
  static std::vector<ops::DeviceInfo> devices{{.name = "the host model of CUDA",
                                               .vendor = ops::Vendor::Nvidia,
                                               .sms = 5,
                                               .hopper = true,
                                               .overlaps = true}};
#elif defined(TENON_GFX950)
  static std::vector<ops::DeviceInfo> devices{
      {"the host model of gfx950", ops::Vendor::Amd, 5, DType::E4M3FN, false, 5, 160 * 1024}};
#else
  static std::vector<ops::DeviceInfo> devices{
      {"the host model of gfx942", ops::Vendor::Amd, 3, DType::E4M3FNUZ, false, 3, 64 * 1024}};
#endif
  return devices;
}

/// Tests change the device through this.
extern "C" [[gnu::used, gnu::visibility("default")]] inline int* tenon_model_sms() {
  return &query_devices()[0].sms;
}

struct DeviceScope {
  explicit DeviceScope(int /*index*/) {}
};

inline void set_to_zero(std::span<char> memory, const ops::Launch& /*launch*/) {
  std::memset(memory.data(), 0, memory.size());
}

inline void copy_to_host(void* host, const void* source, std::size_t bytes, const ops::Launch& /*launch*/) {
  std::memcpy(host, source, bytes);
}

inline void release_early(const ops::Launch& /*launch*/) {}
/// Launches never overlap here, so either answer is safe. This one varies, so that tests take both paths.
inline bool has_head_start(const ops::Launch& /*launch*/, ops::Extent weight) {
  return std::popcount(static_cast<std::uint64_t>(weight.end - weight.begin)) % 2 == 0;
}

template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, const ops::Launch& launch,
                   const std::type_identity_t<Parameters>&... arguments) {
  model::run_grid({grid.blocks, grid.threads, kModelsAmd ? 64 : 32, grid.cluster, grid.dynamic_shared_bytes},
                  [&] { kernel(arguments...); });
  for (const int counter : launch.counters) {
    if (counter != 0) throw ops::Error{StatusCode::DeviceError, "the kernel left a counter that is not zero"};
  }
}

}  // namespace tenon::gpu
