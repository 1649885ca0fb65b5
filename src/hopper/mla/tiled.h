// The mainloop of MLA with many query rows, where the tensor cores bound the time.
//
// Smem holds three stages of 64 cache rows, each as nine boxes of 16-bit elements, which QK reads K-major and
// PV MN-major. That leaves no room for Q, so nearly all of its latent part stays in registers. After a
// stage's QK, its P takes the place of its rope part.
//
// A block is a team of gpu/attention/split_kv.h, and its tile is 64 query rows (token, head). The QK
// warpgroup computes a stage's scores and runs the online softmax, while two PV warpgroups work on the stage
// before, 256 output columns each. Those two are also the producers: they refill the stage that they have
// finished, row by row with cp.async, so pages of any size cost the same. 16-bit rows arrive on the stage's
// mbarrier as they land. An fp8 row lands packed, and is first widened where it lies.
//
// How a row is stored is a part (rows.h), and so is where the keys lie. `Keys` can `look_up` a key's entry,
// and from that give the `offset` of its row. With kHoles, a key may be a hole, whose entry is negative.
#pragma once

#include "hopper/attention/team.h"
#include "hopper/common/pipeline.h"
#include "hopper/mla/rows.h"

namespace tenon::hopper::mla_tiled {

inline constexpr int kBlockM = 64;
inline constexpr int kStages = 3;               ///< Of 72 KB each: all that smem holds
inline constexpr int kPacks = kMaxLatent / 32;  ///< A lane's loads of a query's latent part
inline constexpr int kPvThreads = 2 * kWarpgroup;
inline constexpr int kThreads = kWarpgroup + kPvThreads;

using State = PipelineState<kStages>;
using Scheduler = SplitKvScheduler<kBlockM, kBlockN>;

/// Named barriers. All three warpgroups meet the last two, in this order.
enum Event : std::uint8_t {
  kRopeRead = 1,      ///< Every QK warp has read a stage's rope part, so P may overwrite it.
  kStageFree = 2,     ///< Both PV warpgroups have read a stage, so it may be refilled. Also their team's.
  kFactorsReady = 3,  ///< The final factors of the rows are in smem.
  kFactorsRead = 4,   ///< The next split's Q may overwrite them.
};

struct Smem {
  Ring<Stage, kStages> stages;
  union {
    Box<kBlockM> q_rope;
    float factors[kBlockM];  ///< At the end of a split
  };
  Pack q_first[2][kBlockM];  ///< The first 16 latent elements, for which the registers are too few
  Ring<float[kBlockM], kStages> rescales;
  // Neither role has registers to spare for these.
  Scheduler scheduler;
  Ring<Work, 2> works;
  int mailbox;
  Ring<Mbarrier, kStages> kv_ready, p_ready;
  Mbarrier
      q_ready;  ///< Q is in a stage. This and the next complete once for each work, even one with no keys.
  Mbarrier q_read;  ///< Q is in the QK warpgroup's registers, so that stage may be filled.
};

/// A split costs its stages' first fill and an epilogue. As measured on an H200.
inline SplitKvShape shape_of(const MlaProblem& /*problem*/, const ops::DeviceInfo& /*device*/) {
  return {.teams_per_sm = 1,
          .block_m = kBlockM,
          .block_n = kBlockN,
          .width = kMaxLatent,
          .overhead = 4,
          .join = 6,
          .alone = 1};
}
template <class Keys>
using Params = MlaParams<shape_of, typename Keys::Problem>;

/// Hides the keys from limits[row] on. The key of a lane's score is first_key + key_offset(frag, column).
template <int kFrags, class KeyOffset>
TENON_DEVICE void mask_from(Fragment (&scores)[kFrags], const int (&limits)[kRowsPerLane], int first_key,
                            KeyOffset key_offset) {
  each_acc(scores, [&](float& z, int i, int t, int j) {
    z = key_offset(t, j) < limits[i] - first_key ? z : -INFINITY;
  });
}

/// The stage that a split fills last, which first carries its Q to the QK warpgroup.
TENON_DEVICE State q_stage(State first) { return first.stage + kStages - 1; }

/// What both roles know of some work.
template <class Keys>
struct Task {
  const Params<Keys>& params;
  const Work& work;
  Smem& smem;
  uint32_t number;  ///< The block's work before this
  int warp;         ///< In its warpgroup

