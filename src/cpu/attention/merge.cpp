// The merge of two attention results (merge.h has the formula). An item is one head of one token.
#include "cpu/attention/merge.h"

#include "cpu/common/parallel.h"
#include "cpu/kernels.h"

namespace tenon::cpu {

void run_merge(const ops::MergeProblem& p) {
  parallel_for(int64_t{p.tokens} * p.heads, 2 * int64_t{p.head_size}, [&](int64_t item) {
    const int64_t token = item / p.heads;
    const auto head = static_cast<int>(item % p.heads);
    const RowMerge merge{.out = element(p.out.data, p.out_dtype, p.out.offset(token, head)),
                         .out_dtype = p.out_dtype,
                         .dtype = p.dtype,
                         .size = p.head_size,
                         .parts = 2,
                         .out_scale = p.out_scale ? *p.out_scale : 1};
    const float lses[] = {token < p.tokens_with_a ? p.lse_a.at(token, head) : -kInfinity,
                          p.lse_b.at(token, head)};
    const float lse = merge.run([&](int part) { return lses[part]; },
                                [&](int part) {
                                  const ops::Rows& rows = part == 0 ? p.a : p.b;
                                  return element(rows.data, p.dtype, rows.offset(token, head));
                                });
    if (p.lse.data) p.lse.at(token, head) = lse;
  });
}

}  // namespace tenon::cpu
