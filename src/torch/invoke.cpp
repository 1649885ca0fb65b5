#include "torch/invoke.h"

#include <chrono>
#include <stdexcept>

#include "torch/control.h"
#include "torch/stack.h"

namespace tenon::torch {
namespace {

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.type == DeviceType::Gpu) {
    const auto get = abi().aoti_torch_get_current_cuda_stream;
    check(get != nullptr ? get(device.index, &stream) : 1, "give its current stream");
  }
  return stream;
}

/// PyTorch reuses the memory in stream order, and keeps it for a graph that is being captured.
OwnedTensor allocate_workspace(Device device, std::size_t bytes, Context& context) {
  const Abi& torch = abi();
  const bool gpu = device.type == DeviceType::Gpu;
  const auto size = static_cast<std::int64_t>(bytes);
  const std::int64_t stride = 1;
  AtenTensorOpaque* handle = nullptr;
  check(torch.aoti_torch_empty_strided(
            1, &size, &stride, torch.aoti_torch_dtype_uint8(),
            gpu ? torch.aoti_torch_device_type_cuda() : torch.aoti_torch_device_type_cpu(),
            gpu ? device.index : 0, &handle),
        "allocate a workspace");
  OwnedTensor workspace(handle);
  check(torch.aoti_torch_get_data_ptr(handle, &context.workspace), "allocate a workspace");
  context.workspace_bytes = bytes;
  return workspace;
}

}  // namespace

void invoke(Device device, const std::function<Status(const Context&)>& call) {
  ThreadState& state = thread_state();
  Context context;
  context.stream = current_stream(device);
  context.plan = &state.last_plan;
  context.plan_only = state.plan_only;
  context.check_indices = state.check_indices;
  context.backend = state.backend;
  context.kernel = state.kernel;

  const auto start = std::chrono::steady_clock::now();
  Status status = call(context);
  if (status.code == StatusCode::WorkspaceTooSmall) {
    const OwnedTensor workspace = allocate_workspace(device, state.last_plan.workspace_bytes, context);
    status = call(context);
  }
  if (status.code == StatusCode::InvalidArgument) refuse(status.message);
  if (!status.ok()) throw std::runtime_error(status.message);
  if (!state.plan_only && !state.last_plan.kernel.empty()) {
    count_call(state.last_plan.kernel, std::chrono::steady_clock::now() - start);
  }
}

}  // namespace tenon::torch
