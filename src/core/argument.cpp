#include "core/argument.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <span>
#include <sstream>

namespace tenon {

Tensor Tensor::contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::uint64_t stride = 1;  // Unsigned: an operator rejects a shape that overflows, or a rank too high.
  for (int dim = std::min(tensor.rank, kMaxRank) - 1; dim >= 0; --dim) {
    tensor.shape[dim] = shape.begin()[dim];
    tensor.strides[dim] = static_cast<std::int64_t>(stride);
    stride *= tensor.shape[dim];
  }
  return tensor;
}

namespace ops {
namespace {

std::string list(const int64_t* values, std::size_t count, bool wildcards = false) {
  std::string text = "[";
  for (const int64_t value : std::span(values, count)) {
    if (text.size() > 1) text += ", ";
    text += wildcards && value == kAny ? "*" : std::to_string(value);
  }
  return text + "]";
}

}  // namespace

std::string describe(DType type) {
  constexpr std::array kNames = {
      "an unsupported type", "bfloat16",      "float16", "float32", "float8_e4m3fn",
      "float8_e4m3fnuz",     "int8",          "uint8",   "int32",   "int64",
      "float4_e2m1fn_x2",    "float8_e8m0fnu"};
  return size_of(type) > 0 ? kNames[static_cast<int>(type)] : kNames[0];
}

std::string describe(Device device) {
  return device.type == DeviceType::Cpu ? "the CPU" : "GPU " + std::to_string(device.index);
}

std::string describe(double number) {
  std::ostringstream text;
  text << number;
  return text.str();
}

void reject(std::string_view name, const std::string& came, const std::string& expected) {
  throw Error{StatusCode::InvalidArgument, std::string(name) + " " + came + ", expected " + expected};
}

void require_finite(std::string_view name, double value) {
  if (!std::isfinite(value)) reject(name, "is " + describe(value), "a finite value");
}

void require_at_least(std::string_view name, double value, double low) {
  if (!std::isfinite(value) || value < low) {
    reject(name, "is " + describe(value), "a finite value of at least " + describe(low));
  }
}

void require_between(std::string_view name, int value, int low, int high) {
  if (value >= low && value <= high) return;
  reject(name, "is " + std::to_string(value), std::to_string(low) + " to " + std::to_string(high));
}

void Argument::reject_shape(const std::string& expected) const {
  reject(name_, "has shape " + list(tensor_->shape.data(), tensor_->rank), expected);
}

void Argument::reject_strides(const std::string& expected) const {
  reject(name_, "has strides " + list(tensor_->strides.data(), tensor_->rank), expected);
}

const Argument& Argument::well_formed() const {
  if (!*this) return *this;
  rank(0, Tensor::kMaxRank);
  constexpr double kLimit = 0x1p56;
  double count = 1;
  double span = 0;
  for (int dim = 0; dim < tensor_->rank; ++dim) {
    const int64_t size = tensor_->shape[dim];
    if (size < 0 || size > INT_MAX) reject_shape("sizes from 0 to 2^31 - 1");
    if (stride(dim) < 0) reject_strides("none to be negative");
    count *= static_cast<double>(std::max<int64_t>(size, 1));
    span += static_cast<double>(size) * static_cast<double>(stride(dim));
  }
  if (count > kLimit) reject_shape("at most 2^56 elements");
  if (span > kLimit) reject_strides("a view that spans at most 2^56 elements");
  const auto address = reinterpret_cast<std::uintptr_t>(tensor_->data);
  if (elements() > 0 && (address == 0 || address % std::max(size_of(dtype()), 1) != 0)) {
    reject(name_, "has a null or misaligned pointer", "one aligned to its element size");
  }
  return *this;
}

const Argument& Argument::type(std::initializer_list<DType> allowed) const {
  if (!*this || std::ranges::find(allowed, dtype()) != allowed.end()) return *this;
  std::string expected;
  for (const DType type : allowed) expected += (expected.empty() ? "" : " or ") + describe(type);
  reject(name_, (size_of(dtype()) > 0 ? "has type " : "has ") + describe(dtype()), expected);
}

const Argument& Argument::rank(int low, int high) const {
  if (!*this || (tensor_->rank >= low && tensor_->rank <= high)) return *this;
  reject(name_, "has rank " + std::to_string(tensor_->rank),
         std::to_string(low) + (high > low ? " to " + std::to_string(high) : ""));
}

const Argument& Argument::shape(std::initializer_list<int64_t> expected) const {
  const auto fits = [](int64_t want, int64_t got) { return want == kAny || want == got; };
  if (!*this || std::ranges::equal(expected, std::span(tensor_->shape.data(), tensor_->rank), fits)) {
    return *this;
  }
  reject_shape(list(expected.begin(), expected.size(), true));
}

const Argument& Argument::shape_of(const Argument& other, int64_t last) const {
  if (!*this) return *this;
  auto expected = other.tensor().shape;
  const int rank = other.tensor().rank;
  if (last != kAny) expected[rank - 1] = last;
  if (tensor_->rank != rank ||
      !std::equal(expected.begin(), expected.begin() + rank, tensor_->shape.begin())) {
    reject_shape(list(expected.data(), rank));
  }
  return *this;
}

const Argument& Argument::size_in(int dim, int64_t low, int64_t high) const {
  if (!*this || (size(dim) >= low && size(dim) <= high)) return *this;
  const std::string range = high >= INT_MAX ? "at least " + std::to_string(low)
                                            : std::to_string(low) + " to " + std::to_string(high);
  reject_shape("dimension " + std::to_string(dim < 0 ? dim + tensor_->rank : dim) + " to be " + range);
}

const Argument& Argument::dense_rows() const {
  if (*this && size(-1) > 1 && stride(-1) != 1 && elements() > 0) reject_strides("a last stride of 1");
  return *this;
}

const Argument& Argument::contiguous() const {
  if (elements() == 0) return *this;
  int64_t expected = 1;
  for (int dim = tensor_->rank - 1; dim >= 0; --dim) {
    if (size(dim) > 1 && stride(dim) != expected) reject_strides("a contiguous tensor");
    expected *= size(dim);
  }
  return *this;
}

const Argument& Argument::one_float() const {
  if (*this && elements() != 1) reject_shape("one element");
  return type({DType::F32});
}

const Argument& Argument::one_int() const {
  if (type({DType::I32}) && elements() != 1) reject_shape("one element");
  return *this;
}

const Argument& Argument::given_with(const Argument& other) const {
  if (*this && !other) reject(name_, "is given", std::string("none without ") + other.name());
  if (!*this && other) reject(name_, "is missing", std::string("one with ") + other.name());
  return *this;
}

int64_t Argument::elements() const {
  if (!*this) return 0;
  return tensor_->rank == 0 ? 1 : row_count() * size(-1);
}

int64_t Argument::row_count() const {
  int64_t count = 1;
  for (int dim = 0; dim < tensor_->rank - 1; ++dim) count *= size(dim);
  return count;
}

int64_t Argument::merged_stride(int dims) const {
  if (elements() == 0) return 0;
  int64_t merged = 0;
  int64_t next = -1;
  for (int dim = dims - 1; dim >= 0; --dim) {
    if (size(dim) == 1) continue;
    if (next < 0) {
      merged = stride(dim);
    } else if (stride(dim) != next) {
      reject_strides("its first " + std::to_string(dims) + " dimensions to merge into one");
    }
    next = stride(dim) * size(dim);
  }
  return merged;
}

Rows Argument::rows() const {
  if (!*this) return {};
  dense_rows();
  return {tensor_->data, merged_stride(tensor_->rank - 2), tensor_->rank >= 2 ? stride(-2) : 0};
}

Rows Argument::flat_rows() const {
  if (!*this) return {};
  dense_rows();
  return {tensor_->data, merged_stride(tensor_->rank - 1), 0};
}

}  // namespace ops
}  // namespace tenon
