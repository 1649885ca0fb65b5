#include "ops/cache/validate.h"

#include <bit>
#include <climits>

namespace tenon::ops {
namespace {

void check_types(const Call& call, const Argument& k, const Argument& v, DType activations) {
  k.type({activations, DType::E4M3FN, DType::E4M3FNUZ});
  v.type({k.dtype()});
  call.require_native_fp8(k);
}

/// Which dimension of a tensor steps over each axis of the cache.
struct Axes {
  int head = 0;
  int token = 0;
  int dim = -1;  ///< -1: the last, which is dense
};

CacheSide side(const Argument& tensor, Axes axes, int64_t head_size) {
  tensor.dense_rows();
  if (head_size < 1 || head_size > kMaxHeadSize) tensor.reject_shape("a head size from 1 to 512");
  CacheSide side;
  side.data = tensor.data();
  side.block_stride = axes.token == 0 ? 0 : tensor.stride(0);
  side.head_stride = tensor.stride(axes.head);
  side.token_stride = tensor.stride(axes.token);
  side.dim_stride = axes.dim < 0 ? 1 : tensor.stride(axes.dim);
  side.head_size = static_cast<int>(head_size);
  return side;
}

/// Blocks, heads and tokens in a page.
using Slots = std::initializer_list<int64_t>;

void attach_scale(Call& call, const char* name, const Tensor& tensor, DType dtype, Slots slots, bool written,
                  CacheSide& side) {
  side.token_scales = tensor.rank == 3 && is_fp8(dtype);
  const Argument scale =
      written && side.token_scales ? call.output(name, tensor) : call.input(name, tensor, kOptional);
  side.scale = scale.type({DType::F32}).data<float>();
  if (!side.token_scales) {
    if (scale && scale.elements() != 1) scale.reject_shape("one element, or [blocks, heads, page] for fp8");
    return;
  }
  scale.shape(slots);
  side.scale_block_stride = scale.stride(0);
  side.scale_head_stride = scale.stride(1);
  side.scale_token_stride = scale.stride(2);
}

void attach_scales(Call& call, const KvCache& given, Slots slots, bool written, Cache& cache) {
  attach_scale(call, "k_scale", given.k_scale, cache.dtype, slots, written, cache.k);
  attach_scale(call, "v_scale", given.v_scale, cache.dtype, slots, written, cache.v);
}

}  // namespace

Cache paged_cache(Call& call, const KvCache& given, const CacheNeeds& needs) {
  const auto declare = [&](const char* name, const Tensor& tensor) {
    return needs.written ? call.output(name, tensor) : call.input(name, tensor);
  };
  const Argument k = declare("cache.k", given.k);
  const Argument v = declare("cache.v", given.v);
  check_types(call, k, v, needs.activations);
  require_enum("cache.layout", given.layout, CacheLayout::Shuffled);

  Cache cache;
  int page = 0;
  if (given.layout == CacheLayout::Nhd || given.layout == CacheLayout::Hnd) {
    const bool nhd = given.layout == CacheLayout::Nhd;
    const Axes axes = nhd ? Axes{2, 1} : Axes{1, 2};
    k.shape({kAny, nhd ? kAny : needs.heads, nhd ? needs.heads : kAny, needs.k_head_size});
    v.shape({k.size(0), k.size(1), k.size(2), needs.v_head_size});
    cache.heads = k.size(axes.head);
    page = k.size(axes.token);
    cache.k = side(k, axes, k.size(3));
    cache.v = side(v, axes, v.size(3));
  } else {
    const int x = 16 / size_of(k.dtype());
    const int shift = std::countr_zero(static_cast<unsigned>(x));
    if (needs.k_head_size % x != 0) {
      k.reject_shape("a head size that is a multiple of " + std::to_string(x) + " in this layout");
    }
    k.shape({kAny, needs.heads, needs.k_head_size / x, kAny, x});
    cache.heads = k.size(1);
    page = k.size(3);
    cache.k = side(k, {1, 3, 2}, needs.k_head_size);
    cache.k.dim_shift = shift;
    if (given.layout == CacheLayout::Classic) {
      v.shape({k.size(0), cache.heads, needs.v_head_size, page});
      cache.v = side(v, {1, 3, 2}, v.size(2));
    } else {
      if (page % x != 0)
        k.reject_shape("a page that is a multiple of " + std::to_string(x) + " in this layout");
      v.shape({k.size(0), cache.heads, page / x, needs.v_head_size, x});
      cache.v = side(v, {1, 2, 3}, v.size(3));
      cache.v.token_shift = shift;
    }
  }
  cache.dtype = k.dtype();
  cache.blocks = k.size(0);
  if (page < 1 || page > kMaxLength) k.reject_shape("a page of 1 to 2^29 tokens");
  if (int64_t{cache.blocks} * page > INT_MAX) k.reject_shape("fewer than 2^31 slots");
  cache.page = Divisor(page);
  attach_scales(call, given, {cache.blocks, cache.heads, page}, needs.written, cache);
  return cache;
}

Cache packed_keys(Call& call, const KvCache& given, const CacheNeeds& needs) {
  const Argument k = call.input("k", given.k).shape({kAny, needs.heads, needs.k_head_size});
  const Argument v = call.input("v", given.v).shape({k.size(0), k.size(1), needs.v_head_size});
  check_types(call, k, v, needs.activations);
  if (given.layout != CacheLayout::Nhd) reject("cache.layout", "is a paged one", "nhd without a block table");

  Cache cache;
  cache.dtype = k.dtype();
  cache.k = side(k, {1, 0}, k.size(2));
  cache.v = side(v, {1, 0}, v.size(2));
  cache.blocks = k.size_in(0, 0, kMaxLength).size(0) > 0 ? 1 : 0;
  cache.heads = k.size(1);
  cache.page = Divisor(larger(k.size(0), 1));
  attach_scales(call, given, {1, cache.heads, k.size(0)}, false, cache);
  return cache;
}

}  // namespace tenon::ops