  TENON_DEVICE int end() const { return smaller(work.keys.end, work.sequence.keys); }
  TENON_DEVICE int row_index(int i) const { return 16 * warp + 8 * i + lane_row(); }
  TENON_DEVICE PackedRow row(int i) const { return work.row(params.problem, row_index(i)); }
};

/// For one warp.
TENON_DEVICE void post(Smem& smem, const Scheduler& scheduler, const Work& work, uint32_t number) {
  wave_sync();  // Every lane has read the scheduler.
  if (!elect_one()) return;
  smem.scheduler = scheduler;
  smem.works[number] = work;
}

template <class Keys, class Format>
class QkWarpgroup {
 public:
  TENON_DEVICE void run(const Task<Keys>& task) {
    const MlaProblem& problem = task.params.problem;
    Smem& smem = task.smem;
    const int begin = uniform(task.work.keys.begin);
    const int end = uniform(task.end());
    OnlineSoftmax<T> softmax;
    if (begin < end) {
      mainloop(task, begin, end, softmax);
    } else {
      smem.q_ready.wait(task.number % 2);
      smem.q_read.arrive();
    }

    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float factor =
          task.params.partials.template finalize<T>(problem, task.work, task.row_index(i), softmax.row_max[i],
                                                    quad_sum(softmax.row_sum[i]), lane_quad() == 0);
      if (lane_quad() == 0) smem.factors[task.row_index(i)] = factor * common_scale(problem.kv.v);
    }
    named_barrier_sync(kFactorsReady, kThreads);
    named_barrier_sync(kFactorsRead, kThreads);
  }

 private:
  using T = Format::T;

  TENON_DEVICE void mainloop(const Task<Keys>& task, int begin, int end, OnlineSoftmax<T>& softmax) {
    const MlaProblem& problem = task.params.problem;
    Smem& smem = task.smem;
    load_q(task);
    const int unmasked = uniform(task.work.unmasked(problem, kBlockM).end);
    State last = state_;
    for (int key = begin; key < end; key += kBlockN, state_.advance()) {
      Fragment scores[kBlockN / 8];
      smem.kv_ready[state_].wait(state_.phase);
      fence_proxy_async();  // Not in the producer, where the fence would wait for its cp.async in flight.
      issue_qk(scores, k_major(smem.stages[state_]), smem);
      // Only now is the last P handed over, so that its PV runs under this softmax.
      if (key > begin) smem.p_ready[last].arrive();
      const Words<2> holes = holes_from(task, key);
      wgmma_wait<0>();
      fence_operands(scores);
      if ((holes.word[0] | holes.word[1]) != 0) hide(scores, holes);
      if (key + kBlockN > unmasked)
        mask_from(scores, limits_, key + 2 * lane_quad(), [](int t, int j) { return 8 * t + j; });
      softmax.step(scores, [&](int i) { return scales_[i]; });

      named_barrier_sync(kRopeRead, kWarpgroup);
      TENON_UNROLL
      for (int step = 0; step < kBlockN / 16; ++step) {
        stmatrix_16x16(smem.stages[state_][kLatentBoxes], step,
                       pack_fragments<T>(scores[2 * step], scores[2 * step + 1]), 16 * task.warp);
      }
      if (lane_quad() < 2)
        smem.rescales[state_][task.row_index(lane_quad())] =
            lane_quad() == 0 ? softmax.rescale[0] : softmax.rescale[1];
      fence_proxy_async();
      last = state_;
    }
    smem.p_ready[last].arrive();
  }

  /// A bit for each key of a stage.
  static TENON_DEVICE Words<2> holes_from([[maybe_unused]] const Task<Keys>& task, [[maybe_unused]] int key) {
    Words<2> holes{};
    if constexpr (Keys::kHoles) {
      TENON_UNROLL
      for (int i = 0; i < 2; ++i)
        holes.word[i] = Keys::is_hole(task.params.problem, task.work.sequence, key + i * kWave + lane())
                            ? 1U << lane()
                            : 0;
      holes = map_words(holes, [](uint32_t own) { return redux_or(own); });
    }
    return holes;
  }
  static TENON_DEVICE void hide(Fragment (&scores)[kBlockN / 8], const Words<2>& holes) {
    const uint32_t own[2] = {holes.word[0] >> 2 * lane_quad(), holes.word[1] >> 2 * lane_quad()};
    each_acc(scores, [&](float& z, int /*row*/, int t, int j) {
      z = (own[t / 4] >> (t % 4 * 8 + j) & 1) != 0 ? -INFINITY : z;
    });
  }

