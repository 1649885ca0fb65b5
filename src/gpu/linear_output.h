// The end of every linear kernel: add the bias, round to the output's type and store.
#pragma once

#include "gpu/elements.h"
#include "ops/problem/gemm.h"

namespace tenon::gpu {

/// 0 for a column past the last.
TENON_DEVICE float bias_at(const ops::LinearProblem& p, int n) {
  return p.bias != nullptr && n < p.n ? load_as(p.bias_dtype, p.bias, n) : 0.0F;
}

/// Writes out[m, n], if there is such an element. The bias is already in `sum`.
TENON_DEVICE void write_output(const ops::LinearProblem& p, int m, int n, float sum) {
  if (m >= p.m || n >= p.n) return;
  if (p.out_dtype == DType::F32) {
    p.out.row<float>(m)[n] = sum;
  } else {
    p.out.row<std::uint16_t>(m)[n] =
        p.out_dtype == DType::BF16 ? from_float<Bf16>(sum).bits : from_float<F16>(sum).bits;
  }
}

/// The same for out[m, n ... n + 3], where n is a multiple of 4.
TENON_DEVICE void write_four_outputs(const ops::LinearProblem& p, int m, int n, const float (&sums)[4]) {
  std::uint16_t* target = p.out.row<std::uint16_t>(m) + n;
  if (p.out_dtype == DType::F32 || m >= p.m || n + 4 > p.n ||
      reinterpret_cast<std::uintptr_t>(target) % 8 != 0) {
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) write_output(p, m, n + e, sums[e]);
    return;
  }
  const auto pair = [&](int e) {
    return p.out_dtype == DType::BF16 ? pack_pair<Bf16>(sums[e], sums[e + 1])
                                      : pack_pair<F16>(sums[e], sums[e + 1]);
  };
  *reinterpret_cast<Words<2>*>(target) = {pair(0), pair(2)};
}

}  // namespace tenon::gpu
