// The table of kernels. Each kernel file ends in its own entry, which joins the table as its back end loads:
//
//   const ops::Entry<NormProblem> kEntry({.name = "gpu.norm", .launch = launch_norm});
//
// A kernel gets a problem that is valid and not empty, and reports a failure by throwing `Error`. All of an
// entry but `launch` is a pure function of the problem and the device, so plans are tested with no GPU.
#pragma once

#include <limits>
#include <span>
#include <typeinfo>

#include "core/backend.h"

namespace tenon::ops {

/// What a kernel needs and a call lacks, such as "aligned rows"; null if nothing.
using Need = const char*;
inline Need unless(bool met, Need need) { return met ? nullptr : need; }

/// The cost of a configuration that cannot run the problem.
inline constexpr double kUnfit = std::numeric_limits<double>::infinity();
/// In a shipped configuration: any number of splits runs, and `derive` picks one unless it is pinned.
inline constexpr int kAnySplits = -1;
/// Likewise for a side of the tile, among the widths that the cost admits.
inline constexpr int kAnyWidth = -1;
inline constexpr std::array<Config, 1> kOneConfig{};

/// What a step needs, or all the steps of a plan: a workspace, and zeroed counters (at most kMaxCounters).
struct Scratch {
  std::size_t bytes = 0;
  int counters = 0;

  std::size_t padded_bytes() const { return (bytes + 63) / 64 * 64; }
  /// For both, side by side.
  Scratch operator+(const Scratch& next) const {
    return {padded_bytes() + next.bytes, counters + next.counters};
  }
};

/// Some of a problem, for the kernel of that name.
template <class Problem>
struct Part {
  Problem problem;
  std::string_view kernel;
};

template <class Problem>
struct Kernel {
  std::string_view name;
  /// What is shipped. A field left at 0 is set by `derive`, or else is 1.
  std::span<const Config> configs = kOneConfig;
  Need (*needs)(const Problem&, const DeviceInfo&) = nullptr;
  /// Fills in the fields that follow from the problem.
  void (*derive)(const Problem&, const DeviceInfo&, Config&) = nullptr;
  /// The modelled time, in a unit that all kernels for this type of problem share. The cheapest runs.
  double (*cost)(const Problem&, const DeviceInfo&, const Config&) = nullptr;
  Scratch (*scratch)(const Problem&, const Launch&) = nullptr;
  void (*launch)(const Problem&, const Launch&) = nullptr;
  /// Instead of those two, for a kernel that gives parts of its problem to others.
  std::vector<Part<Problem>> (*parts)(const Problem&, const DeviceInfo&) = nullptr;
};

/// Every tile with every number of splits.
template <std::size_t kTiles, std::size_t kCounts>
constexpr auto with_splits(const Config (&tiles)[kTiles], const int (&splits)[kCounts]) {
  std::array<Config, kTiles * kCounts> configs;
  for (std::size_t i = 0; i < configs.size(); ++i) {
    configs[i] = tiles[i / kCounts];
    configs[i].splits = splits[i % kCounts];
  }
  return configs;
}

/// The table of the module that is being compiled.
inline std::vector<TableRow>& module_table() {
  static std::vector<TableRow> rows;
  return rows;
}

template <class Problem>
class Entry {
 public:
  explicit Entry(const Kernel<Problem>& kernel) noexcept : kernel_(kernel) {
    module_table().push_back({typeid(Problem).name(), kernel.name, kernel.configs, &kernel_});
  }

 private:
  Kernel<Problem> kernel_;
};

}  // namespace tenon::ops
