#include "tenon/sparse.h"

#include <climits>

#include "core/fused.h"
#include "ops/attention/validate.h"
#include "ops/sparse/problem.h"

namespace tenon {
namespace ops {
namespace {

constexpr std::initializer_list<DType> kFp8 = {DType::E4M3FN, DType::E4M3FNUZ};
constexpr float kLeast = 1e-4F;  ///< DeepSeek's floor: under an index key's amax, and under a latent's scale

void require_cache(const Argument& cache, int width) {
  cache.shape({kAny, kAny, width}).size_in(1, 1, kMaxLength).dense_rows();
  if (cache.row_count() > INT_MAX) cache.reject_shape("fewer than 2^31 slots");
}

ScaledRows fp8_cache(const Call& call, const Argument& cache, int width, int alignment) {
  call.require_native_fp8(cache.type(kFp8));
  require_cache(cache, width);
  if (!Rows{cache.data(), cache.stride(0), cache.stride(1)}.aligned(1, alignment) && cache.elements() > 0)
    reject(cache.name(), "is misaligned", "rows that are aligned to " + std::to_string(alignment) + " bytes");
  ScaledRows rows;
  rows.dtype = cache.dtype();
  rows.codes = cache.data<char>();
  rows.blocks = cache.size(0);
  rows.page = Divisor(cache.size(1));
  rows.block_stride = cache.stride(0);
  return rows;
}

ScaledRows index_cache(const Call& call, const Argument& cache, bool shuffled) {
  ScaledRows rows = fp8_cache(call, cache, kIndexSize + 4, 4);
  if (cache.size(1) > 1 && cache.stride(1) != cache.size(2) && cache.elements() > 0)
    cache.reject_strides("contiguous blocks");
  if (shuffled && cache.size(1) % 16 != 0) cache.reject_shape("a page that is a multiple of 16, if shuffled");
  if (rows.blocks > 0) rows.scales = rows.codes + int64_t{rows.page.value} * kIndexSize;
  rows.row_stride = kIndexSize;
  rows.scale_stride = 4;
  rows.shuffled = shuffled;
  return rows;
}

ScaledRows scaled_latent_cache(const Call& call, const Argument& cache) {
  ScaledRows rows = fp8_cache(call, cache, kScaledRowBytes, 16);
  if (rows.blocks > 0) rows.scales = rows.codes + kRowScalesAt;
  rows.row_stride = rows.scale_stride = cache.stride(1);
  return rows;
}

ScaledWriteProblem scaled_write(Call& call, const Argument& x, const ScaledRows& cache, const Tensor& slots) {
  const Argument places = call.input("slots", slots).type({DType::I64}).shape({kAny}).dense_rows();
  ScaledWriteProblem p;
  p.dtype = x.dtype();
  p.tokens = places.size_in(0, 0, smaller(x.size(0), kMaxLength)).size(0);
  p.groups = x.size(1) / kIndexSize;
  p.x = x.flat_rows();
  p.cache = cache;
  p.slots = places.data<int64_t>();
  p.largest_code = cache.dtype == DType::E4M3FN ? 448 : 224;
  require_each(call, places, -1, int64_t{cache.blocks} * cache.page.value - 1);
  return p;
}

/// A block table, and the keys that a row of it holds.
struct Table {
  Argument table, sequences;
  TokenPages pages;
  int keys = 0;

  Table(Call& call, const Tensor& block_table, const Tensor& token_rows, int tokens, int blocks, int page)
      : table(index_tensor(call, "block_table", block_table, 2)),
        sequences(call.vector("sequences", token_rows, {DType::I32}, tokens)) {
    if (sequences) table.given_with(sequences);
    if (!table) return;
    pages = {table.data<int>(), sequences.data<int>(), table.stride(0), table.size(0), {}, 0};
    if (tokens > 0 && (pages.rows == 0 || (!sequences && tokens % pages.rows != 0)))
      table.reject_shape(sequences ? "a row" : "as many tokens for each row");
    if (tokens > 0 && !sequences) pages.each = Divisor(tokens / pages.rows);
    if (blocks > 0) keys = static_cast<int>(smaller<int64_t>(int64_t{table.size(1)} * page, kMaxLength));
    require_each(call, sequences, 0, pages.rows - 1);
  }

  /// Debug mode: each_page(token, visit) names the pages that a token needs.
  template <class EachPage>
  void check(const Call& call, int tokens, int blocks, EachPage each_page) const {
    const std::vector<int64_t> entries = call.read_indices(table), rows = call.read_indices(sequences);
    for (int token = 0; table && token < tokens; ++token) {
      const int64_t first = (sequences ? rows[token] : pages.each.divide(token)) * int64_t{table.size(1)};
      each_page(token, [&](int64_t page) {
        require_index(table, first + page, entries[first + page], 0, blocks - 1);
      });
    }
  }
};

struct Ranges {
  Argument starts, ends;
  TokenRanges ranges;
  std::vector<int64_t> begins_read, ends_read;  ///< In debug mode

