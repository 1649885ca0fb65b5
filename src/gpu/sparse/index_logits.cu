// The indexer's logits.
//
//   logit[t, i] = scale_i * sum_j weight[t, j] * max(0, q[t, j] . key_i)
//
// A key is 132 bytes and takes up to 16k FLOPs, so one token alone keeps mma busy, and tokens share keys only
// through the caches. A wave keeps a token's queries in registers, and takes an equal share of its keys, 16
// at a time and straight from their loads. Keys are the rows of the product, so a lane sums its heads in
// place. The next keys are on their way to the registers, and later ones to L2.
#include "core/kernel.h"
#include "gpu/common/elements.h"
#include "ops/sparse/problem.h"

namespace tenon::gpu {
namespace {

using ops::IndexLogitsProblem;

constexpr int kWaves = 4, kStepKeys = 16;
constexpr int kAhead = 4 * kStepKeys;  ///< Keys, for the prefetch to L2

template <int kHeads, bool kAligned>
class Scorer {
 public:
  TENON_DEVICE Scorer(const IndexLogitsProblem& problem, int token, int end)
      : problem_(problem), table_(problem.pages.of(token)), token_(token), end_(end) {}

  TENON_DEVICE void run(int begin) {
    Keys next = load_keys(find(begin));
    ops::KeyPlace places = find(begin + kStepKeys), far = find(begin + kAhead);
    load_queries();
    TENON_NO_UNROLL
    for (int first = begin; first < end_; first += kStepKeys) {
      const Keys keys = next;
      next = load_keys(places);
      prefetch(lane() < kStepKeys ? static_cast<const void*>(problem_.keys.row(far))
                                  : problem_.keys.scale(far));
      places = find(first + 2 * kStepKeys);
      far = find(first + kStepKeys + kAhead);
      score(keys, first);
    }
  }

 private:
  static constexpr int kFrags = kHeads / kLaneRows;
  struct Keys {
    Pack chunks[2][kRowsPerLane];
    float scales[kRowsPerLane];
  };

  /// Lane l finds key first + l % 16. One past the last repeats that.
  TENON_DEVICE ops::KeyPlace find(int first) const {
    return problem_.place(table_, smaller(first + lane() % kStepKeys, end_ - 1));
  }

  static TENON_DEVICE Pack chunk_at(const char* source, bool live = true) {
    return load_chunk<false>(reinterpret_cast<const Fp8*>(source), live ? 16 : 0, kAligned);
  }

  TENON_DEVICE Keys load_keys(ops::KeyPlace places) const {
    Keys keys;
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const ops::KeyPlace place = shuffle(places, i * kLaneRows + lane_row());
      TENON_UNROLL
      for (int step = 0; step < 2; ++step)
        keys.chunks[step][i] =
            chunk_at(problem_.keys.row(place) + (4 * step + lane_quad()) * problem_.keys.chunk_stride());
      keys.scales[i] = *problem_.keys.scale(place);
    }
    return keys;
  }

  /// Heads past the last are zeros. The weights are halved, since x + |x| stands for max(0, x): it keeps NaN.
  TENON_DEVICE void load_queries() {
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) {
      const int head = t * kLaneRows + lane_row();
      TENON_UNROLL
      for (int step = 0; step < 2; ++step)
        q_[t][step] = chunk_at(problem_.q.row<char>(token_, head) + 16 * (4 * step + lane_quad()),
                               head < problem_.heads);
      TENON_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) {
        const int own = t * kLaneRows + kLaneColumns * lane_quad() + j;
        weights_[t][j] = own < problem_.heads ? 0.5F * problem_.weights.row<float>(token_)[own] : 0;
      }
    }
  }

  TENON_DEVICE void score(const Keys& keys, int first) const {
    Fragment products[kFrags] = {};
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) mma_fp8(products[t], keys.chunks, q_[t]);
    float sums[kRowsPerLane] = {};
    each_acc(products, [&](float x, int i, int t, int j) { sums[i] += weights_[t][j] * (x + fabsf(x)); });
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const float logit = keys.scales[i] * quad_sum(sums[i]);
      const int key = first + i * kLaneRows + lane_row();
      if (lane_quad() == 0 && key < end_) problem_.out.row<float>(token_)[key] = logit;
    }
  }

  const IndexLogitsProblem& problem_;
  const int* const table_;
  const int token_, end_;
  Pack q_[kFrags][2];
  float weights_[kFrags][kLaneColumns];
};

/// Neighbouring waves have the same share of neighbouring tokens, which in a prompt or a draft are the same
/// keys.
template <int kHeads, bool kAligned>
__global__ void __launch_bounds__(kWaves* kWave)
    index_logits_kernel(const IndexLogitsProblem problem, const int splits) {
  const int64_t item = block_index() * kWaves + uniform(wave_index());
  const auto token = static_cast<int>(item % problem.tokens), split = static_cast<int>(item / problem.tokens);
  grid_dependency_wait();
  const auto [begin, end] = uniform(problem.scored(token));
  const int share = ceil_div(ceil_div(end - begin, splits), 2 * kStepKeys) * 2 * kStepKeys;
  const int first = begin + split * share;
  if (first < end) Scorer<kHeads, kAligned>(problem, token, smaller(first + share, end)).run(first);
}

void launch_logits(const IndexLogitsProblem& problem, const ops::Launch& launch) {
  auto* kernel = problem.heads <= 32 ? index_logits_kernel<32, true> : index_logits_kernel<64, true>;
  if (!problem.aligned()) kernel = index_logits_kernel<64, false>;
  const int splits = launch.config.splits;
  launch_kernel(kernel, {ceil_div(int64_t{problem.tokens} * splits, kWaves), kWaves * kWave}, launch, problem,
                splits);
}

/// An SM holds eight waves. Only the device knows the lengths, so a batch gets a few rounds of them to even
/// it out.
void derive(const IndexLogitsProblem& problem, const ops::DeviceInfo& device, Config& config) {
  const int waves = 8 * device.sms * smaller(ceil_div(problem.tokens, 8), 4);
  const int most =
      clamped(waves / problem.tokens, 1, larger(ceil_div(problem.ranges.limit, 2 * kStepKeys), 1));
  config.splits = config.splits == ops::kAnySplits ? most : smaller(config.splits, most);
}

/// It runs where Hopper's kernel, whose cost is 0, cannot.
double cost(const IndexLogitsProblem& /*problem*/, const ops::DeviceInfo& /*device*/,
            const Config& /*config*/) {
  return 1;
}

constexpr Config kConfigs[] = {{.block_m = 1, .block_n = kStepKeys, .splits = ops::kAnySplits}};
const ops::Entry<IndexLogitsProblem> kEntry({.name = "gpu.index_logits",
                                             .configs = kConfigs,
                                             .derive = derive,
                                             .cost = cost,
                                             .launch = launch_logits});

}  // namespace
}  // namespace tenon::gpu
