#include "core/call.h"

#include <algorithm>
#include <span>

#include "core/overlap.h"

namespace tenon::ops {
namespace {

/// Counters that are not among `held` follow the rest in the workspace.
std::size_t workspace_bytes(const Scratch& scratch, std::span<const int> held) {
  return std::ssize(held) >= scratch.counters ? scratch.bytes
                                              : scratch.padded_bytes() + sizeof(int) * scratch.counters;
}

}  // namespace

Call::Call(const Context& context) : context_(context) {
  if (context.plan != nullptr) *context.plan = {};
}

void Call::bind(const Argument& first) {
  const Device device = first.tensor().device;
  backend_ = &find_backend(device.type, context_.backend);
  const int index = device.type == DeviceType::Cpu ? 0 : device.index;
  if (backend_->info.memory != device.type || index < 0 || index >= std::ssize(backend_->devices)) {
    reject(first.name(), "is on " + describe(device), "a device of the back end " + backend_->info.name);
  }
  launch_ = {&backend_->devices[index], index, context_.stream, context_.workspace};
}

Argument Call::input(const char* name, const Tensor& tensor, Presence presence) {
  const Argument argument(name, tensor);
  if (!tensor) {
    if (presence == kRequired) reject(name, "is missing", "a tensor");
    return argument;
  }
  argument.well_formed();
  if (count_ == 0) {
    bind(argument);
  } else if (const Argument& first = entries_[0].argument; tensor.device != first.tensor().device) {
    reject(name, "is on " + describe(tensor.device),
           describe(first.tensor().device) + ", like " + first.name());
  }
  entries_.at(count_++).argument = argument;
  return argument;
}

Argument Call::output(const char* name, const Tensor& tensor, Presence presence,
                      std::initializer_list<const Tensor*> in_place) {
  const Argument argument = input(name, tensor, presence);
  if (argument) {
    Entry& entry = entries_[count_ - 1];
    entry.written = true;
    if (argument.elements() > 0) note_written(extent_of(tensor));
    std::copy_n(in_place.begin(), std::min(in_place.size(), entry.in_place.size()), entry.in_place.begin());
  }
  return argument;
}

void Call::require_native_fp8(const Argument& argument) const {
  const DeviceInfo& device = *launch_.device;
  if (device.vendor == Vendor::Cpu || !is_fp8(argument.dtype()) || argument.dtype() == device.fp8) return;
  throw Error{StatusCode::Unsupported, argument.name() + (" has type " + describe(argument.dtype())) +
                                           ", expected " + describe(device.fp8) + ", the fp8 of " +
                                           device.name};
}

void Call::reject_overlaps() const {
  const std::span entries(entries_.data(), count_);
  for (const Entry& output : entries) {
    if (!output.written || output.argument.elements() == 0) continue;
    const Tensor& written = output.argument.tensor();
    if (overlaps_itself(written)) output.argument.reject_strides("an output whose elements do not overlap");
    for (const Entry& entry : entries) {
      const Tensor& other = entry.argument.tensor();
      if (&entry == &output || entry.argument.elements() == 0) continue;
      const bool may_alias = std::ranges::find(output.in_place, &other) != output.in_place.end();
      if ((may_alias && same_view(written, other)) || !overlap(written, other)) continue;
      reject(output.argument.name(), std::string("overlaps ") + entry.argument.name(),
             may_alias ? "separate memory or the very same view" : "separate memory");
    }
  }
}

bool Call::start(bool has_work) {
  reject_overlaps();
  if (context_.plan != nullptr) context_.plan->backend = backend_->info.name;
  if (!has_work) fill_zeros();
  return has_work;
}

void Call::report(std::string_view kernel, const Scratch& scratch, std::vector<Step> configurations) const {
  Plan& plan = *context_.plan;
  plan.kernel = kernel;
  plan.workspace_bytes = workspace_bytes(scratch, context_.counters);
  plan.configurations = std::move(configurations);
  int count = 0;
  for (const Step& step : plan.configurations) {
    if (std::ranges::find(plan.candidates, step.kernel) == plan.candidates.end())
      plan.candidates.at(count++) = step.kernel;
  }
}

void Call::find_scratch(const Scratch& scratch) {
  const Backend& backend = *backend_->backend;
  if (scratch.counters > kMaxCounters)
    throw Error{StatusCode::Unsupported, "its kernel needs too many counters"};
  std::span<int> counters = context_.counters;
  if (std::ssize(counters) < scratch.counters && context_.kept_counters)
    counters = backend.counters(scratch.counters, launch_);
  if (context_.check_indices && !counters.empty()) {
    std::vector<int> values(counters.size());
    backend.read(values.data(), counters.data(), counters.size_bytes(), launch_);
    for (const int value : values) {
      if (value != 0) reject("counters", "holds " + std::to_string(value), "only zeros");
    }
  }
  find_workspace(workspace_bytes(scratch, counters));
  if (std::ssize(counters) >= scratch.counters) {
    launch_.counters = counters.first(scratch.counters);
    return;
  }
  char* const tail = static_cast<char*>(launch_.workspace) + scratch.padded_bytes();
  launch_.counters = std::span(reinterpret_cast<int*>(tail), scratch.counters);
  backend.zero({tail, launch_.counters.size_bytes()}, launch_);
}

Launch Call::take(const Config& config, const Scratch& own) {
  Launch launch = launch_;
  launch.config = config;
  launch.counters = launch_.counters.first(own.counters);
  launch_.counters = launch_.counters.subspan(own.counters);
  launch_.workspace = static_cast<char*>(launch_.workspace) + own.padded_bytes();
  return launch;
}

void Call::find_workspace(std::size_t bytes) {
  std::size_t given = launch_.workspace != nullptr ? context_.workspace_bytes : 0;
  if (given < bytes && context_.allocate) {
    launch_.workspace = context_.allocate(bytes);
    if (launch_.workspace != nullptr) given = bytes;
  }
  if (given < bytes) {
    throw Error{StatusCode::WorkspaceTooSmall,
                "workspace has " + std::to_string(given) + " bytes, expected " + std::to_string(bytes)};
  }
  if (bytes > 0 && !is_aligned(launch_.workspace, 64))
    reject("workspace", "is misaligned", "64-byte alignment");
  if (bytes > 0) note_written({launch_.workspace, static_cast<int64_t>(bytes)});
}

void Call::note_written(Extent extent) {
  written_.at(launch_.written.size()) = extent;
  launch_.written = std::span(written_).first(launch_.written.size() + 1);
}

std::vector<int64_t> Call::read_indices(const Argument& argument) const {
  std::vector<int64_t> values(argument.elements());
  if (values.empty()) return values;
  const bool is_list = argument.tensor().rank == 1;  // It is read as a column, so it may have any stride.
  const int64_t width = is_list ? 1 : argument.size(-1);
  const int64_t stride = is_list ? argument.stride(0) : argument.flat_rows().outer_stride;
  const auto gather = [&]<class Index>(Index /*tag*/) {
    std::vector<Index> span((std::ssize(values) / width - 1) * stride + width);
    backend_->backend->read(span.data(), argument.data(), span.size() * sizeof(Index), launch_);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = span[i / width * stride + i % width];
  };
  argument.dtype() == DType::I32 ? gather(std::int32_t{}) : gather(int64_t{});
  return values;
}

void require_index(const Argument& argument, int64_t index, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return;
  const int64_t width = argument.size(-1);
  const std::string place = argument.tensor().rank == 1
                                ? std::to_string(index)
                                : std::to_string(index / width) + ", " + std::to_string(index % width);
  reject(argument.name(), "holds " + std::to_string(value) + " at [" + place + "]",
         std::to_string(low) + " to " + std::to_string(high));
}

void require_each(const Call& call, const Argument& argument, int64_t low, int64_t high) {
  if (!call.checks_indices()) return;
  const std::vector<int64_t> values = call.read_indices(argument);
  for (int64_t i = 0; i < std::ssize(values); ++i) require_index(argument, i, values[i], low, high);
}

}  // namespace tenon::ops
