// The linear kernel for many tokens (linear.h has the formula).
//
// x is transposed into panels in the workspace, a slab of tokens at a time. An item is a block of weight rows
// times a group of panels. It walks along K, staging each piece of its weights once for all its panels while
// it prefetches the next. A step lies within one block of scales. An item takes 96 KiB of stack.
#include "cpu/common/fp4.h"
#include "cpu/common/parallel.h"
#include "cpu/gemm/code_words.h"
#include "cpu/gemm/linear.h"
#include "cpu/gemm/packed.h"

namespace tenon::cpu {
namespace {

constexpr int kBlockRows = 64;
constexpr int64_t kSlabBytes = 2 << 20;

template <class T>
using TiledWords = std::conditional_t<sizeof(T) == 1, CodeWords<T>, WordsOf<T>>;

template <class F>
void with_operand_type(DType type, const F& body) {
  size_of(type) == 1 ? with_8_bit_type(type, body) : with_16_bit_type(type, body);
}

/// How the tokens are cut up.
struct Tiling {
  int64_t words = 0;       ///< In a row of x
  int64_t panel_size = 0;  ///< Words in a panel, with its padding
  int64_t slab_tokens = 0;

  explicit Tiling(const LinearProblem& p) {
    with_operand_type(p.dtype, [&]<class T>(T) { words = ceil_div<int64_t>(p.k, TiledWords<T>::kElements); });
    panel_size = round_up(larger<int64_t>(words, 1), kLanes) * kPanel;
    const int64_t group_bytes = 4 * panel_size * (kGroupTokens / kPanel);
    slab_tokens =
        smaller(larger<int64_t>(kSlabBytes / group_bytes, 1) * kGroupTokens, round_up<int64_t>(p.m, kPanel));
  }
  int64_t slab_size() const { return panel_size * (slab_tokens / kPanel); }
};

/// One item: a block of weight rows times a group of panels.
template <class T>
class BlockProduct {
  using Words = TiledWords<T>;
  static constexpr bool kQuantised = sizeof(T) == 1;
  static constexpr int64_t kVectorColumns = sizeof(Bits) / sizeof(T);
  static constexpr int64_t kStepColumns = int64_t{kStageWidth} * Words::kElements;

 public:
  BlockProduct(const LinearProblem& p, const Tiling& tiling, int64_t first_token, int first_row)
      : p_(p),
        tiling_(tiling),
        first_token_(first_token),
        first_row_(first_row),
        tokens_(static_cast<int>(smaller<int64_t>(kGroupTokens, p.m - first_token))),
        rows_(smaller(kBlockRows, p.n - first_row)) {
    // Past the last row, the last is read again.
    for (int r = 0; r < kBlockRows; ++r) weights_[r] = weight_row(first_row + smaller(r, rows_ - 1));
  }

  /// `next_row` starts the block that this thread will probably take next. `excess` has an element for each
  /// token: see CodeWords.
  void run(const float* panels, const uint32_t* excess, int next_row) {
    const bool by_block = kQuantised && p_.block_scales && p_.k > 0;
    const int64_t words = tiling_.words;
    // With K = 0 there is still one step, of no depth, which zeroes the sums.
    for (int64_t word = 0; word == 0 || word < words; word += kStageWidth) {
      const int64_t column = word * Words::kElements;
      const bool last_step = word + kStageWidth >= words;
      if (p_.packed) {
        if constexpr (!kQuantised) stage_packed(column);
      } else if (p_.fp4) {
        stage_fp4(column);
      } else {
        p_.shuffled ? stage<true>(column) : stage<false>(column);
      }
      WantedRows wanted =
          last_step ? want_weights(next_row, 0) : want_weights(first_row_, column + kStepColumns);
      const float* next_step = panels + (last_step ? 0 : word + kStageWidth) * kPanel;
      for (int token = 0; token < tokens_; token += kPanel) {
        if (last_step && token == kPanel) wanted = want_outputs();
        const float* x = panels + token / kPanel * tiling_.panel_size + word * kPanel;
        const PanelProduct product{.c = by_block ? step_sums_[0] : sums_[token / kPanel][0],
                                   .a = stage_[0],
                                   .b = x,
                                   .rows = rows_,
                                   .depth = static_cast<int>(smaller<int64_t>(kStageWidth, words - word)),
                                   .tokens = smaller(kPanel, tokens_ - token),
                                   .add = word > 0 && !by_block,
                                   .next_b = token + kPanel < tokens_ ? x + tiling_.panel_size : next_step};
        product.run<Words>(wanted);
        if (by_block) add_step(token, column);
      }
    }
    for (int token = 0; token < tokens_; token += kLanes) {
      if constexpr (kQuantised) {
        if (!p_.block_scales) dequantise(token, load_bytes<Bits>(excess + token));
      }
      if (p_.packed.row_scales) scale_rows(token);
      write(token);
    }
  }

