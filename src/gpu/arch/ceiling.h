// The most workspace that a call may take. Tests lower the wave model's, so that small calls run in slices.
#pragma once

#include "core/workspace.h"

#ifdef TENON_WAVE_MODEL
#include "wave_model/ceiling.h"
#else
namespace tenon::gpu {
inline std::size_t workspace_ceiling() { return ops::kWorkspaceCeiling; }
}  // namespace tenon::gpu
#endif
