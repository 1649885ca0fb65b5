#pragma once

#include "core/views.h"

namespace tenon::ops {

inline constexpr int kMaxHeadSize = 512;

/// K or V in any layout. Element (block, head, token, d) is at offset(block, head, token) + dim_offset(d).
/// An axis that the layout splits in runs of x elements has shift = log2(x); any other has shift 0.
struct CacheSide {
  void* data = nullptr;
  int64_t block_stride = 0, head_stride = 0, token_stride = 0, dim_stride = 1;
  int token_shift = 0, dim_shift = 0;
  int head_size = 0;

  float* scale = nullptr;  ///< Null means 1. The strides below are 0 unless `token_scales`.
  int64_t scale_block_stride = 0, scale_head_stride = 0, scale_token_stride = 0;
  bool token_scales = false;

  TENON_INLINE int64_t offset(int64_t block, int head, int token) const {
    return block * block_stride + head * head_stride + (token >> token_shift) * token_stride +
           (token & ((1 << token_shift) - 1));
  }
  TENON_INLINE int64_t dim_offset(int d) const {
    return (d >> dim_shift) * dim_stride + (d & ((1 << dim_shift) - 1));
  }
  TENON_INLINE float* scale_at(int64_t block, int head, int token) const {
    return scale + block * scale_block_stride + head * scale_head_stride + token * scale_token_stride;
  }
  /// Whether a token's head is one contiguous row.
  TENON_INLINE bool row_major() const { return dim_shift == 0 && dim_stride == 1 && token_shift == 0; }
  /// Whether each run of 8 elements of a head is contiguous and aligned to its size.
  bool packs_dims(int element_bytes) const {
    return head_size % 8 == 0 && Rows{data, block_stride, head_stride}.aligned(element_bytes) &&
           token_stride % 8 == 0 && (row_major() || (dim_shift >= 3 && dim_stride % 8 == 0));
  }
  /// The same for each run of 8 tokens, at one element of the head.
  bool packs_tokens(int element_bytes, int page) const {
    return page % 8 == 0 && Rows{data, block_stride, head_stride}.aligned(element_bytes) && dim_shift == 0 &&
           dim_stride % 8 == 0 && (token_shift == 0 ? token_stride == 1 : token_stride % 8 == 0);
  }
};

/// Keys that are packed, not paged, are one block whose page holds them all.
struct Cache {
  DType dtype = DType::Other;
  CacheSide k, v;
  int blocks = 0;
  int heads = 0;
  Divisor page;
};

}  // namespace tenon::ops
