// The boundary between the operators and a back end.
//
// A back end is a module (libtenon_<name>.so) that exports `tenon_backend`. It gets problems that are valid
// and not empty, with the kernel already chosen, and reports a failure by throwing `Error`. Separate modules
// keep code built for one instruction set or vendor runtime out of processes that cannot run it.
#pragma once

#include <cstddef>
#include <string>

#include "ops/activation/problem.h"
#include "ops/attention/problem.h"
#include "ops/gemm/problem.h"
#include "ops/mla/problem.h"
#include "ops/moe/problem.h"
#include "ops/norm/problem.h"
#include "ops/quant/problem.h"
#include "ops/rope/problem.h"
#include "tenon/context.h"

namespace tenon::ops {

struct TENON_API Error {
  StatusCode code;
  std::string message;
};

enum class Vendor : std::uint8_t { Cpu, Nvidia, Amd };

/// All that choosing and planning a kernel may know about a device.
struct DeviceInfo {
  std::string name;
  Vendor vendor = Vendor::Cpu;
  int units = 1;              ///< Multiprocessors or compute units; unused on the CPU
  DType fp8 = DType::E4M3FN;  ///< The flavour that a GPU's kernels read and write
  bool hopper = false;        ///< The kernels of src/hopper/ are built and can run.
  int dies = 1;               ///< Each has its own L2 cache, and takes every `dies`th block of a launch.
  int shared_bytes = 0;       ///< Of a unit; given for AMD, where one library serves two sizes
};

/// Which of an operator's kernels runs. Most operators have one on a GPU, and all have one on the CPU.
/// A mixed kernel shares a ragged batch between the streaming kernel and a tiled one.
enum class Kernel : std::uint8_t {
  Cpu,
  Gpu,
  GpuStream,
  GpuTiled,
  HopperStream,
  HopperTiled,
  GpuMixed,
  HopperMixed,
};

struct Launch {
  Kernel kernel = Kernel::Cpu;
  const DeviceInfo* device = nullptr;
  int device_index = 0;
  void* stream = nullptr;
  void* workspace = nullptr;  ///< 64-byte aligned, with any contents
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const char* name() const = 0;
  virtual DeviceType memory() const = 0;
  /// Throws if there is none.
  virtual std::vector<DeviceInfo> devices() const = 0;
  /// Copies device memory to the host once the stream has reached this point.
  virtual void read(void* host, const void* source, std::size_t bytes, const Launch& launch) const = 0;

  virtual std::size_t workspace_bytes(const LinearProblem& problem, const Launch& launch) const = 0;
  virtual std::size_t workspace_bytes(const AttentionProblem& problem, const Launch& launch) const = 0;
  virtual std::size_t workspace_bytes(const QuantizeProblem& problem, const Launch& launch) const = 0;
  virtual std::size_t workspace_bytes(const MlaProblem& problem, const Launch& launch) const = 0;
  virtual std::size_t workspace_bytes(const MoeProblem& problem, const Launch& launch) const = 0;

  virtual void run(const NormProblem& problem, const Launch& launch) const = 0;
  virtual void run(const ActivationProblem& problem, const Launch& launch) const = 0;
  virtual void run(const LinearProblem& problem, const Launch& launch) const = 0;
  virtual void run(const ShuffleProblem& problem, const Launch& launch) const = 0;
  virtual void run(const RopeProblem& problem, const Launch& launch) const = 0;
  virtual void run(const AttentionProblem& problem, const Launch& launch) const = 0;
  virtual void run(const MergeProblem& problem, const Launch& launch) const = 0;
  virtual void run(const QuantizeProblem& problem, const Launch& launch) const = 0;
  virtual void run(const RecodeProblem& problem, const Launch& launch) const = 0;
  virtual void run(const BatchedLinearProblem& problem, const Launch& launch) const = 0;
  virtual void run(const MlaProblem& problem, const Launch& launch) const = 0;
  virtual void run(const MlaPrepareProblem& problem, const Launch& launch) const = 0;
  virtual void run(const MergePartsProblem& problem, const Launch& launch) const = 0;
  virtual void run(const RouteProblem& problem, const Launch& launch) const = 0;
  virtual void run(const SortProblem& problem, const Launch& launch) const = 0;
  virtual void run(const MoeProblem& problem, const Launch& launch) const = 0;
};

}  // namespace tenon::ops

extern "C" TENON_API const tenon::ops::Backend* tenon_backend();
