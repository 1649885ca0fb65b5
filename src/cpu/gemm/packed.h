// Reading packed weights (include/tenon/packed.h). A vector of a strip holds one chunk of kVectorRows rows,
// so lane l has word l % 4 of row l / 4. Element e of that word is the chunk's column e / 2 * 8 + l % 4 * 2 +
// e % 2.
#pragma once

#include "cpu/common/convert.h"
#include "ops/gemm/packed.h"

namespace tenon::cpu {

inline constexpr int kVectorRows = kLanes / 4;
inline constexpr int kStripVectors = ops::kStripRows / kVectorRows;

// Each kind of code gives element e of every word as a float, times gain(e), which is a power of two.

template <int kBits>
struct IntegerCodes {
  static constexpr WeightFormat kFormat = kBits == 4 ? WeightFormat::Int4 : WeightFormat::Int8;
  static constexpr int kElements = 32 / kBits;

  /// A code is masked where it lies, which spares a shift. Only the last would be taken for a sign.
  static constexpr float gain(int e) {
    return e + 1 == kElements ? 1 : static_cast<float>(1U << first_bit(e));
  }
  TENON_INLINE static Floats element(Bits words, int e) {
    return to_floats(
        as<Ints>(e + 1 == kElements ? words >> first_bit(e) : words & ((1U << kBits) - 1) << first_bit(e)));
  }

 private:
  static constexpr int first_bit(int e) { return kBits == 8 ? 8 * e : e / 2 * 4 + e % 2 * 16; }
};

struct Fp4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::Fp4;
  static constexpr int kElements = 8;

  static constexpr float gain(int /*e*/) { return 1; }
  TENON_INLINE static Floats element(Bits words, int e) {
    const int first_bit = e / 2 * 4 + e % 2 * 16;
    const Bits code = words >> first_bit;
#if defined(__AVX512F__)
    const Floats table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps(as<__m512i>(code), table);
#elif defined(__AVX2__)
    const Floats magnitude = _mm256_permutevar8x32_ps(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}, as<__m256i>(code));
    return as<Floats>(as<Bits>(magnitude) | (words << (28 - first_bit) & kSignBit));
#else
    return from_e2m1(code);
#endif
  }
};

template <class Fp8>
struct Fp8Codes {
  static constexpr WeightFormat kFormat = WeightFormat::Fp8;
  static constexpr int kElements = 4;

  static constexpr float gain(int /*e*/) { return kFnuz ? 0x1p-7F : 0x1p-8F; }
  /// By way of the fields of an fp16, which leave the number times its gain.
  TENON_INLINE static Floats element(Bits words, int e) {
    const Bits code = words >> (8 * e) & 0xFF;
    const auto nan = as<Bits>(kFnuz ? code == 0x80 : (code & 0x7F) == 0x7F);
    return as<Floats>(as<Bits>(decode(narrow((code + (code & 0x80)) << 7), F16{})) | nan);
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
    return codes_ + column / kChunkColumns * kChunkBytes * ops::kStripRows;
  }
  TENON_INLINE Bits words(int column, int v) const {
    return load_bytes<Bits>(chunks(column) + v * sizeof(Bits));
  }

  TENON_INLINE RowValues scales(int group) const {
    return of_rows(
        group, [&](int64_t index) __attribute__((always_inline)) {
          if constexpr (Codes::kFormat == WeightFormat::Fp4) {
            return as<Floats>((bytes(w_.scales, index) << 20) + as<uint32_t>(ops::fp4_scale(0)));
          } else {
            return w_.scales ? load(static_cast<const T*>(w_.scales) + index) : splat(1);
          }
        });
  }
  TENON_INLINE RowValues zeros(int group) const {
    return of_rows(
        group, [&](int64_t index) __attribute__((always_inline)) {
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
          return (Codes::element(own, e) * (1 / Codes::gain(e)) - z) * s;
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
    }
    (EveryLane{});
  }

  /// Each four lanes go to their own row.
  template <class Element>
  TENON_INLINE static void store_rows(Element* target, int64_t stride, Floats x) {
    [&]<int... kRow>(std::integer_sequence<int, kRow...>) {
      (store_bytes(target + kRow * stride,
                   __builtin_shufflevector(x, x, 4 * kRow, 4 * kRow + 1, 4 * kRow + 2, 4 * kRow + 3)),
       ...);
    }
    (std::make_integer_sequence<int, kVectorRows>{});
  }

  const ops::PackedMatrices& w_;
  const uint8_t* codes_;
  int64_t first_group_;
};

}  // namespace tenon::cpu
