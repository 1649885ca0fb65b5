// MLA over each token's own keys:  out = softmax(scale * q . row) row[:L]
//
// An item is some heads of a token. Its live rows are gathered into the thread's scratch, in the queries'
// type, and attention's kernels then read that as a cache of one page.
#include <atomic>

#include "core/kernel.h"
#include "core/workspace.h"
#include "cpu/attention/attention.h"
#include "cpu/common/parallel.h"
#include "ops/sparse/problem.h"

namespace tenon::cpu {
namespace {

using ops::SparseMlaProblem;

constexpr int kJobRows = kLatentPanels * kPanel;

int row_size(const SparseMlaProblem& p) { return p.latent_size() + p.rope_size; }

std::size_t thread_bytes(const SparseMlaProblem& p) {
  return tiled_scratch_bytes(true) + round_up(sizeof(uint16_t) * p.max_keys * row_size(p), kCacheLine);
}
int64_t items(const SparseMlaProblem& p) { return int64_t{p.tokens} * ceil_div(p.heads, kJobRows); }
int64_t threads(const SparseMlaProblem& p) {
  return smaller<int64_t>(smaller<int64_t>(thread_count(), items(p)),
                          ops::kWorkspaceCeiling / thread_bytes(p));
}

template <class Fp8>
void dequantize(uint16_t* target, const Fp8* row) {
  const auto* scales = reinterpret_cast<const float*>(row + ops::kRowScalesAt);
  for (int d = 0; d < ops::kMaxLatent; d += kLanes)
    store_bytes(target + d, encode(load(row + d) * scales[d / ops::kIndexSize], Bf16{}));
  std::memcpy(target + ops::kMaxLatent, row + ops::kRowRopeAt, 2 * ops::kMaxRope);
}

/// Returns how many rows there are.
template <class Stored>
int gather(const SparseMlaProblem& p, int token, uint16_t* rows) {
  const ops::Sequence s = p.sequence(token);
  const int* const table = p.pages.of(token);
  int count = 0;
  for (int key = 0; key < s.keys; ++key) {
    const int index = p.index_of(s, key);
    const auto* row = p.row<Stored>(index, p.block_of(table, index));
    if (!row) continue;
    uint16_t* const target = rows + count++ * row_size(p);
    if constexpr (sizeof(Stored) == 1) {
      dequantize(target, row);
    } else {
      std::memcpy(target, row, sizeof(Stored) * row_size(p));
    }
  }
  return count;
}

void attend_item(const SparseMlaProblem& p, int64_t item, char* scratch) {
  const int jobs = ceil_div(p.heads, kJobRows), token = static_cast<int>(item / jobs);
  auto* const rows = reinterpret_cast<uint16_t*>(scratch + tiled_scratch_bytes(true));
  int count = 0;
  const auto gather_as = [&]<class Stored>(Stored) { count = gather<Stored>(p, token, rows); };
  p.scaled ? with_fp8_type(p.kv.dtype, gather_as) : gather_as(uint16_t{});

  static constexpr int kOnlyBlock = 0;
  ops::MlaProblem gathered = static_cast<const ops::MlaProblem&>(p);
  const ops::CacheSide side{.data = rows, .token_stride = row_size(p), .head_size = p.latent_size()};
  gathered.kv = {p.dtype, side, side, 1, 1, ops::Divisor(larger(count, 1))};
  gathered.paged = true;
  gathered.block_table = &kOnlyBlock;
  AttentionProblem plain = static_cast<const AttentionProblem&>(gathered);
  plain.kv.k.head_size = row_size(p);

  const int first_row = static_cast<int>(item % jobs) * kJobRows;
  attend(plain,
         {.sequence = {0, token, 1, 0, count},
          .group = p.heads,
          .first_row = first_row,
          .rows = smaller(kJobRows, p.heads - first_row),
          .keys = {0, count},
          .latent = &gathered},
         scratch);
}

ops::Scratch scratch(const SparseMlaProblem& p, const ops::Launch& /*launch*/) {
  return {threads(p) * thread_bytes(p)};
}

void run_sparse(const SparseMlaProblem& p, const ops::Launch& launch) {
  std::atomic<int64_t> next = 0;
  parallel_queue(threads(p), [&](int64_t thread) {
    for (int64_t item = next++; item < items(p); item = next++)
      attend_item(p, item, static_cast<char*>(launch.workspace) + thread * thread_bytes(p));
  });
}

const ops::Entry<SparseMlaProblem> kEntry({.name = "cpu.sparse_mla",
                                           .scratch = scratch,
                                           .launch = run_sparse});

}  // namespace
}  // namespace tenon::cpu
