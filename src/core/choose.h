// The choice of kernel: pure functions of a problem and a device's properties.
#pragma once

#include "core/backend.h"

namespace tenon::ops {

struct Option {
  Kernel kernel = Kernel::Cpu;
  std::string_view name;
  const char* needs = nullptr;  ///< What the kernel needs and this call lacks; null if it can run.
};

/// The device's kernels for an operator, fastest first; the first that can run is chosen. Unused entries
/// have no name.
using Options = std::array<Option, std::tuple_size_v<decltype(Plan::candidates)>>;

Options options(const NormProblem& problem, const DeviceInfo& device);
Options options(const ActivationProblem& problem, const DeviceInfo& device);
Options options(const LinearProblem& problem, const DeviceInfo& device);
Options options(const ShuffleProblem& problem, const DeviceInfo& device);
Options options(const RopeProblem& problem, const DeviceInfo& device);
Options options(const AttentionProblem& problem, const DeviceInfo& device);
Options options(const MergeProblem& problem, const DeviceInfo& device);
Options options(const QuantizeProblem& problem, const DeviceInfo& device);
Options options(const RecodeProblem& problem, const DeviceInfo& device);
Options options(const BatchedLinearProblem& problem, const DeviceInfo& device);
Options options(const MlaProblem& problem, const DeviceInfo& device);
Options options(const MlaPrepareProblem& problem, const DeviceInfo& device);
Options options(const MergePartsProblem& problem, const DeviceInfo& device);
Options options(const RouteProblem& problem, const DeviceInfo& device);
Options options(const SortProblem& problem, const DeviceInfo& device);
Options options(const MoeProblem& problem, const DeviceInfo& device);

/// The option named `forced`, or the best one if that is empty. Throws if it cannot run.
Option choose(const Options& options, std::string_view forced);

}  // namespace tenon::ops
