// out[m, n] = sum over k of x[m, k] * weight[n, k], plus bias[n]. Both weight layouts are read where they
// lie, and give the same bits. No sum is split between threads.
//
// Streaming, for a few tokens, is bound by memory: an item is 16 weight rows, read once while the next are
// prefetched.
//
// Tiled: x is transposed into panels in the workspace, a slab of tokens at a time. An item is a block of
// weight rows times a group of panels that fits the L2 cache. It walks along K, staging each piece of its
// weights in the L1 cache once for all its panels, and keeps its sums on the stack (64 KiB).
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
constexpr int kPassRows = 4;
constexpr int kPassTokens = kLanes == 16 ? 4 : 2;

bool streams(const LinearProblem& p) { return p.m <= kMostStreamTokens; }

/// The sums of kTokens tokens with kPassRows weight rows. Past the last row, the last is read again.
template <class T, bool kShuffled, int kTokens>
void stream_pass(const LinearProblem& p, int first_token, int64_t first_row, float (*out)[kStreamBlock]) {
  const T *x[kTokens], *weights[kPassRows];
  TENON_UNROLL
  for (int t = 0; t < kTokens; ++t) x[t] = p.x.row<T>(first_token + t);
  TENON_UNROLL
  for (int r = 0; r < kPassRows; ++r) {
    const int row = static_cast<int>(smaller<int64_t>(first_row + r, p.n - 1));
    weights[r] = static_cast<const T*>(p.weight.data) + p.weight_row(row);
  }
  const int64_t k = p.k;
  const int64_t ahead = kShuffled ? 2 * k * kStreamBlock : 2 * p.weight.outer_stride * kPassRows;

  Floats sums[kTokens][kPassRows] = {};
  const auto step = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Run<T> tokens[kTokens];
    TENON_UNROLL
    for (int t = 0; t < kTokens; ++t) tokens[t] = Run<T>(x[t] + column, count);
    TENON_UNROLL
    for (int r = 0; r < kPassRows; ++r) {
      // A cache line of the shuffled layout holds one chunk of all four rows.
      prefetch(weights[r], ahead + 2 * (kShuffled ? 16 * (column + int64_t{r} * kChunk) : column));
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
    for (int r = 0; r < kPassRows; ++r) out[t][first_row % kStreamBlock + r] = sum_lanes(sums[t][r]);
  }
}

template <class T, bool kShuffled>
void stream_block(const LinearProblem& p, int64_t first_row) {
  alignas(kCacheLine) float sums[kMostStreamTokens][kStreamBlock];
  for (int r = 0; r < kStreamBlock; r += kPassRows) {
    for (int token = 0; token < p.m; token += kPassTokens) {
      with_constant<kPassTokens>(p.m - token, [&](auto tokens) {
        stream_pass<T, kShuffled, tokens>(p, token, first_row + r, sums + token);
      });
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
constexpr int kMostGroupPanels = 4;
constexpr int64_t kGroupBytes = 512 << 10;
constexpr int64_t kSlabBytes = 2 << 20;

/// How the tokens are cut up.
struct Tiling {
  int64_t words = 0;       ///< In a row of x
  int64_t panel_size = 0;  ///< Words in a panel, with its padding
  int64_t group_tokens = 0;
  int64_t slab_tokens = 0;

  explicit Tiling(const LinearProblem& p) {
    with_16_bit_type(p.dtype, [&]<class T>(T) { words = ceil_div<int64_t>(p.k, WordsOf<T>::kElements); });
    panel_size = round_up(larger<int64_t>(words, 1), kLanes) * kPanel;
    const int64_t group_panels = ops::clamped<int64_t>(kGroupBytes / (4 * panel_size), 1, kMostGroupPanels);
    group_tokens = group_panels * kPanel;
    const int64_t slab_groups = larger<int64_t>(kSlabBytes / (4 * panel_size * group_panels), 1);
    slab_tokens = smaller(slab_groups * group_tokens, round_up<int64_t>(p.m, kPanel));
  }
};

/// Stages kTileRows weight rows from `column` on, and prefetches the piece that follows.
template <class T, bool kShuffled>
void stage_weights(float* stage, const LinearProblem& p, int64_t first_row, int64_t column) {
  constexpr int kElements = WordsOf<T>::kElements;
  constexpr int64_t kColumns = int64_t{kStageWidth} * kElements;
  const int64_t count = smaller(kColumns, p.k - column);
  for (int r = 0; r < kTileRows; ++r, stage += kStageWidth) {
    const int index = static_cast<int>(smaller<int64_t>(first_row + r, p.n - 1));
    const T* row = static_cast<const T*>(p.weight.data) + p.weight_row(index);
    for (int64_t i = 0; i < count; i += kRunLength) {
      const int64_t next = column + kColumns + i;
      prefetch(row, 2 * (kShuffled ? 16 * (next + int64_t{r} % 4 * kChunk) : next));
      const Bits run = load_weights<kShuffled>(row, column + i, count - i);
      if constexpr (kElements == 2) {
        store_bytes(stage + i / 2, run);
      } else {
        store(stage + i, decode(half_of<0>(run), T{}));
        store(stage + i + kLanes, decode(half_of<1>(run), T{}));
      }
    }
  }
}

template <class T>
void multiply_block(const LinearProblem& p, const Tiling& tiling, const float* panels, int64_t first_token,
                    int64_t first_row) {
  using Words = WordsOf<T>;
  const int tokens = static_cast<int>(smaller(tiling.group_tokens, p.m - first_token));
  const int rows = static_cast<int>(smaller<int64_t>(kBlockRows, p.n - first_row));
  const auto stage_tile = p.shuffled ? stage_weights<T, true> : stage_weights<T, false>;
  alignas(kCacheLine) float stage[kBlockRows][kStageWidth];
  alignas(kCacheLine) float sums[kMostGroupPanels][kBlockRows][kPanel];

  // With K = 0 there is still one step, of no depth, which zeroes the sums.
  for (int64_t word = 0; word == 0 || word < tiling.words; word += kStageWidth) {
    const int depth = static_cast<int>(smaller<int64_t>(kStageWidth, tiling.words - word));
    for (int panel = 0; panel * kPanel < tokens; ++panel) {
      const float* x = panels + panel * tiling.panel_size + word * kPanel;
      for (int r = 0; r < round_up(rows, kLanes); r += kTileRows) {
        if (panel == 0) stage_tile(stage[r], p, first_row + r, word * Words::kElements);
        PanelProduct<Words>::run(sums[panel][r], stage[r], x, kTileRows, depth,
                                 smaller(kPanel, tokens - panel * kPanel), word > 0);
      }
    }
  }

  alignas(kCacheLine) float by_token[kLanes][kBlockRows];
  for (int t = 0; t < tokens; t += kLanes) {
    unpack_lanes(by_token, &sums[t / kPanel][0][t % kPanel], rows);
    for (int lane = 0; lane < smaller(kLanes, tokens - t); ++lane) {
      finish(p, first_token + t + lane, first_row, rows, by_token[lane]);
    }
  }
}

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
      for (int lane = 0; lane < kLanes; ++lane)
        rows[lane] = p.x.row<T>(first + smaller(t + lane, tokens - 1));
      pack_lanes(lanes_of(t), rows, p.k);
    });
    parallel_queue(ceil_div(tokens, tiling.group_tokens) * blocks, [&](int64_t item) {
      const int64_t t = item / blocks * tiling.group_tokens;
      multiply_block<T>(p, tiling, lanes_of(t), first + t, item % blocks * kBlockRows);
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
