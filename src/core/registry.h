// Finds and loads back end modules, each on first use.
#pragma once

#include "core/backend.h"

namespace tenon::ops {

/// Lives until the process ends.
struct LoadedBackend {
  const Backend* backend = nullptr;
  BackendInfo info;
  std::vector<DeviceInfo> devices;
};

/// The back end called `name`, or the default one for `memory` if `name` is empty. Throws if it cannot run.
const LoadedBackend& find_backend(DeviceType memory, std::string_view name);

}  // namespace tenon::ops
