// The expert layer of a mixture of experts.
#pragma once

#include "tenon/activation.h"
#include "tenon/gemm.h"

namespace tenon {

/// How weights are stored, and how x and h are quantised before they meet them (by ScaleRule::Exact).
enum class MoeScheme : std::uint8_t {
  None,    ///< 16-bit weights and no scales
  Tensor,  ///< int8 or fp8; scales [E, 1, 1] or [E, N, 1]; one scale for all of x, and one for all of h
  Token,   ///< The same weights; a scale for each row of x and of h
  Block,   ///< fp8; scales [E, ceil(N / 128), ceil(K / 128)]; a scale for each 128 elements of a row
  Mxfp4,   ///< fp4 [E, N, K/2] with e8m0 scales [E, N, K/32]; x and h are not quantised
};

/// One matrix [N, K] for each local expert.
struct Experts {
  Tensor weight;  ///< [E, N, K]
  Tensor scales;  ///< As the scheme says; fp32 ones may have any strides.
  Tensor bias;    ///< [E, N]; bf16, fp16 or fp32; optional
};

/// For each token and each of its experts e with weight w, where R rounds to out's precision and Q quantises:
///   [g | u] = Q(x) w1[e]^T + bias1[e];  h = R(f(g, u));  y = R(Q(h) w2[e]^T + bias2[e]);  out = R(sum w y)
/// The sum is in fp32, in the order of the columns of `ids`. An id that is out of range or masked adds
/// nothing. h and y have fp32's range, so in fp16 only out can overflow.
struct MoeArgs {
  Tensor out;      ///< [T, D]; bf16 or fp16; may be the same view as x
  Tensor x;        ///< [T, D]; out's type, or already quantised to the weights' int8 or fp8; T < 2^24
  Tensor weights;  ///< [T, k]; fp32; k <= 64
  Tensor ids;      ///< [T, k]; int32
  Experts w1;      ///< N = 2I, the gate rows and then the up rows; or N = I, for f(g, 1)
  Experts w2;      ///< N = D and K = I
  MoeScheme scheme = MoeScheme::None;
  WeightLayout layout = WeightLayout::Plain;
  /// e8m0 scales are what `shuffle_scales` makes of [E * N, K/32]. Their padding may hold anything.
  bool shuffled_scales = false;
  /// w1 and its e8m0 scales alternate 16 gate rows with 16 up rows. Other scales and the bias do not.
  bool interleaved = false;
  Activation activation = Activation::Silu;  ///< With the next three, as in GatedActivationArgs
  float limit = 0;
  float beta = 1;
  float linear_beta = 0;
  bool weight_first = false;  ///< Apply w to Q(x) w1[e]^T instead of to y.
  /// fp32. The scales of a quantised x: one element, [T, 1] or [T, ceil(D / 128)], as the scheme says. For a
  /// 16-bit x under MoeScheme::Tensor, an optional static scale.
  Tensor x_scale;
  Tensor h_scale;      ///< Under MoeScheme::Tensor, an optional static scale for h
  Tensor expert_mask;  ///< As in SortExpertsArgs: `ids` are then global. At most 2048 entries
  Tensor live_tokens;  ///< One int32 on the device; later rows are neither read nor written; optional
  /// Optional: one more expert, [1, N, K] and stored like the others, that every token chooses last with a
  /// weight of 1. It goes with neither MoeScheme::Mxfp4, a bias nor `expert_mask`.
  Experts shared_w1, shared_w2;
  /// Plain MXFP4 only: w1 and its scales alternate one gate row with one up row. The bias does not.
  bool paired_rows = false;
};
TENON_API Status moe(const MoeArgs& args, const Context& context = {});

/// `moe` with packed weights, both of one format. x and h are not quantised. The rest is as in MoeArgs.
struct PackedMoeArgs {
  Tensor out, x, weights, ids;
  PackedWeight w1, w2;
  Tensor w1_bias, w2_bias;  ///< [E, N]; bf16, fp16 or fp32; optional
  Activation activation = Activation::Silu;
  float limit = 0;
  float beta = 1;
  float linear_beta = 0;
  bool weight_first = false;
  Tensor expert_mask, live_tokens;
};
TENON_API Status packed_moe(const PackedMoeArgs& args, const Context& context = {});

}  // namespace tenon
