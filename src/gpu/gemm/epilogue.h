// The epilogue of every linear kernel: scale, add the bias, round to the output's type and store.
#pragma once

#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"

namespace tenon::gpu {

// The accumulators of an int8 GEMM are int32, held in a float's bits.
template <class T>
TENON_DEVICE float add_acc(float a, float b) {
  if constexpr (!std::is_same_v<T, I8>) return a + b;
  return __builtin_bit_cast(float, __builtin_bit_cast(int, a) + __builtin_bit_cast(int, b));
}

/// What a row of x is scaled by in the epilogue; block scales have been applied before.
template <class T>
TENON_DEVICE float row_scale(const ops::LinearProblem& problem, int m) {
  return sizeof(T) == 1 && !problem.block_scales && m < problem.m ? problem.x_scale.at(m) : 1.0F;
}

/// Turns the accumulators of column n, which may be past the last, into results.
template <class T>
class alignas(8) Column {
 public:
  Column() = default;
  TENON_DEVICE Column(float scale, float bias) : scale_(scale), bias_(bias) {}
  TENON_DEVICE Column(const ops::LinearProblem& problem, int n)
      : scale_(sizeof(T) == 1 && !problem.block_scales && n < problem.n ? problem.weight_scale.at(n) : 1.0F),
        bias_(problem.bias != nullptr && n < problem.n ? load_as(problem.bias_dtype, problem.bias, n)
                                                       : 0.0F) {}

  TENON_DEVICE float result(float sum, float row_scale) const {
    if constexpr (std::is_same_v<T, I8>) sum = static_cast<float>(__builtin_bit_cast(int, sum));
    return sum * row_scale * scale_ + bias_;
  }

 private:
  float scale_, bias_;
};

/// A Column whose loads stay in flight through a mainloop.
template <class T>
class LateColumn {
 public:
  TENON_DEVICE LateColumn(const ops::LinearProblem& problem, int n)
      : scale_(sizeof(T) == 1 && !problem.block_scales ? problem.weight_scale.at(n) : 1.0F),
        bias_(problem.bias != nullptr ? load_bits(problem.bias_dtype, problem.bias, n) : 0) {}

  TENON_DEVICE Column<T> arrived(const ops::LinearProblem& problem) const {
    return {scale_, from_bits(problem.bias_dtype, bias_)};
  }

 private:
  float scale_;
  uint32_t bias_;
};

/// For a packed weight.
template <class T>
TENON_DEVICE Column<T> packed_column(const ops::LinearProblem& problem, int n) {
  const int row = smaller(n, problem.n - 1);
  return {problem.packed.row_scale(0, row),
          problem.bias != nullptr ? load_as(problem.bias_dtype, problem.bias, row) : 0.0F};
}

/// Writes out[m, n], if there is such an element.
TENON_DEVICE void write_output(const ops::LinearProblem& problem, int m, int n, float result) {
  if (m < problem.m && n < problem.n)
    store_as(problem.out_dtype, problem.out.data, problem.out.offset(m) + n, result);
}

/// The same for out[m, n ... n + 3], where n is a multiple of 4.
TENON_DEVICE void write_four_outputs(const ops::LinearProblem& problem, int m, int n,
                                     const float (&results)[4]) {
  std::uint16_t* target = problem.out.row<std::uint16_t>(m) + n;
  if (problem.out_dtype == DType::F32 || m >= problem.m || n + 4 > problem.n ||
      reinterpret_cast<std::uintptr_t>(target) % 8 != 0) {
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) write_output(problem, m, n + e, results[e]);
    return;
  }
  const auto pair = [&](int e) {
    return problem.out_dtype == DType::BF16 ? pack_pair<Bf16>(results[e], results[e + 1])
                                            : pack_pair<F16>(results[e], results[e + 1]);
  };
  *reinterpret_cast<Words<2>*>(target) = {pair(0), pair(2)};
}

}  // namespace tenon::gpu
