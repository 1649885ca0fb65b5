// Picks each token's experts.
//
//   score = softmax or sigmoid(logit);   ids = the k best score + bias in the best groups;   weights = their
//   scores
//
// The logits are [tokens, experts]. A wave owns a token, and keeps what it ranks by in shared memory, as
// integers that order like the floats; 0 marks an expert that is out. Lane l looks after experts l, l + kWave
// and so on. Each pick is a maximum over the lanes' best, after which only the winner looks for its next.
#include <bit>

#include "gpu/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

using ops::RouteProblem;
using ops::tamed;

constexpr int kBatch = 8;  ///< Loads that a lane has in flight

struct Shared {
  uint32_t keys[ops::kMaxExperts + kBatch * kWave];
  uint32_t group_keys[ops::kMaxExperts];
};

struct Schedule {
  int group_size;
  ops::Divisor team;  ///< Lanes that score a group; a power of two
};

TENON_DEVICE uint32_t key_of(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value + 0.0F);  // -0 ties with 0.
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}
TENON_DEVICE float value_of(uint32_t key) {
  return __builtin_bit_cast(float, key >> 31 != 0 ? key << 1 >> 1 : ~key);
}

TENON_DEVICE float logistic(float x) { return fast_reciprocal(1 + expf(-x)); }

template <class T>
class Router {
 public:
  TENON_DEVICE Router(const RouteProblem& p, Shared& shared)
      : p_(p), shared_(shared), logits_(p.logits.row<T>(block_index())) {}

  TENON_DEVICE void rank_experts() {
    if (p_.softmax) {
      each_expert(
          [&](int e, float logit, float /*bias*/) { top_ = e < p_.experts ? fmaxf(top_, logit) : top_; });
      top_ = value_of(wave_max(key_of(top_)));
      each_expert(
          [&](int e, float logit, float /*bias*/) { sum_ += e < p_.experts ? expf(logit - top_) : 0; });
      sum_ = group_sum(sum_);
    }
    each_expert([&](int e, float logit, float bias) {
      shared_.keys[e] = e < p_.experts ? key_of(p_.bias != nullptr ? score(logit) + bias : logit) : 0;
    });
    wave_sync();
  }

  TENON_DEVICE void drop_groups(const Schedule& schedule) {
    const int team = schedule.team.value;
    const auto each_group = [&](auto visit) {
      for (int first = 0; first < p_.groups; first += schedule.team.divide(kWave)) {
        const int group = first + schedule.team.divide(lane());
        const int begin = group * schedule.group_size;
        visit(group, begin + (lane() & (team - 1)), group < p_.groups ? begin + schedule.group_size : 0);
      }
    };
    each_group([&](int group, int begin, int end) {
      uint32_t best = 0;
      uint32_t second = 0;
      const auto offer = [&](uint32_t key) {
        second = larger(second, smaller(best, key));
        best = larger(best, key);
      };
      for (int e = begin; e < end; e += team) offer(shared_.keys[e]);
      for (int mask = team / 2; mask > 0; mask /= 2) {
        const uint32_t other_second = shuffle_word_xor(second, mask);
        offer(shuffle_word_xor(best, mask));
        second = larger(second, other_second);
      }
      if (p_.bias != nullptr && second != 0) best = key_of(value_of(best) + value_of(second));
      if (end > 0 && (lane() & (team - 1)) == 0) shared_.group_keys[group] = best;
    });
    wave_sync();
    each_group([&](int group, int begin, int end) {
      if (end == 0) return;
      const uint32_t own = shared_.group_keys[group];
      int better = 0;
      for (int other = 0; other < p_.groups; ++other) {
        const uint32_t key = shared_.group_keys[other];
        better += (other < group ? key >= own : key > own) ? 1 : 0;
      }
      for (int e = begin; e < end && better >= p_.kept_groups; e += team) shared_.keys[e] = 0;
    });
    wave_sync();
  }

