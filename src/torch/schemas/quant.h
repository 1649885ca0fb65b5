// The schemas of the quantisers.
#pragma once

#include "tenon/quant.h"
#include "torch/schemas/activation.h"
#include "torch/stack.h"

namespace tenon::torch {

/// A static scale is an argument of its own, so that the schema does not call it written.
inline QuantOutput read_quant_output(Stack& in) {
  const Tensor codes = in.optional_tensor("codes");
  const Tensor scales = in.optional_tensor("scales");
  const Tensor static_scale = in.optional_tensor("static_scale");
  return {codes, static_scale ? static_scale : scales, in.integer("group"),
          in.choice<ScaleRule>("rule", {"exact", "round_up", "round_down", "ceil", "even", "nearest"}),
          static_cast<bool>(static_scale)};
}
#define TENON_QUANT_OUTPUT "Tensor(y!)? codes, Tensor(z!)? scales, Tensor? static_scale, int group, str rule"

struct Quantize {
  static constexpr auto kRun = quantize;
  static constexpr const char* kName = "quantize";
  static constexpr const char* kArguments =
      TENON_QUANT_OUTPUT ", Tensor x, Tensor? live_rows, int live_rows_factor";
  static QuantizeArgs read(Stack& in) {
    return {.out = read_quant_output(in),
            .x = in.tensor("x"),
            .live_rows = in.optional_tensor("live_rows"),
            .live_rows_factor = in.integer("live_rows_factor")};
  }
};

struct RmsNormQuantize {
  static constexpr auto kRun = rms_norm_quantize;
  static constexpr const char* kName = "rms_norm_quantize";
  static constexpr const char* kArguments = TENON_QUANT_OUTPUT
      ", Tensor(a!)? normed, Tensor x, Tensor? weight, Tensor? residual, Tensor(b!)? residual_out, "
      "float eps, float weight_offset, bool round_steps, Tensor? second_x, Tensor? second_weight, "
      "Tensor(c!)? second_out, float second_eps";
  static RmsNormQuantizeArgs read(Stack& in) {
    return {.out = read_quant_output(in),
            .normed = in.optional_tensor("normed"),
            .x = in.tensor("x"),
            .weight = in.optional_tensor("weight"),
            .residual = in.optional_tensor("residual"),
            .residual_out = in.optional_tensor("residual_out"),
            .eps = in.real(),
            .weight_offset = in.real(),
            .round_steps = in.flag(),
            .second_x = in.optional_tensor("second_x"),
            .second_weight = in.optional_tensor("second_weight"),
            .second_out = in.optional_tensor("second_out"),
            .second_eps = in.real()};
  }
};

struct GatedActivationQuantize {
  static constexpr auto kRun = gated_activation_quantize;
  static constexpr const char* kName = "gated_activation_quantize";
  static constexpr const char* kArguments =
      TENON_QUANT_OUTPUT ", Tensor x, str activation, float limit, float beta, float linear_beta";
  static GatedActivationQuantizeArgs read(Stack& in) {
    return {.out = read_quant_output(in),
            .x = in.tensor("x"),
            .activation = read_activation(in),
            .limit = in.real(),
            .beta = in.real(),
            .linear_beta = in.real()};
  }
};

struct ConvertFp8 {
  static constexpr auto kRun = convert_fp8;
  static constexpr const char* kName = "convert_fp8";
  static constexpr const char* kArguments = "Tensor(a!) out, Tensor codes";
  static ConvertFp8Args read(Stack& in) { return {.out = in.tensor("out"), .codes = in.tensor("codes")}; }
};

struct ShuffleScales {
  static constexpr auto kRun = shuffle_scales;
  static constexpr const char* kName = "shuffle_scales";
  static constexpr const char* kArguments = "Tensor(a!) out, Tensor scales, int interleaved_rows";
  static ShuffleScalesArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .scales = in.tensor("scales"),
            .interleaved_rows = in.integer("interleaved_rows")};
  }
};

}  // namespace tenon::torch
