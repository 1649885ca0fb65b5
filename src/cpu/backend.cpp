// The module's entry point. The core loads it only on a processor that has its instruction set.
#include <cstring>
#include <fstream>

#include "core/kernel.h"

namespace tenon::cpu {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuBackend final : public ops::Backend {
 public:
  const char* name() const override { return TENON_BACKEND_NAME; }
  DeviceType memory() const override { return DeviceType::Cpu; }
  std::span<const ops::DeviceInfo> devices() const override { return {&processor_, 1}; }
  std::span<const ops::TableRow> table() const override { return ops::module_table(); }
  void on_device(int /*index*/, const std::function<void()>& work) const override { work(); }
  void read(void* host, const void* source, std::size_t bytes, const ops::Launch& /*launch*/) const override {
    std::memcpy(host, source, bytes);
  }
  void zero(std::span<char> memory, const ops::Launch& /*launch*/) const override {
    std::memset(memory.data(), 0, memory.size());
  }

 private:
  const ops::DeviceInfo processor_{.name = processor_name()};
};

}  // namespace
}  // namespace tenon::cpu

const tenon::ops::Backend* tenon_backend() {
  static const auto* const backend = new tenon::cpu::CpuBackend;  // Calls may come from other destructors.
  return backend;
}
