// Joins any number of attention results by their log-sum-exps.
//
//   lse = ln sum_i exp lse_i;   out = sum_i exp(lse_i - lse) part_i
//
// A part is [tokens, heads, D]. A thread owns eight elements of a head, has eight parts in flight, and never
// reads one that is empty.
#include "gpu/common/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 8;

TENON_INLINE int packs(const ops::MergePartsProblem& p) { return larger(ceil_div(p.head_size, 8), 1); }

template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_parts_kernel(const ops::MergePartsProblem p, const bool aligned) {
  const int64_t item = block_index() * kThreads + thread_index();
  const int d = 8 * static_cast<int>(item % packs(p));
  const int64_t token = item / packs(p) / p.heads;
  const int head = static_cast<int>(item / packs(p) % p.heads);
  await_inputs();
  if (token >= p.tokens) return;

  float top = -INFINITY;
  for (int part = 0; part < p.parts; ++part) top = fmaxf(top, p.part_lse(part, token, head));
  float total = 0;
  Floats sum{};
  for (int first = 0; first < p.parts; first += kInFlight) {
    float weights[kInFlight];
    Raw<T> values[kInFlight];
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float lse = first + i < p.parts ? p.part_lse(first + i, token, head) : -INFINITY;
      weights[i] = lse == -INFINITY ? 0 : expf(lse - top);
      values[i] = load(p.first.row<T>(token, head) + (first + i) * p.part_stride + d,
                       lse == -INFINITY ? 0 : p.head_size - d, aligned);
    }
    TENON_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Floats part = to_floats<T>(values[i]);
      total += weights[i];
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) sum.v[e] += weights[i] * part.v[e];
    }
  }
  if (d == 0 && p.lse.data != nullptr) p.lse.at(token, head) = top + logf(total);
  store(p.out.row<T>(token, head) + d, from_floats<T>(scaled(sum, total == 0 ? 0 : 1 / total)),
        p.head_size - d, aligned);
}

}  // namespace

void merge_parts(const ops::MergePartsProblem& p, const ops::Launch& where) {
  with_float_type(p.dtype, [&]<class T>(T /*tag*/) {
    const bool aligned = p.head_size % 8 == 0 && p.part_stride % 8 == 0 && p.first.aligned(sizeof(T)) &&
                         p.out.aligned(sizeof(T));
    launch(merge_parts_kernel<T>, {ceil_div(int64_t{p.tokens} * p.heads * packs(p), kThreads), kThreads},
           where, p, aligned);
  });
}

}  // namespace tenon::gpu
