// Reads an operator's arguments off PyTorch's stack, in the order of its schema.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "tenon/tensor.h"
#include "torch/abi.h"

namespace tenon::torch {

struct TensorDeleter {
  void operator()(AtenTensorOpaque* tensor) const { abi().aoti_torch_delete_tensor_object(tensor); }
};
using OwnedTensor = std::unique_ptr<AtenTensorOpaque, TensorDeleter>;

/// Takes ownership of each value that it reads. So that none leaks, a bad one is only noted, and
/// `require_valid` throws once all have been read.
class Stack {
 public:
  Stack(const char* operator_name, const Value* values) : operator_name_(operator_name), next_(values) {}

  Tensor tensor(const char* name) { return view(name, *next_++); }
  Tensor optional_tensor(const char* name);
  int integer(const char* name) { return narrow(name, *next_++); }
  std::optional<int> optional_integer(const char* name);
  float real();
  std::optional<float> optional_real();
  bool flag();
  /// A string that must be one of `names`, which are listed in the order of Enum's values.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> names) {
    return static_cast<Enum>(index_of(name, names));
  }

  void require_valid() const;
  /// The device of the last GPU tensor read, else the CPU.
  Device device() const { return device_; }

 private:
  std::optional<Value> optional();
  Tensor view(const char* name, Value value);
  int narrow(const char* name, Value value);
  int index_of(const char* name, std::initializer_list<std::string_view> names);
  void note(const char* name, const std::string& problem);

  const char* operator_name_;
  const Value* next_;
  std::array<OwnedTensor, 24> tensors_;
  int tensor_count_ = 0;
  Device device_;
  std::string error_;
};

}  // namespace tenon::torch
