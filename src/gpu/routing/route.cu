// Top-k routing: picks each token's experts.
//
//   score = softmax or sigmoid(logit)
//   ids = the k best score + bias in the best groups;   weights = their scores
//
// The logits are [tokens, experts]. What is ranked is held as keys (keys.h).
//
// At decode the time is that of the longest chain of instructions, so nothing is picked in turn. A block owns
// a token, and a thread kSlots experts. The threads form at least k classes, and the least of the classes'
// best keys is a bar that k experts or more reach, but seldom many more. Those are listed, and each finds its
// place by counting the ones that beat it.
#include <bit>

#include "core/kernel.h"
#include "gpu/common/teams.h"
#include "gpu/routing/keys.h"

namespace tenon::gpu {
namespace {

using ops::kMaxTopK;
using ops::RouteProblem;
using ops::tamed;

constexpr int kMostThreads = 256;

struct Schedule {
  Teams block;
  ops::Divisor group_size;
  ops::Divisor team;  ///< Lanes that score a group; a power of two
  int classes;        ///< A power of two
};

struct alignas(8) Candidate {
  uint32_t id_complement, key;

  /// Larger is better, and a tie goes to the lower id.
  TENON_DEVICE std::uint64_t merit() const { return __builtin_bit_cast(std::uint64_t, *this); }
};

template <int kExperts>
struct Smem {
  uint32_t keys[kExperts];
  uint32_t group_keys[kExperts];
  float scores[kExperts];
  Candidate candidates[kExperts];
  uint32_t class_keys[kMaxTopK];
  int picks[kMaxTopK];
  float partials[2][kWave];
  int listed;
};

template <int kSlots>
class Router {
 public:
  using Memory = Smem<kSlots * kMostThreads>;

  TENON_DEVICE Router(const RouteProblem& problem, const Schedule& schedule, Memory& smem)
      : problem_(problem), schedule_(schedule), smem_(smem), threads_(schedule.block.threads) {
    if (thread_index() < kMaxTopK) smem.class_keys[thread_index()] = 0;
    if (thread_index() == 0) smem.listed = 0;
    __syncthreads();
  }

  TENON_DEVICE void score_experts() {
    uint32_t logit_bits[kSlots];
    uint32_t bias_bits[kSlots] = {};
    load_bits(logit_bits, problem_.dtype, problem_.logits.data, problem_.logits.offset(block_index()));
    if (problem_.bias != nullptr) load_bits(bias_bits, problem_.bias_dtype, problem_.bias, 0);
    float logits[kSlots];
    float scores[kSlots];
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) logits[i] = tamed(from_bits(problem_.dtype, logit_bits[i]));
    if (problem_.softmax) {
      softmax(scores, logits);
    } else {
      TENON_UNROLL
      for (int i = 0; i < kSlots; ++i) scores[i] = logistic(logits[i]);
    }
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const float biased = scores[i] + tamed(from_bits(problem_.bias_dtype, bias_bits[i]));
      keys_[i] = expert(i) < problem_.experts ? key_of(problem_.bias != nullptr ? biased : logits[i]) : 0;
      smem_.keys[expert(i)] = keys_[i];
      smem_.scores[expert(i)] = scores[i];
    }
  }

