// The mainloop of the streaming GEMMs on packed weights, for linear layers and experts.
//
//   acc[n, m] += sum_k (code[n, k] - zero[n, k / group]) * scale[n, k / group] * x[m, k]
//
// A wave multiplies kStrips strips of 16 rows by kTokenFrags fragments of tokens. A step is four chunks of
// each row, one for each lane of a quad, and 1 KB of each strip. A lane loads its chunk, widens it in
// registers eight columns at a time, and meets those with 16 bytes of x, so nothing passes through shared
// memory. Rows of x are aligned, and end in a whole chunk.
//
// A wave does not overlap its own loads with its arithmetic: it is small enough for an SM to hold many.
#pragma once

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

template <WeightFormat kFormat, class T, int kStrips, int kTokenFrags>
class PackedStream {
 public:
  using Acc = Fragment[kStrips][kTokenFrags];

  /// `tokens` has the lane's row of x in each fragment. The wave takes every `stride`th step from `first`.
  TENON_DEVICE PackedStream(const ops::PackedMatrices& w, int matrix, const int (&first_rows)[kStrips],
                            const T* const (&tokens)[kTokenFrags], int first, int stride)
      : w_(w), step_(first), stride_(stride), column_((4 * first + lane_quad()) * kChunkColumns) {
    TENON_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const int row = first_rows[s] + lane_row();
      codes_[s] = reinterpret_cast<const Pack*>(w.first_chunk(matrix, row)) +
                  column_ / kChunkColumns * ops::kStripRows;
      groups_[s] = w.first_group(matrix, row);
    }
    TENON_UNROLL
    for (int t = 0; t < kTokenFrags; ++t) tokens_[t] = tokens[t] + column_;
  }

  TENON_DEVICE void multiply(Acc& acc, int k) {
    TENON_NO_UNROLL
    for (; step_ * kStepColumns < k; advance())
      add(acc, (step_ + 1) * kStepColumns <= k ? load(column_, 0, kChunkColumns) : load_tail(k));
  }

 private:
  using Own = Widener<kFormat, T>;
  static constexpr int kChunkColumns = 128 / ops::code_bits(kFormat), kStepColumns = 4 * kChunkColumns;
  static constexpr int kPairs = kChunkColumns / 8;                      ///< In a word
  static constexpr int kScales = kFormat == WeightFormat::Fp4 ? 2 : 1;  ///< The most in a chunk
  using Scale = std::conditional_t<kFormat == WeightFormat::Fp4, std::uint8_t, std::uint16_t>;
  using RowWords = uint32_t[kStrips][kRowsPerLane];

  struct Step {
    Pack codes[kStrips][kRowsPerLane];
    RowWords scales[kScales], zeros;
    Pack tokens[kTokenFrags][kPairs];
  };

  TENON_DEVICE void advance() {
    step_ += stride_;
    column_ += stride_ * kStepColumns;
    TENON_UNROLL
    for (const Pack*& codes : codes_) codes += stride_ * 4U * ops::kStripRows;
    TENON_UNROLL
    for (const T*& tokens : tokens_) tokens += stride_ * unsigned{kStepColumns};
  }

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

  /// Past the end of K, the last chunk of weights meets zeros.
  TENON_DEVICE Step load_tail(int k) const {
    const int column = static_cast<int>(column_);
    const int excess = larger(column / kChunkColumns - (w_.chunks - 1), 0);
    return load(column - excess * kChunkColumns, excess, k - column);
  }

  /// The weights are those at `column`, `excess` chunks before the lane's own. x has `left` columns from that
  /// on.
  TENON_DEVICE Step load(unsigned column, int excess, int left) const {
    Step step;
    TENON_UNROLL
    for (int r = 0; r < kStrips * kRowsPerLane; ++r)
      step.codes[r / kRowsPerLane][r % kRowsPerLane] =
          load_once(codes_[r / kRowsPerLane] + r % kRowsPerLane * kLaneRows - excess * ops::kStripRows);
    TENON_UNROLL
    for (int part = 0; part < kScales; ++part)
      load_group(step.scales[part], static_cast<const Scale*>(w_.scales), column + 16 * part, Own::kOne);
    if constexpr (ops::is_integer(kFormat))
      load_group(step.zeros, w_.zeros, column, ops::default_zero(kFormat));
    TENON_UNROLL
    for (int e = 0; e < kTokenFrags * kPairs; ++e) {
      const int pair = e % kPairs;
      step.tokens[e / kPairs][pair] = gpu::load(tokens_[e / kPairs] + 8 * pair, left - 8 * pair, true);
    }
    return step;
  }

  static TENON_DEVICE void add(Acc& acc, const Step& step) {
    TENON_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      TENON_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        Pack wide[kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) {
          const Own widener(step.scales[pair * kScales / kPairs][s][i],
                            ops::is_integer(kFormat) ? step.zeros[s][i] : 0);
          wide[i] = widen_columns(widener, step.codes[s][i], pair);
        }
        TENON_UNROLL
        for (int t = 0; t < kTokenFrags; ++t) mma<T>(acc[s][t], wide, step.tokens[t][pair]);
      }
    }
  }

  const ops::PackedMatrices& w_;
  int step_;
  const int stride_;
  unsigned column_;  ///< Of the lane's chunk
  const Pack* codes_[kStrips];
  int64_t groups_[kStrips];
  const T* tokens_[kTokenFrags];
};

}  // namespace tenon::gpu
