// The weight shuffle: a copy of chunks, in the order of the output (ShuffleProblem::source is the formula).
// An item is one block of rows, in which the source moves by plain strides.
#include <cstring>

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "ops/gemm/problem.h"

namespace tenon::cpu {
namespace {

void run_shuffle(const ops::ShuffleProblem& p, const ops::Launch& /*launch*/) {
  const int64_t block_chunks = int64_t{p.block_rows} * p.row_chunks;
  const int64_t block_bytes = block_chunks * p.chunk_bytes;
  parallel_for(p.chunks() / block_chunks, block_bytes, [&](int64_t block) {
    const char* source = p.source(block * block_chunks);
    char* out = static_cast<char*>(p.out) + block * block_bytes;
    for (int64_t column = 0; column < p.row_chunks; ++column) {
      for (int row = 0; row < p.block_rows; ++row, out += p.chunk_bytes) {
        std::memcpy(out, source + row * p.weight.inner_stride + column * p.chunk_bytes, p.chunk_bytes);
      }
    }
  });
}

const ops::Entry<ops::ShuffleProblem> kEntry({.name = "cpu.shuffle", .launch = run_shuffle});

}  // namespace
}  // namespace tenon::cpu
