// The streaming kernel of attention and MLA: few query rows, where the time is that of reading the cache
// once.
//
//   S^T = K Q^T;  P = softmax(scale * S);  O^T = V^T P^T      with the options of the problem
//
// The products are transposed, so that a step's 64 keys take wgmma's fixed M and the packed query rows its N.
// Each sequence gets an N of 16, 32 or 64, and pays for no more. A 16-bit cache is multiplied where it lies
// in smem. fp8 stays packed there, and widens on its way to wgmma's registers.
//
// Smem is mostly a ring of slots for K and V (stream_smem.h), which a producer warpgroup keeps full, across
// the ends of sequences too (stream_producer.h). A block is a team of gpu/attention/split_kv.h. With heads of
// up to 128 it has one consumer warpgroup, and an SM holds two blocks, so that one streams while the other
// ends a sequence. With wider heads its two consumers divide the rows.
#pragma once

#include "hopper/attention/sm_share.h"
#include "hopper/attention/stream_consumer.h"
#include "hopper/attention/stream_producer.h"

namespace tenon::hopper {

template <class Problem>
struct StreamParams {
  Problem problem;
  SplitKvParams schedule;
  Partials partials;
  SmShare share;

  template <class Shape>
  StreamParams(const Problem& whole, const ops::Launch& launch, Shape /*tag*/)
      : problem(whole),
        schedule(whole, launch, shape_of<Shape>()),
        partials(whole, launch, Shape::kWarpgroups * schedule.slots(), Shape::kTallRows,
                 schedule.shape.width),
        share(*launch.device) {
    if (whole.other_max_queries > 0)
      schedule.shape.alone = 1;  // Beside the tiled kernel, its SMs are the bound.
  }

  /// As measured on an H200. A team is quicker alone only if it is bound by memory and shares its SM.
  template <class Shape>
  static SplitKvShape shape_of() {
    return {.teams_per_sm = Shape::kBlocksPerSm,
            .block_m = Shape::kBlockM,
            .block_n = kStreamKeys,
            .width = Shape::kValuePanels * kBoxWidth,
            .overhead = Shape::kLatent ? 3 : 2,
            .join = 2,
            .alone = Shape::kBlocksPerSm == 2 && sizeof(typename Shape::Stored) == 2 ? 0.7F : 0.9F};
  }

