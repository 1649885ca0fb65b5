// The state behind python/tenon/_control.py. The core keeps none: it gets all this in each call's Context.
#pragma once

#include <chrono>
#include <string>

#include "tenon/context.h"

namespace tenon::torch {

struct ThreadState {
  std::string backend;
  std::string kernel;
  Config config;
  bool check_indices = false;
  bool plan_only = false;
  Plan last_plan;
  std::string last_refusal;
};

ThreadState& thread_state();

/// Throws for a bad argument, and keeps the message, by which Python tells it from other errors.
[[noreturn]] void refuse(const std::string& message);

/// Whether Python is counting calls.
bool is_counting();
void count_call(std::string_view kernel, std::chrono::duration<double> time);

}  // namespace tenon::torch
