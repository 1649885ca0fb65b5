#include "core/registry.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <mutex>

#include "commit.h"
#include "core/argument.h"

namespace tenon {
namespace ops {
namespace {

struct Module : LoadedBackend {
  std::filesystem::path unopened_path;
  bool shipped = false;  ///< Others run only when they are asked for by name.
};

/// The modules that lie beside this library, best first.
std::list<Module> shipped_modules() {
  bool avx2 = false;
  bool avx512 = false;
  bool avx512_bf16 = false;
#ifdef __x86_64__
  avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  avx512_bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&shipped_modules), &library);
  std::list<Module> modules;
  const auto add = [&](const std::string& name, DeviceType memory, bool processor_fits) {
    const auto path = std::filesystem::path(library.dli_fname).replace_filename("libtenon_" + name + ".so");
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return;
    Module& added = modules.emplace_back();
    added.shipped = true;
    added.info.name = name;
    added.info.memory = memory;
    if (processor_fits) {
      added.unopened_path = path;
    } else {
      added.info.problem = "this processor lacks its instructions";
    }
  };
  add("cuda", DeviceType::Gpu, true);
  add("hip", DeviceType::Gpu, true);
  add("cpu_avx512_bf16", DeviceType::Cpu, avx512_bf16);
  add("cpu_avx512", DeviceType::Cpu, avx512);
  add("cpu_avx2", DeviceType::Cpu, avx2);
  add("cpu_portable", DeviceType::Cpu, true);
  return modules;
}

/// Fills `loaded` as far as it gets.
void open_module(const std::string& path, LoadedBackend& loaded) try {
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module != nullptr ? dlsym(module, "tenon_backend") : nullptr;
  if (entry == nullptr) throw Error{StatusCode::Unsupported, dlerror()};  // NOLINT(concurrency-mt-unsafe)
  loaded.backend = reinterpret_cast<decltype(&tenon_backend)>(entry)();
  loaded.info.name = loaded.backend->name();
  loaded.info.memory = loaded.backend->memory();
  loaded.table.assign(loaded.backend->table().begin(), loaded.backend->table().end());
  std::ranges::sort(loaded.table, {},
                    [](const TableRow& row) { return std::pair(row.problem_type, row.name); });
  for (const TableRow& row : loaded.table) {
    for (Config config : row.configs) {
      config.block_m = larger(config.block_m, 0);
      config.block_n = larger(config.block_n, 0);
      config.splits = larger(config.splits, 0);
      loaded.info.kernels.push_back({row.name, config});
    }
  }
  loaded.devices = loaded.backend->devices();
  for (const DeviceInfo& device : loaded.devices) loaded.info.devices.push_back(device.name);
  loaded.info.fp8 = loaded.devices.front().fp8;
} catch (const Error& error) {
  loaded.info.problem = error.message;
}

const LoadedBackend& opened(Module& module) {
  if (!module.unopened_path.empty()) open_module(module.unopened_path, module);
  module.unopened_path.clear();
  return module;
}

struct Registry {
  std::mutex mutex;
  std::list<Module> modules = shipped_modules();
};

Registry& registry() {
  static auto* const instance = new Registry;  // Never destroyed: calls may come from other destructors.
  return *instance;
}

}  // namespace

std::span<const TableRow> LoadedBackend::kernels_for(const std::type_info& problem) const {
  return std::ranges::equal_range(table, std::string_view(problem.name()), {}, &TableRow::problem_type);
}

const LoadedBackend& find_backend(DeviceType memory, std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  std::string problems;
  for (Module& module : registry().modules) {
    const BackendInfo& info = module.info;
    if (name.empty() ? !module.shipped || info.memory != memory : info.name != name) continue;
    if (!opened(module).devices.empty()) return module;
    problems += (problems.empty() ? "" : "; ") + info.name + ": " + info.problem;
  }
  if (!problems.empty()) throw Error{StatusCode::Unsupported, "no back end can run (" + problems + ")"};
  if (name.empty()) {
    throw Error{StatusCode::Unsupported,
                "this build has no back end for the tensors' device; rebuild with TENON_GPU=cuda or hip"};
  }
  std::string names;
  for (const Module& module : registry().modules) names += (names.empty() ? "" : ", ") + module.info.name;
  reject("backend", "is '" + std::string(name) + "'", "one of " + names);
}

}  // namespace ops

std::vector<BackendInfo> backends() {
  const std::scoped_lock lock(ops::registry().mutex);
  std::vector<BackendInfo> all;
  for (ops::Module& module : ops::registry().modules) all.push_back(opened(module).info);
  return all;
}

Status load_backend(const std::string& path) {
  ops::Module added;
  open_module(path, added);
  if (added.backend == nullptr) return {StatusCode::InvalidArgument, "load_backend: " + added.info.problem};
  auto& [mutex, modules] = ops::registry();
  const std::scoped_lock lock(mutex);
  const auto same_name = [&](const ops::Module& known) { return known.info.name == added.info.name; };
  if (std::ranges::none_of(modules, same_name)) modules.push_back(std::move(added));
  return {};
}

std::string_view build_commit() { return TENON_COMMIT; }

}  // namespace tenon