  TENON_DEVICE void drop_groups() {
    const int team = schedule_.team.value;
    const int size = schedule_.group_size.value;
    const int member = thread_index() & (team - 1);
    __syncthreads();
    TENON_NO_UNROLL
    for (int first = 0; first < problem_.groups; first += schedule_.team.divide(threads_)) {
      const int group = first + schedule_.team.divide(thread_index());
      BestTwo two{};
      TENON_NO_UNROLL
      for (int e = member; e < size && group < problem_.groups; e += team)
        two = BestTwo::of(two, {smem_.keys[group * size + e], 0});
      two = reduce_group(two, team, [](BestTwo a, BestTwo b) { return BestTwo::of(a, b); });
      if (problem_.bias != nullptr && two.second != 0)
        two.best = key_of(value_of(two.best) + value_of(two.second));
      if (group < problem_.groups && member == 0) smem_.group_keys[group] = two.best;
    }
    __syncthreads();
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const int group = schedule_.group_size.divide(smaller(expert(i), problem_.experts - 1));
      const uint32_t own = smem_.group_keys[group];
      int better = 0;
      for (int other = 0; other < problem_.groups; ++other)
        better += smem_.group_keys[other] > own - (other < group ? 1 : 0) ? 1 : 0;
      if (better >= problem_.kept_groups) keys_[i] = 0;
    }
  }

  TENON_DEVICE void list_candidates() {
    uint32_t best = 0;
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) best = larger(best, keys_[i]);
    atomicMax(&smem_.class_keys[thread_index() & (schedule_.classes - 1)], best);
    __syncthreads();
    uint32_t bar = ~0U;
    TENON_UNROLL
    for (int c = 0; c < kMaxTopK; c += kWave)
      bar = smaller(bar, smem_.class_keys[(c + lane()) & (schedule_.classes - 1)]);
    bar = larger(~wave_max(~bar), 1U);
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (keys_[i] >= bar)
        smem_.candidates[atomicAdd(&smem_.listed, 1)] = {~static_cast<uint32_t>(expert(i)), keys_[i]};
    }
    __syncthreads();
  }

  /// A wave places one candidate at a time, and its lanes share the counting.
  TENON_DEVICE void place_candidates() const {
    const int listed = uniform(smem_.listed);
    const auto rival = [&](int first) {
      return first + lane() < listed ? smem_.candidates[first + lane()].merit() : 0;
    };
    const std::uint64_t first_rival = rival(0);
    TENON_NO_UNROLL
    for (int c = uniform(wave_index()); c < listed; c += threads_ / kWave) {
      const Candidate own = smem_.candidates[c];
      int place = count_lanes(first_rival > own.merit());
      TENON_NO_UNROLL
      for (int first = kWave; first < listed && place < problem_.top_k; first += kWave)
        place += count_lanes(rival(first) > own.merit());
      if (place < problem_.top_k && lane() == 0) smem_.picks[place] = static_cast<int>(~own.id_complement);
    }
    __syncthreads();
  }

  /// For one wave.
  TENON_DEVICE void write(bool padding) const {
    float total = problem_.renormalize ? sum_picks() : 1;
    if (total < ops::kFaintScores) {
      rescore_picks();
      total = sum_picks();
    }
    const auto token = block_number();
    float* const weights = problem_.weights.row<float>(token);
    TENON_NO_UNROLL
    for (int j = lane(); j < problem_.top_k; j += kWave) {
      problem_.ids.row<int>(token)[j] = padding ? -1 : smem_.picks[j];
      weights[j] = padding || total == 0 ? 0 : smem_.scores[smem_.picks[j]] / total * problem_.scale;
      if (problem_.source_rows.data != nullptr)
        problem_.source_rows.row<int>(token)[j] = j * problem_.tokens + token;
    }
    TENON_NO_UNROLL
    for (int j = lane(); j < problem_.shared; j += kWave) {
      const float logit =
          load_as(problem_.dtype, problem_.logits.data, problem_.logits.offset(token) + problem_.experts + j);
      weights[problem_.top_k + j] = padding ? 0 : logistic(tamed(logit));
    }
  }

 private:
  TENON_DEVICE int expert(int slot) const { return slot * threads_ + thread_index(); }

  TENON_DEVICE float sum_picks() const {
    float sum = 0;
    TENON_UNROLL
    for (int j = lane(); j < kMaxTopK; j += kWave)
      sum += j < problem_.top_k ? smem_.scores[smem_.picks[j]] : 0;
    return group_sum(sum);
  }

  /// See ops::kFaintScores. A lane keeps to its own picks.
  TENON_DEVICE void rescore_picks() const {
    const auto logit = [&](int j) {
      return tamed(load_as(problem_.dtype, problem_.logits.data,
                           problem_.logits.offset(block_index()) + smem_.picks[j]));
    };
    float max = -INFINITY;
    TENON_NO_UNROLL
    for (int j = lane(); j < problem_.top_k; j += kWave) max = fmaxf(max, logit(j));
    max = group_max(max);
    TENON_NO_UNROLL
    for (int j = lane(); j < problem_.top_k; j += kWave)
      smem_.scores[smem_.picks[j]] = ops::faint_score(logit(j), max);
  }

  /// Nothing is converted yet, so that no load waits for another. An expert past the last repeats that one.
  TENON_DEVICE void load_bits(uint32_t (&bits)[kSlots], DType type, const void* data, int64_t first) const {
    const auto read = [&](const auto* values) {
      TENON_UNROLL
      for (int i = 0; i < kSlots; ++i) bits[i] = values[first + smaller(expert(i), problem_.experts - 1)];
    };
    type == DType::F32 ? read(static_cast<const uint32_t*>(data))
                       : read(static_cast<const std::uint16_t*>(data));
  }

  TENON_DEVICE void softmax(float (&scores)[kSlots], const float (&logits)[kSlots]) const {
    float max = logits[0];
    TENON_UNROLL
    for (int i = 1; i < kSlots; ++i) max = fmaxf(max, logits[i]);
    max = schedule_.block.max(max, smem_.partials[0]);
    float sum = 0;
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i)
      sum += scores[i] = expert(i) < problem_.experts ? expf(logits[i] - max) : 0;
    sum = schedule_.block.sum(sum, smem_.partials[1]);
    TENON_UNROLL
    for (int i = 0; i < kSlots; ++i) scores[i] /= sum;
  }

  const RouteProblem& problem_;
  const Schedule& schedule_;
  Memory& smem_;
  const int threads_;
  uint32_t keys_[kSlots] = {};
};

