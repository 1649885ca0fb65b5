// Each token's experts, from its row of logits [experts | shared]:
//   score = softmax or sigmoid of the logits;  key = score + bias, or with no bias the logit
//   ids = the k largest keys in the kept groups;  weights = scale * score[ids] (/ their sum)
// An item is a token, whose scores and keys lie on the stack. Every key is finite, so -inf marks one that is
// taken or in a dropped group, and k passes for the largest give k distinct ids.
#include <algorithm>

#include "core/kernel.h"
#include "cpu/common/convert.h"
#include "cpu/common/functions.h"
#include "cpu/common/parallel.h"
#include "ops/routing/problem.h"

namespace tenon::cpu {
namespace {

using ops::RouteProblem;

/// A value for each expert, with room to read a whole vector from any of them.
struct ByExpert {
  alignas(kCacheLine) float values[ops::kMaxExperts + kLanes];
};

/// read_row, and then ops::tamed.
void read_tamed(float* target, const void* source, DType type, int count) {
  read_row(target, source, type, count);
  for (int i = 0; i < count; i += kLanes) {
    store(target + i, min(max(load(target + i), splat(-__FLT_MAX__)), splat(__FLT_MAX__)));
  }
}

TENON_INLINE float largest(const float* x, int count) {
  Floats peak = splat(-kInfinity);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) peak = max(load(x + i), peak);
  if (i < count) peak = lane_indices() < count - i ? max(load(x + i), peak) : peak;
  return max_lanes(peak);
}

/// The lowest index of the largest. Whatever follows the values has a higher one, so it needs no mask.
int best(const float* x, int count) {
  const float peak = largest(x, count);
  Floats negated = splat(-kInfinity), indices = -to_floats(lane_indices());
  for (int i = 0; i < count; i += kLanes, indices -= kLanes) {
    negated = max(load(x + i) == peak ? indices : splat(-kInfinity), negated);
  }
  return static_cast<int>(-max_lanes(negated));
}

void score(const RouteProblem& p, const float* logits, float* scores) {
  if (!p.softmax) {
    for (int i = 0; i < p.experts; i += kLanes) store(scores + i, sigmoid(load(logits + i)));
    return;
  }
  const float peak = largest(logits, p.experts);
  Floats sums{};
  for (int i = 0; i < p.experts; i += kLanes) {
    const Floats e = keep_first(exp2_negative((load(logits + i) - peak) * kLog2E), p.experts - i);
    store(scores + i, e);
    sums += e;
  }
  const float inverse = 1 / sum_lanes(sums);
  for (int i = 0; i < p.experts; i += kLanes) store(scores + i, load(scores + i) * inverse);
}

void drop_groups(const RouteProblem& p, float* keys) {
  const int size = p.experts / p.groups;
  ByExpert buffer;
  float* ranks = buffer.values;
  store(ranks + p.groups / kLanes * kLanes, Floats{});
  for (int g = 0; g < p.groups; ++g) {
    float* group = keys + g * size;
    if (p.bias && size > 1) {
      float& top = group[best(group, size)];
      const float first = std::exchange(top, -kInfinity);
      ranks[g] = ops::tamed(first + largest(group, size));
      top = first;
    } else {
      ranks[g] = largest(group, size);
    }
  }
  for (int kept = 0; kept < p.kept_groups; ++kept) ranks[best(ranks, p.groups)] = -kInfinity;
  for (int g = 0; g < p.groups; ++g) {
    if (ranks[g] == -kInfinity) continue;
    for (int i = 0; i < size; i += kLanes) store(keys + g * size + i, splat(-kInfinity), size - i);
  }
}

void route_token(const RouteProblem& p, const float* bias, int token) {
  const void* logits = element(p.logits.data, p.dtype, p.logits.offset(token));
  ByExpert key_buffer, score_buffer;
  float *keys = key_buffer.values, *scores = score_buffer.values;
  store(keys + round_up(p.experts, kLanes), Floats{});
  read_tamed(keys, logits, p.dtype, p.experts);
  score(p, keys, scores);
  for (int i = 0; p.bias && i < p.experts; i += kLanes) store(keys + i, load(scores + i) + load(bias + i));
  if (p.kept_groups < p.groups) drop_groups(p, keys);

  auto* weights = p.weights.row<float>(token);
  float sum = 0;
  for (int j = 0; j < p.top_k; ++j) {
    const int id = best(keys, p.experts);
    keys[id] = -kInfinity;
    p.ids.row<int>(token)[j] = id;
    if (p.source_rows.data) p.source_rows.row<int>(token)[j] = j * p.tokens + token;
    weights[j] = scores[id];
    sum += scores[id];
  }
  if (p.renormalize && sum < ops::kFaintScores) {
    const int* ids = p.ids.row<int>(token);
    read_tamed(keys, logits, p.dtype, p.experts);
    float peak = -kInfinity;
    for (int j = 0; j < p.top_k; ++j) peak = larger(peak, keys[ids[j]]);
    sum = 0;
    for (int j = 0; j < p.top_k; ++j) sum += weights[j] = ops::faint_score(keys[ids[j]], peak);
  }
  const float divisor = p.renormalize && sum > 0 ? sum : 1;
  for (int j = 0; j < p.top_k; ++j) weights[j] = weights[j] / divisor * p.scale;

  read_tamed(keys, element(logits, p.dtype, p.experts), p.dtype, p.shared);
  for (int i = 0; i < p.shared; i += kLanes)
    store(weights + p.top_k + i, sigmoid(load(keys + i)), p.shared - i);
  if (p.is_padding(token)) {
    std::fill_n(p.ids.row<int>(token), p.top_k, -1);
    std::fill_n(weights, p.top_k + p.shared, 0.0F);
  }
}

void run_route(const RouteProblem& p, const ops::Launch& /*launch*/) {
  ByExpert bias;
  if (p.bias) read_tamed(bias.values, p.bias, p.bias_dtype, p.experts);
  parallel_for(p.tokens, int64_t{p.experts} * (p.top_k + 4),
               [&](int64_t token) { route_token(p, bias.values, static_cast<int>(token)); });
}

const ops::Entry<ops::RouteProblem> kEntry({.name = "cpu.route", .launch = run_route});

}  // namespace
}  // namespace tenon::cpu
