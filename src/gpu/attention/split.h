// How the decode kernels divide a ragged batch, and where they leave partial results.
//
// The key tiles of all sequences are laid end to end, each sequence after a few tiles' worth of overhead,
// and every worker takes an equal stretch. Each worker derives its stretch from the lengths on the device, so
// there is no planning launch and a captured graph stays balanced when lengths change.
//
// If the sequences are so alike that dealing them out whole costs a worker little more, that is done instead.
//
// A sequence that lies within one stretch is finished there. Any other leaves a partial result in each worker
// that it touches. A worker holds at most two: one that it continues, and one that it starts.
#pragma once

#include "core/kernel.h"
#include "gpu/attention/panels.h"
#include "gpu/attention/rows.h"

namespace tenon::gpu {

/// The workers that share a sequence.
struct Sharers {
  int first, count;
};

/// A worker's part of one sequence.
struct Piece {
  Sequence sequence;
  KeyRange keys;  ///< Whole tiles; it may be empty, and may overhang the visible keys.
  Sharers sharers;
  int worker;

  TENON_DEVICE bool whole() const { return sharers.count == 1; }
};

struct Split {
  int workers;
  ops::Divisor by_workers;
  int partial_width;           ///< Floats in a row of `values`
  Sharers* sharers = nullptr;  ///< [batch]
  float* log2_sums = nullptr;  ///< [2 * workers, max_queries, heads]
  float* values = nullptr;     ///< [2 * workers, max_queries, heads, partial_width], normalised

  /// With a worker for each of the launch's splits. Its workspace may be null.
  Split(const AttentionProblem& problem, const ops::Launch& launch)
      : workers(launch.config.splits),
        by_workers(workers),
        partial_width(ceil_div(problem.kv.v.head_size, 4) * 4) {
    if (workers == 1 || launch.workspace == nullptr) return;
    values = static_cast<float*>(launch.workspace);
    log2_sums = values + rows(problem) * partial_width;
    sharers = reinterpret_cast<Sharers*>(log2_sums + rows(problem));
  }

  std::size_t rows(const AttentionProblem& problem) const {
    return std::size_t{2} * workers * problem.max_queries * problem.heads;
  }

  TENON_DEVICE int64_t partial_row(const AttentionProblem& problem, int worker, bool starts, int query,
                                   int head) const {
    return (int64_t{2 * worker + (starts ? 1 : 0)} * problem.max_queries + query) * problem.heads + head;
  }
  TENON_DEVICE int64_t partial_row(const AttentionProblem& problem, const Piece& piece,
                                   const PackedRow& row) const {
    return partial_row(problem, piece.worker, piece.worker == piece.sharers.first, row.query, row.head);
  }

  /// For one thread of each worker.
  TENON_DEVICE void record(const Piece& piece) const {
    if (workers > 1 && piece.worker == piece.sharers.first) sharers[piece.sequence.index] = piece.sharers;
  }

  /// `close_row`, for a row that has seen all the keys of a piece.
  template <class Weight>
  TENON_DEVICE float close(const AttentionProblem& problem, const Piece& piece, const PackedRow& row,
                           float top, float sum, bool writes_sum) const {
    writes_sum = writes_sum && row.live && lane_quad() == 0;
    if (piece.whole()) return close_row<Weight>(problem, row.token, row.head, top, sum, writes_sum);
    const RowTotal total = row_total<Weight>(top, sum, -INFINITY);
    if (writes_sum) log2_sums[partial_row(problem, piece, row)] = total.log2_sum;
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
  const Split split(problem, {.config = launch.config});
  if (split.workers == 1) return 0;
  return split.rows(problem) * (split.partial_width + 1) * sizeof(float) + problem.batch * sizeof(Sharers);
}

/// Joins the partial results. The launcher is in combine.cu.
void attention_combine(const AttentionProblem& problem, const Split& split, const ops::Launch& launch);

/// Goes through a worker's pieces, in tiles of kKeys. To begin and end one takes as long as kOverhead tiles.
template <int kKeys, int kOverhead>
class PieceWalk {
 public:
  PieceWalk() = default;

  /// Each lane adds up a run of sequences; the walk then starts at the run that holds the stretch's start.
  struct Run {
    int64_t cost = 0;
    int longest = 0;

    template <class Problem>
    TENON_DEVICE explicit Run(const Problem& problem) {
      const int length = ceil_div(problem.batch, kWave);
      for (int b = lane() * length; b < smaller((lane() + 1) * length, problem.batch); ++b) {
        const int own = PieceWalk::cost(problem, problem.sequence(b));
        cost += own;
        longest = larger(longest, own);
      }
    }
  };

