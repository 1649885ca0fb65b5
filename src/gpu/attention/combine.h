// The combine of KV splits, inside the kernel that computed them, for every attention and MLA kernel.
//
//   out = sum_s exp2(lse_s) o_s / (sum_s exp2(lse_s) + exp(sink))      over a tile's KV splits s
//
// A team is the threads that compute a split: a wave, a warpgroup or a block. It leaves its normalised rows
// and their LSEs, in fp32, in a slot of the workspace, and then arrives at the tile's counter.
//
// The last to arrive could combine them all, but one SM takes 40 us to read a slot from each of the others.
// So a team with nothing else to do stays, waits for the rest, and takes a share. It stays only if every team
// of the launch has started, for then none that it waits for can be waiting for its SM. If none stays, the
// last does it all. Each sum has a fixed order, whichever team takes it.
#pragma once

#include "core/kernel.h"
#include "gpu/attention/lse_merge.h"
#include "gpu/attention/rows.h"

namespace tenon::gpu {

/// A tile's counter has three fields of 10 bits: the teams that have arrived, that stay, and that have left.
inline constexpr int kMaxSplits = 1023;

/// For numbers that are not negative, which takes fewer instructions.
TENON_DEVICE int quotient(int a, int b) {
  return static_cast<int>(static_cast<uint32_t>(a) / static_cast<uint32_t>(b));
}

/// Which of a tile's KV splits a team has, and the slots of them all.
struct Split {
  int index, count;
  int first_slot, slot_stride;
  int first_offset;  ///< Moves the slot of split 0 alone.

  TENON_DEVICE bool whole() const { return count == 1; }
  TENON_DEVICE int slot(int split) const {
    return first_slot + (split == 0 ? first_offset : split * slot_stride);
  }
};

/// What a team computes at a time.
struct Work : RowTile {
  KeyRange keys;  ///< Whole KV tiles, which may overhang the visible keys
  Split split;

  /// For team `member` of `members`, which take `rows` rows each.
  TENON_DEVICE Work share(int member, int members, int rows) const {
    Work own = *this;
    own.first_row += member * rows;
    own.split = {split.index, split.count, split.first_slot * members + member, split.slot_stride * members,
                 split.first_offset * members};
    return own;
  }
};

struct WaveTeam {
  static constexpr int kWaves = 1;
  static TENON_DEVICE int wave() { return 0; }
  static TENON_DEVICE void sync() { wave_sync(); }
  /// From its first wave
  static TENON_DEVICE int broadcast(int value) { return value; }
};

/// kCount waves, from a multiple of that, for which barrier() is a barrier.
template <int kCount, class Barrier>
struct BarrierTeam {
  static constexpr int kWaves = kCount;
  int& mailbox;  ///< In smem
  Barrier barrier{};

  static TENON_DEVICE int wave() { return wave_index() % kWaves; }
  TENON_DEVICE void sync() const { barrier(); }
  TENON_DEVICE int broadcast(int value) const {
    if (thread_index() % (kWaves * kWave) == 0) mailbox = value;
    barrier();
    return mailbox;
  }
};

struct BlockBarrier {
  TENON_DEVICE void operator()() const { __syncthreads(); }
};
template <int kWaves>
using BlockTeam = BarrierTeam<kWaves, BlockBarrier>;

/// The scratch of a launch: the slots, and the counters.
class Partials {
 public:
  /// For teams whose tiles are `rows` by `width`. The launch may have no scratch yet.
  Partials(const AttentionProblem& problem, const ops::Launch& launch, int slots, int rows, int width)
      : slots_(slots),
        rows_(smaller(rows, problem.max_queries * problem.group)),
        width_(smaller(width, ceil_div(problem.kv.v.head_size, 32) * 32)),
        eights_(width_ / 8),
        o_accum_(static_cast<float*>(launch.workspace)),
        counters_(launch.counters.data()) {}

  ops::Scratch scratch() const {
    return {sizeof(float) * slots_ * rows_ * (width_ + 1), slots_ == 0 ? 0 : 1 + slots_};
  }

