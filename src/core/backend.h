// The boundary between the operators and a back end.
//
// A back end is a module (libtenon_<name>.so) that exports `tenon_backend`: its devices, and its table of
// kernels (kernel.h). Separate modules keep code built for one instruction set or vendor runtime out of
// processes that cannot run it.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "core/views.h"
#include "tenon/context.h"

namespace tenon::ops {

struct TENON_API Error {
  StatusCode code;
  std::string message;
};

enum class Vendor : std::uint8_t { Cpu, Nvidia, Amd };

/// All that a plan may know about a device.
struct DeviceInfo {
  std::string name;
  Vendor vendor = Vendor::Cpu;
  int sms = 1;                 ///< SMs, or on AMD CUs; unused on the CPU
  DType fp8 = DType::E4M3FN;   ///< The flavour that a GPU's kernels read and write
  bool hopper = false;         ///< It is sm_90, and runs code that was compiled for that.
  int dies = 1;                ///< Each has its own L2 cache, and takes every `dies`th block of a launch.
  int shared_bytes = 0;        ///< Of a CU; given for AMD, where one library serves two sizes
  double sm_bandwidth = 25e3;  ///< An SM's share of device memory's peak rate, in bytes a microsecond
  bool overlaps = false;       ///< A kernel may start before its predecessor has ended (PDL).
};

/// Where and how one step of a plan runs.
struct Launch {
  const DeviceInfo* device = nullptr;
  int device_index = 0;
  void* stream = nullptr;
  void* workspace = nullptr;  ///< 64-byte aligned, with any contents
  std::span<int> counters{};  ///< At least as many as the entry asks for; zero, and to be left so
  Config config{};
  std::span<const Extent> written{};  ///< The outputs and the workspace of the whole call
};

/// `kernel` is the Kernel<Problem> whose Problem has that mangled name, which all compilers agree on.
struct TableRow {
  std::string_view problem_type;
  std::string_view name;
  std::span<const Config> configs;
  const void* kernel;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const char* name() const = 0;
  virtual DeviceType memory() const = 0;
  /// Throws if there is none. They live as long as the module.
  virtual std::span<const DeviceInfo> devices() const = 0;
  virtual std::span<const TableRow> table() const = 0;
  /// Calls `work` with that device current.
  virtual void on_device(int index, const std::function<void()>& work) const = 0;
  /// Copies device memory to the host once the stream has reached this point.
  virtual void read(void* host, const void* source, std::size_t bytes, const Launch& launch) const = 0;
  virtual void zero(std::span<char> memory, const Launch& launch) const = 0;
  /// At least `count` zeros that no launch shares which could run beside this one, or none.
  virtual std::span<int> counters(int /*count*/, const Launch& /*launch*/) const { return {}; }
};

}  // namespace tenon::ops

extern "C" TENON_API const tenon::ops::Backend* tenon_backend();
