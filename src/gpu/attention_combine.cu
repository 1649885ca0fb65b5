// Joins the partial results of the streaming attention kernel.
//
//   out = sum_w exp2(s_w) o_w / (sum_w exp2(s_w) + exp(sink))      over the workers w that share the sequence
//
// The partials are laid out as attention/split.h says. An item is 4 * kWave elements of one output row. One
// wave takes an item, or, when sequences are few and so have many partials, the whole block does. The order
// of the sum is fixed.
#include "gpu/attention/split.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWave;
constexpr int kInFlight = 8;

/// A weighted sum with weights exp2(log2_weight - top).
struct Blend {
  Four values;
  float top, sum;

  TENON_DEVICE void add(const Blend& other) {
    const float new_top = fmaxf(top, other.top);
    const float base = new_top == -INFINITY ? 0 : new_top;
    const float own = fast_exp2(top - base);
    const float added = fast_exp2(other.top - base);
    top = new_top;
    sum = sum * own + other.sum * added;
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) values.v[e] = values.v[e] * own + other.values.v[e] * added;
  }
};

TENON_INLINE int items_per_row(const Split& split) { return ceil_div(split.partial_width, 4 * kWave); }

__global__ void __launch_bounds__(kThreads)
    attention_combine_kernel(const AttentionProblem p, const Split split, const int team) {
  __shared__ Blend blends[kWaves][kWave];
  const int64_t item = (block_index() * kWaves + wave_index()) / team;
  const int64_t row = item / items_per_row(split);
  const int d = 4 * (static_cast<int>(item % items_per_row(split)) * kWave + lane());
  const int head = static_cast<int>(row % p.heads);
  const int query = static_cast<int>(row / p.heads % p.max_queries);
  const int64_t b = row / p.heads / p.max_queries;
  await_inputs();
  if (b >= p.batch) return;
  const Sequence s = p.sequence(static_cast<int>(b));
  const Sharers sharers = split.sharers[b];  // Holds nothing if the sequence has no queries.
  if (query >= s.queries || sharers.count == 1) return;

  Blend blend{{}, -INFINITY, 0};
  for (int first = wave_index() % team; first < sharers.count; first += team * kInFlight) {
    Blend loaded[kInFlight];
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int sharer = first + i * team;
      loaded[i] = {{}, -INFINITY, 1};
      if (sharer >= sharers.count || d >= split.partial_width) continue;
      const int64_t partial = split.partial_row(p, sharers.first + sharer, sharer == 0, query, head);
      loaded[i].values = *reinterpret_cast<const Four*>(split.values + partial * split.partial_width + d);
      loaded[i].top = split.log2_sums[partial];
    }
    TENON_UNROLL
    for (const Blend& part : loaded) blend.add(part);
  }

  if (team > 1) {
    blends[wave_index()][lane()] = blend;
    __syncthreads();
    if (wave_index() > 0) return;
    TENON_UNROLL
    for (int wave = 1; wave < kWaves; ++wave) blend.add(blends[wave][lane()]);
  }
  const float factor = close_row(p, s.first_query + query, head, blend.top, blend.sum, d == 0);
  write_four(p, s.first_query + query, head, d, blend.values, factor);
}

}  // namespace

void attention_combine(const AttentionProblem& p, const Split& split, const ops::Launch& where) {
  const int team = split.workers > kInFlight * p.batch ? kWaves : 1;
  const int64_t items = int64_t{p.batch} * p.max_queries * p.heads * items_per_row(split);
  launch(attention_combine_kernel, {ceil_div(items * team, kWaves), kThreads}, where, p, split, team);
}

}  // namespace tenon::gpu
