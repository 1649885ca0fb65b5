// Widening packed weights (include/tenon/packed.h) in registers.
//
// Widener<kFormat, T>(scale, zero) serves one group of one row. `scale` has the bits that are stored, or
// Widener::kOne if there are none. pair(word, i) is (code - zero) * scale, rounded to T, for the two columns
// that are the word's pair i. A word has four pairs of 4-bit codes, or two of 8-bit ones.
#pragma once

// IWYU pragma: begin_exports
#if defined(__HIP__) || defined(TENON_MODEL_AMD)
#include "gpu/arch/amd/widen.h"
#else
#include "gpu/arch/cuda/widen.h"
#endif
// IWYU pragma: end_exports

#include "gpu/common/elements.h"

namespace tenon::gpu {

/// The eight columns of a chunk from 8 * i on, in order.
template <WeightFormat kFormat, class T>
TENON_DEVICE Pack widen_columns(const Widener<kFormat, T>& widener, const Pack& chunk, int i) {
  return map_words(chunk, [&](uint32_t word) { return widener.pair(word, i); });
}

/// Calls body<format>().
template <class Body>
void with_format(WeightFormat format, Body body) {
  with_value<0, 1, 2, 3>(static_cast<int>(format), [&]<int kValue>() {
    body.template operator()<static_cast<WeightFormat>(kValue)>();
  });
}

}  // namespace tenon::gpu
