// The split-KV combine of the decode kernels.
//
//   out = sum_s exp2(lse_s) o_s / (sum_s exp2(lse_s) + exp(sink))      over a sequence's KV splits s
//
// The partials are laid out as split_kv.h says. A work item is 64 elements of one output row, which a group
// of 16 threads reads from one partial at a time. A team of groups takes an item: enough of them to have all
// the partials of a usual sequence in flight at once. A block keeps to one sequence, so it ends at once if
// that was not split. The order of the sum is fixed.
//
// With kClears, it also gives an LSE of -inf to the rows that were not attended, which saves a launch.
#include <bit>

#include "gpu/attention/lse_merge.h"
#include "gpu/attention/split_kv.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = 16;
constexpr int kGroups = kThreads / kGroup;
constexpr int kBlocksPerSm = 4;  ///< Leaves 64 registers on NVIDIA; a partial in flight takes five.
constexpr int kInFlight = 9;     ///< So a block takes 144 splits at once: one from each SM of an H100

using Acc = Merged<Four, true>;

struct Schedule {
  ops::Divisor team, sequence_blocks, row_items, heads;
};

/// For one block of sequence b. The first sequence takes the tokens before the batch, and the last those
/// after.
TENON_DEVICE void clear_lse(const AttentionProblem& problem, int b) {
  const auto clear = [&](int begin, int end) {
    for (int row = begin * problem.heads + thread_index(); row < end * problem.heads; row += kThreads)
      problem.lse.at(row / problem.heads, row % problem.heads) = -INFINITY;
  };
  const Sequence s = problem.queries_of(b);
  const int end = clamped(problem.cu_seqlens_q[b + 1], 0, problem.tokens);
  if (b == 0) clear(0, s.first_query);
  if (s.queries == 0) clear(s.first_query, end);
  if (b == problem.batch - 1) clear(end, problem.tokens);
}

template <bool kClears>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kBlocksPerSm)
    attention_combine_kernel(const AttentionProblem problem, const Partials partials,
                             const Schedule schedule) {
  __shared__ Acc merged[kGroups][kGroup];
  const int group = thread_index() / kGroup;
  const int place = thread_index() % kGroup;
  const int team = schedule.team.value;
  const int teams = schedule.team.divide(kGroups);
  const int member = group & (team - 1);
  const int b = schedule.sequence_blocks.divide(block_number());
  const int block = block_number() - b * schedule.sequence_blocks.value;
  // With several workers, these are few.
  const auto slot_rows = static_cast<uint32_t>(problem.max_queries * problem.heads);
  grid_dependency_wait();
  if constexpr (kClears) {
    if (block == 0) clear_lse(problem, b);
    if (partials.workers == 1) return;
  }
  const SplitRange range = partials.ranges[b];  // Holds nothing if the sequence has no queries.
  const Sequence s = problem.queries_of(b);
  if (range.count == 1) return;

  const int items = s.queries * problem.heads * schedule.row_items.value;
  for (int first = block * teams; first < items; first += schedule.sequence_blocks.value * teams) {
    const int item = smaller(first + schedule.team.divide(group), items - 1);
    const int row = schedule.row_items.divide(item);
    const int d = 4 * ((item - row * schedule.row_items.value) * kGroup + place);
    Acc acc = Acc::empty();
    for (int split = member; split < range.count && d < partials.width; split += team * kInFlight) {
      const uint32_t own = 2 * (range.first + split) * slot_rows + row;
      const int count = schedule.team.divide(range.count - split + team - 1);
      acc.add<kInFlight>(count, [&](int i) {
        i = smaller(i, count - 1);
        const uint32_t partial = own + (split + i == 0 ? 1 : 2 * i * team) * slot_rows;
        return Acc{*reinterpret_cast<const Four*>(partials.o_accum + (partial * partials.width + d)),
                   partials.lse_accum[partial], 1};
      });
    }
    if (team > 1) {
      __syncthreads();
      merged[group][place] = acc;
      __syncthreads();
      for (int other = 1; other < team && member == 0; other += kInFlight)
        acc.add<kInFlight>(
            team - other, [&](int i) { return merged[group + other + smaller(i, team - other - 1)][place]; });
    }
    if (member > 0 || first + schedule.team.divide(group) >= items) continue;
    const int query = schedule.heads.divide(row);
    const int head = row - query * problem.heads;
    const float factor = finalize_row(problem, s.first_query + query, head, acc.max, acc.sum, d == 0);
    write_four(problem, s.first_query + query, head, d, acc.values, factor);
  }
}

}  // namespace

void attention_combine(const AttentionProblem& problem, const Partials& partials, const ops::Launch& launch) {
  if (partials.workers == 1 && !problem.clears_lse) return;
  const auto wanted = static_cast<unsigned>(ceil_div(partials.workers / problem.batch + 1, kInFlight));
  const int team = smaller(static_cast<int>(std::bit_ceil(wanted)), kGroups);
  const int row_items = ceil_div(partials.width, 4 * kGroup);
  const int64_t groups = int64_t{problem.max_queries} * problem.heads * row_items * team;
  const auto blocks = static_cast<int>(smaller<int64_t>(
      ceil_div(groups, kGroups), larger(kBlocksPerSm * launch.device->sms / problem.batch, 1)));
  launch_kernel(problem.clears_lse ? attention_combine_kernel<true> : attention_combine_kernel<false>,
                {int64_t{blocks} * problem.batch, kThreads}, launch, problem, partials,
                Schedule{ops::Divisor(team), ops::Divisor(blocks), ops::Divisor(row_items),
                         ops::Divisor(problem.heads)});
}

}  // namespace tenon::gpu
