// The schedule of the kernels that stream keys past few rows: decodes, drafts and MLA. It is stream-K.
//
// The KV tiles of all sequences are laid end to end, each sequence after a few tiles' worth of overhead, and
// every worker takes an equal share. A worker has a team for each tile of the batch's tallest sequence, over
// all its KV heads, so teams that read the same pages read them together. Each team derives all this from the
// lengths on the device: there is no planning launch, and a captured graph stays balanced when they change.
//
// If the sequences are alike, it may be quicker to give each the same number of workers, or to hand them out
// whole, which leaves fewer splits or none to combine.
//
// A sequence that lies within one share is finished there. Any other has a KV split in each worker that it
// touches (combine.h). A team needs two slots: for a split that it continues, and one that it starts.
#pragma once

#include "gpu/attention/combine.h"

namespace tenon::gpu {

/// How a kernel divides the work, and what that costs it.
struct SplitKvShape {
  int teams_per_sm;
  int block_m, block_n, width;  ///< A team's tile: packed rows, keys in a step, and elements of the output
  int overhead;                 ///< To begin and end a sequence takes as long as so many steps,
  int join;                     ///< and the combine as so many.
  float alone;                  ///< What a step takes when memory has no other teams to serve
};

struct SplitKvParams {
  SplitKvShape shape;
  int teams, max_workers;
  ops::Divisor slices, kv_heads;

  SplitKvParams(const AttentionProblem& problem, const ops::Launch& launch, const SplitKvShape& kernel)
      : shape(kernel),
        max_workers(launch.config.splits),
        slices(ceil_div(problem.kv.v.head_size, shape.width)),
        kv_heads(problem.kv.heads) {
    const int64_t tallest =
        int64_t{slices.value} * kv_heads.value * ceil_div(problem.max_queries * problem.group, shape.block_m);
    teams =
        static_cast<int>(smaller<int64_t>(shape.teams_per_sm * launch.device->sms, max_workers * tallest));
  }

  int slots() const { return max_workers > 1 ? 2 * teams : 0; }

  /// Sets the splits to the most workers that can run at once, unless fewer are pinned.
  static void derive(const AttentionProblem& problem, const ops::DeviceInfo& device,
                     const SplitKvShape& shape, Config& config) {
    int most =
        shape.teams_per_sm * device.sms / ceil_div(problem.kv.v.head_size, shape.width) / problem.kv.heads;
    if (problem.max_keys <= shape.block_n) most = smaller(most, problem.batch);  // No sequence has two steps.
    config.splits =
        clamped(most, 1, config.splits == ops::kAnySplits ? kMaxSplits : smaller(config.splits, kMaxSplits));
  }
};

/// Goes through a team's work. For a whole wave, whose lanes all get the same.
template <int kBlockM, int kBlockN>
class SplitKvScheduler {
 public:
  SplitKvScheduler() = default;

  /// Runs wait(), the grid dependency wait, and returns the first work of team `team` of `teams`.
  ///
  /// That is worked out beforehand, from lengths that may yet change, and given to guess(work), which may
  /// prefetch. It stands if all that it was worked out from is still the same after the wait.
  template <class Problem, class Guess, class Wait>
  TENON_DEVICE Work start(const Problem& problem, const SplitKvParams& params, int team, int teams,
                          Guess guess, Wait wait) {
    Run run(problem, params);
    Work work;
    TENON_NO_UNROLL
    for (bool waited = false;; waited = true) {
      plan(problem, params, run, team, teams);
      const int upcoming = next_;
      work = next(problem, params);
      if (waited) return work;
      const Sequence& guessed = work.sequence;
      if (guessed.keys > 0) guess(work);
      wait();

      const Sequence s = problem.sequence(guessed.index);
      const Run early = run;
      run = Run(problem, params);
      const bool stands = run.cost == early.cost && run.longest == early.longest &&
                          run.queries == early.queries && guessed.index == upcoming && s.queries > 0 &&
                          s.first_query == guessed.first_query && s.queries == guessed.queries &&
                          s.first_key == guessed.first_key && s.keys == guessed.keys;
      if (!any_lane(!stands)) return work;
    }
  }

  /// After the last comes work with no queries.
  template <class Problem>
  TENON_DEVICE Work next(const Problem& problem, const SplitKvParams& params) {
    while (!ended()) {
      if (next_ == end_) {  // There are fewer teams than a worker needs, so each goes round again.
        member_ += teams_;
        next_ = 0;
        start_ = 0;
      }
      const Sequence s = problem.sequence(next_++);
      const int steps = steps_of(problem, s);
      if (steps == 0) continue;
      const int64_t start = start_ + params.shape.overhead;
      start_ = start + steps;
      const int rest = params.slices.divide(member_);
      const int m_block = params.kv_heads.divide(rest);
      if (start >= share_ || start_ <= 0 || m_block * kBlockM >= s.queries * problem.group) continue;

      const int origin = problem.visible(s, 0, s.queries - 1).begin / kBlockN;
      const auto first = static_cast<int>(larger<int64_t>(-start, 0));
      const auto end = static_cast<int>(smaller<int64_t>(share_ - start, steps));
      const auto span =
          static_cast<uint32_t>(smaller<int64_t>(share_, ops::kMaxLength));  // No sequence is longer.
      const auto before = static_cast<int>(ceil_div(static_cast<uint32_t>(first), span));
      const auto after = static_cast<int>(ceil_div(static_cast<uint32_t>(steps - end), span));
      return {{s, rest - m_block * problem.kv.heads, m_block * kBlockM,
               (member_ - rest * params.slices.value) * params.shape.width},
              {(origin + first) * kBlockN, (origin + end) * kBlockN},
              {before, before + 1 + after, 2 * ((worker_ - before) * members_ + member_), 2 * members_, 1}};
    }
    return {};
  }

