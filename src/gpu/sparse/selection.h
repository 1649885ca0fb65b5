// The places of a row's k largest logits, in rising order, with a tie going to the lower place.
//
// A team of blocks owns a row, and each of its waves a contiguous part, which stays in registers if it fits.
// A radix select finds the k-th largest rank: a pass counts the next digit of the ranks that are still
// candidates, in smem. It stops early if all of a digit's are needed. Two more passes count and then list
// each wave's winners. No buffer holds candidates, so the result is exact however the logits crowd, and only
// integers are added, so it is the same on every run.
//
// A Team has its `blocks` and this one's `rank`. All its threads call `total(counts, pass)` for the sum over
// its blocks, and `before(counts)` for that over the earlier ones of what their last threads give.
#pragma once

#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/sparse/problem.h"

namespace tenon::gpu::selection {

using ops::TopKeysProblem;

inline constexpr int kThreads = 512, kWaves = kThreads / kWave;
inline constexpr int kBits = 11, kBins = 1 << kBits, kPasses = 3;
inline constexpr int kStep = 8 * kWave, kHeldSteps = 4;    ///< A wave's logits in one load, and its loads
inline constexpr int kHeld = kWaves * kHeldSteps * kStep;  ///< The logits in a block's registers
static_assert(kBins == 4 * kThreads);

struct Smem {
  union {
    Pack counts[kPasses][kThreads + 1];  ///< The bin past the last counts the ranks that are not candidates.
    std::uint16_t winners[kWaves][kHeldSteps * kStep];  ///< Of a batch, on their way to leave in whole lines
  };
  uint32_t marks[kWaves][2][kWave];
  int64_t wave_sums[kWaves];
  int digit, needed, equals;
};

template <class Team>
class Selection {
 public:
  TENON_DEVICE Selection(const TopKeysProblem& problem, int token, ops::KeyRange range, bool aligned,
                         const Team& team, Smem& smem)
      : row_(problem.logits.row<float>(token)),
        out_(problem.out.row<int>(token)),
        begin_(range.begin),
        aligned_(aligned),
        team_(team),
        smem_(smem),
        needed_(problem.k) {
    const int origin = range.begin / 8 * 8;
    const int share = ceil_div(range.end - origin, team.blocks * kWaves * kStep) * kStep;
    first_ = origin + (team.rank * kWaves + uniform(wave_index())) * share;
    end_ = smaller(first_ + share, range.end);
  }

  /// Afterwards the winners are the ranks above those that the threshold stands for, and needed_ of those.
  TENON_DEVICE void find_threshold() {
    TENON_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int shift = larger(32 - kBits * (pass + 1), 0);
      auto* const counts = reinterpret_cast<int*>(smem_.counts[pass]);
      each_batch(pass == 0, [&](int start) {
        each_step(start, [&](const Eight& ranks, int /*step*/) {
          TENON_UNROLL
          for (const uint32_t rank : ranks)
            atomicAdd(&counts[smaller<uint32_t>((rank - threshold_) >> shift, kBins)], 1);
        });
      });
      __syncthreads();
      choose_digit(pass, static_cast<int>(unknown_ >> shift));
      threshold_ |= static_cast<uint32_t>(smem_.digit) << shift;
      unknown_ = ~(~0U << shift);
      needed_ = smem_.needed;
      if (needed_ == smem_.equals) return;
    }
  }

  TENON_DEVICE void list_winners() {
    Marks marks;
    int64_t own = 0;
    each_batch(false, [&](int start) { own += widened((marks = mark(start)).counts()); });
    const int64_t within = sum_before(own);
    int64_t listed = shuffle(within + team_.before(within + own), 0);
    each_batch(false, [&](int start) {
      if (!is_held()) marks = mark(start);
      const int through = inclusive_scan(marks.counts());
      const int64_t before = listed + widened(through - marks.counts());
      uint32_t unneeded = marks.equal;
      for (int left = needed_ - static_cast<int>(before); left > 0 && unneeded != 0; --left)
        unneeded &= unneeded - 1;
      const int first = place_after(listed);
      std::uint16_t* const staged = smem_.winners[wave_index()];
      int place = place_after(before) - first;
      wave_sync();
      for (uint32_t winners = marks.above | (marks.equal ^ unneeded); winners != 0; winners &= winners - 1)
        staged[place++] = static_cast<std::uint16_t>(32 * lane() + lowest_bit(winners));
      wave_sync();
      listed += widened(shuffle(through, kWave - 1));
      for (int i = lane(); i < place_after(listed) - first; i += kWave)
        out_[first + i] = start - begin_ + staged[i];
    });
  }

 private:
  /// The ranks of a lane's logits. Outside the range they are 0, which is below any logit's.
  using Eight = uint32_t[8];

  /// A bit for each of 32 neighbouring logits that compares so with the threshold.
  struct Marks {
    uint32_t above = 0, equal = 0;

    TENON_DEVICE int counts() const { return __builtin_popcount(above) << 16 | __builtin_popcount(equal); }
  };
  /// The winners among so many above the threshold, in the high half, and equal to it.
  TENON_DEVICE int place_after(int64_t counts) const {
    return static_cast<int>(counts >> 32) + smaller(static_cast<int>(counts), needed_);
  }
  static TENON_DEVICE int64_t widened(int counts) { return int64_t{counts >> 16} << 32 | (counts & 0xffff); }

