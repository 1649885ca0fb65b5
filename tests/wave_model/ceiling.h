// Stands in for the constant of src/gpu/arch/ceiling.h.
#pragma once

#include <cstddef>

/// The Python suite sets it.
extern "C" [[gnu::visibility("default")]] std::size_t tenon_model_workspace_ceiling;

namespace tenon::gpu {
inline std::size_t workspace_ceiling() { return tenon_model_workspace_ceiling; }
}  // namespace tenon::gpu