template <int kSlots>
__global__ void __launch_bounds__(kMostThreads)
    route_kernel(const RouteProblem problem, const Schedule schedule) {
  __shared__ typename Router<kSlots>::Memory smem;
  Router<kSlots> router(problem, schedule, smem);
  grid_dependency_wait(problem, schedule);
  const bool padding = problem.is_padding(block_number());
  router.score_experts();
  if (problem.kept_groups < problem.groups) router.drop_groups();
  router.list_candidates();
  router.place_candidates();
  if (wave_index() == 0) router.write(padding);
}

template <int kSlots>
void launch_route(const RouteProblem& problem, const ops::Launch& launch) {
  if constexpr (kSlots * kMostThreads < ops::kMaxExperts) {
    if (problem.experts > kSlots * kMostThreads) return launch_route<2 * kSlots>(problem, launch);
  }
  const int threads = ceil_div(problem.experts, 128 * kSlots) * 128;
  const auto team = static_cast<int>(std::bit_floor<unsigned>(clamped(threads / problem.groups, 1, 8)));
  launch_kernel(route_kernel<kSlots>, {problem.tokens, threads}, launch, problem,
                Schedule{Teams(threads), ops::Divisor(problem.experts / problem.groups), ops::Divisor(team),
                         static_cast<int>(std::bit_ceil<unsigned>(problem.top_k))});
}

/// In microseconds, as measured on an H100.
double cost(const RouteProblem& problem, const ops::DeviceInfo& device, const Config& /*config*/) {
  return 2.3 + 0.0013 * problem.experts + (0.15 + 0.001 * problem.experts) * problem.tokens / device.sms;
}

const ops::Entry<RouteProblem> kEntry({.name = "gpu.route", .cost = cost, .launch = launch_route<1>});

}  // namespace
}  // namespace tenon::gpu
