// out[m, n] = sum over k of x[m, k] * weight[n, k], plus bias[n]. Both weight layouts are read where they
// lie, and give the same bits. No sum is split between threads.
//
// Streaming, for a few tokens, is bound by memory: an item is 16 weight rows, read once while the next are
// prefetched.
//
// Tiled: x is transposed into panels in the workspace, a slab of tokens at a time. An item is a block of
// weight rows times a group of panels. It walks along K, staging each piece of its weights once for all its
// panels while it prefetches the next. The stage and the sums take 80 KiB of stack.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace tenon::cpu {
namespace {

using ops::LinearProblem;

constexpr int kChunk = kChunkBytes / 2;  // Elements of a row that are adjacent in both layouts

/// The stored bits of a run of weights from `column` on, in a row that has `count` left.
template <bool kShuffled, class T>
TENON_INLINE Bits load_weights(const T* row, int64_t column, int64_t count) {
  if constexpr (kShuffled) {
    return load_chunks(row + 16 * column, 16 * kChunkBytes, count / kChunk);
  } else {
    return load_bytes<Bits>(row + column, 2 * count);
  }
}

/// Adds the bias to one token's sums for `count` rows from `first_row` on, and stores them.
template <int kWidth>
void finish(const LinearProblem& p, int64_t token, int64_t first_row, int count, float (&sums)[kWidth]) {
  if (p.bias) {
    alignas(kCacheLine) float bias[kWidth];
    read_row(bias, element(p.bias, p.bias_dtype, first_row), p.bias_dtype, count);
    for (int i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) + load(bias + i));
  }
  write_row(element(p.out.data, p.out_dtype, p.out.offset(token) + first_row), p.out_dtype, sums, count);
}

// Streaming

constexpr int kMostStreamTokens = kLanes / 2;
constexpr int kStreamBlock = 16;
constexpr int kPassTokens = kLanes == 16 ? 4 : 2;
constexpr int64_t kPrefetchDistance = 8192;

