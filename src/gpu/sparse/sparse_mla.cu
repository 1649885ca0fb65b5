// MLA over each token's own keys.
//
//   out = softmax(scale * q . row) row[:L]      over the rows that the token's indices name
//
// Each token is a sequence of one query for the mainloop of gpu/mla/stream.h, whose tile is 16 heads, so few
// heads need no padding. An index that names no key is not read, and its score is -inf. A scaled row is
// widened to bf16 in registers: each wave's 128 latent elements share one scale.
#include "gpu/mla/stream.h"
#include "ops/sparse/problem.h"

namespace tenon::gpu::mla_stream {
namespace {

using ops::SparseMlaProblem;

/// A key's index is asked for three steps before it is multiplied, its block two, and its row one.
class ChosenKeys {
 public:
  static constexpr bool kHoles = true;

  TENON_DEVICE ChosenKeys(const SparseMlaProblem& problem, const Sequence& s, int begin, int end)
      : problem_(problem), s_(s), table_(problem.pages.of(s.index)), end_(end) {
    TENON_UNROLL
    for (int i = 0; i < 3; ++i) indices_[i] = index_at(begin + i * kPanelKeys);
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) blocks_[i] = problem.block_of(table_, indices_[i]);
  }

  template <class Element>
  TENON_DEVICE const Element* first() const {
    return problem_.row<Element>(indices_[0], blocks_[0]);
  }
  template <class Element>
  TENON_DEVICE const Element* next(int key) {
    const auto* const row = problem_.row<Element>(indices_[1], blocks_[1]);
    indices_[1] = indices_[2];
    blocks_[1] = problem_.block_of(table_, indices_[1]);
    indices_[2] = index_at(key + 3 * kPanelKeys);
    return row;
  }

 private:
  TENON_DEVICE int index_at(int first) const {
    const int key = first + lane() % kPanelKeys;
    return key < end_ ? problem_.index_of(s_, key) : -1;
  }

  const SparseMlaProblem& problem_;
  const Sequence& s_;
  const int* const table_;
  const int end_;
  int indices_[3], blocks_[2];
};

/// The rows of a scaled cache. A lane's 16 codes become two neighbouring chunks.
class ScaledRows {
 public:
  using Element = Fp8;
  using Stored = Bf16;

  static TENON_DEVICE int latent_dim(int wave, int pack) {
    return PlainRows<Fp8, true>::latent_dim(wave, pack);
  }
  static TENON_DEVICE int chunk_offset(int load) { return load / 2 * 8 + load % 2; }
  static TENON_DEVICE int first_chunk() { return 2 * lane_quad(); }

  template <bool kHoles>
  TENON_DEVICE void load(const MlaProblem& /*problem*/, const Fp8* own, int wave) {
    scale_ = own != nullptr ? reinterpret_cast<const float*>(own + ops::kRowScalesAt)[wave] : 0;
    TENON_UNROLL
    for (int t = 0; t < kKeyFrags; ++t) {
      const Fp8* row = shuffle(own, panel_key(t));
      TENON_UNROLL
      for (int i = 0; i < 2; ++i)
        codes_[t][i] = load_chunk<true>(row + latent_dim(wave, 2 * i), row != nullptr ? 16 : 0, true);
    }
    TENON_UNROLL
    for (int t = 0; t < kRopeFrags; ++t) {
      const Fp8* row = shuffle(own, panel_key(wave / 2 * kRopeFrags + t));
      ropes_[t] = load_chunk<true>(row + ops::kRowRopeAt + 2 * rope_dim(wave), row != nullptr ? 16 : 0, true);
    }
  }

  TENON_DEVICE KeyOperands<Bf16> settle() const {
    KeyOperands<Bf16> operands;
    TENON_UNROLL
    for (int t = 0; t < kKeyFrags; ++t) {
      const float scale = shuffle(scale_, panel_key(t));
      TENON_UNROLL
      for (int i = 0; i < 4; ++i)
        operands.latents[t][i] =
            from_floats<Bf16>(scaled(to_floats<F16>(widen_part<Fp8>(codes_[t][i / 2], i % 2)), scale));
      if (t < kRopeFrags) operands.ropes[t] = ropes_[t];
    }
    return operands;
  }

 private:
  Pack codes_[kKeyFrags][2], ropes_[kRopeFrags];
  float scale_;  ///< Of the lane's key
};

SplitKvShape sparse_shape(const SparseMlaProblem& problem, const ops::DeviceInfo& device) {
  MlaProblem widened = static_cast<const MlaProblem&>(problem);
  widened.kv.dtype = problem.dtype;
  return shape_of(widened, device);
}
using Params = MlaParams<sparse_shape, SparseMlaProblem>;

template <class Format, bool kRegular>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kBlocksPerSm<Bf16>) sparse_mla_kernel(const Params params) {
  auto& smem = large_smem<Smem<typename Format::Stored>>();
  each_work<16, kPanelKeys>(
      params.problem, params.schedule, params.partials, params.order.block(), BlockTeam<kWaves>{smem.mailbox},
      [](const Work& /*guessed*/) {},
      [&](const Work& work) {
        SplitAttention<SparseMlaProblem, ChosenKeys, Format, kRegular> attention(params.problem, work, smem);
        attention.mainloop();
        attention.epilogue(params.partials);
      });
}

void launch_sparse(const SparseMlaProblem& problem, const ops::Launch& launch) {
  const bool regular = problem.regular();
  auto* kernel = regular ? sparse_mla_kernel<PlainRows<Bf16, true>, true>
                         : sparse_mla_kernel<PlainRows<Bf16, false>, false>;
  if (problem.dtype == DType::F16) kernel = sparse_mla_kernel<PlainRows<F16, false>, false>;
  if (problem.scaled)
    kernel = regular ? sparse_mla_kernel<ScaledRows, true> : sparse_mla_kernel<ScaledRows, false>;
  const Params params(problem, launch);
  launch_kernel(kernel, {params.schedule.teams, kThreads, sizeof(Smem<Bf16>)}, launch, params);
}

/// In microseconds on an H200, if every token has all its keys.
double cost(const SparseMlaProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return 10 + problem.steps(config.block_m, config.block_n) / device.sms * (problem.scaled ? 1.35 : 1.07);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<SparseMlaProblem> kEntry({.name = "gpu.sparse_mla",
                                           .configs = kConfigs,
                                           .derive = Params::derive,
                                           .cost = cost,
                                           .scratch = scratch_of<Params>,
                                           .launch = launch_sparse});

}  // namespace
}  // namespace tenon::gpu::mla_stream
