// An operator that is one launch where a kernel fuses its two steps, and two launches elsewhere.
//
// The steps are a main one, whose kernel names the plan and can be forced, and a minor one before or after
// it. Rows pass between them in the workspace, a slice at a time. `Apart` describes them:
//
//   kMinorFirst                       their order
//   rows(), row_bytes()               of what passes between them
//   minor_time(device)                in the unit of the main step's costs
//   main(between, first, rows)        the problems for a slice
//   minor(between, first, rows)
#pragma once

#include "core/call.h"
#include "core/workspace.h"

namespace tenon::ops {

template <class Fused, class Apart>
class FusedCall {
 public:
  FusedCall(Call& call, const Fused& fused, const Apart& apart) : call_(call), fused_(fused), apart_(apart) {}

  void run(bool has_work) {
    if (!call_.start(has_work)) return;
    const auto fused = call_.planner<Fused>().cheapest(fused_, call_.pin());
    const auto main = call_.planner<Main>().cheapest(whole(), call_.pin());
    if (fused.cost < main.cost + apart_.minor_time(call_.device())) return run_fused(fused);
    if (main.kernel == nullptr && call_.planner<Fused>().has(call_.pin().kernel))
      return run_fused(call_.planner<Fused>().choose(fused_, call_.pin()));  // Which says why not
    run_apart(main);
  }

 private:
  using Main = decltype(std::declval<Apart>().main(nullptr, 0, 0));
  using Minor = decltype(std::declval<Apart>().minor(nullptr, 0, 0));

  struct Slice {
    int first, rows;
    Planner<Main>::Choice main;
    Planner<Minor>::Choice minor;
  };

  /// A plan depends on the workspace's address only by its alignment, which null has.
  Main whole() const { return apart_.main(nullptr, 0, apart_.rows()); }

  std::vector<Step> configurations() const {
    std::multimap<double, Step> by_cost;
    call_.planner<Fused>().list(fused_, {}, 0, by_cost);
    call_.planner<Main>().list(whole(), {}, apart_.minor_time(call_.device()), by_cost);
    return cheapest_first(by_cost);
  }

  void run_fused(const Planner<Fused>::Choice& choice) {
    const Scratch scratch = call_.add_step(fused_, choice);
    call_.execute(
        choice.kernel->name, scratch, [this] { return configurations(); },
        [&] { choice.kernel->launch(fused_, call_.take(choice.config, scratch)); });
  }

  void run_apart(const Planner<Main>::Choice& for_whole) {
    const int all = apart_.rows();
    const auto most =
        static_cast<int>(clamped<int64_t>(kRoom / larger<int64_t>(apart_.row_bytes(), 1), 1, all));
    std::vector<Slice> slices;
    Scratch own;  // Of any one step. These kernels have no counters.
    for (int first = 0; first < all; first += most) {
      const int rows = smaller(most, all - first);
      const Main main = apart_.main(nullptr, first, rows);
      const Minor minor = apart_.minor(nullptr, first, rows);
      const Slice& slice = slices.emplace_back(first, rows,
                                               rows == all && for_whole.kernel != nullptr
                                                   ? for_whole
                                                   : call_.planner<Main>().choose(main, call_.pin()),
                                               call_.planner<Minor>().choose(minor));
      in_order([&] { own.bytes = larger(own.bytes, call_.add_step(main, slice.main).bytes); },
               [&] { own.bytes = larger(own.bytes, call_.add_step(minor, slice.minor).bytes); });
    }
    const Scratch between{static_cast<std::size_t>(most * apart_.row_bytes())};
    call_.execute(
        slices[0].main.kernel->name, between + own, [this] { return configurations(); },
        [&] { launch(slices, call_.take({}, between).workspace, own); });
  }

  void launch(const std::vector<Slice>& slices, void* between, const Scratch& own) {
    Launch launch = call_.take({}, own);
    const auto step = [&](const auto& choice, const auto& problem) {
      launch.config = choice.config;
      choice.kernel->launch(problem, launch);
    };
    for (const Slice& slice : slices) {
      in_order([&] { step(slice.main, apart_.main(between, slice.first, slice.rows)); },
               [&] { step(slice.minor, apart_.minor(between, slice.first, slice.rows)); });
    }
  }

  template <class MainStep, class MinorStep>
  static void in_order(MainStep main, MinorStep minor) {
    if (Apart::kMinorFirst) minor();
    main();
    if (!Apart::kMinorFirst) minor();
  }

  static constexpr auto kRoom = static_cast<int64_t>(kWorkspaceCeiling / 2);

  Call& call_;
  const Fused& fused_;
  const Apart& apart_;
};

}  // namespace tenon::ops