  TENON_DEVICE void load_q(const Task<Keys>& task) {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) limits_[i] = task.params.problem.limit(task.work.sequence, task.row(i).query);
    task.smem.q_ready.wait(task.number % 2);
    auto& boxes = task.smem.stages[q_stage(state_)];
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales_[i] = task.smem.rescales[q_stage(state_)][task.row_index(i)];
      TENON_UNROLL
      for (int c = 2; c < 4 * kPacks; ++c) {
        queries_[c / 2].word[c % 2 * 2 + i] = boxes[c / 8].chunk(task.row_index(i), c % 8).word[lane_quad()];
      }
    }
    task.smem.q_read.arrive();
  }

  TENON_DEVICE void issue_qk(Fragment (&scores)[kBlockN / 8], Descriptor keys, Smem& smem) const {
    const auto at = [&](int step) { return keys + (step / 4 * sizeof(Box<kBlockN>) + step % 4 * 32); };
    wgmma_fence();
    TENON_UNROLL
    for (int step = 0; step < 4; ++step)
      wgmma<T>(scores, k_major(&smem.q_rope) + step * 32, at(2 * kPacks + step), step > 0);
    wgmma<T>(scores, k_major_unswizzled(smem.q_first, kBlockM), at(0), true);
    TENON_UNROLL
    for (int step = 1; step < 2 * kPacks; ++step) wgmma<T>(scores, queries_[step], at(step), true);
    wgmma_commit();
  }

  State state_;
  int limits_[2];
  float scales_[2];
  Pack queries_[2 * kPacks];
};

/// The PV warpgroups' work as producers.
template <class Keys, class Format>
class KvProducer {
  static constexpr int kLanes = Format::kLanes;
  static constexpr bool kPacked = kLanes < 8;
  static constexpr int kOwnRows = kBlockN * kLanes / kPvThreads;

 public:
  struct Entries {
    int of_row[kOwnRows];
  };

  /// The split must have keys.
  TENON_DEVICE Entries look_up(const Task<Keys>& task, int first_key, int end) const {
    Entries entries;
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i)
      entries.of_row[i] = Keys::look_up(task.params.problem, task.work.sequence, first_key + row(i), end);
    return entries;
  }

  /// Starts to fill the next stage, unless that is past the split's end.
  TENON_DEVICE void copy(const Task<Keys>& task, Entries entries, int first_key, int end) {
    if (first_key < end) advance<true, false>(task, entries, first_key, end);
  }
  /// For fp8: widens and hands over the stage that was copied last.
  TENON_DEVICE void publish(const Task<Keys>& task, int first_key, int end) {
    if (kPacked && first_key < end) advance<false, kPacked>(task, {}, first_key, end);
  }
  /// Both, with first_key for the copy. Copies wait for room in the memory system's queues, so they take
  /// turns with the widening.
  TENON_DEVICE void publish_and_copy(const Task<Keys>& task, Entries entries, int first_key, int end) {
    first_key < end ? advance<true, kPacked>(task, entries, first_key, end)
                    : publish(task, first_key - kBlockN, end);
  }

 private:
  template <bool kCopies, bool kWidens>
  TENON_DEVICE void advance(const Task<Keys>& task, Entries entries, int first_key, int end) {
    const auto& problem = task.params.problem;
    const typename Format::Element* sources[kOwnRows];
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i)
      sources[i] = static_cast<const Format::Element*>(problem.kv.k.data) +
                   Keys::offset(problem, entries.of_row[i], smaller(first_key + row(i), end - 1));
    if constexpr (kWidens) cp_async_wait_all();
    TENON_UNROLL
    for (int piece = 0; piece < Format::kPieces; ++piece) {
      TENON_UNROLL
      for (int i = 0; kCopies && i < kOwnRows; ++i)
        Format::copy(task.smem.stages[copied_], row(i), part(), piece, sources[i],
                     !Keys::kHoles || entries.of_row[i] >= 0);
      if constexpr (kWidens) Format::widen(task.smem.stages[published_], row(0), part(), piece);
    }
    if constexpr (kCopies) {
      if (!kPacked) task.smem.kv_ready[copied_].cp_async_arrive();
      copied_.advance();
    }
    if constexpr (kWidens) {
      task.smem.kv_ready[published_].arrive();
      published_.advance();
    }
  }

  static TENON_DEVICE int part() { return static_cast<int>(threadIdx.x % kLanes); }
  static TENON_DEVICE int row(int i) {
    return static_cast<int>(threadIdx.x / kLanes) + i * (kPvThreads / kLanes);
  }

  State copied_, published_;
};

