// Linear layers, and the weight shuffle that they can read.
#pragma once

#include "tenon/context.h"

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
