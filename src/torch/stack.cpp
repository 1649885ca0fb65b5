#include "torch/stack.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "torch/control.h"

namespace tenon::torch {
namespace {

DType dtype_of(std::int32_t code) {
  const Abi& torch = abi();
  static const std::array<std::pair<std::int32_t, DType>, 11> kTypes = {{
      {torch.aoti_torch_dtype_bfloat16(), DType::BF16},
      {torch.aoti_torch_dtype_float16(), DType::F16},
      {torch.aoti_torch_dtype_float32(), DType::F32},
      {torch.aoti_torch_dtype_float8_e4m3fn(), DType::E4M3FN},
      {torch.aoti_torch_dtype_float8_e4m3fnuz(), DType::E4M3FNUZ},
      {torch.torch_dtype_float4_e2m1fn_x2(), DType::E2M1X2},
      {torch.torch_dtype_float8_e8m0fnu(), DType::E8M0},
      {torch.aoti_torch_dtype_int8(), DType::I8},
      {torch.aoti_torch_dtype_uint8(), DType::U8},
      {torch.aoti_torch_dtype_int32(), DType::I32},
      {torch.aoti_torch_dtype_int64(), DType::I64},
  }};
  for (const auto& [torch_code, type] : kTypes) {
    if (torch_code == code) return type;
  }
  return DType::Other;
}

}  // namespace

std::optional<Value> Stack::unbox(Value value) {
  const std::unique_ptr<Value> boxed(std::bit_cast<Value*>(value));
  return boxed ? std::optional(*boxed) : std::nullopt;
}

void Stack::read(float& real, Value value, const char* /*name*/) {
  real = static_cast<float>(std::bit_cast<double>(value));
}

void Stack::read(bool& flag, Value value, const char* /*name*/) { flag = (value & 0xff) != 0; }

void Stack::read(int& integer, Value value, const char* name) {
  const auto wide = static_cast<std::int64_t>(value);
  if (!std::in_range<int>(wide)) note(name, "is " + std::to_string(wide) + ", expected a 32-bit integer");
  integer = static_cast<int>(wide);
}

int Stack::index_of(std::span<const char* const> names, Value value, const char* name) {
  auto* handle = std::bit_cast<StringOpaque*>(value);
  const char* text = "";
  abi().torch_string_c_str(handle, &text);
  const auto found = std::ranges::find(names, std::string_view(text));
  if (found == names.end()) {
    std::string expected;
    for (const char* option : names) expected += (expected.empty() ? "" : ", ") + std::string(option);
    note(name, std::string("is '") + text + "', expected one of " + expected);
  }
  abi().torch_delete_string(handle);
  return static_cast<int>(found - names.begin());
}

void Stack::read(Tensor& tensor, Value value, const char* name) {
  const Abi& torch = abi();
  auto* handle = std::bit_cast<AtenTensorOpaque*>(value);
  tensors_.at(tensor_count_++).reset(handle);

  std::int32_t layout = 0;
  std::int32_t device_type = 0;
  std::int32_t dtype = 0;
  std::int64_t rank = 0;
  std::int64_t* shape = nullptr;
  std::int64_t* strides = nullptr;
  if (torch.aoti_torch_get_layout(handle, &layout) != 0 || layout != torch.aoti_torch_layout_strided() ||
      torch.aoti_torch_get_device_type(handle, &device_type) != 0 ||
      torch.aoti_torch_get_data_ptr(handle, &tensor.data) != 0 ||
      torch.aoti_torch_get_dtype(handle, &dtype) != 0 || torch.aoti_torch_get_dim(handle, &rank) != 0 ||
      torch.aoti_torch_get_sizes(handle, &shape) != 0 ||
      torch.aoti_torch_get_strides(handle, &strides) != 0) {
    note(name, "is not plain strided memory, expected a dense tensor");
    return;
  }
  if (device_type == torch.aoti_torch_device_type_cuda()) {
    tensor.device.type = DeviceType::Gpu;
    torch.aoti_torch_get_device_index(handle, &tensor.device.index);
    device_ = tensor.device;
  } else if (device_type != torch.aoti_torch_device_type_cpu()) {
    note(name, "is on another kind of device, expected cpu or cuda");
  }
  tensor.dtype = dtype_of(dtype);
  tensor.rank = static_cast<int>(rank);
  const int kept = std::min(tensor.rank, Tensor::kMaxRank);  // The core reports a rank that is too high.
  std::copy_n(shape, kept, tensor.shape.begin());
  std::copy_n(strides, kept, tensor.strides.begin());
}

void Stack::note(const char* name, const std::string& problem) {
  if (error_.empty()) error_ = std::string(operator_name_) + ": " + name + " " + problem;
}

void Stack::require_valid() const {
  if (!error_.empty()) refuse(error_);
}

}  // namespace tenon::torch
