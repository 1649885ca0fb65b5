// The norms of norm.h. An item is a row.
#include "cpu/norm/norm.h"

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "ops/norm/problem.h"

namespace tenon::cpu {

void run_norm(const ops::NormProblem& p, const ops::Launch& /*launch*/) {
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.rows, p.width,
                 [&](int64_t row) { RowNorm<T>(p, row).pass(0, p.width, true, [](int64_t, Floats) {}); });
  });
}

const ops::Entry<ops::NormProblem> kEntry({.name = "cpu.norm", .launch = run_norm});

}  // namespace tenon::cpu
