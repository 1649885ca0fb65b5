// A wave's share of the streaming expert product: 32 rows of one expert's weights times a block's tokens.
//
// A lane's 16-byte load of a weight is its share of a matrix operand, so weights go from memory to the matrix
// cores through registers alone. A turn is 128 bytes of each row. fp4 is widened to bf16 and scaled there,
// and a 16-bit input that meets 8-bit weights is quantised as it is loaded.
#pragma once

#include "gpu/linear_operands.h"
#include "gpu/moe/layer.h"

namespace tenon::gpu {

/// Where a wave works. Of a gated product it has 16 gate rows and their 16 up rows.
struct StripPlace {
  int expert, tokens, first_column;

  /// The weight's row that is the strip's row r; one past the last repeats that.
  TENON_DEVICE int row(const Product& product, int r) const {
    if (!product.gated) return smaller(first_column + r, product.columns - 1);
    return r / 16 * product.columns + smaller(first_column + r % 16, product.columns - 1);
  }
};

/// W is the weights' type and In the input's. With 8-bit weights, F16 stands for either 16-bit type.
template <class W, class In, int kTokens, bool kAligned>
class Strip {
 public:
  static constexpr int kTokenTiles = kTokens / kLaneRows;
  using Sums = Tile[2][kTokenTiles];

