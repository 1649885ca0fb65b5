// Quantisers, alone or fused with the norm or activation before them. A code stands for code * scale.
#pragma once

#include "tenon/activation.h"

namespace tenon {

/// How a scale follows from amax, the largest magnitude that it covers. All but Exact give a power of two
/// 2^e, stored as e8m0 (or its bytes, in uint8), with e clamped to [-127, 127]. The last four are for fp4.
enum class ScaleRule : std::uint8_t {
  Exact,      ///< max(amax, 1e-10) / the largest code, in fp32
  RoundUp,    ///< e = ceil(log2(amax / the largest code))
  RoundDown,  ///< e = floor(log2 amax) - 2
  Ceil,       ///< e = ceil(log2 amax) - 2
  Even,       ///< RoundDown, plus 1 if amax's significand is at least 1.75
  Nearest,    ///< RoundDown, plus 1 if it is at least 1.5
};

inline constexpr int kPerTensor = -1;
inline constexpr int kPerToken = 0;

/// codes = x * (1 / scale), rounded to nearest even and saturated; int8 to +-127. NaN stays NaN in fp8, and
/// is 0 in int8 and fp4.
///
/// A token or group that holds NaN or infinity gets a scale of NaN. The scale of a whole tensor is computed
/// from its finite values, and fp8 then has NaN for infinity too. Under a static scale infinity saturates.
struct QuantOutput {
  Tensor codes;  ///< [M, N] in int8 or fp8; [M, N/2] in fp4, the even element in the low nibble
  /// One element for kPerTensor, [M, 1] for kPerToken, else [M, ceil(N / group)]; any strides.
  Tensor scales;
  int group = kPerToken;  ///< Or the elements of a row that share a scale: a power of two from 8 to 256
  ScaleRule rule = ScaleRule::Exact;
  bool static_scale = false;  ///< Read the one scale of kPerTensor instead of computing it.
};

struct QuantizeArgs {
  QuantOutput out;
  Tensor x;  ///< [M, N]; bf16, fp16 or fp32
  /// One int32 on the device; optional. Rows from live_rows * live_rows_factor on are neither read nor
  /// written.
  Tensor live_rows;
  int live_rows_factor = 1;
};
TENON_API Status quantize(const QuantizeArgs& args, const Context& context = {});

/// RMSNorm as in RmsNormArgs, quantised straight from fp32, in one launch. A computed kPerTensor scale is
/// refused.
struct RmsNormQuantizeArgs {
  QuantOutput out;      ///< Optional, if `normed` is given
  Tensor normed;        ///< [M, N], the result in x's type; optional
  Tensor x;             ///< [M, N]
  Tensor weight;        ///< [N]; ones if absent
  Tensor residual;      ///< [M, N], optional
  Tensor residual_out;  ///< [M, N], given exactly when residual is
  float eps = 1e-6F;
  float weight_offset = 0;
  bool round_steps = false;
  /// An independent RMSNorm in the same launch, never quantised, such as MLA's of its KV latent; optional.
  Tensor second_x;       ///< [M, N2], of x's type
  Tensor second_weight;  ///< [N2]; ones if absent
  Tensor second_out;     ///< [M, N2]; may be the same view as second_x
  float second_eps = 1e-6F;
};
TENON_API Status rms_norm_quantize(const RmsNormQuantizeArgs& args, const Context& context = {});

/// A gated activation, quantised straight from fp32, in one launch. A computed kPerTensor scale is refused.
struct GatedActivationQuantizeArgs {
  QuantOutput out;
  Tensor x;  ///< [M, 2N]
  Activation activation = Activation::Silu;
  float limit = 0;
  float beta = 1;
  float linear_beta = 0;
};
TENON_API Status gated_activation_quantize(const GatedActivationQuantizeArgs& args,
                                           const Context& context = {});

/// Rewrites fp8 codes in the other flavour, on any device. They keep their values if the caller doubles the
/// scales for e4m3fnuz, or halves them for e4m3fn. The one exception is e4m3fnuz's +-240, which saturates at
/// +-448.
struct ConvertFp8Args {
  Tensor out;    ///< Contiguous, of codes' shape
  Tensor codes;  ///< Contiguous
};
TENON_API Status convert_fp8(const ConvertFp8Args& args, const Context& context = {});

/// AITER's order for e8m0 scales. With C the columns of `out`, element (n, c) moves to the flat offset
/// n/32 * 32C + c/8 * 256 + c%4 * 64 + n%16 * 4 + c/4%2 * 2 + n/16%2. Padding is 127, which stands for 1.
struct ShuffleScalesArgs {
  Tensor out;     ///< Contiguous; at least as large as `scales`, in multiples of [32, 8]
  Tensor scales;  ///< [rows, columns]; e8m0 or uint8
  /// If not 0, each run of this many rows (a multiple of 32) first alternates blocks of 16 from its two
  /// halves.
  int interleaved_rows = 0;
};
TENON_API Status shuffle_scales(const ShuffleScalesArgs& args, const Context& context = {});

}  // namespace tenon
