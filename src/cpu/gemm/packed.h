// Reading packed weights (include/tenon/packed.h). A vector of a strip holds one chunk of kVectorRows rows,
// so lane l has word l % 4 of row l / 4. Element e of that word is the chunk's column e / 2 * 8 + l % 4 * 2 +
// e % 2.
#pragma once

#include "cpu/gemm/code_words.h"
#include "ops/gemm/packed.h"

namespace tenon::cpu {

inline constexpr int kVectorRows = kLanes / 4;
inline constexpr int kStripVectors = ops::kStripRows / kVectorRows;
inline constexpr int64_t kPieceBytes = kChunkBytes * ops::kStripRows;  ///< One chunk of each row of a strip

/// Where element e of a word of 4-bit codes starts.
constexpr int nibble_bit(int e) { return e / 2 * 4 + e % 2 * 16; }

// Each kind of code gives element e of every word as a float: (code + offset(e)) * gain(e), where the gain is
// a power of two, and the offset depends only on whether e is odd.

template <int kBits>
struct IntegerCodes {
  static constexpr WeightFormat kFormat = kBits == 4 ? WeightFormat::Int4 : WeightFormat::Int8;
  static constexpr int kElements = 32 / kBits;

  static constexpr float offset(int e) { return in_mantissa(e) ? 16 : 0; }
  /// A code is masked where it lies, which spares a shift. Only the last would be taken for a sign.
  static constexpr float gain(int e) {
    return in_mantissa(e) || e + 1 == kElements ? 1 : static_cast<float>(1U << first_bit(e));
  }
  TENON_INLINE static Floats element(Bits words, int e) {
    const int bit = first_bit(e);
    if (in_mantissa(e))
      return as<Floats>(((bit < 19 ? words << (19 - bit) : words >> (bit - 19)) & 15 << 19) |
                        as<uint32_t>(16.0F));
    return to_floats(as<Ints>(e + 1 == kElements ? words >> bit : words & ((1U << kBits) - 1) << bit));
  }

 private:
  static constexpr int first_bit(int e) { return kBits == 8 ? 8 * e : nibble_bit(e); }
  /// Zen 2 has one pipe for conversions, so with AVX2 some codes go to the top of 16's mantissa instead.
  static constexpr bool in_mantissa(int e) { return kLanes == 8 && kBits == 4 && e % 2 == 1; }
};

struct Fp4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::Fp4;
  static constexpr int kElements = 8;

  static constexpr float offset(int /*e*/) { return 0; }
#if defined(__AVX512F__)
  static constexpr float gain(int /*e*/) { return 1; }
  TENON_INLINE static Floats element(Bits words, int e) {
    const Floats table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps(as<__m512i>(words >> nibble_bit(e)), table);
  }
#elif defined(__AVX2__)
  static constexpr float gain(int /*e*/) { return 0x1p25F; }
  /// One lookup gives four elements as twice their value, in signed bytes. A second moves one to a lane's
  /// top.
  TENON_INLINE static Floats element(Bits words, int e) {
    const __m128i table = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    const Bits codes = words >> nibble_bit(e) % 8 & 0x0F0F0F0F;
    const __m256i doubled = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), as<__m256i>(codes));
    const Ints to_top = (lane_indices() % 4 * 4 + nibble_bit(e) / 8) << 24 | 0x808080;
    return to_floats(as<Ints>(_mm256_shuffle_epi8(doubled, as<__m256i>(to_top))));
  }
#else
  static constexpr float gain(int /*e*/) { return 1; }
  TENON_INLINE static Floats element(Bits words, int e) { return from_e2m1(words >> nibble_bit(e)); }
#endif
};

template <class Fp8>
struct Fp8Codes {
  static constexpr WeightFormat kFormat = WeightFormat::Fp8;
  static constexpr int kElements = 4;

  static constexpr float offset(int /*e*/) { return 0; }
  static constexpr float gain(int /*e*/) { return kFnuz ? 0x1p-7F : 0x1p-8F; }
  /// By way of the fields of an fp16, which leave the number times its gain.
  TENON_INLINE static Floats element(Bits words, int e) {
    const Bits halves = fp8_as_f16<Fp8>(as<Shorts>(e % 2 == 0 ? words << 8 : words) >> 8);
    return decode(narrow(e < 2 ? halves & 0xFFFF : halves >> 16), F16{});
  }

 private:
  static constexpr bool kFnuz = std::is_same_v<Fp8, E4m3fnuz>;
};

template <class F>
void with_codes(const ops::PackedMatrices& w, const F& body) {
  if (w.format == WeightFormat::Fp4) return body(Fp4Codes{});
  if (w.format == WeightFormat::Fp8)
    return with_fp8_type(w.code_dtype, [&]<class T>(T) { body(Fp8Codes<T>{}); });
  w.format == WeightFormat::Int4 ? body(IntegerCodes<4>{}) : body(IntegerCodes<8>{});
}

/// A number for each row of a strip.
struct RowValues {
  Floats parts[ops::kStripRows / kLanes];

