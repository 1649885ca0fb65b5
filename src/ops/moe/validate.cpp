#include "tenon/moe.h"

#include <climits>

#include "ops/activation/validate.h"
#include "ops/gemm/validate.h"
#include "ops/moe/problem.h"
#include "ops/routing/validate.h"

namespace tenon {
namespace ops {
namespace {

struct Names {
  const char *weight, *scales, *bias;
};

void check_weight_type(const Call& call, const Argument& weight, const MoeProblem& p) {
  if (p.scheme == MoeScheme::None) {
    weight.type({p.dtype});
  } else if (p.scheme == MoeScheme::Mxfp4) {
    weight.type({DType::E2M1X2, DType::U8});
  } else if (p.scheme == MoeScheme::Block) {
    weight.type({DType::E4M3FN, DType::E4M3FNUZ});
  } else {
    weight.type({DType::I8, DType::E4M3FN, DType::E4M3FNUZ});
  }
  call.require_native_fp8(weight);
}

void add_scales(const Argument& scales, const MoeArgs& args, int experts, ExpertMatrices& w) {
  if (args.scheme == MoeScheme::None) {
    if (scales) reject(scales.name(), "is given", "none for 16-bit weights");
    return;
  }
  if (args.scheme != MoeScheme::Mxfp4) {
    scales.type({DType::F32});
    if (args.scheme == MoeScheme::Block) {
      scales.shape({experts, ceil_div(w.n, kScaleBlock), ceil_div(w.k, kScaleBlock)});
    } else if (scales.shape({experts, kAny, 1}).size(1) != 1) {
      scales.shape({experts, w.n, 1});
    }
  } else if (args.shuffled_scales) {
    const int64_t rows = ceil_div(int64_t{experts} * w.n, 32) * 32;
    w.shuffled_scale_columns = ceil_div(w.k / 32, 8) * 8;
    scales.type({DType::E8M0, DType::U8}).shape({kAny, w.shuffled_scale_columns});
    w.scales = {scales.size_in(0, rows, INT_MAX).contiguous().data()};
    return;
  } else {
    scales.type({DType::E8M0, DType::U8}).shape({experts, w.n, w.k / 32}).dense_rows();
  }
  w.scales = {scales.data(), scales.stride(0), scales.stride(1), scales.stride(2)};
}

void add_bias(const Argument& bias, int experts, ExpertMatrices& w) {
  w.bias = bias.type(kFloats).shape({experts, w.n}).flat_rows();
  w.bias_dtype = bias.dtype();
}

/// `weight` has the right shape, and rows of k elements.
ExpertMatrices matrices(Call& call, const Argument& weight, int k, const Experts& given, Names names,
                        const MoeArgs& args) {
  const int bytes = size_of(weight.dtype());
  const int experts = weight.size(0);
  ExpertMatrices w;
  w.n = weight.size(1);
  w.k = k;
  w.row_bytes = weight.size(2) * bytes;
  w.data = weight.dense_rows().data<std::uint8_t>();
  w.row_stride = w.n > 1 ? weight.stride(1) * bytes : w.row_bytes;
  w.expert_stride = experts > 1 ? weight.stride(0) * bytes : w.n * w.row_stride;
  w.shuffled = args.layout == WeightLayout::Shuffled;
  if (w.shuffled && (weight.contiguous().size(1) % 16 != 0 || w.row_bytes % 16 != 0)) {
    weight.reject_shape("N and K to be multiples of 16 and " + std::to_string(16 / bytes) + " when shuffled");
  }
  if (weight.dtype() == DType::I8) weight.size_in(2, 1, kMaxInt8Row);
  if (args.scheme == MoeScheme::Mxfp4 && k % 32 != 0)
    weight.reject_shape("rows of whole groups of 32 elements");
  add_scales(call.input(names.scales, given.scales, args.scheme == MoeScheme::None ? kOptional : kRequired),
             args, experts, w);
  add_bias(call.input(names.bias, given.bias, kOptional), experts, w);
  return w;
}

/// Returns the number of local experts.
int add_weights(Call& call, const MoeArgs& args, int hidden, MoeProblem& p) {
  const int packed = p.scheme == MoeScheme::Mxfp4 ? 2 : 1;
  const Argument w1 = call.input("w1.weight", args.w1.weight);
  check_weight_type(call, w1, p);
  w1.shape({kAny, kAny, ceil_div(hidden, packed)}).size_in(0, 1, kMaxExperts);
  const Argument w2 = call.input("w2.weight", args.w2.weight).type({w1.dtype()});
  const int inner = w2.shape({w1.size(0), hidden, kAny}).size_in(2, 1, kMaxLength / 4).size(2) * packed;
  if (w1.size(1) != 2 * inner && w1.size(1) != inner) {
    w1.reject_shape(std::to_string(2 * inner) + " rows, or " + std::to_string(inner) +
                    " with no gate, to match w2");
  }
  if (args.interleaved && (w1.size(1) == inner || inner % 16 != 0)) {
    w1.reject_shape("gate and up rows in multiples of 16 when interleaved");
  }
  if (args.paired_rows && (p.scheme != MoeScheme::Mxfp4 || args.layout != WeightLayout::Plain ||
                           args.interleaved || w1.size(1) == inner)) {
    reject("paired_rows", "is set", "it only for plain mxfp4 gate and up rows that are not interleaved");
  }
  if (args.shuffled_scales && p.scheme != MoeScheme::Mxfp4)
    reject("shuffled_scales", "is set", "it only for mxfp4");
  p.weight_dtype = p.scheme == MoeScheme::Mxfp4 ? DType::E2M1X2 : w1.dtype();
  p.w1 = matrices(call, w1, hidden, args.w1, {"w1.weight", "w1.scales", "w1.bias"}, args);
  p.w2 = matrices(call, w2, inner, args.w2, {"w2.weight", "w2.scales", "w2.bias"}, args);
  p.w1.run = args.interleaved ? 16 : args.paired_rows ? 1 : 0;
  return w1.size(0);
}

void add_input_scales(Call& call, const MoeArgs& args, const Argument& x, MoeProblem& p) {
  const bool per_tensor = p.scheme == MoeScheme::Tensor;
  const bool quantised = p.x_dtype != p.dtype;
  if (quantised) x.type({p.quantises() ? p.weight_dtype : p.dtype});
  if (args.h_scale && !per_tensor) reject("h_scale", "is given", "one only for a scale per tensor");
  if (args.x_scale && !per_tensor && !quantised) {
    reject("x_scale", "is given", "one only for a quantised x, or a scale per tensor");
  }
  p.h_scale = call.input("h_scale", args.h_scale, kOptional).one_float().data<float>();
  const Argument scale =
      call.input("x_scale", args.x_scale, quantised ? kRequired : kOptional).type({DType::F32});
  if (per_tensor || !scale) {
    p.x_scale = {scale.one_float().data<float>()};
  } else {
    scale.shape({x.size(0), p.scheme == MoeScheme::Block ? ceil_div(p.hidden(), kScaleBlock) : 1});
    p.x_scale = {scale.data<float>(), scale.stride(0), scale.stride(1)};
  }
}

template <class Args>
void add_routing(Call& call, const Args& args, int tokens, int experts, MoeProblem& p) {
  p.activation = activation_function(args.activation, args.limit, args.beta, args.linear_beta);
  p.weight_first = args.weight_first;
  const Argument ids = call.input("ids", args.ids).shape({tokens, kAny});
  p.choices = read_choices(call, ids, args.weights, experts,
                           call.input("expert_mask", args.expert_mask, kOptional), args.live_tokens);
}

void add_shared(Call& call, const Experts& given, Names names, const MoeArgs& args, const MoeProblem& p,
                ExpertMatrices& w) {
  const Argument weight = call.input(names.weight, given.weight).type({p.weight_dtype}).shape({1, w.n, w.k});
  if (given.bias || w.bias.data != nullptr)
    reject(names.weight, "is given with a bias", "experts that have none");
  const ExpertMatrices own = matrices(call, weight, w.k, given, names, args);
  w.shared = p.choices.experts;
  w.shared_data = own.data;
  w.shared_row_stride = own.row_stride;
  w.shared_scales = own.scales_of(0);
}

void add_shared_expert(Call& call, const MoeArgs& args, MoeProblem& p) {
  if (!args.shared_w1.weight && !args.shared_w2.weight && !args.shared_w1.scales && !args.shared_w2.scales)
    return;
  if (p.scheme == MoeScheme::Mxfp4) reject("shared_w1.weight", "is given", "none for mxfp4");
  if (args.expert_mask) reject("shared_w1.weight", "is given", "none with expert_mask");
  if (p.choices.experts == kMaxExperts)
    reject("shared_w1.weight", "is given", "at most " + std::to_string(kMaxExperts) + " experts in all");
  add_shared(call, args.shared_w1, {"shared_w1.weight", "shared_w1.scales", "shared_w1.bias"}, args, p, p.w1);
  add_shared(call, args.shared_w2, {"shared_w2.weight", "shared_w2.scales", "shared_w2.bias"}, args, p, p.w2);
  p.choices.shared = true;
  ++p.choices.top_k;
  p.choices.local_experts = ++p.choices.experts;
}

ExpertMatrices packed_experts(Call& call, const PackedWeight& weight, const PackedNames& names, DType dtype,
                              int experts) {
  ExpertMatrices w;
  w.packed = packed_matrices(call, weight, names, dtype, experts);
  w.n = weight.n;
  w.k = weight.k;
  w.row_bytes = w.packed.row_bytes();
  return w;
}

void check_packed_pair(const Argument& x, const MoeProblem& p) {
  const auto text = [](int size) { return std::to_string(size); };
  if (x.size(1) != p.w1.k) x.reject_shape("a last size of " + text(p.w1.k) + ", w1's K");
  if (p.w2.n != p.w1.k) reject("w2.n", "is " + text(p.w2.n), text(p.w1.k) + ", w1's K");
  if (p.w1.n != 2 * p.w2.k && p.w1.n != p.w2.k)
    reject("w1.n", "is " + text(p.w1.n),
           text(2 * p.w2.k) + ", or " + text(p.w2.k) + " with no gate, to match w2");
  if (p.w2.packed.format != p.w1.packed.format) reject("w2.format", "is not w1's", "one format for both");
}

}  // namespace
}  // namespace ops

TENON_DEFINE(moe, MoeArgs) {
  const Argument x = call.input("x", args.x);
  x.type({DType::BF16, DType::F16, DType::I8, DType::E4M3FN, DType::E4M3FNUZ});
  x.shape({kAny, kAny}).size_in(1, 1, kMaxLength / 2);
  const Argument out = call.output("out", args.out, kRequired, {&args.x}).type({DType::BF16, DType::F16});
  if (size_of(x.dtype()) == 2) out.type({x.dtype()});
  require_enum("scheme", args.scheme, MoeScheme::Mxfp4);
  require_enum("layout", args.layout, WeightLayout::Shuffled);
  MoeProblem p;
  p.dtype = out.dtype();
  p.x_dtype = x.dtype();
  p.scheme = args.scheme;
  p.x = x.flat_rows();
  p.out = out.shape_of(x).flat_rows();
  const int experts = add_weights(call, args, x.size(1), p);
  add_input_scales(call, args, x, p);
  add_routing(call, args, x.size(0), experts, p);
  add_shared_expert(call, args, p);
  call.run(p, p.choices.tokens > 0);
}

TENON_DEFINE(packed_moe, PackedMoeArgs) {
  const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).shape({kAny, kAny});
  const Argument out = call.output("out", args.out, kRequired, {&args.x}).type({x.dtype()});
  PackedMoeProblem p;
  p.dtype = p.x_dtype = p.weight_dtype = x.dtype();
  p.x = x.flat_rows();
  p.out = out.shape_of(x).flat_rows();
  const int experts =
      Argument("w1.codes", args.w1.codes).well_formed().rank(4, 4).size_in(0, 1, kMaxExperts).size(0);
  p.w1 = packed_experts(call, args.w1, TENON_PACKED_NAMES("w1"), p.dtype, experts);
  p.w2 = packed_experts(call, args.w2, TENON_PACKED_NAMES("w2"), p.dtype, experts);
  check_packed_pair(x, p);
  add_bias(call.input("w1_bias", args.w1_bias, kOptional), experts, p.w1);
  add_bias(call.input("w2_bias", args.w2_bias, kOptional), experts, p.w2);
  add_routing(call, args, x.size(0), experts, p);
  call.run(p, p.choices.tokens > 0);
}

}  // namespace tenon
