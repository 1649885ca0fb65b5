#include "tenon/mla.h"

#include <climits>

#include "ops/attention/validate.h"
#include "ops/mla/problem.h"
#include "ops/rope/validate.h"

namespace tenon {
namespace ops {
namespace {

float* fp8_scale(Call& call, const char* name, const Tensor& scale, const Argument& scaled) {
  return scale_of_fp8(call, name, scale, scaled).one_float().data<float>();
}

Cache latent_cache(Call& call, const Argument& tensor, const Tensor& scale, DType dtype, int width) {
  own_type_or_fp8(call, tensor, dtype).shape({kAny, kAny, width}).size_in(1, 1, kMaxLength).dense_rows();
  if (tensor.row_count() > INT_MAX) tensor.reject_shape("fewer than 2^31 slots");
  const CacheSide side{.data = tensor.data(),
                       .block_stride = tensor.stride(0),
                       .token_stride = tensor.stride(1),
                       .head_size = width,
                       .scale = fp8_scale(call, "kv_scale", scale, tensor)};
  return {tensor.dtype(), side, side, tensor.size(0), 1, Divisor(tensor.size(1))};
}

/// The tensors that describe the batch.
struct Batch {
  Argument block_table, cu_pages, lens, cu_seqlens_q;
};

Batch add_batch(Call& call, const MlaAttentionArgs& args, const Argument& q, MlaProblem& p) {
  p.lens_of_last_page = static_cast<bool>(args.last_page_lens);
  if (!args.block_table) reject("block_table", "is missing", "a tensor");
  if (p.lens_of_last_page && (args.kv_lens || !args.cu_pages)) {
    reject("last_page_lens", "is given", "none with kv_lens or without cu_pages");
  }
  if (!p.lens_of_last_page && !args.kv_lens) reject("kv_lens", "is missing", "it or last_page_lens");
  const Batch batch{index_tensor(call, "block_table", args.block_table, args.cu_pages ? 1 : 2),
                    index_tensor(call, "cu_pages", args.cu_pages, 1),
                    p.lens_of_last_page ? index_tensor(call, "last_page_lens", args.last_page_lens, 1)
                                        : index_tensor(call, "kv_lens", args.kv_lens, 1),
                    index_tensor(call, "cu_seqlens_q", args.cu_seqlens_q, 1)};
  p.batch = batch.lens.size_in(0, 0, kMaxLength).size(0);
  add_queries(q, batch.cu_seqlens_q, args.max_query_len, args.may_skip, p);
  p.paged = true;
  p.kv_lens = batch.lens.data<int>();
  p.cu_pages = batch.cu_pages.shape({p.batch + 1}).data<int>();
  p.block_table = batch.block_table.data<int>();
  if (!batch.cu_pages) p.block_table_stride = batch.block_table.shape({p.batch, kAny}).stride(0);
  p.table_size = batch.block_table.size(-1);
  const int64_t pages = p.kv.blocks == 0 ? 0 : p.table_size;
  p.max_keys = static_cast<int>(smaller<int64_t>(pages * p.kv.page.value, kMaxLength));
  return batch;
}

void add_shard(Call& call, const Shard& shard, MlaProblem& p) {
  require_at_least("ranks", shard.ranks, 1);
  require_at_least("interleave", shard.interleave, 1);
  require_between("rank", shard.rank, 0, shard.ranks - 1);
  if (shard.interleave > kMaxLength / shard.ranks) {
    reject("interleave", "is " + std::to_string(shard.interleave), "at most 2^29 over all ranks");
  }
  const Argument lens =
      index_tensor(call, "global_lens", shard.global_lens, 1).size_in(0, p.batch, p.batch + 1);
  if (!lens && p.causal && shard.ranks > 1)
    reject("global_lens", "is missing", "one for a causal call on a shard");
  p.rank = shard.rank;
  p.ranks = shard.ranks;
  p.interleave = shard.interleave;
  p.global_lens = lens.data<int>();
  p.global_lens_summed = lens.size(0) > p.batch;
}

/// Debug mode: reports what the kernels would clamp.
void check_indices(const Call& call, const Batch& batch, const MlaProblem& p) {
  read_running_sum(call, batch.cu_seqlens_q, p.tokens);
  const std::vector<int64_t> starts = read_running_sum(call, batch.cu_pages, p.table_size);
  const std::vector<int64_t> lens = call.read_indices(batch.lens);
  const std::vector<int64_t> table = call.read_indices(batch.block_table);
  const int page = p.kv.page.value;
  for (int b = 0; b < p.batch; ++b) {
    const int64_t first = batch.cu_pages ? starts[b] : int64_t{b} * p.table_size;
    const int64_t pages = batch.cu_pages ? starts[b + 1] - first : p.table_size;
    require_index(batch.lens, b, lens[b], 0, p.lens_of_last_page ? page : pages * page);
    const int64_t keys = lens[b] + (p.lens_of_last_page ? (pages - 1) * page : 0);
    for (int64_t i = 0; i * page < keys; ++i) {
      require_index(batch.block_table, first + i, table[first + i], 0, p.kv.blocks - 1);
    }
  }
}

MlaPrepareProblem cache_write(Call& call, const WriteMlaCacheArgs& args) {
  const Argument latent = call.input("kv_latent", args.kv_latent).type({DType::BF16, DType::F16});
  latent.shape({kAny, kAny}).size_in(0, 0, kMaxLength).size_in(1, 1, kMaxLatent);
  MlaPrepareProblem p;
  p.kv_latent = latent.flat_rows();
  p.latent_size = p.rope_begin = latent.size(1);
  RopeProblem& rope = p.rope;
  rope.dtype = latent.dtype();
  rope.tokens = latent.size(0);
  const Argument k = call.input("k_rope", args.k_rope).type({rope.dtype}).shape({rope.tokens, kAny});
  rope.k = k.size_in(1, 0, kMaxRope).flat_rows();
  rope.k_heads = 1;
  rope.head_size = k.size(1);
  rope.cache = latent_cache(call, call.output("cache", args.cache), args.kv_scale, rope.dtype,
                            p.latent_size + rope.head_size);
  add_slots(call, args.slots, rope);
  return p;
}

}  // namespace
}  // namespace ops

TENON_DEFINE(mla_attention, MlaAttentionArgs) {
  const Argument q = call.input("q_latent", args.q_latent);
  require_queries(call, q, kMaxLatent);
  const Argument rope =
      call.input("q_rope", args.q_rope).type({q.dtype()}).shape({q.size(0), q.size(1), kAny});
  const Argument out = call.output("out", args.out).type({DType::BF16, DType::F16}).shape_of(q);
  if (!is_fp8(q.dtype())) out.type({q.dtype()});
  MlaProblem p;
  p.dtype = p.out_dtype = out.dtype();
  p.q_dtype = q.dtype();
  p.tokens = q.size(0);
  p.heads = p.group = q.size(1);
  p.by_group = Divisor(p.group);
  p.q = q.rows();
  p.q_rope = rope.size_in(2, 0, kMaxRope).rows();
  p.rope_size = rope.size(2);
  p.q_scale = fp8_scale(call, "q_scale", args.q_scale, q);
  p.out = out.rows();
  p.lse = lse_view(call.output("lse", args.lse, kOptional), p.heads, p.tokens);
  p.kv = latent_cache(call, call.input("cache", args.cache), args.kv_scale, p.dtype, q.size(2) + p.rope_size);
  p.kv.k.head_size = p.kv.v.head_size = q.size(2);
  require_finite("scale", args.scale);
  p.scale = args.scale;
  p.causal = args.causal;
  const Batch batch = add_batch(call, args, q, p);
  add_shard(call, args.shard, p);
  p.clears_lse = args.clear_lse && args.lse && args.cu_seqlens_q;
  if (call.checks_indices()) check_indices(call, batch, p);
  call.run(p, p.tokens > 0 && p.batch > 0);
}

TENON_DEFINE(write_mla_cache, WriteMlaCacheArgs) {
  MlaPrepareProblem p = cache_write(call, args);
  p.rope.tokens = p.rope.slot_count;
  call.run(p, p.rope.tokens > 0);
}

TENON_DEFINE(mla_prepare, MlaPrepareArgs) {
  MlaPrepareProblem p = cache_write(call, args.write);
  RopeProblem& rope = p.rope;
  const Argument q =
      call.input("q_latent", args.q_latent).type({rope.dtype}).shape({kAny, kAny, p.latent_size});
  p.q_latent = q.size_in(0, 0, rope.tokens).size_in(1, 1, kMaxLength).rows();
  if (q.row_count() > kMaxLength) q.reject_shape("at most 2^29 heads in all");
  p.query_tokens = q.size(0);
  rope.q_heads = q.size(1);
  rope.q = call.input("q_rope", args.q_rope).type({rope.dtype}).shape_of(q, rope.head_size).rows();
  const Argument out = call.output("q_out", args.q_out);
  p.q_out = own_type_or_fp8(call, out, rope.dtype).shape_of(q, p.latent_size + rope.head_size).rows();
  p.q_out_dtype = out.dtype();
  p.q_scale = fp8_scale(call, "q_scale", args.q_scale, out);
  const Rotation& rotation = args.rotation;
  if (rotation.positions || rotation.cos || rotation.sin || rotation.offsets || rotation.axes)
    add_rotation(call, rotation, rope);
  if (args.rope_first) {
    p.rope_begin = 0;
    p.latent_begin = rope.head_size;
  }
  p.all_queries = args.all_queries;
  call.run(p, rope.tokens > 0);
}

TENON_DEFINE(merge_parts, MergePartsArgs) {
  const Argument parts = call.input("parts", args.parts).type(kFloats);
  parts.shape({kAny, kAny, kAny, kAny}).size_in(0, 0, kMaxLength).size_in(3, 0, kMaxLength).dense_rows();
  MergePartsProblem p;
  p.dtype = p.out_dtype = parts.dtype();
  p.parts = parts.size(0);
  p.tokens = p.tokens_with_first = parts.size(1);
  p.heads = parts.size(2);
  p.head_size = parts.size(3);
  p.first = p.rest = {parts.data(), parts.stride(1), parts.stride(2)};
  p.part_stride = parts.stride(0);
  const Argument lse = call.input("part_lse", args.part_lse).type({DType::F32});
  lse.shape({p.parts, p.heads, p.tokens});
  p.first_lse = p.rest_lse = {lse.data<float>(), lse.stride(1), lse.stride(2)};
  p.lse_part_stride = lse.stride(0);
  if (parts.elements() > 0) p.rest.data = parts.data<char>() + p.part_stride * size_of(p.dtype);
  if (lse.elements() > 0) p.rest_lse.data += p.lse_part_stride;
  p.out = call.output("out", args.out).type({p.dtype}).shape({p.tokens, p.heads, p.head_size}).rows();
  p.lse = lse_view(call.output("lse", args.lse, kOptional), p.heads, p.tokens);
  call.run(p, p.tokens > 0 && p.heads > 0);
}

}  // namespace tenon
