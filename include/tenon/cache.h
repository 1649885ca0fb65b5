// The paged KV cache. Slot s is token s % page of block s / page.
#pragma once

#include "tenon/context.h"

namespace tenon {

/// x is the number of elements in 16 bytes. The last dimension has stride 1; the others have any stride,
/// so vLLM's packed [blocks, heads, page, 2D] cache is Hnd with its two halves as k and v.
enum class CacheLayout : std::uint8_t {
  Nhd,       ///< k and v [blocks, page, heads, D]
  Hnd,       ///< k and v [blocks, heads, page, D]
  Classic,   ///< k [blocks, heads, D/x, page, x];  v [blocks, heads, D, page]
  Shuffled,  ///< k as Classic;  v [blocks, heads, page/x, D, x]
};

/// The value that a stored element stands for is element * scale.
struct KvCache {
  Tensor k;  ///< Of the activations' type, or fp8
  Tensor v;  ///< Of k's type
  CacheLayout layout = CacheLayout::Nhd;
  /// fp32; 1 if absent. One element scales the whole cache. [blocks, heads, page], with any strides, holds a
  /// scale for each token and head of an fp8 cache; writers then compute it, as max(amax, 1e-10) / fp8 max,
  /// or NaN if the head is not finite.
  Tensor k_scale;
  Tensor v_scale;  ///< Likewise
};

/// Stores token t at slots[t]. A slot that is negative or past the cache is skipped.
struct WriteCacheArgs {
  Tensor k;  ///< [T or more, heads, D]; bf16 or fp16; D <= 512
  Tensor v;  ///< [T or more, heads, Dv]
  KvCache cache;
  Tensor slots;  ///< [T]; int64
};
TENON_API Status write_cache(const WriteCacheArgs& args, const Context& context = {});

}  // namespace tenon
