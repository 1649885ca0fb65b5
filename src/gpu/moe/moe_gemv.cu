// The expert layer for a few tokens, which seldom share an expert: two launches, with no sort and no sum.
//
//   h[pair] = f(x[token] w1[e]^T);   out[token] = sum_j weights[token, j] * (h[token, j] w2[e_j]^T)
//
// The layer is bf16, and its weights are bf16, block fp8 or packed. Both kernels read the ids for themselves,
// and quantise what they multiply into smem (gpu/quant/groups.h). Their mainloop is gpu/gemm/stream.h.
//
// In the first, a block has 16 gate rows and their up rows for one pair, and its waves run split-K. In the
// second, a block has 16 columns of one token, with waves for each of its experts, and adds their results in
// order. Blocks with the same columns are neighbours, so L2 serves the tokens that do share an expert.
#include <bit>

#include "gpu/activation/activate.h"
#include "gpu/moe/stream_weights.h"
#include "gpu/quant/groups.h"
#include "ops/moe/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kMostWaves = 10;  ///< Two such blocks leave fp8's mainloop the registers that it needs.
/// The second kernel has a wave for each expert, and with packed weights takes fewer registers.
constexpr int most_experts(bool packed) { return packed ? 16 : kMostWaves; }
template <class W>
constexpr int kMostExperts = most_experts(PackedType<W>);
[[maybe_unused]] constexpr int kBlocksPerSm = kWave == 32 ? 2 : 1;
constexpr int kMostTokens = 16;
constexpr int64_t kBusyWaves = 20;          ///< Of an SM. On an H100, 12 and 32 are both slower.
constexpr int64_t kEarlyBytes = 128 << 10;  ///< Of packed weights, which are not staged, for each SM
using QuantizedInput = QuantizedRows<128>;

struct Schedule {
  ops::Divisor owners;  ///< Pairs or tokens
  ops::Divisor splits;
  ops::Divisor top_k;
  ops::Divisor groups;  ///< Of a row of the input
  int waves;
  int early_bytes;  ///< Of each row, prefetched before the wait
};

/// A launch has only the stages of its own waves.
template <class W>
struct Smem {
  float sums[kMostExperts<W>][32];
  FloatPair terms[kMostExperts<W>][16];  ///< For each expert of a token: y, and its weight
  std::conditional_t<kPromotes<W>, QuantizedInput, Pack> input;
  WaveStage stages[kIsPlain<W> ? kMostWaves : 1];

  static int bytes(int waves) {
    return static_cast<int>(offsetof(Smem, stages) + (kIsPlain<W> ? waves * sizeof(WaveStage) : 0));
  }
};

/// A wave's split of kFrags x 16 rows of its expert. It starts to load them at once.
template <class W, int kFrags>
class Product {
 public:
  TENON_DEVICE Product(const MoeProblem& problem, const GroupedGemm& gemm, StripPlace place, SplitOfK split)
      : problem_(problem),
        gemm_(gemm),
        split_(split),
        live_(place.expert >= 0),
        weights_(expert_weights<W, Bf16, kFrags, true, 16>(problem, gemm,
                                                           {larger(place.expert, 0), place.first_column},
                                                           split, large_smem<Smem<W>>().stages)) {
    if (live_) weights_.start();
  }

  /// For a whole block, whose input is `rows` rows from `first`. Multiplies row `own`, if the wave has an
  /// expert, and leaves the wave's sums in smem.
  TENON_DEVICE void multiply(const Schedule& schedule, int first, int rows, int own) const {
    const auto tokens = input(schedule, first, rows, own);
    if (!live_) return;
    Fragment acc[kFrags][1] = {};
    stream_mainloop(acc, weights_, tokens, gemm_.w.k, split_);
    float* const sums = large_smem<Smem<W>>().sums[wave_index()];
    TENON_UNROLL
    for (int i = 0; i < kFrags * kRowsPerLane; ++i) {
      if (lane_quad() == 0)
        sums[i * kLaneRows + lane_row()] = acc[i / kRowsPerLane][0].v[i % kRowsPerLane][0];
    }
  }

