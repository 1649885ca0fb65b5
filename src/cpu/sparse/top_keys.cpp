// The places of a row's k largest logits, in rising order. An item is a row.
//
// A radix select finds the k-th largest rank, a digit in each pass. A last pass lists what lies above it, and
// as many of its equals as are still needed.
#include <algorithm>

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "ops/sparse/problem.h"

namespace tenon::cpu {
namespace {

using ops::TopKeysProblem;
using std::uint32_t;

constexpr int kBits = 11;

void select_row(const TopKeysProblem& p, int token) {
  const auto [begin, end] = p.ranges.of(token);
  const std::span logits(p.logits.row<float>(token) + begin, end - begin);
  uint32_t threshold = 0, known = 0;  // The bits of it that have been found
  int needed = p.k;                   // Among the ranks that have those bits
  for (int shift = 2 * kBits; shift >= 0 && end - begin > p.k; shift -= kBits) {
    int counts[1 << kBits] = {};
    for (const float logit : logits) {
      const uint32_t rank = TopKeysProblem::rank(logit);
      counts[(rank >> shift) % (1 << kBits)] += (rank & known) == threshold ? 1 : 0;
    }
    uint32_t digit = (1 << kBits) - 1;
    while (counts[digit] < needed) needed -= counts[digit--];
    threshold |= digit << shift;
    known = ~0U << shift;
  }
  int* const out = p.out.row<int>(token);
  int listed = 0;
  for (int i = 0; i < end - begin; ++i) {
    const uint32_t rank = TopKeysProblem::rank(logits[i]);
    if (rank > threshold || (rank == threshold && needed-- > 0)) out[listed++] = i;
  }
  std::fill(out + listed, out + p.k, -1);
}

void run_top(const TopKeysProblem& p, const ops::Launch& /*launch*/) {
  parallel_queue(p.tokens, [&](int64_t token) { select_row(p, static_cast<int>(token)); });
}

const ops::Entry<TopKeysProblem> kEntry({.name = "cpu.top_keys", .launch = run_top});

}  // namespace
}  // namespace tenon::cpu
