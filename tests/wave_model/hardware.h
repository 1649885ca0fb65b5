// Number formats and wave-wide instructions, from the vendors' descriptions. The layouts here are written
// from those alone and share no formula with src/gpu/, where a common mistake would cancel out.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#if defined(__x86_64__) && !defined(__clang__)
#define TENON_WIDEST_VECTORS [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define TENON_WIDEST_VECTORS
#endif

namespace tenon::model {

enum class Format : std::uint8_t { Bf16, F16, E4m3fn, E4m3fnuz, I8 };

/// The value of every code, in each format.
extern const std::array<std::vector<float>, 5> kValues;
inline const float* values(Format format) { return kValues[static_cast<int>(format)].data(); }
inline float decode(Format format, std::uint32_t bits) { return values(format)[bits]; }

/// Rounds to nearest even. Overflow gives infinity, or NaN in a format that has none. Not for I8.
[[gnu::const]] std::uint32_t encode(Format format, float value);

struct ShuffleOperands {
  std::uint32_t value;
  int source;
  std::uint32_t result;
};
void shuffle(void* const* operands, int lanes);
/// Each lane gives an int, 0 or 1, and gets their sum.
void count_votes(void* const* operands, int lanes);
void wave_barrier(void* const* operands, int lanes);

struct MatrixMove {
  void* row;
  std::uint32_t* words;
  bool stores, transposed;
};
/// stmatrix and ldmatrix, .m8n8.x4
void move_matrices(void* const* operands, int lanes);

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

/// The same product, of whole matrices and for any number of B. A cell has one element or two, as above.
class Mma {
 public:
  using A = std::uint16_t[16][16];
  using B = std::uint16_t[16][8];

  Mma(Format format, const A& a);
  /// Puts a lane's four registers in their cells.
  static void place(A& a, int lane, const std::uint32_t* words);
  /// Adds A B to the four sums from `first` on, of each of the 32 lanes.
  void add(const B& b, const std::array<float*, 32>& sums, int first) const;

 private:
  Format format_;
  float a_[2][16][16];
};

}  // namespace tenon::model
