// The schemas of the matrix products.
#pragma once

#include "tenon/gemm.h"
#include "torch/stack.h"

namespace tenon::torch {

inline WeightLayout read_layout(Stack& in) {
  return in.choice<WeightLayout>("layout", {"plain", "shuffled"});
}

struct Linear {
  static constexpr auto kRun = linear;
  static constexpr const char* kName = "linear";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, str layout";
  static LinearArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .weight = in.tensor("weight"),
            .bias = in.optional_tensor("bias"),
            .layout = read_layout(in)};
  }
};

struct ScaledLinear {
  static constexpr auto kRun = scaled_linear;
  static constexpr const char* kName = "scaled_linear";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, Tensor? bias, "
      "str layout";
  static ScaledLinearArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .weight = in.tensor("weight"),
            .x_scale = in.tensor("x_scale"),
            .weight_scale = in.tensor("weight_scale"),
            .bias = in.optional_tensor("bias"),
            .layout = read_layout(in)};
  }
};

struct BatchedLinear {
  static constexpr auto kRun = batched_linear;
  static constexpr const char* kName = "batched_linear";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? out_scale, "
      "int group";
  static BatchedLinearArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .weight = in.tensor("weight"),
            .weight_scale = in.tensor("weight_scale"),
            .bias = in.optional_tensor("bias"),
            .out_scale = in.optional_tensor("out_scale"),
            .group = in.integer("group")};
  }
};

struct ShuffleWeight {
  static constexpr auto kRun = shuffle_weight;
  static constexpr const char* kName = "shuffle_weight";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor weight, int block_rows, int chunk_bytes, bool interleave_halves";
  static ShuffleWeightArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .weight = in.tensor("weight"),
            .block_rows = in.integer("block_rows"),
            .chunk_bytes = in.integer("chunk_bytes"),
            .interleave_halves = in.flag()};
  }
};

}  // namespace tenon::torch
