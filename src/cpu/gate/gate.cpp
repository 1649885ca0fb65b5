// Gated rows:  out = x * f(gate), where x may first pass through an RMSNorm. An item is a row.
#include "cpu/gate/gate.h"

#include "core/kernel.h"
#include "cpu/common/parallel.h"

namespace tenon::cpu {
namespace {

void run_gate(const ops::GateProblem& p, const ops::Launch& /*launch*/) {
  with_float_type(p.dtype, [&]<class T>(T) {
    parallel_for(p.rows, 2 * int64_t{p.width}, [&](int64_t row) {
      const auto of = [&](const ops::Rows& rows) {
        return rows.row<T>(row / p.inner_rows, row % p.inner_rows);
      };
      gate_row(p, of(p.out), of(p.x), of(p.gate), p.width);
    });
  });
}

const ops::Entry<ops::GateProblem> kEntry({.name = "cpu.gate", .launch = run_gate});

}  // namespace
}  // namespace tenon::cpu
