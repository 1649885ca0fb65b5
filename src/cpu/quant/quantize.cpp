// codes = y * (1 / scale), where y is x, its RMSNorm or its gated activation (tenon/quant.h has the rules).
//
// An item is a row. y passes through a buffer in fp32, a piece at a time. A piece holds whole groups; a
// longer row with one scale is formed twice, first for its amax. A tensor's amax takes a loop of its own.
#include <atomic>

#include "core/kernel.h"
#include "cpu/activation/activation.h"
#include "cpu/common/amax.h"
#include "cpu/common/parallel.h"
#include "cpu/norm/norm.h"
#include "cpu/quant/quantize.h"
#include "ops/quant/problem.h"

namespace tenon::cpu {
namespace {

using ops::QuantizeProblem;
using ops::QuantTarget;

constexpr int kPiece = 8192;

/// Stores `count` codes, at most a vector of them, from `column` on.
template <class Code>
TENON_INLINE void store_codes(Code* row, int column, Floats x, int count) {
  if constexpr (std::is_same_v<Code, E2m1x2>) {
    using Pairs = std::uint64_t __attribute__((vector_size(4 * kLanes)));
    using Packed = uint8_t __attribute__((vector_size(kLanes / 2)));
    const Pairs pairs = as<Pairs>(to_e2m1(x));
    store_bytes(row + column / 2, __builtin_convertvector(pairs | pairs >> 28, Packed), count / 2);
  } else {
    store(row + column, x, count);
  }
}

/// Quantises `count` values of a row, from column `first` on. `inverse` is for a scale that is not a group's.
template <class Code>
void quantise_piece(const QuantTarget& target, int64_t row, int first, const float* values, int count,
                    float inverse) {
  Code* codes = target.codes.row<Code>(row);
  const int group = target.group > 0 ? target.group : count;
  for (int begin = 0; begin < count; begin += group) {
    const int end = smaller(begin + group, count);
    if (target.group > 0) {
      const ops::Scale scale =
          ops::scale_for(Amax().add(values + begin, end - begin).value(), target.dtype, target.rule);
      target.store_scale(row, (first + begin) / group, scale);
      inverse = scale.inverse;
    }
    for (int i = begin; i < end; i += kLanes)
      store_codes(codes, first + i, load(values + i) * inverse, end - i);
  }
}

/// form(values, begin, end, last) puts those columns of y in `values`; `last` is set when it does so for the
/// last time. `inverse` is for the tensor's scale.
template <class F>
void quantise_row(const QuantizeProblem& p, int64_t row, float inverse, const F& form) {
  const QuantTarget& target = p.target;
  alignas(kCacheLine) float values[kPiece + kLanes];  // A group of 8 may start in the middle of a vector.
  const bool measures = target.group == kPerToken || target.row_scales;
  const bool kept = measures && p.width <= kPiece;
  if (measures) {
    Amax amax;
    for (int begin = 0; begin < p.width; begin += kPiece) {
      const int count = smaller(kPiece, p.width - begin);
      form(values, begin, begin + count, kept);
      amax.add(values, count);
    }
    if (target.row_scales) {
      target.row_scales[row] = target.row_scale(*static_cast<const float*>(target.scales), amax.value());
    } else {
      const ops::Scale scale = ops::scale_for(amax.value(), target.dtype, target.rule);
      target.store_scale(row, 0, scale);
      inverse = scale.inverse;
    }
  }
  for (int begin = 0; begin < p.width; begin += kPiece) {
    const int count = smaller(kPiece, p.width - begin);
    if (!kept) form(values, begin, begin + count, true);
    const auto quantise = [&]<class Code>(Code) {
      quantise_piece<Code>(target, row, begin, values, count, inverse);
    };
    target.dtype == DType::E2M1X2 ? quantise(E2m1x2{}) : with_8_bit_type(target.dtype, quantise);
  }
}

void quantise_plain(const QuantizeProblem& p, int64_t row, float inverse) {
  quantise_row(p, row, inverse, [&](float* values, int begin, int end, bool) {
    read_row(values, element(p.x.data, p.dtype, p.x.offset(row) + begin), p.dtype, end - begin);
    if (!p.target.infinity_is_nan() || !ops::is_fp8(p.target.dtype)) return;
    for (int i = 0; i < end - begin; i += kLanes) store(values + i, infinity_to_nan(load(values + i)));
  });
}

template <class T>
void quantise_norm(const QuantizeProblem& p, int64_t row, float inverse) {
  const RowNorm<T> measured(p.norm, row);
  quantise_row(p, row, inverse, [&](float* values, int begin, int end, bool last) __attribute__((noinline)) {
    const RowNorm<T> norm = measured;  // A copy, which the stores cannot alias
    norm.pass(begin, end, last, [=](int64_t i, Floats y) { store(values + (i - begin), y); });
  });
}

template <class T>
void quantise_activation(const QuantizeProblem& p, int64_t row, float inverse) {
  quantise_row(p, row, inverse, [&](float* values, int begin, int end, bool) __attribute__((noinline)) {
    activate<T>(p.activation, row, begin, end, [=](int64_t i, Floats y) { store(values + (i - begin), y); });
  });
}

/// The inverse of the tensor's scale, which is computed and stored unless it is static.
float tensor_inverse(const QuantizeProblem& p, int64_t rows) {
  if (p.target.static_scale) return 1 / *static_cast<const float*>(p.target.scales);
  std::atomic<float> amax = 0;
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(rows, p.width, [&](int64_t row) {
      const float own = finite_amax(p.x.row<T>(row), p.width);
      float seen = amax;
      while (own > seen && !amax.compare_exchange_weak(seen, own)) continue;
    });
  });
  const ops::Scale scale = ops::scale_for(amax, p.target.dtype, p.target.rule);
  p.target.store_scale(0, 0, scale);
  return scale.inverse;
}

}  // namespace

void run_quantize(const QuantizeProblem& p, const ops::Launch& /*launch*/) {
  if (p.second.width > 0) run_norm(p.second);
  if (p.target.dtype == DType::Other) return run_norm(p.norm);

  const int64_t rows = p.live();
  const float inverse = p.target.group == kPerTensor ? tensor_inverse(p, rows) : 0;
  auto* quantise = quantise_plain;
  with_float_type(p.dtype, [&]<class T>(T) {
    if (p.source == ops::RowSource::Norm) quantise = quantise_norm<T>;
    if (p.source == ops::RowSource::Activation) quantise = quantise_activation<T>;
  });
  parallel_for(rows, 2 * int64_t{p.width}, [&](int64_t row) { quantise(p, row, inverse); });
}

const ops::Entry<ops::QuantizeProblem> kEntry({.name = "cpu.quantize", .launch = run_quantize});

}  // namespace tenon::cpu