 private:
  using Weights = decltype(expert_weights<W, Bf16, kFrags, true, 16>({}, {}, {}, {}, nullptr));
  using Tokens = StreamTokens<typename Weights::Operand, 1, Weights>;

  TENON_DEVICE Tokens input([[maybe_unused]] const Schedule& schedule, int first, [[maybe_unused]] int rows,
                            int own) const {
    if constexpr (kPromotes<W>) {
      QuantizedInput& in = large_smem<Smem<W>>().input;
      const int groups = schedule.groups.value;
      in.fill<Bf16>(problem_.weight_dtype, rows, gemm_.w.k, schedule.groups, schedule.waves * kWave,
                    [&](int row) { return gemm_.in.row<Bf16>(first + row); });
      return {[&](int /*t*/) { return in.row(own, groups); },
              gemm_.w.k,
              false,
              in.scales(groups),
              true,
              [&](int /*token*/) { return own; },
              split_};
    } else {
      return {[&](int /*t*/) { return gemm_.in.row<Bf16>(first + own); }, gemm_.w.k, split_};
    }
  }

  const MoeProblem& problem_;
  const GroupedGemm& gemm_;
  const SplitOfK split_;
  const bool live_;
  Weights weights_;
};

/// What turns the sum of a strip's row r into a result. Nothing waits for its loads until `result`.
struct RowTerms {
  float factor = 0;
  uint32_t bias = 0;

  TENON_DEVICE RowTerms(const MoeProblem& problem, const GroupedGemm& gemm, StripPlace place, int r) {
    if (place.expert < 0) return;
    const ops::ExpertMatrices& w = gemm.w;
    factor = gemm.column_factor(problem, place.expert, place.row(gemm, r));
    if (w.bias.data != nullptr)
      bias = load_bits(w.bias_dtype, w.bias.data, w.bias.offset(place.expert) + place.row(gemm, r));
  }
  TENON_DEVICE float result(const GroupedGemm& gemm, float sum) const {
    return sum * factor + from_bits(gemm.w.bias_dtype, bias);
  }
};

template <class W>
__global__ void TENON_LAUNCH_BOUNDS(kMostWaves* kWave, kBlocksPerSm)
    moe_gate_up_kernel(const MoeProblem problem, const GroupedGemm gemm, const Schedule schedule) {
  auto& sums = large_smem<Smem<W>>().sums;
  const ops::Choices& choices = problem.choices;
  const int strip = schedule.owners.divide(block_number());
  const int pair = block_number() - strip * schedule.owners.value;
  const int token = schedule.top_k.divide(pair), column = pair - token * choices.top_k;
  const SplitOfK split{uniform(wave_index()), schedule.waves};
  if (choices.is_shared(column) && token == 0)
    prefetch_expert<W, 2>(gemm, {gemm.w.shared, 16 * strip}, split, gemm.w.row_bytes);
  grid_dependency_wait(problem, gemm);
  if (token >= choices.live()) return;
  const StripPlace place{uniform(choices.id(token, column)), 16 * strip};
  const float weight = problem.weight_first ? choices.weight(token, column) : 1;
  Product<W, 2>(problem, gemm, place, split).multiply(schedule, token, 1, 0);
  const RowTerms terms(problem, gemm, place, lane() % 32);
  __syncthreads();
  if (place.expert < 0 || split.first > 0) return;
  float sum = 0;
  TENON_UNROLL
  for (int wave = 0; wave < kMostWaves; ++wave) sum += wave < schedule.waves ? sums[wave][lane() % 32] : 0;
  const float gate = terms.result(gemm, sum * weight), up = shuffle(gate, lane() ^ 16);
  if (lane() >= 16) return;
  with_activation(problem.activation, [&](auto f) {
    gemm.out.row<Bf16>(pair)[place.first_column + lane()] = from_float<Bf16>(f(gate, up));
  });
}

