#include "tenon/delta.h"

#include <cmath>

#include "ops/attention/validate.h"
#include "ops/delta/problem.h"
#include "ops/gate/validate.h"

namespace tenon {
namespace ops {
namespace {

constexpr int kMaxHeads = 4096;

void add_inputs(Call& call, const GatedDeltaRuleArgs& args, DeltaProblem& p) {
  const Argument q = call.input("q", args.q).type({DType::BF16, DType::F16}).shape({kAny, kAny, kAny});
  q.size_in(0, 0, kMaxLength).size_in(1, 1, kMaxHeads).size_in(2, 1, kMaxDeltaSize);
  p.dtype = q.dtype();
  p.tokens = q.size(0);
  p.key_heads = q.size(1);
  const Argument v = call.input("v", args.v).type({p.dtype}).shape({p.tokens, kAny, kAny});
  p.heads = v.size_in(1, 1, kMaxHeads).size_in(2, 1, kMaxDeltaSize).size(1);
  if (p.heads % p.key_heads != 0) v.reject_shape("a multiple of q's heads");
  p.group = Divisor(p.heads / p.key_heads);
  const int size = q.size(2);
  p.q = {q.rows(), size, 0};
  p.k = {call.input("k", args.k).type({p.dtype}).shape_of(q).rows(), size, p.key_heads * size};
  p.v = {v.rows(), v.size(2), 2 * p.key_heads * size};
  p.out = call.output("out", args.out).type({p.dtype}).shape_of(v).rows();

  const Argument gate = call.input("norm.gate", args.norm.gate, kOptional);
  const Argument weight = call.input("norm.weight", args.norm.weight, kOptional);
  if (weight) gate.given_with(weight);
  if (gate) p.norm = gated_norm(v, gate, weight, args.norm.eps, args.norm.function);
}

void add_gates(Call& call, const GatedDeltaRuleArgs& args, DeltaProblem& p) {
  const auto gate = [&](const Argument& tensor, bool by_column) -> DeltaGate {
    by_column ? tensor.shape({p.tokens, p.heads, p.k.size}) : tensor.shape({p.tokens, p.heads});
    return {{tensor.type(kFloats).dense_rows().data(), tensor.stride(0), tensor.stride(1)},
            tensor.dtype(),
            by_column};
  };
  p.a = gate(call.input("a", args.a), args.a.rank == 3);
  p.b = gate(call.input("b", args.b), false);

  const Argument a_log = call.vector("decay.a_log", args.decay.a_log, kFloats, p.heads);
  const Argument bias = call.input("decay.dt_bias", args.decay.dt_bias, kOptional).given_with(a_log);
  p.a.by_column ? bias.shape({p.heads, p.k.size}) : bias.shape({p.heads});
  p.a_log = {a_log.data(), a_log.dtype()};
  p.dt_bias = {bias.type(kFloats).contiguous().data(), bias.dtype()};
  p.lower_bound = args.decay.lower_bound;
  if (!std::isfinite(p.lower_bound) || p.lower_bound > 0)
    reject("decay.lower_bound", "is " + describe(p.lower_bound), "a finite value of at most 0");

  p.scale = args.scale.value_or(1 / std::sqrt(static_cast<float>(p.k.size)));
  require_finite("scale", p.scale);
  require_at_least("beta_scale", p.beta_scale = args.beta_scale, 0);
  p.l2_norm = args.l2_norm;
  p.sigmoid_beta = args.sigmoid_beta;
}

void add_state(Call& call, const Tensor& tensor, DeltaProblem& p) {
  const Argument state = call.output("state", tensor).type(kFloats);
  state.shape({kAny, p.heads, p.v.size, p.k.size}).size_in(0, 0, kMaxLength).dense_rows();
  p.state_dtype = state.dtype();
  p.slot_count = state.size(0);
  p.state = {state.data(), state.stride(0), state.stride(1)};
  p.state_row_stride = state.stride(2);
}

void add_conv(Call& call, const ShortConv& conv, DeltaProblem& p) {
  const int channels = p.v.channel(p.heads, 0);
  const Argument weight = call.input("conv.weight", conv.weight, kOptional).type(kFloats);
  p.conv_weight = {weight.shape({channels, kHistory + 1}).contiguous().data(), weight.dtype()};
  const Argument state = call.output("conv.state", conv.state, kOptional).given_with(weight).type({p.dtype});
  state.shape({p.slot_count, kAny, channels}).size_in(1, kHistory - 1 + larger(p.drafts, 1), INT32_MAX);
  p.conv = {state.data<std::uint16_t>(), state.stride(0), state.stride(1), state.stride(2)};
}

/// The tensors that describe the batch.
struct Batch {
  Argument slots, cu_seqlens, accepted, checkpoint_offsets, checkpoint_slots;
};

Batch add_batch(Call& call, const GatedDeltaRuleArgs& args, DeltaProblem& p) {
  const Argument slots = call.input("slots", args.slots, kOptional).type({DType::I32}).rank(1, 2);
  p.batch = slots ? slots.size_in(0, 0, kMaxLength).size(0) : p.slot_count;
  if (args.slots.rank == 2) p.drafts = slots.size_in(1, 1, kMaxLength).dense_rows().size(1);
  const auto each_sequence = [&](const char* name, const Tensor& tensor) {
    return call.vector(name, tensor, {DType::I32}, p.batch);
  };
  const Batch batch{slots, call.vector("cu_seqlens", args.cu_seqlens, {DType::I32}, p.batch + 1),
                    each_sequence("accepted", args.accepted),
                    each_sequence("checkpoints.offsets", args.checkpoints.offsets),
                    each_sequence("checkpoints.slots", args.checkpoints.slots)};
  batch.checkpoint_slots.given_with(batch.checkpoint_offsets);
  if (batch.accepted && p.drafts == 0) reject("accepted", "is given", "none unless slots has two dimensions");
  if (batch.checkpoint_offsets && (p.drafts > 0 || !slots))
    reject("checkpoints.offsets", "is given", "none unless slots has one dimension");
  if (!batch.cu_seqlens) {
    p.each = p.batch > 0 ? p.tokens / p.batch : 0;
    if (p.each * p.batch != p.tokens || (p.drafts > 0 && p.each > p.drafts)) {
      Argument("q", args.q)
          .reject_shape("as many tokens for each of the " + std::to_string(p.batch) +
                        " sequences, and no more than a draft has slots");
    }
  }
  p.slots = slots.data<int>();
  p.slots_stride = slots.stride(0);
  p.cu_seqlens = batch.cu_seqlens.data<int>();
  p.accepted = batch.accepted.data<int>();
  p.checkpoint_offsets = batch.checkpoint_offsets.data<int>();
  p.checkpoint_slots = batch.checkpoint_slots.data<int>();
  p.has_state = call.vector("has_state", args.has_state, {DType::U8}, p.batch).data<std::uint8_t>();
  return batch;
}

/// Debug mode: reports what the kernels would clamp or skip.
void check_indices(const Call& call, const Batch& batch, const DeltaProblem& p) {
  const std::vector<int64_t> starts = read_running_sum(call, batch.cu_seqlens, p.tokens);
  require_each(call, batch.slots, -1, p.slot_count - 1);
  require_each(call, batch.checkpoint_slots, -1, p.slot_count - 1);
  require_each(call, batch.accepted, 1, p.drafts);
  const std::vector<int64_t> offsets = call.read_indices(batch.checkpoint_offsets);
  for (int i = 0; i < p.batch; ++i) {
    if (p.drafts > 0 && batch.cu_seqlens)
      require_index(batch.cu_seqlens, i + 1, starts[i + 1], starts[i], starts[i] + p.drafts);
    if (offsets.empty()) continue;
    const int64_t length = batch.cu_seqlens ? starts[i + 1] - starts[i] : p.each;
    require_index(batch.checkpoint_offsets, i, offsets[i], 0, length);
    if (offsets[i] % kDeltaChunk != 0) {
      reject("checkpoints.offsets", "holds " + std::to_string(offsets[i]) + " at [" + std::to_string(i) + "]",
             "a multiple of " + std::to_string(kDeltaChunk));
    }
  }
}

}  // namespace
}  // namespace ops

TENON_DEFINE(gated_delta_rule, GatedDeltaRuleArgs) {
  DeltaProblem p;
  add_inputs(call, args, p);
  add_gates(call, args, p);
  add_state(call, args.state, p);
  const Batch batch = add_batch(call, args, p);
  add_conv(call, args.conv, p);
  if (call.checks_indices()) check_indices(call, batch, p);
  call.run(p, p.tokens > 0 && p.batch > 0);
}

}  // namespace tenon
