// Attention residuals:  y = sum_i softmax_i(RMS(c_i) . key_weight * query) c_i;  out = RMS(y) * weight
//
// An item is a token. Each candidate is scored and then, while it is in cache, joins an online softmax.
#include <cmath>

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "cpu/gate/gate.h"

namespace tenon::cpu {
namespace {

using ops::AttentionResidualProblem;

/// Writes the last candidate where it is wanted, and returns where it is.
template <class T>
const T* add_residual(const AttentionResidualProblem& p, int64_t token) {
  const T* sum = (p.x.data ? p.residual_out : p.residual).row<T>(token);
  for (int i = 0; p.x.data && i < p.width; i += kLanes) {
    store(p.residual_out.row<T>(token) + i,
          load(p.residual.row<T>(token) + i, p.width - i) + load(p.x.row<T>(token) + i, p.width - i),
          p.width - i);
  }
  if (p.bank_out.data) std::memcpy(p.bank_out.row<T>(token), sum, sizeof(T) * p.width);
  return sum;
}

template <class T>
void mix_token(const AttentionResidualProblem& p, int64_t token) {
  const int width = p.width;
  const auto vector = [&](const void* data, int i) {
    return load(static_cast<const T*>(data) + i, width - i);
  };
  const T* const last = add_residual<T>(p, token);
  alignas(kCacheLine) float y[ops::kMaxResidualWidth];
  float top = -kInfinity, total = 0;
  for (int index = 0; index <= p.banked; ++index) {
    const T* candidate = index < p.banked ? p.bank.row<T>(token, index) : last;
    Floats squares{}, products{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats value = vector(candidate, i);
      squares = fma(value, value, squares);
      products = fma(value, vector(p.key_weight, i) * vector(p.query, i), products);
    }
    const float logit = sum_lanes(products) * rms_factor(squares, width, p.eps);
    const float new_top = larger(top, logit), rescale = std::exp(top - new_top),
                share = std::exp(logit - new_top);
    for (int i = 0; i < width; i += kLanes)
      store(y + i, fma(vector(candidate, i), splat(share), index > 0 ? load(y + i) * rescale : Floats{}));
    total = total * rescale + share;
    top = new_top;
  }

  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = keep_first(load(y + i) / total, width - i);
    store(y + i, value);
    squares = fma(value, value, squares);
  }
  const float factor = rms_factor(squares, width, p.out_eps);
  for (int i = 0; i < width; i += kLanes) {
    store(p.out.row<T>(token) + i, p.weight ? load(y + i) * factor * vector(p.weight, i) : load(y + i),
          width - i);
  }
}

void run_residual(const AttentionResidualProblem& p, const ops::Launch& /*launch*/) {
  with_16_bit_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.tokens, (p.banked + int64_t{2}) * p.width, [&](int64_t token) { mix_token<T>(p, token); });
  });
}

const ops::Entry<AttentionResidualProblem> kEntry({.name = "cpu.attention_residual", .launch = run_residual});

}  // namespace
}  // namespace tenon::cpu
