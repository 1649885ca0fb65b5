// The operands of the linear kernels, in any of their types. A chunk is 16 bytes of a row, and a step along K
// is the four chunks that one mma takes.
#pragma once

#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {

template <class T>
inline constexpr int kChunk = 16 / sizeof(T);
template <class T>
inline constexpr int kStep = 4 * kChunk<T>;
/// fp8 promotion: a part of K is summed apart, and then added in fp32, which is where block scales apply.
template <class T>
inline constexpr bool kPromotes = std::is_same_v<T, Fp8>;

/// In the place of a weight's type: a packed weight of any format, which widens to T.
template <class T>
struct Packed {};
template <class W>
inline constexpr bool kIsPacked = std::is_same_v<W, Packed<Bf16>> || std::is_same_v<W, Packed<F16>>;

/// What the matrix cores get for weights of type W.
template <class W>
using Operand = std::conditional_t<std::is_same_v<W, Fp4> || std::is_same_v<W, Packed<Bf16>>, Bf16,
                                   std::conditional_t<kIsPacked<W>, F16, W>>;

template <class Body>
void with_operand_type(DType type, Body body) {
  if (type == DType::I8) return body(I8{});
  ops::is_fp8(type) ? body(Fp8{}) : with_16_bit_type(type, body);
}

/// Adds partial.v[i][j] * scale(i, j) to each accumulator.
template <class Scale>
TENON_DEVICE void promote(Fragment& acc, const Fragment& partial, Scale scale) {
  TENON_UNROLL
  for (int e = 0; e < 4; ++e) {
    const int i = e / kLaneColumns;
    const int j = e % kLaneColumns;
    acc.v[i][j] += partial.v[i][j] * scale(i, j);
  }
}

}  // namespace tenon::gpu
