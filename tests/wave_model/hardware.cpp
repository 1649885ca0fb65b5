#include "wave_model/hardware.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace tenon::model {
namespace {

struct Fields {
  int exponent_bits, mantissa_bits, bias;
  std::uint32_t largest;  ///< The code of the largest finite value
  std::uint32_t nan;
  bool has_infinity;

  constexpr std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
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

std::uint16_t element(const std::uint32_t* words, int e) { return words[e / 2] >> (e % 2 * 16); }

int elements_in_cell(Format format) { return format == Format::Bf16 || format == Format::F16 ? 1 : 2; }

template <int kColumns>
[[gnu::always_inline]] inline void decode_cells(Format format, const std::uint16_t (&cells)[16][kColumns],
                                                int part, float (&matrix)[16][kColumns]) {
  const auto each = [&](auto value) {
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < kColumns; ++j) matrix[i][j] = value(std::uint32_t{cells[i][j]});
    }
  };
  const float* const table = values(format);
  if (format == Format::Bf16) {
    each([](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  } else if (format == Format::F16) {
    each([&](std::uint32_t bits) { return table[bits]; });
  } else {
    each([&](std::uint32_t bits) { return table[bits >> (8 * part) & 0xff]; });
  }
}

TENON_WIDEST_VECTORS void add_product(Format format, const float (&a)[16][16], const Mma::B& cells, int part,
                                      const std::array<float*, 32>& sums, int first) {
  using Row [[gnu::vector_size(8 * sizeof(float))]] = float;
  float b[16][8];
  decode_cells(format, cells, part, b);
  float product[16][8];
  for (int top = 0; top < 16; top += 8) {
    Row rows[8] = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      Row of_k;
      std::memcpy(&of_k, b[k], sizeof(Row));
      for (int i = 0; i < 8; ++i) rows[i] += a[top + i][k] * of_k;
    }
    std::memcpy(product[top], rows, sizeof(rows));
  }
  for (int l = 0; l < 32; ++l) {
    float terms[4];
    for (int e = 0; e < 4; ++e) terms[e] = product[of_c(l, e).row][of_c(l, e).column];
    float* const c = sums[l] + first;
    if (format == Format::I8) {
      for (int e = 0; e < 4; ++e)
        c[e] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(c[e]) + static_cast<int>(terms[e]));
    } else {
      for (int e = 0; e < 4; ++e) c[e] += terms[e];
    }
  }
}

template <Format kFormat>
std::uint32_t encode_as(float value) {
  constexpr Fields f = kFields[static_cast<int>(kFormat)];
  if (std::isnan(value)) return f.nan;
  std::uint32_t code = f.largest + 1;
  if (std::isfinite(value)) {
    const auto size = std::bit_cast<std::uint32_t>(std::fabs(value));
    const int exponent = std::max(static_cast<int>(size >> 23) - 127, 1 - f.bias);
    const auto per_step = std::bit_cast<double>(std::uint64_t{1023U + f.mantissa_bits - exponent} << 52);
    // The sum has no bits for a fraction, so it rounds to nearest even, and its low bits are the result.
    const auto steps =
        static_cast<std::uint32_t>(std::bit_cast<std::uint64_t>(std::fabs(value) * per_step + 0x1p52));
    code = std::min(code, ((exponent + f.bias - 1U) << f.mantissa_bits) + steps);
  }
  if (code > f.largest && !f.has_infinity) return f.nan;
  const bool negative = std::signbit(value) && (f.nan != f.sign() || code != 0);
  return code | (negative ? f.sign() : 0);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a function's static would cost a test at each use
const std::array<std::vector<float>, 5> kValues = [] {
  std::array<std::vector<float>, 5> tables;
  for (std::size_t i = 0; i < kFields.size(); ++i) {
    for (std::uint32_t bits = 0; bits < 2 * kFields[i].sign(); ++bits) {
      tables[i].push_back(value_of(kFields[i], bits));
    }
  }
  for (int bits = 0; bits < 256; ++bits) tables.back().push_back(static_cast<std::int8_t>(bits));
  return tables;
}();

std::uint32_t encode(Format format, float value) {
  if (format == Format::F16) return encode_as<Format::F16>(value);
  if (format == Format::Bf16) return encode_as<Format::Bf16>(value);
  return format == Format::E4m3fn ? encode_as<Format::E4m3fn>(value) : encode_as<Format::E4m3fnuz>(value);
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

void move_matrices(void* const* operands, int lanes) {
  const auto lane = [&](int l) -> MatrixMove& { return *static_cast<MatrixMove*>(operands[l]); };
  for (int l = 0; l < lanes; ++l) {
    for (int i = 0; i < 8; ++i) {  // Half i % 2 of word i / 2
      int row = l / 4;
      int column = l % 4 * 2 + i % 2;
      if (lane(l).transposed) std::swap(row, column);
      char* const shared = static_cast<char*>(lane(i / 2 * 8 + row).row) + 2 * column;
      char* const own = reinterpret_cast<char*>(lane(l).words) + 2 * i;
      lane(l).stores ? std::memcpy(shared, own, 2) : std::memcpy(own, shared, 2);
    }
  }
}

void mma_m16n8k16(void* const* operands, int /*lanes*/) {
  Mma::A a;
  Mma::B b;
  std::array<float*, 32> sums{};
  for (int l = 0; l < 32; ++l) {
    const auto& own = *static_cast<MatrixOperands*>(operands[l]);
    Mma::place(a, l, own.a);
    for (int e = 0; e < 4; ++e) b[of_b(l, e).row][of_b(l, e).column] = element(own.b, e);
    sums[l] = own.c;
  }
  Mma(static_cast<MatrixOperands*>(operands[0])->format, a).add(b, sums, 0);
}

Mma::Mma(Format format, const A& a) : format_(format) {
  for (int part = 0; part < elements_in_cell(format); ++part) decode_cells(format, a, part, a_[part]);
}

void Mma::place(A& a, int lane, const std::uint32_t* words) {
  for (int e = 0; e < 8; ++e) a[of_a(lane, e).row][of_a(lane, e).column] = element(words, e);
}

void Mma::add(const B& b, const std::array<float*, 32>& sums, int first) const {
  for (int part = 0; part < elements_in_cell(format_); ++part)
    add_product(format_, a_[part], b, part, sums, first);
}

}  // namespace tenon::model
