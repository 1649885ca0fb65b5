// Checks on one tensor argument. Each throws an Error that names the argument, what came and what was
// expected, and does nothing for an optional tensor that is absent.
#pragma once

#include <initializer_list>
#include <string>

#include "core/backend.h"

namespace tenon::ops {

/// In an expected shape, a size that may be anything.
inline constexpr int64_t kAny = -1;
inline constexpr std::initializer_list<DType> kFloats = {DType::BF16, DType::F16, DType::F32};
/// The longest row of int8 codes whose sum of products cannot overflow an int32.
inline constexpr int kMaxInt8Row = (1 << 17) - 1;

std::string describe(DType type);
std::string describe(Device device);
std::string describe(double number);

[[noreturn]] void reject(std::string_view name, const std::string& came, const std::string& expected);
void require_finite(std::string_view name, double value);
/// Requires a finite `value` of at least `low`.
void require_at_least(std::string_view name, double value, double low);
void require_between(std::string_view name, int value, int low, int high);
template <class Enum>
void require_enum(std::string_view name, Enum value, Enum last) {
  require_between(name, static_cast<int>(value), 0, static_cast<int>(last));
}

class Argument {
 public:
  Argument() = default;
  Argument(const char* name, const Tensor& tensor) : name_(name), tensor_(&tensor) {}

  const char* name() const { return name_; }
  const Tensor& tensor() const { return *tensor_; }
  explicit operator bool() const { return static_cast<bool>(*tensor_); }

  /// The view describes real memory: sizes and strides are in range, and the pointer is usable.
  const Argument& well_formed() const;
  const Argument& type(std::initializer_list<DType> allowed) const;
  const Argument& rank(int low, int high) const;
  const Argument& shape(std::initializer_list<int64_t> expected) const;
  /// The shape is `other`'s, with `last` as the last size unless that is kAny.
  const Argument& shape_of(const Argument& other, int64_t last = kAny) const;
  const Argument& size_in(int dim, int64_t low, int64_t high) const;
  const Argument& dense_rows() const;
  const Argument& contiguous() const;
  const Argument& one_float() const;
  const Argument& one_int() const;
  /// This is given if and only if `other` is.
  const Argument& given_with(const Argument& other) const;

  [[noreturn]] void reject_shape(const std::string& expected) const;
  [[noreturn]] void reject_strides(const std::string& expected) const;

  int64_t elements() const;
  int size(int dim) const { return *this ? static_cast<int>(tensor_->size(dim)) : 0; }
  /// 0 for a dimension with one index, whose stride means nothing.
  int64_t stride(int dim) const { return size(dim) > 1 ? tensor_->stride(dim) : 0; }
  DType dtype() const { return tensor_->dtype; }
  template <class T = void>
  T* data() const {
    return *this ? static_cast<T*>(tensor_->data) : nullptr;
  }

  /// [..., inner, N] as rows found by two indices; the dimensions before `inner` must share one stride.
  Rows rows() const;
  /// [..., N] as rows found by one index.
  Rows flat_rows() const;
  int64_t row_count() const;
  int64_t inner_rows() const { return tensor_->rank >= 2 ? size(-2) : 1; }

 private:
  int64_t merged_stride(int dims) const;

  const char* name_ = "";
  const Tensor* tensor_ = nullptr;
};

}  // namespace tenon::ops
