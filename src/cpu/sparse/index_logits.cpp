// The indexer's logits:  logit[t, i] = scale_i * sum_j weight[t, j] * max(0, q[t, j] . key_i)
//
// An item is a span of a token's keys. Its queries are widened and transposed once, so that the lanes of a
// vector are heads, and each element of a few keys is broadcast to them.
#include "core/kernel.h"
#include "cpu/common/convert.h"
#include "cpu/common/parallel.h"
#include "ops/sparse/problem.h"

namespace tenon::cpu {
namespace {

using ops::IndexLogitsProblem;
using ops::kIndexSize;
using ops::kMaxIndexHeads;

constexpr int kKeys = kLanes == 16 ? 8 : 4, kVectors = 2;  ///< The tile of sums in registers
constexpr int kLeastSpan = 512, kWantedItems = 64;

struct Queries {
  alignas(kCacheLine) float q[kIndexSize][kMaxIndexHeads] = {};
  alignas(kCacheLine) float weights[kMaxIndexHeads] = {};

  Queries(const IndexLogitsProblem& p, int token) {
    for (int head = 0; head < p.heads; ++head) {
      alignas(kCacheLine) float row[kIndexSize];
      read_row(row, p.q.row<char>(token, head), p.keys.dtype, kIndexSize);
      for (int d = 0; d < kIndexSize; ++d) q[d][head] = row[d];
      weights[head] = p.weights.row<float>(token)[head];
    }
  }

  /// Adds each head's term to a lane of its key's total.
  void score(const float (&keys)[kKeys][kIndexSize], int heads, Floats (&totals)[kKeys]) const {
    for (int head = 0; head < heads; head += kVectors * kLanes) {
      Floats sums[kKeys][kVectors] = {};
      for (int d = 0; d < kIndexSize; ++d) {
        TENON_UNROLL
        for (int i = 0; i < kKeys * kVectors; ++i) {
          Floats& sum = sums[i / kVectors][i % kVectors];
          sum = fma(splat(keys[i / kVectors][d]), load(q[d] + head + i % kVectors * kLanes), sum);
        }
      }
      TENON_UNROLL
      for (int i = 0; i < kKeys * kVectors; ++i) {
        totals[i / kVectors] = fma(max(Floats{}, sums[i / kVectors][i % kVectors]),
                                   load(weights + head + i % kVectors * kLanes), totals[i / kVectors]);
      }
    }
  }
};

template <class Fp8>
void score_span(const IndexLogitsProblem& p, int token, int begin, int end) {
  const Queries queries(p, token);
  const int* const table = p.pages.of(token);
  for (int first = begin; first < end; first += kKeys) {
    alignas(kCacheLine) float keys[kKeys][kIndexSize];
    float scales[kKeys];
    for (int i = 0; i < kKeys; ++i) {
      const ops::KeyPlace place = p.place(table, smaller(first + i, end - 1));
      const auto* codes = reinterpret_cast<const Fp8*>(p.keys.row(place));
      for (int d = 0; d < kIndexSize; d += kLanes)
        store(keys[i] + d, load(codes + d / 16 * p.keys.chunk_stride() + d % 16));
      scales[i] = *p.keys.scale(place);
    }
    Floats totals[kKeys] = {};
    queries.score(keys, p.heads, totals);
    for (int i = 0; i < smaller(kKeys, end - first); ++i)
      p.out.row<float>(token)[first + i] = scales[i] * sum_lanes(totals[i]);
  }
}

void run_logits(const IndexLogitsProblem& p, const ops::Launch& /*launch*/) {
  const int spans = ceil_div(kWantedItems, p.tokens);
  with_fp8_type(p.keys.dtype, [&]<class Fp8>(Fp8) {
    parallel_queue(int64_t{p.tokens} * spans, [&](int64_t item) {
      const auto token = static_cast<int>(item / spans);
      const auto [begin, end] = p.scored(token);
      const int span = larger(ceil_div(end - begin, spans), kLeastSpan);
      const int first = begin + static_cast<int>(item % spans) * span;
      if (first < end) score_span<Fp8>(p, token, first, smaller(first + span, end));
    });
  });
}

const ops::Entry<IndexLogitsProblem> kEntry({.name = "cpu.index_logits", .launch = run_logits});

}  // namespace
}  // namespace tenon::cpu
