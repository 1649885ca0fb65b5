// The streaming linear kernel for int8 and fp8 (linear.h has the formula).
//
// The few tokens are made into words once. An item is 16 weight rows, read once while the next are
// prefetched. Each token and row has a vector of sums, whose lanes are added up at the end.
#include "cpu/common/parallel.h"
#include "cpu/gemm/code_words.h"
#include "cpu/gemm/linear.h"

namespace tenon::cpu {
namespace {

constexpr int kPassTokens = smaller(4, kMostStreamTokens);
/// Tokens that fit in this many words go on the stack, which spares the caller from finding a workspace.
constexpr int64_t kStackWords = 16384;

template <class T>
class ScaledStream {
  using Words = CodeWords<T>;
  using Sums = Words::Sums;
  /// By token and row, the rows in groups that fill a vector
  using BlockSums = Sums[kStreamBlock / kLanes][kLanes];

 public:
  /// The words of a token, padded with zeros to whole runs.
  static int64_t token_words(const LinearProblem& p) {
    return round_up<int64_t>(p.k, kCodeRun) / Words::kElements;
  }

  /// The scratch holds each token's words, and then each one's excess.
  static void pack(const LinearProblem& p, float* scratch, int /*first_token*/) {
    const int64_t stride = token_words(p);
    for (int token = 0; token < p.m; ++token) {
      float* words = scratch + token * stride;
      for (int64_t word = 0; word < stride; word += kLanes) {
        const int64_t column = word * Words::kElements;
        store(words + word,
              column < p.k ? Words::from_row(p.x.row<T>(token) + column, p.k - column) : Floats{});
      }
      const Bits lanes = Words::excess(words, stride / kLanes, kLanes);
      uint32_t excess = 0;
      for (int lane = 0; lane < kLanes; ++lane) excess += lanes[lane];
      store_bytes(scratch + p.m * stride + token, excess);
    }
  }

  static void multiply(const LinearProblem& p, const float* scratch, int block) {
    const ScaledStream stream(p, scratch);
    const int first_row = p.stream_block_row(block);
    p.shuffled ? stream.template block<true>(first_row) : stream.template block<false>(first_row);
  }

 private:
  ScaledStream(const LinearProblem& p, const float* scratch)
      : p_(p), words_(scratch), stride_(token_words(p)) {}

  template <bool kShuffled>
  void block(int first_row) const {
    BlockSums sums[kMostStreamTokens];
    // Memory is fastest when read in order, and int8's short multiply-adds need few sums to stay busy.
    constexpr int kRows = (kLanes == 16 ? 4 : 2) / (std::is_same_v<T, Int8> && !kShuffled ? 2 : 1);
    for (int r = 0; r < kStreamBlock; r += kRows) {
      for (int token = 0; token < p_.m; token += kPassTokens) {
        with_constant<kPassTokens>(p_.m - token, [&](auto tokens) {
          pass<kShuffled, tokens, kRows>(token, first_row + r, sums + token);
        });
      }
    }

    const int rows = smaller(kStreamBlock, p_.n - first_row);
    alignas(kCacheLine) float gathered[kStreamBlock], out[kStreamBlock];
    const float* scales = gathered;
    if (!p_.block_scales && p_.weight_scale.row_stride == 1 && rows == kStreamBlock) {
      scales = p_.weight_scale.data + first_row;
    } else if (!p_.block_scales) {
      for (int r = 0; r < kStreamBlock; ++r)
        gathered[r] = p_.weight_scale.at(first_row + smaller(r, rows - 1));
    }
    for (int token = 0; token < p_.m; ++token) {
      const auto excess = load_bytes<uint32_t>(words_ + p_.m * stride_ + token);
      for (int r = 0; r < kStreamBlock; r += kLanes) {
        const Floats sum = Words::value(as<Floats>(sum_each(sums[token][r / kLanes])), Bits{} + excess);
        store(out + r, p_.block_scales ? sum : sum * (p_.x_scale.at(token) * load(scales + r)));
      }
      finish(p_, token, first_row, rows, out);
    }
  }

