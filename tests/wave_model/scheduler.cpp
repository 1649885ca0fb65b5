#include "wave_model/scheduler.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "core/backend.h"

// The bounds of the kernels' `__shared__` variables, in a module that is linked with shared_memory.ld.
extern "C" [[gnu::weak]] std::byte tenon_shared_begin[], tenon_shared_end[];

namespace tenon::model {
namespace {

namespace context = boost::context;

constexpr int kMaxCluster = 8;
constexpr int kMaxShared = 227 * 1024;

/// A barrier that can be used again.
struct Gate {
  int arrived = 0;
  int openings = 0;

  void open_if(int expected) {
    if (arrived == 0 || arrived < expected) return;
    arrived = 0;
    ++openings;
  }
};

struct Lane {
  context::fiber scheduler;
  context::fiber fiber;  ///< Empty once the kernel has returned
  Instruction instruction = nullptr;
  void* operands = nullptr;
  const std::function<bool()>* ready = nullptr;
};

struct Block {
  int live = 0;
  std::array<Gate, 16> gates;
};

class Cluster {
 public:
  Cluster(const Shape& shape, std::int64_t first_block, const std::function<void()>& kernel)
      : shape(shape), live(shape.cluster * shape.threads), first_block_(first_block), lanes_(live) {
    static context::pooled_fixedsize_stack stacks(65536 + 192);  // An odd size spreads them over the cache.
    for (int i = 0; i < shape.cluster; ++i) blocks[i].live = shape.threads;
    for (Lane& lane : lanes_) {
      lane.fiber = context::fiber(std::allocator_arg, stacks, [&](context::fiber&& scheduler) {
        lane.scheduler = std::move(scheduler);
        try {
          kernel();
        } catch (const ops::Error& error) {
          error_ = error;
        }
        return std::move(lane.scheduler);
      });
    }
  }

  void run(bool backward, bool lanes_backward) {
    const int waves = live / shape.wave;
    while (live > 0) {
      bool moved = false;
      for (int turn = 0; turn < waves; ++turn) {
        while (step((backward ? waves - 1 - turn : turn) * shape.wave, lanes_backward)) moved = true;
      }
      if (moved) continue;
      if (deferred.empty()) fault(std::to_string(live) + " lanes hang, or diverge at a wave instruction");
      deferred.front()();
      deferred.pop_front();
    }
    if (!deferred.empty()) fault("a block ended with copies in flight");
  }

  const Shape& shape;
  int live;
  Gate gate;
  std::array<Block, kMaxCluster> blocks;
  std::deque<std::function<void()>> deferred;
  Lane* running = nullptr;
  int rank = 0;

 private:
  /// Runs each lane of a wave that can move, then their instruction if all are at one. Returns whether any
  /// moved.
  bool step(int first, bool backward) {
    const std::span wave(&lanes_[first], shape.wave);
    rank = first / shape.threads;
    blockIdx.x = first_block_ + rank;
    bool moved = false;
    for (int turn = 0; turn < shape.wave; ++turn) {
      const int i = backward ? shape.wave - 1 - turn : turn;
      Lane& lane = wave[i];
      if (!lane.fiber || lane.instruction != nullptr || (lane.ready != nullptr && !(*lane.ready)())) continue;
      running = &lane;
      threadIdx.x = first % shape.threads + i;
      lane.fiber = std::move(lane.fiber).resume();
      if (error_) throw ops::Error(*error_);
      if (!lane.fiber) {
        blocks[rank].gates[0].open_if(--blocks[rank].live);
        gate.open_if(--live);
      }
      moved = true;
    }
    const Instruction instruction = wave[0].instruction;
    const auto elsewhere = [&](const Lane& lane) { return lane.instruction != instruction; };
    if (instruction == nullptr || std::ranges::any_of(wave, elsewhere)) return moved;
    std::array<void*, 64> operands{};
    for (int i = 0; i < shape.wave; ++i) {
      operands[i] = wave[i].operands;
      wave[i].instruction = nullptr;
    }
    instruction(operands.data(), shape.wave);
    return true;
  }

  std::int64_t first_block_;
  std::vector<Lane> lanes_;
  std::optional<ops::Error> error_;
};

std::atomic<bool> mirror = false;
std::atomic<int> launches = 0;
Cluster* current = nullptr;
alignas(1024) std::array<std::array<std::byte, kMaxShared>, kMaxCluster> shared_memory;

void park(Lane& lane) { lane.scheduler = std::move(lane.scheduler).resume(); }

void pass(Gate& gate, int expected, bool wait) {
  const int before = gate.openings;
  ++gate.arrived;
  gate.open_if(expected);
  if (wait) wait_until([&] { return gate.openings != before; });
}

}  // namespace

void execute(Instruction instruction, void* operands) {
  Lane& lane = *current->running;
  lane.instruction = instruction;
  lane.operands = operands;
  park(lane);
}

void wait_until(const std::function<bool()>& ready) {
  Lane& lane = *current->running;
  lane.ready = &ready;
  park(lane);
  lane.ready = nullptr;
}

void defer(std::function<void()> work) { current->deferred.push_back(std::move(work)); }

void fault(const std::string& message) {
  throw ops::Error{StatusCode::DeviceError, "near block " + std::to_string(blockIdx.x) + ", " + message};
}

void arrive_at_barrier(int id, int threads, bool wait) {
  pass(current->blocks[current->rank].gates.at(id), threads, wait);
}

void barrier() { arrive_at_barrier(0, current->blocks[current->rank].live, true); }

void cluster_barrier() { pass(current->gate, current->live, true); }

int cluster_rank() { return current->rank; }

std::span<std::byte> dynamic_shared(int rank) {
  if (rank >= kMaxCluster || current->blocks[rank].live == 0) {
    fault("the shared memory of a block that is not running was used");
  }
  return std::span(shared_memory[rank]).first(current->shape.dynamic_shared_bytes);
}

void run_grid(const Shape& shape, const std::function<void()>& kernel) {
  if (shape.blocks < 1 || shape.threads < 1 || shape.threads > 1024 || shape.threads % shape.wave != 0 ||
      shape.cluster > kMaxCluster || shape.blocks % shape.cluster != 0 ||
      shape.dynamic_shared_bytes > kMaxShared) {
    fault("the launch has a shape that no GPU takes");
  }
  static std::mutex one_grid_at_a_time;  // Shared memory is static storage.
  const std::scoped_lock lock(one_grid_at_a_time);
  gridDim.x = shape.blocks;
  blockDim.x = shape.threads;
  ++launches;
  // Or a second run would find there just what a missing barrier keeps it from waiting for.
  std::fill(+tenon_shared_begin, +tenon_shared_end, std::byte{0xff});
  const bool mirrored = mirror;
  const std::int64_t clusters = shape.blocks / shape.cluster;
  for (std::int64_t turn = 0; turn < clusters; ++turn) {
    const std::int64_t index = mirrored ? clusters - 1 - turn : turn;
    Cluster cluster(shape, index * shape.cluster, kernel);
    current = &cluster;
    for (int rank = 0; rank < shape.cluster; ++rank) std::ranges::fill(dynamic_shared(rank), std::byte{0xff});
    cluster.run((index % 2 != 0) != mirrored, mirrored);
    current = nullptr;
  }
}

}  // namespace tenon::model

bool tenon_model_mirror(bool mirrored) { return tenon::model::mirror.exchange(mirrored); }

int tenon_model_launches() { return tenon::model::launches; }
