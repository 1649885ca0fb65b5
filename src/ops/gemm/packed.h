// Packed weights as kernels see them. include/tenon/packed.h has the formula and the layout.
#pragma once

#include "core/views.h"
#include "tenon/packed.h"

namespace tenon::ops {

inline constexpr int kStripRows = 16;
/// K is padded to whole runs of this many columns: one chunk of 4-bit codes, or two of 8-bit ones.
inline constexpr int kRunColumns = 32;

TENON_INLINE constexpr int code_bits(WeightFormat format) {
  return format == WeightFormat::Int4 || format == WeightFormat::Fp4 ? 4 : 8;
}
TENON_INLINE constexpr bool is_integer(WeightFormat format) {
  return format == WeightFormat::Int4 || format == WeightFormat::Int8;
}
TENON_INLINE constexpr int default_zero(WeightFormat format) { return 1 << (code_bits(format) - 1); }

/// What a scale byte of WeightFormat::Fp4 stands for.
TENON_INLINE constexpr float fp4_scale(std::uint32_t byte) {
  return __builtin_bit_cast(float, (byte << 20) + ((127U - 29) << 23));
}

/// One matrix, or one for each expert. A row's next chunk, scale or zero point is kStripRows of them further.
struct PackedMatrices {
  const std::uint8_t* codes = nullptr;
  const void* scales = nullptr;         ///< Null if the group is the whole row
  const std::uint8_t* zeros = nullptr;  ///< Null for `default_zero`
  const float* row_scales = nullptr;    ///< Null for ones
  int n = 0;
  int chunks = 0, groups = 0;  ///< In a row
  int group_shift = 0;         ///< Column k is in group k >> group_shift.
  WeightFormat format = WeightFormat::Int4;
  DType code_dtype = DType::Other;  ///< Tells the flavours of fp8 apart

  TENON_INLINE explicit operator bool() const { return codes != nullptr; }
  TENON_INLINE int strips() const { return static_cast<int>(ceil_div<unsigned>(n, kStripRows)); }
  TENON_INLINE const std::uint8_t* first_chunk(int matrix, int row) const {
    return codes + 16 * place(matrix, row, chunks);
  }
  /// The index of the row's first scale, and of its first zero point.
  TENON_INLINE int64_t first_group(int matrix, int row) const { return place(matrix, row, groups); }
  TENON_INLINE float row_scale(int matrix, int row) const {
    return row_scales != nullptr ? row_scales[int64_t{matrix} * n + row] : 1;
  }
  /// Of codes, scales and zero points.
  TENON_INLINE int row_bytes() const {
    const int scale_bytes = scales == nullptr ? 0 : format == WeightFormat::Fp4 ? 1 : 2;
    return 16 * chunks + groups * (scale_bytes + (zeros != nullptr ? 1 : 0));
  }

 private:
  TENON_INLINE int64_t place(unsigned matrix, unsigned row, unsigned per_row) const {
    const std::uint64_t strip = matrix * strips() + row / kStripRows;
    return static_cast<int64_t>(strip * (per_row * kStripRows) + row % kStripRows);
  }
};

}  // namespace tenon::ops
