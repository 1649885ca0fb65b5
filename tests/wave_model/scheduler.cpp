#include "wave_model/scheduler.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/backend.h"
#include "wave_model/fiber.h"

// The bounds of the kernels' `__shared__` variables, in a module that is linked with shared_memory.ld.
extern "C" [[gnu::weak]] std::byte tenon_shared_begin[], tenon_shared_end[];

namespace tenon::model {
namespace {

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
  Fiber fiber;
  bool ended = false;
  Instruction instruction = nullptr;
  const std::function<bool()>* ready = nullptr;
};

/// The stack of a cluster's lane. The next cluster gets the same one.
std::span<std::byte> stack(int lane) {
  constexpr std::size_t kBytes = 65536 + 192;  // An odd size spreads them over the cache.
  static std::array<std::unique_ptr<std::byte[]>, kMaxCluster * kMaxThreads> stacks;
  if (!stacks[lane]) stacks[lane] = std::make_unique_for_overwrite<std::byte[]>(kBytes);
  return {stacks[lane].get(), kBytes};
}

struct Block {
  int live = 0;
  std::array<Gate, 16> gates;
};

class Cluster;
Cluster* current = nullptr;

class Cluster {
 public:
  Cluster(const Shape& shape, std::int64_t first_block, const std::function<void()>& kernel)
      : shape(shape),
        live(shape.cluster * shape.threads),
        first_block_(first_block),
        kernel_(kernel),
        lanes_(live),
        operands_(live) {
    for (int i = 0; i < shape.cluster; ++i) blocks[i].live = shape.threads;
    for (int i = 0; i < live; ++i) lanes_[i].fiber.start<run_lane>(stack(i));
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

  // These two are called by the running lane.

  void execute(Instruction instruction, void* operands) {
    lanes_[running_].instruction = instruction;
    operands_[running_] = operands;
    hand_over(lanes_[running_].fiber);
  }

  void wait_until(const std::function<bool()>& ready) {
    Lane& lane = lanes_[running_];
    lane.ready = &ready;
    hand_over(lane.fiber);
    lane.ready = nullptr;
  }

  const Shape& shape;
  int live;
  Gate gate;
  std::array<Block, kMaxCluster> blocks;
  std::deque<std::function<void()>> deferred;
  int rank = 0;

 private:
  static void run_lane() {
    Cluster& cluster = *current;
    Lane& lane = cluster.lanes_[cluster.running_];
    try {
      cluster.kernel_();
    } catch (const ops::Error& error) {
      cluster.error_ = error;
    }
    if (cluster.error_) lane.fiber.switch_to(cluster.scheduler_);
    lane.ended = true;
    Block& block = cluster.blocks[cluster.rank];
    block.gates[0].open_if(--block.live);
    cluster.gate.open_if(--cluster.live);
    cluster.hand_over(lane.fiber);
  }

  /// Moves on to the wave's next lane that can move. Returns false if there is none.
  bool advance() {
    for (int i = running_ + direction_; i != end_; i += direction_) {
      const Lane& lane = lanes_[i];
      if (lane.ended || lane.instruction != nullptr || (lane.ready != nullptr && !(*lane.ready)())) continue;
      running_ = i;
      threadIdx.x = i - rank * shape.threads;
      return true;
    }
    return false;
  }

  void hand_over(Fiber& from) { from.switch_to(advance() ? lanes_[running_].fiber : scheduler_); }

  /// Runs each lane of a wave that can move, then their instruction if all are at one. Returns whether any
  /// moved.
  bool step(int first, bool backward) {
    rank = first / shape.threads;
    blockIdx.x = first_block_ + rank;
    running_ = first - 1;
    end_ = first + shape.wave;
    direction_ = backward ? -1 : 1;
    if (backward) std::swap(running_, end_);
    if (!advance()) return false;
    scheduler_.switch_to(lanes_[running_].fiber);
    if (error_) throw ops::Error(*error_);

    const std::span wave(&lanes_[first], shape.wave);
    const Instruction instruction = wave[0].instruction;
    const auto elsewhere = [&](const Lane& lane) { return lane.instruction != instruction; };
    if (instruction == nullptr || std::ranges::any_of(wave, elsewhere)) return true;
    for (Lane& lane : wave) lane.instruction = nullptr;
    instruction(&operands_[first], shape.wave);
    return true;
  }

  std::int64_t first_block_;
  const std::function<void()>& kernel_;
  std::vector<Lane> lanes_;
  std::vector<void*> operands_;
  Fiber scheduler_;
  int running_ = 0, end_ = 0, direction_ = 1;  ///< The walk through a wave's lanes
  std::optional<ops::Error> error_;
};

std::atomic<bool> mirror = false;
std::atomic<int> launches = 0;
alignas(1024) std::array<std::array<std::byte, kMaxShared>, kMaxCluster> shared_memory;

void pass(Gate& gate, int expected, bool wait) {
  const int before = gate.openings;
  ++gate.arrived;
  gate.open_if(expected);
  if (wait) wait_until([&] { return gate.openings != before; });
}

}  // namespace

void execute(Instruction instruction, void* operands) { current->execute(instruction, operands); }

void wait_until(const std::function<bool()>& ready) { current->wait_until(ready); }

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
  if (shape.blocks < 1 || shape.threads < 1 || shape.threads > kMaxThreads ||
      shape.threads % shape.wave != 0 || shape.cluster > kMaxCluster || shape.blocks % shape.cluster != 0 ||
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
