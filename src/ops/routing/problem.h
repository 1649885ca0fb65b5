#pragma once

#include "core/views.h"

namespace tenon::ops {

inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxTopK = 64;
inline constexpr int kTokenBits = 24;  ///< Of a sorted pair; its column is above them.

/// A logit or bias as routing takes it: finite.
TENON_INLINE float tamed(float x) {
  return x >= -0x1.fffffep127F ? smaller(x, 0x1.fffffep127F) : -0x1.fffffep127F;
}

/// Scores that add up to less may have underflowed. By either scoring they are then in proportion to
/// exp(logit), so they are renormalised from their logits.
inline constexpr float kFaintScores = 0x1p-60F;

/// A chosen expert's share of such scores, where `max` is the largest chosen logit.
TENON_INLINE float faint_score(float logit, float max) {
  return max > -0x1.fffffep127F ? __builtin_expf(logit - max) : 0;
}

/// See RouteArgs. Without a bias, experts and groups are ranked by their logits, which order them as their
/// scores do but never round to a tie. A group of one expert has no second largest to add. If all k logits
/// are masked, renormalised weights are 0.
struct RouteProblem {
  DType dtype = DType::Other;
  DType bias_dtype = DType::Other;
  int tokens = 0, experts = 0, top_k = 0, shared = 0;
  int groups = 1, kept_groups = 1;
  bool softmax = true, renormalize = false;
  float scale = 1;
  Rows logits, weights, ids, source_rows;
  const void* bias = nullptr;
  const std::uint8_t* padding = nullptr;

  TENON_INLINE bool is_padding(int token) const { return padding != nullptr && padding[token] != 0; }
};

/// What each token has chosen.
struct Choices {
  int tokens = 0, top_k = 0;
  int experts = 0;        ///< That ids count over
  int local_experts = 0;  ///< One whose local number is not below this is skipped.
  Rows ids, weights;
  const int* expert_mask = nullptr;
  const int* live_tokens = nullptr;
  /// The last expert is every token's last choice, with a weight of 1. The counts above include it, and `ids`
  /// and `weights` do not.
  bool shared = false;

  int routed_experts() const { return local_experts - (shared ? 1 : 0); }  ///< Of the local ones
  TENON_INLINE bool is_shared(int column) const { return shared && column == top_k - 1; }
  /// -1 if it is out of range.
  TENON_INLINE int id(int token, int column) const {
    const int extra = shared ? 1 : 0;
    const int given = ids.row<int>(token)[smaller(column, top_k - 1 - extra)];  // With no branch before it
    return is_shared(column) ? experts - 1 : given < experts - extra ? larger(given, -1) : -1;
  }
  TENON_INLINE float weight(int token, int column) const {
    return is_shared(column) ? 1 : weights.row<float>(token)[column];
  }
  TENON_INLINE int live() const { return live_tokens != nullptr ? clamped(*live_tokens, 0, tokens) : tokens; }
  TENON_INLINE int pairs() const { return tokens * top_k; }
  /// The longest that the sorted list can be.
  TENON_INLINE int64_t padded_pairs(int block) const {
    return pairs() + int64_t{smaller(local_experts, pairs())} * (block - 1);
  }
};

/// See SortExpertsArgs. `totals` is written even if there are no tokens.
struct SortProblem {
  Choices choices;
  int block = 1;
  int* pairs = nullptr;
  float* pair_weights = nullptr;
  int* block_experts = nullptr;
  int* totals = nullptr;
};

}  // namespace tenon::ops
