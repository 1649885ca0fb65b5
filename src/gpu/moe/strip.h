// A wave's share of the streaming grouped GEMM: 32 rows of one expert's weights times a block's tokens.
//
// A lane's 16-byte load of a weight is its share of a matrix operand, so weights go from memory to the matrix
// cores through registers alone. A K block is 128 bytes of each row. fp4 is widened to bf16 and scaled there,
// and a bf16 input that meets 8-bit weights is quantised as it is loaded.
#pragma once

#include "gpu/gemm/operands.h"
#include "gpu/moe/stream_block.h"

namespace tenon::gpu {

/// W is the weights' type and In the input's.
template <class W, class In, int kBlockM, bool kAligned>
class Strip {
 public:
  static constexpr int kTokenFrags = kBlockM / kLaneRows;
  using Acc = Fragment[2][kTokenFrags];

  TENON_DEVICE Strip(const MoeProblem& problem, const GroupedGemm& gemm, StripPlace place,
                     const int (&entries)[kTokenFrags])
      : problem_(problem),
        gemm_(gemm),
        w_(gemm.w),
        tokens_(place.tokens),
        whole_steps_(kAligned ? w_.row_bytes / 64 : 0) {
    const int row = place.row(gemm, lane() % 32);  // Each row is found once, and then handed out.
    const std::uint8_t* own_weights = w_.row(place.expert, row);
    const void* own_scales = nullptr;
    if (kFp4) own_scales = w_.e8m0_row(place.expert, row);
    if (kPromotes<W>) own_scales = w_.scale(place.expert, row / ops::kScaleBlock);
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) {
      const int source = i * kLaneRows + lane_row();
      weights_[i] = shuffle_address(w_.data, own_weights, source) + lane_quad() * w_.chunk_stride();
      if (kFp4 || kPromotes<W>)
        scales_[i] =
            shuffle_address(w_.scales.data, own_scales, source) + (kFp4 ? w_.e8m0_offset(lane_quad()) : 0);
    }
    const int first_entry = uniform(entries[0]);
    TENON_UNROLL
    for (int t = 0; t < kTokenFrags; ++t) {  // A token past the last repeats the first.
      in_rows_[t] = gemm.in_row(problem, t * kLaneRows + lane_row() < tokens_ ? entries[t] : first_entry);
      inputs_[t] = gemm.in.template row<In>(in_rows_[t]) + lane_quad() * kElements;
    }
  }

  /// Takes every `stride`th K block from `first`.
  TENON_DEVICE void multiply(Acc& acc, int first, int stride) const {
    const int steps = ceil_div(w_.row_bytes, 64);
    Weights weights[kSteps];
    Inputs inputs[kSteps];
    if constexpr (kFp4 && kTokenFrags == 1) {
      // Widening takes as long as loading, so one step loads while another is multiplied. A wait may cover
      // every load in flight, so the next step starts only once this one has been looked at.
      const auto refill = [&](int own, int step) {
        if (step >= steps) return;
        with_bounds(step, [&](bool whole) {
          inputs[own] = load_inputs(0, step, whole);
          weights[own] = load_weights(step, whole);
        });
      };
      refill(0, kSteps * first);
      TENON_NO_UNROLL
      for (int step = kSteps * first; step < steps; step += kSteps * stride) {
        TENON_UNROLL
        for (int own = 0; own < kSteps; ++own) {
          if (step + own >= steps) break;
          const bool usual = all_usual(weights[own]);
          refill(1 - own, step + (own == 0 ? 1 : kSteps * stride));
          mma_fp4(acc, 0, weights[own], inputs[own], usual);
        }
      }
    } else {
      TENON_NO_UNROLL
      for (int k_block = first; kSteps * k_block < steps; k_block += stride) {
        with_bounds(kSteps * k_block + 1, [&](bool whole) {
          TENON_UNROLL
          for (int own = 0; own < kSteps; ++own) weights[own] = load_weights(kSteps * k_block + own, whole);
        });
        TENON_UNROLL
        for (int t = 0; t < kTokenFrags; ++t) {
          if (t > 0 && t * kLaneRows >= tokens_) break;
          const float in_scale = kQuantises || block_scales() ? gemm_.in_scale.at(in_rows_[t], k_block) : 1;
          with_bounds(kSteps * k_block + 1, [&](bool whole) {
            TENON_UNROLL
            for (int own = 0; own < kSteps; ++own)
              inputs[own] = load_inputs(t, kSteps * k_block + own, whole);
          });
          if constexpr (kQuantises) quantise(inputs, in_scale);
          mma_k_block(acc, t, weights, inputs, in_scale);
        }
      }
    }
  }

 private:
  static constexpr bool kFp4 = std::is_same_v<W, Fp4>;
  static constexpr bool kQuantises = !kFp4 && sizeof(In) > sizeof(W);
  static constexpr int kElements = kFp4 ? 32 : kChunk<W>;  ///< In a chunk of the weight
  static constexpr int kInputs = kElements / kChunk<In>;   ///< Chunks of the input that go with it
  static constexpr int kSteps = 2;                         ///< In a K block; a step is a chunk for each lane.
  static constexpr int kRowLoads = 2 * kRowsPerLane;

  struct Weights {
    Pack rows[2][kRowsPerLane];
    /// An e8m0 byte, or in a K block's first step the bits of a block scale
    uint32_t scales[2][kRowsPerLane];
  };
  struct Inputs {
    Pack chunks[kInputs];
  };

