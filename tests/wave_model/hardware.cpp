#include "wave_model/hardware.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

namespace tenon::model {
namespace {

struct Fields {
  int exponent_bits, mantissa_bits, bias;
  std::uint32_t largest;  ///< The code of the largest finite value
  std::uint32_t nan;
  bool has_infinity;

  std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
};

constexpr std::array<Fields, 4> kFields = {{{8, 7, 127, 0x7f7f, 0x7fff, true},
                                            {5, 10, 15, 0x7bff, 0x7fff, true},
                                            {4, 3, 7, 0x7e, 0x7f, false},
                                            {4, 3, 8, 0x7f, 0x80, false}}};

float value_of(const Fields& f, std::uint32_t bits) {
  const std::uint32_t code = bits & (f.sign() - 1);
  const float sign = (bits & f.sign()) != 0 ? -1 : 1;
  if (bits == f.nan) return NAN;
  if (code > f.largest) return f.has_infinity && code == f.largest + 1 ? sign * INFINITY : NAN;
  const auto exponent = static_cast<int>(code >> f.mantissa_bits);
  const std::uint32_t mantissa = code % (1U << f.mantissa_bits) + (exponent > 0 ? 1U << f.mantissa_bits : 0);
  return sign * std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - f.bias - f.mantissa_bits);
}

struct Cell {
  int row, column;
};

// The cell of lane l's element e. PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type".
Cell of_a(int l, int e) {
  return {(l >> 2) + ((e & 2) != 0 ? 8 : 0), (l & 3) * 2 + (e & 1) + (e >= 4 ? 8 : 0)};
}
Cell of_b(int l, int e) { return {(l & 3) * 2 + (e & 1) + (e >= 2 ? 8 : 0), l >> 2}; }
Cell of_c(int l, int e) { return {(l >> 2) + (e >= 2 ? 8 : 0), (l & 3) * 2 + (e & 1)}; }

/// D = A B + C for A [16 x 16] and B [16 x 8]. value(bits) is what an element's 16 bits stand for.
template <class Value>
void multiply(void* const* operands, Value value) {
  float a[16][16];
  float b[16][8];
  const auto lane = [&](int l) { return static_cast<MatrixOperands*>(operands[l]); };
  const auto element = [&](const std::uint32_t* words, int e) {
    return value(words[e / 2] >> (e % 2 * 16) & 0xffff);
  };
  for (int l = 0; l < 32; ++l) {
    for (int e = 0; e < 8; ++e) a[of_a(l, e).row][of_a(l, e).column] = element(lane(l)->a, e);
    for (int e = 0; e < 4; ++e) b[of_b(l, e).row][of_b(l, e).column] = element(lane(l)->b, e);
  }
  float product[16][8] = {};
  for (int k = 0; k < 16; ++k) {
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 8; ++j) product[i][j] += a[i][k] * b[k][j];
    }
  }
  for (int l = 0; l < 32; ++l) {
    for (int e = 0; e < 4; ++e) {
      const float term = product[of_c(l, e).row][of_c(l, e).column];
      float& sum = lane(l)->c[e];
      sum = lane(l)->format == Format::I8
                ? std::bit_cast<float>(std::bit_cast<int>(sum) + static_cast<int>(term))
                : sum + term;
    }
  }
}

}  // namespace

const float* values(Format format) {
  static const auto kTables = [] {
    std::array<std::vector<float>, kFields.size()> tables;
    for (std::size_t i = 0; i < kFields.size(); ++i) {
      for (std::uint32_t bits = 0; bits < 2 * kFields[i].sign(); ++bits) {
        tables[i].push_back(value_of(kFields[i], bits));
      }
    }
    return tables;
  }();
  return kTables[static_cast<int>(format)].data();
}

std::uint32_t encode(Format format, float value) {
  const Fields& f = kFields[static_cast<int>(format)];
  if (std::isnan(value)) return f.nan;
  std::uint32_t code = f.largest + 1;
  if (std::isfinite(value)) {
    const auto size = std::bit_cast<std::uint32_t>(std::fabs(value));
    const int exponent = std::max(static_cast<int>(size >> 23) - 127, 1 - f.bias);
    const auto per_step = std::bit_cast<double>(std::uint64_t{1023U + f.mantissa_bits - exponent} << 52);
    // The sum has no bits for a fraction, so it rounds to nearest even.
    const double steps = std::fabs(value) * per_step + 0x1p52 - 0x1p52;
    code = std::min(code, ((exponent + f.bias - 1U) << f.mantissa_bits) + static_cast<std::uint32_t>(steps));
  }
  if (code > f.largest && !f.has_infinity) return f.nan;
  const bool negative = std::signbit(value) && (code != 0 || f.nan != f.sign());
  return negative ? code | f.sign() : code;
}

void shuffle(void* const* operands, int lanes) {
  for (int l = 0; l < lanes; ++l) {
    auto* own = static_cast<ShuffleOperands*>(operands[l]);
    own->result = static_cast<ShuffleOperands*>(operands[own->source & (lanes - 1)])->value;
  }
}

void count_votes(void* const* operands, int lanes) {
  int votes = 0;
  for (int l = 0; l < lanes; ++l) votes += *static_cast<int*>(operands[l]);
  for (int l = 0; l < lanes; ++l) *static_cast<int*>(operands[l]) = votes;
}

void wave_barrier(void* const* /*operands*/, int /*lanes*/) {}

void mma_m16n8k16(void* const* operands, int /*lanes*/) {
  const Format format = static_cast<MatrixOperands*>(operands[0])->format;
  const float* table = format == Format::I8 ? nullptr : values(format);
  if (format == Format::Bf16 || format == Format::F16) {
    multiply(operands, [&](std::uint32_t bits) { return table[bits]; });
    return;
  }
  for (const int shift : {0, 8}) {
    multiply(operands, [&](std::uint32_t bits) {
      return table != nullptr ? table[bits >> shift & 0xff]
                              : static_cast<float>(static_cast<std::int8_t>(bits >> shift));
    });
  }
}

}  // namespace tenon::model
