// What the entries of the GPU's attention kernels share.
//
// The streaming kernel reads the keys once for every 16 query rows of a KV head. The tiled ones read them
// once for every 128 queries of a query head, and never split a sequence. So one long sequence must not
// decide for the short ones beside it: a mixed kernel gives each to the kernel that suits it.
//
// Only the device knows the lengths, so a cost is that of the longest sequence allowed, for each of its keys.
// The unit is what the streaming kernel takes for one query.
#pragma once

#include "core/kernel.h"
#include "ops/attention/problem.h"

namespace tenon::ops {

/// The most queries of a sequence for which the streaming kernel beats the tiled ones, on an H100.
inline constexpr int kStreamQueries = 16;

inline double stream_cost(const AttentionProblem& p, const DeviceInfo& /*device*/, const Config& /*config*/) {
  return p.max_queries;
}

template <bool kWgmma>
double tiled_cost(const AttentionProblem& p, const DeviceInfo& /*device*/, const Config& /*config*/) {
  return (kStreamQueries + (kWgmma ? 0.25 : 0.5)) * ceil_div(p.max_queries, 128);
}

/// The short sequences are taken to hold half of the keys.
template <bool kWgmma>
double mixed_cost(const AttentionProblem& p, const DeviceInfo& device, const Config& config) {
  return smaller(stream_cost(p, device, config), tiled_cost<kWgmma>(p, device, config)) / 2;
}

/// The most queries whose heads fit one tile of the streaming kernel, 16 rows.
inline int decode_queries(const AttentionProblem& p) { return larger(16 / p.group, 1); }

inline Need tiled_needs(const AttentionProblem& p, const DeviceInfo& /*device*/) {
  const Cache& kv = p.kv;
  const int bytes = size_of(kv.dtype);
  if (is_fp8(p.out_dtype)) return "a 16-bit output";
  if (kv.k.token_scales || kv.v.token_scales) return "one scale for the whole cache";
  return unless(p.q.aligned(2) && p.out.aligned(2) && kv.k.packs_dims(bytes) && kv.v.packs_dims(bytes) &&
                    kv.k.row_major() && kv.v.row_major(),
                "heads that are contiguous and aligned to 8 elements");
}

/// Some sequences may have at most `few` queries, and others more.
inline Need mixed_needs(const AttentionProblem& p, int few) {
  const int64_t shortest = larger<int64_t>(p.tokens - int64_t{p.batch - 1} * p.max_queries, p.min_queries);
  return unless(p.cu_seqlens_q != nullptr && shortest <= few && few < p.max_queries,
                "a batch that may hold both short and long queries");
}

/// The decodes, the drafts and the prompts of a batch. The first two go apart because the streaming kernel
/// deals out its waves by its longest sequence.
template <const std::string_view& kTiled>
std::vector<Part<AttentionProblem>> parts_by_length(const AttentionProblem& p) {
  std::vector<Part<AttentionProblem>> parts;
  AttentionProblem part = p;
  for (const int most : {decode_queries(p), kStreamQueries, p.max_queries}) {
    part.max_queries = smaller(most, p.max_queries);
    if (part.min_queries > part.max_queries) continue;
    parts.push_back({part, part.max_queries <= kStreamQueries ? "gpu.attention_stream" : kTiled});
    part.min_queries = part.max_queries + 1;
  }
  return parts;
}

}  // namespace tenon::ops
