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

}  // namespace

ThreadState& thread_state() {
  thread_local ThreadState state;
  return state;
}

void refuse(const std::string& message) {
  thread_state().last_refusal = message;
  throw std::invalid_argument(message);
}

void count_call(std::string_view kernel, std::chrono::duration<double> time) {
  if (!counts().on.load(std::memory_order_relaxed)) return;
  const std::scoped_lock lock(counts().mutex);
  Count& count = counts().kernels[kernel];
  ++count.calls;
  count.seconds += time.count();
}

extern "C" {

TENON_API void tenon_configure(const char* backend, const char* kernel, int check_indices, int plan_only) {
  thread_state() = {backend, kernel, check_indices != 0, plan_only != 0, {}, {}};
}

TENON_API const char* tenon_last_plan() {
  const Plan& plan = thread_state().last_plan;
  std::string text = std::string(plan.backend) + "\t" + std::string(plan.kernel) + "\t" +
                     std::to_string(plan.workspace_bytes);
  for (const std::string_view candidate : plan.candidates) {
    if (!candidate.empty()) text += "\t" + std::string(candidate);
  }
  return reply(text);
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
