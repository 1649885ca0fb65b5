// Load-time rewrites of bytes (RecodeProblem::byte is the formula). An item is a piece of the output.
#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "ops/quant/problem.h"

namespace tenon::cpu {
namespace {

void run_recode(const ops::RecodeProblem& problem, const ops::Launch& /*launch*/) {
  constexpr int64_t kPiece = 4096;
  parallel_for(ops::ceil_div(problem.size, kPiece), kPiece, [&](int64_t item) {
    const ops::RecodeProblem p = problem;  // A copy, which the stores cannot alias
    const int64_t end = ops::smaller((item + 1) * kPiece, p.size);
    for (int64_t i = item * kPiece; i < end; ++i) p.out[i] = p.byte(i);
  });
}

const ops::Entry<ops::RecodeProblem> kEntry({.name = "cpu.recode", .launch = run_recode});

}  // namespace
}  // namespace tenon::cpu
