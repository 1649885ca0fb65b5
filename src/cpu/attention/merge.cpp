// The merge of attention results over disjoint sets of keys:
//   lse = ln sum of exp(lse[i]);  out = sum of exp(lse[i] - lse) * part[i] / out_scale
// An item is one head of one token. Parts are added in order, in fp32, and an empty one is not read.
#include "core/kernel.h"
#include "cpu/common/convert.h"
#include "cpu/common/parallel.h"
#include "ops/attention/problem.h"

namespace tenon::cpu {
namespace {

using ops::MergeProblem;

template <class T>
void merge_row(const MergeProblem& p, int64_t token, int head) {
  const auto each_part = [&](const auto& body) {
    for (int part = 0; part < p.parts; ++part) {
      if (const float lse = p.part_lse(part, token, head); lse != -kInfinity) body(part, lse);
    }
  };
  float row_max = -kInfinity, sum = 0;
  each_part([&](int, float lse) { row_max = larger(row_max, lse); });
  each_part([&](int, float lse) { sum += __builtin_expf(lse - row_max); });

  constexpr int kPiece = 512;
  for (int64_t first = 0; first < p.head_size; first += kPiece) {
    const int count = static_cast<int>(smaller<int64_t>(kPiece, p.head_size - first));
    alignas(kCacheLine) float row[kPiece], total[kPiece];
    for (int i = 0; i < count; i += kLanes) store(total + i, Floats{});
    each_part([&](int part, float lse) {
      const float weight = __builtin_expf(lse - row_max);
      read_row(row, p.part_row<T>(part, token, head) + first, p.dtype, count);
      for (int i = 0; i < count; i += kLanes) store(total + i, load(total + i) + load(row + i) * weight);
    });
    write_row(element(p.out.data, p.out_dtype, p.out.offset(token, head) + first), p.out_dtype, total, count,
              sum == 0 ? 0 : 1 / (sum * (p.out_scale ? *p.out_scale : 1)));
  }
  if (p.lse.data) p.lse.at(token, head) = row_max + __builtin_logf(sum);
}

template <class Problem>
void run_merge(const Problem& p, const ops::Launch& /*launch*/) {
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(int64_t{p.tokens} * p.heads, int64_t{p.parts} * p.head_size,
                 [&](int64_t item) { merge_row<T>(p, item / p.heads, static_cast<int>(item % p.heads)); });
  });
}

const ops::Entry<MergeProblem> kEntry({.name = "cpu.merge", .launch = run_merge});
const ops::Entry<ops::MergePartsProblem> kPartsEntry({.name = "cpu.merge_parts", .launch = run_merge});

}  // namespace
}  // namespace tenon::cpu
