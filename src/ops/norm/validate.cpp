#include "tenon/norm.h"

#include "ops/norm/validate.h"

namespace tenon {
namespace ops {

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
  p.weight = call.vector("weight", weight, {p.dtype}, p.width).data();
  p.eps = eps;
  if (p.rows == p.inner_rows) {
    p.inner_rows = 1;
    for (Rows* rows : {&p.out, &p.x, &p.residual, &p.residual_out})
      *rows = {rows->data, rows->inner_stride, 0};
  }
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

TENON_DEFINE(rms_norm, RmsNormArgs) {
  NormProblem p = problem_of(call, args);
  require_finite("weight_offset", args.weight_offset);
  p.weight_offset = args.weight_offset;
  p.round_steps = args.round_steps;
  call.run(p, p.rows > 0 && p.width > 0);
}

TENON_DEFINE(layer_norm, LayerNormArgs) {
  NormProblem p = problem_of(call, args);
  p.bias = call.vector("bias", args.bias, {p.dtype}, p.width).data();
  p.x_bias = call.vector("x_bias", args.x_bias, {p.dtype}, p.width).data();
  p.centre = true;
  call.run(p, p.rows > 0 && p.width > 0);
}

}  // namespace tenon
