// What every operator takes beside its arguments, and what it gives back.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/tensor.h"

namespace tenon {

enum class StatusCode : std::uint8_t {
  Ok,
  InvalidArgument,    ///< The call breaks the operator's contract.
  Unsupported,        ///< The call is valid, but the device or the forced kernel cannot run it.
  WorkspaceTooSmall,  ///< `Plan::workspace_bytes` says how much the call needs.
  DeviceError,
};

/// Operators never throw or abort. On any code but Ok and DeviceError, nothing was written.
struct [[nodiscard]] Status {
  StatusCode code = StatusCode::Ok;
  std::string message;
  bool ok() const { return code == StatusCode::Ok; }
};

/// How a kernel divides its work. In a plan, a field that means nothing to the kernel is 1.
struct Config {
  int block_m = 0, block_n = 0;  ///< The tile: rows of x by rows of the weight, or query rows by keys
  int cluster = 0;               ///< Blocks in a cluster
  int stages = 0;                ///< Tiles that are in flight or in shared memory
  int splits = 0;                ///< Parts that K, or the keys of a batch, are divided into
  bool operator==(const Config&) const = default;
};

struct Step {
  std::string_view kernel{};
  Config config{};
  bool operator==(const Step&) const = default;
};

/// How a call runs. The strings live as long as the library.
struct Plan {
  std::string_view backend;
  std::string_view kernel;  ///< Empty when the call has no work to do.
  std::size_t workspace_bytes = 0;
  std::array<std::string_view, 8> candidates;  ///< Every kernel able to run the call; the rest are empty.
  std::vector<Step> steps{};                   ///< What runs, in order
  std::vector<Step> configurations{};          ///< All that can be forced, cheapest first
};

inline constexpr int kMaxCounters = 16384;

struct Context {
  void* stream = nullptr;     ///< A cudaStream_t or hipStream_t; unused on the CPU.
  void* workspace = nullptr;  ///< Scratch on the tensors' device, 64-byte aligned, with any contents.
  std::size_t workspace_bytes = 0;
  Plan* plan = nullptr;    ///< Filled in if given, also when the workspace is too small.
  bool plan_only = false;  ///< Validate and fill `plan`, but run nothing.
  /// Debug mode: copy every index tensor to the host and report values out of range. Synchronises.
  bool check_indices = false;
  std::string_view backend{};  ///< Force a back end by name.
  std::string_view kernel{};   ///< Force a kernel by name.
  Config config{};             ///< Force the fields that are not 0.
  /// Optional: called once, with the bytes needed, if `workspace` is too small. It returns one, or null.
  std::function<void*(std::size_t)> allocate{};
  /// Optional: int32s on the tensors' device that are zero on entry, and again when the call has run. Kernels
  /// that join their splits in one launch need up to kMaxCounters. If these are too few, the call zeroes some
  /// in its workspace, which costs a memset. Calls that can run at once must not share them.
  std::span<int> counters{};
  /// Optional: called once the kernel of that name has been launched.
  std::function<void(std::string_view)> launched{};
  /// In place of `counters`, use those that the back end keeps for each stream and each captured graph. It
  /// allocates them on first use, 2 MiB at a time and up to 64 MiB a device.
  bool kept_counters = false;
};

struct BackendInfo {
  std::string name;
  DeviceType memory = DeviceType::Cpu;  ///< Where its tensors live.
  DType fp8 = DType::Other;             ///< The fp8 flavour of its first device; a CPU takes both.
  std::vector<std::string> devices;     ///< Empty when the back end cannot run here.
  std::string problem;                  ///< Why it cannot.
  std::vector<Step> kernels{};          ///< Each shipped configuration; a field that a call decides is 0.
};

/// The back ends in this build. For each kind of memory, the first with a device is the default.
TENON_API std::vector<BackendInfo> backends();

/// Adds the back end module at `path`. It runs only the calls that name it in `Context::backend`.
TENON_API Status load_backend(const std::string& path);

/// The git commit that the library was built from, or "unknown".
TENON_API std::string_view build_commit();

}  // namespace tenon
