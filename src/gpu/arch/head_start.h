// Lets a kernel in a captured graph start on its work while the kernels before it still run.
//
// Before its grid dependency wait, a kernel may read only what no running kernel writes. On a stream, the
// kernel before it could be anybody's. But a capture shows each node's predecessor, and if that is Tenon's
// last launch, two things are known: what it writes, and that it releases its successor only once all earlier
// kernels have ended. So a product can load its weights at once, and memory does not idle between launches.
//
// A short kernel, such as a norm, takes less time than that release and the launch after it. So its successor
// may rewrite its node, to be released as soon as it has started. Only Tenon's kernels ask for that.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/backend.h"

namespace tenon::gpu {

/// What a stream's next launch will follow in a capture. The handle is null unless that is a single node.
struct GraphNode {
  std::uint64_t capture = 0;
  void* handle = nullptr;
};

/// A thread's last captured launch. The queries are for the next one, which will follow `predecessor`.
class LastLaunch {
 public:
  /// `release_early` rewrites the node, and is empty unless its kernel is short.
  void record(GraphNode predecessor, GraphNode node, std::span<const ops::Extent> written,
              std::function<void()> release_early) {
    release_early_ = is(predecessor) ? std::move(release_early) : nullptr;
    earlier_ = std::exchange(running_, {written.begin(), written.end()});
    node_ = node;
  }

  void release_early(GraphNode predecessor) {
    if (!is(predecessor) || !release_early_) return;
    std::exchange(release_early_, nullptr)();
    running_.insert(running_.end(), earlier_.begin(), earlier_.end());
  }

  /// Whether it may read `data` before its wait. A later release could make that untrue, so there is none.
  bool settles(GraphNode predecessor, ops::Extent data) {
    release_early_ = nullptr;
    return is(predecessor) &&
           std::ranges::none_of(running_, [&](ops::Extent own) { return own.meets(data); });
  }

 private:
  bool is(GraphNode node) const {
    return node.handle != nullptr && node.handle == node_.handle && node.capture == node_.capture;
  }

  GraphNode node_;
  /// What is written by the kernels that may still run when its successor starts, and when it starts itself
  std::vector<ops::Extent> running_, earlier_;
  std::function<void()> release_early_;
};

}  // namespace tenon::gpu
