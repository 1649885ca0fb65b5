// Runs a core operator for PyTorch: on its stream, with a workspace from its allocator and the back end's
// counters, under the settings that python/tenon/_control.py chose for this thread. The core gets them in
// each Context.
#pragma once

#include <functional>
#include <string>

#include "tenon/context.h"

namespace tenon::torch {

/// Throws if the call fails.
void invoke(Device device, const std::function<Status(const Context&)>& call);

/// Throws for a bad argument, and keeps the message, by which Python tells it from other errors.
[[noreturn]] void refuse(const std::string& message);

}  // namespace tenon::torch