  TENON_DEVICE Strip(const MoeProblem& p, const Product& product, StripPlace place,
                     const int (&entries)[kTokenTiles])
      : p_(p), product_(product), w_(product.w), tokens_(place.tokens) {
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) {
      const int row = place.row(product, i * kLaneRows + lane_row());
      weights_[i] = w_.row(place.expert, row) + lane_quad() * w_.chunk_stride();
      if (kFp4) scales_[i] = w_.e8m0_row(place.expert, row) + w_.e8m0_offset(lane_quad());
      if (kTwoLevels<W>) scales_[i] = w_.scale(place.expert, row / ops::kScaleBlock);
    }
    TENON_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) in_rows_[t] = live(t) ? product.in_row(p, entries[t]) : 0;
  }

  /// Takes every `stride`th turn from `first`.
  TENON_DEVICE void multiply(Sums& sums, int first, int stride, int turns) const {
    Weights weights[kSteps];
    Inputs inputs[kSteps];
    if constexpr (kFp4 && kTokenTiles == 1) {
      // Widening takes as long as loading, so a step's registers are refilled as soon as they are free.
      const auto refill = [&](int turn, int step) {
        inputs[step] = load_inputs(0, kSteps * turn + step);
        weights[step] = load_weights(kSteps * turn + step);
      };
      refill(first, 0);
      refill(first, 1);
      TENON_NO_UNROLL
      for (int turn = first; turn < turns; turn += stride) {
        TENON_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          multiply_fp4(sums, 0, weights[step], inputs[step]);
          refill(turn + stride, step);
        }
      }
    } else {
      TENON_NO_UNROLL
      for (int turn = first; turn < turns; turn += stride) {
        TENON_UNROLL
        for (int step = 0; step < kSteps; ++step) weights[step] = load_weights(kSteps * turn + step);
        TENON_UNROLL
        for (int t = 0; t < kTokenTiles; ++t) {
          if (t > 0 && t * kLaneRows >= tokens_) break;
          const float in_scale = kQuantises || block_scales() ? product_.in_scale.at(in_rows_[t], turn) : 1;
          TENON_UNROLL
          for (int step = 0; step < kSteps; ++step) inputs[step] = load_inputs(t, kSteps * turn + step);
          multiply_turn(sums, t, weights, inputs, in_scale);
        }
      }
    }
  }

 private:
  static constexpr bool kFp4 = std::is_same_v<W, Fp4>;
  static constexpr bool kQuantises = !kFp4 && sizeof(In) > sizeof(W);
  static constexpr int kElements = kFp4 ? 32 : kChunk<W>;  ///< In a chunk of the weight
  static constexpr int kInputs = kElements / kChunk<In>;   ///< Chunks of the input that go with it
  static constexpr int kSteps = 2;                         ///< In a turn; a step is a chunk for each lane.
  static constexpr int kRowLoads = 2 * kRowsPerLane;

  struct Weights {
    Pack rows[2][kRowsPerLane];
    uint32_t scales[2][kRowsPerLane];  ///< An e8m0 byte, or in a turn's first step the bits of a block scale
  };
  struct Inputs {
    Pack chunks[kInputs];
  };

  TENON_DEVICE bool live(int t) const { return t * kLaneRows + lane_row() < tokens_; }
  TENON_DEVICE bool block_scales() const { return kTwoLevels<W> && p_.scheme == MoeScheme::Block; }

  /// What lies past the end of K is zeros, and is not read.
  TENON_DEVICE Weights load_weights(int step) const {
    const int left = w_.row_bytes - 16 * (4 * step + lane_quad());
    Weights weights;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) {
      weights.rows[i / kRowsPerLane][i % kRowsPerLane] = load_chunk<true>(
          reinterpret_cast<const I8*>(weights_[i]) + int64_t{step} * 4 * w_.chunk_stride(), left, kAligned);
      uint32_t& scale = weights.scales[i / kRowsPerLane][i % kRowsPerLane];
      scale = kFp4 ? 127 : __builtin_bit_cast(uint32_t, 1.0F);
      if (kFp4 && left > 0) scale = static_cast<const std::uint8_t*>(scales_[i])[w_.e8m0_offset(4 * step)];
      if (block_scales() && step % kSteps == 0)
        scale = static_cast<const uint32_t*>(scales_[i])[step / kSteps * w_.scales.column_stride];
    }
    return weights;
  }

  TENON_DEVICE Inputs load_inputs(int t, int step) const {
    const int k = (4 * step + lane_quad()) * kElements;
    const In* source = product_.in.template row<In>(in_rows_[t]) + k;
    const int left = live(t) ? w_.k - k : 0;
    Inputs inputs;
    TENON_UNROLL
    for (int i = 0; i < kInputs; ++i)
      inputs.chunks[i] =
          load_chunk<false>(source + i * kChunk<In>, kAligned ? left : left - i * kChunk<In>, kAligned);
    return inputs;
  }

  TENON_DEVICE void multiply_turn(Sums& sums, int t, const Weights (&weights)[kSteps],
                                  const Inputs (&inputs)[kSteps], float in_scale) const {
    float token_scales[kLaneColumns] = {};
    TENON_UNROLL
    for (int j = 0; j < (kTwoLevels<W> ? kLaneColumns : 0); ++j)
      token_scales[j] =
          shuffle(block_scales() ? in_scale : 1, first_lane_of_row(kLaneColumns * lane_quad() + j));
    if constexpr (kFp4) {
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) multiply_fp4(sums, t, weights[step], inputs[step]);
    } else {
      const Pack tokens[kSteps] = {codes(inputs[0].chunks, in_scale), codes(inputs[1].chunks, in_scale)};
      TENON_UNROLL
      for (int r = 0; r < 2; ++r) {
        Pack rows[kSteps][kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kSteps * kRowsPerLane; ++i)
          rows[i % kSteps][i / kSteps] = weights[i % kSteps].rows[r][i / kSteps];
        multiply_block<W>(sums[r][t], rows, tokens, [&](int i, int j) {
          return __builtin_bit_cast(float, weights[0].scales[r][i]) * token_scales[j];
        });
      }
    }
  }

  /// Scales are nearly always fit for the quicker way to widen.
  static TENON_DEVICE void multiply_fp4(Sums& sums, int t, const Weights& weights, const Inputs& inputs) {
    bool usual = true;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i)
      usual &= is_usual_scale(weights.scales[i / kRowsPerLane][i % kRowsPerLane]);
    const auto multiply = [&]<bool kUsual>(std::bool_constant<kUsual> /*tag*/) {
      TENON_UNROLL
      for (int r = 0; r < 2; ++r)
        multiply_fp4<kUsual>(sums[r][t], weights.rows[r], weights.scales[r], inputs.chunks);
    };
    any_lane(!usual) ? multiply(std::false_type{}) : multiply(std::true_type{});
  }

  TENON_DEVICE Pack codes(const Pack (&inputs)[kInputs], float scale) const {
    if constexpr (kQuantises) {
      const Raw<W> low = from_floats<W>(scaled(to_floats(p_.dtype, inputs[0]), 1 / scale));
      const Raw<W> high = from_floats<W>(scaled(to_floats(p_.dtype, inputs[1]), 1 / scale));
      return {low.word[0], low.word[1], high.word[0], high.word[1]};
    } else {
      return inputs[0];
    }
  }

  /// fp16 has too few exponents for the weights, so an fp16 input is split into two bf16 terms.
  template <bool kUsual>
  static TENON_DEVICE void multiply_fp4(Tile& sum, const Pack (&rows)[kRowsPerLane], const uint32_t* scales,
                                        const Pack (&inputs)[kInputs]) {
    TENON_UNROLL
    for (int word = 0; word < 4; ++word) {
      Pack wide[kRowsPerLane];
      TENON_UNROLL
      for (int row = 0; row < kRowsPerLane; ++row)
        wide[row] = widen_fp4<kUsual>(rows[row].word[word], scales[row]);
      Pack input = in_fp4_order(inputs[word]);
      if constexpr (std::is_same_v<In, F16>) {
        Floats rest = to_floats<F16>(input);
        input = from_floats<Bf16>(rest);
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) rest.v[e] -= to_floats<Bf16>(input).v[e];
        mma<Bf16>(sum, wide, from_floats<Bf16>(rest));
      }
      mma<Bf16>(sum, wide, input);
    }
  }

  const MoeProblem& p_;
  const Product& product_;
  const ops::ExpertMatrices& w_;
  const int tokens_;
  const std::uint8_t* weights_[kRowLoads];
  const void* scales_[kRowLoads];
  int in_rows_[kTokenTiles];
};

}  // namespace tenon::gpu
