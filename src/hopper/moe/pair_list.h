// A block's own list of which pairs (token, column) each expert has, for a launch with no sort before it.
//
// The block keeps each pair's expert in smem, counts them, and cuts each expert's pairs into groups of up to
// kRows. A group's pairs are found when they are wanted, in rising order, so all blocks agree on them.
#pragma once

#include "gpu/common/teams.h"
#include "hopper/ptx/ptx.h"
#include "ops/routing/problem.h"

namespace tenon::hopper {

inline constexpr int kMostListedPairs = 4096;

/// It lives in smem. Each of a block's kThreads threads has one expert.
template <int kRows, int kThreads>
class PairList {
 public:
  struct alignas(8) Group {
    std::int16_t expert, local_expert;
    std::int16_t first, rows;  ///< Among the expert's pairs
  };

  /// For the whole block. A barrier must come before `build`.
  TENON_DEVICE void clear() { counts_[thread_index()] = 0; }

  /// For the whole block. Returns the number of groups.
  TENON_DEVICE int build(const ops::Choices& choices, ops::Divisor top_k) {
    const int expert = thread_index();
    const bool masked_in =
        expert < choices.experts && (choices.expert_mask == nullptr || choices.expert_mask[expert] != 0);
    count(choices, top_k);
    const int local = choices.expert_mask == nullptr
                          ? expert
                          : block_scan<kThreads>(masked_in ? 1 : 0, wave_sums_[0]).before;
    const int pairs = counts_[expert] *= masked_in && local < choices.local_experts ? 1 : 0;
    const Scanned groups = block_scan<kThreads>(ceil_div(pairs, kRows), wave_sums_[1]);
    TENON_NO_UNROLL
    for (int first = 0; first < pairs; first += kRows) {
      groups_[groups.before + first / kRows] = {narrow(expert), narrow(local), narrow(first),
                                                narrow(smaller(pairs - first, kRows))};
    }
    __syncthreads();
    return uniform(groups.total);
  }

  TENON_DEVICE Group operator[](int index) const { return groups_[index]; }
  TENON_DEVICE bool is_whole(Group group) const { return group.rows == counts_[group.expert]; }
  TENON_DEVICE bool keeps(int pair) const { return experts_[pair] >= 0 && counts_[experts_[pair]] > 0; }

  /// For a warp: some lane calls visit(row, pair) for each of the group's rows. A lane looks through a run of
  /// neighbouring pairs at a time.
  template <class Visit>
  TENON_DEVICE void find(Group group, int pairs, Visit visit) const {
    constexpr int kLongestRun = 30;  // Runs of 32 would all start in two banks.
    const int run = smaller(ceil_div(pairs, kWave), kLongestRun);
    TENON_NO_UNROLL
    for (int first = lane() * run, rows = -group.first; rows < group.rows; first += kWave * run) {
      uint32_t hits = 0;
      TENON_UNROLL_BY(6)
      for (int i = 0; i < run; ++i)
        hits |= (first + i < pairs && experts_[first + i] == group.expert ? 1U : 0U) << i;
      const int through = inclusive_scan(__builtin_popcount(hits));
      for (int row = rows + through - __builtin_popcount(hits); hits != 0; hits &= hits - 1, ++row) {
        if (row >= 0 && row < group.rows) visit(row, first + lowest_bit(hits));
      }
      rows += shuffle(through, kWave - 1);
    }
  }

 private:
  static TENON_DEVICE std::int16_t narrow(int value) { return static_cast<std::int16_t>(value); }

  TENON_DEVICE void count(const ops::Choices& choices, ops::Divisor top_k) {
    constexpr int kInFlight = 2;
    const int live = choices.live();
    TENON_NO_UNROLL
    for (int first = thread_index(); first < choices.pairs(); first += kInFlight * kThreads) {
      int experts[kInFlight];
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = first + i * kThreads, token = top_k.divide(pair);
        experts[i] = token < live ? choices.id(token, pair - token * top_k.value) : -1;
      }
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < choices.pairs()) experts_[first + i * kThreads] = narrow(experts[i]);
        if (experts[i] >= 0) atomicAdd(&counts_[experts[i]], 1);
      }
    }
    __syncthreads();
  }

  Group groups_[kThreads + kMostListedPairs / kRows];
  int counts_[kThreads];                    ///< In the end, 0 for an expert that is not local
  std::int16_t experts_[kMostListedPairs];  ///< -1 for none
  int wave_sums_[2][kThreads / kWave];
};

}  // namespace tenon::hopper
