// The indexer's logits.
//
//   logit[t, i] = scale_i * sum_j weight[t, j] * max(0, q[t, j] . key_i)
//
// A key is 132 bytes and takes up to 16k FLOPs, so one token alone keeps mma busy, and tokens share keys only
// through the caches. A wave keeps a token's queries in registers, and takes an equal share of its keys, 16
// at a time and straight from their loads (index_keys.h). Keys are the rows of the product, so a lane sums
// its heads in place.
#include "core/kernel.h"
#include "gpu/sparse/index_keys.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 4;

template <int kHeads, bool kAligned>
class Scorer {
 public:
  TENON_DEVICE Scorer(const IndexLogitsProblem& problem, int token, int end)
      : problem_(problem), token_(token), end_(end) {}

  TENON_DEVICE void run(int begin) {
    IndexKeyStream<kWaveKeys, kAligned> stream(problem_, problem_.pages.of(token_), begin, end_);
    load_queries();
    TENON_NO_UNROLL
    for (int first = begin; first < end_; first += kWaveKeys) {
      const IndexKeys keys = stream.keys();
      stream.advance(first);
      score(keys, first);
    }
  }

 private:
  static constexpr int kFrags = kHeads / kLaneRows;

  /// Heads past the last are zeros. The weights are halved, since x + |x| stands for max(0, x): it keeps NaN.
  TENON_DEVICE void load_queries() {
    TENON_UNROLL
    for (int t = 0; t < kFrags; ++t) {
      const int head = t * kLaneRows + lane_row();
      TENON_UNROLL
      for (int step = 0; step < 2; ++step)
        q_[t][step] = load_codes<kAligned>(problem_.q.row<char>(token_, head) + 16 * (4 * step + lane_quad()),
                                           head < problem_.heads);
      TENON_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) {
        const int own = t * kLaneRows + kLaneColumns * lane_quad() + j;
        weights_[t][j] = own < problem_.heads ? 0.5F * problem_.weights.row<float>(token_)[own] : 0;
      }
    }
  }

  TENON_DEVICE void score(const IndexKeys& keys, int first) const {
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
  const auto [begin, end] = uniform(problem.ranges.of(token));
  const int share = ceil_div(ceil_div(end - begin, splits), 2 * kWaveKeys) * 2 * kWaveKeys;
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
      clamped(waves / problem.tokens, 1, larger(ceil_div(problem.ranges.limit, 2 * kWaveKeys), 1));
  config.splits = config.splits == ops::kAnySplits ? most : smaller(config.splits, most);
}

/// Hopper's kernel, whose cost is 0, is the quicker at every size.
double cost(const IndexLogitsProblem& /*problem*/, const ops::DeviceInfo& /*device*/,
            const Config& /*config*/) {
  return 1;
}

constexpr Config kConfigs[] = {{.block_m = 1, .block_n = kWaveKeys, .splits = ops::kAnySplits}};
const ops::Entry<IndexLogitsProblem> kEntry({.name = "gpu.index_logits",
                                             .configs = kConfigs,
                                             .derive = derive,
                                             .cost = cost,
                                             .launch = launch_logits});

}  // namespace
}  // namespace tenon::gpu