bool streams(const LinearProblem& p) { return p.m <= kMostStreamTokens; }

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
  const int64_t ahead = 2 * (first_row + (kShuffled ? kStreamBlock : kRows)) * k + kPrefetchDistance;
  const T* weights[kRows];
  const void* upcoming[kRows];
  TENON_UNROLL
  for (int64_t r = 0; r < kRows; ++r) {
    weights[r] = static_cast<const T*>(p.weight.data) +
                 p.weight_row(static_cast<int>(smaller<int64_t>(first_row + r, p.n - 1)));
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
void linear_stream(const LinearProblem& p) {
  const auto block = p.shuffled ? stream_block<T, true> : stream_block<T, false>;
  parallel_for(ceil_div<int64_t>(p.n, kStreamBlock), int64_t{kStreamBlock} * p.k,
               [&](int64_t item) { block(p, item * kStreamBlock); });
}

// Tiled

constexpr int kBlockRows = 64;
constexpr int kGroupTokens = 4 * kPanel;
constexpr int64_t kSlabBytes = 2 << 20;

/// How the tokens are cut up.
struct Tiling {
  int64_t words = 0;       ///< In a row of x
  int64_t panel_size = 0;  ///< Words in a panel, with its padding
  int64_t slab_tokens = 0;

  explicit Tiling(const LinearProblem& p) {
    with_16_bit_type(p.dtype, [&]<class T>(T) { words = ceil_div<int64_t>(p.k, WordsOf<T>::kElements); });
    panel_size = round_up(larger<int64_t>(words, 1), kLanes) * kPanel;
    const int64_t group_bytes = 4 * panel_size * (kGroupTokens / kPanel);
    slab_tokens =
        smaller(larger<int64_t>(kSlabBytes / group_bytes, 1) * kGroupTokens, round_up<int64_t>(p.m, kPanel));
  }
};

/// One item: a block of weight rows times a group of panels.
template <class T>
class BlockProduct {
  using Words = WordsOf<T>;
  static constexpr int64_t kStepColumns = int64_t{kStageWidth} * Words::kElements;

 public:
  BlockProduct(const LinearProblem& p, const Tiling& tiling, int64_t first_token, int first_row)
      : p_(p),
        tiling_(tiling),
        first_token_(first_token),
        first_row_(first_row),
        tokens_(static_cast<int>(smaller<int64_t>(kGroupTokens, p.m - first_token))),
        rows_(smaller(kBlockRows, p.n - first_row)) {}

  /// `next_row` starts the block that this thread will probably take next.
  void run(const float* panels, int next_row) {
    const int64_t words = tiling_.words;
    // With K = 0 there is still one step, of no depth, which zeroes the sums.
    for (int64_t word = 0; word == 0 || word < words; word += kStageWidth) {
      const int64_t column = word * Words::kElements;
      const bool last_step = word + kStageWidth >= words;
      p_.shuffled ? stage<true>(column) : stage<false>(column);
      WantedRows wanted =
          last_step ? want_weights(next_row, 0) : want_weights(first_row_, column + kStepColumns);
      const float* next_step = panels + (last_step ? 0 : word + kStageWidth) * kPanel;
      for (int token = 0; token < tokens_; token += kPanel) {
        if (last_step && token == kPanel) wanted = want_outputs();
        const float* x = panels + token / kPanel * tiling_.panel_size + word * kPanel;
        const PanelProduct product{.c = sums_[token / kPanel][0],
                                   .a = stage_[0],
                                   .b = x,
                                   .rows = rows_,
                                   .depth = static_cast<int>(smaller<int64_t>(kStageWidth, words - word)),
                                   .tokens = smaller(kPanel, tokens_ - token),
                                   .add = word > 0,
                                   .next_b = token + kPanel < tokens_ ? x + tiling_.panel_size : next_step};
        product.run<Words>(wanted);
      }
    }
    for (int token = 0; token < tokens_; token += kLanes) write(token);
  }

 private:
  /// Past the last row, the last is read again.
  const T* weight_row(int r) const {
    return static_cast<const T*>(p_.weight.data) + p_.weight_row(first_row_ + smaller(r, rows_ - 1));
  }
  void* out_row(int token) const {
    return element(p_.out.data, p_.out_dtype, p_.out.offset(first_token_ + token) + first_row_);
  }

  WantedRows want_weights(int first_row, int64_t column) {
    const int rows = smaller(kBlockRows, p_.n - first_row);
    const int64_t count = smaller(kStepColumns, p_.k - column), stride = p_.weight.outer_stride;
    const T* first = static_cast<const T*>(p_.weight.data) + p_.weight_row(first_row);
    for (int64_t r = 0; r < rows; ++r) {
      // In the shuffled layout the pieces of 16 rows are one range, which is wanted in 16 parts.
      wanted_[r] =
          first + (p_.shuffled ? (r / 16 * p_.k + column) * 16 + r % 16 * count : r * stride + column);
    }
    return {wanted_, wanted_ + rows, 2 * count};
  }
  WantedRows want_outputs() {
    const int64_t element_bytes = size_of(p_.out_dtype), stride = p_.out.outer_stride * element_bytes;
    const char* first = static_cast<const char*>(out_row(0));
    for (int token = 0; token < tokens_; ++token) wanted_[token] = first + token * stride;
    return {wanted_, wanted_ + tokens_, rows_ * element_bytes};
  }

  template <bool kShuffled>
  void stage(int64_t column) {
    const int64_t count = smaller(kStepColumns, p_.k - column);
    for (int r = 0; r < round_up(rows_, kTileRows); ++r) {
      const T* row = weight_row(r);
      const auto copy = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
        Words::store_run(stage_[r] + i / Words::kElements, load_weights<kShuffled>(row, column + i, left),
                         T{});
      };
      if (count == kStepColumns) {
        TENON_UNROLL
        for (int64_t i = 0; i < kStepColumns; i += kRunLength) copy(i, kRunLength);
      } else {
        for (int64_t i = 0; i < count; i += kRunLength) copy(i, count - i);
      }
    }
  }

  /// Writes the outputs of the kLanes tokens from `first` on.
  void write(int first) {
    const float* sums = &sums_[first / kPanel][0][first % kPanel];
    const int tokens = smaller(kLanes, tokens_ - first);
    if constexpr (Words::kElements == 2) {
      // Rounding before the transposition halves its work.
      if (p_.out_dtype == p_.dtype && !p_.bias && rows_ == kBlockRows && tokens == kLanes) {
        T* out = static_cast<T*>(out_row(first));
        const int64_t stride = p_.out.outer_stride;
        for (int r = 0; r < kBlockRows; r += kRunLength) {
          Floats block[kLanes];
          TENON_UNROLL
          for (int word = 0; word < kLanes; ++word, sums += 2 * kPanel) {
            const Floats pair[] = {load(sums), load(sums + kPanel)};
            block[word] = Words::from_floats(pair);
          }
          transpose(block);
          TENON_UNROLL
          for (int lane = 0; lane < kLanes; ++lane) store_bytes(out + lane * stride + r, block[lane]);
        }
        return;
      }
    }
    alignas(kCacheLine) float by_token[kLanes][kBlockRows];
    unpack_lanes(by_token, sums, rows_);
    for (int lane = 0; lane < tokens; ++lane) {
      finish(p_, first_token_ + first + lane, first_row_, rows_, by_token[lane]);
    }
  }

  alignas(kCacheLine) float stage_[kBlockRows][kStageWidth];
  alignas(kCacheLine) float sums_[kGroupTokens / kPanel][kBlockRows][kPanel];
  const void* wanted_[kGroupTokens];
  const LinearProblem& p_;
  const Tiling& tiling_;
  const int64_t first_token_;
  const int first_row_, tokens_, rows_;
};

