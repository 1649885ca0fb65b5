#include "core/planner.h"

#include "core/argument.h"

namespace tenon::ops {
namespace {

struct Field {
  int Config::* value;
  const char* name;
};
constexpr std::array<Field, 5> kFields = {{{&Config::block_m, "block_m"},
                                           {&Config::block_n, "block_n"},
                                           {&Config::cluster, "cluster"},
                                           {&Config::stages, "stages"},
                                           {&Config::splits, "splits"}}};

/// The fields of `config` that `pinned` sets.
std::string describe(const Config& config, const Config& pinned) {
  std::string text;
  for (const auto& [value, name] : kFields) {
    if (pinned.*value != 0)
      text += (text.empty() ? "" : ", ") + (name + (" " + std::to_string(config.*value)));
  }
  return text;
}

}  // namespace

Config completed(Config config) {
  for (const Field& field : kFields) config.*field.value = larger(config.*field.value, 1);
  return config;
}

bool matches(const Config& config, const Config& pinned) {
  return std::ranges::all_of(kFields, [&](const Field& field) {
    return pinned.*field.value == 0 || pinned.*field.value == config.*field.value;
  });
}

std::vector<Step> cheapest_first(const std::multimap<double, Step>& by_cost) {
  std::vector<Step> steps;
  for (const auto& [cost, step] : by_cost)
    if (std::ranges::find(steps, step) == steps.end()) steps.push_back(step);
  return steps;
}

void reject_kernel(std::string_view name, std::span<const TableRow> rows) {
  std::string names;
  for (const TableRow& row : rows) names += (names.empty() ? "" : ", ") + std::string(row.name);
  reject("kernel", "is '" + std::string(name) + "'", "one of " + names);
}

void reject_need(std::string_view name, Need need) {
  throw Error{StatusCode::Unsupported,
              "kernel " + std::string(name) + " cannot run this call, expected " + need};
}

void reject_config(const Config& pinned, std::span<const Step> able) {
  if (able.empty()) throw Error{StatusCode::Unsupported, "this back end has no kernel for the call"};
  std::string choices;
  for (const Step& step : able) {
    const std::string choice = "(" + describe(step.config, pinned) + ")";
    if (choices.find(choice) == std::string::npos) choices += (choices.empty() ? "" : " or ") + choice;
  }
  throw Error{StatusCode::Unsupported, "no configuration with " + describe(pinned, pinned) +
                                           " can run this call, expected " + choices};
}

}  // namespace tenon::ops
