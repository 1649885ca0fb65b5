// The two forms of matrix product that linear layers and attention are built from. Both sum in fp32.
//
// Streaming, for a few tokens: `Run`s of two rows are multiplied lane by lane, and the lanes summed at the
// end.
//
// Tiled, for many: the tokens lie along the lanes of a panel, and the other operand (weights, keys, values)
// is broadcast a word at a time, so it is never transposed. A word is 32 bits of a row: two bf16 where the
// processor has a dot product for them, otherwise one fp32. Words are kept in arrays of float.
#pragma once

#include <type_traits>

#include "cpu/common/convert.h"
#include "cpu/common/prefetch.h"

namespace tenon::cpu {

/// One fp32 in a word.
struct FloatWords {
  static constexpr int kElements = 1;
  static constexpr bool kFused = true;  ///< multiply_add needs no spare register.

  /// The next kLanes words of a row that has `count` elements left.
  template <class T>
  TENON_INLINE static Floats from_row(const T* row, int64_t count) {
    return load(row, count);
  }
  /// Stores the words of a run, given the bits of its elements.
  template <class T>
  TENON_INLINE static void store_run(float* words, Bits run, T type) {
    store(words, decode(half_of<0>(run), type));
    store(words + kLanes, decode(half_of<1>(run), type));
  }
  /// Word l holds element `offset` + l of each of kElements rows.
  template <class T>
  TENON_INLINE static Floats from_columns(const T* const* rows, int offset) {
    return load(rows[0] + offset);
  }
  /// Word l holds lane l of each of kElements vectors.
  TENON_INLINE static Floats from_floats(const Floats* x) { return x[0]; }
  TENON_INLINE static Floats multiply_add(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
};

#ifdef __AVX512BF16__
/// Two bf16 in a word. The instructions take subnormal numbers as zero.
struct Bf16Words {
  static constexpr int kElements = 2;
  static constexpr bool kFused = true;

  TENON_INLINE static Floats from_row(const Bf16* row, int64_t count) {
    return load_bytes<Floats>(row, 2 * count);
  }
  TENON_INLINE static void store_run(float* words, Bits run, Bf16 /*type*/) { store_bytes(words, run); }
  TENON_INLINE static Floats from_columns(const Bf16* const* rows, int offset) {
    return as<Floats>(widen(load_bytes<Halves>(rows[0] + offset)) |
                      widen(load_bytes<Halves>(rows[1] + offset)) << 16);
  }
  TENON_INLINE static Floats from_floats(const Floats* x) {
    const Ints interleave = lane_indices() * 0x10001 + (kLanes << 16);
    return as<Floats>(
        _mm512_permutexvar_epi16(as<__m512i>(interleave), as<__m512i>(_mm512_cvtne2ps_pbh(x[1], x[0]))));
  }
  TENON_INLINE static Floats multiply_add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
  }
};
template <class T>
using WordsOf = std::conditional_t<std::is_same_v<T, Bf16>, Bf16Words, FloatWords>;
#else
template <class T>
using WordsOf = FloatWords;
#endif

inline constexpr int kRunLength = 2 * kLanes;

/// kRunLength elements of a row, ready to multiply. Their order in the lanes is unspecified.
template <class T>
class Run {
 public:
  Run() = default;
  /// From the elements as they are stored.
  TENON_INLINE explicit Run(Bits stored) {
    if constexpr (kVectors == 1) {
      words_[0] = as<Floats>(stored);
    } else if constexpr (std::is_same_v<T, Bf16>) {
      words_[0] = as<Floats>(stored << 16);
      words_[1] = as<Floats>(stored & 0xFFFF0000U);
    } else {
      words_[0] = decode(half_of<0>(stored), T{});
      words_[1] = decode(half_of<1>(stored), T{});
    }
  }
  TENON_INLINE explicit Run(const T* row, int64_t count = kRunLength)
      : Run(load_bytes<Bits>(row, 2 * count)) {}

  TENON_INLINE Floats multiply_add(const Run& other, Floats sum) const {
    TENON_UNROLL
    for (int v = 0; v < kVectors; ++v) sum = WordsOf<T>::multiply_add(words_[v], other.words_[v], sum);
    return sum;
  }

