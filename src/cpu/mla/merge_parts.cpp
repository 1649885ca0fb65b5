// The merge of any number of attention results (merge.h has the formula). The parts are [P, T, H, D] and
// their LSEs [P, H, T]. An item is one head of one token.
#include "cpu/attention/merge.h"
#include "cpu/common/parallel.h"
#include "cpu/kernels.h"

namespace tenon::cpu {

void run_merge_parts(const ops::MergePartsProblem& p) {
  parallel_for(int64_t{p.tokens} * p.heads, int64_t{p.parts} * p.head_size, [&](int64_t item) {
    const int64_t token = item / p.heads;
    const auto head = static_cast<int>(item % p.heads);
    const RowMerge merge{.out = element(p.out.data, p.dtype, p.out.offset(token, head)),
                         .out_dtype = p.dtype,
                         .dtype = p.dtype,
                         .size = p.head_size,
                         .parts = p.parts};
    const float lse =
        merge.run([&](int part) { return p.part_lse(part, token, head); },
                  [&](int part) {
                    return element(p.first.data, p.dtype, p.first.offset(token, head) + part * p.part_stride);
                  });
    if (p.lse.data) p.lse.at(token, head) = lse;
  });
}

}  // namespace tenon::cpu