  TENON_DEVICE void pick_and_write() {
    constexpr int kOwned = ops::kMaxTopK / kWave;  // Lane l keeps picks l, l + kWave and so on.
    int ids[kOwned] = {};
    for (int j = 0; j < p_.top_k; ++j) {
      const int id = pick();
      TENON_UNROLL
      for (int i = 0; i < kOwned; ++i) ids[i] = j == i * kWave + lane() ? id : ids[i];
    }
    float scores[kOwned];
    float total = 0;
    TENON_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      scores[i] = i * kWave + lane() < p_.top_k ? score(logit(ids[i])) : 0;
      total += scores[i];
    }
    total = p_.renormalize ? group_sum(total) : 1;
    const int64_t token = block_index();
    TENON_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      const int j = i * kWave + lane();
      if (j < p_.shared) p_.weights.row<float>(token)[p_.top_k + j] = logistic(logit(p_.experts + j));
      if (j >= p_.top_k) continue;
      p_.ids.row<int>(token)[j] = ids[i];
      p_.weights.row<float>(token)[j] = total == 0 ? 0 : scores[i] / total * p_.scale;
      if (p_.source_rows.data != nullptr)
        p_.source_rows.row<int>(token)[j] = j * p_.tokens + static_cast<int>(token);
    }
  }

 private:
  TENON_DEVICE float logit(int e) const { return tamed(to_float(logits_[e])); }
  TENON_DEVICE float score(float logit) const {
    return p_.softmax ? expf(logit - top_) / sum_ : logistic(logit);
  }

  /// Calls visit(expert, logit, bias) for the lane's experts, and for a few past the last.
  template <class Visit>
  TENON_DEVICE void each_expert(Visit visit) const {
    for (int first = 0; first < p_.experts; first += kBatch * kWave) {
      const auto expert = [&](int i) { return first + i * kWave + lane(); };
      T logits[kBatch];
      float biases[kBatch] = {};
      TENON_UNROLL
      for (int i = 0; i < kBatch; ++i) logits[i] = logits_[smaller(expert(i), p_.experts - 1)];
      if (p_.bias != nullptr) {
        with_stored_type(p_.bias_dtype, [&]<class Bias>(Bias /*tag*/) {
          TENON_UNROLL
          for (int i = 0; i < kBatch; ++i)
            biases[i] = to_float(static_cast<const Bias*>(p_.bias)[smaller(expert(i), p_.experts - 1)]);
        });
      }
      TENON_UNROLL
      for (int i = 0; i < kBatch; ++i) visit(expert(i), tamed(to_float(logits[i])), tamed(biases[i]));
    }
  }

  TENON_DEVICE int pick() {
    for (int first = lane(); first < p_.experts && stale_; first += kBatch * kWave) {
      TENON_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t key = shared_.keys[first + i * kWave];
        best_id_ = key > best_ ? first + i * kWave : best_id_;
        best_ = larger(best_, key);
      }
    }
    const bool tied = best_ == wave_max(best_);
    const int id = ops::kMaxExperts - static_cast<int>(wave_max(tied ? ops::kMaxExperts - best_id_ : 0));
    stale_ = id == best_id_;
    if (stale_) shared_.keys[id] = best_ = 0;
    return id;
  }

  const RouteProblem& p_;
  Shared& shared_;
  const T* logits_;
  float top_ = -INFINITY, sum_ = 0;  ///< Of the softmax
  uint32_t best_ = 0;                ///< The lane's best key, unless `stale_`
  int best_id_ = -1;
  bool stale_ = true;
};

template <class T>
__global__ void __launch_bounds__(kWave) route_kernel(const RouteProblem p, const Schedule schedule) {
  __shared__ Shared shared;
  Router<T> router(p, shared);
  await_inputs();
  router.rank_experts();
  if (p.kept_groups < p.groups) router.drop_groups(schedule);
  router.pick_and_write();
}

}  // namespace

void route(const RouteProblem& p, const ops::Launch& where) {
  const auto team = static_cast<int>(std::bit_floor<unsigned>(larger(kWave / p.groups, 1)));
  with_float_type(p.dtype, [&]<class T>(T /*tag*/) {
    launch(route_kernel<T>, {p.tokens, kWave}, where, p, Schedule{p.experts / p.groups, ops::Divisor(team)});
  });
}

}  // namespace tenon::gpu