 private:
  static constexpr int kVectors = 2 / WordsOf<T>::kElements;
  Floats words_[kVectors];
};

/// Tokens in a panel, which is an array of rows of this many words.
inline constexpr int kPanel = 64;
/// The broadcast operand, and so the result, has a multiple of this many rows.
inline constexpr int kTileRows = 8;
/// The broadcast operand is staged in an array of rows of this many words.
inline constexpr int kStageWidth = 64;

/// Calls body(integral_constant<count>) for a count from 1 to kMost.
template <int kMost, class F>
TENON_INLINE void with_constant(int count, const F& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

/// c[r][t] (+)= sum over d < depth of a[r][d] * b[d][t], for r < rows and t < tokens. b and c are panels and
/// a is a stage. Rows are rounded up to a multiple of kTileRows, and tokens to whole vectors.
struct PanelProduct {
  float* c = nullptr;
  const float* a = nullptr;
  const float* b = nullptr;
  int rows = 0, depth = 0, tokens = 0;
  bool add = false;
  const float* next_b = b;  ///< The b of the next product, which this one prefetches

  /// With kTransposed, the stage holds a[d][r]. That is attention's product with V, whose terms are summed
  /// before they meet c: one by one, those of faint keys would be rounded away.
  template <class Words, bool kTransposed = false>
  void run(WantedRows& wanted) const {
    // What the registers hold
    constexpr int kMostVectors = kLanes == 16 ? 4 : kLanes == 8 && Words::kFused ? 3 : 2;
    for (int row = 0; row < rows; row += kTileRows) {
      for (int t = 0; t < tokens; t += kMostVectors * kLanes) {
        with_constant<kMostVectors>(ceil_div(tokens - t, kLanes),
                                    [&](auto vectors) __attribute__((always_inline)) {
                                      // One vector of four rows would be too few sums to cover the latency of
                                      // a multiply-add.
                                      constexpr int kRows = vectors == 1 ? kTileRows : kTileRows / 2;
                                      for (int r = row; r < row + kTileRows; r += kRows)
                                        tile<Words, kTransposed, kRows, vectors>(r, t, wanted);
                                    });
      }
    }
  }

 private:
  template <class Words, bool kTransposed, int64_t kRows, int64_t kVectors>
  TENON_INLINE void tile(int64_t row, int64_t token, WantedRows& wanted) const {
    constexpr int64_t kRowStride = kTransposed ? 1 : kStageWidth,
                      kDepthStride = kTransposed ? kStageWidth : 1;
    constexpr int kPrefetchPeriod = 8;
    const float *words = a + row * kRowStride, *panel = b + token;
    float* out = c + row * kPanel + token;
    // Every 16 rows of a prefetch another cache line of each row of next_b.
    const int64_t to_next = 4 * (next_b - panel + smaller(row, int64_t{tokens - 1}) / 16 * 16);

    Floats sums[kRows][kVectors];
    TENON_UNROLL
    for (int64_t r = 0; r < kRows; ++r) {
      TENON_UNROLL
      for (int64_t v = 0; v < kVectors; ++v)
        sums[r][v] = add && !kTransposed ? load(out + r * kPanel + v * kLanes) : Floats{};
    }
    for (int left = depth; left > 0; left -= kPrefetchPeriod) {
      wanted.prefetch_next();
      for (int step = smaller(kPrefetchPeriod, left); step > 0;
           --step, words += kDepthStride, panel += kPanel) {
        prefetch(panel, to_next);
        Floats lanes[kVectors];
        TENON_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) lanes[v] = load(panel + v * kLanes);
        TENON_UNROLL
        for (int64_t r = 0; r < kRows; ++r) {
          const Floats word = splat(words[r * kRowStride]);
          TENON_UNROLL
          for (int64_t v = 0; v < kVectors; ++v) sums[r][v] = Words::multiply_add(lanes[v], word, sums[r][v]);
        }
      }
    }
    TENON_UNROLL
    for (int64_t r = 0; r < kRows; ++r) {
      TENON_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        float* const at = out + r * kPanel + v * kLanes;
        store(at, add && kTransposed ? load(at) + sums[r][v] : sums[r][v]);
      }
    }
  }
};

/// Fills kLanes lanes of a panel with the words of as many rows, each `size` elements long. The panel has
/// room for a multiple of kLanes words. The rows that the next call packs are `ahead` bytes on.
template <class T, class Words = WordsOf<T>>
void pack_lanes(float* panel, const T* const (&rows)[kLanes], int64_t size, int64_t ahead) {
  for (int64_t i = 0; i < size; i += kLanes * Words::kElements) {
    Floats block[kLanes];
    TENON_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      prefetch(rows[lane] + i, ahead);
      block[lane] = Words::from_row(rows[lane] + i, size - i);
    }
    transpose(block);
    TENON_UNROLL
    for (int word = 0; word < kLanes; ++word, panel += kPanel) store(panel, block[word]);
  }
}

/// The reverse, for results: copies kLanes lanes of the first `size` rows of a panel to as many rows of
/// `target`. Both sides have room for `size` rounded up to a multiple of kLanes.
template <int kWidth>
void unpack_lanes(float (&target)[kLanes][kWidth], const float* panel, int size) {
  for (int i = 0; i < size; i += kLanes) {
    Floats block[kLanes];
    TENON_UNROLL
    for (int row = 0; row < kLanes; ++row, panel += kPanel) block[row] = load(panel);
    transpose(block);
    TENON_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) store(target[lane] + i, block[lane]);
  }
}

}  // namespace tenon::cpu
