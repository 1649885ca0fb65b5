// The choice of linear kernel, and the streaming one for 16-bit operands. Streaming, for a few tokens, is
// bound by memory: an item is 16 weight rows, read once while the next are prefetched.
#include "cpu/gemm/linear.h"

#include "core/kernel.h"
#include "cpu/common/parallel.h"
#include "ops/gemm/problem.h"

namespace tenon::cpu {
namespace {

constexpr int kPassTokens = kLanes == 16 ? 4 : 2;

bool quantised(const LinearProblem& p) { return size_of(p.dtype) == 1; }

/// The sums of kTokens tokens with kRows weight rows. Past the last row, the last is read again.
template <class T, bool kShuffled, int kTokens, int kRows>
void stream_pass(const LinearProblem& p, int first_token, int64_t first_row, float (*out)[kStreamBlock]) {
  const int64_t k = p.k, stride = p.weight.outer_stride;
  const T* x[kTokens];
  TENON_UNROLL
  for (int t = 0; t < kTokens; ++t) x[t] = p.x.row<T>(first_token + t);

  // Prefetches go through memory in order, whatever order the passes read it in: that doubles the bandwidth.
  // Only if the rows have gaps between them does each prefetch for the row a block below it.
  const bool dense = kShuffled || stride == k;
  const int64_t pace = dense ? 2 * kRows : 2;
  const int64_t ahead =
      2 * (p.stored_row(static_cast<int>(first_row)) + (kShuffled ? kStreamBlock : kRows)) * k +
      kPrefetchDistance;
  const T* weights[kRows];
  const void* upcoming[kRows];
  TENON_UNROLL
  for (int64_t r = 0; r < kRows; ++r) {
    weights[r] = static_cast<const T*>(p.weight.data) +
                 p.row_offset(static_cast<int>(smaller<int64_t>(first_row + r, p.n - 1)));
    upcoming[r] = dense ? beyond(p.weight.data, ahead + 2 * r * kRunLength)
                        : beyond(weights[r], 2 * stride * kStreamBlock);
  }

  Floats sums[kTokens][kRows] = {};
  const auto step = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Run<T> tokens[kTokens];
    TENON_UNROLL
    for (int t = 0; t < kTokens; ++t) tokens[t] = Run<T>(x[t] + column, count);
    TENON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      prefetch(upcoming[r], pace * column);
      const Run<T> run(load_weights<kShuffled>(weights[r], column, count));
      TENON_UNROLL
      for (int t = 0; t < kTokens; ++t) sums[t][r] = run.multiply_add(tokens[t], sums[t][r]);
    }
  };
  int64_t column = 0;
  for (; column + kRunLength <= k; column += kRunLength) step(column, kRunLength);
  if (column < k) step(column, k - column);

  TENON_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    TENON_UNROLL
    for (int r = 0; r < kRows; ++r) out[t][first_row % kStreamBlock + r] = sum_lanes(sums[t][r]);
  }
}

template <class T, bool kShuffled>
void stream_block(const LinearProblem& p, int64_t first_row) {
  alignas(kCacheLine) float sums[kMostStreamTokens][kStreamBlock];
  if (!kShuffled && p.m == 1) {
    // Memory is fastest when read in order, so take no more rows at once than the arithmetic needs.
    constexpr int kRows = kLanes == 16 ? 1 : 2;
    for (int r = 0; r < kStreamBlock; r += kRows) stream_pass<T, false, 1, kRows>(p, 0, first_row + r, sums);
  } else {
    constexpr int kRows = 4;
    for (int r = 0; r < kStreamBlock; r += kRows) {
      for (int token = 0; token < p.m; token += kPassTokens) {
        with_constant<kPassTokens>(p.m - token, [&](auto tokens) {
          stream_pass<T, kShuffled, tokens, kRows>(p, token, first_row + r, sums + token);
        });
      }
    }
  }
  const int rows = static_cast<int>(smaller<int64_t>(kStreamBlock, p.n - first_row));
  for (int token = 0; token < p.m; ++token) finish(p, token, first_row, rows, sums[token]);
}

template <class T>
void multiply(const LinearProblem& p, const float* /*scratch*/, int block) {
  const int first_row = p.stream_block_row(block);
  p.shuffled ? stream_block<T, true>(p, first_row) : stream_block<T, false>(p, first_row);
}

ops::Scratch linear_scratch(const ops::LinearProblem& problem, const ops::Launch& /*launch*/) {
  const LinearProblem p{problem};
  if (!streams(p.m)) return {tiled_workspace_bytes(p)};
  return {quantised(p) ? scaled_stream_workspace_bytes(p) : 0};
}

void run_linear(const ops::LinearProblem& problem, const ops::Launch& launch) {
  const LinearProblem p{problem};
  if (!streams(p.m)) return run_tiled(p, static_cast<float*>(launch.workspace));
  if (quantised(p)) return run_scaled_stream(p, static_cast<float*>(launch.workspace));
  const LinearSteps steps = linear_steps(p);
  parallel_for(ceil_div(p.n, kStreamBlock), int64_t{kStreamBlock} * p.k,
               [&](int64_t block) { steps.multiply(p, nullptr, static_cast<int>(block)); });
}

const ops::Entry<ops::LinearProblem> kEntry({.name = "cpu.linear",
                                             .scratch = linear_scratch,
                                             .launch = run_linear});

ops::Scratch packed_scratch(const ops::PackedLinearProblem& problem, const ops::Launch& /*launch*/) {
  const LinearProblem p{problem};
  return {streams(p.m) ? sizeof(float) * p.m * scratch_width(p.k) : tiled_workspace_bytes(p)};
}

void run_packed(const ops::PackedLinearProblem& problem, const ops::Launch& launch) {
  const LinearProblem p{problem};
  auto* const scratch = static_cast<float*>(launch.workspace);
  if (!streams(p.m)) return run_tiled(p, scratch);
  const LinearSteps steps = packed_stream_steps(p);
  steps.pack(p, scratch, 0);
  parallel_for(ceil_div(p.n, kStreamBlock), int64_t{kStreamBlock} * p.k,
               [&](int64_t block) { steps.multiply(p, scratch, static_cast<int>(block)); });
}

const ops::Entry<ops::PackedLinearProblem> kPackedEntry({.name = "cpu.packed_linear",
                                                         .scratch = packed_scratch,
                                                         .launch = run_packed});

}  // namespace

LinearSteps linear_steps(const LinearProblem& p) {
  if (!streams(p.m)) return tiled_steps(p);
  if (p.packed) return packed_stream_steps(p);
  if (p.fp4) return fp4_stream_steps();
  if (quantised(p)) return scaled_stream_steps(p);
  return {.multiply = p.dtype == DType::BF16 ? multiply<Bf16> : multiply<F16>};
}

}  // namespace tenon::cpu
