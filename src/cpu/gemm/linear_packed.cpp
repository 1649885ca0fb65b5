// The streaming linear kernel for packed weights (packed.h) and 16-bit tokens:
//   out[m, n] = row_scale[n] * sum_g scale[n, g] * (sum_k x[m, k] * code[n, k] - zero[n, g] * sum_k x[m, k])
// plus bias[n], where k runs over a span g: a group, or 128 columns of a longer one. An item is a strip of 16
// rows, which lies in memory in the order that it is read.
//
// The few tokens are made into floats once, in the order of a chunk's elements and divided by their gains.
// For integer codes, two numbers for each span follow them: their sum, and their product with the offsets.
#include "cpu/gemm/linear.h"
#include "cpu/gemm/packed.h"

namespace tenon::cpu {
namespace {

constexpr int kPassTokens = kLanes == 16 ? 4 : 2;

int padded_columns(const LinearProblem& p) { return round_up(p.k, ops::kRunColumns); }
int span_columns(const LinearProblem& p) { return 1 << smaller(p.packed.group_shift, 7); }

/// Four floats, in every four lanes.
TENON_INLINE Floats repeat_four(const float* four) {
#if defined(__AVX512F__)
  return _mm512_broadcast_f32x4(_mm_loadu_ps(four));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(four));
#else
  return load(four);
#endif
}

template <class Codes, class T>
void pack(const LinearProblem& p, float* scratch, int /*first_token*/) {
  const int columns = padded_columns(p), span = span_columns(p);
  for (int token = 0; token < p.m; ++token, scratch += scratch_width(p.k)) {
    Floats sum{};
    for (int first = 0; first < columns; first += ops::kRunColumns) {
      alignas(kCacheLine) float run[ops::kRunColumns] = {};
      for (int i = 0; i < smaller(ops::kRunColumns, p.k - first); i += kLanes) {
        store(run + i, load(p.x.row<T>(token) + first + i, p.k - first - i));
        sum += load(run + i);
      }
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) {
        TENON_UNROLL
        for (int j = 0; j < 4; ++j)
          scratch[first + 4 * e + j] =
              run[e / 2 * 8 + 2 * j + e % 2] * (1 / Codes::gain(e % Codes::kElements));
      }
      const int end = first + ops::kRunColumns;
      if (!ops::is_integer(Codes::kFormat) || (end % span != 0 && end != columns)) continue;
      float* const sums = scratch + columns + first / span * 2;
      sums[0] = sum_lanes(sum);
      sums[1] =
          sum_lanes(sum * (lane_indices() % 2 == 0 ? splat(Codes::offset(0)) : splat(Codes::offset(1))));
      sum = Floats{};
    }
  }
}

/// kTokens tokens times a strip.
template <class Codes, class T, int kTokens>
class Pass {
 public:
  Pass(const LinearProblem& p, const float* tokens, int first_row)
      : p_(p), strip_(p.packed, p.expert, first_row), tokens_(tokens), width_(scratch_width(p.k)) {}

