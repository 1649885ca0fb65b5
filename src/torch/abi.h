// The part of PyTorch's stable C ABI (2.11 and later) that the binding calls.
//
// The functions are declared here and found in the PyTorch that the process has loaded, so building Tenon
// does not download PyTorch, and one binary serves its CPU, CUDA and ROCm builds. A test compiles these
// declarations against PyTorch's own headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
struct StringOpaque;
struct TorchLibraryOpaque;

namespace tenon::torch {

/// One argument on an operator's stack. The callee owns what it points to.
using Value = std::uint64_t;
using BoxedFunction = void (*)(Value* stack, std::uint64_t arguments, std::uint64_t results);

/// The release whose encoding of values the binding reads.
inline constexpr std::uint64_t kAbiVersion = std::uint64_t{2} << 56 | std::uint64_t{11} << 48;

// Each function returns an int32: a constant if it has no parameters, else 0 for success.
#define TENON_TORCH_FUNCTIONS(F)                                                                    \
  F(aoti_torch_library_init_def, const char*, const char*, std::uint32_t, TorchLibraryOpaque**)     \
  F(aoti_torch_library_init_impl, const char*, const char*, const char*, std::uint32_t,             \
    TorchLibraryOpaque**)                                                                           \
  F(aoti_torch_library_def, TorchLibraryOpaque*, const char*)                                       \
  F(torch_library_impl, TorchLibraryOpaque*, const char*, BoxedFunction, std::uint64_t)             \
  F(aoti_torch_get_data_ptr, AtenTensorOpaque*, void**)                                             \
  F(aoti_torch_get_dim, AtenTensorOpaque*, std::int64_t*)                                           \
  F(aoti_torch_get_sizes, AtenTensorOpaque*, std::int64_t**)                                        \
  F(aoti_torch_get_strides, AtenTensorOpaque*, std::int64_t**)                                      \
  F(aoti_torch_get_dtype, AtenTensorOpaque*, std::int32_t*)                                         \
  F(aoti_torch_get_layout, AtenTensorOpaque*, std::int32_t*)                                        \
  F(aoti_torch_get_device_type, AtenTensorOpaque*, std::int32_t*)                                   \
  F(aoti_torch_get_device_index, AtenTensorOpaque*, std::int32_t*)                                  \
  F(aoti_torch_empty_strided, std::int64_t, const std::int64_t*, const std::int64_t*, std::int32_t, \
    std::int32_t, std::int32_t, AtenTensorOpaque**)                                                 \
  F(aoti_torch_delete_tensor_object, AtenTensorOpaque*)                                             \
  F(torch_string_c_str, StringOpaque*, const char**)                                                \
  F(torch_delete_string, StringOpaque*)                                                             \
  F(aoti_torch_layout_strided)                                                                      \
  F(aoti_torch_device_type_cpu)                                                                     \
  F(aoti_torch_device_type_cuda)                                                                    \
  F(aoti_torch_dtype_bfloat16)                                                                      \
  F(aoti_torch_dtype_float16)                                                                       \
  F(aoti_torch_dtype_float32)                                                                       \
  F(aoti_torch_dtype_float8_e4m3fn)                                                                 \
  F(aoti_torch_dtype_float8_e4m3fnuz)                                                               \
  F(torch_dtype_float4_e2m1fn_x2)                                                                   \
  F(torch_dtype_float8_e8m0fnu)                                                                     \
  F(aoti_torch_dtype_int8)                                                                          \
  F(aoti_torch_dtype_uint8)                                                                         \
  F(aoti_torch_dtype_int32)                                                                         \
  F(aoti_torch_dtype_int64)

struct Abi {
#define TENON_DECLARE(name, ...) std::int32_t (*name)(__VA_ARGS__) = nullptr;
  TENON_TORCH_FUNCTIONS(TENON_DECLARE)
#undef TENON_DECLARE
  /// Null in a PyTorch with no GPU support.
  std::int32_t (*aoti_torch_get_current_cuda_stream)(std::int32_t, void**) = nullptr;
};

/// Throws if PyTorch is not loaded, or lacks a function.
const Abi& abi();

/// Throws unless a function of the ABI returned success.
void check(std::int32_t status, const char* doing);

}  // namespace tenon::torch
