// RoPE and cache writes: norm, rotation and store of each head (RopeProblem says which steps a tensor takes).
//
// An item is a token. A head is held in fp32 on the stack from its load to its stores, so an output may be
// its input.
#include "cpu/rope/rope.h"

#include "core/kernel.h"
#include "cpu/common/amax.h"
#include "cpu/common/parallel.h"
#include "ops/quant/problem.h"
#include "ops/rope/problem.h"

namespace tenon::cpu {
namespace {

/// Sums in the order of norm.cpp, so that the fused operator gives the bits of the separate ones.
template <class T>
void normalise(float* x, const T* weight, int size, float eps) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(size) + eps);
  for (int i = 0; i < size; i += kLanes) {
    store(x + i, held<T>(load(x + i) * factor * load(weight + i, size - i)));
  }
}

template <class Element>
void scatter(Element* target, const ops::CacheSide& side, const void* row) {
  for (int d = 0; d < side.head_size; ++d) {
    std::memcpy(target + side.dim_offset(d), static_cast<const Element*>(row) + d, sizeof(Element));
  }
}

void write_cache(const ops::Cache& cache, const ops::CacheSide& side, int slot, int head, const float* x) {
  const int block = cache.page.divide(slot), token = slot - block * cache.page.value;
  if (side.token_scales) {
    const float amax = Amax().add(x, side.head_size).value();
    *side.scale_at(block, head, token) = ops::scale_for(amax, cache.dtype, ScaleRule::Exact).value;
  }
  const float factor = side.scale ? 1 / *side.scale_at(block, head, token) : 1;
  void* target = element(side.data, cache.dtype, side.offset(block, head, token));
  if (side.row_major()) return write_row(target, cache.dtype, x, side.head_size, factor);

  uint16_t row[ops::kMaxHeadSize];
  write_row(row, cache.dtype, x, side.head_size, factor);
  if (ops::is_fp8(cache.dtype)) {
    scatter(static_cast<uint8_t*>(target), side, row);
  } else {
    scatter(static_cast<uint16_t*>(target), side, row);
  }
}

template <class T>
void process_token(const RopeProblem& p, int token) {
  const int slot = p.slots ? p.slot(token) : -1;
  const Rotation rotation(p, token);
  Head buffer;
  float* x = buffer.values;
  const auto prepare = [&](const T* source, const void* norm_weight) {
    read_row(x, source, p.dtype, p.head_size);
    if (norm_weight) normalise(x, static_cast<const T*>(norm_weight), p.head_size, p.norm_eps);
    rotation.apply(x + p.rotary_begin);
  };

  for (int head = 0; head < p.q_heads; ++head) {
    prepare(p.q.row<T>(token, head), p.q_norm_weight);
    write_row(p.q_out.row<T>(token, head), p.dtype, x, p.head_size);
    if (p.zeros.data) std::memset(p.zeros.row<T>(token, head), 0, sizeof(T) * p.head_size);
  }
  if (p.caches && slot < 0) return;
  for (int head = 0; head < p.k_heads; ++head) {
    prepare(p.k.row<T>(token, head), p.k_norm_weight);
    if (p.k_out.data) write_row(p.k_out.row<T>(token, head), p.dtype, x, p.head_size);
    if (!p.caches) continue;
    for (int i = 0; i < p.head_size; i += kLanes) store(x + i, held<T>(load(x + i)));
    write_cache(p.cache, p.cache.k, slot, head, x);
  }
  for (int head = 0; head < p.v_heads; ++head) {
    read_row(x, p.v.row<T>(token, head), p.dtype, p.cache.v.head_size);
    write_cache(p.cache, p.cache.v, slot, head, x);
  }
}

void run_rope(const RopeProblem& p, const ops::Launch& /*launch*/) {
  const int64_t token_elements = (int64_t{p.q_heads} + p.k_heads + p.v_heads) * p.head_size;
  with_16_bit_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.tokens, token_elements,
                 [&](int64_t token) { process_token<T>(p, static_cast<int>(token)); });
  });
}

const ops::Entry<ops::RopeProblem> kEntry({.name = "cpu.rope", .launch = run_rope});

}  // namespace
}  // namespace tenon::cpu