  Ranges(Call& call, const Tensor& from, const Tensor& to, int tokens, int limit)
      : starts(call.vector("starts", from, {DType::I32}, tokens)),
        ends(call.input("ends", to).type({DType::I32}).shape({tokens}).dense_rows()),
        ranges{starts.data<int>(), ends.data<int>(), limit} {
    if (!call.checks_indices()) return;
    require_each(call, starts, 0, limit);
    begins_read = starts ? call.read_indices(starts) : std::vector<int64_t>(tokens);
    ends_read = call.read_indices(ends);
    for (int token = 0; token < tokens; ++token)
      require_index(ends, token, ends_read[token], begins_read[token], limit);
  }
};

ScaledRows packed_keys(const Argument& keys, const Argument& scales) {
  ScaledRows rows;
  rows.dtype = keys.shape({kAny, kIndexSize}).size_in(0, 0, kMaxLength).dtype();
  rows.codes = keys.data<char>();
  rows.scales = scales.type({DType::F32}).shape({keys.size(0)}).dense_rows().data<char>();
  rows.row_stride = keys.flat_rows().outer_stride;
  rows.scale_stride = 4;
  return rows;
}

/// All but `out`, which has `width` columns.
IndexLogitsProblem logits_problem(Call& call, const IndexScores& args, int width) {
  const Argument q = call.input("q", args.q).type(kFp8).shape({kAny, kAny, kIndexSize});
  call.require_native_fp8(q.size_in(0, 0, kMaxLength).size_in(1, 1, kMaxIndexHeads));
  IndexLogitsProblem p;
  p.tokens = q.size(0);
  p.heads = q.size(1);
  p.q = q.rows();
  p.weights = call.input("weights", args.weights).type({DType::F32}).shape({p.tokens, p.heads}).flat_rows();
  const Argument keys = call.input("keys", args.keys).type({q.dtype()});
  const Argument scales = call.input("key_scales", args.key_scales, kOptional);
  if (!scales == !args.block_table)
    reject("block_table", scales ? "is given" : "is missing", "either it or key_scales");
  if (scales && args.shuffled) reject("shuffled", "is true", "false for keys that are not a cache");
  p.keys = scales ? packed_keys(keys, scales) : index_cache(call, keys, args.shuffled);

  const int page = p.keys.page.value;
  const Table table(call, args.block_table, args.sequences, p.tokens, p.keys.blocks, page);
  const Ranges ranges(call, args.starts, args.ends, p.tokens,
                      smaller(scales ? keys.size(0) : table.keys, width));
  p.pages = table.pages;
  p.ranges = ranges.ranges;
  if (call.checks_indices()) {
    table.check(call, p.tokens, p.keys.blocks, [&](int token, auto visit) {
      for (int64_t key = ranges.begins_read[token]; key < ranges.ends_read[token]; key += page - key % page)
        visit(key / page);
    });
  }
  return p;
}

TopKeysProblem top_problem(Call& call, const Tensor& tensor, int tokens) {
  const Argument out = call.output("out", tensor).type({DType::I32}).shape({tokens, kAny});
  TopKeysProblem p;
  p.tokens = tokens;
  p.k = out.size_in(1, 0, kMaxChosenKeys).size(1);
  p.out = out.flat_rows();
  return p;
}

struct LogitsThenTop {
  static constexpr bool kMinorFirst = false;
  const IndexLogitsProblem& logits;
  const TopKeysProblem& top;

  int rows() const { return logits.tokens; }
  int64_t row_bytes() const { return int64_t{ceil_div(logits.ranges.limit, 16)} * 64; }
  static double minor_time(const DeviceInfo& /*device*/) { return 0; }

  IndexLogitsProblem main(void* between, int first, int count) const {
    IndexLogitsProblem p = logits;
    p.tokens = count;
    p.q.data = p.q.row<char>(first);
    p.weights.data = p.weights.row<float>(first);
    p.pages.first_token = first;
    p.ranges = ranges_from(first);
    p.unscored = top.k;
    p.out = {between, row_bytes() / 4, 0};
    return p;
  }
  TopKeysProblem minor(void* between, int first, int count) const {
    return {count,
            top.k,
            {between, row_bytes() / 4, 0},
            {top.out.row<int>(first), top.out.outer_stride, 0},
            ranges_from(first),
            true};
  }

