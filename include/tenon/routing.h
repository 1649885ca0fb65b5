// The choice of experts for each token, and the list of tokens for each expert.
#pragma once

#include "tenon/context.h"

namespace tenon {

enum class Scoring : std::uint8_t { Softmax, Sigmoid };

/// Picks each token's k experts with the largest score + bias, best first; ties go to the lower index. An
/// expert's weight is its score without the bias, over the sum of the k if `renormalize`, times `scale`.
/// A logit of NaN counts as -inf, and an infinite one as the largest float, so any row gives distinct ids
/// and finite weights.
struct RouteArgs {
  Tensor weights;  ///< [T, k + shared]; fp32
  Tensor ids;      ///< [T, k]; int32; k <= 64
  Tensor logits;   ///< [T, E + shared]; bf16, fp16 or fp32; E <= 2048
  Tensor bias;     ///< [E]; bf16, fp16 or fp32; optional
  Scoring scoring = Scoring::Softmax;
  bool renormalize = false;
  float scale = 1;
  /// Experts are picked from the best `kept_groups` of this many equal runs. A run's score is its largest, or
  /// with a bias the sum of its two largest score + bias.
  int groups = 1;
  int kept_groups = 1;
  int shared = 0;      ///< Last columns of the logits, whose sigmoids are the last columns of the weights
  Tensor source_rows;  ///< [T, k]; int32; gets j * T + t; optional
  Tensor padding;      ///< [T]; uint8; a token whose byte is not 0 gets ids of -1 and weights of 0; optional
};
TENON_API Status route(const RouteArgs& args, const Context& context = {});

/// Lists the pairs (token t, column j) by expert and then by token, each as j << 24 | t. An expert's list is
/// padded to a multiple of `block` with k << 24 | T and a weight of 0. Entries past totals[0] are not
/// written. An id outside [0, experts) is skipped.
struct SortExpertsArgs {
  Tensor pairs;          ///< [T * k + min(experts, T * k) * (block - 1) or more]; int32
  Tensor pair_weights;   ///< Like pairs; fp32
  Tensor block_experts;  ///< int32; each block's local expert; an entry for every whole block of `pairs`
  Tensor totals;         ///< [2]; int32; the padded length, and the live tokens
  Tensor ids;            ///< [T, k]; int32; T < 2^24
  Tensor weights;        ///< [T, k]; fp32
  int experts = 0;
  int block = 32;
  /// [experts]; int32; optional. An expert with 0 is skipped, and the others are numbered from 0 in order.
  Tensor expert_mask;
  Tensor live_tokens;  ///< One int32 on the device; later tokens are skipped; optional
};
TENON_API Status sort_experts(const SortExpertsArgs& args, const Context& context = {});

}  // namespace tenon