 private:
  const char* weight_row(int row) const {
    if (p_.packed) return reinterpret_cast<const char*>(p_.packed.first_chunk(p_.expert, row));
    return static_cast<const char*>(p_.weight.data) + p_.row_offset(row) * (p_.fp4 ? 1 : int64_t{sizeof(T)});
  }
  int64_t weight_bytes(int64_t columns) const {
    return columns * (p_.packed ? ops::code_bits(p_.packed.format) : p_.fp4 ? 4 : 8 * int64_t{sizeof(T)}) / 8;
  }
  void* out_row(int token) const {
    return element(p_.out.data, p_.out_dtype, p_.out.offset(first_token_ + token) + first_row_);
  }

  WantedRows want_weights(int first_row, int64_t column) {
    const int rows = smaller(kBlockRows, p_.n - first_row);
    const int64_t bytes = weight_bytes(smaller(kStepColumns, p_.k - column)), offset = weight_bytes(column);
    for (int r = 0; r < rows; ++r) {
      const char* row = first_row == first_row_ ? weights_[r] : weight_row(first_row + r);
      // In shuffled and packed weights the pieces of 16 rows are one range, which is wanted in 16 parts.
      wanted_[r] = row + (p_.shuffled || p_.packed ? 16 * offset + r % 16 * (bytes - kChunkBytes) : offset);
    }
    return {wanted_, wanted_ + rows, bytes};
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
      const auto* row = reinterpret_cast<const T*>(weights_[r]);
      const auto copy = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
        Words::store_run(stage_[r] + i / Words::kElements, load_weights<kShuffled>(row, column + i, left),
                         T{});
      };
      if (count == kStepColumns) {
        TENON_UNROLL
        for (int64_t i = 0; i < kStepColumns; i += kVectorColumns) copy(i, kVectorColumns);
      } else {
        for (int64_t i = 0; i < count; i += kVectorColumns) copy(i, count - i);
      }
    }
  }

  /// A code times its scale is exact in either kind of word.
  void stage_fp4(int64_t column) {
    using Element = std::conditional_t<Words::kElements == 2, Bf16, float>;
    const ops::ExpertMatrices& w = *p_.experts;
    const int first = static_cast<int>(column / kFp4Group), stride = w.chunk_stride();
    const int groups = static_cast<int>(smaller(kStepColumns, p_.k - column) / kFp4Group);
    for (int r = 0; r < round_up(rows_, kTileRows); ++r) {
      if (column == 0) e8m0_rows_[r] = w.e8m0_row(p_.expert, first_row_ + smaller(r, rows_ - 1));
      for (int g = 0; g < groups; ++g) {
        widen_fp4_group(reinterpret_cast<Element*>(stage_[r]) + g * kFp4Group,
                        weights_[r] + int64_t{first + g} * stride,
                        kE8m0[e8m0_rows_[r][w.e8m0_offset(first + g)]]);
      }
    }
  }

  void stage_packed(int64_t column) {
    using Element = std::conditional_t<Words::kElements == 2, Bf16, float>;
    const auto count = static_cast<int>(smaller(kStepColumns, p_.k - column));
    with_codes(p_.packed, [&]<class Codes>(Codes /*tag*/) {
      for (int r = 0; r < rows_; r += ops::kStripRows) {
        const Strip<Codes, T> strip(p_.packed, p_.expert, first_row_ + r);
        strip.widen(reinterpret_cast<Element*>(stage_[r]), kStepColumns, static_cast<int>(column), count);
      }
    });
  }

  /// Applies a packed weight's row scales to the sums of the kLanes tokens from `first` on.
  void scale_rows(int first) {
    for (int r = 0; r < rows_; ++r) {
      float* sum = &sums_[first / kPanel][r][first % kPanel];
      store(sum, load(sum) * p_.packed.row_scale(p_.expert, first_row_ + r));
    }
  }

  /// Of the kLanes tokens from `first` on
  Floats token_scales(int first, int block) const {
    float scales[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      scales[lane] =
          p_.x_scale.at(static_cast<int>(first_token_) + smaller(first + lane, tokens_ - 1), block);
    }
    return load(scales);
  }

  /// Adds step_sums_, times the scales of its block, to the panel that starts at token `first`.
  void add_step(int first, int64_t column) {
    const int block = static_cast<int>(column / ops::kScaleBlock);
    const float weight_scale = p_.weight_scale.at(first_row_ / ops::kScaleBlock, block);
    for (int t = 0; t < smaller(kPanel, tokens_ - first); t += kLanes) {
      const Floats scale = token_scales(first + t, block) * weight_scale;
      for (int r = 0; r < rows_; ++r) {
        float* sum = &sums_[first / kPanel][r][t];
        store(sum, fma(load(&step_sums_[r][t]), scale, column > 0 ? load(sum) : Floats{}));
      }
    }
  }