template <class W>
__global__ void TENON_LAUNCH_BOUNDS(kMostExperts<W>* kWave, kBlocksPerSm)
    moe_down_kernel(const MoeProblem problem, const GroupedGemm gemm, const Schedule schedule) {
  auto& sums = large_smem<Smem<W>>().sums;
  auto& terms = large_smem<Smem<W>>().terms;
  const ops::Choices& choices = problem.choices;
  const int strip = schedule.owners.divide(block_number());
  const int token = block_number() - strip * schedule.owners.value;
  const int wave = uniform(wave_index()), column = schedule.splits.divide(wave);
  const SplitOfK split{wave - column * schedule.splits.value, schedule.splits.value};
  // Only h is still to come: the first kernel let this one start after its own wait.
  const bool live = token < choices.live();
  const StripPlace place{uniform(live ? choices.id(token, column) : -1), 16 * strip};
  const Product<W, 1> product(problem, gemm, place, split);
  if (PackedType<W> && place.expert >= 0) prefetch_expert<W, 1>(gemm, place, split, schedule.early_bytes);
  const float weight = place.expert < 0 ? 0 : problem.weight_first ? 1 : choices.weight(token, column);
  const RowTerms own(problem, gemm, place, lane() % 16);
  grid_dependency_wait();
  if (!live) return;
  product.multiply(schedule, token * choices.top_k, choices.top_k, column);
  __syncthreads();
  if (split.first == 0 && lane() < 16) {
    float sum = 0;
    for (int other = 0; other < split.stride && place.expert >= 0; ++other) sum += sums[wave + other][lane()];
    terms[column][lane()] = {to_float(from_float<Bf16>(own.result(gemm, sum))), weight};
  }
  __syncthreads();
  if (thread_index() >= smaller(16, gemm.columns - place.first_column)) return;
  float total = 0;
  for (int j = 0; j < choices.top_k; ++j) total += terms[j][lane()].high * terms[j][lane()].low;
  problem.out.row<Bf16>(token)[place.first_column + lane()] = from_float<Bf16>(total);
}

/// Of a row, for a wave of `frags` x 16 rows
int k_blocks(const ops::ExpertMatrices& w, int frags) {
  return w.packed ? packed_steps(w.packed) : ceil_div(w.row_bytes, 256 / frags);
}

/// The fewest, up to `most`, with which the waves of all `strips` have about so many loads in flight as keep
/// memory busy, and no wave takes a turn more than it must.
int splits_of(int64_t strips, int turns, int most, const ops::DeviceInfo& device) {
  const auto wanted = static_cast<int>(clamped<int64_t>(ceil_div(kBusyWaves * device.sms, strips), 1, most));
  return ceil_div(turns, ceil_div(turns, wanted));
}

Schedule gate_up_schedule(const MoeProblem& problem, const ops::DeviceInfo& device) {
  const int pairs = problem.choices.pairs();
  const int64_t strips = int64_t{pairs} * (problem.inner() / 16);
  // With more, an SM's last block would run by itself.
  const auto resident =
      static_cast<int>(clamped<int64_t>(kBusyWaves / ceil_div(strips, device.sms), 1, kMostWaves));
  const int splits = larger(splits_of(strips, k_blocks(problem.w1, 2), resident, device), 4);
  return {ops::Divisor(pairs),
          ops::Divisor(splits),
          ops::Divisor(problem.choices.top_k),
          ops::Divisor(ceil_div(problem.hidden(), ops::kScaleBlock)),
          splits,
          0};
}

Schedule down_schedule(const MoeProblem& problem, const ops::DeviceInfo& device) {
  const ops::Choices& choices = problem.choices;
  const int64_t strips = int64_t{choices.pairs()} * ceil_div(problem.hidden(), 16);
  const int splits =
      splits_of(strips, k_blocks(problem.w2, 1), larger(kMostWaves / choices.top_k, 1), device);
  const int64_t early = kEarlyBytes * device.sms / (16 * strips);
  return {ops::Divisor(choices.tokens), ops::Divisor(splits),
          ops::Divisor(choices.top_k),  ops::Divisor(ceil_div(problem.inner(), ops::kScaleBlock)),
          splits * choices.top_k,       static_cast<int>(smaller<int64_t>(early, problem.w2.row_bytes))};
}

