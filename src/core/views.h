// The pieces that problems are made of. A problem is a call after validation: plain data that a kernel can
// trust and take by value. Strides count elements; a null pointer is an optional tensor left out.
#pragma once

#include <cstdint>

#include "tenon/tensor.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define TENON_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define TENON_INLINE inline __attribute__((always_inline))
#endif

namespace tenon::ops {

using std::int64_t;

template <class T>
TENON_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
TENON_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
template <class T>
TENON_INLINE constexpr T clamped(T value, T low, T high) {
  return larger(low, smaller(value, high));
}
template <class T, class U>
TENON_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

TENON_INLINE constexpr bool is_fp8(DType type) { return type == DType::E4M3FN || type == DType::E4M3FNUZ; }
TENON_INLINE constexpr float fp8_max(DType type) { return type == DType::E4M3FN ? 448.0F : 240.0F; }

/// Widths, lengths and window bounds are at most this, so that sums of two or three of them fit an int.
inline constexpr int kMaxLength = 1 << 29;

/// The least amax that a computed scale is taken from, so that a row of zeros has a positive scale.
inline constexpr float kMinAmax = 1e-10F;

inline bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// Contiguous rows found by two indices, such as (token, head).
struct Rows {
  void* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;

  TENON_INLINE int64_t offset(int64_t outer, int64_t inner = 0) const {
    return outer * outer_stride + inner * inner_stride;
  }
  template <class T>
  TENON_INLINE T* row(int64_t outer, int64_t inner = 0) const {
    return static_cast<T*>(data) + offset(outer, inner);
  }
  /// Whether every row starts on a multiple of `elements` elements of `element_bytes` each.
  bool aligned(int64_t element_bytes, int64_t elements = 8) const {
    return is_aligned(data, element_bytes * elements) && outer_stride % elements == 0 &&
           inner_stride % elements == 0;
  }
};

/// The addresses from a view's first byte to just past its last.
struct Extent {
  int64_t begin = 0, end = 0;

  Extent() = default;
  Extent(const void* data, int64_t bytes)
      : begin(reinterpret_cast<std::intptr_t>(data)), end(begin + bytes) {}
  bool meets(Extent other) const { return begin < other.end && other.begin < end; }
};

/// Divides a non-negative int32 by a constant with one multiplication (Granlund and Montgomery).
struct Divisor {
  int value = 1;
  int shift = 31;
  std::uint32_t multiplier = 1U << 31;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor) {
    while ((int64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift, divisor));
  }
  TENON_INLINE int divide(int n) const {
    return static_cast<int>((std::uint64_t{multiplier} * static_cast<std::uint32_t>(n)) >> shift);
  }
};

}  // namespace tenon::ops
