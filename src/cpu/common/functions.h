// Elementary functions of vectors, to within a few units of fp32's last place near the middle of their range.
// Each passes NaN on. The polynomials are minimax fits of the relative error over the stated intervals.
#pragma once

#include "cpu/common/simd.h"

namespace tenon::cpu {

inline constexpr float kLog2E = 1.44269504F;

/// c0 + c1 x + c2 x^2 + ...
template <class... Higher>
TENON_INLINE Floats polynomial(Floats x, float c0, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(c0);
  } else {
    return fma(polynomial(x, higher...), x, splat(c0));
  }
}

/// 2^x for x <= 0. It is exactly 1 at 0, and exactly 0 from -127 down to -inf.
TENON_INLINE Floats exp2_negative(Floats x) {
  x = max(splat(-127), x);
  // Adding this rounds x to an integer n and leaves n + 127, the exponent field of 2^n, in the low bits.
  constexpr float kRound = 0x1.8p23F + 127;
  const Floats shifted = x + kRound;
  const Floats fraction = x - (shifted - kRound);  // In [-1/2, 1/2]
  return as<Floats>(as<Bits>(shifted) << 23) * polynomial(fraction, 1.0F, 0.693146978F, 0.240222421F,
                                                          0.0555073375F, 0.00967151287F, 0.00132647239F);
}

TENON_INLINE Floats sigmoid(Floats x) {
  const Floats e = exp2_negative(abs(x) * -kLog2E);
  return (x > 0 ? splat(1) : e) / (1 + e);
}

TENON_INLINE Floats tanh(Floats x) {
  const Floats e = exp2_negative(abs(x) * (-2 * kLog2E));
  const Floats far = as<Floats>(as<Bits>((1 - e) / (1 + e)) | (as<Bits>(x) & kSignBit));
  // Below 1/2, 1 - e loses its leading bits.
  const Floats near = x * polynomial(x * x, 1.0F, -0.333331484F, 0.133259872F, -0.0530529445F, 0.0172569791F);
  return abs(x) < 0.5F ? near : far;
}

/// (1 + erf(x / sqrt 2)) / 2. The tail is exp(-x^2 / 2) times a function of t, fitted for |x| <= 14.
TENON_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 4 / (4 + abs(x));
  const Floats tail = exp2_negative(x * x * (-kLog2E / 2)) * t *
                      polynomial(t, 0.0997974824F, 0.0985168258F, 0.103746804F, 0.0329275071F, 0.20175909F,
                                 -0.205784256F, 0.296122663F, -0.152809711F, 0.0257235658F);
  return x > 0 ? 1 - tail : tail;
}

}  // namespace tenon::cpu
