// Validates a KV cache and reduces its layout to strides, for the writers and for attention.
#pragma once

#include "core/call.h"
#include "ops/cache/problem.h"
#include "tenon/cache.h"

namespace tenon::ops {

/// What the other arguments say that the cache must hold. kAny leaves a size to the cache.
struct CacheNeeds {
  DType activations = DType::Other;
  int64_t heads = kAny;
  int64_t k_head_size = kAny;
  int64_t v_head_size = kAny;
  bool written = false;
};

Cache paged_cache(Call& call, const KvCache& given, const CacheNeeds& needs);
/// For k and v of shape [tokens, heads, D].
Cache packed_keys(Call& call, const KvCache& given, const CacheNeeds& needs);

}  // namespace tenon::ops
