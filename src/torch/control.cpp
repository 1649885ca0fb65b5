// C functions that Python calls through ctypes. Those that return text give lines of tab-separated fields,
// valid until the thread's next such call.
#include "torch/control.h"

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>

namespace tenon::torch {
namespace {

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

}  // namespace

ThreadState& thread_state() {
  thread_local ThreadState state;
  return state;
}

void refuse(const std::string& message) {
  thread_state().last_refusal = message;
  throw std::invalid_argument(message);
}

bool is_counting() { return counts().on.load(std::memory_order_relaxed); }

void count_call(std::string_view kernel, std::chrono::duration<double> time) {
  const std::scoped_lock lock(counts().mutex);
  Count& count = counts().kernels[kernel];
  ++count.calls;
  count.seconds += time.count();
}

extern "C" {

TENON_API void tenon_configure(const char* backend, const char* kernel, int block_m, int block_n, int cluster,
                               int stages, int splits, int check_indices, int plan_only) {
  thread_state() = {
      backend, kernel, {block_m, block_n, cluster, stages, splits}, check_indices != 0, plan_only != 0,
      {},      {}};
}

/// The back end, the kernel, the workspace and the number of steps; then those, and then the configurations.
TENON_API const char* tenon_last_plan() {
  const Plan& plan = thread_state().last_plan;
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

TENON_API const char* tenon_last_refusal() { return thread_state().last_refusal.c_str(); }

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
