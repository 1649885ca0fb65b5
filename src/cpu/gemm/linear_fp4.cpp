// The streaming linear kernel for an expert's MXFP4 weights and 16-bit tokens:
//   out[m, n] = sum over groups g of scale[n, g] * (the sum over g's columns of x[m, k] * code[n, k]) +
//   bias[n]
// A step reads one vector of a row, which has a group in each chunk, and widens it in registers. The few
// tokens are made into words once, in the order that this leaves the weights in. An item is 16 weight rows,
// read once while the next are prefetched.
#include "cpu/common/fp4.h"
#include "cpu/gemm/linear.h"

namespace tenon::cpu {
namespace {

constexpr int kPassTokens = smaller(4, kMostStreamTokens);
constexpr int kStepColumns = kVectorGroups * kFp4Group;

int64_t token_words(const LinearProblem& p) { return round_up(p.k, kStepColumns); }

/// For each run of a step, a vector of its even elements and then one of its odd ones.
void pack(const LinearProblem& p, float* words, int /*first_token*/) {
  with_16_bit_type(p.dtype, [&]<class T>(T) {
    for (int token = 0; token < p.m; ++token) {
      for (int column = 0; column < p.k; column += kStepColumns) {
        for (int j = 0; j < 4; ++j, words += 2 * kLanes) {
          const Bits run =
              load_chunks(p.x.row<T>(token) + column + 8 * j, 2 * kFp4Group, (p.k - column) / kFp4Group);
          store(words, decode(narrow(run & 0xFFFF), T{}));
          store(words + kLanes, decode(narrow(run >> 16), T{}));
        }
      }
    }
  });
}

/// The sums of kTokens tokens with one weight row.
template <int kTokens>
void pass(const LinearProblem& p, const float* words, int row, float (*out)[kStreamBlock]) {
  const ops::ExpertMatrices& w = *p.experts;
  const uint8_t *codes = w.row(p.expert, row), *scales = w.e8m0_row(p.expert, row);
  const int64_t stride = w.chunk_stride(), token_stride = token_words(p);
  // As for other weights, prefetches go through memory in order.
  const void* upcoming =
      beyond(p.weight.data,
             (w.stored_row(row) + (w.shuffled ? kStreamBlock : 0)) * w.row_stride + kPrefetchDistance);

  Floats sums[kTokens] = {};
  const auto step = [&](int first, int groups) __attribute__((always_inline)) {
    prefetch(upcoming, first * kChunkBytes);
    Bits runs[4];
    widen_fp4(runs, load_chunks(codes + first * stride, stride, groups));
    // The step's groups lie in one run of four, whose scales are evenly spaced.
    const uint8_t* bytes = scales + w.e8m0_offset(first);
    Floats scale = splat(kE8m0[bytes[0]]);
    TENON_UNROLL
    for (int g = 1; g < kVectorGroups; ++g) {
      if (g < groups) scale = lane_indices() / 4 == g ? splat(kE8m0[bytes[g * w.e8m0_offset(1)]]) : scale;
    }
    TENON_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const float* x = words + t * token_stride + int64_t{first} * kFp4Group;
      Floats even = load(x) * as<Floats>(runs[0] << 16),
             odd = load(x + kLanes) * as<Floats>(runs[0] & 0xFFFF0000U);
      TENON_UNROLL
      for (int j = 1; j < 4; ++j) {
        even = fma(load(x + 2 * j * kLanes), as<Floats>(runs[j] << 16), even);
        odd = fma(load(x + (2 * j + 1) * kLanes), as<Floats>(runs[j] & 0xFFFF0000U), odd);
      }
      sums[t] = fma(even + odd, scale, sums[t]);
    }
  };
  const int groups = p.k / kFp4Group;
  int first = 0;
  for (; first + kVectorGroups <= groups; first += kVectorGroups) step(first, kVectorGroups);
  if (first < groups) step(first, groups - first);

  TENON_UNROLL
  for (int t = 0; t < kTokens; ++t) out[t][row % kStreamBlock] = sum_lanes(sums[t]);
}

void multiply(const LinearProblem& p, const float* words, int block) {
  const int first_row = p.stream_block_row(block), rows = smaller(kStreamBlock, p.n - first_row);
  alignas(kCacheLine) float sums[kMostStreamTokens][kStreamBlock] = {};
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int token = 0; token < p.m; token += kPassTokens) {
      with_constant<kPassTokens>(p.m - token, [&](auto tokens) {
        pass<tokens>(p, words + token * token_words(p), row, sums + token);
      });
    }
  }
  for (int token = 0; token < p.m; ++token) finish(p, token, first_row, rows, sums[token]);
}

}  // namespace

LinearSteps fp4_stream_steps() { return {pack, multiply}; }

}  // namespace tenon::cpu
