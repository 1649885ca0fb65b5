// Linear layers, and the weight shuffle that they can read.
#pragma once

#include "tenon/activation.h"
#include "tenon/context.h"
#include "tenon/packed.h"

namespace tenon {

enum class WeightLayout : std::uint8_t {
  Plain,     ///< [N, K] with any row stride
  Shuffled,  ///< What `shuffle_weight` writes by default: pieces of 16 rows by 16 bytes
};

/// out = x * weight^T + bias, summed in fp32 in a fixed order.
struct LinearArgs {
  Tensor out;     ///< [..., N]; bf16, fp16 or fp32
  Tensor x;       ///< [..., K], its rows one stride apart; bf16 or fp16
  Tensor weight;  ///< [N, K], of x's type
  Tensor bias;    ///< [N]; bf16, fp16 or fp32; optional
  WeightLayout layout = WeightLayout::Plain;
};
TENON_API Status linear(const LinearArgs& args, const Context& context = {});

/// `linear` on quantised operands, dequantised by their scales (fp32, any strides). Either both are blocks:
///   x_scale [M, ceil(K / 128)] and weight_scale [ceil(N / 128), ceil(K / 128)], for fp8;
/// or each is one element or a column, x_scale [M, 1] and weight_scale [N, 1]. int8 is summed exactly.
struct ScaledLinearArgs {
  Tensor out;     ///< [M, N]; bf16, fp16 or fp32
  Tensor x;       ///< [M, K]; int8 (K up to 131,071) or fp8
  Tensor weight;  ///< [N, K], of x's type. A shuffled one may have more columns, which are not read.
  Tensor x_scale;
  Tensor weight_scale;
  Tensor bias;  ///< [N]; bf16, fp16 or fp32; optional
  WeightLayout layout = WeightLayout::Plain;
};
TENON_API Status scaled_linear(const ScaledLinearArgs& args, const Context& context = {});

/// `linear` and then `gated_activation`, in one launch where that is quicker. The gate and up halves are
/// rounded to x's type in between, as by the separate operators.
struct GatedLinearArgs {
  Tensor out;                                ///< [..., N], of x's type
  Tensor x;                                  ///< [..., K], its rows one stride apart; bf16 or fp16
  Tensor weight;                             ///< [2N, K], of x's type: the gate rows and then the up rows
  Tensor bias;                               ///< [2N]; bf16, fp16 or fp32; optional
  Activation activation = Activation::Silu;  ///< With the next three, as in GatedActivationArgs
  float limit = 0;
  float beta = 1;
  float linear_beta = 0;
};
TENON_API Status gated_linear(const GatedLinearArgs& args, const Context& context = {});

/// `quantize` in groups of 128 by ScaleRule::Exact and then `scaled_linear`, in one launch where that is
/// quicker.
struct QuantizingLinearArgs {
  Tensor out;           ///< [M, N]; bf16, fp16 or fp32
  Tensor x;             ///< [M, K]; bf16 or fp16
  Tensor weight;        ///< [N, K]; fp8. A shuffled one may have more columns, which are not read.
  Tensor weight_scale;  ///< [ceil(N / 128), ceil(K / 128)]; fp32, any strides
  Tensor bias;          ///< [N]; bf16, fp16 or fp32; optional
  WeightLayout layout = WeightLayout::Plain;
};
TENON_API Status quantizing_linear(const QuantizingLinearArgs& args, const Context& context = {});

/// `linear` with a packed weight.
struct PackedLinearArgs {
  Tensor out;  ///< [..., N]; bf16, fp16 or fp32
  Tensor x;    ///< [..., K], its rows one stride apart; bf16 or fp16
  PackedWeight weight;
  Tensor bias;  ///< [N]; bf16, fp16 or fp32; optional
};
TENON_API Status packed_linear(const PackedLinearArgs& args, const Context& context = {});

/// out[b] = (Q(x[b]) * weight[b]^T + bias[b]) / out_scale, as for MLA's W_UK and W_UV. Q quantises each
/// `group` elements of a row to the weight's format: fp8 by ScaleRule::Exact, fp4 by ScaleRule::Even. For a
/// 16-bit weight it changes nothing. The inputs may have any strides.
struct BatchedLinearArgs {
  Tensor out;           ///< [B, M, N]; bf16, fp16 or fp32
  Tensor x;             ///< [B, M, K]; bf16 or fp16
  Tensor weight;        ///< [B, N, K] in fp8 or x's type, or [B, N, K/2] in fp4
  Tensor weight_scale;  ///< One fp32 element for fp8; e8m0 [B, N, ceil(K / 32)] for fp4; else none
  Tensor bias;          ///< [B, N]; bf16, fp16 or fp32; optional
  Tensor out_scale;     ///< One fp32 element; optional
  int group = 0;        ///< A multiple of 32, and 32 for fp4; 0 means 128 for fp8.
};
TENON_API Status batched_linear(const BatchedLinearArgs& args, const Context& context = {});

/// With v elements in a chunk and b = block_rows, element (n, k) of each matrix moves to the flat offset
/// (n / b) * b * K + (k / v) * b * v + (n % b) * v + k % v.
struct ShuffleWeightArgs {
  Tensor out;     ///< Contiguous, of weight's shape and type
  Tensor weight;  ///< [N, K] or [E, N, K], of any type
  int block_rows = 16;
  int chunk_bytes = 16;            ///< A multiple of 16
  bool interleave_halves = false;  ///< First alternate blocks from the two halves of N (gate and up).
};
TENON_API Status shuffle_weight(const ShuffleWeightArgs& args, const Context& context = {});

}  // namespace tenon