  /// In a launch that splits, each of its `teams` calls this first, with one thread. Teams that share a block
  /// may count as one.
  TENON_DEVICE void announce(int teams) const { count_round(counters_, teams); }

  /// Turns the state of the online softmax into the factor of a row's accumulators, and with `writes_lse`
  /// writes its LSE: the final one if the split is whole. P is the type that the softmax rounded to.
  template <class P>
  TENON_DEVICE float finalize(const AttentionProblem& problem, const Work& work, int index, float row_max,
                              float row_sum, bool writes_lse) const {
    const PackedRow row = work.row(problem, index);
    writes_lse = writes_lse && row.live;
    if (work.split.whole())
      return finalize_row<P>(problem, row.token, row.head, row_max, row_sum,
                             writes_lse && work.first_dim == 0);
    const RowTotal total = row_total<P>(row_max, row_sum, -INFINITY);
    if (writes_lse) *lse(work.split.slot(work.split.index), index) = total.lse;
    return total.factor;
  }

  /// Where a live row of a split that is not whole goes, from the tile's first_dim
  TENON_DEVICE float* partial_row(const Work& work, int index) const {
    return o(work.split.slot(work.split.index), index);
  }

  /// Writes four elements of a live row, from the tile's first_dim + d, to the output or to the team's slot.
  template <bool kRegular = false>
  TENON_DEVICE void write(const AttentionProblem& problem, const Work& work, int index, int d,
                          Four four) const {
    if (!kRegular && work.first_dim + d >= problem.kv.v.head_size) return;
    if (work.split.whole())
      return write_elements<4, kRegular>(problem, work.row(problem, index), work.first_dim + d,
                                         {four.v[0], four.v[1], four.v[2], four.v[3]});
    *reinterpret_cast<Four*>(partial_row(work, index) + d) = four;
  }

  /// The same for eight, in an output whose heads are aligned to that many.
  TENON_DEVICE void write(const AttentionProblem& problem, const Work& work, int index, int d,
                          const Floats& values) const {
    const PackedRow row = work.row(problem, index);
    const int dim = work.first_dim + d;
    if (dim >= problem.kv.v.head_size) return;
    if (!work.split.whole()) return store(partial_row(work, index) + d, from_floats<float>(values), 8, true);
    if (ops::is_fp8(problem.out_dtype))
      return store(problem.out.row<Fp8>(row.token, row.head) + dim, from_floats<Fp8>(values), 8, true);
    store(problem.out.row<F16>(row.token, row.head) + dim, from_floats(problem.out_dtype, values), 8, true);
  }

  /// For all of a team that has filled its slot. It `may_stay` if this is its last work.
  ///
  /// Every branch is on a `uniform` value. After a wait by one lane, ptxas would take all of the caller's
  /// loop to be divergent, and keep no wgmma descriptor in a uniform register.
  template <class Team>
  TENON_DEVICE void join(const AttentionProblem& problem, const Work& work, const Team& team,
                         bool may_stay) const {
    int* const counter = counters_ + 1 + work.split.slot(0);
    const int wave = uniform(team.wave());
    // This team has been counted, so 0 means that the count has gone round.
    const bool stays = wave == 0 && uniform(may_stay ? load_counter(counters_) : 1) == 0;
    team.sync();
    const int share =
        uniform(team.broadcast(wave == 0 ? arrive(counter, uniform(work.split.count), stays) : 0));
    const int helpers = share / kField;
    if (helpers == 0) return;
    const bool leads = wave == 0 && lane() == 0;
    const int left = leads && helpers > 1 ? atomicAdd(counter, kField * kField) : 0;
    combine<Team::kWaves>(problem, uniform(work), wave * helpers + share % kField, Team::kWaves * helpers);
    if (leads && left / (kField * kField) == helpers - 1) *counter = 0;
  }

 private:
  static constexpr int kField = kMaxSplits + 1;
  static constexpr int kInFlight = 8;  ///< A lane's loads, of eight elements each

  TENON_DEVICE float* o(int slot, int row) const { return o_accum_ + (slot * rows_ + row) * width_; }
  TENON_DEVICE float* lse(int slot, int row) const { return o(slots_, 0) + (slot * rows_ + row); }

