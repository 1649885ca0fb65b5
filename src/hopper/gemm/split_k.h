// Split-K within a cluster, with no workspace and no atomics.
//
// The consumer warps of a tile, with their 16 rows each, are dealt to the splits in turn. A warp sends its
// sums to the same warp of the owner, through distributed shared memory. That warp adds them in the order of
// the splits, and runs the epilogue. A store counts its bytes on the owner's mbarrier, so the cluster needs
// no barrier after its start.
//
// A lone warp issues an instruction only every five cycles or so. Dealing out columns instead takes four
// times as many, to find each Fragment's owner.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

class SplitK {
 public:
  /// For tiles of so many live warps and columns.
  SplitK(int warps, int width, const Config& config)
      : splits_(config.splits),
        frags_(ceil_div(width, 16) * 2),
        inboxes_(config.splits > 1 ? ceil_div(warps, config.splits) : 0),
        stride_(config.cluster / config.splits) {}

  /// Of the smem that a block receives in.
  int bytes() const { return inboxes_ * splits_.value * frags_ * kWave * static_cast<int>(sizeof(Four)); }

  /// For each consumer warp, where the inboxes lie over the stages: returns once none of the tile's reads
  /// one.
  TENON_DEVICE void leave_stages(Mbarrier& drained) const {
    if (lane() < splits_.value) drained.arrive_remote(rank_of(lane()));
    drained.wait(0);
  }

  /// Returns whether this split owns the warp's rows, and then leaves their sums in `acc`. `arrived` is the
  /// warp's, counts one arrival, and is used once.
  template <class T, int kFrags>
  TENON_DEVICE bool reduce(Fragment (&acc)[kFrags], void* inboxes, Mbarrier& arrived, int warp,
                           int split) const {
    const int inbox = splits_.divide(warp), owner = warp - inbox * splits_.value;
    const auto slots_of = [&](int source) {
      return static_cast<Four*>(inboxes) + (inbox * splits_.value + source) * frags_ * kWave + lane();
    };
    if (owner != split) {
      TENON_UNROLL
      for (int t = 0; t < kFrags; ++t) {
        if (t % 2 == 0 && t >= frags_) break;
        arrived.store_remote(slots_of(split), __builtin_bit_cast(Four, acc[t]), rank_of(owner), t * kWave);
      }
      return false;
    }
    if (lane() == 0)
      arrived.arrive_expect_tx((splits_.value - 1) * frags_ * kWave * static_cast<int>(sizeof(Four)));
    arrived.wait(0);
    constexpr int kBatch = kFrags % 8 == 0 ? 8 : smaller(kFrags, 4);
    const bool starts_with_own = split < 2;  // The first two terms commute.
    TENON_UNROLL
    for (int first = 0; first < kFrags; first += kBatch) {
      if (first >= frags_) break;
      auto& sums = reinterpret_cast<Fragment(&)[kBatch]>(acc[first]);
      TENON_UNROLL
      for (int t = 0; t < kBatch; ++t) {
        if (starts_with_own) continue;
        if (first + t < frags_) slots_of(split)[(first + t) * kWave] = __builtin_bit_cast(Four, sums[t]);
        sums[t] = {};
      }
      TENON_NO_UNROLL
      for (int source = 0; source < splits_.value; ++source) {
        if (source == split && starts_with_own) continue;
        Four terms[kBatch] = {};
        TENON_UNROLL
        for (int t = 0; t < kBatch; ++t) {
          if (first + t < frags_) terms[t] = slots_of(source)[(first + t) * kWave];
        }
        each_acc(sums,
                 [&](float& sum, int i, int t, int j) { sum = add_acc<T>(sum, terms[t].v[2 * i + j]); });
      }
    }
    return true;
  }

 private:
  TENON_DEVICE int rank_of(int split) const { return stride_ * split + (block_number() & (stride_ - 1)); }

  ops::Divisor splits_;
  int frags_, inboxes_;
  int stride_;  ///< Between the ranks of a tile's blocks: 2 if they multicast with those of another tile
};

}  // namespace tenon::hopper
