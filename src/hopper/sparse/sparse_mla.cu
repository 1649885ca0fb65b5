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

/// The rows of a scaled cache. A piece is a box. A lane's copy of the scales
/// waits beside its codes of the last box.
struct ScaledCacheRows {
  using Element = Fp8;
  using T = Bf16;
  static constexpr int kLanes = PlainRows<Fp8>::kLanes, kPieces = kLatentBoxes;

  static TENON_DEVICE void copy(Stage& stage, int row, int part, int box, const Element* source, bool live) {
    PlainRows<Fp8>::copy<1>(stage, row, part, box, source, live);
    if (box == 2) cp_async(&scales(stage, row, part), source + ops::kRowScalesAt, live);
    if (const int chunk = box / 2 % 2 * kLanes + part; box == 4 || box == 6)
      cp_async(&stage[kLatentBoxes].chunk(row, chunk), source + ops::kRowRopeAt + 16 * chunk, live);
  }

  static TENON_DEVICE void widen(Stage& stage, int row, int part, int box) {
    const auto scale = __builtin_bit_cast(float, scales(stage, row, part).word[box / 2]);
    const Pack packed = stage[box].chunk(row, 2 * part);
    TENON_UNROLL
    for (int i = 0; i < 2; ++i)
      stage[box].chunk(row, 2 * part + i) =
          from_floats<Bf16>(scaled(to_floats<F16>(widen_part<Fp8>(packed, i)), scale));
  }

 private:
  static TENON_DEVICE Pack& scales(Stage& stage, int row, int part) {
    return stage[kLatentBoxes - 1].chunk(row, 2 * part + 1);
  }
};

template <class Format>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_mla_kernel(const __grid_constant__ Params<ChosenKeys> params) {
  run_block<ChosenKeys, Format>(params);
}

void launch_sparse(const SparseMlaProblem& problem, const ops::Launch& launch) {
  const Params<ChosenKeys> params(problem, launch);
  launch_kernel(problem.scaled ? sparse_mla_kernel<ScaledCacheRows> : sparse_mla_kernel<PlainRows<Bf16>>,
                {params.schedule.teams, kThreads, sizeof(Smem)}, launch, params);
}

ops::Need needs(const SparseMlaProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  return problem.dtype == DType::BF16 ? regular_needs(problem, device) : "bf16 queries";
}

/// In microseconds on an H200, if every token has all its keys.
double cost(const SparseMlaProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return 12.5 + problem.steps(config.block_m, config.block_n) / device.sms * (problem.scaled ? 3.25 : 2.0);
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