  /// Lane l gets those of the batch's logits from 32 l. They pass through smem, a byte for each eight.
  TENON_DEVICE Marks mark(int start) const {
    auto& words = smem_.marks[wave_index()];
    wave_sync();
    each_step(start, [&](const Eight& ranks, int step) {
      uint32_t above = 0, at_least = 0;
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) {
        if (ranks[e] > (threshold_ | unknown_)) above |= 1U << e;
        if (ranks[e] >= threshold_) at_least |= 1U << e;
      }
      reinterpret_cast<std::uint8_t*>(words[0])[step * kWave + lane()] = static_cast<std::uint8_t>(above);
      reinterpret_cast<std::uint8_t*>(words[1])[step * kWave + lane()] =
          static_cast<std::uint8_t>(at_least ^ above);
    });
    wave_sync();
    return start + 32 * lane() < end_ ? Marks{words[0][lane()], words[1][lane()]} : Marks{};
  }

  TENON_DEVICE void load_ranks(int start) {
    const auto column = [&](int i) { return start + i * kStep + 8 * lane(); };
    Raw<float> logits[kHeldSteps];
    TENON_UNROLL
    for (int i = 0; i < kHeldSteps; ++i) logits[i] = load(row_ + column(i), end_ - column(i), aligned_);
    TENON_UNROLL
    for (int i = 0; i < kHeldSteps; ++i) {
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) ranks_[i][e] = logits[i].word[e];
      if (start + i * kStep >= end_) continue;
      TENON_UNROLL
      for (uint32_t& rank : ranks_[i]) rank = TopKeysProblem::rank(__builtin_bit_cast(float, rank));
      if (column(i) >= begin_ && column(i) + 8 <= end_) continue;
      TENON_UNROLL
      for (int e = 0; e < 8; ++e)
        ranks_[i][e] = column(i) + e >= begin_ && column(i) + e < end_ ? ranks_[i][e] : 0;
    }
  }

  TENON_DEVICE bool is_held() const { return end_ - first_ <= kHeldSteps * kStep; }

  /// Calls visit(its first column) with each batch of the wave's part in the registers, in order.
  template <class Visit>
  TENON_DEVICE void each_batch(bool first_pass, Visit visit) {
    TENON_NO_UNROLL
    for (int start = first_; start < end_; start += kHeldSteps * kStep) {
      if (first_pass || !is_held()) load_ranks(start);
      visit(start);
    }
  }
  template <class Visit>
  TENON_DEVICE void each_step(int start, Visit visit) const {
    TENON_UNROLL
    for (int step = 0; step < kHeldSteps; ++step) {
      if (start + step * kStep < end_) visit(ranks_[step], step);
    }
  }

  /// The sum over the block's threads before this one. A barrier must lie between two calls.
  template <class Count>
  TENON_DEVICE Count sum_before(Count value) const {
    const Count through = inclusive_scan(value);
    if (lane() == kWave - 1) smem_.wave_sums[wave_index()] = through;
    __syncthreads();
    const Count earlier = lane() < wave_index() ? static_cast<Count>(smem_.wave_sums[lane()]) : 0;
    return through - value + reduce_group(earlier, kWave, [](Count a, Count b) { return a + b; });
  }

  /// Threads own the bins from the highest down. The last digit is short, and ends at `last_bin`.
  TENON_DEVICE void choose_digit(int pass, int last_bin) const {
    const int own = kThreads - 1 - thread_index();
    const Pack four = team_.total(4 * own <= last_bin ? smem_.counts[pass][own] : Pack{}, pass);
    int counts[4];
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) counts[i] = static_cast<int>(four.word[i]);
    int needed = needed_ - sum_before(counts[0] + counts[1] + counts[2] + counts[3]);
    TENON_UNROLL
    for (int i = 3; i >= 0; --i) {
      if (needed > 0 && needed <= counts[i]) {
        smem_.digit = 4 * own + i;
        smem_.needed = needed;
        smem_.equals = counts[i];
      }
      needed -= counts[i];
    }
    __syncthreads();
  }

  const float* const row_;
  int* const out_;
  const int begin_;
  const bool aligned_;
  const Team& team_;
  Smem& smem_;
  int first_, end_;                         ///< The wave's part
  uint32_t threshold_ = 0, unknown_ = ~0U;  ///< Its bits that are known, and the mask of the others
  int needed_;
  Eight ranks_[kHeldSteps] = {};
};

/// A barrier must follow.
TENON_DEVICE void clear_counts(Smem& smem) {
  TENON_UNROLL
  for (auto& counts : smem.counts) counts[thread_index()] = {};
}

template <class Team>
TENON_DEVICE void select_row(const TopKeysProblem& problem, int token, ops::KeyRange range, bool aligned,
                             const Team& team, Smem& smem) {
  if (range.end - range.begin <= problem.k) {
    for (int i = thread_index(); i < problem.k && team.rank == 0; i += kThreads)
      problem.out.row<int>(token)[i] = i < range.end - range.begin ? i : -1;
    return;
  }
  Selection<Team> selection(problem, token, range, aligned, team, smem);
  selection.find_threshold();
  selection.list_winners();
}

/// In microseconds on an H200, for rows as long as they may be, and teams of so many blocks.
inline double cost(const TopKeysProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const double logits = ceil_div(problem.ranges.limit, config.cluster);
  const double blocks = larger(1.0 * problem.tokens * config.cluster / device.sms, 1.0);  // Of each SM
  return blocks * ((config.cluster > 1 ? 2.5 + 0.35 * config.cluster : 1.5) +
                   logits * (logits <= kHeld ? 0.28e-3 : 0.5e-3));
}

}  // namespace tenon::gpu::selection