  template <class Shape>
  static void derive(const Problem& problem, const ops::DeviceInfo& device, Config& config) {
    config.block_m = Shape::kBlockM;
    config.block_n = kStreamKeys;
    config.stages = StreamSmem<Shape>::kSlots;
    SplitKvParams::derive(problem, device, shape_of<Shape>(), config);
  }
};

/// A consumer with no rows in some work still goes through its slots, or it would lose count of their phases.
template <class Shape, class Problem>
TENON_DEVICE void pass_over(const Problem& problem, const Work& work, StreamSmem<Shape>& smem,
                            PipelineState<StreamSmem<Shape>::kSlots>& state) {
  const StreamKeys keys(problem, work);
  const int slots = ceil_div(larger(keys.end - keys.begin, 0), kStreamKeys) * (Shape::kLatent ? 1 : 2);
  for (int slot = 0; slot < slots; ++slot) {
    smem.pipeline.wait(state);
    wave_sync();
    smem.release(state);
    state.advance();
  }
}

template <class Shape>
inline constexpr int kStreamThreads = (Shape::kWarpgroups + 1) * kWarpgroup;

/// For one warp. The scheduler lives in smem, as no role has registers to spare for it.
template <class Shape>
TENON_DEVICE void post(StreamSmem<Shape>& smem, const typename StreamSmem<Shape>::Scheduler& scheduler,
                       const Work& work, uint32_t count) {
  Mbarrier& posted = smem.work_pipeline.acquire(count);
  wave_sync();  // Every lane has read the scheduler.
  if (lane() == 0) {
    smem.scheduler = scheduler;
    smem.works[count] = work;
    posted.arrive();
  }
  wave_sync();
}

/// For one warp, which also runs the grid dependency wait. Beside the tiled kernel there is none: that one
/// let this start only after its own.
template <class Shape, class Problem>
TENON_DEVICE void post_first(const StreamParams<Problem>& params, StreamSmem<Shape>& smem, bool beside) {
  const Problem& problem = params.problem;
  const int sms = params.share.sms - (beside ? params.share.tiled_sms(problem) : 0);
  typename StreamSmem<Shape>::Scheduler scheduler;
  const Work work = scheduler.start(
      problem, params.schedule, block_number(), smaller(params.schedule.teams, sms * Shape::kBlocksPerSm),
      [&](const Work& guess) { StreamProducer<Shape>::prefetch_first(problem, guess); },
      [&] {
        if (!beside) grid_dependency_wait();
      });
  if (scheduler.announcing() > 0 && lane() == 0) params.partials.announce(scheduler.announcing());
  post(smem, scheduler, work, 0);
}

template <class Shape, class Problem>
TENON_DEVICE void produce(const StreamParams<Problem>& params, StreamSmem<Shape>& smem, bool schedules) {
  StreamProducer<Shape> producer;
  for (uint32_t count = 0; uniform(smem.wait_work(count).sequence.queries) > 0; ++count) {
    producer.run(params.problem, smem.works[count], smem);
    smem.work_pipeline.release_lanes(count);
    if (!schedules) continue;
    auto scheduler = smem.scheduler;
    const Work work = scheduler.next(params.problem, params.schedule);
    post(smem, scheduler, work, count + 1);
  }
  cp_async_wait_all();
}

/// Calls body<kRows>() with the narrowest wgmma that holds `rows`: 16, 32 or 64, and at most kMost.
template <int kMost, int kRows = 16, class Body>
TENON_DEVICE void with_height(int rows, Body body) {
  if constexpr (kRows < kMost) {
    if (rows > kRows) return with_height<kMost, 2 * kRows>(rows, body);
  }
  body.template operator()<kRows>();
}

template <class Shape, class Problem>
TENON_DEVICE void consume(const StreamParams<Problem>& params, StreamSmem<Shape>& smem, int warpgroup) {
  const Problem& problem = params.problem;
  const WarpgroupTeam<> team{smem.softmax[warpgroup].mailbox, {1 + warpgroup}};
  PipelineState<StreamSmem<Shape>::kSlots> state;
  for (uint32_t count = 0; uniform(smem.wait_work(count).sequence.queries) > 0; ++count) {
    const auto own = [&] { return smem.works[count].share(warpgroup, Shape::kWarpgroups, Shape::kTallRows); };
    const int rows = uniform(own().rows_left(problem));
    if (Shape::kWarpgroups > 1 && rows <= 0) {
      pass_over(problem, own(), smem, state);
    } else {
      with_height<Shape::kTallRows>(rows, [&]<int kRows>() __attribute__((always_inline)) {
        StreamConsumer<Shape, kRows>(smem, warpgroup, team).run(problem, params.partials, own, state);
      });
    }
    if (rows > 0 && !own().split.whole())
      params.partials.join(problem, own(), team, smem.wait_work(count + 1).sequence.queries == 0);
    smem.work_pipeline.release_lanes(count);
  }
}

template <class Shape, class Problem>
TENON_DEVICE void stream(const StreamParams<Problem>& params) {
  auto& smem = dynamic_smem<StreamSmem<Shape>>();
  const int warp = uniform(wave_index());
  const bool schedules = warp == 4 * Shape::kWarpgroups;
  const bool beside = !Shape::kLatent && params.problem.other_max_queries > 0;
  if (thread_index() == 0) smem.init();
  __syncthreads();
  if (schedules) {
    post_first(params, smem, beside);
  } else if (!beside) {
    grid_dependency_wait();
  }
  if (warp < 4 * Shape::kWarpgroups) {
    setmaxnreg_inc<Shape::kWarpgroups == 1 ? 200 : 224>();
    return consume(params, smem, warp / 4);
  }
  setmaxnreg_dec<56>();
  produce(params, smem, schedules);
  // So that whatever waits for this launch has waited for the tiled one too
  if (beside && block_number() == 0) grid_dependency_wait();
}

}  // namespace tenon::hopper
