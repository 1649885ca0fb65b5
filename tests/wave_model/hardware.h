// Number formats and wave-wide instructions, from the vendors' descriptions. The layouts here are written
// from those alone and share no formula with src/gpu/, where a common mistake would cancel out.
#pragma once

#include <cstdint>

namespace tenon::model {

enum class Format : std::uint8_t { Bf16, F16, E4m3fn, E4m3fnuz, I8 };

// Not for I8.
/// The value of every code.
const float* values(Format format);
inline float decode(Format format, std::uint32_t bits) { return values(format)[bits]; }
/// Rounds to nearest even. Overflow gives infinity, or NaN in a format that has none.
std::uint32_t encode(Format format, float value);

struct ShuffleOperands {
  std::uint32_t value;
  int source;
  std::uint32_t result;
};
void shuffle(void* const* operands, int lanes);
/// Each lane gives an int, 0 or 1, and gets their sum.
void count_votes(void* const* operands, int lanes);
void wave_barrier(void* const* operands, int lanes);

/// A lane's registers, with the first element in the low bits. I8 sums in int32.
struct MatrixOperands {
  Format format;
  const std::uint32_t* a;
  const std::uint32_t* b;
  float* c;
};
/// mma.sync.aligned.m16n8k16.row.col. For 8-bit elements it is m16n8k32, with columns 2k and 2k + 1 in the
/// place of column k.
void mma_m16n8k16(void* const* operands, int lanes);

}  // namespace tenon::model
