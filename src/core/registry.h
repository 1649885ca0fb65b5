// Finds and loads back end modules, each on first use.
#pragma once

#include <typeinfo>

#include "core/backend.h"

namespace tenon::ops {

/// Lives until the process ends.
struct LoadedBackend {
  const Backend* backend = nullptr;
  BackendInfo info;
  std::span<const DeviceInfo> devices;
  /// By type of problem and then by name, so the order of linking plays no part
  std::vector<TableRow> table;

  std::span<const TableRow> kernels_for(const std::type_info& problem) const;
};

/// The back end called `name`, or the default one for `memory` if `name` is empty. Throws if it cannot run.
const LoadedBackend& find_backend(DeviceType memory, std::string_view name);

}  // namespace tenon::ops
