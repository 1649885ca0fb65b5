// Top-k routing (route.cu has the formula) with a wave for each token, and no shared memory or barrier.
//
// A lane holds the keys of kSlots adjacent experts, so a group is a few whole lanes. The experts are
// picked in turn, each by two reductions: one for the best key, and one for the lowest id that has it. Lane j
// keeps pick j, and scores it from its logit.
#include <bit>

#include "core/kernel.h"
#include "gpu/routing/keys.h"

namespace tenon::gpu {
namespace {

using ops::RouteProblem;
using ops::tamed;

constexpr int kWaves = 4;
constexpr int kMostSlots = 16;

struct Schedule {
  int group_lanes;  ///< A power of two, if groups are dropped
  int pick_lanes;   ///< The power of two that holds the picks
  bool logits_aligned, bias_aligned;
};

template <int kSlots>
class WaveRouter {
 public:
  TENON_DEVICE WaveRouter(const RouteProblem& problem, const Schedule& schedule, int token)
      : problem_(problem), schedule_(schedule), token_(token), first_(kSlots * lane()) {}

  TENON_DEVICE void score_experts() {
    float values[kSlots], biases[kSlots];
    read(values, problem_.dtype, problem_.logits.data, problem_.logits.offset(token_),
         schedule_.logits_aligned);
    if (problem_.bias != nullptr) read(biases, problem_.bias_dtype, problem_.bias, 0, schedule_.bias_aligned);
    set_keys(values);
    if (problem_.softmax) {
      max_ = value_of(wave_max(best_key()));
      if (problem_.bias != nullptr || !problem_.renormalize) {  // Or else the sum cancels.
        float sum = 0;
        TENON_UNROLL
        for (int i = 0; i < kSlots; ++i) sum += first_ + i < problem_.experts ? expf(values[i] - max_) : 0;
        inverse_sum_ = 1 / group_sum(sum);
      }
    }
    if (problem_.bias == nullptr) return;
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) values[i] = score(values[i]) + biases[i];
    set_keys(values);
  }

  TENON_DEVICE void drop_groups() {
    BestTwo two{};
    TENON_UNROLL
    for (const uint32_t key : keys_) two = BestTwo::of(two, {key, 0});
    two = reduce_group(two, schedule_.group_lanes, [](BestTwo a, BestTwo b) { return BestTwo::of(a, b); });
    const uint32_t own =
        problem_.bias != nullptr ? key_of(value_of(two.best) + value_of(two.second)) : two.best;
    int better = 0;
    for (int other = 0; other < problem_.groups; ++other) {
      const int source = other * schedule_.group_lanes;
      better += shuffle(own, source) > own - (source + schedule_.group_lanes <= lane() ? 1 : 0) ? 1 : 0;
    }
    TENON_UNROLL
    for (uint32_t& key : keys_) key = better < problem_.kept_groups ? key : 0;
  }

  /// Returns pick j to lane j, and expert 0 to the lanes past the last.
  TENON_DEVICE int pick() {
    if (problem_.bias == nullptr && problem_.dtype != DType::F32) return pick_tagged();
    int own = 0;
    TENON_NO_UNROLL
    for (int j = 0; j < problem_.top_k; ++j) {
      const uint32_t best = best_key(), overall = wave_max(best);
      int slot = kSlots - 1;
      TENON_UNROLL
      for (int i = kSlots - 2; i >= 0; --i) slot = keys_[i] == best ? i : slot;
      const auto id =
          static_cast<int>(~wave_max(best == overall ? ~static_cast<uint32_t>(first_ + slot) : 0));
      TENON_UNROLL
      for (int i = 0; i < kSlots; ++i) keys_[i] = id - first_ == i ? 0 : keys_[i];
      if (lane() == j) own = id;
    }
    return own;
  }

  TENON_DEVICE void write(int id, bool padding) const {
    const int j = lane();
    const bool picked = j < problem_.top_k;
    const float own = logit(id);
    float weight = picked ? score(own) : 0;
    float total = problem_.renormalize ? group_sum(weight, schedule_.pick_lanes) : 1;
    if (any_lane(picked && total < ops::kFaintScores)) {
      const float max = group_max(picked ? own : -INFINITY);
      weight = picked ? ops::faint_score(own, max) : 0;
      total = group_sum(weight);
    }
    float* const weights = problem_.weights.row<float>(token_);
    if (picked) {
      problem_.ids.row<int>(token_)[j] = padding ? -1 : id;
      weights[j] = padding || total == 0 ? 0 : weight / total * problem_.scale;
      if (problem_.source_rows.data != nullptr)
        problem_.source_rows.row<int>(token_)[j] = j * problem_.tokens + token_;
    }
    TENON_NO_UNROLL
    for (int s = j; s < problem_.shared; s += kWave)
      weights[problem_.top_k + s] = padding ? 0 : logistic(logit(problem_.experts + s));
  }

