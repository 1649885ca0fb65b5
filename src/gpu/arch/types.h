// Element types and register containers, the same on every vendor.
#pragma once

#include <cstdint>

namespace tenon::gpu {

using std::int64_t;
using std::uint32_t;

struct Bf16 {
  std::uint16_t bits;
};
struct F16 {
  std::uint16_t bits;
};
/// e4m3 in the device's own flavour.
struct Fp8 {
  std::uint8_t bits;
};

struct I8 {
  std::uint8_t bits;
};

/// Two e2m1 elements.
struct Fp4 {
  std::uint8_t bits;
};

template <int kWords>
struct alignas(kWords >= 4 ? 16 : 4 * kWords) Words {
  uint32_t word[kWords];
};

/// Eight consecutive elements, as they lie in memory.
template <class T>
using Raw = Words<2 * sizeof(T)>;
/// Eight 16-bit elements: one 16-byte access, and one lane's share of a matrix operand's row.
using Pack = Words<4>;

struct alignas(16) Four {
  float v[4];
};

struct alignas(8) FloatPair {
  float low, high;
};

/// The first parameter of a short kernel, which is launched with the default: see head_start.h.
struct Release {
  bool early = false;
};

/// The shape of a launch; one-dimensional.
struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  int dynamic_shared_bytes = 0;  ///< NVIDIA only
  int cluster = 1;               ///< Hopper only
};

}  // namespace tenon::gpu
