// The epilogue of the portable grouped GEMMs: activate, round and store.
#pragma once

#include "gpu/activation/activate.h"
#include "gpu/moe/layer.h"

namespace tenon::gpu {

/// Writes eight columns of a pair's row of h or y; those past the last go to the row's padding. `values` have
/// their scales and bias, and so do `ups()`, which only a gated GEMM asks for. W is the weights' type.
template <class W, class Ups>
TENON_DEVICE void write_results(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                                int pair, int column, Floats values, Ups ups) {
  if (gemm.first)
    values = activate(problem.activation, values, gemm.gated ? ups() : Floats{1, 1, 1, 1, 1, 1, 1, 1});
  if (problem.dtype == DType::BF16) {
    const Pack rounded = from_floats<Bf16>(values);
    store(gemm.out.row<Bf16>(pair) + column, rounded, 8, true);
    values = to_floats<Bf16>(rounded);
  } else {
    TENON_UNROLL
    for (float& value : values.v) value = ops::to_half_precision(value);
    store(gemm.out.row<float>(pair) + column, from_floats<float>(values), 8, true);
  }
  const bool raises = layer.raised_scales > 0;
  if (!gemm.first || !(std::is_same_v<W, I8> || (std::is_same_v<W, Fp8> && raises))) return;
  const float amax = amax_of(values);
  raises ? layer.raise_scale(problem, pair, column, amax) : layer.spoil_if_nan(pair, amax);
}

}  // namespace tenon::gpu
