// MLA over each token's own keys, with many heads.
//
//   out = softmax(scale * q . row) row[:512]      over the rows that the token's indices name
//
// Each token is a sequence of one query for the mainloop of hopper/mla/tiled.h, whose tile is 64 heads. An
// index that names no key is not read, and its score is -inf. A scaled row is widened to bf16 in smem.
#include "hopper/mla/tiled.h"
#include "ops/sparse/problem.h"

namespace tenon::hopper::mla_tiled {
namespace {

using ops::SparseMlaProblem;

/// An entry is a slot of the cache.
struct ChosenKeys {
  using Problem = SparseMlaProblem;
  static constexpr bool kHoles = true;

  static TENON_DEVICE bool is_hole(const Problem& problem, const Sequence& s, int key) {
    return !problem.is_live(problem.index_of(s, key));
  }
  static TENON_DEVICE int look_up(const Problem& problem, const Sequence& s, int key, int /*end*/) {
    const int index = problem.index_of(s, key);
    const int block = clamped(problem.block_of(problem.pages.of(s.index), index), 0, problem.kv.blocks - 1);
    return problem.is_live(index)
               ? index + (block - problem.kv.page.divide(larger(index, 0))) * problem.kv.page.value
               : -1;
  }
  static TENON_DEVICE int64_t offset(const Problem& problem, int entry, int /*key*/) {
    const int slot = larger(entry, 0);
    return problem.row_offset(problem.kv.page.divide(slot), slot);
  }
};

/// The rows of a scaled cache. A lane's copy of the scales waits beside its codes of the first box.
struct ScaledRows {
  using Element = Fp8;
  using T = Bf16;
  static constexpr int kLanes = PlainRows<Fp8>::kLanes;

  static TENON_DEVICE void copy(Stage& stage, int row, int part, const Element* source, bool live) {
    PlainRows<Fp8>::copy<kLatentBoxes>(stage, row, part, source, live);
    cp_async(&stage[0].chunk(row, 2 * part + 1), source + ops::kRowScalesAt, live);
    TENON_UNROLL
    for (int i = 0; i < 2; ++i)
      cp_async(&stage[kLatentBoxes].chunk(row, 2 * part + i), source + ops::kRowRopeAt + 16 * (2 * part + i),
               live);
  }

  static TENON_DEVICE void widen(Stage& stage, int row, int part) {
    TENON_UNROLL
    for (int group = kLatentBoxes / 2 - 1; group >= 0; --group) {
      const auto scale = __builtin_bit_cast(float, stage[0].chunk(row, 2 * part + 1).word[group]);
      const Pack packed[2] = {stage[2 * group].chunk(row, 2 * part),
                              stage[2 * group + 1].chunk(row, 2 * part)};
      TENON_UNROLL
      for (int i = 0; i < 4; ++i)
        stage[2 * group + i / 2].chunk(row, 2 * part + i % 2) =
            from_floats<Bf16>(scaled(to_floats<F16>(widen_part<Fp8>(packed[i / 2], i % 2)), scale));
    }
  }
};

template <class Format>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_mla_kernel(const __grid_constant__ Params<ChosenKeys> params) {
  run_block<ChosenKeys, Format>(params);
}

void launch_sparse(const SparseMlaProblem& problem, const ops::Launch& launch) {
  const Params<ChosenKeys> params(problem, launch);
  launch_kernel(problem.scaled ? sparse_mla_kernel<ScaledRows> : sparse_mla_kernel<PlainRows<Bf16>>,
                {params.schedule.teams, kThreads, sizeof(Smem)}, launch, params);
}

ops::Need needs(const SparseMlaProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  return problem.dtype == DType::BF16 ? regular_needs(problem, device) : "bf16 queries";
}

/// In microseconds on an H200, if every token has all its keys.
double cost(const SparseMlaProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const double steps = 1.0 * problem.tokens * ceil_div(problem.heads, config.block_m) *
                       ceil_div(problem.max_keys, config.block_n);
  return 13 + steps / device.sms * (problem.scaled ? 2.9 : 1.9);
}

constexpr Config kConfigs[] = {
    {.block_m = kBlockM, .block_n = kBlockN, .stages = kStages, .splits = ops::kAnySplits}};
const ops::Entry<SparseMlaProblem> kEntry({.name = "hopper.sparse_mla",
                                           .configs = kConfigs,
                                           .needs = needs,
                                           .derive = Params<ChosenKeys>::derive,
                                           .cost = cost,
                                           .scratch = scratch_of<Params<ChosenKeys>>,
                                           .launch = launch_sparse});

}  // namespace
}  // namespace tenon::hopper::mla_tiled
