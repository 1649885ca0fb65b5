// The schedule of the tiled attention kernels, which take the sequences with many rows. It numbers their
// work, and blocks take it in that order as they come free. The order varies, but no result depends on it.
//
// Splits. If the tiles are too few, or a few too long, to keep the SMs evenly busy, their keys are split so
// that all the work makes one, two or three rounds of the SMs: whichever is modelled to end first. So there
// are at most 3 slots for each SM, and as the work that is split comes first, its number is its slot.
//
// Order. Then come the sequences with long tiles, and the rest fill the gaps. Within a sequence, KV heads are
// taken in sections, so that the blocks that run together read the same keys from L2. A section has two
// rounds of work, longest first, so that its short tiles even out its long ones. Its heads alternate; as
// AMD's dies (XCDs) take blocks in turn too, a head's blocks run on one die.
#pragma once

#include "gpu/attention/combine.h"

namespace tenon::gpu {

struct TileParams {
  static constexpr int kMaxRounds = 3;

  int max_splits;
  int slices, width;  ///< Of a head of the output
  int key_alignment;  ///< A power of two, at a multiple of which a tile's keys start
  int dies;
  float overhead, join;  ///< To begin and end a tile, and to combine it, takes as long as so many keys.

  int slots(const ops::DeviceInfo& device) const { return max_splits > 1 ? kMaxRounds * device.sms : 0; }

  /// Sets the splits to the most that a tile may have, unless fewer are pinned.
  static void derive(const ops::DeviceInfo& device, Config& config) {
    config.splits = smaller(smaller(device.sms, kMaxSplits),
                            config.splits == ops::kAnySplits ? kMaxSplits : config.splits);
  }
};

/// The most tiles of block_m rows that a batch can have.
inline int64_t most_tiles(const AttentionProblem& problem, int block_m) {
  const int sequences = smaller(problem.batch, problem.tokens / larger(problem.min_queries, 1));
  const int64_t if_ragged = int64_t{problem.tokens} * problem.group / block_m + sequences;
  return problem.kv.heads *
         smaller(if_ragged, int64_t{sequences} * ceil_div(problem.max_queries * problem.group, block_m));
}

/// For a whole wave, whose lanes all get the same. Lane l looks after the sequences l, l + kWave and so on.
template <int kBlockM, int kBlockN>
class TileScheduler {
 public:
  /// For `sms` blocks that run at once
  TENON_DEVICE TileScheduler(const AttentionProblem& problem, const TileParams& params, int sms) : sms_(sms) {
    float steps = 0;
    each_own(problem, params,
             [&](const Load& load) { steps += load.tiles * static_cast<float>(load.typical); });
    steps = group_sum(steps);
    long_steps_ = steps / static_cast<float>(4 * sms);
    splits_per_step_ = steps > 0 && params.max_splits > 1 ? best_splits_per_step(problem, params, steps) : 0;

    int64_t counts[kKinds] = {};
    each_own(problem, params, [&](const Load& load) {
      TENON_UNROLL
      for (int kind = 0; kind < kKinds; ++kind) counts[kind] += count_of(load, params, kind);
    });
    int64_t before = 0;
    TENON_UNROLL
    for (int kind = 0; kind < kKinds; ++kind) {
      const int64_t end = before + inclusive_scan(counts[kind]);
      ends_[kind] = static_cast<int>(smaller<int64_t>(end, INT32_MAX / 2));  // Only wild lengths reach that.
      before = shuffle(end, kWave - 1);
    }
  }

  TENON_DEVICE int size() const { return end_of(kKinds - 1); }
  TENON_DEVICE bool splits() const { return end_of(0) > 0; }

  /// For a number below size(). Work with a split count of 0 is to be skipped: its tile has too few keys.
  TENON_DEVICE Work work(const AttentionProblem& problem, const TileParams& params, int number) const {
    int within = 0;
    const Sequence s = problem.sequence(find_sequence(problem, params, number, within));
    const Load load(problem, params, s);
    const int splits = splits_of(load, params, splits_per_step_);
    const int per_head = load.m_blocks * splits;
    int first_head = 0;
    int heads = load.heads;
    if (int64_t{per_head} * (heads - 1) >= 2 * sms_) {
      // The first section is the short one, as the last must end evenly.
      const int section = quotient(quotient(2 * sms_ - 1, per_head) + params.dies, params.dies) * params.dies;
      const int end = heads - quotient(heads - 1 - quotient(within, per_head), section) * section;
      first_head = larger(end - section, 0);
      heads = end - first_head;
      within -= first_head * per_head;
    }
    const int rest = quotient(within, heads);
    const int head = first_head + within - rest * heads;
    const int from_last = splits > 1 ? quotient(rest, splits) : rest;
    const int kv_head = params.slices > 1 ? quotient(head, params.slices) : head;
    const RowTile tile{s, kv_head, (load.m_blocks - 1 - from_last) * kBlockM,
                       (head - kv_head * params.slices) * params.width};
    const Keys keys(problem, params, tile);
    if (splits == 1) return {tile, {keys.begin, keys.begin + keys.steps * kBlockN}, {0, 1, 0, 0, 0}};

    const int split = rest - from_last * splits;
    const int count = smaller(splits, keys.steps);
    const int each = quotient(keys.steps, count);
    const auto start = [&](int i) {
      return keys.begin + (each * i + smaller(keys.steps - each * count, i)) * kBlockN;
    };
    return {tile,
            {start(split), start(split + 1)},
            {split, split < count ? count : 0, number - split * heads, heads, 0}};
  }

