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

#include "core/backend.h"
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
  int partial_width;  ///< Floats in a row of `values`
  Sharers* sharers;   ///< [batch]
  float* log2_sums;   ///< [2 * workers, max_queries, heads]
  float* values;      ///< [2 * workers, max_queries, heads, partial_width], normalised

  /// Lays the arrays out in `workspace`, and returns the bytes that they take.
  std::size_t place(const AttentionProblem& p, void* workspace) {
    if (workers == 1) return 0;
    const std::size_t rows = std::size_t{2} * workers * p.max_queries * p.heads;
    const std::size_t values_bytes = rows * partial_width * sizeof(float);
    const std::size_t sums_bytes = rows * sizeof(float);
    if (workspace != nullptr) {
      values = static_cast<float*>(workspace);
      log2_sums = values + rows * partial_width;
      sharers = reinterpret_cast<Sharers*>(log2_sums + rows);
    }
    return values_bytes + sums_bytes + p.batch * sizeof(Sharers);
  }

  TENON_DEVICE int64_t partial_row(const AttentionProblem& p, int worker, bool starts, int query,
                                   int head) const {
    return (int64_t{2 * worker + (starts ? 1 : 0)} * p.max_queries + query) * p.heads + head;
  }
  TENON_DEVICE int64_t partial_row(const AttentionProblem& p, const Piece& piece,
                                   const PackedRow& row) const {
    return partial_row(p, piece.worker, piece.worker == piece.sharers.first, row.query, row.head);
  }

  /// For one thread of each worker.
  TENON_DEVICE void record(const Piece& piece) const {
    if (workers > 1 && piece.worker == piece.sharers.first) sharers[piece.sequence.index] = piece.sharers;
  }

  /// `close_row`, for a row that has seen all the keys of a piece.
  template <class Weight>
  TENON_DEVICE float close(const AttentionProblem& p, const Piece& piece, const PackedRow& row, float top,
                           float sum, bool writes_sum) const {
    writes_sum = writes_sum && row.live && lane_quad() == 0;
    if (piece.whole()) return close_row<Weight>(p, row.token, row.head, top, sum, writes_sum);
    const RowTotal total = row_total<Weight>(top, sum, -INFINITY);
    if (writes_sum) log2_sums[partial_row(p, piece, row)] = total.log2_sum;
    return total.factor;
  }
};

/// `workers` is the most that are wanted.
inline Split plan_split(const AttentionProblem& p, int workers, int least_keys) {
  const int64_t most = int64_t{p.batch} * ceil_div(p.max_keys, least_keys);
  workers = static_cast<int>(larger<int64_t>(smaller<int64_t>(workers, most), 1));
  return {workers, ops::Divisor(workers), ceil_div(p.kv.v.head_size, 4) * 4, nullptr, nullptr, nullptr};
}

/// Joins the partial results. The launcher is in attention_combine.cu.
void attention_combine(const AttentionProblem& p, const Split& split, const ops::Launch& where);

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
    TENON_DEVICE explicit Run(const Problem& p) {
      const int length = ceil_div(p.batch, kWave);
      for (int b = lane() * length; b < smaller((lane() + 1) * length, p.batch); ++b) {
        const int own = PieceWalk::cost(p, p.sequence(b));
        cost += own;
        longest = larger(longest, own);
      }
    }
  };

  /// For a whole wave, whose lanes all get the same.
  TENON_DEVICE PieceWalk(const AttentionProblem& p, Run run, int worker, const Split& split)
      : worker_(worker), end_(p.batch) {
    const int64_t run_end = p.batch > 1 ? running_sum(run.cost) : uniform(run.cost);
    const int64_t padded = shuffle(run_end, kWave - 1) + split.workers - 1;
    stretch_ =
        padded <= INT32_MAX ? split.by_workers.divide(static_cast<int>(padded)) : padded / split.workers;
    const int holder = first_lane(run_end > worker * stretch_);
    next_ = holder * ceil_div(p.batch, kWave);
    start_ = shuffle(run_end - run.cost, holder % kWave) - worker * stretch_;

    const int dealt = split.by_workers.divide(p.batch + split.workers - 1);
    if (const int64_t most = int64_t{dealt} * wave_max(run.longest); 16 * most <= 17 * stretch_) {
      next_ = worker * dealt;
      end_ = smaller(next_ + dealt, p.batch);
      start_ = 0;
      stretch_ = most;
    }
  }

  /// The sequence that `next` looks at first.
  TENON_DEVICE int upcoming() const { return next_; }

  /// After the last piece comes one with no queries.
  template <class Problem>
  TENON_DEVICE Piece next(const Problem& p) {
    while (next_ < end_ && start_ < stretch_) {
      const Sequence s = p.sequence(next_++);
      const int tiles = cost(p, s);
      const int64_t start = start_;
      start_ += tiles;
      if (tiles == 0 || start_ <= 0) continue;
      const int origin = p.visible(s, 0, s.queries - 1).begin / kKeys - kOverhead;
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
  static TENON_DEVICE int cost(const Problem& p, const Sequence& s) {
    const KeyRange keys = p.visible(s, 0, s.queries - 1);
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
TENON_DEVICE void await_pieces(const Problem& p, int worker, const Split& split, Guess guess, Visit visit) {
  using Walk = PieceWalk<kKeys, kOverhead>;
  const typename Walk::Run early(p);
  Walk walk(p, early, worker, split);
  const int upcoming = walk.upcoming();
  Piece piece = walk.next(p);
  const Sequence guessed = piece.sequence;
  if (guessed.keys > 0) guess(piece);
  await_inputs();

  const Sequence s = p.sequence(guessed.index);
  const typename Walk::Run run(p);
  const bool stands = run.cost == early.cost && run.longest == early.longest && guessed.index == upcoming &&
                      s.queries > 0 && s.first_query == guessed.first_query && s.queries == guessed.queries &&
                      s.first_key == guessed.first_key && s.keys == guessed.keys;
  if (any_lane(!stands)) {
    walk = Walk(p, run, worker, split);
    piece = walk.next(p);
  }
  for (; piece.sequence.queries > 0; piece = walk.next(p)) visit(piece);
}

/// Writes four neighbouring elements of a finished row. kRegular promises four aligned ones of 16 bits.
template <bool kRegular = false>
TENON_DEVICE void write_four(const AttentionProblem& p, int token, int head, int d, Four sums, float factor) {
  Floats values{};
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) values.v[e] = sums.v[e] * factor;
  const int count = smaller(p.kv.v.head_size - d, 4);
  F16* const target = p.out.row<F16>(token, head) + d;
  if (!kRegular && ops::is_fp8(p.out_dtype))
    return scatter(p.out.row<Fp8>(token, head) + d, from_floats<Fp8>(values), count);
  const Pack rounded = from_floats(p.out_dtype, values);
  if (kRegular || (count == 4 && reinterpret_cast<std::uintptr_t>(target) % 8 == 0)) {
    *reinterpret_cast<Words<2>*>(target) = {rounded.word[0], rounded.word[1]};
  } else {
    scatter(target, rounded, count);
  }
}

}  // namespace tenon::gpu
