// torch.ops.tenon: each schema, beside the code that reads its arguments into the core's struct.
// Every operator writes into tensors that it is given and returns nothing.
#include <string>

#include "tenon/tenon.h"
#include "torch/invoke.h"
#include "torch/stack.h"

namespace tenon::torch {
namespace {

Rotation read_rotation(Stack& in) {
  Rotation rotation;
  rotation.positions = in.tensor("positions");
  rotation.cos = in.tensor("cos");
  rotation.sin = in.tensor("sin");
  rotation.style = in.choice<RopeStyle>("style", {"neox", "gptj"});
  rotation.width = in.integer("width");
  rotation.tail = in.flag();
  rotation.offsets = in.optional_tensor("offsets");
  return rotation;
}
#define TENON_ROTATION \
  "Tensor positions, Tensor cos, Tensor sin, str style, int width, bool tail, Tensor? offsets"

KvCache read_cache(Stack& in) {
  return {in.tensor("cache.k"), in.tensor("cache.v"),
          in.choice<CacheLayout>("cache.layout", {"nhd", "hnd", "classic", "shuffled"}),
          in.optional_tensor("k_scale"), in.optional_tensor("v_scale")};
}
#define TENON_WRITTEN_CACHE \
  "Tensor(w!) k_cache, Tensor(x!) v_cache, str layout, Tensor(y!)? k_scale, Tensor(z!)? v_scale"

Activation read_activation(Stack& in) {
  return in.choice<Activation>("activation", {"silu", "gelu", "gelu_tanh", "swiglu", "situ"});
}

WeightLayout read_layout(Stack& in) { return in.choice<WeightLayout>("layout", {"plain", "shuffled"}); }

/// A static scale is an argument of its own, so that the schema does not call it written.
QuantOutput read_quant_output(Stack& in) {
  const Tensor codes = in.optional_tensor("codes");
  const Tensor scales = in.optional_tensor("scales");
  const Tensor static_scale = in.optional_tensor("static_scale");
  return {codes, static_scale ? static_scale : scales, in.integer("group"),
          in.choice<ScaleRule>("rule", {"exact", "round_up", "round_down", "ceil", "even", "nearest"}),
          static_cast<bool>(static_scale)};
}
#define TENON_QUANT_OUTPUT "Tensor(y!)? codes, Tensor(z!)? scales, Tensor? static_scale, int group, str rule"

template <class Args>
Args read_norm(Stack& in) {
  Args args;
  args.out = in.tensor("out");
  args.residual_out = in.optional_tensor("residual_out");
  args.x = in.tensor("x");
  args.residual = in.optional_tensor("residual");
  args.weight = in.optional_tensor("weight");
  return args;
}
#define TENON_NORM "Tensor(a!) out, Tensor(b!)? residual_out, Tensor x, Tensor? residual, Tensor? weight"

struct RmsNorm {
  static constexpr auto kRun = rms_norm;
  static constexpr const char* kName = "rms_norm";
  static constexpr const char* kArguments = TENON_NORM ", float eps, float weight_offset, bool round_steps";
  static RmsNormArgs read(Stack& in) {
    auto args = read_norm<RmsNormArgs>(in);
    args.eps = in.real();
    args.weight_offset = in.real();
    args.round_steps = in.flag();
    return args;
  }
};

struct LayerNorm {
  static constexpr auto kRun = layer_norm;
  static constexpr const char* kName = "layer_norm";
  static constexpr const char* kArguments = TENON_NORM ", Tensor? bias, Tensor? x_bias, float eps";
  static LayerNormArgs read(Stack& in) {
    auto args = read_norm<LayerNormArgs>(in);
    args.bias = in.optional_tensor("bias");
    args.x_bias = in.optional_tensor("x_bias");
    args.eps = in.real();
    return args;
  }
};

struct GatedActivation {
  static constexpr auto kRun = gated_activation;
  static constexpr const char* kName = "gated_activation";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, str activation, float limit, float beta, float linear_beta";
  static GatedActivationArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .activation = read_activation(in),
            .limit = in.real(),
            .beta = in.real(),
            .linear_beta = in.real()};
  }
};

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

struct WriteCache {
  static constexpr auto kRun = write_cache;
  static constexpr const char* kName = "write_cache";
  static constexpr const char* kArguments = "Tensor k, Tensor v, " TENON_WRITTEN_CACHE ", Tensor slots";
  static WriteCacheArgs read(Stack& in) {
    return {.k = in.tensor("k"), .v = in.tensor("v"), .cache = read_cache(in), .slots = in.tensor("slots")};
  }
};

struct Rope {
  static constexpr auto kRun = rope;
  static constexpr const char* kName = "rope";
  static constexpr const char* kArguments =
      "Tensor(a!) q_out, Tensor(b!)? k_out, Tensor q, Tensor? k, " TENON_ROTATION;
  static RopeArgs read(Stack& in) {
    return {.q_out = in.tensor("q_out"),
            .k_out = in.optional_tensor("k_out"),
            .q = in.tensor("q"),
            .k = in.optional_tensor("k"),
            .rotation = read_rotation(in)};
  }
};

