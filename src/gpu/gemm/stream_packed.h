// Packed weights for the streaming mainloop (stream.h), in linear layers and experts.
//
//   weight[n, k] = (code[n, k] - zero[n, k / group]) * scale[n, k / group]
//
// A K block is one step: 1 KB of each of a wave's strips of 16 rows. A lane widens its chunk in registers
// eight columns at a time, and meets those with 16 bytes of x. Rows of x are aligned, and end in a whole
// chunk.
#pragma once

#include "gpu/gemm/stream.h"
#include "gpu/gemm/widen.h"

namespace tenon::gpu {

TENON_INLINE int packed_steps(const ops::PackedMatrices& w) { return ceil_div(w.chunks, 4); }

/// For one lane. Brings the first `chunks` chunks of a strip to L2, with their scales and zero points.
TENON_DEVICE void prefetch_strip(const ops::PackedMatrices& w, int matrix, int first_row, int chunks) {
  const int groups = ((chunks * (ops::code_bits(w.format) == 4 ? 32 : 16) - 1) >> w.group_shift) + 1;
  const int64_t first_group = w.first_group(matrix, first_row);
  const int scale_bytes = w.format == WeightFormat::Fp4 ? 1 : 2;
  if (w.scales != nullptr)
    prefetch_range(static_cast<const char*>(w.scales) + first_group * scale_bytes,
                   groups * ops::kStripRows * scale_bytes);
  if (w.zeros != nullptr) prefetch_range(w.zeros + first_group, groups * ops::kStripRows);
  prefetch_range(w.first_chunk(matrix, first_row), chunks * ops::kStripRows * 16);
}

/// They widen to T.
template <WeightFormat kFormat, class T, int kStrips>
class PackedWeights {
  using Own = Widener<kFormat, T>;
  static constexpr int kChunkColumns = 128 / ops::code_bits(kFormat);
  static constexpr int kParts = kChunkColumns / 8;
  static constexpr int kScales = kFormat == WeightFormat::Fp4 ? 2 : 1;  ///< The most in a chunk
  using Scale = std::conditional_t<kFormat == WeightFormat::Fp4, std::uint8_t, std::uint16_t>;
  using RowWords = uint32_t[kStrips][kRowsPerLane];

 public:
  using Operand = T;
  static constexpr bool kAligned = true, kOverlaps = false;
  static constexpr int kFrags = kStrips, kSteps = 1, kBlockK = 4 * kChunkColumns;

  struct Block {
    Pack codes[kStrips][kRowsPerLane];
    RowWords scales[kScales], zeros;
  };

  /// Strip s starts at row first_row(s) of the matrix.
  template <class FirstRow>
  TENON_DEVICE PackedWeights(const ops::PackedMatrices& w, int matrix, FirstRow first_row, SplitOfK split)
      : w_(w) {
    TENON_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const int row = first_row(s) + lane_row();
      codes_[s] = reinterpret_cast<const Pack*>(w.first_chunk(matrix, row)) +
                  (4 * split.first + lane_quad()) * ops::kStripRows;
      groups_[s] = w.first_group(matrix, row);
    }
  }

  static TENON_DEVICE void start() {}
  TENON_DEVICE void advance(int k_blocks) {
    TENON_UNROLL
    for (const Pack*& codes : codes_) codes += k_blocks * 4U * ops::kStripRows;
  }

  /// Past the end of K, the last chunk stands in, and meets zeros.
  TENON_DEVICE void load(Block& block, int k_block, bool whole) const {
    const int chunk = 4 * k_block + lane_quad();
    const int excess = whole ? 0 : larger(chunk - (w_.chunks - 1), 0);
    const unsigned column = (chunk - excess) * kChunkColumns;
    TENON_UNROLL
    for (int r = 0; r < kStrips * kRowsPerLane; ++r)
      block.codes[r / kRowsPerLane][r % kRowsPerLane] =
          load_once(codes_[r / kRowsPerLane] + r % kRowsPerLane * kLaneRows - excess * ops::kStripRows);
    TENON_UNROLL
    for (int part = 0; part < kScales; ++part)
      load_group(block.scales[part], static_cast<const Scale*>(w_.scales), column + 16 * part, Own::kOne);
    if constexpr (ops::is_integer(kFormat))
      load_group(block.zeros, w_.zeros, column, ops::default_zero(kFormat));
  }

  static TENON_DEVICE void settle(Block& /*block*/, int /*k_block*/) {}

  template <class Tokens>
  static TENON_DEVICE void multiply(Fragment (&acc)[kStrips][Tokens::kFrags], const Block& block,
                                    const Tokens& /*tokens*/, const Tokens::Block& x) {
    TENON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      TENON_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        Pack wide[kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) {
          const Own widener(block.scales[part * kScales / kParts][s][i],
                            ops::is_integer(kFormat) ? block.zeros[s][i] : 0);
          wide[i] = widen_columns(widener, block.codes[s][i], part);
        }
        TENON_UNROLL
        for (int t = 0; t < Tokens::kFrags; ++t) mma<T>(acc[s][t], wide, Tokens::operand(x, t, 0, part));
      }
    }
  }

 private:
  /// The scales or zero points of the lane's rows at a column, or `absent` if there are none.
  template <class Stored>
  TENON_DEVICE void load_group(RowWords& words, const Stored* tensor, unsigned column,
                               uint32_t absent) const {
    TENON_UNROLL
    for (int r = 0; r < kStrips * kRowsPerLane; ++r) words[r / kRowsPerLane][r % kRowsPerLane] = absent;
    if (kFormat != WeightFormat::Fp4 && tensor == nullptr) return;
    const Stored* const group = tensor + (column >> w_.group_shift) * ops::kStripRows;
    TENON_UNROLL
    for (int r = 0; r < kStrips * kRowsPerLane; ++r)
      words[r / kRowsPerLane][r % kRowsPerLane] =
          (group + groups_[r / kRowsPerLane])[r % kRowsPerLane * kLaneRows];
  }

  const ops::PackedMatrices& w_;
  const Pack* codes_[kStrips];
  int64_t groups_[kStrips];
};

}  // namespace tenon::gpu
