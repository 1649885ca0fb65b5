// Joins two attention results by their log-sum-exps.
//
//   lse = ln(exp lse_a + exp lse_b);   out = (exp(lse_a - lse) a + exp(lse_b - lse) b) / out_scale
//
// a, b and out are [tokens, heads, D]. Sixteen lanes own a head, and never read a side that is empty.
#include "gpu/common/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kTeam = 16;

template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const ops::MergeProblem p, const bool aligned) {
  await_inputs();
  const int64_t row = (block_index() * kThreads + thread_index()) / kTeam;
  const int64_t token = row / p.heads;
  const int head = static_cast<int>(row % p.heads);
  const auto read_lse = [&](const ops::Lse& lse, int tokens) {
    const float value = token < tokens ? lse.at(token, head) : -INFINITY;
    return value == INFINITY ? -INFINITY : value;
  };
  const float lse_a = read_lse(p.lse_a, p.tokens_with_a);
  const float lse_b = read_lse(p.lse_b, p.tokens);
  wave_sync();  // The output LSE may be one of those two.
  if (token >= p.tokens) return;

  const float top = fmaxf(lse_a, lse_b);
  const float weight_a = lse_a == -INFINITY ? 0 : expf(lse_a - top);
  const float weight_b = lse_b == -INFINITY ? 0 : expf(lse_b - top);
  const float total = weight_a + weight_b;
  const float scale = total == 0 ? 0 : 1 / (p.out_scale != nullptr ? total * *p.out_scale : total);
  const int member = thread_index() % kTeam;
  if (member == 0 && p.lse.data != nullptr) p.lse.at(token, head) = top + logf(total);

  for (int d = 8 * member; d < p.head_size; d += 8 * kTeam) {
    const int count = p.head_size - d;
    const Floats a = to_floats<T>(load(p.a.row<T>(token, head) + d, weight_a == 0 ? 0 : count, aligned));
    Floats sum = to_floats<T>(load(p.b.row<T>(token, head) + d, weight_b == 0 ? 0 : count, aligned));
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) sum.v[e] = weight_a * scale * a.v[e] + weight_b * scale * sum.v[e];
    if (ops::is_fp8(p.out_dtype)) {
      store(p.out.row<Fp8>(token, head) + d, from_floats<Fp8>(sum), count, aligned);
    } else {
      store(p.out.row<T>(token, head) + d, from_floats<T>(sum), count, aligned);
    }
  }
}

}  // namespace

void merge(const ops::MergeProblem& p, const ops::Launch& where) {
  with_float_type(p.dtype, [&]<class T>(T /*tag*/) {
    const bool aligned = p.head_size % 8 == 0 && p.a.aligned(sizeof(T)) && p.b.aligned(sizeof(T)) &&
                         p.out.aligned(size_of(p.out_dtype));
    launch(merge_kernel<T>, {ceil_div(int64_t{p.tokens} * p.heads, kThreads / kTeam), kThreads}, where, p,
           aligned);
  });
}

}  // namespace tenon::gpu