struct RopeAndCache {
  static constexpr auto kRun = rope_and_cache;
  static constexpr const char* kName = "rope_and_cache";
  static constexpr const char* kArguments =
      "Tensor(a!) q_out, Tensor(b!)? k_out, Tensor(c!)? zeros, Tensor q, Tensor k, Tensor v, " TENON_ROTATION
      ", " TENON_WRITTEN_CACHE ", Tensor slots, Tensor? q_norm_weight, Tensor? k_norm_weight, float norm_eps";
  static RopeAndCacheArgs read(Stack& in) {
    return {.q_out = in.tensor("q_out"),
            .k_out = in.optional_tensor("k_out"),
            .zeros = in.optional_tensor("zeros"),
            .q = in.tensor("q"),
            .k = in.tensor("k"),
            .v = in.tensor("v"),
            .rotation = read_rotation(in),
            .cache = read_cache(in),
            .slots = in.tensor("slots"),
            .q_norm_weight = in.optional_tensor("q_norm_weight"),
            .k_norm_weight = in.optional_tensor("k_norm_weight"),
            .norm_eps = in.real()};
  }
};

struct Attention {
  static constexpr auto kRun = attention;
  static constexpr const char* kName = "attention";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k, Tensor v, str layout, Tensor? k_scale, "
      "Tensor? v_scale, Tensor? block_table, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? kv_lens, "
      "SymInt min_query_len, SymInt max_query_len, float? scale, bool causal, int window_left, "
      "int window_right, float soft_cap, Tensor? alibi_slopes, Tensor? sinks, Tensor? out_scale";
  static AttentionArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .lse = in.optional_tensor("lse"),
            .q = in.tensor("q"),
            .kv = read_cache(in),
            .block_table = in.optional_tensor("block_table"),
            .cu_seqlens_q = in.optional_tensor("cu_seqlens_q"),
            .cu_seqlens_k = in.optional_tensor("cu_seqlens_k"),
            .kv_lens = in.optional_tensor("kv_lens"),
            .min_query_len = in.integer("min_query_len"),
            .max_query_len = in.integer("max_query_len"),
            .scale = in.optional_real(),
            .causal = in.flag(),
            .window_left = in.integer("window_left"),
            .window_right = in.integer("window_right"),
            .soft_cap = in.real(),
            .alibi_slopes = in.optional_tensor("alibi_slopes"),
            .sinks = in.optional_tensor("sinks"),
            .out_scale = in.optional_tensor("out_scale")};
  }
};

struct MergeAttention {
  static constexpr auto kRun = merge_attention;
  static constexpr const char* kName = "merge_attention";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor(b!)? lse, Tensor a, Tensor lse_a, Tensor b, Tensor lse_b, Tensor? out_scale, "
      "SymInt? tokens_with_a";
  static MergeAttentionArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .lse = in.optional_tensor("lse"),
            .a = in.tensor("a"),
            .lse_a = in.tensor("lse_a"),
            .b = in.tensor("b"),
            .lse_b = in.tensor("lse_b"),
            .out_scale = in.optional_tensor("out_scale"),
            .tokens_with_a = in.optional_integer("tokens_with_a").value_or(-1)};
  }
};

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
      ", Tensor(a!)? normed, Tensor x, Tensor? weight, Tensor? residual, Tensor(b!)? residual_out, float "
      "eps, float weight_offset, bool round_steps, Tensor? second_x, Tensor? second_weight, Tensor(c!)? "
      "second_out, float second_eps";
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

struct ScaledLinear {
  static constexpr auto kRun = scaled_linear;
  static constexpr const char* kName = "scaled_linear";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, Tensor? bias, str "
      "layout";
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
      "Tensor(a!) out, Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? out_scale, int "
      "group";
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

template <class Operator>
void boxed(Value* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(Operator::kName, values);
  const auto args = Operator::read(stack);
  stack.require_valid();
  invoke(stack.device(), [&](const Context& context) { return Operator::kRun(args, context); });
}

/// Returns the operators' names, one a line. The registrations last until the process ends.
template <class... Operators>
std::string register_all() {
  const Abi& torch = abi();
  TorchLibraryOpaque* schemas = nullptr;
  TorchLibraryOpaque* kernels = nullptr;
  check(torch.aoti_torch_library_init_def("tenon", __FILE_NAME__, __LINE__, &schemas),
        "make torch.ops.tenon");
  check(torch.aoti_torch_library_init_impl("tenon", "CompositeExplicitAutograd", __FILE_NAME__, __LINE__,
                                           &kernels),
        "make torch.ops.tenon");
  std::string names;
  const auto add = [&](const std::string& name, const char* arguments, BoxedFunction function) {
    check(torch.aoti_torch_library_def(schemas, (name + "(" + arguments + ") -> ()").c_str()),
          "add a schema");
    check(torch.torch_library_impl(kernels, name.c_str(), function, kAbiVersion), "add an operator");
    names += name + "\n";
  };
  (add(Operators::kName, Operators::kArguments, boxed<Operators>), ...);
  return names;
}

}  // namespace

/// Registers the operators once. Returns their names, or a message that starts with "!".
extern "C" TENON_API const char* tenon_register() {
  static const std::string result = []() -> std::string {
    try {
      return register_all<RmsNorm, LayerNorm, GatedActivation, Linear, ShuffleWeight, WriteCache, Rope,
                          RopeAndCache, Attention, MergeAttention, Quantize, RmsNormQuantize,
                          GatedActivationQuantize, ConvertFp8, ShuffleScales, ScaledLinear, BatchedLinear>();
    } catch (const std::exception& error) {
      return std::string("!") + error.what();
    }
  }();
  return result.c_str();
}

}  // namespace tenon::torch
