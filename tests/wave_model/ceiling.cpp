#include "wave_model/ceiling.h"

#include "core/workspace.h"

std::size_t tenon_model_workspace_ceiling = tenon::ops::kWorkspaceCeiling;