 private:
  static constexpr int kKinds = 3;  ///< Of sequence: split, with long tiles, and the rest

  /// A tile that sees no key takes one step, in which its rows are cleared.
  struct Keys {
    int begin, steps;

    TENON_DEVICE Keys(const AttentionProblem& problem, const TileParams& params, const RowTile& tile) {
      const KeyRange seen = tile.visible(problem, kBlockM);
      begin = seen.begin & -params.key_alignment;
      steps = larger(ceil_div(seen.end - begin, kBlockN), 1);
    }
  };

  /// A sequence's tiles, and the steps of one.
  struct Load {
    int m_blocks, heads;
    float tiles;
    int typical, longest;

    TENON_DEVICE Load(const AttentionProblem& problem, const TileParams& params, const Sequence& s)
        : m_blocks(ceil_div(s.queries * problem.group, kBlockM)),
          heads(problem.kv.heads * params.slices),
          tiles(static_cast<float>(m_blocks) * static_cast<float>(heads)),
          typical(Keys(problem, params, {s, 0, m_blocks / 2 * kBlockM, 0}).steps),
          longest(larger(typical, Keys(problem, params, {s, 0, (m_blocks - 1) * kBlockM, 0}).steps)) {}
  };

  template <class Visit>
  static TENON_DEVICE void each_own(const AttentionProblem& problem, const TileParams& params, Visit visit) {
    TENON_NO_UNROLL
    for (int b = lane(); b < problem.batch; b += kWave) {
      if (const Sequence s = problem.sequence(b); s.queries > 0) visit(Load(problem, params, s));
    }
  }

  /// Rounding down keeps the split work within its rounds.
  static TENON_DEVICE int splits_of(const Load& load, const TileParams& params, float per_step) {
    const auto most = static_cast<float>(smaller(params.max_splits, load.longest));
    return static_cast<int>(clamped(static_cast<float>(load.typical) * per_step, 1.0F, most));
  }

  TENON_DEVICE float best_splits_per_step(const AttentionProblem& problem, const TileParams& params,
                                          float steps) const {
    constexpr int kChoices = TileParams::kMaxRounds + 1;
    const auto sms = static_cast<float>(sms_);
    const float per_round =
        1.0001F * sms * fast_reciprocal(steps);  // So that an exact share is not rounded down
    float pieces[kChoices] = {};
    float longest[kChoices] = {};
    each_own(problem, params, [&](const Load& load) {
      TENON_UNROLL
      for (int rounds = 0; rounds < kChoices; ++rounds) {
        const auto splits =
            static_cast<float>(splits_of(load, params, static_cast<float>(rounds) * per_round));
        pieces[rounds] += load.tiles * splits;
        longest[rounds] = fmaxf(longest[rounds],
                                ceilf(0.9999F * static_cast<float>(load.longest) * fast_reciprocal(splits)));
      }
    });
    float best = 0;
    float best_time = INFINITY;
    TENON_UNROLL
    for (int rounds = 0; rounds < kChoices; ++rounds) {
      const float count = group_sum(pieces[rounds]);
      const float turns = ceilf(0.9999F * count * fast_reciprocal(sms));
      const float time = fmaxf(group_max(longest[rounds]) * kBlockN + params.overhead,
                               turns * (steps * fast_reciprocal(count) * kBlockN + params.overhead)) +
                         static_cast<float>(rounds) * params.join;
      if (time < best_time) best = static_cast<float>(rounds) * per_round;
      best_time = fminf(best_time, time);
    }
    return best;
  }

  /// A sequence's work, if it is of that kind
  TENON_DEVICE int64_t count_of(const Load& load, const TileParams& params, int kind) const {
    const int splits = splits_of(load, params, splits_per_step_);
    const int own = splits > 1 ? 0 : static_cast<float>(load.longest) > long_steps_ ? 1 : 2;
    return own == kind ? int64_t{load.m_blocks} * load.heads * splits : 0;
  }

  TENON_DEVICE int end_of(int kind) const { return shuffle(ends_[kind], kWave - 1); }

  /// Also gives the work's number within the sequence.
  TENON_DEVICE int find_sequence(const AttentionProblem& problem, const TileParams& params, int number,
                                 int& within) const {
    const int split_end = end_of(0);
    const int long_end = end_of(1);
    const int kind = number < split_end ? 0 : number < long_end ? 1 : 2;
    const int end = kind == 0 ? ends_[0] : kind == 1 ? ends_[1] : ends_[2];
    const int holder = first_lane(end > number);
    const int below = shuffle(end, larger(holder - 1, 0));
    within = number - (holder > 0 ? below : kind == 0 ? 0 : kind == 1 ? split_end : long_end);
    if (problem.batch <= kWave) return holder;
    for (int first = holder;; first += kWave * kWave) {
      const int b = first + lane() * kWave;
      const Sequence s = b < problem.batch ? problem.sequence(b) : Sequence{};
      const int64_t count = s.queries > 0 ? count_of(Load(problem, params, s), params, kind) : 0;
      const int64_t sum = inclusive_scan(count);
      const int owner = first_lane(sum > within);
      within -= static_cast<int>(owner < kWave ? shuffle(sum - count, owner) : shuffle(sum, kWave - 1));
      if (owner < kWave) return first + owner * kWave;
    }
  }

  int sms_;
  float long_steps_, splits_per_step_;
  int ends_[kKinds];  ///< The number after the lane's last work of each kind
};

}  // namespace tenon::gpu
