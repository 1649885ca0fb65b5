// The end of the expert layer's portable products: activate, round and store.
#pragma once

#include "gpu/activate.h"
#include "gpu/moe/layer.h"

namespace tenon::gpu {

/// Writes eight columns of a pair's row of h or y; those past the last go to the row's padding. `values` have
/// their scales and bias, and so do `ups()`, which only a gated product asks for.
template <class Ups>
TENON_DEVICE void write_results(const MoeProblem& p, const Layer& layer, const Product& product, int pair,
                                int column, Floats values, Ups ups) {
  if (product.first)
    values = activate(p.activation, values, product.gated ? ups() : Floats{1, 1, 1, 1, 1, 1, 1, 1});
  if (p.dtype == DType::BF16) {
    const Pack rounded = from_floats<Bf16>(values);
    store(product.out.row<Bf16>(pair) + column, rounded, 8, true);
    values = to_floats<Bf16>(rounded);
  } else {
    TENON_UNROLL
    for (float& value : values.v) value = ops::to_half_precision(value);
    store(product.out.row<float>(pair) + column, from_floats<float>(values), 8, true);
  }
  if (product.first && layer.raised_scales > 0) layer.raise_scale(p, pair, column, largest_magnitude(values));
}

}  // namespace tenon::gpu