  /// As an offset from its tensor's start, or the compiler forgets that it is in global memory.
  static TENON_DEVICE const std::uint8_t* shuffle_address(const void* start, const void* address,
                                                          int source) {
    const auto* first = static_cast<const std::uint8_t*>(start);
    return first + shuffle(static_cast<const std::uint8_t*>(address) - first, source);
  }

  TENON_DEVICE bool block_scales() const { return kPromotes<W> && problem_.scheme == MoeScheme::Block; }

  /// Calls load(whole), where the constant `whole` says that no load up to this step needs to test its
  /// bounds.
  template <class Load>
  TENON_DEVICE void with_bounds(int step, Load load) const {
    step < whole_steps_ ? load(true) : load(false);
  }

  /// What lies past the end of K is zeros, and is not read.
  TENON_DEVICE Weights load_weights(unsigned step, bool whole) const {
    const int left = whole ? 16 : w_.row_bytes - 16 * static_cast<int>(4 * step + lane_quad());
    Weights weights;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i) {
      weights.rows[i / kRowsPerLane][i % kRowsPerLane] = load_chunk<true>(
          reinterpret_cast<const I8*>(weights_[i]) + std::uint64_t{step} * (4U * w_.chunk_stride()), left,
          kAligned);
      uint32_t& scale = weights.scales[i / kRowsPerLane][i % kRowsPerLane];
      scale = kFp4 ? 127 : __builtin_bit_cast(uint32_t, 1.0F);
      if (kFp4 && left > 0) scale = scales_[i][step / 2 * w_.e8m0_offset(8) + step % 2 * w_.e8m0_offset(4)];
      if (block_scales() && step % kSteps == 0)
        scale = reinterpret_cast<const uint32_t*>(scales_[i])[step / kSteps * w_.scales.column_stride];
    }
    return weights;
  }

  TENON_DEVICE Inputs load_inputs(int t, unsigned step, bool whole) const {
    const int left = whole ? kElements : w_.k - static_cast<int>(4 * step + lane_quad()) * kElements;
    Inputs inputs;
    TENON_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      inputs.chunks[i] = load_chunk<false>(inputs_[t] + std::uint64_t{step} * 4 * kElements + i * kChunk<In>,
                                           kAligned ? left : left - i * kChunk<In>, kAligned);
    }
    return inputs;
  }

  TENON_DEVICE void mma_k_block(Acc& acc, int t, const Weights (&weights)[kSteps],
                                const Inputs (&inputs)[kSteps], float in_scale) const {
    float token_scales[kLaneColumns] = {};
    TENON_UNROLL
    for (int j = 0; j < (kPromotes<W> ? kLaneColumns : 0); ++j)
      token_scales[j] =
          shuffle(block_scales() ? in_scale : 1, first_lane_of_row(kLaneColumns * lane_quad() + j));
    TENON_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kFp4) {
        mma_fp4(acc, t, weights[step], inputs[step], all_usual(weights[step]));
      } else {
        TENON_UNROLL
        for (int r = 0; r < 2; ++r) {
          mma_step<W>(acc[r][t], weights[step].rows[r], inputs[step].chunks[0], [&](int i, int j) {
            return __builtin_bit_cast(float, weights[0].scales[r][i]) * token_scales[j];
          });
        }
      }
    }
  }

  /// Scales are nearly always fit for the quicker way to widen.
  static TENON_DEVICE bool all_usual(const Weights& weights) {
    bool usual = true;
    TENON_UNROLL
    for (int i = 0; i < kRowLoads; ++i)
      usual &= is_usual_scale(weights.scales[i / kRowsPerLane][i % kRowsPerLane]);
    return !any_lane(!usual);
  }

  static TENON_DEVICE void mma_fp4(Acc& acc, int t, const Weights& weights, const Inputs& inputs,
                                   bool usual) {
    const auto multiply = [&]<bool kUsual>(std::bool_constant<kUsual> /*tag*/) {
      TENON_UNROLL
      for (int r = 0; r < 2; ++r)
        mma_fp4<kUsual>(acc[r][t], weights.rows[r], weights.scales[r], inputs.chunks);
    };
    usual ? multiply(std::true_type{}) : multiply(std::false_type{});
  }

  /// Leaves each step's codes in its first chunk.
  TENON_DEVICE void quantise(Inputs (&inputs)[kSteps], float scale) const {
    const float inverse = 1 / scale;
    TENON_UNROLL
    for (Inputs& step : inputs) {
      const Raw<W> low = from_floats<W>(scaled(to_floats<In>(step.chunks[0]), inverse));
      const Raw<W> high = from_floats<W>(scaled(to_floats<In>(step.chunks[1]), inverse));
      step.chunks[0] = {low.word[0], low.word[1], high.word[0], high.word[1]};
    }
  }

  /// fp16 has too few exponents for the weights, so an fp16 input is split into two bf16 terms.
  template <bool kUsual>
  static TENON_DEVICE void mma_fp4(Fragment& sum, const Pack (&rows)[kRowsPerLane], const uint32_t* scales,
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

  const MoeProblem& problem_;
  const GroupedGemm& gemm_;
  const ops::ExpertMatrices& w_;
  const int tokens_, whole_steps_;
  const std::uint8_t* weights_[kRowLoads];
  const std::uint8_t* scales_[kRowLoads];
  const In* inputs_[kTokenFrags];
  int in_rows_[kTokenFrags];
};

}  // namespace tenon::gpu