template <class Keys, class Format>
class PvWarpgroup {
 public:
  TENON_DEVICE void run(const Task<Keys>& task, int half) {
    Smem& smem = task.smem;
    const int begin = uniform(task.work.keys.begin);
    const int end = uniform(task.end());
    Entries next = begin < end ? prologue(task, begin, end) : Entries{};
    if (begin >= end) hand_over_q(task);
    if (half == 0 && task.warp == 0) {
      Scheduler scheduler = smem.scheduler;
      const Work following = scheduler.next(task.params.problem, task.params.schedule);
      post(smem, scheduler, following, task.number + 1);
    }

    Fragment acc[kFrags];
    clear(acc);
    for (int key = begin; key < end; key += kBlockN, state_.advance()) {
      const auto entries = next;
      smem.p_ready[state_].wait(state_.phase);
      const float rescale[2] = {smem.rescales[state_][task.row_index(0)],
                                smem.rescales[state_][task.row_index(1)]};
      if (any_lane(rescale[0] != 1 || rescale[1] != 1))
        each_acc(acc, [&](float& sum, int i, int, int) { sum *= rescale[i]; });
      const Descriptor p = k_major(&smem.stages[state_][kLatentBoxes]);
      const Descriptor values = mn_major(&smem.stages[state_][half * kLatentBoxes / 2], sizeof(Box<kBlockN>));
      fence_operands(acc);
      wgmma_fence();
      TENON_UNROLL
      for (int step = 0; step < kBlockN / 16; ++step)
        wgmma_mn_major<typename Format::T>(acc, p + step * 32, values + step * 2048, true);
      wgmma_commit();
      next = producer_.look_up(task, key + (kStages + 1) * kBlockN, end);
      wgmma_wait<0>();
      fence_operands(acc);
      named_barrier_sync(kStageFree, kPvThreads);
      producer_.publish_and_copy(task, entries, key + kStages * kBlockN, end);
    }

    named_barrier_sync(kFactorsReady, kThreads);
    const float factors[2] = {smem.factors[task.row_index(0)], smem.factors[task.row_index(1)]};
    named_barrier_sync(kFactorsRead, kThreads);
    each_acc(acc, [&](float& sum, int i, int, int) { sum *= factors[i]; });
    epilogue(task, acc, half * 8 * kFrags);
    if (task.work.split.whole()) return;
    task.params.partials.join(task.params.problem, task.work, WarpgroupTeam<2>{smem.mailbox, {kStageFree}},
                              smem.works[task.number + 1].sequence.queries == 0);
  }

 private:
  using Entries = KvProducer<Keys, Format>::Entries;
  static constexpr int kFrags = kMaxLatent / 2 / 8;

  /// After this, all warps have left the last work.
  static TENON_DEVICE void hand_over_q(const Task<Keys>& task) {
    task.smem.q_ready.arrive();
    task.smem.q_read.wait(task.number % 2);
  }

