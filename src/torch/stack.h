// Reads an operator's arguments off PyTorch's stack, in the order of its schema.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tenon/tensor.h"
#include "torch/abi.h"
#include "torch/field.h"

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

  template <class T>
  void add(T& member, const Field& field) {
    const Value value = *next_++;
    if (!field.optional) return read(member, value, field.label);
    if (const auto present = unbox(value)) read(member, *present, field.label);
  }
  template <class T>
  void add(std::optional<T>& member, const Field& field) {
    if (const auto present = unbox(*next_++)) read(member.emplace(), *present, field.label);
  }

  void require_valid() const;
  /// The device of the last GPU tensor read, else the CPU.
  Device device() const { return device_; }

 private:
  static std::optional<Value> unbox(Value value);
  void read(Tensor& tensor, Value value, const char* name);
  void read(int& integer, Value value, const char* name);
  static void read(float& real, Value value, const char* name);
  static void read(bool& flag, Value value, const char* name);
  template <Choice Enum>
  void read(Enum& choice, Value value, const char* name) {
    choice = static_cast<Enum>(index_of(kChoices<Enum>, value, name));
  }
  int index_of(std::span<const char* const> names, Value value, const char* name);
  void note(const char* name, const std::string& problem);

  const char* operator_name_;
  const Value* next_;
  std::array<OwnedTensor, 24> tensors_;
  int tensor_count_ = 0;
  Device device_;
  std::string error_;
};

}  // namespace tenon::torch
