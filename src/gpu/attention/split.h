// How the streaming kernel divides a ragged batch, and where it leaves partial results.
//
// The key tiles of all sequences are laid end to end, each sequence after one tile's worth of overhead, and
// every worker takes an equal stretch. Each worker derives its stretch from the lengths on the device, so
// there is no planning launch and a captured graph stays balanced when lengths change.
//
// A sequence that lies within one stretch is finished there. Any other leaves a partial result in each worker
// that it touches. A worker holds at most two: one that it continues, and one that it starts.
#pragma once

#include "gpu/attention/panels.h"
#include "ops/backend.h"

namespace tenon::gpu {

/// The workers that share a sequence.
struct Sharers {
  int first, count;
};

struct Split {
  int workers;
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
};

/// Joins the partial results. The launcher is in attention_combine.cu.
void attention_combine(const AttentionProblem& p, const Split& split, const ops::Launch& where);

TENON_DEVICE int tile_cost(const AttentionProblem& p, const Sequence& s) {
  const KeyRange keys = p.visible(s, 0, s.queries - 1);
  return s.queries == 0 ? 0 : 1 + ceil_div(keys.end, kPanelKeys) - keys.begin / kPanelKeys;
}

/// A worker's part of one sequence.
struct Piece {
  Sequence sequence;
  KeyRange keys;  ///< Whole tiles; it may be empty, and may overhang the visible keys.
  Sharers sharers;
};

/// Calls visit(piece) for each of a worker's pieces. All lanes of the wave get the same.
template <class Visit>
TENON_DEVICE void each_piece(const AttentionProblem& p, int worker, int workers, Visit visit) {
  // Each lane adds up a run of sequences; the walk then starts at the run that holds the stretch's start.
  const int run = ceil_div(p.batch, kWave);
  int64_t run_cost = 0;
  for (int b = lane() * run; b < smaller((lane() + 1) * run, p.batch); ++b)
    run_cost += tile_cost(p, p.sequence(b));
  const int64_t run_end = running_sum(run_cost);
  const int64_t total = shuffle(run_end, kWave - 1);
  const int64_t stretch = ceil_div(total, workers);
  if (worker * stretch >= total) return;
  const int holder = first_lane(run_end > worker * stretch);

  // Where sequence b starts, counted from the start of the stretch.
  int64_t start = shuffle(run_end - run_cost, holder) - worker * stretch;
  for (int b = holder * run; b < p.batch && start < stretch; ++b) {
    const Sequence s = p.sequence(b);
    const int cost = tile_cost(p, s);
    if (cost > 0 && start + cost > 0) {
      const int origin = p.visible(s, 0, s.queries - 1).begin / kPanelKeys - 1;
      const auto first = static_cast<int>(larger<int64_t>(-start, 1));
      const auto end = static_cast<int>(smaller<int64_t>(stretch - start, cost));
      const auto before = static_cast<int>(start < 0 ? ceil_div(-start, stretch) : 0);
      const auto after = static_cast<int>((start + cost - 1) / stretch);
      visit(Piece{s,
                  {(origin + first) * kPanelKeys, (origin + end) * kPanelKeys},
                  {worker - before, before + 1 + after}});
    }
    start += cost;
  }
}

/// Writes four neighbouring elements of a finished row.
TENON_DEVICE void write_four(const AttentionProblem& p, int token, int head, int d, Four sums, float factor) {
  Floats values{};
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) values.v[e] = sums.v[e] * factor;
  const int count = smaller(p.kv.v.head_size - d, 4);
  if (ops::is_fp8(p.out_dtype)) {
    scatter(p.out.row<Fp8>(token, head) + d, from_floats<Fp8>(values), count);
  } else {
    scatter(p.out.row<F16>(token, head) + d,
            p.out_dtype == DType::BF16 ? from_floats<Bf16>(values) : from_floats<F16>(values), count);
  }
}

}  // namespace tenon::gpu