  /// Scales the whole sums of the kLanes tokens from `first` on.
  void dequantise(int first, Bits excess) {
    const Floats scale = token_scales(first, 0);
    for (int r = 0; r < rows_; ++r) {
      float* sum = &sums_[first / kPanel][r][first % kPanel];
      store(sum, Words::value(load(sum), excess) * (scale * p_.weight_scale.at(first_row_ + r)));
    }
  }

  /// Writes the outputs of the kLanes tokens from `first` on.
  void write(int first) {
    const float* sums = &sums_[first / kPanel][0][first % kPanel];
    const int tokens = smaller(kLanes, tokens_ - first);
    using OutWords = WordsOf<std::conditional_t<kQuantised, Bf16, T>>;
    if constexpr (OutWords::kElements == 2) {
      // Rounding before the transposition halves its work.
      if (p_.out_dtype == DType::BF16 && !p_.bias && rows_ == kBlockRows && tokens == kLanes) {
        auto* out = static_cast<Bf16*>(out_row(first));
        const int64_t stride = p_.out.outer_stride;
        for (int r = 0; r < kBlockRows; r += kRunLength) {
          Floats block[kLanes];
          TENON_UNROLL
          for (int word = 0; word < kLanes; ++word, sums += 2 * kPanel) {
            const Floats pair[] = {load(sums), load(sums + kPanel)};
            block[word] = OutWords::from_floats(pair);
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
  alignas(kCacheLine) float step_sums_[kQuantised ? kBlockRows : 1][kPanel];
  const void* wanted_[kGroupTokens];
  const char* weights_[kBlockRows];
  const uint8_t* e8m0_rows_[kBlockRows];
  const LinearProblem& p_;
  const Tiling& tiling_;
  const int64_t first_token_;
  const int first_row_, tokens_, rows_;
};

/// The panels of up to slab_tokens tokens from `first` on, and after them each token's excess.
template <class T>
struct Slab {
  const LinearProblem& p;
  Tiling tiling{p};
  int64_t first = 0;

  int64_t tokens() const { return smaller(tiling.slab_tokens, p.m - first); }
  int64_t blocks() const { return ceil_div<int64_t>(p.n, kBlockRows); }
  int64_t lanes_of(int64_t t) const { return t / kPanel * tiling.panel_size + t % kPanel; }

  /// Takes the kLanes tokens from t on.
  void pack(float* slab, int64_t t) const {
    const T* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      rows[lane] = p.x.row<T>(first + smaller(t + lane, tokens() - 1));
    float* lanes = slab + lanes_of(t);
    pack_lanes<T, TiledWords<T>>(lanes, rows, p.k, int64_t{sizeof(T)} * p.x.outer_stride * kLanes);
    if constexpr (sizeof(T) == 1) {
      store_bytes(slab + tiling.slab_size() + t, CodeWords<T>::excess(lanes, tiling.words, kPanel));
    }
  }

  void multiply(const float* slab, int64_t item) const {
    const int64_t t = item / blocks() * kGroupTokens;
    const auto first_row = [&](int64_t of) { return static_cast<int>(of % blocks()) * kBlockRows; };
    const auto* excess = reinterpret_cast<const uint32_t*>(slab + tiling.slab_size());
    BlockProduct<T>(p, tiling, first + t, first_row(item))
        .run(slab + lanes_of(t), excess + t, first_row(item + thread_count()));
  }
};

template <class T>
void linear_tiled(const LinearProblem& p, float* workspace) {
  for (Slab<T> slab{p}; slab.first < p.m; slab.first += slab.tiling.slab_tokens) {
    parallel_for(ceil_div(slab.tokens(), kLanes), int64_t{kLanes} * p.k,
                 [&](int64_t item) { slab.pack(workspace, item * kLanes); });
    parallel_queue(ceil_div(slab.tokens(), kGroupTokens) * slab.blocks(),
                   [&](int64_t item) { slab.multiply(workspace, item); });
  }
}

}  // namespace

std::size_t tiled_workspace_bytes(const LinearProblem& p) {
  const Tiling tiling(p);
  return sizeof(float) * (tiling.slab_size() + (size_of(p.dtype) == 1 ? tiling.slab_tokens : 0));
}

void run_tiled(const LinearProblem& p, float* workspace) {
  with_operand_type(p.dtype, [&]<class T>(T) { linear_tiled<T>(p, workspace); });
}

LinearSteps tiled_steps(const LinearProblem& problem) {
  LinearSteps steps{.block_rows = kBlockRows};
  with_operand_type(problem.dtype, [&]<class T>(T) {
    steps.pack = [](const LinearProblem& p, float* slab, int token) { Slab<T>{p}.pack(slab, token); };
    steps.multiply = [](const LinearProblem& p, const float* slab, int block) {
      Slab<T>{p}.multiply(slab, block);
    };
  });
  return steps;
}

}  // namespace tenon::cpu
