// The places of a row's k largest logits, in rising order, with a tie going to the lower place.
//
// A block owns a row, and each of its waves a contiguous part. A radix select finds the k-th largest rank: a
// pass counts the next digit of the ranks that are still candidates, in smem. It stops early if all of a
// digit's are needed. Two more passes count and then list each wave's winners. No buffer holds candidates, so
// the result is exact however the logits crowd, and only integers are added, so it is the same on every run.
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/sparse/problem.h"

namespace tenon::gpu {
namespace {

using ops::TopKeysProblem;

constexpr int kThreads = 512, kWaves = kThreads / kWave;
constexpr int kBits = 11, kBins = 1 << kBits, kOwnBins = kBins / kThreads;
constexpr int kStep = 8 * kWave, kInFlight = 4;  ///< A wave's logits in one load, and its loads

struct Smem {
  int counts[kBins];
  int64_t wave_sums[kWaves];
  int digit, needed, equals;
};

class Selection {
 public:
  TENON_DEVICE Selection(const TopKeysProblem& problem, bool aligned, Smem& smem)
      : problem_(problem),
        range_(problem.ranges.of(block_number())),
        aligned_(aligned),
        smem_(smem),
        needed_(problem.k) {
    const int origin = range_.begin / 8 * 8, share = ceil_div(range_.end - origin, kWaves * kStep) * kStep;
    first_ = origin + wave_index() * share;
    end_ = smaller(first_ + share, range_.end);
  }

  /// Afterwards the winners are the ranks above the threshold in their known bits, and needed_ of its equals.
  TENON_DEVICE void find_threshold() {
    TENON_NO_UNROLL
    for (int pass = 0; pass < 3; ++pass) {
      const int shift = larger(32 - kBits * (pass + 1), 0);
      for (int bin = thread_index(); bin < kBins; bin += kThreads) smem_.counts[bin] = 0;
      __syncthreads();
      each_eight([&](const Eight& eight, int /*first*/) {
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) {
          if ((eight.equal >> e & 1) != 0) atomicAdd(&smem_.counts[eight.ranks[e] >> shift & (kBins - 1)], 1);
        }
      });
      __syncthreads();
      choose_digit();
      threshold_ |= static_cast<uint32_t>(smem_.digit) << shift;
      known_ = ~0U << shift;
      needed_ = smem_.needed;
      if (needed_ == smem_.equals) return;
    }
  }

  TENON_DEVICE void list_winners() const {
    int64_t own = 0;
    each_eight([&](const Eight& eight, int /*first*/) { own += eight.counts(); });
    int64_t listed = shuffle(sum_before(own), 0);
    int* const out = problem_.out.row<int>(block_index());
    each_eight([&](const Eight& eight, int first) {
      const int64_t through = inclusive_scan(eight.counts()), before = listed + through - eight.counts();
      listed += shuffle(through, kWave - 1);
      auto equals = static_cast<int>(before);
      int place = static_cast<int>(before >> 32) + smaller(equals, needed_);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) {
        const bool equal = (eight.equal >> e & 1) != 0;
        if ((eight.above >> e & 1) != 0 || (equal && equals < needed_))
          out[place++] = first + e - range_.begin;
        equals += equal ? 1 : 0;
      }
    });
  }

 private:
  /// A lane's logits, with a bit for each that is within the range and compares so with the threshold.
  struct Eight {
    uint32_t ranks[8];
    uint32_t above = 0, equal = 0;

    TENON_DEVICE int64_t counts() const {
      return int64_t{__builtin_popcount(above)} << 32 | __builtin_popcount(equal);
    }
  };

  /// Calls visit(eight, the column of its first) through the wave's part, in order.
  template <class Visit>
  TENON_DEVICE void each_eight(Visit visit) const {
    const float* const row = problem_.logits.row<float>(block_index());
    TENON_NO_UNROLL
    for (int start = first_; start < end_; start += kInFlight * kStep) {
      const auto column = [&](int i) { return start + i * kStep + 8 * lane(); };
      Raw<float> logits[kInFlight];
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) logits[i] = load(row + column(i), end_ - column(i), aligned_);
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (start + i * kStep >= end_) break;
        Eight eight;
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) {
          const bool live = column(i) + e >= range_.begin && column(i) + e < end_;
          eight.ranks[e] = TopKeysProblem::rank(element<float>(logits[i], e));
          eight.above |= live && (eight.ranks[e] & known_) > threshold_ ? 1U << e : 0;
          eight.equal |= live && (eight.ranks[e] & known_) == threshold_ ? 1U << e : 0;
        }
        visit(eight, column(i));
      }
    }
  }

  /// The sum over the threads before this one. A barrier must lie between two calls.
  TENON_DEVICE int64_t sum_before(int64_t value) const {
    const int64_t through = inclusive_scan(value);
    if (lane() == kWave - 1) smem_.wave_sums[wave_index()] = through;
    __syncthreads();
    int64_t sum = through - value;
    for (int wave = 0; wave < wave_index(); ++wave) sum += smem_.wave_sums[wave];
    return sum;
  }

  /// Threads own the bins from the highest down.
  TENON_DEVICE void choose_digit() const {
    const int highest = kBins - 1 - kOwnBins * thread_index();
    int counts[kOwnBins], own = 0;
    TENON_UNROLL
    for (int i = 0; i < kOwnBins; ++i) own += counts[i] = smem_.counts[highest - i];
    int needed = needed_ - static_cast<int>(sum_before(own));
    TENON_UNROLL
    for (int i = 0; i < kOwnBins; ++i) {
      if (needed > 0 && needed <= counts[i]) {
        smem_.digit = highest - i;
        smem_.needed = needed;
        smem_.equals = counts[i];
      }
      needed -= counts[i];
    }
    __syncthreads();
  }

  const TopKeysProblem& problem_;
  const ops::KeyRange range_;
  const bool aligned_;
  Smem& smem_;
  int first_, end_;  ///< The wave's part
  uint32_t threshold_ = 0, known_ = 0;
  int needed_;
};

__global__ void __launch_bounds__(kThreads)
    top_keys_kernel(const TopKeysProblem problem, const bool aligned) {
  __shared__ Smem smem;
  grid_dependency_wait();
  const auto [begin, end] = problem.ranges.of(block_number());
  if (end - begin <= problem.k) {
    for (int i = thread_index(); i < problem.k; i += kThreads)
      problem.out.row<int>(block_index())[i] = i < end - begin ? i : -1;
    return;
  }
  Selection selection(problem, aligned, smem);
  selection.find_threshold();
  selection.list_winners();
}

void launch_top(const TopKeysProblem& problem, const ops::Launch& launch) {
  const bool whole_loads = problem.ranges.limit % 8 == 0 || problem.padded;
  launch_kernel(top_keys_kernel, {problem.tokens, kThreads}, launch, problem,
                whole_loads && problem.logits.aligned(4));
}

const ops::Entry<TopKeysProblem> kEntry({.name = "gpu.top_keys", .launch = launch_top});

}  // namespace
}  // namespace tenon::gpu
