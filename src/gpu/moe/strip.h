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

  TENON_DEVICE void multiply_turn(Sums& sums, int turn) const {
    Pack weights[kSteps][kRowLoads];
    float scales[kSteps][kRowLoads];
    const bool block_scales = kTwoLevels<W> && p_.scheme == MoeScheme::Block;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) {
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int chunk = 4 * (kSteps * turn + step);
        const int left = w_.row_bytes - 16 * (chunk + lane_quad());
        weights[step][i] = load_chunk<true>(
            reinterpret_cast<const I8*>(weights_[i]) + int64_t{chunk} * w_.chunk_stride(), left, kAligned);
        if constexpr (kFp4) {
          scales[step][i] = ops::from_e8m0(
              left > 0 ? static_cast<const std::uint8_t*>(scales_[i])[w_.e8m0_offset(chunk)] : 127);
        } else if (step == 0) {
          scales[0][i] =
              block_scales ? static_cast<const float*>(scales_[i])[turn * w_.scales.column_stride] : 1;
        }
      }
    }
    float largest = 0;
    TENON_UNROLL
    for (int i = 0; i < (kFp4 ? kSteps * kRowLoads : 0); ++i)
      largest = fmaxf(largest, scales[i / kRowLoads][i % kRowLoads]);
    const bool small = kFp4 && !any_lane(largest > 2);
    TENON_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      if (t > 0 && t * kLaneRows >= tokens_) break;
      const float in_scale = kQuantises || block_scales ? product_.in_scale.at(in_rows_[t], turn) : 1;
      Pack inputs[kSteps][kInputs];
      TENON_UNROLL
      for (int i = 0; i < kSteps * kInputs; ++i)
        inputs[i / kInputs][i % kInputs] = load_input(t, kSteps * turn + i / kInputs, i % kInputs);
      float token_scales[kLaneColumns] = {};
      TENON_UNROLL
      for (int j = 0; j < (kTwoLevels<W> ? kLaneColumns : 0); ++j)
        token_scales[j] =
            shuffle(block_scales ? in_scale : 1, first_lane_of_row(kLaneColumns * lane_quad() + j));
      const auto multiply = [&]<bool kSmall>(std::bool_constant<kSmall> /*tag*/) {
        TENON_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) {
          const int step = i / 2;
          const int r = i % 2;
          const auto& rows = reinterpret_cast<const Pack(&)[kRowsPerLane]>(weights[step][r * kRowsPerLane]);
          if constexpr (kFp4) {
            multiply_fp4<kSmall>(sums[r][t], rows, &scales[step][r * kRowsPerLane], inputs[step]);
          } else {
            multiply_step<W>(sums[r][t], rows, codes(inputs[step], in_scale), [&](int row, int j) {
              return scales[0][r * kRowsPerLane + row] * token_scales[j];
            });
          }
        }
      };
      kTokenTiles == 1 && small ? multiply(std::true_type{}) : multiply(std::false_type{});
    }
  }

 private:
  static constexpr bool kFp4 = std::is_same_v<W, Fp4>;
  static constexpr bool kQuantises = !kFp4 && sizeof(In) > sizeof(W);
  static constexpr int kElements = kFp4 ? 32 : kChunk<W>;  ///< In a chunk of the weight
  static constexpr int kInputs = kElements / kChunk<In>;   ///< Chunks of the input that go with it
  static constexpr int kSteps = 2;
  static constexpr int kRowLoads = 2 * kRowsPerLane;

  TENON_DEVICE bool live(int t) const { return t * kLaneRows + lane_row() < tokens_; }

  TENON_DEVICE Pack load_input(int t, int step, int part) const {
    const int k = (4 * step + lane_quad()) * kElements + part * kChunk<In>;
    return load_chunk<false>(product_.in.template row<In>(in_rows_[t]) + k, live(t) ? w_.k - k : 0, kAligned);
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
  template <bool kSmall>
  static TENON_DEVICE void multiply_fp4(Tile& sum, const Pack (&rows)[kRowsPerLane], const float* scales,
                                        const Pack (&inputs)[kInputs]) {
    TENON_UNROLL
    for (int word = 0; word < 4; ++word) {
      Pack wide[kRowsPerLane];
      Pack input;  // In the order of widen_fp4
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) {
        input.word[i] = join_halves(inputs[word].word[i / 2], inputs[word].word[i / 2 + 2], i % 2);
        TENON_UNROLL
        for (int row = 0; row < kRowsPerLane; ++row)
          wide[row].word[i] = widen_fp4<kSmall>(rows[row].word[word], i, scales[row]);
      }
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
