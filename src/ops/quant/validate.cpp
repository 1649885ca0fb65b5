#include "tenon/quant.h"

#include <bit>

#include "ops/activation/validate.h"
#include "ops/norm/validate.h"
#include "ops/quant/problem.h"

namespace tenon {
namespace ops {
namespace {

QuantizeProblem problem_for(RowSource source, const Argument& x, int width) {
  QuantizeProblem p;
  p.source = source;
  p.dtype = x.dtype();
  p.rows = x.size(0);
  p.width = width;
  return p;
}

Argument matrix(Call& call, const char* name, const Tensor& tensor, Presence presence = kRequired) {
  return call.input(name, tensor, presence).type(kFloats).shape({kAny, kAny}).size_in(1, 0, kMaxLength);
}

void add_target(Call& call, const QuantOutput& out, QuantizeProblem& p) {
  const Argument codes = call.output("codes", out.codes);
  call.require_native_fp8(codes.type({DType::I8, DType::E4M3FN, DType::E4M3FNUZ, DType::E2M1X2}));
  const bool fp4 = codes.dtype() == DType::E2M1X2;
  if (fp4 && p.width % 2 != 0)
    reject("x", "gives rows of " + std::to_string(p.width), "an even width for fp4");
  codes.shape({p.rows, fp4 ? p.width / 2 : p.width});

  const bool grouped = out.group >= 8 && out.group <= 256 && std::has_single_bit<unsigned>(out.group);
  if (!grouped && out.group != kPerToken && out.group != kPerTensor) {
    reject("group", "is " + std::to_string(out.group),
           "per tensor, per token, or a power of two from 8 to 256");
  }
  require_enum("rule", out.rule, ScaleRule::Nearest);
  if (out.rule > ScaleRule::RoundUp && !fp4) reject("rule", "is one for fp4", "exact or round_up");
  if (out.rule != ScaleRule::Exact && out.group == kPerTensor)
    reject("rule", "gives e8m0", "exact per tensor");
  if (out.static_scale && out.group != kPerTensor)
    reject("static_scale", "is set", "one scale for the tensor");
  if (out.group == kPerTensor && !out.static_scale && p.source != RowSource::Plain) {
    reject("group", "is per tensor", "a static scale, or one per token or group, in a fused operator");
  }

  const Argument scales =
      out.static_scale ? call.input("scales", out.scales) : call.output("scales", out.scales);
  out.rule == ScaleRule::Exact ? scales.type({DType::F32}) : scales.type({DType::E8M0, DType::U8});
  p.target = {codes.dtype(), codes.flat_rows(), scales.data(), 0, 0, out.group, out.rule, out.static_scale};
  if (out.group == kPerTensor) {
    scales.one_float();
  } else {
    scales.shape({p.rows, grouped ? ceil_div(p.width, out.group) : 1});
    p.target.scale_row_stride = scales.stride(0);
    p.target.scale_group_stride = scales.stride(1);
  }
}

}  // namespace
}  // namespace ops

TENON_DEFINE(quantize, QuantizeArgs) {
  const Argument x = matrix(call, "x", args.x);
  QuantizeProblem p = problem_for(RowSource::Plain, x, x.size(1));
  p.x = x.flat_rows();
  add_target(call, args.out, p);
  const Argument live_rows = call.input("live_rows", args.live_rows, kOptional).one_int();
  require_at_least("live_rows_factor", args.live_rows_factor, 1);
  p.live_rows = live_rows.data<int>();
  p.live_rows_factor = args.live_rows_factor;
  call.run(p, p.rows > 0 && p.width > 0);
}

TENON_DEFINE(rms_norm_quantize, RmsNormQuantizeArgs) {
  const Argument x = matrix(call, "x", args.x);
  QuantizeProblem p = problem_for(RowSource::Norm, x, x.size(1));
  const Argument normed =
      call.output("normed", args.normed, args.out.codes ? kOptional : kRequired, {&args.x, &args.residual});
  p.norm = norm_problem(call, x, normed, args.weight, args.residual, args.residual_out, args.eps);
  require_finite("weight_offset", args.weight_offset);
  p.norm.weight_offset = args.weight_offset;
  p.norm.round_steps = args.round_steps;
  if (args.out.codes || args.out.scales) add_target(call, args.out, p);

  const Argument second =
      matrix(call, "second_x", args.second_x, kOptional).type({p.dtype}).shape({p.rows, kAny});
  const Argument second_out = call.output("second_out", args.second_out, kOptional, {&args.second_x});
  second_out.given_with(second).type({p.dtype});
  if (second) {
    x.size_in(1, 1, kMaxLength);
    require_at_least("second_eps", args.second_eps, 0);
    p.second = p.norm;
    p.second.width = second.size(1);
    p.second.x = second.flat_rows();
    p.second.out = second_out.shape_of(second).flat_rows();
    p.second.residual = p.second.residual_out = {};
    p.second.weight = call.vector("second_weight", args.second_weight, {p.dtype}, p.second.width).data();
    p.second.eps = args.second_eps;
  } else if (args.second_weight) {
    reject("second_weight", "is given", "none without second_x");
  }
  call.run(p, p.rows > 0 && p.width > 0);
}

TENON_DEFINE(gated_activation_quantize, GatedActivationQuantizeArgs) {
  const Argument x = matrix(call, "x", args.x);
  QuantizeProblem p = problem_for(RowSource::Activation, x, x.size(1) / 2);
  p.activation = activation_problem(x, args.activation, args.limit, args.beta, args.linear_beta);
  p.activation.inner_rows = 1;
  p.activation.x = x.flat_rows();
  add_target(call, args.out, p);
  call.run(p, p.rows > 0 && p.width > 0);
}

TENON_DEFINE(convert_fp8, ConvertFp8Args) {
  const Argument codes = call.input("codes", args.codes).type({DType::E4M3FN, DType::E4M3FNUZ}).contiguous();
  const bool to_fnuz = codes.dtype() == DType::E4M3FN;
  const Argument out = call.output("out", args.out).type({to_fnuz ? DType::E4M3FNUZ : DType::E4M3FN});
  RecodeProblem p;
  p.kind = to_fnuz ? RecodeProblem::Kind::ToFnuz : RecodeProblem::Kind::ToFn;
  p.out = out.shape_of(codes).contiguous().data<std::uint8_t>();
  p.size = out.elements();
  p.source.data = codes.data();
  call.run(p, p.size > 0);
}

TENON_DEFINE(shuffle_scales, ShuffleScalesArgs) {
  const Argument scales =
      call.input("scales", args.scales).type({DType::E8M0, DType::U8}).shape({kAny, kAny});
  const Argument out = call.output("out", args.out).type({scales.dtype()}).shape({kAny, kAny}).contiguous();
  if (out.size(0) < scales.size(0) || out.size(1) < scales.size(1) || out.size(0) % 32 != 0 ||
      out.size(1) % 8 != 0) {
    out.reject_shape("the shape of scales, padded to multiples of [32, 8]");
  }
  const int run = args.interleaved_rows;
  if (run < 0 || run % 32 != 0 || (run > 0 && scales.size(0) % run != 0)) {
    reject("interleaved_rows", "is " + std::to_string(run),
           "a multiple of 32 that divides the rows of scales");
  }
  const RecodeProblem p{.kind = RecodeProblem::Kind::ShuffleScales,
                        .out = out.data<std::uint8_t>(),
                        .size = out.elements(),
                        .source = scales.flat_rows(),
                        .rows = scales.size(0),
                        .columns = scales.size(1),
                        .padded_columns = out.size(1),
                        .interleaved_rows = run};
  call.run(p, p.size > 0);
}

}  // namespace tenon
