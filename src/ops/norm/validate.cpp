#include "tenon/norm.h"

#include "ops/norm/validate.h"

namespace tenon {
namespace ops {

const void* column_vector(Call& call, const char* name, const Tensor& tensor, const NormProblem& p) {
  return call.input(name, tensor, kOptional).type({p.dtype}).shape({p.width}).dense_rows().data();
}

NormProblem norm_problem(Call& call, const Argument& x, const Argument& out, const Tensor& weight,
                         const Tensor& residual, const Tensor& residual_out, float eps) {
  const auto like_x = [&](const Argument& other) { return other.type({x.dtype()}).shape_of(x).rows(); };
  const Argument added = call.input("residual", residual, kOptional);
  require_at_least("eps", eps, 0);

  NormProblem p;
  p.dtype = x.dtype();
  p.rows = x.row_count();
  p.inner_rows = x.inner_rows();
  p.width = x.size_in(-1, 0, kMaxLength).size(-1);
  p.x = x.rows();
  p.residual = like_x(added);
  p.out = like_x(out);
  p.residual_out = like_x(
      call.output("residual_out", residual_out, kOptional, {&x.tensor(), &residual}).given_with(added));
  p.weight = column_vector(call, "weight", weight, p);
  p.eps = eps;
  return p;
}

namespace {

template <class Args>
NormProblem problem_of(Call& call, const Args& args) {
  const Argument x = call.input("x", args.x).type(kFloats).rank(1, Tensor::kMaxRank);
  const Argument out = call.output("out", args.out, kRequired, {&args.x, &args.residual});
  return norm_problem(call, x, out, args.weight, args.residual, args.residual_out, args.eps);
}

}  // namespace
}  // namespace ops

Status rms_norm(const RmsNormArgs& args, const Context& context) {
  return ops::Call::guard("rms_norm", context, [&](ops::Call& call) {
    ops::NormProblem p = ops::problem_of(call, args);
    ops::require_finite("weight_offset", args.weight_offset);
    p.weight_offset = args.weight_offset;
    p.round_steps = args.round_steps;
    call.run(p, p.rows > 0 && p.width > 0);
  });
}

Status layer_norm(const LayerNormArgs& args, const Context& context) {
  return ops::Call::guard("layer_norm", context, [&](ops::Call& call) {
    ops::NormProblem p = ops::problem_of(call, args);
    p.bias = ops::column_vector(call, "bias", args.bias, p);
    p.x_bias = ops::column_vector(call, "x_bias", args.x_bias, p);
    p.centre = true;
    call.run(p, p.rows > 0 && p.width > 0);
  });
}

}  // namespace tenon
