#include "torch/operator.h"

#include <exception>
#include <utility>

namespace tenon::torch {
namespace {

const Operator*& first_operator() {
  static const Operator* first = nullptr;
  return first;
}

/// Returns the operators' names, one a line. The registrations last until the process ends.
std::string register_all() {
  const Abi& torch = abi();
  TorchLibraryOpaque* schemas = nullptr;
  TorchLibraryOpaque* kernels = nullptr;
  check(torch.aoti_torch_library_init_def("tenon", __FILE_NAME__, __LINE__, &schemas),
        "make torch.ops.tenon");
  check(torch.aoti_torch_library_init_impl("tenon", "CompositeExplicitAutograd", __FILE_NAME__, __LINE__,
                                           &kernels),
        "make torch.ops.tenon");
  std::string names;
  for (const Operator* each = first_operator(); each != nullptr; each = each->next) {
    const std::string name = each->name;
    check(torch.aoti_torch_library_def(schemas, (name + "(" + each->arguments() + ") -> ()").c_str()),
          "add a schema");
    check(torch.torch_library_impl(kernels, each->name, each->run, kAbiVersion), "add an operator");
    names += name + "\n";
  }
  return names;
}

}  // namespace

Operator::Operator(const char* name, std::string (*arguments)(), BoxedFunction run) noexcept
    : name(name), arguments(arguments), run(run), next(std::exchange(first_operator(), this)) {}

/// Registers the operators once. Returns their names, or a message that starts with "!".
extern "C" TENON_API const char* tenon_register() {
  static const std::string result = []() -> std::string {
    try {
      return register_all();
    } catch (const std::exception& error) {
      return std::string("!") + error.what();
    }
  }();
  return result.c_str();
}

}  // namespace tenon::torch
