#include "wave_model/scheduler.h"

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <mutex>
#include <vector>

#include "ops/backend.h"

namespace tenon::model {
namespace {

namespace context = boost::context;

struct Lane {
  context::fiber scheduler;
  context::fiber fiber;               ///< Empty once the kernel has returned
  Instruction instruction = nullptr;  ///< Null at a barrier
  void* operands = nullptr;
};

Lane* running = nullptr;

/// Runs a wave until each lane has ended or reached a barrier. Returns whether any is at a barrier.
bool run_wave(std::vector<Lane>& block, int first, int lanes) {
  std::array<void*, 64> operands{};
  while (true) {
    bool waiting = false;
    for (int i = 0; i < lanes; ++i) {
      Lane& lane = block[first + i];
      lane.instruction = nullptr;
      if (!lane.fiber) continue;
      running = &lane;
      threadIdx.x = first + i;
      lane.fiber = std::move(lane.fiber).resume();
      waiting = waiting || lane.fiber;
    }
    const Instruction instruction = block[first].instruction;
    for (int i = 0; i < lanes; ++i) {
      if (block[first + i].instruction != instruction) {
        throw ops::Error{StatusCode::DeviceError,
                         "threads " + std::to_string(first) + " and " + std::to_string(first + i) +
                             " of block " + std::to_string(blockIdx.x) + " diverge at a wave instruction"};
      }
      operands[i] = block[first + i].operands;
    }
    if (instruction == nullptr) return waiting;
    instruction(operands.data(), lanes);
  }
}

}  // namespace

void execute(Instruction instruction, void* operands) {
  Lane& lane = *running;
  lane.instruction = instruction;
  lane.operands = operands;
  lane.scheduler = std::move(lane.scheduler).resume();
}

void barrier() { execute(nullptr, nullptr); }

void run_grid(std::int64_t blocks, int threads, int wave, const std::function<void()>& kernel) {
  if (blocks < 1 || threads < 1 || threads > 1024 || threads % wave != 0) {
    throw ops::Error{StatusCode::DeviceError, "a launch needs a block, of up to 1024 threads in whole waves"};
  }
  static std::mutex one_grid_at_a_time;  // Shared memory is static storage.
  const std::scoped_lock lock(one_grid_at_a_time);
  static context::pooled_fixedsize_stack stacks(65536 + 192);  // An odd size spreads them over the cache.
  blockDim.x = threads;
  const int waves = threads / wave;
  std::vector<Lane> block(threads);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (Lane& lane : block) {
      lane.fiber = context::fiber(std::allocator_arg, stacks, [&](context::fiber&& scheduler) {
        lane.scheduler = std::move(scheduler);
        kernel();
        return std::move(lane.scheduler);
      });
    }
    for (bool waiting = true; waiting;) {
      waiting = false;
      for (int turn = 0; turn < waves; ++turn) {
        const int index = blockIdx.x % 2 == 0 ? turn : waves - 1 - turn;
        waiting = run_wave(block, index * wave, wave) || waiting;
      }
    }
  }
}

}  // namespace tenon::model
