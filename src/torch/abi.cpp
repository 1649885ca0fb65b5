#include "torch/abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tenon::torch {
namespace {

template <class Function>
bool resolve(const char* library, const char* name, Function& function) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  function = handle != nullptr ? reinterpret_cast<Function>(dlsym(handle, name)) : nullptr;
  return function != nullptr;
}

template <class Function>
void require(const char* name, Function& function) {
  if (!resolve("libtorch_cpu.so", name, function)) {
    throw std::runtime_error(std::string("Tenon needs PyTorch 2.11 or later; this process has no ") + name);
  }
}

Abi resolve_all() {
  Abi found;
#define TENON_REQUIRE(name, ...) require(#name, found.name);
  TENON_TORCH_FUNCTIONS(TENON_REQUIRE)
#undef TENON_REQUIRE
  for (const char* library : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    if (resolve(library, "aoti_torch_get_current_cuda_stream", found.aoti_torch_get_current_cuda_stream))
      break;
  }
  return found;
}

}  // namespace

const Abi& abi() {
  static const Abi functions = resolve_all();
  return functions;
}

void check(std::int32_t status, const char* doing) {
  if (status != 0) throw std::runtime_error(std::string("PyTorch failed to ") + doing);
}

}  // namespace tenon::torch
