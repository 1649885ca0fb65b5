#include "tenon/norm.h"

#include "ops/call.h"

namespace tenon {
namespace ops {
namespace {

const void* column_vector(Call& call, const char* name, const Tensor& tensor, const NormProblem& p) {
  return call.input(name, tensor, kOptional).type({p.dtype}).shape({p.width}).dense_rows().data();
}

/// The part that the two norms share.
template <class Args>
NormProblem norm_problem(Call& call, const Args& args) {
  const Argument x =
      call.input("x", args.x).type({DType::BF16, DType::F16, DType::F32}).rank(1, Tensor::kMaxRank);
  const auto like_x = [&](const Argument& other) { return other.type({x.dtype()}).shape_of(x).rows(); };
  const Argument residual = call.input("residual", args.residual, kOptional);
  require_at_least("eps", args.eps, 0);

  NormProblem p;
  p.dtype = x.dtype();
  p.rows = x.row_count();
  p.inner_rows = x.inner_rows();
  p.width = x.size_in(-1, 0, kMaxLength).size(-1);
  p.x = x.rows();
  p.residual = like_x(residual);
  p.out = like_x(call.output("out", args.out, kRequired, {&args.x, &args.residual}));
  p.residual_out = like_x(call.output("residual_out", args.residual_out, kOptional, {&args.x, &args.residual})
                              .given_with(residual));
  p.weight = column_vector(call, "weight", args.weight, p);
  p.eps = args.eps;
  return p;
}

}  // namespace
}  // namespace ops

Status rms_norm(const RmsNormArgs& args, const Context& context) {
  return ops::Call::guard("rms_norm", context, [&](ops::Call& call) {
    ops::NormProblem p = ops::norm_problem(call, args);
    ops::require_finite("weight_offset", args.weight_offset);
    p.weight_offset = args.weight_offset;
    p.round_steps = args.round_steps;
    call.run(p, p.rows > 0 && p.width > 0);
  });
}

Status layer_norm(const LayerNormArgs& args, const Context& context) {
  return ops::Call::guard("layer_norm", context, [&](ops::Call& call) {
    ops::NormProblem p = ops::norm_problem(call, args);
    p.bias = ops::column_vector(call, "bias", args.bias, p);
    p.x_bias = ops::column_vector(call, "x_bias", args.x_bias, p);
    p.centre = true;
    call.run(p, p.rows > 0 && p.width > 0);
  });
}

}  // namespace tenon
