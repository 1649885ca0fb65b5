// head_start.h, through the CUDA runtime's stream capture.
#pragma once

#include <optional>

#include "gpu/arch/cuda/check.h"
#include "gpu/arch/head_start.h"
#include "gpu/arch/types.h"

// CUDA 13 has one more parameter before a count of edges. A query without it may fail on a programmatic edge.
#if CUDART_VERSION >= 13000
#define TENON_EDGE_COUNT(count) nullptr, count
#else
#define TENON_EDGE_COUNT(count) count
#endif

namespace tenon::gpu {

inline thread_local LastLaunch last_launch;

/// None unless the stream is being captured, on a card that overlaps launches.
inline std::optional<GraphNode> last_node(const ops::Launch& launch) {
  if (!launch.device->overlaps) return {};
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  const cudaGraphNode_t* nodes = nullptr;
  std::size_t count = 0;
  const bool known = succeeds(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(launch.stream), &status,
                                                       &capture, nullptr, &nodes, TENON_EDGE_COUNT(&count)));
  if (!known || status != cudaStreamCaptureStatusActive) return {};
  return GraphNode{capture, count == 1 ? nodes[0] : nullptr};
}

/// For the next launch, if it follows a short kernel.
inline void release_early(const ops::Launch& launch) {
  const std::optional<GraphNode> predecessor = last_node(launch);
  if (!predecessor || predecessor->handle == nullptr) return;
  std::size_t forked = 0;  // Successors on other streams, which would be released too
  const bool known = succeeds(cudaGraphNodeGetDependentNodes(
      static_cast<cudaGraphNode_t>(predecessor->handle), nullptr, TENON_EDGE_COUNT(&forked)));
  if (known && forked == 0) last_launch.release_early(*predecessor);
}

/// Whether the next launch may read `weight` before its grid dependency wait.
inline bool has_head_start(const ops::Launch& launch, ops::Extent weight) {
  const std::optional<GraphNode> predecessor = last_node(launch);
  return predecessor && last_launch.settles(*predecessor, weight);
}

template <class... Others>
void set_early(cudaGraphNode_t node, Release release, Others... others) {
  cudaKernelNodeParams params{};
  check(cudaGraphKernelNodeGetParams(node, &params));
  release.early = true;
  void* arguments[] = {&release, &others...};
  params.kernelParams = arguments;
  check(cudaGraphKernelNodeSetParams(node, &params));
}

/// After a kernel has been captured with these arguments.
template <class First, class... Others>
void record_launch(GraphNode predecessor, const ops::Launch& launch, const First& first,
                   const Others&... others) {
  const GraphNode node = last_node(launch).value_or(GraphNode{});
  std::function<void()> rewrite;
  if constexpr (std::is_same_v<First, Release>)
    rewrite = [=] { set_early(static_cast<cudaGraphNode_t>(node.handle), first, others...); };
  last_launch.record(predecessor, node, launch.written, std::move(rewrite));
}

}  // namespace tenon::gpu
