// One call of an operator, from its arguments to its launch. Every operator has the same shape:
//
//   TENON_DEFINE(linear, LinearArgs) {
//     const Argument x = call.input("x", args.x).type(...).shape(...);   // validate
//     call.run(Problem{...}, has_work);                                  // plan and launch
//   }
#pragma once

#include <exception>
#include <vector>

#include "core/argument.h"
#include "core/planner.h"
#include "core/registry.h"

namespace tenon::ops {

enum Presence : std::uint8_t { kRequired, kOptional };

class Call {
 public:
  /// Runs `body`, and turns whatever it throws into a Status that names the operator.
  template <class Args>
  static Status guard(const char* name, void (*body)(Call&, const Args&), const Args& args,
                      const Context& context) {
    try {
      Call call(context);
      body(call, args);
      return {};
    } catch (const Error& error) {
      return {error.code, name + (": " + error.message)};
    } catch (const std::exception& error) {
      return {StatusCode::DeviceError, name + (": " + std::string(error.what()))};
    }
  }

  /// The first tensor named decides the device; all others must be there too.
  Argument input(const char* name, const Tensor& tensor, Presence presence = kRequired);
  /// An output may share memory with no other argument, except by being the same view as one of `in_place`.
  Argument output(const char* name, const Tensor& tensor, Presence presence = kRequired,
                  std::initializer_list<const Tensor*> in_place = {});
  /// An optional input of shape [size], with a stride of 1.
  Argument vector(const char* name, const Tensor& tensor, std::initializer_list<DType> types, int size) {
    return input(name, tensor, kOptional).type(types).shape({size}).dense_rows();
  }

  /// Rejects an fp8 tensor whose flavour is not the device's.
  void require_native_fp8(const Argument& argument) const;

  bool checks_indices() const { return context_.check_indices && !context_.plan_only; }
  /// The values of an int32 or int64 tensor of rank 1, or of rank 2 with dense rows. Waits for the stream.
  std::vector<int64_t> read_indices(const Argument& argument) const;

  /// Makes `run` fill a contiguous output with zeros once the call is known to be valid.
  void zero_first(const Argument& output) {
    zeroed_ = {output.data<char>(), static_cast<std::size_t>(output.elements()) * size_of(output.dtype())};
  }

  /// Plans and launches.
  template <class Problem>
  void run(const Problem& problem, bool has_work) {
    if (!start(has_work)) return;
    const Planner<Problem> kernels = planner<Problem>();
    const auto chosen = kernels.choose(problem, pin());
    auto steps = kernels.steps(problem, chosen);
    Scratch scratch;
    for (auto& [part, choice, own] : steps) {
      own = add_step(part, choice);
      scratch = scratch + own;
    }
    execute(
        chosen.kernel->name, scratch, [&] { return kernels.configurations(problem); },
        [this, &steps] {
          for (const auto& [part, choice, own] : steps) choice.kernel->launch(part, take(choice.config, own));
        });
  }

  // The parts of `run`, for a plan over several types of problem (fused.h)

  /// The last checks. Returns `has_work`.
  bool start(bool has_work);
  const DeviceInfo& device() const { return *launch_.device; }
  Step pin() const { return {context_.kernel, context_.config}; }
  template <class Problem>
  Planner<Problem> planner() const {
    return {backend_->kernels_for(typeid(Problem)), device()};
  }

  /// Adds a step to the plan that is reported, and returns what it needs.
  template <class Problem, class Choice>
  Scratch add_step(const Problem& problem, const Choice& choice) {
    if (context_.plan != nullptr) context_.plan->steps.push_back({choice.kernel->name, choice.config});
    launch_.config = choice.config;
    return choice.kernel->scratch != nullptr ? choice.kernel->scratch(problem, launch_) : Scratch{};
  }

  /// Reports the plan, finds the scratch, and calls launches(), which `take`s it.
  template <class Configurations, class Launches>
  void execute(std::string_view kernel, const Scratch& scratch, Configurations configurations,
               Launches launches) {
    if (context_.plan != nullptr) report(kernel, scratch, configurations());
    if (context_.plan_only) return;
    find_scratch(scratch);
    fill_zeros();
    backend_->backend->on_device(launch_.device_index, launches);
    if (context_.launched) context_.launched(kernel);
  }

  /// The launch of the next step. Steps may run side by side, so each takes scratch of its own.
  Launch take(const Config& config, const Scratch& own);

 private:
  struct Entry {
    Argument argument;
    bool written = false;
    std::array<const Tensor*, 2> in_place{};
  };

  explicit Call(const Context& context);
  void bind(const Argument& first);
  void reject_overlaps() const;
  void report(std::string_view kernel, const Scratch& scratch, std::vector<Step> configurations) const;
  /// Gives the launch its workspace and counters.
  void find_scratch(const Scratch& scratch);
  void note_written(Extent extent);
  void find_workspace(std::size_t bytes);
  void fill_zeros() const {
    if (!zeroed_.empty() && !context_.plan_only) backend_->backend->zero(zeroed_, launch_);
  }

  const Context& context_;
  const LoadedBackend* backend_ = nullptr;
  Launch launch_;
  std::span<char> zeroed_;
  std::array<Entry, 28> entries_;
  std::array<Extent, 12> written_;
  int count_ = 0;
};

/// Reports element `index` of an index tensor in debug mode, unless low <= value <= high.
void require_index(const Argument& argument, int64_t index, int64_t value, int64_t low, int64_t high);
/// The same for every element. It does nothing outside debug mode.
void require_each(const Call& call, const Argument& argument, int64_t low, int64_t high);

}  // namespace tenon::ops

/// Defines a function of include/tenon/. Its body follows, in namespace ops, with `call` and `args`.
#define TENON_DEFINE(function, Args)                                                    \
  namespace ops {                                                                       \
  /* NOLINTNEXTLINE(misc-use-anonymous-namespace): it is defined by a qualified name */ \
  static void check_and_run(Call& call, const Args& args);                              \
  }                                                                                     \
  Status function(const Args& args, const Context& context) {                           \
    return ops::Call::guard<Args>(#function, ops::check_and_run, args, context);        \
  }                                                                                     \
  void ops::check_and_run(Call& call, const Args& args)
