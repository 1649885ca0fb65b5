// The places of a row's k largest logits, for long rows: gpu/sparse/selection.h has the kernel.
//
// A cluster owns a row. Each block adds up the others' counts through distributed shared memory, and so finds
// the same threshold. A row that turns out to be short is left to the first block.
#include "gpu/sparse/selection.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {
namespace {

using ops::TopKeysProblem;

/// Up to so many logits, one block is quicker than the cluster's barriers.
constexpr int kShortRow = 8192;

struct ClusterTeam {
  int blocks, rank;

  TENON_DEVICE void sync() const { blocks > 1 ? cluster_sync() : __syncthreads(); }
  TENON_DEVICE Pack read(const Pack& own, int from) const {
    return blocks > 1 ? load_remote(own, from) : own;
  }
};

__global__ void __launch_bounds__(selection::kThreads, 2)
    top_keys_kernel(const TopKeysProblem problem, const ops::Divisor cluster, const bool aligned) {
  auto& smem = dynamic_smem<selection::Smem>();
  selection::clear_counts(smem);
  const int token = cluster.divide(block_number());
  grid_dependency_wait();
  const ops::KeyRange range = problem.ranges.of(token);
  const ClusterTeam team{range.end - range.begin > kShortRow ? cluster.value : 1,
                         block_number() - token * cluster.value};
  if (team.rank >= team.blocks) return;
  selection::select_row(problem, token, range, aligned, team, smem);
  if (team.blocks > 1) cluster_sync_relaxed();  // The others may still be reading this block's smem.
}

void launch_top(const TopKeysProblem& problem, const ops::Launch& launch) {
  const int cluster = launch.config.cluster;
  launch_kernel(top_keys_kernel,
                {int64_t{problem.tokens} * cluster, selection::kThreads, sizeof(selection::Smem), cluster},
                launch, problem, ops::Divisor(cluster), problem.aligned());
}

ops::Need needs(const TopKeysProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.ranges.limit > kShortRow, "rows of over 8,192 logits")
                       : "a Hopper GPU";
}

constexpr Config kConfigs[] = {{.cluster = 2}, {.cluster = 4}, {.cluster = 8}};
const ops::Entry<TopKeysProblem> kEntry({.name = "hopper.top_keys",
                                         .configs = kConfigs,
                                         .needs = needs,
                                         .cost = selection::cost,
                                         .launch = launch_top});

}  // namespace
}  // namespace tenon::hopper
