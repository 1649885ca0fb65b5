// The swizzled smem tile that TMA, wgmma and stmatrix all understand, and its descriptors.
#pragma once

#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// 128 bytes, the width of a swizzled box.
inline constexpr int kBoxWidth = 64;

/// kRows x 64 elements in the 128-byte swizzle: the 16-byte chunks of row r are permuted by XOR with r % 8.
template <int kRows>
struct alignas(1024) Box {
  Pack chunks[kRows][8];

  TENON_DEVICE Pack& chunk(int row, int column) { return chunks[row][column ^ row % 8]; }
};

/// For weights that bound the time by their reading. Pairs make experts up to 4% quicker on an H100, and up
/// to 8% slower on an H200, which its peak rate tells apart.
inline Fetch streamed_fetch(const ops::DeviceInfo& device) {
  return device.sm_bandwidth * device.sms > 4e6 ? Fetch::Line : Fetch::Pair;
}

/// For a row-major matrix, in boxes of `box_rows` x 64.
inline TensorMap matrix_map(const ops::Rows& matrix, int rows, int columns, int box_rows,
                            Fetch fetch = Fetch::Pair) {
  return tensor_map(matrix.data, {{{columns, 1, kBoxWidth}, {rows, matrix.outer_stride, box_rows}}}, true,
                    fetch);
}

TENON_DEVICE Descriptor smem_descriptor(const void* first, uint32_t leading_bytes, uint32_t stride_bytes,
                                        bool swizzled) {
  const uint32_t low = (smem_address(first) & 0x3ffff) >> 4 | (leading_bytes >> 4) << 16;
  const uint32_t high = stride_bytes >> 4 | (swizzled ? 1U << 30 : 0);
  return {std::uint64_t{high} << 32 | low};
}
/// A K-major operand: rows from `first` of a Box. The next 16 of K are 32 bytes on.
TENON_DEVICE Descriptor k_major(const void* first) { return smem_descriptor(first, 16, 1024, true); }
/// An MN-major operand: boxes `box_bytes` apart, a row for each K. The next 16 of K are 2048 bytes on.
TENON_DEVICE Descriptor mn_major(const void* first, int box_bytes) {
  return smem_descriptor(first, box_bytes, 1024, true);
}
/// For each 8 of K, `rows` rows of 16 bytes. The next 16 of K are 32 * rows bytes on.
TENON_DEVICE Descriptor k_major_unswizzled(const void* first, int rows) {
  return smem_descriptor(first, 16 * rows, 128, false);
}

/// Rounds 16 columns of accumulators to T, in the order that both wgmma and stmatrix take from registers.
template <class T>
TENON_DEVICE Pack pack_fragments(const Fragment& left, const Fragment& right) {
  return {pack_pair<T>(left.v[0][0], left.v[0][1]), pack_pair<T>(left.v[1][0], left.v[1][1]),
          pack_pair<T>(right.v[0][0], right.v[0][1]), pack_pair<T>(right.v[1][0], right.v[1][1])};
}

/// Stores a warp's packed 16 x 16 results at columns 16 * step of a box.
template <int kRows>
TENON_DEVICE void stmatrix_16x16(Box<kRows>& box, int step, const Pack& packed, int first_row = 0) {
  stmatrix(&box.chunk(first_row + lane() % 16, 2 * step + lane() / 16), packed);
}

/// The same, but the results' columns become rows.
template <int kRows>
TENON_DEVICE void stmatrix_16x16_transposed(Box<kRows>& box, int step, const Pack& packed,
                                            int first_row = 0) {
  stmatrix_transposed(&box.chunk(first_row + lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2),
                      packed);
}

/// Lane i of a row gets word i of each of the row's four lanes.
TENON_DEVICE Pack transpose_in_row(Pack pack) {
  TENON_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane() & bit) != 0;
    TENON_UNROLL
    for (int w = 0; w < 4; ++w) {
      if ((w & bit) != 0) continue;
      const uint32_t received = shuffle_word_xor(upper ? pack.word[w] : pack.word[w + bit], bit);
      pack.word[w] = upper ? received : pack.word[w];
      pack.word[w + bit] = upper ? pack.word[w + bit] : received;
    }
  }
  return pack;
}

}  // namespace tenon::hopper
