#include "tenon/activation.h"

#include "ops/activation/validate.h"

namespace tenon {

ops::ActivationProblem ops::activation_function(Activation activation, float limit, float beta,
                                                float linear_beta) {
  require_enum("activation", activation, Activation::Situ);
  require_at_least("limit", limit, 0);
  require_at_least("linear_beta", linear_beta, 0);
  require_finite("beta", beta);
  if (beta <= 0) reject("beta", "is " + describe(beta), "a positive value");
  return {DType::Other, 0, 1, 0, {}, {}, activation, limit, beta, linear_beta};
}

ops::ActivationProblem ops::activation_problem(const Argument& x, Activation activation, float limit,
                                               float beta, float linear_beta) {
  if (x.size(-1) % 2 != 0) x.reject_shape("an even last size: a gate half and an up half");
  ActivationProblem p = activation_function(activation, limit, beta, linear_beta);
  p.dtype = x.dtype();
  p.rows = x.row_count();
  p.inner_rows = x.inner_rows();
  p.width = x.size(-1) / 2;
  p.x = x.rows();
  return p;
}

TENON_DEFINE(gated_activation, GatedActivationArgs) {
  const Argument x = call.input("x", args.x).type(kFloats);
  x.rank(1, Tensor::kMaxRank).size_in(-1, 0, kMaxLength);
  ActivationProblem p = activation_problem(x, args.activation, args.limit, args.beta, args.linear_beta);
  const Argument out = call.output("out", args.out).type({x.dtype()}).shape_of(x, p.width);
  p.out = out.rows();
  call.run(p, out.elements() > 0);
}

}  // namespace tenon
