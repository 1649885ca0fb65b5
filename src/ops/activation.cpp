#include "tenon/activation.h"

#include "ops/call.h"

namespace tenon {

Status gated_activation(const GatedActivationArgs& args, const Context& context) {
  using namespace ops;
  return Call::guard("gated_activation", context, [&](Call& call) {
    const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16, DType::F32});
    x.rank(1, Tensor::kMaxRank).size_in(-1, 0, kMaxLength);
    if (x.size(-1) % 2 != 0) x.reject_shape("an even last size: a gate half and an up half");
    const Argument out = call.output("out", args.out).type({x.dtype()}).shape_of(x, x.size(-1) / 2);
    require_enum("activation", args.activation, Activation::Situ);
    require_at_least("limit", args.limit, 0);
    require_at_least("linear_beta", args.linear_beta, 0);
    require_finite("beta", args.beta);
    if (args.beta <= 0) reject("beta", "is " + describe(args.beta), "a positive value");

    const ActivationProblem p{.dtype = x.dtype(),
                              .rows = x.row_count(),
                              .inner_rows = x.inner_rows(),
                              .width = out.size(-1),
                              .out = out.rows(),
                              .x = x.rows(),
                              .activation = args.activation,
                              .limit = args.limit,
                              .beta = args.beta,
                              .linear_beta = args.linear_beta};
    call.run(p, out.elements() > 0);
  });
}

}  // namespace tenon
