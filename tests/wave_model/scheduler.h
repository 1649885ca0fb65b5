// Runs a GPU kernel on the host, one fiber for each lane.
//
// A lane runs until it needs the others. When a whole wave has reached the same instruction, one function
// computes it for all lanes. Each wave runs alone up to the block's barrier, first to last in even blocks and
// last to first in odd ones, so a missing barrier shows as a wrong result. Blocks run one after another.
#pragma once

#include <cstdint>
#include <functional>

namespace tenon::model {

struct Coordinate {
  unsigned x = 0;
};

/// Gets each lane's operands, and leaves each lane's result in them.
using Instruction = void (*)(void* const* operands, int lanes);

/// Returns once the whole wave has called it with the same instruction.
void execute(Instruction instruction, void* operands);
/// Returns once every lane of the block that is still running has called it.
void barrier();

/// Throws ops::Error if the lanes of a wave part ways at an instruction.
void run_grid(std::int64_t blocks, int threads, int wave, const std::function<void()>& kernel);

}  // namespace tenon::model

// NOLINTBEGIN(readability-identifier-naming): the names that CUDA and HIP give them
inline tenon::model::Coordinate threadIdx;
inline tenon::model::Coordinate blockIdx;
inline tenon::model::Coordinate blockDim;
// NOLINTEND(readability-identifier-naming)