  /// In each lane of the strip's vector v, that of its row.
  TENON_INLINE Floats of_vector(int v) const {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps(as<__m512i>(lane_indices() / 4 + v * kVectorRows), parts[0]);
#elif defined(__AVX2__)
    return _mm256_permutevar8x32_ps(parts[v / 4], as<__m256i>(lane_indices() / 4 + v % 4 * kVectorRows));
#else
    return splat(parts[v / 4][v % 4]);
#endif
  }
};

/// 16 rows of one matrix. T is the type of x, and so of most scales.
template <class Codes, class T>
class Strip {
 public:
  static constexpr bool kInteger = ops::is_integer(Codes::kFormat);
  static constexpr int kChunkColumns = 4 * Codes::kElements;

  Strip(const ops::PackedMatrices& w, int matrix, int first_row)
      : w_(w), codes_(w.first_chunk(matrix, first_row)), first_group_(w.first_group(matrix, first_row)) {}

  TENON_INLINE const uint8_t* chunks(int column) const {
    return codes_ + column / kChunkColumns * kPieceBytes;
  }
  TENON_INLINE Bits words(int column, int v) const {
    return load_bytes<Bits>(chunks(column) + v * sizeof(Bits));
  }

  TENON_INLINE RowValues scales(int group) const {
    return of_rows(group, [&](int64_t index) __attribute__((always_inline)) {
      if constexpr (Codes::kFormat == WeightFormat::Fp4) {
        return as<Floats>((bytes(w_.scales, index) << 20) + as<uint32_t>(ops::fp4_scale(0)));
      } else {
        return w_.scales ? load(static_cast<const T*>(w_.scales) + index) : splat(1);
      }
    });
  }
  TENON_INLINE RowValues zeros(int group) const {
    return of_rows(group, [&](int64_t index) __attribute__((always_inline)) {
      return w_.zeros ? to_floats(as<Ints>(bytes(w_.zeros, index)))
                      : splat(ops::default_zero(Codes::kFormat));
    });
  }

  /// Stores `count` columns from `first` on, rounded up to whole chunks, in rows that are `stride` apart. The
  /// row scales are left out.
  template <class Element>
  void widen(Element* rows, int64_t stride, int first, int count) const {
    for (int column = 0; column < count; column += 16) {
      const int k = first + column;
      const RowValues scale = scales(k >> w_.group_shift),
                      zero = kInteger ? zeros(k >> w_.group_shift) : RowValues{};
      const int half = k % kChunkColumns / 16;
      for (int v = 0; v < kStripVectors; ++v) {
        const Bits own = words(k, v) >> (8 * half);  // The next four elements take the place of the first.
        const Floats s = scale.of_vector(v), z = zero.of_vector(v);
        const auto value = [&](int e) __attribute__((always_inline)) {
          return (Codes::element(own, e) * (1 / Codes::gain(e)) - (z + Codes::offset(e))) * s;
        };
        Element* const target = rows + v * kVectorRows * stride + column;
        TENON_UNROLL
        for (int pair = 0; pair < 2; ++pair) {
          const Floats even = value(2 * pair), odd = value(2 * pair + 1);
          if constexpr (sizeof(Element) == 2) {
            store_rows(target + 8 * pair, stride, as<Floats>(widen_bits(even) | widen_bits(odd) << 16));
          } else {
            store_rows(target + 8 * pair, stride, zip<0>(even, odd));
            store_rows(target + 8 * pair + 4, stride, zip<1>(even, odd));
          }
        }
      }
    }
  }

 private:
  TENON_INLINE static Bits bytes(const void* data, int64_t index) {
    return cpu::widen(widen_to_halves(load_bytes<Bytes>(static_cast<const uint8_t*>(data) + index)));
  }
  TENON_INLINE static Bits widen_bits(Floats x) { return cpu::widen(encode(x, Bf16{})); }

  template <class F>
  TENON_INLINE RowValues of_rows(int group, const F& read) const {
    RowValues values;
    TENON_UNROLL
    for (int i = 0; i < ops::kStripRows / kLanes; ++i)
      values.parts[i] = read(first_group_ + int64_t{group} * ops::kStripRows + i * kLanes);
    return values;
  }

  /// Within each four lanes, alternates the first (0) or second (1) halves of a and b.
  template <int kWhich>
  TENON_INLINE static Floats zip(Floats a, Floats b) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(a, b,
                                     (kLane / 4 * 4 + 2 * kWhich + kLane % 4 / 2 + kLane % 2 * kLanes)...);
    }(EveryLane{});
  }

  /// Each four lanes go to their own row.
  template <class Element>
  TENON_INLINE static void store_rows(Element* target, int64_t stride, Floats x) {
    [&]<int... kRow>(std::integer_sequence<int, kRow...>) {
      (store_bytes(target + kRow * stride,
                   __builtin_shufflevector(x, x, 4 * kRow, 4 * kRow + 1, 4 * kRow + 2, 4 * kRow + 3)),
       ...);
    }(std::make_integer_sequence<int, kVectorRows>{});
  }

  const ops::PackedMatrices& w_;
  const uint8_t* codes_;
  int64_t first_group_;
};

}  // namespace tenon::cpu
