// torch.ops.tenon: each schema, beside the code that reads its arguments into the core's struct.
// Every operator writes into tensors that it is given and returns nothing.
#include <string>

#include "tenon/tenon.h"
#include "torch/invoke.h"
#include "torch/stack.h"

namespace tenon::torch {
namespace {

Rotation read_rotation(Stack& in, bool optional = false) {
  Rotation rotation;
  for (const auto& [name, tensor] :
       {std::pair{"positions", &rotation.positions}, {"cos", &rotation.cos}, {"sin", &rotation.sin}}) {
    *tensor = optional ? in.optional_tensor(name) : in.tensor(name);
  }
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

struct MlaAttention {
  static constexpr auto kRun = mla_attention;
  static constexpr const char* kName = "mla_attention";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor(b!)? lse, Tensor q_latent, Tensor q_rope, Tensor cache, Tensor block_table, "
      "Tensor? cu_pages, Tensor? kv_lens, Tensor? last_page_lens, Tensor? cu_seqlens_q, SymInt "
      "max_query_len, "
      "float scale, bool causal, Tensor? q_scale, Tensor? kv_scale, int rank, int ranks, Tensor? "
      "global_lens, "
      "int interleave";
  static MlaAttentionArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .lse = in.optional_tensor("lse"),
            .q_latent = in.tensor("q_latent"),
            .q_rope = in.tensor("q_rope"),
            .cache = in.tensor("cache"),
            .block_table = in.tensor("block_table"),
            .cu_pages = in.optional_tensor("cu_pages"),
            .kv_lens = in.optional_tensor("kv_lens"),
            .last_page_lens = in.optional_tensor("last_page_lens"),
            .cu_seqlens_q = in.optional_tensor("cu_seqlens_q"),
            .max_query_len = in.integer("max_query_len"),
            .scale = in.real(),
            .causal = in.flag(),
            .q_scale = in.optional_tensor("q_scale"),
            .kv_scale = in.optional_tensor("kv_scale"),
            .shard = {in.integer("rank"), in.integer("ranks"), in.optional_tensor("global_lens"),
                      in.integer("interleave")}};
  }
};

#define TENON_MLA_WRITE "Tensor kv_latent, Tensor k_rope, Tensor(z!) cache, Tensor slots, Tensor? kv_scale"

struct WriteMlaCache {
  static constexpr auto kRun = write_mla_cache;
  static constexpr const char* kName = "write_mla_cache";
  static constexpr const char* kArguments = TENON_MLA_WRITE;
  static WriteMlaCacheArgs read(Stack& in) {
    return {in.tensor("kv_latent"), in.tensor("k_rope"), in.tensor("cache"), in.tensor("slots"),
            in.optional_tensor("kv_scale")};
  }
};

struct MlaPrepare {
  static constexpr auto kRun = mla_prepare;
  static constexpr const char* kName = "mla_prepare";
  static constexpr const char* kArguments =
      "Tensor(a!) q_out, Tensor q_latent, Tensor q_rope, " TENON_MLA_WRITE
      ", Tensor? positions, Tensor? cos, Tensor? sin, str style, int width, bool tail, Tensor? offsets, "
      "Tensor? q_scale, bool rope_first, bool all_queries";
  static MlaPrepareArgs read(Stack& in) {
    return {.q_out = in.tensor("q_out"),
            .q_latent = in.tensor("q_latent"),
            .q_rope = in.tensor("q_rope"),
            .write = WriteMlaCache::read(in),
            .rotation = read_rotation(in, true),
            .q_scale = in.optional_tensor("q_scale"),
            .rope_first = in.flag(),
            .all_queries = in.flag()};
  }
};

struct MergeParts {
  static constexpr auto kRun = merge_parts;
  static constexpr const char* kName = "merge_parts";
  static constexpr const char* kArguments = "Tensor(a!) out, Tensor(b!)? lse, Tensor parts, Tensor part_lse";
  static MergePartsArgs read(Stack& in) {
    return {in.tensor("out"), in.optional_tensor("lse"), in.tensor("parts"), in.tensor("part_lse")};
  }
};

struct Route {
  static constexpr auto kRun = route;
  static constexpr const char* kName = "route";
  static constexpr const char* kArguments =
      "Tensor(a!) weights, Tensor(b!) ids, Tensor logits, Tensor? bias, str scoring, bool renormalize, "
      "float scale, int groups, int kept_groups, int shared, Tensor(c!)? source_rows";
  static RouteArgs read(Stack& in) {
    return {.weights = in.tensor("weights"),
            .ids = in.tensor("ids"),
            .logits = in.tensor("logits"),
            .bias = in.optional_tensor("bias"),
            .scoring = in.choice<Scoring>("scoring", {"softmax", "sigmoid"}),
            .renormalize = in.flag(),
            .scale = in.real(),
            .groups = in.integer("groups"),
            .kept_groups = in.integer("kept_groups"),
            .shared = in.integer("shared"),
            .source_rows = in.optional_tensor("source_rows")};
  }
};

struct SortExperts {
  static constexpr auto kRun = sort_experts;
  static constexpr const char* kName = "sort_experts";
  static constexpr const char* kArguments =
      "Tensor(a!) pairs, Tensor(b!) pair_weights, Tensor(c!) block_experts, Tensor(d!) totals, Tensor ids, "
      "Tensor weights, int experts, int block, Tensor? expert_mask, Tensor? live_tokens";
  static SortExpertsArgs read(Stack& in) {
    return {.pairs = in.tensor("pairs"),
            .pair_weights = in.tensor("pair_weights"),
            .block_experts = in.tensor("block_experts"),
            .totals = in.tensor("totals"),
            .ids = in.tensor("ids"),
            .weights = in.tensor("weights"),
            .experts = in.integer("experts"),
            .block = in.integer("block"),
            .expert_mask = in.optional_tensor("expert_mask"),
            .live_tokens = in.optional_tensor("live_tokens")};
  }
};

struct Moe {
  static constexpr auto kRun = moe;
  static constexpr const char* kName = "moe";
  static constexpr const char* kArguments =
      "Tensor(a!) out, Tensor x, Tensor weights, Tensor ids, Tensor w1, Tensor? w1_scales, Tensor? w1_bias, "
      "Tensor w2, Tensor? w2_scales, Tensor? w2_bias, str scheme, str layout, bool shuffled_scales, "
      "bool interleaved, str activation, float limit, float beta, float linear_beta, bool weight_first, "
      "Tensor? x_scale, Tensor? h_scale, Tensor? expert_mask, Tensor? live_tokens";
  static MoeArgs read(Stack& in) {
    return {.out = in.tensor("out"),
            .x = in.tensor("x"),
            .weights = in.tensor("weights"),
            .ids = in.tensor("ids"),
            .w1 = {in.tensor("w1.weight"), in.optional_tensor("w1.scales"), in.optional_tensor("w1.bias")},
            .w2 = {in.tensor("w2.weight"), in.optional_tensor("w2.scales"), in.optional_tensor("w2.bias")},
            .scheme = in.choice<MoeScheme>("scheme", {"none", "tensor", "token", "block", "mxfp4"}),
            .layout = read_layout(in),
            .shuffled_scales = in.flag(),
            .interleaved = in.flag(),
            .activation = read_activation(in),
            .limit = in.real(),
            .beta = in.real(),
            .linear_beta = in.real(),
            .weight_first = in.flag(),
            .x_scale = in.optional_tensor("x_scale"),
            .h_scale = in.optional_tensor("h_scale"),
            .expert_mask = in.optional_tensor("expert_mask"),
            .live_tokens = in.optional_tensor("live_tokens")};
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
                          GatedActivationQuantize, ConvertFp8, ShuffleScales, ScaledLinear, BatchedLinear,
                          MlaAttention, WriteMlaCache, MlaPrepare, MergeParts, Route, SortExperts, Moe>();
    } catch (const std::exception& error) {
      return std::string("!") + error.what();
    }
  }();
  return result.c_str();
}

}  // namespace tenon::torch
