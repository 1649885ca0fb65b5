// Runs a GPU kernel on the host, one fiber for each lane.
//
// A lane runs until it needs others. When a whole wave has reached the same instruction, one function
// computes it for all lanes. The order is chosen to expose faults. Each wave runs alone as far as it can,
// first to last in even clusters and last to first in odd ones, so a missing barrier gives a wrong result.
// Asynchronous work is put off until no lane can move, so a missing wait does too. Clusters run one after
// another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace tenon::model {

inline constexpr int kMaxCluster = 8;
inline constexpr int kMaxThreads = 1024;

struct Shape {
  std::int64_t blocks = 1;
  int threads = 0;
  int wave = 0;
  int cluster = 1;
  int dynamic_shared_bytes = 0;
};

/// Throws ops::Error if a lane faults, or if lanes are left that can never move.
void run_grid(const Shape& shape, const std::function<void()>& kernel);

// The rest is called by lanes.

/// Gets each lane's operands, and leaves each lane's result in them.
using Instruction = void (*)(void* const* operands, int lanes);

/// Returns once the whole wave has called it with the same instruction.
void execute(Instruction instruction, void* operands);
void wait_until(const std::function<bool()>& ready);
/// Queues asynchronous work.
void defer(std::function<void()> work);
/// Ends the launch with an error.
[[noreturn]] void fault(const std::string& message);

/// Barrier `id` of the block opens when `threads` have arrived.
void arrive_at_barrier(int id, int threads, bool wait);
// For all the lanes of the block, or of the cluster, that have not ended.
void barrier();
void cluster_barrier();

int cluster_rank();
/// The dynamic shared memory of a block of the cluster. It starts as NaN, and goes when the block's last lane
/// ends.
std::span<std::byte> dynamic_shared(int rank);

struct Coordinate {
  unsigned x = 0;
};

}  // namespace tenon::model

// For the Python suite.
extern "C" {
/// Reverses the order of clusters, of each one's waves, and of their lanes. Returns the setting before.
[[gnu::visibility("default")]] bool tenon_model_mirror(bool mirrored);
[[gnu::visibility("default")]] int tenon_model_launches();
}

// NOLINTBEGIN(readability-identifier-naming): the names that CUDA and HIP give them
inline tenon::model::Coordinate threadIdx;
inline tenon::model::Coordinate blockIdx;
inline tenon::model::Coordinate blockDim;
inline tenon::model::Coordinate gridDim;
// NOLINTEND(readability-identifier-naming)