 private:
  /// The key of a 16-bit logit has low bits to spare for its id, so that one reduction finds both.
  TENON_DEVICE int pick_tagged() {
    constexpr uint32_t kTag = kMostSlots * kWave - 1;
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) keys_[i] = (keys_[i] | kTag) - (first_ + i);
    uint32_t own = kTag;
    TENON_NO_UNROLL
    for (int j = 0; j < problem_.top_k; ++j) {
      const uint32_t best = wave_max(best_key());
      TENON_UNROLL
      for (uint32_t& key : keys_) key = key == best ? 0 : key;
      if (lane() == j) own = best;
    }
    return static_cast<int>(~own & kTag);
  }

  TENON_DEVICE void read(float (&values)[kSlots], DType type, const void* data, int64_t offset,
                         bool aligned) const {
    with_stored_type(type, [&]<class T>(T /*tag*/) {
      TENON_UNROLL
      for (int slot = 0; slot < kSlots; slot += 8) {
        const int expert = first_ + slot;
        const Floats own =
            to_floats<T>(load(static_cast<const T*>(data) + offset + expert,
                              smaller(problem_.experts - expert, kSlots), aligned && kSlots >= 8));
        TENON_UNROLL
        for (int e = 0; e < smaller(kSlots, 8); ++e) values[slot + e] = tamed(own.v[e]);
      }
    });
  }

  TENON_DEVICE void set_keys(const float (&values)[kSlots]) {
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) keys_[i] = first_ + i < problem_.experts ? key_of(values[i]) : 0;
  }
  TENON_DEVICE uint32_t best_key() const {
    uint32_t best = 0;
    TENON_UNROLL
    for (const uint32_t key : keys_) best = larger(best, key);
    return best;
  }

  TENON_DEVICE float logit(int expert) const {
    return tamed(load_as(problem_.dtype, problem_.logits.data, problem_.logits.offset(token_) + expert));
  }
  TENON_DEVICE float score(float logit) const {
    return problem_.softmax ? expf(logit - max_) * inverse_sum_ : logistic(logit);
  }

  const RouteProblem& problem_;
  const Schedule& schedule_;
  const int token_, first_;
  float max_ = 0, inverse_sum_ = 1;  ///< Of the softmax
  uint32_t keys_[kSlots];
};

template <int kSlots>
__global__ void __launch_bounds__(kWaves* kWave)
    route_wave_kernel(const RouteProblem problem, const Schedule schedule) {
  const int token = block_number() * kWaves + uniform(wave_index());
  grid_dependency_wait(problem, schedule);
  if (token >= problem.tokens) return;
  const bool padding = problem.is_padding(token);
  WaveRouter<kSlots> router(problem, schedule, token);
  router.score_experts();
  if (problem.kept_groups < problem.groups) router.drop_groups();
  router.write(router.pick(), padding);
}

int slots(const RouteProblem& problem) {
  return larger(static_cast<int>(std::bit_ceil<unsigned>(ceil_div(problem.experts, kWave))), 4);
}
int group_lanes(const RouteProblem& problem) { return problem.experts / problem.groups / slots(problem); }

void launch_route(const RouteProblem& problem, const ops::Launch& launch) {
  const bool whole = problem.experts % 8 == 0;
  const Schedule schedule{group_lanes(problem), static_cast<int>(std::bit_ceil<unsigned>(problem.top_k)),
                          whole && problem.logits.aligned(size_of(problem.dtype)),
                          whole && ops::is_aligned(problem.bias, 16)};
  with_value<4, 8, kMostSlots>(slots(problem), [&]<int kSlots>() {
    launch_kernel(route_wave_kernel<kSlots>, {ceil_div(problem.tokens, kWaves), kWaves * kWave}, launch,
                  problem, schedule);
  });
}

ops::Need needs(const RouteProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (slots(problem) > kMostSlots || problem.top_k > kWave)
    return "at most 16 experts, and one pick, for each lane of a wave";
  const auto lanes = static_cast<unsigned>(group_lanes(problem));
  const bool in_lanes = std::has_single_bit(lanes) &&
                        static_cast<int>(lanes) * slots(problem) * problem.groups == problem.experts;
  return ops::unless(problem.kept_groups == problem.groups || in_lanes,
                     "groups that are a power of two of lanes");
}

/// In microseconds, as measured on an H100.
double cost(const RouteProblem& problem, const ops::DeviceInfo& device, const Config& /*config*/) {
  const double picking = problem.top_k * (0.04 + 0.006 * slots(problem));
  const double grouping = problem.kept_groups < problem.groups ? 0.85 : 0;
  return 1.5 + picking + grouping + (0.06 + 0.12 * picking + 0.07 * grouping) * problem.tokens / device.sms;
}

const ops::Entry<RouteProblem> kEntry(
    {.name = "gpu.route_wave", .needs = needs, .cost = cost, .launch = launch_route});

}  // namespace
}  // namespace tenon::gpu
