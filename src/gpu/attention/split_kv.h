// Split-KV: how the decode kernels divide a ragged batch, and where they leave partial results.
//
// The KV tiles of all sequences are laid end to end, each sequence after a few tiles' worth of overhead, and
// every worker takes an equal share, as in stream-K. Each worker derives its share from the lengths on the
// device, so there is no planning launch and a captured graph stays balanced when lengths change.
//
// If the sequences are so alike that handing them out whole costs a worker little more, that is done instead.
//
// A sequence that lies within one share is finished there. Any other has a KV split in each worker that it
// touches, which leaves a partial result. A worker holds at most two: one that it continues, and one that it
// starts.
#pragma once

#include "core/kernel.h"
#include "gpu/attention/panels.h"
#include "gpu/attention/rows.h"

namespace tenon::gpu {

/// The workers that hold a sequence's splits.
struct SplitRange {
  int first, count;
};

/// A worker's part of one sequence.
struct KvSplit {
  Sequence sequence;
  KeyRange keys;  ///< Whole tiles; it may be empty, and may overhang the visible keys.
  SplitRange range;
  int worker;

  TENON_DEVICE bool whole() const { return range.count == 1; }
};

struct Partials {
  int workers;
  ops::Divisor by_workers;
  int width;                     ///< Floats in a row of `o_accum`
  SplitRange* ranges = nullptr;  ///< [batch]
  float* lse_accum = nullptr;    ///< [2 * workers, max_queries, heads], in base 2
  float* o_accum = nullptr;      ///< [2 * workers, max_queries, heads, width], normalised

  /// With a worker for each of the launch's splits. Its workspace may be null.
  Partials(const AttentionProblem& problem, const ops::Launch& launch)
      : workers(launch.config.splits), by_workers(workers), width(ceil_div(problem.kv.v.head_size, 4) * 4) {
    if (workers == 1 || launch.workspace == nullptr) return;
    o_accum = static_cast<float*>(launch.workspace);
    lse_accum = o_accum + rows(problem) * width;
    ranges = reinterpret_cast<SplitRange*>(lse_accum + rows(problem));
  }

  std::size_t rows(const AttentionProblem& problem) const {
    return std::size_t{2} * workers * problem.max_queries * problem.heads;
  }

  TENON_DEVICE int64_t partial_row(const AttentionProblem& problem, int worker, bool starts, int query,
                                   int head) const {
    return (int64_t{2 * worker + (starts ? 1 : 0)} * problem.max_queries + query) * problem.heads + head;
  }
  TENON_DEVICE int64_t partial_row(const AttentionProblem& problem, const KvSplit& split,
                                   const PackedRow& row) const {
    return partial_row(problem, split.worker, split.worker == split.range.first, row.query, row.head);
  }

  /// For one thread of each worker.
  TENON_DEVICE void record(const KvSplit& split) const {
    if (workers > 1 && split.worker == split.range.first) ranges[split.sequence.index] = split.range;
  }

  /// `finalize_row`, for a row that has seen all the keys of a split.
  template <class P>
  TENON_DEVICE float finalize(const AttentionProblem& problem, const KvSplit& split, const PackedRow& row,
                              float row_max, float row_sum, bool writes_lse) const {
    writes_lse = writes_lse && row.live && lane_quad() == 0;
    if (split.whole()) return finalize_row<P>(problem, row.token, row.head, row_max, row_sum, writes_lse);
    const RowTotal total = row_total<P>(row_max, row_sum, -INFINITY);
    if (writes_lse) lse_accum[partial_row(problem, split, row)] = total.lse;
    return total.factor;
  }
};

/// Sets the splits to `capacity`, the workers that run at once, unless fewer are pinned or there are too few
/// tiles of keys.
inline void derive_splits(const AttentionProblem& problem, int capacity, Config& config) {
  if (config.splits != ops::kAnySplits) capacity = smaller(capacity, config.splits);
  const int64_t tiles = int64_t{problem.batch} * ceil_div(problem.max_keys, config.block_n);
  config.splits = static_cast<int>(larger<int64_t>(smaller<int64_t>(capacity, tiles), 1));
}

template <class Problem>
std::size_t split_workspace(const Problem& problem, const ops::Launch& launch) {
  const Partials partials(problem, {.config = launch.config});
  if (partials.workers == 1) return 0;
  return partials.rows(problem) * (partials.width + 1) * sizeof(float) + problem.batch * sizeof(SplitRange);
}

/// Joins the partial results. The launcher is in combine.cu.
void attention_combine(const AttentionProblem& problem, const Partials& partials, const ops::Launch& launch);

/// Goes through a worker's splits, in tiles of kBlockN keys. To begin and end one takes as long as kOverhead
/// tiles.
template <int kBlockN, int kOverhead>
class SplitKvScheduler {
 public:
  SplitKvScheduler() = default;

  /// Each lane adds up a run of sequences; `next` then starts at the run that holds the share's start.
  struct Run {
    int64_t cost = 0;
    int longest = 0;

    template <class Problem>
    TENON_DEVICE explicit Run(const Problem& problem) {
      const int length = ceil_div(problem.batch, kWave);
      for (int b = lane() * length; b < smaller((lane() + 1) * length, problem.batch); ++b) {
        const int own = SplitKvScheduler::cost(problem, problem.sequence(b));
        cost += own;
        longest = larger(longest, own);
      }
    }
  };

