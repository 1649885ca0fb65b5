// The places of a row's k largest logits, for long rows: gpu/sparse/selection.h has the kernel.
//
// A cluster owns a row. Each block adds its counts to the totals of all, through distributed shared memory,
// so they find the same threshold. Few counts are not zero. A row that turns out to be short is left to the
// first.
#include "gpu/sparse/selection.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {
namespace {

using ops::TopKeysProblem;

/// Up to so many logits, one block is quicker than the cluster's barriers.
constexpr int kShortRow = selection::kHeld;

struct Smem {
  selection::Smem own;
  Pack totals[selection::kPasses][selection::kThreads];
  Words<2> before;
};

struct ClusterTeam {
  int blocks, rank;
  Smem& smem;

  TENON_DEVICE Pack total(const Pack& own, int pass) const {
    if (blocks == 1) return own;
    Pack& sum = smem.totals[pass][thread_index()];
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      TENON_NO_UNROLL
      for (int to = 0; to < blocks && own.word[i] != 0; ++to) add_remote(sum.word[i], own.word[i], to);
    }
    cluster_sync();
    return sum;
  }
  TENON_DEVICE int64_t before(int64_t own) const {
    if (blocks == 1) return 0;
    const auto halves = __builtin_bit_cast(Words<2>, shuffle(own, kWave - 1));
    if (const int to = lane() / 2; wave_index() == selection::kWaves - 1 && to > rank && to < blocks)
      add_remote(smem.before.word[lane() % 2], select(lane() % 2 == 0, halves.word[0], halves.word[1]), to);
    cluster_sync();
    return __builtin_bit_cast(int64_t, smem.before);
  }
};

__global__ void __launch_bounds__(selection::kThreads, 2)
    top_keys_kernel(const TopKeysProblem problem, const ops::Divisor cluster, const bool aligned) {
  auto& smem = dynamic_smem<Smem>();
  selection::clear_counts(smem.own);
  TENON_UNROLL
  for (auto& totals : smem.totals) totals[thread_index()] = {};
  if (thread_index() == 0) smem.before = {};
  cluster_sync();
  const int token = cluster.divide(block_number());
  grid_dependency_wait();
  const ops::KeyRange range = problem.ranges.of(token);
  const ClusterTeam team{range.end - range.begin > kShortRow ? cluster.value : 1,
                         block_number() - token * cluster.value, smem};
  if (team.rank < team.blocks) selection::select_row(problem, token, range, aligned, team, smem.own);
}

void launch_top(const TopKeysProblem& problem, const ops::Launch& launch) {
  const int cluster = launch.config.cluster;
  launch_kernel(top_keys_kernel,
                {int64_t{problem.tokens} * cluster, selection::kThreads, sizeof(Smem), cluster}, launch,
                problem, ops::Divisor(cluster), problem.aligned());
}

ops::Need needs(const TopKeysProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.ranges.limit > kShortRow, "rows of over 16,384 logits")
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
