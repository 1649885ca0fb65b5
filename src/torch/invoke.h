// Runs a core operator for PyTorch: on its stream, with a workspace from its allocator, under the settings
// that Python chose for this thread.
#pragma once

#include <functional>

#include "tenon/context.h"

namespace tenon::torch {

/// Throws if the call fails.
void invoke(Device device, const std::function<Status(const Context&)>& call);

}  // namespace tenon::torch