  /// For a wave. Returns kField * (the teams that combine) + (this one's place among them), or 0 if it is not
  /// one of them.
  static TENON_DEVICE int arrive(int* counter, int splits, bool stays) {
    const int own = stays ? 1 + kField : 1;
    const int before = uniform(lane() == 0 ? count_arrival(counter, own) : 0);
    if (!stays && before != splits - 1) return 0;
    int now = before + own;
    while (now % kField < splits) now = uniform(load_counter(counter));
    return larger(now / kField % kField, 1) * kField + before / kField;
  }

  /// For wave `wave` of `waves`. The time is that of one lane's instructions, so the work is cut to give a
  /// lane one turn if all teams help. The cut does not depend on how many do.
  template <int kTeamWaves>
  TENON_DEVICE void combine(const AttentionProblem& problem, const Work& work, int wave, int waves) const {
    const int splits = work.split.count;
    const int lanes = splits * kTeamWaves * kWave;
    const int eights = smaller(rows_, work.rows_left(problem)) * eights_.value;
    if (splits <= 4 && eights > lanes) return combine_strips<4>(problem, work, eights / 4, 0, wave, waves);
    int shift = 0;
    while (kInFlight << shift < splits && 1 << shift < 32 && 2 * eights << shift <= lanes) ++shift;
    combine_strips<1>(problem, work, eights, shift, wave, waves);
  }

  /// A strip is eight elements from each of kParts parts of a row. 2^shift neighbouring lanes share its
  /// splits.
  template <int kParts>
  TENON_DEVICE void combine_strips(const AttentionProblem& problem, const Work& work, int strips, int shift,
                                   int wave, int waves) const {
    using Acc = Merged<kParts, true>;
    const Split& split = work.split;
    const int sharers = 1 << shift;
    const int member = lane() & (sharers - 1);
    TENON_NO_UNROLL
    for (int first = wave * kWave >> shift; first < strips; first += waves * kWave >> shift) {
      const int strip = first + (lane() >> shift);
      const int index = eights_.divide(kParts * smaller(strip, strips - 1));
      const int d = 8 * (smaller(strip, strips - 1) - index * (eights_.value / kParts));
      Acc acc = Acc::empty();
      TENON_NO_UNROLL
      for (int from = 0; from < split.count; from += kInFlight / kParts * sharers) {
        acc.template add<kInFlight / kParts>([&](int i) {
          Acc part = Acc::empty();
          if (const int own = from + i * sharers + member; own < split.count) {
            const float* const source = o(split.slot(own), index) + d;
            TENON_UNROLL
            for (int p = 0; p < kParts; ++p)
              part.values[p] =
                  to_floats<float>(*reinterpret_cast<const Raw<float>*>(source + p * (width_ / kParts)));
            part.max = *lse(split.slot(own), index);
            part.sum = 1;
          }
          return part;
        });
      }
      if (kParts == 1 && sharers > 1) acc.add_lanes(sharers);
      if (member > 0 || strip >= strips) continue;
      const PackedRow row = work.row(problem, index);
      const int dim = work.first_dim + d;
      const float factor = finalize_row(problem, row.token, row.head, acc.max, acc.sum, dim == 0);
      TENON_NO_UNROLL
      for (int p = 0; p < kParts; ++p) {
        write_elements<8>(problem, row, dim + p * (width_ / kParts), scaled(acc.values[0], factor));
        TENON_UNROLL
        for (int next = 1; next < kParts; ++next) acc.values[next - 1] = acc.values[next];
      }
    }
  }

  int slots_, rows_, width_;
  ops::Divisor eights_;  ///< In a row
  float* o_accum_;       ///< [slots, rows, width], and then the base-2 LSEs [slots, rows]
  int* counters_;        ///< The teams that have started, and then one for each slot
};

// For the entry of a kernel whose Params are made from the problem and the launch, and have `partials`.
template <class Params, class Problem>
ops::Scratch scratch_of(const Problem& problem, const ops::Launch& launch) {
  return Params(problem, launch).partials.scratch();
}

}  // namespace tenon::gpu