  /// Fills the stages, and hands Q to the QK warpgroup. Returns the page table's entries of the next keys.
  TENON_DEVICE Entries prologue(const Task<Keys>& task, int begin, int end) {
    Entries entries[kStages + 1];
    TENON_UNROLL
    for (int i = 0; i <= kStages; ++i) entries[i] = producer_.look_up(task, begin + i * kBlockN, end);
    const int row = thread_index() / 4;
    Query<kPacks + 2, 2> query(task.params.problem, task.work.sequence,
                               task.work.row(task.params.problem, row), true,
                               [](int pack) { return pack % kPacks * 32 + 8 * lane_quad(); });
    producer_.copy(task, entries[0], begin, end);

    Smem& smem = task.smem;
    const float scale = query.template finish<typename Format::T>(task.params.problem);
    if (lane_quad() == 0) smem.rescales[q_stage(state_)][row] = scale;
    if (lane_quad() < 2) smem.q_first[lane_quad()][row] = query.packs[0];
    TENON_UNROLL
    for (int pack = 0; pack < kPacks + 2; ++pack) {
      Box<kBlockM>& box = pack < kPacks ? smem.stages[q_stage(state_)][pack / 2] : smem.q_rope;
      box.chunk(row, pack % 2 * 4 + lane_quad()) = query.packs[pack];
    }
    hand_over_q(task);
    producer_.publish_and_copy(task, entries[1], begin + kBlockN, end);
    producer_.publish_and_copy(task, entries[2], begin + 2 * kBlockN, end);
    return entries[kStages];
  }

  static TENON_DEVICE void epilogue(const Task<Keys>& task, const Fragment (&acc)[kFrags], int first_dim) {
    const MlaProblem& problem = task.params.problem;
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const PackedRow row = task.row(i);
      if (!any_lane(row.live)) continue;
      if (task.work.split.whole()) {
        F16* const out = problem.out.row<F16>(row.token, row.head) + first_dim + 8 * lane_quad();
        TENON_UNROLL
        for (int t = 0; t < kFrags; t += 4) {
          Floats pairs;
          TENON_UNROLL
          for (int e = 0; e < 8; ++e) pairs.v[e] = acc[t + e / 2].v[i][e % 2];
          store(out + 8 * t, transpose_in_row(from_floats(problem.out_dtype, pairs)), row.live ? 8 : 0, true);
        }
      } else if (row.live) {
        auto* const partial = reinterpret_cast<FloatPair*>(
            task.params.partials.partial_row(task.work, task.row_index(i)) + first_dim);
        TENON_UNROLL
        for (int t = 0; t < kFrags; ++t) partial[4 * t + lane_quad()] = {acc[t].v[i][0], acc[t].v[i][1]};
      }
    }
  }

  State state_;
  KvProducer<Keys, Format> producer_;
};

template <class Keys, class Format>
TENON_DEVICE void run_block(const Params<Keys>& params) {
  auto& smem = dynamic_smem<Smem>();
  const auto& problem = params.problem;
  const int warp = uniform(wave_index());
  if (thread_index() < kStages) {
    smem.kv_ready[thread_index()].init(kPvThreads);
    smem.p_ready[thread_index()].init(kWarpgroup);
    if (thread_index() == 0) smem.q_ready.init(kPvThreads);
    if (thread_index() == 1) smem.q_read.init(kWarpgroup);
    Mbarrier::fence_init();
  }
  const auto guess = [&](const Work& work) {
    if (Keys::kHoles || warp >= kPvThreads / kWave) return;
    LatentKey(problem, work.sequence, work.keys.begin + thread_index() / 4, work.sequence.keys)
        .prefetch_row<typename Format::Element>(problem, thread_index() % 4);
  };
  Scheduler scheduler;
  const Work first = scheduler.start(problem, params.schedule, block_number(), params.schedule.teams, guess,
                                     [] { grid_dependency_wait(); });
  if (thread_index() == 0 && scheduler.announcing() > 0) params.partials.announce(scheduler.announcing());
  if (warp == 0) post(smem, scheduler, first, 0);
  __syncthreads();
  if (warp == kPvThreads / kWave) clear_unattended_lse(problem);
  const auto each_task = [&](auto run) {
    for (uint32_t number = 0; uniform(smem.works[number].sequence.queries) > 0; ++number)
      run(Task<Keys>{params, smem.works[number], smem, number, warp % 4});
  };
  if (warp < kPvThreads / kWave) {
    setmaxnreg_dec<160>();  // Gives 2 * 8 of the 168 to the QK warpgroup, where Q takes 124.
    PvWarpgroup<Keys, Format> pv;
    each_task([&](const Task<Keys>& task) { pv.run(task, warp / 4); });
  } else {
    setmaxnreg_inc<184>();
    QkWarpgroup<Keys, Format> qk;
    each_task([&](const Task<Keys>& task) { qk.run(task); });
  }
}

}  // namespace tenon::hopper::mla_tiled
