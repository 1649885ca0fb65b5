// Registers torch.ops.tenon. Every operator writes into tensors that it is given and returns nothing.
//
// An operator is a struct in schemas/: its name, its schema's arguments, the core's function, and `read`,
// which takes those arguments off the stack in the same order.
#include <string>

#include "torch/invoke.h"
#include "torch/schemas/activation.h"
#include "torch/schemas/attention.h"
#include "torch/schemas/cache.h"
#include "torch/schemas/gemm.h"
#include "torch/schemas/mla.h"
#include "torch/schemas/moe.h"
#include "torch/schemas/norm.h"
#include "torch/schemas/quant.h"
#include "torch/schemas/rope.h"
#include "torch/schemas/routing.h"
#include "torch/stack.h"

namespace tenon::torch {
namespace {

template <class Operator>
void boxed(Value* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(Operator::kName, values);
  const auto args = Operator::read(stack);
  stack.require_valid();
  invoke(stack.device(), [&](const Context& context) { return Operator::kRun(args, context); });
}

/// Returns the operators' names, one a line. The registrations last until the process ends.
template <class... Operators>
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
  const auto add = [&](const std::string& name, const char* arguments, BoxedFunction function) {
    check(torch.aoti_torch_library_def(schemas, (name + "(" + arguments + ") -> ()").c_str()),
          "add a schema");
    check(torch.torch_library_impl(kernels, name.c_str(), function, kAbiVersion), "add an operator");
    names += name + "\n";
  };
  (add(Operators::kName, Operators::kArguments, boxed<Operators>), ...);
  return names;
}

}  // namespace

/// Registers the operators once. Returns their names, or a message that starts with "!".
extern "C" TENON_API const char* tenon_register() {
  static const std::string result = []() -> std::string {
    try {
      return register_all<RmsNorm, LayerNorm, GatedActivation, Linear, ShuffleWeight, WriteCache, Rope,
                          RopeAndCache, Attention, MergeAttention, Quantize, RmsNormQuantize,
                          GatedActivationQuantize, ConvertFp8, ShuffleScales, ScaledLinear, BatchedLinear,
                          MlaAttention, WriteMlaCache, MlaPrepare, MergeParts, Route, SortExperts, Moe>();
    } catch (const std::exception& error) {
      return std::string("!") + error.what();
    }
  }();
  return result.c_str();
}

}  // namespace tenon::torch