  /// For a whole wave, whose lanes all get the same.
  TENON_DEVICE PieceWalk(const AttentionProblem& problem, Run run, int worker, const Split& split)
      : worker_(worker), end_(problem.batch) {
    const int64_t run_end = problem.batch > 1 ? running_sum(run.cost) : uniform(run.cost);
    const int64_t padded = shuffle(run_end, kWave - 1) + split.workers - 1;
    stretch_ =
        padded <= INT32_MAX ? split.by_workers.divide(static_cast<int>(padded)) : padded / split.workers;
    const int holder = first_lane(run_end > worker * stretch_);
    next_ = holder * ceil_div(problem.batch, kWave);
    start_ = shuffle(run_end - run.cost, holder % kWave) - worker * stretch_;

    const int dealt = split.by_workers.divide(problem.batch + split.workers - 1);
    if (const int64_t most = int64_t{dealt} * wave_max(run.longest); 16 * most <= 17 * stretch_) {
      next_ = worker * dealt;
      end_ = smaller(next_ + dealt, problem.batch);
      start_ = 0;
      stretch_ = most;
    }
  }

  /// The sequence that `next` looks at first.
  TENON_DEVICE int upcoming() const { return next_; }

  /// After the last piece comes one with no queries.
  template <class Problem>
  TENON_DEVICE Piece next(const Problem& problem) {
    while (next_ < end_ && start_ < stretch_) {
      const Sequence s = problem.sequence(next_++);
      const int tiles = cost(problem, s);
      const int64_t start = start_;
      start_ += tiles;
      if (tiles == 0 || start_ <= 0) continue;
      const int origin = problem.visible(s, 0, s.queries - 1).begin / kKeys - kOverhead;
      const auto first = static_cast<int>(larger<int64_t>(-start, kOverhead));
      const auto end = static_cast<int>(smaller<int64_t>(stretch_ - start, tiles));
      const auto span =
          static_cast<uint32_t>(smaller<int64_t>(stretch_, ops::kMaxLength));  // No cost is longer.
      const auto before = static_cast<int>(start < 0 ? ceil_div(static_cast<uint32_t>(-start), span) : 0);
      const auto after = static_cast<int>(ceil_div(static_cast<uint32_t>(tiles - end), span));
      return {s,
              {(origin + first) * kKeys, (origin + end) * kKeys},
              {worker_ - before, before + 1 + after},
              worker_};
    }
    return {};
  }

 private:
  template <class Problem>
  static TENON_DEVICE int cost(const Problem& problem, const Sequence& s) {
    const KeyRange keys = problem.visible(s, 0, s.queries - 1);
    return s.queries == 0 ? 0 : kOverhead + ceil_div(keys.end, kKeys) - keys.begin / kKeys;
  }

  int worker_, next_, end_;
  int64_t start_;  ///< Of the next sequence, counted from the start of the stretch
  int64_t stretch_;
};

/// Waits for the kernel ahead, and calls visit(piece) for each of a worker's pieces. For a whole wave.
///
/// The first piece is worked out beforehand, from lengths that may yet change, and given to guess(piece),
/// which may prefetch. It stands if all that it was worked out from is still the same after the wait.
template <int kKeys, int kOverhead, class Problem, class Guess, class Visit>
TENON_DEVICE void await_pieces(const Problem& problem, int worker, const Split& split, Guess guess,
                               Visit visit) {
  using Walk = PieceWalk<kKeys, kOverhead>;
  const typename Walk::Run early(problem);
  Walk walk(problem, early, worker, split);
  const int upcoming = walk.upcoming();
  Piece piece = walk.next(problem);
  const Sequence guessed = piece.sequence;
  if (guessed.keys > 0) guess(piece);
  await_inputs();

  const Sequence s = problem.sequence(guessed.index);
  const typename Walk::Run run(problem);
  const bool stands = run.cost == early.cost && run.longest == early.longest && guessed.index == upcoming &&
                      s.queries > 0 && s.first_query == guessed.first_query && s.queries == guessed.queries &&
                      s.first_key == guessed.first_key && s.keys == guessed.keys;
  if (any_lane(!stands)) {
    walk = Walk(problem, run, worker, split);
    piece = walk.next(problem);
  }
  for (; piece.sequence.queries > 0; piece = walk.next(problem)) visit(piece);
}

/// Writes four neighbouring elements of a finished row. kRegular promises four aligned ones of 16 bits.
template <bool kRegular = false>
TENON_DEVICE void write_four(const AttentionProblem& problem, int token, int head, int d, Four sums,
                             float factor) {
  Floats values{};
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) values.v[e] = sums.v[e] * factor;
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
