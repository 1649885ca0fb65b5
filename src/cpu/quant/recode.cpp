// Load-time rewrites of bytes (RecodeProblem::byte is the formula). An item is a piece of the output.
#include "cpu/common/parallel.h"
#include "cpu/kernels.h"

namespace tenon::cpu {

void run_recode(const ops::RecodeProblem& problem) {
  constexpr int64_t kPiece = 4096;
  parallel_for(ops::ceil_div(problem.size, kPiece), kPiece, [&](int64_t item) {
    const ops::RecodeProblem p = problem;  // A copy, which the stores cannot alias
    const int64_t end = ops::smaller((item + 1) * kPiece, p.size);
    for (int64_t i = item * kPiece; i < end; ++i) p.out[i] = p.byte(i);
  });
}

}  // namespace tenon::cpu