template <class T>
void linear_tiled(const LinearProblem& p, float* slab) {
  const Tiling tiling(p);
  const int64_t blocks = ceil_div<int64_t>(p.n, kBlockRows);
  const auto lanes_of = [&](int64_t t) { return slab + t / kPanel * tiling.panel_size + t % kPanel; };
  for (int64_t first = 0; first < p.m; first += tiling.slab_tokens) {
    const int64_t tokens = smaller(tiling.slab_tokens, p.m - first);
    parallel_for(ceil_div(tokens, kLanes), int64_t{kLanes} * p.k, [&](int64_t item) {
      const int64_t t = item * kLanes;
      const T* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = p.x.row<T>(first + smaller(t + lane, tokens - 1));
      }
      pack_lanes(lanes_of(t), rows, p.k, 2 * p.x.outer_stride * kLanes);
    });
    parallel_queue(ceil_div(tokens, kGroupTokens) * blocks, [&](int64_t item) {
      const int64_t t = item / blocks * kGroupTokens;
      const auto first_row = [&](int64_t of) { return static_cast<int>(of % blocks) * kBlockRows; };
      BlockProduct<T>(p, tiling, first + t, first_row(item))
          .run(lanes_of(t), first_row(item + thread_count()));
    });
  }
}

}  // namespace

std::size_t linear_workspace_bytes(const LinearProblem& p) {
  if (streams(p)) return 0;
  const Tiling tiling(p);
  return sizeof(float) * tiling.panel_size * (tiling.slab_tokens / kPanel);
}

void run_linear(const LinearProblem& p, void* workspace) {
  with_16_bit_type(p.dtype, [&]<class T>(T) {
    streams(p) ? linear_stream<T>(p) : linear_tiled<T>(p, static_cast<float*>(workspace));
  });
}

}  // namespace tenon::cpu
