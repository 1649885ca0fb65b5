// One function for each sm_90a instruction that src/hopper/ uses. The host wave model replaces them all.
#pragma once

// IWYU pragma: begin_exports
#ifdef TENON_WAVE_MODEL
#include "wave_model/hopper_instructions.h"
#else
#include "hopper/ptx/sync.h"
#include "hopper/ptx/tma.h"
#include "hopper/ptx/wgmma.h"
#endif
// IWYU pragma: end_exports
