// Picks a kernel and its configuration by modelled cost: a pure function of the problem and the device.
#pragma once

#include <algorithm>
#include <map>

#include "core/kernel.h"

namespace tenon::ops {

/// With 1 in each field that is 0.
Config completed(Config config);
/// Whether `config` has every value that `pinned` sets.
bool matches(const Config& config, const Config& pinned);
/// Each step once. Ties keep their order. (libstdc++ 12's stable_sort calls a function that clang warns of.)
std::vector<Step> cheapest_first(const std::multimap<double, Step>& by_cost);
[[noreturn]] void reject_kernel(std::string_view name, std::span<const TableRow> rows);
[[noreturn]] void reject_need(std::string_view name, Need need);
[[noreturn]] void reject_config(const Config& pinned, std::span<const Step> able);

template <class Problem>
class Planner {
 public:
  struct Choice {
    const Kernel<Problem>* kernel = nullptr;
    Config config;
    double cost = kUnfit;
  };
  struct Work {
    Problem problem;
    Choice choice;
    Scratch scratch{};
  };

  /// `rows` are a table's kernels for this type of problem. On a tie in cost, the earlier one is chosen.
  Planner(std::span<const TableRow> rows, const DeviceInfo& device) : rows_(rows), device_(device) {}

  /// The cheapest that `pin` allows. It may have no kernel.
  Choice cheapest(const Problem& problem, const Step& pin = {}) const {
    Choice best;
    each_choice(problem, pin, [&](const Choice& choice) { best = choice.cost < best.cost ? choice : best; });
    return best;
  }

  /// The same, but throws if there is none.
  Choice choose(const Problem& problem, const Step& pin = {}) const {
    if (const Choice best = cheapest(problem, pin); best.kernel != nullptr) return best;
    if (!pin.kernel.empty()) {
      const auto row = std::ranges::find(rows_, pin.kernel, &TableRow::name);
      if (row == rows_.end()) reject_kernel(pin.kernel, rows_);
      if (const Need need = lacks(kernel_of(*row), problem)) reject_need(pin.kernel, need);
    }
    reject_config(pin.config, configurations(problem, {pin.kernel}));
  }

  /// All that `pin` allows, cheapest first.
  std::vector<Step> configurations(const Problem& problem, const Step& pin = {}) const {
    std::multimap<double, Step> by_cost;
    list(problem, pin, 0, by_cost);
    return cheapest_first(by_cost);
  }

  /// Adds them to `by_cost`, each at `extra` more than its own.
  void list(const Problem& problem, const Step& pin, double extra,
            std::multimap<double, Step>& by_cost) const {
    each_choice(problem, pin, [&](const Choice& choice) {
      by_cost.emplace(choice.cost + extra, Step{choice.kernel->name, choice.config});
    });
  }

  bool has(std::string_view kernel) const {
    return std::ranges::find(rows_, kernel, &TableRow::name) != rows_.end();
  }

  /// What runs, in order.
  std::vector<Work> steps(const Problem& problem, const Choice& chosen) const {
    if (chosen.kernel->parts == nullptr) return {{problem, chosen}};
    std::vector<Work> steps;
    for (const auto& [part, kernel] : chosen.kernel->parts(problem, device_))
      steps.push_back({part, choose(part, {kernel})});
    return steps;
  }

 private:
  static const Kernel<Problem>& kernel_of(const TableRow& row) {
    return *static_cast<const Kernel<Problem>*>(row.kernel);
  }

  Need lacks(const Kernel<Problem>& kernel, const Problem& problem) const {
    return kernel.needs != nullptr ? kernel.needs(problem, device_) : nullptr;
  }

  template <class Visit>
  void each_choice(const Problem& problem, const Step& pin, Visit visit) const {
    for (const TableRow& row : rows_) {
      const Kernel<Problem>& kernel = kernel_of(row);
      if ((!pin.kernel.empty() && kernel.name != pin.kernel) || lacks(kernel, problem) != nullptr) continue;
      for (Config config : kernel.configs) {
        if (config.splits == kAnySplits && pin.config.splits > 0) config.splits = pin.config.splits;
        if (config.block_m == kAnyWidth && pin.config.block_m > 0) config.block_m = pin.config.block_m;
        if (config.block_n == kAnyWidth && pin.config.block_n > 0) config.block_n = pin.config.block_n;
        if (kernel.derive != nullptr) kernel.derive(problem, device_, config);
        config = completed(config);
        if (!matches(config, pin.config)) continue;
        const double cost = kernel.cost != nullptr ? kernel.cost(problem, device_, config) : 0;
        if (cost < kUnfit) visit(Choice{&kernel, config, cost});
      }
    }
  }

  std::span<const TableRow> rows_;
  const DeviceInfo& device_;
};

}  // namespace tenon::ops
