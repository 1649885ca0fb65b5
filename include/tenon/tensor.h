// A strided view of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#define TENON_API __attribute__((visibility("default")))

namespace tenon {

/// An element of E2M1X2 is a byte of two fp4 codes; E8M0 is a power of two.
enum class DType : std::uint8_t { Other, BF16, F16, F32, E4M3FN, E4M3FNUZ, I8, U8, I32, I64, E2M1X2, E8M0 };

/// Bytes in one element; 0 for `DType::Other`, which stands for any type that no operator takes.
constexpr int size_of(DType type) {
  switch (type) {
    case DType::E4M3FN:
    case DType::E4M3FNUZ:
    case DType::I8:
    case DType::U8:
    case DType::E2M1X2:
    case DType::E8M0:
      return 1;
    case DType::BF16:
    case DType::F16:
      return 2;
    case DType::F32:
    case DType::I32:
      return 4;
    case DType::I64:
      return 8;
    case DType::Other:
      break;
  }
  return 0;
}

enum class DeviceType : std::uint8_t { Cpu, Gpu };

struct Device {
  DeviceType type = DeviceType::Cpu;
  int index = 0;
  bool operator==(const Device&) const = default;
};

/// Strides count elements. A default-constructed Tensor is an optional argument left out.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::Other;
  Device device;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view with no gaps.
  TENON_API static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                                     Device device = {});

  explicit operator bool() const { return rank >= 0; }
  /// A negative `dim` counts from the last dimension.
  std::int64_t size(int dim) const { return shape[dim < 0 ? dim + rank : dim]; }
  std::int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }
};

}  // namespace tenon
