// The operands of Hopper's instructions.
#pragma once

#include <array>

#include "gpu/common/elements.h"

namespace tenon::hopper {

using namespace gpu;  // NOLINT(google-build-using-namespace): these kernels extend the portable vocabulary

inline constexpr int kWarpgroup = 128;
inline constexpr int kMaxSmemBytes = 227 * 1024;  ///< The most that sm_90 gives a block

/// One axis of a tensor that TMA copies boxes of.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;  ///< In elements; the first axis is contiguous.
  int box = 1;
};

/// What L2 fetches when a box misses it: one line of 128 bytes, or also its neighbour.
enum class Fetch : std::uint8_t { Line, Pair };

/// The first element of a box.
struct Coord {
  int x = 0, y = 0, z = 0, w = 0;
};

/// A wgmma matrix descriptor: where an operand lies in smem.
struct Descriptor {
  std::uint64_t bits;

  /// Only the low word changes, which saves a carry.
  TENON_DEVICE Descriptor operator+(uint32_t bytes) const {
    return {(bits & 0xffffffff00000000) | (static_cast<uint32_t>(bits) + (bytes >> 4))};
  }
};

}  // namespace tenon::hopper
