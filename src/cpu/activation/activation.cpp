// out = f(g, u), as in activation.h.
// An item is a piece of a row, so that a few wide rows still spread over the threads.
#include "cpu/activation/activation.h"

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "ops/activation/problem.h"

namespace tenon::cpu {
namespace {

constexpr int64_t kPiece = 4096;

template <class T>
void activate_piece(const ops::ActivationProblem& p, int64_t row, int64_t begin) {
  T* out = p.out.row<T>(row / p.inner_rows, row % p.inner_rows);
  const int64_t end = smaller<int64_t>(begin + kPiece, p.width);
  const int64_t next_out = to_next_row<T>(p.out, p.inner_rows);
  activate<T>(p, row, begin, end, [&](int64_t i, Floats y) __attribute__((always_inline)) {
    prefetch(out + i, next_out);
    store(out + i, y, end - i);
  });
}

void run_activation(const ops::ActivationProblem& p, const ops::Launch& /*launch*/) {
  const int64_t pieces = ceil_div<int64_t>(p.width, kPiece);
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.rows * pieces, 2 * int64_t{p.width} / pieces,
                 [&](int64_t item) { activate_piece<T>(p, item / pieces, item % pieces * kPiece); });
  });
}

const ops::Entry<ops::ActivationProblem> kEntry({.name = "cpu.activation", .launch = run_activation});

}  // namespace
}  // namespace tenon::cpu
