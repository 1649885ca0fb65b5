// The counters that a GPU back end keeps for one device (Context::kept_counters).
//
// Kernels leave counters at zero, so launches that run one after another share them, with no memset between.
// A stream has one slice. Graphs that were captured on one stream may be replayed at once on several, so each
// stream of each capture has its own, which comes back when the graph is destroyed.
//
// The memory is not the caller's allocator's. PyTorch's may be filling a graph's private pool, even outside
// a capture, and then reports a block that stays alive; vLLM's discards its pools' contents to sleep.
#pragma once

#include <bit>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "core/backend.h"

namespace tenon::gpu {

/// Names launches that run one after another.
struct LaunchOrder {
  std::optional<std::uint64_t> capture;
  std::uint64_t stream = 0;
  auto operator<=>(const LaunchOrder&) const = default;
};

/// `Runtime` has three functions, which may all be called during a capture:
///   order_of(stream)                  its LaunchOrder, or none if that is not known
///   allocate_zeros(bytes)             memory that is zero on return, and is never freed; null if there is
///   none after_graph(stream, function)     calls it, on any thread, once the graph being captured can run no
///   more
template <class Runtime>
class CounterPool {
 public:
  static constexpr std::size_t kSlabBytes = 2 << 20;  ///< The driver's granularity
  static constexpr int kMaxSlabs = 32;                ///< Streams are never seen to end, so there is a limit.

  /// At least `count`, or none.
  std::span<int> find(int count, void* stream) {
    const std::optional<LaunchOrder> order = Runtime::order_of(stream);
    if (!order) return {};
    const std::scoped_lock lock(mutex_);
    const auto held = held_.find(*order);
    if (held != held_.end() && std::ssize(held->second) >= count) return held->second;

    // An engine captures thousands of graphs, so those get what they need, in whole cache lines.
    const std::span<int> slice =
        take(order->capture ? std::bit_ceil<unsigned>(ops::larger(count, 32)) : kMaxCounters);
    if (slice.empty()) return {};
    if (order->capture) {
      Runtime::after_graph(stream, [this, ended = std::pair(*order, slice)] {
        const std::scoped_lock ended_lock(ended_mutex_);
        ended_.push_back(ended);
      });
    }
    return held_[*order] = slice;
  }

 private:
  std::span<int> take(std::size_t size) {
    reclaim();
    if (const auto spare = spare_.extract(size)) return {spare.mapped(), size};
    if (slab_.size() < size) {
      void* const memory = slabs_ < kMaxSlabs ? Runtime::allocate_zeros(kSlabBytes) : nullptr;
      if (memory == nullptr) return {};
      slab_ = {static_cast<int*>(memory), kSlabBytes / sizeof(int)};
      ++slabs_;
    }
    return std::exchange(slab_, slab_.subspan(size)).first(size);
  }

  void reclaim() {
    const std::scoped_lock lock(ended_mutex_);
    for (const auto& [order, slice] : ended_) {
      held_.erase(order);
      spare_.emplace(slice.size(), slice.data());
    }
    ended_.clear();
  }

  std::mutex mutex_;
  std::map<LaunchOrder, std::span<int>> held_;
  std::multimap<std::size_t, int*> spare_;  ///< By size
  std::span<int> slab_;                     ///< What is left of the latest
  int slabs_ = 0;

  std::mutex ended_mutex_;  ///< The driver's own thread takes it, so it is never held over a driver call.
  std::vector<std::pair<LaunchOrder, std::span<int>>> ended_;
};

/// The launch's device must be current.
template <class Runtime>
std::span<int> pooled_counters(int count, const ops::Launch& launch, std::size_t devices) {
  static auto* const pools = new CounterPool<Runtime>[devices];  // Never destroyed: graphs may end later.
  return pools[launch.device_index].find(count, launch.stream);
}

}  // namespace tenon::gpu
