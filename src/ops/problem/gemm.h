#pragma once

#include "ops/problem/views.h"

namespace tenon::ops {

/// k may be 0, which leaves the bias. A shuffled weight is contiguous, with n % 16 == 0 and k % 8 == 0.
struct LinearProblem {
  DType dtype = DType::Other;
  DType out_dtype = DType::Other;
  DType bias_dtype = DType::Other;
  int m = 0, n = 0, k = 0;
  Rows out, x, weight;
  const void* bias = nullptr;
  bool shuffled = false;

  /// Weight (row, column) is at weight_row(row) + (column / 8) * weight_chunk_stride() + column % 8.
  TENON_INLINE int64_t weight_row(int row) const {
    return shuffled ? int64_t{row & ~15} * k + (row & 15) * 8 : weight.offset(row);
  }
  TENON_INLINE int weight_chunk_stride() const { return shuffled ? 128 : 8; }
  /// Whether x and the weight can be read 16 bytes at a time.
  bool aligned() const { return k > 0 && k % 8 == 0 && x.aligned(2) && weight.aligned(2); }
};

/// Here strides count bytes. The weight is indexed by (matrix, row); neither pointer need be aligned.
struct ShuffleProblem {
  void* out = nullptr;
  Rows weight;
  int64_t matrices = 0;
  int rows = 0;
  int row_chunks = 0;
  int block_rows = 0;
  int chunk_bytes = 0;
  bool interleave_halves = false;

  TENON_INLINE int64_t chunks() const { return matrices * rows * row_chunks; }
  /// Where the chunk that belongs at out + chunk * chunk_bytes comes from.
  TENON_INLINE const char* source(int64_t chunk) const {
    const int blocks = rows / block_rows;
    const int64_t column = chunk / block_rows;
    const int64_t flat_block = column / row_chunks;
    int64_t block = flat_block % blocks;
    if (interleave_halves) block = block / 2 + block % 2 * (blocks / 2);
    return weight.row<char>(flat_block / blocks, block * block_rows + chunk % block_rows) +
           column % row_chunks * chunk_bytes;
  }
};

}  // namespace tenon::ops
