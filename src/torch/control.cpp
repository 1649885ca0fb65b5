#include "torch/control.h"

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <stdexcept>

#include "torch/stack.h"

namespace tenon::torch {
namespace {

struct ThreadState {
  std::string backend;
  std::string kernel;
  Config config;
  bool check_indices = false;
  bool plan_only = false;
  Plan last_plan;
  std::string last_refusal;
};
thread_local ThreadState thread_state;

struct Count {
  std::int64_t calls = 0;
  double seconds = 0;
};

struct Counts {
  std::atomic<bool> on = false;
  std::mutex mutex;
  std::map<std::string_view, Count> kernels;
};

Counts& counts() {
  static Counts instance;
  return instance;
}

const char* reply(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

/// A line for each.
std::string describe(const std::vector<Step>& steps) {
  std::string text;
  for (const auto& [kernel, c] : steps) {
    text += kernel;
    for (const int value : {c.block_m, c.block_n, c.cluster, c.stages, c.splits})
      text += "\t" + std::to_string(value);
    text += "\n";
  }
  return text;
}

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

void refuse(const std::string& message) {
  thread_state.last_refusal = message;
  throw std::invalid_argument(message);
}

void invoke(Device device, const std::function<Status(const Context&)>& call) {
  ThreadState& state = thread_state;
  OwnedTensor workspace;
  Context context{.stream = current_stream(device),
                  .plan = state.plan_only ? &state.last_plan : nullptr,
                  .plan_only = state.plan_only,
                  .check_indices = state.check_indices,
                  .backend = state.backend,
                  .kernel = state.kernel,
                  .config = state.config,
                  .allocate = [&](std::size_t bytes) { return allocate_workspace(device, bytes, workspace); },
                  .kept_counters = true};
  if (counts().on.load(std::memory_order_relaxed)) {
    context.launched = [start = std::chrono::steady_clock::now()](std::string_view kernel) {
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      const std::scoped_lock lock(counts().mutex);
      Count& count = counts().kernels[kernel];
      ++count.calls;
      count.seconds += time.count();
    };
  }
  const Status status = call(context);
  if (status.code == StatusCode::InvalidArgument) refuse(status.message);
  if (!status.ok()) throw std::runtime_error(status.message);
}

// Python calls these through ctypes. Those that return text give lines of tab-separated fields, valid until
// the thread's next such call.
extern "C" {

TENON_API void tenon_configure(const char* backend, const char* kernel, int block_m, int block_n, int cluster,
                               int stages, int splits, int check_indices, int plan_only) {
  thread_state = {
      backend, kernel, {block_m, block_n, cluster, stages, splits}, check_indices != 0, plan_only != 0,
      {},      {}};
}

/// The back end, the kernel, the workspace and the number of steps; then those, and then the configurations.
TENON_API const char* tenon_last_plan() {
  const Plan& plan = thread_state.last_plan;
  return reply(std::string(plan.backend) + "\t" + std::string(plan.kernel) + "\t" +
               std::to_string(plan.workspace_bytes) + "\t" + std::to_string(plan.steps.size()) + "\n" +
               describe(plan.steps) + describe(plan.configurations));
}

TENON_API const char* tenon_kernels(const char* name) {
  for (const BackendInfo& backend : backends()) {
    if (backend.name == name) return reply(describe(backend.kernels));
  }
  return "";
}

TENON_API const char* tenon_last_refusal() { return thread_state.last_refusal.c_str(); }

TENON_API const char* tenon_backends() {
  std::string text;
  for (const BackendInfo& backend : backends()) {
    text += backend.name + (backend.memory == DeviceType::Cpu ? "\tcpu\t" : "\tcuda\t") +
            (backend.fp8 == DType::E4M3FNUZ ? "float8_e4m3fnuz\t" : "float8_e4m3fn\t") + backend.problem;
    for (const std::string& device : backend.devices) text += "\t" + device;
    text += "\n";
  }
  return reply(text);
}

TENON_API const char* tenon_load_backend(const char* path) { return reply(load_backend(path).message); }

TENON_API const char* tenon_commit() { return reply(std::string(build_commit())); }

TENON_API void tenon_start_counting() { counts().on = true; }

TENON_API const char* tenon_take_counts() {
  counts().on = false;
  const std::scoped_lock lock(counts().mutex);
  std::string text;
  for (const auto& [kernel, count] : counts().kernels) {
    text += std::string(kernel) + "\t" + std::to_string(count.calls) + "\t" + std::to_string(count.seconds) +
            "\n";
  }
  counts().kernels.clear();
  return reply(text);
}

}  // extern "C"

}  // namespace tenon::torch
