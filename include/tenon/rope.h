// Rotary position embedding, alone or fused with the per-head norm before it and the cache write after it.
#pragma once

#include "tenon/cache.h"

namespace tenon {

enum class RopeStyle : std::uint8_t {
  Neox,  ///< Pairs elements (i, i + r/2)
  Gptj,  ///< Pairs elements (2i, 2i + 1)
};

/// Pair (a, b) becomes (a cos - b sin, b cos + a sin), from table row positions[t] + offsets[t]. Rows outside
/// the table are clamped to it. In multimodal RoPE a token has several positions, and pair i takes
/// positions[axes[i], t].
struct Rotation {
  Tensor positions;  ///< [T], or [A, T] with axes; int64
  Tensor offsets;    ///< [T]; int64; optional
  Tensor cos;        ///< [rows, r/2] (an entry a pair) or [rows, r] (an entry an element); q's type or fp32
  Tensor sin;        ///< Like cos
  RopeStyle style = RopeStyle::Neox;
  int width = 0;      ///< r, the number of elements rotated; 0 means twice the table's width
  bool tail = false;  ///< Rotate the last r elements of a head instead of the first.
  Tensor axes;        ///< [r/2]; int32; optional. One outside [0, A) is clamped.
};

/// An output may be the same view as its input.
struct RopeArgs {
  Tensor q_out;  ///< Like q
  Tensor k_out;  ///< Like k; given exactly when k is
  Tensor q;      ///< [T, H, D]; bf16 or fp16; D <= 512
  Tensor k;      ///< [T, Hk, D], optional
  Rotation rotation;
  Tensor
      q_norm_weight;  ///< [D], of q's type; optional. Each head first gets an RMSNorm, rounded to that type.
  Tensor k_norm_weight;  ///< Likewise
  float norm_eps = 1e-6F;
};
TENON_API Status rope(const RopeArgs& args, const Context& context = {});

/// In one launch: RMSNorm of each q and k head (if weights are given), RoPE, and the cache write. Each step
/// rounds to q's precision, as the separate operators do, but keeps fp32's range. A token whose slot is
/// skipped gets q_out and zeros only.
struct RopeAndCacheArgs {
  Tensor q_out;  ///< Like q
  Tensor k_out;  ///< Like k, never scaled; optional
  Tensor zeros;  ///< Like q, filled with zeros; optional
  Tensor q;      ///< [T, H, D]
  Tensor k;      ///< [T, Hk, D]
  Tensor v;      ///< [T, Hk, Dv]
  Rotation rotation;
  KvCache cache;
  Tensor slots;          ///< [T or fewer]; int64; tokens past its end are skipped like slot -1
  Tensor q_norm_weight;  ///< [D], of q's type; optional
  Tensor k_norm_weight;  ///< Likewise
  float norm_eps = 1e-6F;
};
TENON_API Status rope_and_cache(const RopeAndCacheArgs& args, const Context& context = {});

}  // namespace tenon
