#include "tenon/attention.h"

#include <climits>
#include <cmath>

#include "ops/attention/validate.h"
#include "ops/cache/validate.h"

namespace tenon {
namespace ops {

Lse lse_view(const Argument& lse, int heads, int tokens) {
  lse.type({DType::F32}).shape({heads, tokens});
  return {lse.data<float>(), lse.stride(0), lse.stride(1)};
}

Argument own_type_or_fp8(const Call& call, const Argument& tensor, DType own) {
  call.require_native_fp8(tensor.type({own, DType::E4M3FN, DType::E4M3FNUZ}));
  return tensor;
}

void require_queries(const Call& call, const Argument& q, int max_head_size) {
  call.require_native_fp8(q.type({DType::BF16, DType::F16, DType::E4M3FN, DType::E4M3FNUZ}));
  q.shape({kAny, kAny, kAny}).size_in(1, 1, kMaxLength).size_in(2, 1, max_head_size);
  if (q.row_count() > kMaxLength) q.reject_shape("at most 2^29 heads in all");
}

Argument scale_of_fp8(Call& call, const char* name, const Tensor& scale, const Argument& scaled) {
  if (scale && !is_fp8(scaled.dtype()))
    reject(name, "is given", std::string("none for a 16-bit ") + scaled.name());
  return call.input(name, scale, kOptional);
}

Argument index_tensor(Call& call, const char* name, const Tensor& tensor, int rank) {
  return call.input(name, tensor, kOptional).type({DType::I32}).rank(rank, rank).dense_rows();
}

void add_queries(const Argument& q, const Argument& cu_seqlens_q, int max_query_len, bool may_skip,
                 AttentionProblem& p) {
  require_at_least("max_query_len", max_query_len, 0);
  p.cu_seqlens_q = cu_seqlens_q.shape({p.batch + 1}).data<int>();
  if (cu_seqlens_q) {
    p.max_queries = max_query_len == 0 || !may_skip ? p.tokens : smaller(max_query_len, p.tokens);
    return;
  }
  p.max_queries = p.batch > 0 ? p.tokens / p.batch : 0;
  if (p.max_queries * p.batch != p.tokens) {
    q.reject_shape("the same number of queries for each of " + std::to_string(p.batch) + " sequences");
  }
}

std::vector<int64_t> read_running_sum(const Call& call, const Argument& sums, int64_t limit) {
  std::vector<int64_t> values = call.read_indices(sums);
  for (int b = 0; b < std::ssize(values); ++b)
    require_index(sums, b, values[b], b > 0 ? values[b - 1] : 0, limit);
  return values;
}

namespace {

const float* out_scale(Call& call, const Tensor& scale) {
  return call.input("out_scale", scale, kOptional).one_float().data<float>();
}

DType type_of_16_bits(const AttentionArgs& args) {
  for (const DType type : {args.q.dtype, args.kv.k.dtype, args.out.dtype}) {
    if (type == DType::BF16 || type == DType::F16) return type;
  }
  return DType::BF16;
}

void add_query_scale(Call& call, const Tensor& tensor, const Argument& q, AttentionProblem& p) {
  const Argument scale = scale_of_fp8(call, "q_scale", tensor, q).type({DType::F32});
  p.q_scale = scale.data<float>();
  if (!scale || scale.elements() == 1) return;
  if (tensor.rank == 2) {
    p.q_scale_sequence_stride = scale.shape({p.batch, p.kv.heads}).stride(0);
    p.q_scale_kv_head_stride = scale.stride(1);
  } else if (tensor.rank == 3) {
    p.q_scale_token_stride = scale.shape({p.tokens, p.heads, 1}).stride(0);
    p.q_scale_head_stride = scale.stride(1);
  } else {
    scale.reject_shape("one element, [sequences, KV heads] or [tokens, heads, 1]");
  }
}

int window_bound(const char* name, int bound) {
  require_at_least(name, bound, -1);
  return bound < 0 ? kMaxLength : smaller(bound, kMaxLength);
}

/// The tensors that describe the batch.
struct Batch {
  Argument block_table, cu_seqlens_q, cu_seqlens_k, kv_lens;
};

Batch add_batch(Call& call, const AttentionArgs& args, const Argument& q, AttentionProblem& p) {
  const Batch batch{index_tensor(call, "block_table", args.block_table, 2),
                    index_tensor(call, "cu_seqlens_q", args.cu_seqlens_q, 1),
                    index_tensor(call, "cu_seqlens_k", args.cu_seqlens_k, 1),
                    index_tensor(call, "kv_lens", args.kv_lens, 1)};
  if (batch.kv_lens) {
    batch.block_table.given_with(batch.kv_lens);
    if (batch.cu_seqlens_k) reject("cu_seqlens_k", "is given", "none with kv_lens");
    p.batch = batch.kv_lens.size_in(0, 0, kMaxLength).size(0);
  } else {
    if (!batch.cu_seqlens_k) reject("cu_seqlens_k", "is missing", "it or kv_lens");
    p.batch = batch.cu_seqlens_k.size_in(0, 1, kMaxLength).size(0) - 1;
  }
  batch.block_table.shape({p.batch, kAny});
  add_queries(q, batch.cu_seqlens_q, args.max_query_len, args.may_skip, p);
  require_at_least("min_query_len", args.min_query_len, 0);
  if (batch.cu_seqlens_q && args.may_skip) p.min_queries = args.min_query_len;

  p.block_table = batch.block_table.data<int>();
  p.block_table_stride = batch.block_table.stride(0);
  p.cu_seqlens_k = batch.cu_seqlens_k.data<int>();
  p.kv_lens = batch.kv_lens.data<int>();
  const int64_t pages = p.kv.blocks == 0 ? 0 : p.paged ? batch.block_table.size(1) : 1;
  p.max_keys = static_cast<int>(smaller<int64_t>(pages * p.kv.page.value, kMaxLength));
  return batch;
}

void add_scoring(Call& call, const AttentionArgs& args, AttentionProblem& p) {
  p.scale = args.scale.value_or(1 / std::sqrt(static_cast<float>(p.kv.k.head_size)));
  require_finite("scale", p.scale);
  require_at_least("soft_cap", args.soft_cap, 0);
  p.soft_cap = args.soft_cap;
  p.window_left = window_bound("window_left", args.window_left);
  p.window_right = window_bound("window_right", args.window_right);
  if (args.causal) p.window_right = 0;

  const Argument slopes = call.input("alibi_slopes", args.alibi_slopes, kOptional).type({DType::F32});
  if (args.alibi_slopes.rank == 2) {
    p.alibi_batch_stride = slopes.shape({p.batch, p.heads}).stride(0);
  } else {
    slopes.shape({p.heads});
  }
  p.alibi_slopes = slopes.dense_rows().data<float>();
  p.sinks = call.vector("sinks", args.sinks, {DType::F32}, p.heads).data<float>();
}

/// Debug mode: reports what the kernels would clamp.
void check_indices(const Call& call, const Batch& batch, const AttentionProblem& p) {
  const std::vector<int64_t> cu_q = read_running_sum(call, batch.cu_seqlens_q, p.tokens);
  const std::vector<int64_t> cu_k = call.read_indices(batch.cu_seqlens_k);
  const std::vector<int64_t> lengths = call.read_indices(batch.kv_lens);
  const std::vector<int64_t> table = call.read_indices(batch.block_table);
  for (int b = 0; b < std::ssize(cu_k); ++b) {
    const int64_t before = b > 0 ? cu_k[b - 1] : 0;
    const int64_t limit = !p.paged ? p.max_keys : b > 0 ? before + p.max_keys : INT_MAX;
    require_index(batch.cu_seqlens_k, b, cu_k[b], before, limit);
  }
  for (int b = 0; b < p.batch && p.paged; ++b) {
    if (batch.kv_lens) require_index(batch.kv_lens, b, lengths[b], 0, p.max_keys);
    Sequence s;
    s.queries = cu_q.empty() ? p.max_queries : static_cast<int>(cu_q[b + 1] - cu_q[b]);
    s.keys = static_cast<int>(batch.kv_lens ? lengths[b] : cu_k[b + 1] - cu_k[b]);
    const KeyRange keys = p.visible(s, 0, s.queries - 1);
    if (s.queries < larger(p.min_queries, 1) || s.queries > p.max_queries || keys.begin == keys.end) continue;
    for (int page = p.kv.page.divide(keys.begin); page <= p.kv.page.divide(keys.end - 1); ++page) {
      const int64_t index = int64_t{b} * batch.block_table.size(1) + page;
      require_index(batch.block_table, index, table[index], 0, p.kv.blocks - 1);
    }
  }
}

}  // namespace
}  // namespace ops

TENON_DEFINE(attention, AttentionArgs) {
  const Argument q = call.input("q", args.q);
  require_queries(call, q, kMaxHeadSize);
  AttentionProblem p;
  p.dtype = type_of_16_bits(args);
  p.q_dtype = q.dtype();
  p.tokens = q.size(0);
  p.heads = q.size(1);
  p.q = q.rows();
  p.paged = static_cast<bool>(args.block_table);
  const CacheNeeds needs{.activations = p.dtype, .k_head_size = q.size(2)};
  p.kv = p.paged ? paged_cache(call, args.kv, needs) : packed_keys(call, args.kv, needs);
  if (p.kv.heads == 0 || p.heads % p.kv.heads != 0) {
    q.reject_shape("a multiple of the " + std::to_string(p.kv.heads) + " KV heads");
  }
  p.group = p.heads / p.kv.heads;
  p.by_group = Divisor(p.group);
  const Batch batch = add_batch(call, args, q, p);
  add_scoring(call, args, p);
  add_query_scale(call, args.q_scale, q, p);

  const Argument out = own_type_or_fp8(call, call.output("out", args.out), p.dtype);
  p.out = out.shape_of(q, p.kv.v.head_size).rows();
  p.out_dtype = out.dtype();
  p.out_scale = out_scale(call, args.out_scale);
  p.lse = lse_view(call.output("lse", args.lse, kOptional), p.heads, p.tokens);
  if (call.checks_indices()) check_indices(call, batch, p);
  if (args.zero_out) call.zero_first(out.contiguous());
  call.run(p, p.tokens > 0 && p.batch > 0);
}

TENON_DEFINE(merge_attention, MergeAttentionArgs) {
  const Argument a = call.input("a", args.a).type(kFloats);
  MergeProblem p;
  p.parts = 2;
  p.first = a.shape({kAny, kAny, kAny}).size_in(2, 0, kMaxLength).rows();
  p.dtype = a.dtype();
  p.tokens = a.size(0);
  p.heads = a.size(1);
  p.head_size = a.size(2);
  p.rest = call.input("b", args.b).type({p.dtype}).shape_of(a).rows();
  p.first_lse = lse_view(call.input("lse_a", args.lse_a), p.heads, p.tokens);
  p.rest_lse = lse_view(call.input("lse_b", args.lse_b), p.heads, p.tokens);
  require_at_least("tokens_with_a", static_cast<double>(args.tokens_with_a), -1);
  p.tokens_with_first =
      args.tokens_with_a < 0 ? p.tokens : static_cast<int>(smaller<int64_t>(args.tokens_with_a, p.tokens));

  const Argument out = call.output("out", args.out, kRequired, {&args.a, &args.b});
  p.out = own_type_or_fp8(call, out, p.dtype).shape_of(a).rows();
  p.out_dtype = out.dtype();
  p.out_scale = out_scale(call, args.out_scale);
  p.lse = lse_view(call.output("lse", args.lse, kOptional, {&args.lse_a, &args.lse_b}), p.heads, p.tokens);
  call.run(p, p.tokens > 0 && p.heads > 0);
}

}  // namespace tenon
