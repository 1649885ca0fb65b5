// Experts in AITER's MXFP4 layouts, as weights for the streaming mainloop (gpu/gemm/stream.h).
//
// A chunk is 32 codes under one e8m0 scale. It widens to bf16 and is scaled in registers. That takes as long
// as loading it, so on AMD one step loads while another is multiplied. NVIDIA spends those registers on more
// waves instead: on an H200 that is 7% to 15% quicker from 8 tokens, and 13% slower for one.
#pragma once

#include "gpu/gemm/stream.h"
#include "ops/moe/problem.h"

namespace tenon::gpu {

/// In is the tokens' type.
template <class In, bool kAlignedRows>
class Mxfp4Weights {
 public:
  using Operand = Bf16;
  static constexpr bool kAligned = kAlignedRows, kOverlaps = kAligned && kWave == 64;
  static constexpr int kFrags = 2, kSteps = 1, kBlockK = 128;

 private:
  static constexpr int kRows = kFrags * kRowsPerLane;
  using Chunks = RowChunks<I8, kRows, kSteps, 1, kAligned, true>;

 public:
  struct Block {
    Chunks::Block chunks;
    uint32_t scales[kRows];
    bool usual;  ///< The scales are fit for the quicker way to widen, as they nearly always are.
  };

  /// The wave's row r starts at row(r), and its scales at scales(r).
  template <class Row, class ScaleRow>
  TENON_DEVICE Mxfp4Weights(const ops::ExpertMatrices& w, Row row, RowLayout layout, ScaleRow scales,
                            SplitOfK split)
      : w_(w), chunks_([&](int i) { return row(i * kLaneRows + lane_row()); }, layout, split.first) {
    TENON_UNROLL
    for (int i = 0; i < kRows; ++i)
      scales_[i] = scales(i * kLaneRows + lane_row()) + w.e8m0_offset(lane_quad());
  }

  static TENON_DEVICE void start() {}
  TENON_DEVICE void advance(int k_blocks) { chunks_.advance(k_blocks); }

  TENON_DEVICE void load(Block& block, unsigned k_block, bool whole) const {
    chunks_.load(block.chunks, static_cast<int>(k_block), whole);
    const unsigned offset = k_block / 2 * w_.e8m0_offset(8) + k_block % 2 * w_.e8m0_offset(4);
    const bool live = whole || chunks_.left(static_cast<int>(k_block)) > 0;
    TENON_UNROLL
    for (int i = 0; i < kRows; ++i) block.scales[i] = live ? scales_[i][offset] : 127;
  }

  TENON_DEVICE void settle(Block& block, int k_block) const {
    chunks_.settle(block.chunks, k_block);
    bool usual = true;
    TENON_UNROLL
    for (const uint32_t scale : block.scales) usual &= is_usual_scale(scale);
    block.usual = !any_lane(!usual);
  }

  template <class Tokens>
  static TENON_DEVICE void multiply(Fragment (&acc)[kFrags][Tokens::kFrags], const Block& block,
                                    const Tokens& /*tokens*/, const Tokens::Block& x) {
    block.usual ? widen_and_multiply<true, Tokens>(acc, block, x)
                : widen_and_multiply<false, Tokens>(acc, block, x);
  }

 private:
  template <bool kUsual, class Tokens>
  static TENON_DEVICE void widen_and_multiply(Fragment (&acc)[kFrags][Tokens::kFrags], const Block& block,
                                              const Tokens::Block& x) {
    TENON_UNROLL
    for (int word = 0; word < 4; ++word) {
      TENON_UNROLL
      for (int r = 0; r < kFrags; ++r) {
        Pack wide[kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) {
          const int row = r * kRowsPerLane + i;
          wide[i] = widen_fp4<kUsual>(Chunks::chunk(block.chunks, row, 0).word[word], block.scales[row]);
        }
        TENON_UNROLL
        for (int t = 0; t < Tokens::kFrags; ++t)
          mma_terms(acc[r][t], wide, in_fp4_order(Tokens::operand(x, t, 0, word)));
      }
    }
  }

  /// fp16 has too few exponents for the weights, so an fp16 input is split into two bf16 terms.
  static TENON_DEVICE void mma_terms(Fragment& acc, const Pack (&wide)[kRowsPerLane], Pack input) {
    if constexpr (std::is_same_v<In, F16>) {
      Floats rest = to_floats<F16>(input);
      input = from_floats<Bf16>(rest);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) rest.v[e] -= to_floats<Bf16>(input).v[e];
      mma<Bf16>(acc, wide, from_floats<Bf16>(rest));
    }
    mma<Bf16>(acc, wide, input);
  }

  const ops::ExpertMatrices& w_;
  Chunks chunks_;
  const std::uint8_t* scales_[kRows];
};

}  // namespace tenon::gpu