  void run(float (*out)[kStreamBlock]) {
    const int columns = padded_columns(p_), span = larger(span_columns(p_), kChunkColumns);
    for (int first = 0, index = 0; first < columns; first += span, ++index) {
      const int group = first >> p_.packed.group_shift;
      const RowValues scales = strip_.scales(group);
      if (Codes::kFormat == WeightFormat::Fp4 && p_.packed.group_shift == 4) {
        add<0, Codes::kElements / 2>(first, first + span, scales);
        add<Codes::kElements / 2, Codes::kElements>(first, first + span, strip_.scales(group + 1));
      } else {
        add<0, Codes::kElements>(first, smaller(first + span, columns), scales);
      }
      if constexpr (kInteger) take_zeros(scales, strip_.zeros(group), columns + 2 * index);
    }
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kStripVectors; ++v) {
        const Floats pairs = totals_[t][v] + swap_lanes<1>(totals_[t][v]),
                     rows = pairs + swap_lanes<2>(pairs);
        TENON_UNROLL
        for (int r = 0; r < kVectorRows; ++r) out[t][v * kVectorRows + r] = rows[4 * r];
      }
      for (int i = 0; i < kStreamBlock; i += kLanes)
        store(out[t] + i, load(out[t] + i) - excess_[t].parts[i / kLanes]);
    }
  }

 private:
  static constexpr int kChunkColumns = Strip<Codes, T>::kChunkColumns;
  static constexpr bool kInteger = Strip<Codes, T>::kInteger;
  /// Half the registers hold sums, or sums and what the elements of a word of floats share.
  static constexpr int kPassVectors = kInteger ? smaller(kStripVectors, 4 * kPassTokens / kTokens) : 4;

  /// Adds elements kBegin ... kEnd - 1 of the chunks of those columns.
  template <int kBegin, int kEnd>
  TENON_INLINE void add(int first, int end, const RowValues& scales) {
    TENON_UNROLL
    for (int part = 0; part < kStripVectors; part += kPassVectors) {
      Floats sums[kTokens][kPassVectors] = {};
      const uint8_t* chunks = strip_.chunks(first) + part * sizeof(Bits);
      for (int64_t column = first; column < end; column += kChunkColumns, chunks += kPieceBytes) {
        TENON_UNROLL
        for (int line = 0; kBegin == 0 && line < kPassVectors * 4 * kLanes; line += kCacheLine)
          prefetch(chunks + line, kPrefetchDistance);
        TENON_UNROLL
        for (int e = kBegin; e < kEnd; ++e) {
          // Hides that the words were loaded before: the compiler would keep them, and spill the sums.
          if constexpr (kInteger) asm volatile("" : "+r"(chunks));
          Floats x[kTokens];
          TENON_UNROLL
          for (int t = 0; t < kTokens; ++t) x[t] = repeat_four(tokens_ + t * width_ + column + 4 * e);
          TENON_UNROLL
          for (int v = 0; v < kPassVectors; ++v) {
            const Floats codes = Codes::element(load_bytes<Bits>(chunks + v * sizeof(Bits)), e);
            TENON_UNROLL
            for (int t = 0; t < kTokens; ++t) sums[t][v] = fma(x[t], codes, sums[t][v]);
          }
        }
      }
      TENON_UNROLL
      for (int v = 0; v < kPassVectors; ++v) {
        const Floats scale = scales.of_vector(part + v);
        TENON_UNROLL
        for (int t = 0; t < kTokens; ++t) totals_[t][part + v] = fma(sums[t][v], scale, totals_[t][part + v]);
      }
    }
  }

  /// Each token's two numbers for the span start at its element `place`.
  TENON_INLINE void take_zeros(const RowValues& scales, const RowValues& zeros, int place) {
    TENON_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const float* const sums = tokens_ + t * width_ + place;
      TENON_UNROLL
      for (int i = 0; i < kStreamBlock / kLanes; ++i) {
        Floats& excess = excess_[t].parts[i];
        excess = fma(scales.parts[i], fma(zeros.parts[i], splat(sums[0]), splat(sums[1])), excess);
      }
    }
  }

  Floats totals_[kTokens][kStripVectors] = {};
  RowValues excess_[kTokens] = {};  ///< What the zero points and offsets take off
  const LinearProblem& p_;
  const Strip<Codes, T> strip_;
  const float* tokens_;
  const int64_t width_;
};

template <class Codes, class T>
void multiply(const LinearProblem& p, const float* scratch, int block) {
  static_assert(kStreamBlock == ops::kStripRows);
  const int first_row = block * kStreamBlock, rows = smaller(kStreamBlock, p.n - first_row);
  alignas(kCacheLine) float sums[kMostStreamTokens][kStreamBlock];
  for (int token = 0; token < p.m;) {
    const float* tokens = scratch + token * scratch_width(p.k);
    const bool many = p.m - token >= kPassTokens;
    many ? Pass<Codes, T, kPassTokens>(p, tokens, first_row).run(sums + token)
         : Pass<Codes, T, 1>(p, tokens, first_row).run(sums + token);
    token += many ? kPassTokens : 1;
  }
  for (int token = 0; token < p.m; ++token) {
    for (int r = 0; p.packed.row_scales && r < rows; ++r)
      sums[token][r] *= p.packed.row_scale(p.expert, first_row + r);
    finish(p, token, first_row, rows, sums[token]);
  }
}

}  // namespace

LinearSteps packed_stream_steps(const LinearProblem& p) {
  LinearSteps steps;
  with_codes(p.packed, [&]<class Codes>(Codes /*tag*/) {
    with_16_bit_type(p.dtype, [&]<class T>(T) { steps = {pack<Codes, T>, multiply<Codes, T>}; });
  });
  return steps;
}

}  // namespace tenon::cpu
