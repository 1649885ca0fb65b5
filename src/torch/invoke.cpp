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
void* allocate_workspace(Device device, std::size_t bytes, OwnedTensor& owner) {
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
  owner.reset(handle);
  void* data = nullptr;
  check(torch.aoti_torch_get_data_ptr(handle, &data), "allocate a workspace");
  return data;
}

}  // namespace

void invoke(Device device, const std::function<Status(const Context&)>& call) {
  ThreadState& state = thread_state();
  OwnedTensor workspace;
  Context context{
      .stream = current_stream(device),
      .plan = state.plan_only ? &state.last_plan : nullptr,
      .plan_only = state.plan_only,
      .check_indices = state.check_indices,
      .backend = state.backend,
      .kernel = state.kernel,
      .config = state.config,
      .allocate = [&](std::size_t bytes) { return allocate_workspace(device, bytes, workspace); }};
  if (is_counting()) {
    context.launched = [start = std::chrono::steady_clock::now()](std::string_view kernel) {
      count_call(kernel, std::chrono::steady_clock::now() - start);
    };
  }
  const Status status = call(context);
  if (status.code == StatusCode::InvalidArgument) refuse(status.message);
  if (!status.ok()) throw std::runtime_error(status.message);
}

}  // namespace tenon::torch