template <class W>
void launch_both(const MoeProblem& problem, const ops::Launch& launch) {
  const ops::Rows h{launch.workspace, problem.inner(), 0};
  const Schedule first = gate_up_schedule(problem, *launch.device),
                 second = down_schedule(problem, *launch.device);
  launch_kernel(moe_gate_up_kernel<W>,
                {int64_t{first.owners.value} * (problem.inner() / 16), first.waves * kWave,
                 Smem<W>::bytes(first.waves)},
                launch, problem,
                GroupedGemm{problem.w1, true, true, false, problem.inner(), problem.x, h, {}}, first);
  launch_kernel(moe_down_kernel<W>,
                {int64_t{second.owners.value} * ceil_div(problem.hidden(), 16), second.waves * kWave,
                 Smem<W>::bytes(second.waves)},
                launch, problem,
                GroupedGemm{problem.w2, false, false, false, problem.hidden(), h, problem.out, {}}, second);
}

template <class Problem>
void launch_gemv(const Problem& problem, const ops::Launch& launch) {
  if (problem.w1.packed) {
    return with_format(problem.w1.packed.format,
                       [&]<WeightFormat kFormat>() { launch_both<PackedAs<kFormat>>(problem, launch); });
  }
  problem.quantises() ? launch_both<Fp8>(problem, launch) : launch_both<Bf16>(problem, launch);
}

template <class Problem>
ops::Need needs(const Problem& problem, const ops::DeviceInfo& /*device*/) {
  const ops::Choices& choices = problem.choices;
  if (choices.tokens > kMostTokens || choices.top_k > most_experts(bool{problem.w1.packed}))
    return "at most 16 tokens, with 10 experts each, or 16 packed ones";
  if (choices.expert_mask != nullptr) return "no expert_mask";
  if (problem.x_dtype != DType::BF16 ||
      (problem.scheme != MoeScheme::None && problem.scheme != MoeScheme::Block))
    return "a bf16 x, and bf16, block fp8 or packed weights";
  const bool aligned = problem.w1.packed ? !Layer::copies_input(problem, true) : problem.aligned();
  if (!aligned || !problem.gated() || problem.inner() % 16 != 0)
    return "aligned rows, and gate rows in multiples of 16";
  return ops::unless(!problem.quantises() || (QuantizedInput::most_rows(problem.hidden()) >= 1 &&
                                              QuantizedInput::most_rows(problem.inner()) >= choices.top_k),
                     "at most 16,384 elements of x, and of h, for a token");
}

/// An expert that two tokens chose is read twice, and a long K makes few, long blocks. Fitted on an H100,
/// between a layer's other kernels; the factor of 16-bit weights is from an H200, with the experts alone.
template <class Problem>
double cost(const Problem& problem, const ops::DeviceInfo& device, const Config& /*config*/) {
  const ops::MoeLoad load(problem, device);
  const double each = problem.w1.packed ? 1.7 : problem.quantises() ? 1.1 : 1.4;  // Times an expert's reading
  return 1.5 + load.reading / load.experts * load.pairs * each + 0.15 * k_blocks(problem.w1, 2);
}

template <class Problem>
ops::Scratch scratch(const Problem& problem, const ops::Launch& /*launch*/) {
  return {sizeof(Bf16) * problem.choices.pairs() * problem.inner()};
}

template <class Problem>
constexpr ops::Kernel<Problem> entry(std::string_view name) noexcept {
  ops::Kernel<Problem> kernel;
  kernel.name = name;
  kernel.needs = needs;
  kernel.cost = cost;
  kernel.scratch = scratch;
  kernel.launch = launch_gemv;
  return kernel;
}
const ops::Entry<MoeProblem> kEntry(entry<MoeProblem>("gpu.moe_gemv"));
const ops::Entry<ops::PackedMoeProblem> kPackedEntry(entry<ops::PackedMoeProblem>("gpu.packed_moe_gemv"));

}  // namespace
}  // namespace tenon::gpu
