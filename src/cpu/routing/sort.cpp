// The list of pairs for each expert, each as column << 24 | token, padded to whole blocks (sort.h has the
// schedule). Placing a pair is one dependent increment, so nothing here is vector code.
#include "cpu/routing/sort.h"

#include <algorithm>
#include <utility>

#include "core/kernel.h"
#include "ops/routing/problem.h"

namespace tenon::cpu {
namespace {

void run_sort(const ops::SortProblem& p, const ops::Launch& /*launch*/) {
  const ops::Choices& c = p.choices;
  ExpertSort sort(c, p.block);
  sort.place([&](int token, int column, int place) {
    if (place < 0) return;
    p.pairs[place] = column << ops::kTokenBits | token;
    p.pair_weights[place] = c.weight(token, column);
  });
  for (int expert = 0; expert < c.local_experts; ++expert) {
    const int begin = sort.start(expert), used = begin + sort.count(expert), end = sort.start(expert + 1);
    std::fill(p.pairs + used, p.pairs + end, c.top_k << ops::kTokenBits | c.tokens);
    std::fill(p.pair_weights + used, p.pair_weights + end, 0.0F);
    std::fill(p.block_experts + begin / p.block, p.block_experts + end / p.block, expert);
  }
  p.totals[0] = sort.start(c.local_experts);
  p.totals[1] = c.live();
}

const ops::Entry<ops::SortProblem> kEntry({.name = "cpu.sort_experts", .launch = run_sort});

}  // namespace

ExpertSort::ExpertSort(const ops::Choices& choices, int block)
    : choices_(choices),
      live_(choices.live()),
      shares_(ops::clamped(live_ * choices.top_k / kLeastSharePairs, 1,
                           ops::smaller(kMostShares, kCounters / ops::larger(choices.local_experts, 1)))) {
  for (int id = 0, kept = 0; id < choices.experts; ++id) {
    const bool local = kept < choices.local_experts && (!choices.expert_mask || choices.expert_mask[id] != 0);
    local_[id] = local ? kept++ : -1;
  }
  std::fill(counters(0), counters(shares_), 0);
  each_pair([](int* count, int, int) {
    if (count) ++*count;
  });
  starts_[0] = 0;
  for (int expert = 0; expert < choices.local_experts; ++expert) {
    int end = starts_[expert];
    for (int share = 0; share < shares_; ++share) end += std::exchange(counters(share)[expert], end);
    counts_[expert] = end - starts_[expert];
    starts_[expert + 1] = starts_[expert] + ops::ceil_div(counts_[expert], block) * block;
  }
}

}  // namespace tenon::cpu