  /// The sums of kTokens tokens with kRows weight rows, with any block scales applied. Past the last row, the
  /// last is read again.
  template <bool kShuffled, int kTokens, int kRows>
  void pass(int first_token, int first_row, BlockSums* out) const {
    const LinearProblem& p = p_;
    const int64_t k = p.k, stride = kShuffled ? p.weight_k : p.weight.outer_stride;
    const float* x[kTokens];
    TENON_UNROLL
    for (int t = 0; t < kTokens; ++t) x[t] = words_ + (first_token + t) * stride_;

    // As for 16-bit weights, prefetches go through memory in order unless the rows have gaps between them.
    const bool dense = kShuffled || stride == k;
    const int64_t pace = dense ? kRows : 1;
    const int64_t ahead =
        (p.stored_row(first_row) + (kShuffled ? kStreamBlock : kRows)) * stride + kPrefetchDistance;
    const T* weights[kRows];
    const void* upcoming[kRows];
    TENON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      weights[r] = static_cast<const T*>(p.weight.data) + p.row_offset(smaller(first_row + r, p.n - 1));
      upcoming[r] =
          dense ? beyond(p.weight.data, ahead + r * kCodeRun) : beyond(weights[r], stride * kStreamBlock);
    }

    const bool by_block = !std::is_same_v<T, Int8> && p.block_scales && k > 0;
    const int64_t span = by_block ? ops::kScaleBlock : k;
    int64_t column = 0;
    do {
      Floats sums[kTokens][kRows] = {};
      const auto step = [&](int64_t count) __attribute__((always_inline)) {
        TENON_UNROLL
        for (int r = 0; r < kRows; ++r) {
          prefetch(upcoming[r], pace * column);
          Floats run[Words::kVectors];
          Words::from_weights(run, load_weights<kShuffled>(weights[r], column, count));
          TENON_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            TENON_UNROLL
            for (int v = 0; v < Words::kVectors; ++v) {
              const float* words = x[t] + static_cast<std::uint64_t>(column) / Words::kElements + v * kLanes;
              sums[t][r] = Words::multiply_add(load(words), run[v], sums[t][r]);
            }
          }
        }
        column += kCodeRun;
      };
      const int block = static_cast<int>(column / ops::kScaleBlock);
      const int64_t end = smaller(column + span, k);
      while (column + kCodeRun <= end) step(kCodeRun);
      if (column < end) step(end - column);

      TENON_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        Sums* total = &out[t][first_row % kStreamBlock / kLanes][first_row % kLanes];
        const float scale = by_block ? block_scale(first_token + t, first_row, block) : 1;
        TENON_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (by_block)
            sums[t][r] = fma(sums[t][r], splat(scale), block > 0 ? as<Floats>(total[r]) : Floats{});
          total[r] = as<Sums>(sums[t][r]);
        }
      }
    } while (by_block && column < k);
  }

  TENON_INLINE float block_scale(int token, int row, int block) const {
    return p_.x_scale.at(token, block) * p_.weight_scale.at(row / ops::kScaleBlock, block);
  }

  const LinearProblem& p_;
  const float* words_;
  const int64_t stride_;
};

}  // namespace

std::size_t scaled_stream_workspace_bytes(const LinearProblem& p) {
  int64_t words = 0;
  with_8_bit_type(p.dtype, [&]<class T>(T) { words = ScaledStream<T>::token_words(p); });
  return p.m * words <= kStackWords ? 0 : sizeof(float) * p.m * (words + 1);
}

void run_scaled_stream(const LinearProblem& p, float* workspace) {
  alignas(kCacheLine) float on_stack[kStackWords + kMostStreamTokens];
  float* words = scaled_stream_workspace_bytes(p) == 0 ? on_stack : workspace;
  const LinearSteps steps = scaled_stream_steps(p);
  steps.pack(p, words, 0);
  parallel_for(ceil_div(p.n, kStreamBlock), int64_t{kStreamBlock} * p.k,
               [&](int64_t block) { steps.multiply(p, words, static_cast<int>(block)); });
}

LinearSteps scaled_stream_steps(const LinearProblem& p) {
  LinearSteps steps;
  with_8_bit_type(p.dtype, [&]<class T>(T) { steps = {ScaledStream<T>::pack, ScaledStream<T>::multiply}; });
  return steps;
}

}  // namespace tenon::cpu
