// Split-K within a cluster, with no workspace and no atomics.
//
// A tile's accumulator columns are dealt to the blocks in equal shares. Each consumer warp sends every share
// of its 16 rows to the same warp of the owner, through distributed shared memory. That warp adds them in the
// order of the ranks, and runs the epilogue on them. A store counts its bytes on the owner's mbarrier, so the
// cluster needs no barrier after its start.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

struct SplitK {
  static constexpr int kMaxFrags = 16;  ///< Wider tiles would leave smem too few stages.

  int splits, frags;
  int share;  ///< The Fragments of each owner but the last

  /// A share is a multiple of `unit` Fragments.
  SplitK(int width, int blocks, int unit = 1)
      : splits(blocks), frags(width / 8), share(ceil_div(frags, unit * blocks) * unit) {}

  /// Of the smem that one warp receives in.
  TENON_INLINE int bytes() const {
    return splits > 1 ? splits * share * kWave * static_cast<int>(sizeof(Four)) : 0;
  }
  // Of the owner of share number `place`.
  TENON_DEVICE int first_column(int place) const { return 8 * share * place; }
  TENON_DEVICE int columns(int place) const { return 8 * smaller(share, frags - share * place); }
  /// The first share may go to any block, and the others to those after it.
  TENON_DEVICE int place_of(int rank, int first_owner) const {
    return rank - first_owner + (rank < first_owner ? splits : 0);
  }

  /// Leaves the sums of this block's columns at the start of `acc`. `arrived` counts one arrival, and is used
  /// once.
  template <class T, int kFrags>
  TENON_DEVICE void reduce(Fragment (&acc)[kFrags], void* inbox, Mbarrier& arrived, int rank,
                           int first_owner = 0) const {
    constexpr int kSent = smaller(kFrags, kMaxFrags);
    Four* const own = static_cast<Four*>(inbox) + lane();
    int owner = first_owner;
    int slot = 0;
    TENON_UNROLL
    for (int t = 0; t < kSent; ++t) {
      if (t >= frags) break;
      arrived.store_remote(own + (rank * share + slot) * kWave, __builtin_bit_cast(Four, acc[t]), owner);
      const bool last = slot + 1 == share;
      slot = last ? 0 : slot + 1;
      owner = !last ? owner : owner + 1 == splits ? 0 : owner + 1;
    }
    const int owned = columns(place_of(rank, first_owner));
    if (owned <= 0) return;
    if (lane() == 0) arrived.arrive_expect_tx(splits * 16 * owned * static_cast<int>(sizeof(float)));
    arrived.wait(0);
    auto& sums = reinterpret_cast<Fragment(&)[kSent / 2]>(acc);
    each_acc(sums, [](float& sum, int, int, int) { sum = 0; });
    TENON_NO_UNROLL
    for (int source = 0; source < splits; ++source) {
      Four terms[kSent / 2] = {};
      TENON_UNROLL
      for (int t = 0; t < kSent / 2; ++t) {
        if (t < share) terms[t] = own[(source * share + t) * kWave];
      }
      each_acc(sums, [&](float& sum, int i, int t, int j) { sum = add_acc<T>(sum, terms[t].v[2 * i + j]); });
    }
  }
};

}  // namespace tenon::hopper
