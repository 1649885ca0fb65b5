// The rows of MLA's cache and queries, where R rounds to the inputs' precision:
//   row = [latent | R(rotated rope)] * (1 / scale)
// with the parts at latent_begin and rope_begin. An item is a token, whose key and query heads share one
// rotation. Each step is that of rope.cpp or quantize.cpp, so the bytes are those of the separate operators.
#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "cpu/common/prefetch.h"
#include "cpu/rope/rope.h"
#include "ops/mla/problem.h"

namespace tenon::cpu {
namespace {

constexpr int64_t kAhead = 2048;  ///< In bytes. Rows usually follow one another.

template <class T>
void prepare_token(const ops::MlaPrepareProblem& p, int token) {
  const RopeProblem& rope = p.rope;
  const int slot = rope.slot(token);
  const bool has_query = token < p.query_tokens && (slot >= 0 || p.all_queries);
  if (slot < 0 && !has_query) return;

  const Rotation rotation(rope, token);
  Head buffer;
  const auto write = [&](void* row, DType type, const float* scale, const T* latent, const T* rope_part) {
    const float factor = scale ? 1 / *scale : 1;
    const auto convert = [&]<class Stored>(Stored) {
      auto* target = static_cast<Stored*>(row) + p.latent_begin;
      constexpr int kStep = std::is_same_v<Stored, T> ? 2 * kLanes : kLanes;
      for (int i = 0, size = p.latent_size; i < size; i += kStep) {
        prefetch(latent + i, kAhead);
        prefetch(target + i, kAhead);
        if constexpr (std::is_same_v<Stored, T>) {
          store_bytes(target + i, load_bytes<Bits>(latent + i, 2 * (size - i)), 2 * (size - i));
        } else {
          store(target + i, load(latent + i, size - i) * factor, size - i);
        }
      }
    };
    type == rope.dtype ? convert(T{}) : with_fp8_type(type, convert);
    prefetch(rope_part, kAhead);
    float* x = buffer.values;
    read_row(x, rope_part, rope.dtype, rope.head_size);
    rotation.apply(x + rope.rotary_begin);
    for (int i = 0; i < rope.head_size; i += kLanes) store(x + i, held<T>(load(x + i)));
    write_row(element(row, type, p.rope_begin), type, x, rope.head_size, factor);
  };

  if (slot >= 0) {
    const ops::Cache& cache = rope.cache;
    const int block = cache.page.divide(slot);
    write(element(cache.k.data, cache.dtype, cache.k.offset(block, 0, slot - block * cache.page.value)),
          cache.dtype, cache.k.scale, p.kv_latent.row<T>(token), rope.k.row<T>(token));
  }
  for (int head = 0; has_query && head < rope.q_heads; ++head) {
    write(element(p.q_out.data, p.q_out_dtype, p.q_out.offset(token, head)), p.q_out_dtype, p.q_scale,
          p.q_latent.row<T>(token, head), rope.q.row<T>(token, head));
  }
}

void run_mla_prepare(const ops::MlaPrepareProblem& p, const ops::Launch& /*launch*/) {
  const int64_t row_size = p.latent_size + p.rope.head_size;
  with_16_bit_type(p.rope.dtype, [&]<class T>(T) {
    // Two loops, since a token with a query costs many times as much as one without.
    parallel_for(p.query_tokens, (p.rope.q_heads + 1) * row_size,
                 [&](int64_t token) { prepare_token<T>(p, static_cast<int>(token)); });
    parallel_for(p.rope.tokens - p.query_tokens, row_size,
                 [&](int64_t token) { prepare_token<T>(p, p.query_tokens + static_cast<int>(token)); });
  });
}

const ops::Entry<ops::MlaPrepareProblem> kEntry({.name = "cpu.mla_prepare", .launch = run_mla_prepare});

}  // namespace
}  // namespace tenon::cpu
