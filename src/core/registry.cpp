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

struct Shipped {
  const char* name;
  DeviceType memory;
  bool processor_fits;
};

/// The modules that a build may hold, best first.
std::vector<Shipped> shipped_modules() {
  bool avx2 = false;
  bool avx512 = false;
  bool avx512_bf16 = false;
#ifdef __x86_64__
  avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  avx512_bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  return {{"cuda", DeviceType::Gpu, true},
          {"hip", DeviceType::Gpu, true},
          {"cpu_avx512_bf16", DeviceType::Cpu, avx512_bf16},
          {"cpu_avx512", DeviceType::Cpu, avx512},
          {"cpu_avx2", DeviceType::Cpu, avx2},
          {"cpu_portable", DeviceType::Cpu, true}};
}

std::filesystem::path library_directory() {
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&library_directory), &library);
  return std::filesystem::path(library.dli_fname).parent_path();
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

class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;  // Never destroyed: calls may come from other destructors.
    return *registry;
  }

  const LoadedBackend& find(DeviceType memory, std::string_view name) {
    const std::scoped_lock lock(mutex_);
    std::string problems;
    for (Entry& entry : entries_) {
      const BackendInfo& info = entry.loaded.info;
      if (name.empty() ? !entry.shipped || info.memory != memory : info.name != name) continue;
      if (!open(entry).devices.empty()) return entry.loaded;
      problems += (problems.empty() ? "" : "; ") + info.name + ": " + info.problem;
    }
    if (!problems.empty()) throw Error{StatusCode::Unsupported, "no back end can run (" + problems + ")"};
    if (name.empty()) {
      throw Error{StatusCode::Unsupported,
                  "this build has no back end for the tensors' device; rebuild with TENON_GPU=cuda or hip"};
    }
    std::string names;
    for (const Entry& entry : entries_) names += (names.empty() ? "" : ", ") + entry.loaded.info.name;
    reject("backend", "is '" + std::string(name) + "'", "one of " + names);
  }

  std::vector<BackendInfo> list() {
    const std::scoped_lock lock(mutex_);
    std::vector<BackendInfo> all;
    for (Entry& entry : entries_) all.push_back(open(entry).info);
    return all;
  }

  Status add(const std::string& path) {
    Entry added;
    open_module(path, added.loaded);
    if (added.loaded.backend == nullptr) {
      return {StatusCode::InvalidArgument, "load_backend: " + added.loaded.info.problem};
    }
    const std::scoped_lock lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.loaded.info.name == added.loaded.info.name) return {};
    }
    entries_.push_back(std::move(added));
    return {};
  }

 private:
  struct Entry {
    LoadedBackend loaded;
    std::string unopened_path;
    bool shipped = false;
  };

  Registry() {
    const std::filesystem::path directory = library_directory();
    for (const Shipped& module : shipped_modules()) {
      const std::filesystem::path path = directory / ("libtenon_" + std::string(module.name) + ".so");
      if (std::error_code ignored; !std::filesystem::exists(path, ignored)) continue;
      Entry& entry = entries_.emplace_back();
      entry.shipped = true;
      entry.loaded.info.name = module.name;
      entry.loaded.info.memory = module.memory;
      if (module.processor_fits) {
        entry.unopened_path = path;
      } else {
        entry.loaded.info.problem = "this processor lacks its instructions";
      }
    }
  }

  static const LoadedBackend& open(Entry& entry) {
    if (!entry.unopened_path.empty()) open_module(entry.unopened_path, entry.loaded);
    entry.unopened_path.clear();
    return entry.loaded;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace

std::span<const TableRow> LoadedBackend::kernels_for(const std::type_info& problem) const {
  return std::ranges::equal_range(table, std::string_view(problem.name()), {}, &TableRow::problem_type);
}

const LoadedBackend& find_backend(DeviceType memory, std::string_view name) {
  return Registry::instance().find(memory, name);
}

}  // namespace ops

std::vector<BackendInfo> backends() { return ops::Registry::instance().list(); }

Status load_backend(const std::string& path) { return ops::Registry::instance().add(path); }

std::string_view build_commit() { return TENON_COMMIT; }

}  // namespace tenon
