// Declares an operator of torch.ops.tenon. It writes into tensors that it is given, and returns nothing.
//
//   TENON_OPERATOR(linear) {             // The function of include/tenon/
//     TENON_FIELD(out, .written = 'a');  // A member of its struct of arguments, and options of Field
//     TENON_FIELD(x);
//     ...
//   }
//
// The list runs once on a Schema, and in each call on a Stack. Python's `by_name` follows the schema. So a
// value reaches the member of its own name, whatever the order.
#pragma once

#include <charconv>
#include <string>
#include <type_traits>

#include "torch/control.h"
#include "torch/stack.h"

namespace tenon::torch {

/// Writes fields as PyTorch declares arguments.
class Schema {
 public:
  template <class T>
  void add(const T& initial, const Field& field) {
    text_ += (text_.empty() ? "" : ", ") + type_of(initial, field) + " " + field.name;
    if constexpr (std::is_same_v<T, bool>) {
      if (field.defaulted) text_ += initial ? "=True" : "=False";
    } else if constexpr (std::is_same_v<T, float>) {
      std::array<char, 32> digits{};
      std::to_chars(digits.data(), &digits.back(), initial, std::chars_format::scientific);
      if (field.defaulted) text_ += std::string("=") + digits.data();
    } else if (field.defaulted) {
      text_ += "=None";
    }
  }
  const std::string& text() const { return text_; }

 private:
  static std::string type_of(const Tensor& /*value*/, const Field& field) {
    const std::string alias = field.written != 0 ? std::string{'(', field.written, '!', ')'} : "";
    return "Tensor" + alias + (field.optional ? "?" : "");
  }
  static std::string type_of(int /*value*/, const Field& field) { return field.symbolic ? "SymInt" : "int"; }
  static std::string type_of(float /*value*/, const Field& /*field*/) { return "float"; }
  static std::string type_of(bool /*value*/, const Field& /*field*/) { return "bool"; }
  static std::string type_of(Choice auto /*value*/, const Field& /*field*/) { return "str"; }
  template <class T>
  static std::string type_of(const std::optional<T>& /*value*/, const Field& field) {
    return type_of(T{}, field) + "?";
  }

  std::string text_;
};

/// Each one links itself into a list as the library loads, and `tenon_register` hands them to PyTorch.
struct Operator {
  Operator(const char* name, std::string (*arguments)(), BoxedFunction run) noexcept;

  const char* name;
  std::string (*arguments)();
  BoxedFunction run;
  const Operator* next;
};

template <class Args>
Args args_of(Status (*function)(const Args&, const Context&));

template <class Declared>
std::string arguments() {
  typename Declared::Args args;
  Schema schema;
  Declared::list(schema, args);
  return schema.text();
}

template <class Declared>
void boxed(Value* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  typename Declared::Args args;
  Stack stack(Declared::kName, values);
  Declared::list(stack, args);
  stack.require_valid();
  invoke(stack.device(), [&](const Context& context) { return Declared::kRun(args, context); });
}

}  // namespace tenon::torch

#define TENON_OPERATOR(function)                                                 \
  struct Declared_##function {                                                   \
    using Args = decltype(args_of(function));                                    \
    static constexpr const char* kName = #function;                              \
    static constexpr auto kRun = function;                                       \
    static void list(auto& fields, Args& args);                                  \
  };                                                                             \
  const Operator kOperator_##function(#function, arguments<Declared_##function>, \
                                      boxed<Declared_##function>);               \
  void Declared_##function::list(auto& fields, Args& args)

/// Needs `fields` and `args` in scope, so a function with those parameters lists a part of a struct.
#define TENON_FIELD(path, ...) fields.add(args.path, {.member = #path, __VA_ARGS__})
