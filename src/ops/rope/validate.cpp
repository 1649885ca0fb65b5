// rope, write_cache and rope_and_cache: three ways into one problem.
#include "ops/rope/validate.h"

#include <climits>

#include "ops/cache/validate.h"

namespace tenon {
namespace ops {

void add_rotation(Call& call, const Rotation& rotation, RopeProblem& p) {
  const Argument positions = call.input("positions", rotation.positions).type({DType::I64});
  if (rotation.axes) {
    positions.shape({kAny, p.tokens}).size_in(0, 1, kMaxHeadSize / 2).dense_rows();
  } else {
    positions.shape({p.tokens}).dense_rows();
  }
  const Argument offsets = call.vector("offsets", rotation.offsets, {DType::I64}, p.tokens);
  const Argument cos = call.input("cos", rotation.cos).type({p.dtype, DType::F32}).shape({kAny, kAny});
  const Argument sin = call.input("sin", rotation.sin).type({cos.dtype()}).shape_of(cos);
  cos.size_in(0, p.tokens > 0 ? 1 : 0, INT_MAX)
      .size_in(1, 1, rotation.width == 0 ? p.head_size / 2 : p.head_size);
  require_enum("style", rotation.style, RopeStyle::Gptj);
  const int width = rotation.width == 0 ? 2 * cos.size(1) : rotation.width;
  if (width < 0 || width > p.head_size || width % 2 != 0) {
    reject("width", "is " + std::to_string(width), "an even number up to " + std::to_string(p.head_size));
  }
  if (cos.size(1) != width && 2 * cos.size(1) != width) {
    cos.reject_shape(std::to_string(width / 2) + " or " + std::to_string(width) + " columns");
  }
  const Argument axes = call.vector("axes", rotation.axes, {DType::I32}, width / 2);

  p.positions = positions.data<int64_t>();
  p.offsets = offsets.data<int64_t>();
  p.cos = cos.flat_rows();
  p.sin = sin.flat_rows();
  p.table_dtype = cos.dtype();
  p.table_rows = cos.size(0);
  p.rotary_begin = rotation.tail ? p.head_size - width : 0;
  p.rotary_width = width;
  p.neox = rotation.style == RopeStyle::Neox;
  p.entry_per_element = cos.size(1) == width;
  if (axes) {
    p.axes = axes.data<int>();
    p.last_axis = positions.size(0) - 1;
    p.axis_stride = positions.stride(0);
  }

  if (!call.checks_indices()) return;
  const std::vector<int64_t> rows = call.read_indices(positions);
  const std::vector<int64_t> shifts = call.read_indices(offsets);
  for (int token = 0; token < p.tokens; ++token) {
    const int64_t shift = offsets ? shifts[token] : 0;
    require_index(offsets, token, shift, INT_MIN, INT_MAX);
    for (int64_t i = token; i < std::ssize(rows); i += p.tokens)
      require_index(positions, i, rows[i], -shift, p.table_rows - 1 - shift);
  }
  const std::vector<int64_t> chosen = call.read_indices(axes);
  for (int pair = 0; pair < std::ssize(chosen); ++pair)
    require_index(axes, pair, chosen[pair], 0, p.last_axis);
}

void add_slots(Call& call, const Tensor& tensor, RopeProblem& p) {
  const Argument slots = call.input("slots", tensor).type({DType::I64}).shape({kAny}).dense_rows();
  p.slots = slots.size_in(0, 0, p.tokens).data<int64_t>();
  p.slot_count = slots.size(0);
  p.caches = true;

  if (!call.checks_indices()) return;
  const std::vector<int64_t> values = call.read_indices(slots);
  for (int token = 0; token < p.slot_count; ++token) {
    require_index(slots, token, values[token], -1, int64_t{p.cache.blocks} * p.cache.page.value - 1);
  }
}

namespace {

/// Takes the type, the tokens and the head size from the call's first [T, heads, D] tensor.
RopeProblem problem_for(const Argument& first) {
  first.type({DType::BF16, DType::F16}).shape({kAny, kAny, kAny});
  first.size_in(0, 0, kMaxLength).size_in(2, 1, kMaxHeadSize);
  RopeProblem p;
  p.dtype = first.dtype();
  p.tokens = first.size(0);
  p.head_size = first.size(2);
  return p;
}

Rows heads(const Argument& tensor, const RopeProblem& p, int64_t count, int64_t size) {
  return tensor.type({p.dtype}).shape({p.tokens, count, size}).size_in(1, 0, kMaxLength).rows();
}

template <class Args>
RopeProblem query_and_key(Call& call, const Args& args, Presence key) {
  const Argument q = call.input("q", args.q);
  RopeProblem p = problem_for(q);
  p.q = heads(q, p, kAny, p.head_size);
  p.q_heads = q.size(1);
  const Argument k = call.input("k", args.k, key);
  p.k = heads(k, p, kAny, p.head_size);
  p.k_heads = k.size(1);
  p.q_out = heads(call.output("q_out", args.q_out, kRequired, {&args.q}), p, p.q_heads, p.head_size);
  const Argument k_out = call.output("k_out", args.k_out, kOptional, {&args.k});
  if (key == kOptional) k_out.given_with(k);
  p.k_out = heads(k_out, p, p.k_heads, p.head_size);
  return p;
}

template <class Args>
void add_norms(Call& call, const Args& args, RopeProblem& p) {
  p.q_norm_weight = call.vector("q_norm_weight", args.q_norm_weight, {p.dtype}, p.head_size).data();
  p.k_norm_weight = call.vector("k_norm_weight", args.k_norm_weight, {p.dtype}, p.head_size).data();
  require_at_least("norm_eps", args.norm_eps, 0);
  p.norm_eps = args.norm_eps;
}

template <class Args>
void add_cache_write(Call& call, const Args& args, RopeProblem& p) {
  const Argument v = call.input("v", args.v);
  p.v = heads(v, p, p.k_heads, kAny);
  p.v_heads = p.k_heads;
  p.cache = paged_cache(call, args.cache, {p.dtype, p.k_heads, p.head_size, v.size(2), true});
  add_slots(call, args.slots, p);
}

void run(Call& call, const RopeProblem& p) { call.run(p, p.tokens > 0 && p.q_heads + p.k_heads > 0); }

}  // namespace
}  // namespace ops

TENON_DEFINE(rope, RopeArgs) {
  RopeProblem p = query_and_key(call, args, kOptional);
  add_rotation(call, args.rotation, p);
  add_norms(call, args, p);
  run(call, p);
}

TENON_DEFINE(write_cache, WriteCacheArgs) {
  const Argument k = call.input("k", args.k);
  RopeProblem p = problem_for(k);
  p.k = heads(k, p, kAny, kAny);
  p.k_heads = k.size(1);
  add_cache_write(call, args, p);
  p.tokens = p.slot_count;
  run(call, p);
}

TENON_DEFINE(rope_and_cache, RopeAndCacheArgs) {
  RopeProblem p = query_and_key(call, args, kRequired);
  add_rotation(call, args.rotation, p);
  add_cache_write(call, args, p);
  p.zeros = heads(call.output("zeros", args.zeros, kOptional), p, p.q_heads, p.head_size);
  add_norms(call, args, p);
  run(call, p);
}

}  // namespace tenon