 private:
  TokenRanges ranges_from(int first) const {
    const TokenRanges& all = logits.ranges;
    return {all.starts != nullptr ? all.starts + first : nullptr, all.ends + first, all.limit};
  }
};

void add_chosen_keys(Call& call, const SparseMlaAttentionArgs& args, SparseMlaProblem& p) {
  const Argument indices = call.input("indices", args.indices).type({DType::I32}).shape({p.tokens, kAny});
  p.max_keys = indices.size_in(1, 0, kMaxChosenKeys).size(1);
  p.indices = indices.flat_rows();
  const Argument counts = call.vector("counts", args.counts, {DType::I32}, p.tokens);
  p.kv_lens = counts.data<int>();
  const int page = p.kv.page.value;
  const Table table(call, args.block_table, args.sequences, p.tokens, p.kv.blocks, page);
  p.pages = table.pages;
  p.index_limit = table.table ? table.keys : p.kv.blocks * page;
  if (!call.checks_indices()) return;

  const std::vector<int64_t> chosen = call.read_indices(indices), lengths = call.read_indices(counts);
  const auto each_page = [&](int token, auto visit) {
    const int64_t first = int64_t{token} * p.max_keys;
    for (int64_t i = first; i < first + (counts ? smaller<int64_t>(lengths[token], p.max_keys) : p.max_keys);
         ++i) {
      require_index(indices, i, chosen[i], -1, p.index_limit - 1);
      if (chosen[i] >= 0) visit(chosen[i] / page);
    }
  };
  for (int token = 0; token < p.tokens; ++token) each_page(token, [](int64_t /*page*/) {});
  table.check(call, p.tokens, p.kv.blocks, each_page);
}

}  // namespace
}  // namespace ops

TENON_DEFINE(write_index_cache, WriteIndexCacheArgs) {
  const Argument k = call.input("k", args.k).type({DType::BF16, DType::F16}).shape({kAny, kIndexSize});
  const ScaledRows cache = index_cache(call, call.output("cache", args.cache), args.shuffled);
  ScaledWriteProblem p = scaled_write(call, k, cache, args.slots);
  p.least_scale = kLeast / p.largest_code;
  call.run(p, p.tokens > 0);
}

TENON_DEFINE(write_scaled_mla_cache, WriteScaledMlaCacheArgs) {
  const Argument latent =
      call.input("kv_latent", args.kv_latent).type({DType::BF16}).shape({kAny, kMaxLatent});
  const ScaledRows cache = scaled_latent_cache(call, call.output("cache", args.cache));
  ScaledWriteProblem p = scaled_write(call, latent, cache, args.slots);
  p.rope = call.input("k_rope", args.k_rope).type({DType::BF16}).shape_of(latent, kMaxRope).flat_rows();
  p.least_scale = kLeast;
  call.run(p, p.tokens > 0);
}

TENON_DEFINE(index_logits, IndexLogitsArgs) {
  const Argument out = call.output("out", args.out).type({DType::F32}).shape({kAny, kAny});
  IndexLogitsProblem p = logits_problem(call, args.scores, out.size(1));
  p.out = out.shape({p.tokens, kAny}).flat_rows();
  call.run(p, p.tokens > 0 && p.ranges.limit > 0);
}

TENON_DEFINE(top_keys, TopKeysArgs) {
  const Argument logits = call.input("logits", args.logits).type({DType::F32}).shape({kAny, kAny});
  logits.size_in(0, 0, kMaxLength).size_in(1, 0, kMaxLength);
  TopKeysProblem p = top_problem(call, args.out, logits.size(0));
  p.logits = logits.flat_rows();
  p.ranges = Ranges(call, args.starts, args.ends, p.tokens, logits.size(1)).ranges;
  call.run(p, p.tokens > 0 && p.k > 0);
}

TENON_DEFINE(select_keys, SelectKeysArgs) {
  const IndexLogitsProblem logits = logits_problem(call, args.scores, kMaxLength);
  const TopKeysProblem top = top_problem(call, args.out, logits.tokens);
  const SelectKeysProblem whole;
  const LogitsThenTop apart{logits, top};
  FusedCall(call, whole, apart).run(top.tokens > 0 && top.k > 0);
}

TENON_DEFINE(sparse_mla_attention, SparseMlaAttentionArgs) {
  const Argument q = call.input("q_latent", args.q_latent).type({DType::BF16, DType::F16});
  require_queries(call, q, kMaxLatent);
  const Argument rope =
      call.input("q_rope", args.q_rope).type({q.dtype()}).shape({q.size(0), q.size(1), kAny});
  SparseMlaProblem p;
  p.dtype = p.q_dtype = p.out_dtype = q.dtype();
  p.batch = p.tokens = q.size(0);
  p.max_queries = 1;
  p.heads = p.group = q.size(1);
  p.by_group = Divisor(p.group);
  p.q = q.rows();
  p.q_rope = rope.size_in(2, 0, kMaxRope).rows();
  p.rope_size = rope.size(2);
  p.out = call.output("out", args.out).type({p.dtype}).shape_of(q).rows();
  p.lse = lse_view(call.output("lse", args.lse, kOptional), p.heads, p.tokens);
  require_finite("scale", p.scale = args.scale);
  p.causal = false;

  const Argument cache = call.input("cache", args.cache);
  p.scaled = is_fp8(cache.dtype());
  if (p.scaled) {
    scaled_latent_cache(call, cache);
    q.type({DType::BF16}).shape({kAny, kAny, kMaxLatent});
    rope.shape_of(q, kMaxRope);
  } else {
    require_cache(cache.type({p.dtype}), q.size(2) + p.rope_size);
  }
  const CacheSide side{.data = cache.data(),
                       .block_stride = cache.stride(0),
                       .token_stride = cache.stride(1),
                       .head_size = q.size(2)};
  p.kv = {cache.dtype(), side, side, cache.size(0), 1, Divisor(cache.size(1))};
  add_chosen_keys(call, args, p);
  call.run(p, p.tokens > 0);
}

}  // namespace tenon