  /// For a whole wave, whose lanes all get the same.
  TENON_DEVICE SplitKvScheduler(const AttentionProblem& problem, Run run, int worker,
                                const Partials& partials)
      : worker_(worker), end_(problem.batch) {
    const int64_t run_end = problem.batch > 1 ? inclusive_scan(run.cost) : uniform(run.cost);
    const int64_t padded = shuffle(run_end, kWave - 1) + partials.workers - 1;
    share_ = padded <= INT32_MAX ? partials.by_workers.divide(static_cast<int>(padded))
                                 : padded / partials.workers;
    const int holder = first_lane(run_end > worker * share_);
    next_ = holder * ceil_div(problem.batch, kWave);
    start_ = shuffle(run_end - run.cost, holder % kWave) - worker * share_;

    // Whole sequences leave nothing to combine, which is taken to be worth a sixteenth of a share.
    const int each = partials.by_workers.divide(problem.batch + partials.workers - 1);
    if (const int64_t most = int64_t{each} * wave_max(run.longest); 16 * most <= 17 * share_) {
      next_ = worker * each;
      end_ = smaller(next_ + each, problem.batch);
      start_ = 0;
      share_ = most;
    }
  }

  /// The sequence that `next` looks at first.
  TENON_DEVICE int upcoming() const { return next_; }

  /// After the last split comes one with no queries.
  template <class Problem>
  TENON_DEVICE KvSplit next(const Problem& problem) {
    while (next_ < end_ && start_ < share_) {
      const Sequence s = problem.sequence(next_++);
      const int tiles = cost(problem, s);
      const int64_t start = start_;
      start_ += tiles;
      if (tiles == 0 || start_ <= 0) continue;
      const int origin = problem.visible(s, 0, s.queries - 1).begin / kBlockN - kOverhead;
      const auto first = static_cast<int>(larger<int64_t>(-start, kOverhead));
      const auto end = static_cast<int>(smaller<int64_t>(share_ - start, tiles));
      const auto span =
          static_cast<uint32_t>(smaller<int64_t>(share_, ops::kMaxLength));  // No cost is longer.
      const auto before = static_cast<int>(start < 0 ? ceil_div(static_cast<uint32_t>(-start), span) : 0);
      const auto after = static_cast<int>(ceil_div(static_cast<uint32_t>(tiles - end), span));
      return {s,
              {(origin + first) * kBlockN, (origin + end) * kBlockN},
              {worker_ - before, before + 1 + after},
              worker_};
    }
    return {};
  }

 private:
  template <class Problem>
  static TENON_DEVICE int cost(const Problem& problem, const Sequence& s) {
    const KeyRange keys = problem.visible(s, 0, s.queries - 1);
    return s.queries == 0 ? 0 : kOverhead + ceil_div(keys.end, kBlockN) - keys.begin / kBlockN;
  }

  int worker_, next_, end_;
  int64_t start_;  ///< Of the next sequence, counted from the start of the share
  int64_t share_;
};

/// Runs the grid dependency wait, and calls visit(split) for each of a worker's splits. For a whole wave.
///
/// The first split is worked out beforehand, from lengths that may yet change, and given to guess(split),
/// which may prefetch. It stands if all that it was worked out from is still the same after the wait.
template <int kBlockN, int kOverhead, class Problem, class Guess, class Visit>
TENON_DEVICE void each_split(const Problem& problem, int worker, const Partials& partials, Guess guess,
                             Visit visit) {
  using Scheduler = SplitKvScheduler<kBlockN, kOverhead>;
  const typename Scheduler::Run early(problem);
  Scheduler scheduler(problem, early, worker, partials);
  const int upcoming = scheduler.upcoming();
  KvSplit split = scheduler.next(problem);
  const Sequence guessed = split.sequence;
  if (guessed.keys > 0) guess(split);
  grid_dependency_wait();

  const Sequence s = problem.sequence(guessed.index);
  const typename Scheduler::Run run(problem);
  const bool stands = run.cost == early.cost && run.longest == early.longest && guessed.index == upcoming &&
                      s.queries > 0 && s.first_query == guessed.first_query && s.queries == guessed.queries &&
                      s.first_key == guessed.first_key && s.keys == guessed.keys;
  if (any_lane(!stands)) {
    scheduler = Scheduler(problem, run, worker, partials);
    split = scheduler.next(problem);
  }
  for (; split.sequence.queries > 0; split = scheduler.next(problem)) visit(split);
}

/// Writes four neighbouring elements of a finished row. kRegular promises four aligned ones of 16 bits.
template <bool kRegular = false>
TENON_DEVICE void write_four(const AttentionProblem& problem, int token, int head, int d, Four acc,
                             float factor) {
  Floats values{};
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) values.v[e] = acc.v[e] * factor;
  const int count = smaller(problem.kv.v.head_size - d, 4);
  F16* const target = problem.out.row<F16>(token, head) + d;
  if (!kRegular && ops::is_fp8(problem.out_dtype))
    return scatter(problem.out.row<Fp8>(token, head) + d, from_floats<Fp8>(values), count);
  const Pack rounded = from_floats(problem.out_dtype, values);
  if (kRegular || (count == 4 && reinterpret_cast<std::uintptr_t>(target) % 8 == 0)) {
    *reinterpret_cast<Words<2>*>(target) = {rounded.word[0], rounded.word[1]};
  } else {
    scatter(target, rounded, count);
  }
}

}  // namespace tenon::gpu
