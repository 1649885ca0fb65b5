#include "ops/gate/validate.h"

namespace tenon {
namespace ops {
namespace {

RowGate plain_gate(const Argument& rows, const Argument& gate, GateFunction function) {
  require_enum("function", function, GateFunction::Sigmoid);
  RowGate result;
  result.gate = gate.type({rows.dtype()}).shape_of(rows).rows();
  result.function = function;
  return result;
}

template <class Args, class MakeGate>
void run_gate(Call& call, const Args& args, MakeGate make_gate) {
  const Argument x = call.input("x", args.x).type(kFloats).rank(1, Tensor::kMaxRank);
  GateProblem p;
  p.dtype = x.dtype();
  p.width = x.size_in(-1, 0, kMaxLength).size(-1);
  p.rows = x.row_count();
  p.inner_rows = x.inner_rows();
  p.x = x.rows();
  p.out = call.output("out", args.out, kRequired, {&args.x}).type({p.dtype}).shape_of(x).rows();
  static_cast<RowGate&>(p) = make_gate(x, call.input("gate", args.gate));
  call.run(p, p.rows > 0 && p.width > 0);
}

}  // namespace

RowGate gated_norm(const Argument& rows, const Argument& gate, const Argument& weight, float eps,
                   GateFunction function) {
  RowGate result = plain_gate(rows, gate, function);
  require_at_least("eps", eps, 0);
  result.normalises = true;
  result.weight = {weight.type(kFloats).shape({rows.size(-1)}).dense_rows().data(), weight.dtype()};
  result.eps = eps;
  return result;
}

}  // namespace ops

TENON_DEFINE(gated_rms_norm, GatedRmsNormArgs) {
  run_gate(call, args, [&](const Argument& x, const Argument& gate) {
    return gated_norm(x, gate, call.input("weight", args.weight, kOptional), args.eps, args.function);
  });
}

TENON_DEFINE(output_gate, OutputGateArgs) {
  run_gate(call, args,
           [&](const Argument& x, const Argument& gate) { return plain_gate(x, gate, args.function); });
}

TENON_DEFINE(attention_residual, AttentionResidualArgs) {
  const Argument residual = call.input("residual", args.residual).type({DType::BF16, DType::F16});
  residual.shape({kAny, kAny}).size_in(0, 0, kMaxLength).size_in(1, 0, kMaxResidualWidth);
  AttentionResidualProblem p;
  p.dtype = residual.dtype();
  p.tokens = residual.size(0);
  p.width = residual.size(1);
  const auto rows = [&](const Argument& other) {
    return other.type({p.dtype}).shape_of(residual).flat_rows();
  };
  const auto vector = [&](const char* name, const Tensor& tensor, Presence presence) {
    return call.input(name, tensor, presence).type({p.dtype}).shape({p.width}).dense_rows().data();
  };
  const Argument x = call.input("x", args.x, kOptional);
  const Argument bank = call.input("bank", args.bank).type({p.dtype}).shape({p.tokens, kAny, p.width});
  p.banked = bank.size_in(1, 0, kMaxLength).size(1);
  p.bank = bank.rows();
  p.residual = rows(residual);
  p.x = rows(x);
  p.out = rows(call.output("out", args.out));
  p.residual_out =
      rows(call.output("residual_out", args.residual_out, kOptional, {&args.residual}).given_with(x));
  p.bank_out = rows(call.output("bank_out", args.bank_out, kOptional));
  p.key_weight = vector("key_weight", args.key_weight, kRequired);
  p.query = vector("query", args.query, kRequired);
  p.weight = vector("weight", args.weight, kOptional);
  require_at_least("eps", p.eps = args.eps, 0);
  require_at_least("out_eps", p.out_eps = args.out_eps, 0);
  call.run(p, p.tokens > 0 && p.width > 0);
}

}  // namespace tenon
