// The streaming kernel of attention and MLA: few query rows, where the time is that of reading the cache once.
//
//   S^T = K Q^T;  P = softmax(scale * S);  O^T = V^T P^T      with the options of the problem
//
// The products are transposed, so that a step's 64 keys take wgmma's fixed M and the packed query rows its N. Each
// sequence gets the narrow N of 16 or the widest that the registers hold, and pays for no more. A 16-bit cache is
// multiplied where it lies in smem. fp8 stays packed there, and widens to fp16 on its way to wgmma's registers.
//
// Smem is mostly a ring of slots for K and V (stream_smem.h), which a producer warpgroup keeps full, across the ends
// of sequences too (stream_producer.h). A block is a team of gpu/attention/split_kv.h. With heads of up to 128 it has
// one consumer warpgroup, and an SM holds two blocks, so that one streams while the other ends a sequence. With wider
// heads its two consumers divide the rows.
#pragma once

#include "gpu/attention/split_kv.h"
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
        partials(whole, launch, Shape::kWarpgroups * schedule.slots(), Shape::kTallRows, schedule.shape.width),
        share(*launch.device) {}

  /// The costs are as measured on an H200.
  template <class Shape>
  static SplitKvShape shape_of() {
    return {.teams_per_sm = Shape::kBlocksPerSm, .block_m = Shape::kBlockM, .block_n = kStreamKeys,
            .width = Shape::kValuePanels * kBoxWidth, .overhead = 1, .join = 2, .alone = 1.5F};
  }

  template <class Shape>
  static void derive(const Problem& problem, const ops::DeviceInfo& device, Config& config) {
    config = {.block_m = Shape::kBlockM, .block_n = kStreamKeys, .stages = StreamSmem<Shape>::kSlots, .splits = config.splits};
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

template <class Shape, class Problem>
TENON_DEVICE void stream(const StreamParams<Problem>& params) {
  auto& smem = dynamic_smem<StreamSmem<Shape>>();
  const Problem& problem = params.problem;
  const int warpgroup = uniform(thread_index() / kWarpgroup);
  const bool produces = warpgroup == Shape::kWarpgroups;
  if (thread_index() == 0) smem.init();
  __syncthreads();

  // Beside the tiled kernel, the inputs are ready: that one let this start only after its own wait.
  const bool beside = !Shape::kLatent && problem.other_max_queries > 0;
  const int sms = params.share.sms - (beside ? params.share.tiled_sms(problem) : 0);
  SplitKvScheduler<Shape::kBlockM, kStreamKeys> scheduler;
  Work work = scheduler.start(
      problem, params.schedule, block_number(), smaller(params.schedule.teams, sms * Shape::kBlocksPerSm),
      [&](const Work& guess) {
        if (produces) StreamProducer<Shape>::prefetch_first(problem, guess);
      },
      [&] {
        if (!beside) grid_dependency_wait();
      });

  if (produces) {
    setmaxnreg_dec<56>();
    StreamProducer<Shape> producer;
    for (; work.sequence.queries > 0; work = scheduler.next(problem, params.schedule)) producer.run(problem, work, smem);
    cp_async_wait_all();
    // So that whatever waits for this launch has waited for the tiled one too
    if (beside && block_number() == 0) grid_dependency_wait();
    return;
  }
  setmaxnreg_inc<Shape::kWarpgroups == 1 ? 200 : 224>();
  const WarpgroupTeam<> team{smem.softmax[warpgroup].mailbox, {1 + warpgroup}};
  if (scheduler.announcing() > 0 && thread_index() % kWarpgroup == 0)
    params.partials.announce(scheduler.announcing() * Shape::kWarpgroups);
  PipelineState<StreamSmem<Shape>::kSlots> state;
  for (; work.sequence.queries > 0; work = scheduler.next(problem, params.schedule)) {
    const Work own = work.share(warpgroup, Shape::kWarpgroups, Shape::kTallRows);
    if (Shape::kWarpgroups > 1 && own.rows_left(problem) <= 0) {
      pass_over(problem, own, smem, state);
      continue;
    }
    if (Shape::kTallRows == kShortRows || own.rows_left(problem) <= kShortRows) {
      StreamConsumer<Shape, kShortRows>(smem, warpgroup, team).run(problem, params.partials, own, state);
    } else {
      StreamConsumer<Shape, Shape::kTallRows>(smem, warpgroup, team).run(problem, params.partials, own, state);
    }
    if (!own.split.whole()) params.partials.join(problem, own, team, scheduler.ended());
  }
}

}  // namespace tenon::hopper