  /// Whether it is known that no work follows.
  TENON_DEVICE bool ended() const { return next_ >= end_ ? member_ + teams_ >= members_ : start_ >= share_; }

  /// The teams that must `announce` themselves, or 0 if this is not one of them.
  TENON_DEVICE int announcing() const { return announcing_; }

 private:
  /// Each lane adds up a run of sequences; `next` then starts at the run that holds the share's start.
  struct Run {
    int64_t cost = 0;
    int longest = 0, queries = 0;

    template <class Problem>
    TENON_DEVICE Run(const Problem& problem, const SplitKvParams& params) {
      const int length = ceil_div(problem.batch, kWave);
      for (int b = lane() * length; b < smaller((lane() + 1) * length, problem.batch); ++b) {
        const Sequence s = problem.sequence(b);
        const int own = s.queries == 0 ? 0 : params.shape.overhead + steps_of(problem, s);
        cost += own;
        longest = larger(longest, own);
        queries = larger(queries, s.queries);
      }
    }
  };

  /// A sequence with no keys takes one, in which its rows are cleared.
  template <class Problem>
  static TENON_DEVICE int steps_of(const Problem& problem, const Sequence& s) {
    const KeyRange keys = problem.visible(s, 0, s.queries - 1);
    return s.queries == 0 ? 0 : larger(ceil_div(keys.end, kBlockN) - keys.begin / kBlockN, 1);
  }

  TENON_DEVICE void plan(const AttentionProblem& problem, const SplitKvParams& params, const Run& run,
                         int team, int teams) {
    const auto queries = larger(static_cast<int>(wave_max(run.queries)), 1);
    teams_ = teams;
    members_ = params.slices.value * problem.kv.heads * ceil_div(queries * problem.group, kBlockM);
    const int workers = clamped(quotient(teams, members_), 1, params.max_workers);
    worker_ = quotient(team, members_);
    member_ = team - worker_ * members_;

    const int64_t run_end = problem.batch > 1 ? inclusive_scan(run.cost) : uniform(run.cost);
    const int64_t padded = shuffle(run_end, kWave - 1) + workers - 1;
    share_ = padded <= INT32_MAX ? quotient(static_cast<int>(padded), workers) : padded / workers;
    const int holder = first_lane(run_end > worker_ * share_);
    next_ = holder * ceil_div(problem.batch, kWave);
    end_ = problem.batch;
    start_ = shuffle(run_end - run.cost, holder % kWave) - worker_ * share_;
    announcing_ = workers * members_;

    // Times are in steps, at the pace of a full GPU.
    const SplitKvShape& shape = params.shape;
    const auto longest = static_cast<int>(wave_max(run.longest));
    const auto join = static_cast<float>(shape.join);
    float time = static_cast<float>(share_ + shape.overhead) + 1.5F * join;
    if (const int parts = quotient(workers, problem.batch); parts > 1) {
      const int steps = larger(quotient(larger(longest - shape.overhead, 0) + parts - 1, parts), 1);
      const float aligned =
          fmaxf(static_cast<float>(share_), static_cast<float>(shape.overhead + steps) * shape.alone) + join;
      if (aligned <= time) {
        time = aligned;
        const int b = quotient(worker_, parts);
        take(problem, b, 1, -shape.overhead - (worker_ - b * parts) * steps, steps);
      }
    }
    const int each = quotient(problem.batch + workers - 1, workers);
    if (workers == 1 || static_cast<float>(each) * static_cast<float>(longest) * shape.alone <= time) {
      take(problem, worker_ * each, each, 0, INT64_MAX / 2);
      announcing_ = 0;
    }
    if (worker_ >= workers || team >= teams) next_ = end_ = members_ = announcing_ = 0;
  }

  /// Makes the share lie in `count` sequences from `first`.
  TENON_DEVICE void take(const AttentionProblem& problem, int first, int count, int64_t start,
                         int64_t share) {
    next_ = smaller(first, problem.batch);
    end_ = smaller(first + count, problem.batch);
    start_ = start;
    share_ = share;
  }

  int teams_, members_;  ///< In the launch, and in a worker
  int worker_, member_, announcing_;
  int next_, end_;
  int64_t start_;  ///< Of the next sequence, counted from the start of the share
  int64_t share_;
};

/// Runs the grid dependency wait, and calls visit(work) for each work of a team, which it then joins. Each
/// wave of the team does so.
template <int kBlockM, int kBlockN, class Problem, class Team, class Guess, class Visit>
TENON_DEVICE void each_work(const Problem& problem, const SplitKvParams& params, const Partials& partials,
                            int number, const Team& team, Guess guess, Visit visit) {
  SplitKvScheduler<kBlockM, kBlockN> scheduler;
  Work work = scheduler.start(problem, params, number, params.teams, guess, [] { grid_dependency_wait(); });
  if (scheduler.announcing() > 0 && team.wave() == 0 && lane() == 0)
    partials.announce(scheduler.announcing());
  for (; work.sequence.queries > 0; work = scheduler.next(problem, params)) {
    if (kWave == 64) {  // So that they hold no vector registers meanwhile
      scheduler = uniform(scheduler);
      work = uniform(work);
    }
    visit(work);
    if (!work.split.whole()) partials.join(problem, work, team, scheduler.ended());
  }
}

}  // namespace tenon::gpu
