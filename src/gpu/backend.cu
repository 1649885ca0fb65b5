// The GPU module's entry point.
#include "core/kernel.h"
#include "gpu/arch/arch.h"

#if defined(TENON_WAVE_MODEL)
#include "wave_model/counters.h"
#elif defined(__HIP__)
#include "gpu/arch/amd/counters.h"
#else
#include "gpu/arch/cuda/counters.h"
#endif

namespace tenon::gpu {
namespace {

class GpuBackend final : public ops::Backend {
 public:
  const char* name() const override { return TENON_BACKEND_NAME; }
  DeviceType memory() const override { return kMemory; }
  std::span<const ops::TableRow> table() const override { return ops::module_table(); }

  std::span<const ops::DeviceInfo> devices() const override {
    static const auto& found = query_devices();
    if (found.empty()) throw ops::Error{StatusCode::Unsupported, "no device was found"};
    return found;
  }

  void on_device(int index, const std::function<void()>& work) const override {
    const DeviceScope scope(index);
    work();
  }

  void read(void* host, const void* source, std::size_t bytes, const ops::Launch& launch) const override {
    const DeviceScope scope(launch.device_index);
    copy_to_host(host, source, bytes, launch);
  }

  void zero(std::span<char> memory, const ops::Launch& launch) const override {
    const DeviceScope scope(launch.device_index);
    set_to_zero(memory, launch);
  }

  std::span<int> counters(int count, const ops::Launch& launch) const override {
    const DeviceScope scope(launch.device_index);
    return kept_counters(count, launch);
  }
};

}  // namespace
}  // namespace tenon::gpu

const tenon::ops::Backend* tenon_backend() {
  static const tenon::gpu::GpuBackend backend{};
  return &backend;
}
