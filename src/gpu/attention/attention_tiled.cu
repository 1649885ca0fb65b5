// Attention at prefill, on any GPU.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size. Smem is double-buffered, with a
// step's K and V as finished mma operands (kv_loader.h) or, on NVIDIA in 16 bits, as rows (kv_copier.h).
//
// A block of eight waves owns a tile of one KV head's packed query rows, with the accumulators in registers,
// and as much of Q as fits. A step of the online softmax is 32 or 64 keys, and has one barrier. The waves
// that load operands then write the next step to the other buffer, load the one after, and read the page
// table for the third. The others start on QK at once, so that one wave's softmax tends to run beside
// another's mmas.
//
// Each block takes the work of its own number (tile_scheduler.h).
#include "gpu/attention/kv_copier.h"
#include "gpu/attention/tile_scheduler.h"
#include "ops/attention/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;

/// For heads of up to kDimQk elements in Q and K, and kDimV in V.
template <int kDimQk, int kDimV, class Stored>
struct HeadShape {
  static constexpr int kKeyDims = kDimQk, kValueDims = larger(kDimV, kPanelDims);
  static constexpr bool kCopies = kCanStage && sizeof(Stored) == 2;
  /// Of 16 rows, in a wave. Two halve the reads of K and V from shared memory, which bound the mmas.
  static constexpr int kRowFrags = (kWave == 64 ? kValueDims <= 128 : kCopies && kKeyDims <= 128) ? 2 : 1;
  static constexpr int kBlockM = 16 * kRowFrags * kWaves;
  /// Of 32 keys, in a step: two if there is a wave for each panel, room for both buffers, and registers for
  /// the scores beside the queries.
  static constexpr int kRuns = KvLoader<F16, 2, kKeyDims, kValueDims>::kPanels <= kWaves &&
                                       2 * sizeof(KvTile<2, kKeyDims, kValueDims>) <= kSmemBytes &&
                                       kRowFrags * kKeyDims <= 4 * kWave
                                   ? 2
                                   : 1;
  using Loader = std::conditional_t<kCopies, KvCopier<Stored, kRuns, kKeyDims, kValueDims>,
                                    KvLoader<Stored, kRuns, kKeyDims, kValueDims>>;
  using Operands = Loader::Operands;
  /// Steps of 32 elements of Q that stay in smem, where registers are too few for them.
  static constexpr int kQInSmem =
      kWave == 32 ? smaller(kRowFrags * kKeyDims / 32 - 2, smaller(kKeyDims / 32, 4)) : 0;
  struct Buffers {
    Operands buffers[2];
  };
  struct BuffersAndQueries : Buffers {
    StoredOperand<kThreads> queries[larger(kQInSmem, 1)][kRowFrags];
  };
  using Smem = std::conditional_t<kQInSmem == 0, Buffers, BuffersAndQueries>;
};

struct Params {
  AttentionProblem problem;
  TileParams schedule;
  Partials partials;
  int sms;

  Params(const AttentionProblem& whole, const ops::Launch& launch)
      : problem(whole),
        // The overheads are as measured on an H200.
        schedule{.max_splits = launch.config.splits,
                 .slices = 1,
                 .width = 256,
                 .key_alignment = 1,
                 .dies = launch.device->dies,
                 .overhead = 128,
                 .join = 128},
        partials(whole, launch, schedule.slots(*launch.device), launch.config.block_m, schedule.width),
        sms(launch.device->sms) {}
};

/// A wave's rows: those of the block's tile from first_row.
template <class T, class Stored, class Shape>
class WaveRows {
 public:
  static constexpr int kRowFrags = Shape::kRowFrags;
  using Scores = Fragment[kRowFrags][Shape::kRuns * kKeyFrags];

  TENON_DEVICE WaveRows(const AttentionProblem& problem, const Work& work, int first_row)
      : problem_(problem), work_(work), first_row_(first_row) {
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) {
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) {
        const PackedRow row = work.row(problem, own_row(r, i));
        Query<kSteps> own(problem, work.sequence, row, true,
                          [](int step) { return 32 * step + 8 * lane_quad(); });
        rows_[r].set(i, problem, work.sequence, row.query, row.head);
        rows_[r].scale[i] = own.template finish<Operand<Stored>>(problem);
        TENON_UNROLL
        for (int step = 0; step < kSteps; ++step) keep_query(r, step, i, own.packs[step]);
      }
    }
  }

  TENON_DEVICE void gemm_qk(Scores& scores, const Shape::Operands& operands) {
    constexpr int kFrags = Shape::kRuns * kKeyFrags;
    const auto read = [&](int n) {
      return operands.key_operand(n % kFrags / kKeyFrags, n / kFrags, n % kKeyFrags);
    };
    each_operand<kSteps * kFrags>(read, [&](int n, const Pack& keys) {
      const int step = n / kFrags;
      TENON_UNROLL
      for (int r = 0; r < kRowFrags; ++r) {
        if (n % kFrags == 0) fetch_query(r, step);
        mma<Operand<Stored>>(scores[r][n % kFrags], queries_[r][step], keys);
      }
    });
  }

  /// Adds the step that starts at `key` to the accumulators. The block's rows see only the keys `live`.
  TENON_DEVICE void step(const Shape::Operands& operands, int key, KeyRange live, bool masked) {
    Scores scores = {};
    gemm_qk(scores, operands);
    const bool biased = is_biased(problem_);
    const int own_key = key + 8 * lane_quad();
    float value_scales[Shape::kRuns] = {};
    if (std::is_same_v<Stored, Fp8> && (problem_.kv.k.token_scales || problem_.kv.v.token_scales)) {
      TENON_UNROLL
      for (int run = 0; run < Shape::kRuns; ++run) {
        const PendingPlace own(problem_, work_.sequence, key + run * kPanelKeys, live);
        const FloatPair scales =
            load_token_scales(problem_.kv, work_.kv_head, own.place(problem_, work_.sequence));
        value_scales[run] = scales.high;
        scale_run(scores, run, scales.low);
      }
    }
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) {
      if (biased) to_logits(scores[r], problem_, rows_[r], own_key, PanelKeyOffset{});
      if (masked) mask(scores[r], problem_, rows_[r], work_.sequence.keys, own_key, PanelKeyOffset{});
    }
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r)
      softmax_[r].step(scores[r], [&](int i) { return biased ? 1 : rows_[r].scale[i]; });
    if (std::is_same_v<Stored, Fp8> && problem_.kv.v.token_scales) apply_value_scales(scores, value_scales);

    Pack p[Shape::kRuns][kRowFrags][kRowsPerLane];
    bool rescaled = false;
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) {
      rescaled |= softmax_[r].rescaled();
      TENON_UNROLL
      for (int run = 0; run < Shape::kRuns; ++run) pack_p<T>(&scores[r][run * kKeyFrags], p[run][r]);
    }
    if (rescaled) {
      TENON_UNROLL
      for (int r = 0; r < kRowFrags; ++r) {
        each_acc(acc_[r], [&](float& sum, int i, int, int) {
          sum *= softmax_[r].rescale[i];
          fence_operand(sum);
        });
      }
    }
    const auto read = [&](int n) { return operands.value_operand(n / kAccFrags, n % kAccFrags); };
    each_operand<Shape::kRuns * kAccFrags>(read, [&](int n, const Pack& values) {
      TENON_UNROLL
      for (int r = 0; r < kRowFrags; ++r) mma<T>(acc_[r][n % kAccFrags], p[n / kAccFrags][r], values);
    });
  }

  TENON_DEVICE void epilogue(const Partials& partials) {
    // So that the rows are found again, and hold no registers in the mainloop
    first_row_ = uniform(first_row_);
    TENON_UNROLL
    for (int n = 0; n < kRowFrags * kRowsPerLane; ++n) {
      const int r = n / kRowsPerLane;
      const int i = n % kRowsPerLane;
      const float factor = value_unit_.of(problem_.kv.v) *
                           partials.finalize<T>(problem_, work_, own_row(r, i), softmax_[r].row_max[i],
                                                quad_sum(softmax_[r].row_sum[i]), lane_quad() == 0);
      TENON_UNROLL
      for (int part = 0; part < Shape::kValueDims / 32; ++part) {
        const Floats values = scaled(Shape::Operands::results(acc_[r], i, part), factor);
        if (own_row(r, i) < work_.rows_left(problem_))
          partials.write(problem_, work_, own_row(r, i), Shape::Operands::result_dim(part), values);
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kKeyDims / 32;
  static constexpr int kAccFrags = Shape::kValueDims / kLaneRows;

  TENON_DEVICE int own_row(int r, int i) const { return first_row_ + 16 * r + i * kLaneRows + lane_row(); }

  static TENON_DEVICE void scale_run(Scores& scores, int run, float factor) {
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) scale_keys(&scores[r][run * kKeyFrags], factor);
  }

  TENON_DEVICE void apply_value_scales(Scores& p, const float (&scales)[Shape::kRuns]) {
    const float rescale =
        value_unit_.move_to(uniform(group_max(fmaxf(fabsf(scales[0]), fabsf(scales[Shape::kRuns - 1])))));
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) softmax_[r].rescale_by(rescale);
    TENON_UNROLL
    for (int run = 0; run < Shape::kRuns; ++run)
      scale_run(p, run, scales[run] * fast_reciprocal(value_unit_.unit));
  }

  TENON_DEVICE void keep_query(int r, int step, int i, const Pack& pack) {
    if (step >= Shape::kQInSmem) {
      queries_[r][step][i] = pack;
    } else if constexpr (Shape::kQInSmem > 0) {
      TENON_UNROLL
      for (int w = 0; w < 4; ++w)
        large_smem<typename Shape::Smem>().queries[step][r].write(thread_index(), i, w, pack.word[w]);
    }
  }

  TENON_DEVICE void fetch_query(int r, int step) {
    if constexpr (Shape::kQInSmem > 0) {
      if (step < Shape::kQInSmem)
        large_smem<typename Shape::Smem>().queries[step][r].read(thread_index(), queries_[r][step]);
    }
  }

  /// Calls use(n, read(n)) for each n below kCount, with the reads a few places ahead.
  template <int kCount, class Read, class Use>
  static TENON_DEVICE void each_operand(Read read, Use use) {
    constexpr int kAhead = 3;  // So that smem's latency passes under the mmas between
    Pack operands[kCount];
    TENON_UNROLL
    for (int n = 0; n < kCount + kAhead; ++n) {
      if (n < kCount) operands[n] = read(n);
      sched_barrier();
      if (n >= kAhead) use(n - kAhead, operands[n - kAhead]);
      sched_barrier();
    }
  }

  const AttentionProblem& problem_;
  const Work& work_;
  int first_row_;
  ValueUnit value_unit_;
  Pack queries_[kRowFrags][kSteps][kRowsPerLane];
  QueryRows rows_[kRowFrags];
  OnlineSoftmax<T> softmax_[kRowFrags];
  Fragment acc_[kRowFrags][kAccFrags] = {};
};

template <class T, class Stored, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 1) attention_tiled_kernel(const Params params) {
  constexpr int kBlockN = Shape::kRuns * kPanelKeys;
  constexpr int kWaveM = Shape::kBlockM / kWaves;
  static_assert(sizeof(typename Shape::Smem) <= kSmemBytes);
  const AttentionProblem& problem = params.problem;
  auto& buffers = large_smem<typename Shape::Smem>().buffers;
  grid_dependency_wait();
  const TileScheduler<Shape::kBlockM, kBlockN> scheduler(problem, params.schedule, params.sms);
  const int size = smaller(scheduler.size(), static_cast<int>(gridDim.x));
  if (block_number() >= size) return;
  if (scheduler.splits() && thread_index() == 0) params.partials.announce(size);
  const Work work = uniform(scheduler.work(problem, params.schedule, block_number()));
  if (work.split.count == 0) return;

  const KeyRange visible = work.visible(problem, Shape::kBlockM);
  const KeyRange live{work.keys.begin, smaller(work.keys.end, visible.end)};
  const int first_row = kWaveM * uniform(wave_index());
  const RowTile own{work.sequence, work.kv_head, work.first_row + first_row, 0};
  const KeyRange seen = own.rows_left(problem) > 0 ? own.visible(problem, kWaveM) : KeyRange{};
  const KeyRange unmasked = own.unmasked(problem, kWaveM);
  WaveRows<T, Stored, Shape> wave(problem, work, first_row);

  if (live.begin < live.end) {
    typename Shape::Loader loader(problem, work.sequence, work.kv_head, live);
    loader.load();
    loader.template store<T>(buffers[0]);
    if (live.begin + kBlockN < live.end) loader.load();
    int buffer = 0;
    TENON_NO_UNROLL
    for (int key = live.begin; key < live.end; key += kBlockN, buffer ^= 1) {
      if constexpr (Shape::kCopies) wait_staged();
      __syncthreads();  // This buffer is full, and the other has been read.
      if (key + kBlockN < live.end) loader.template store<T>(buffers[buffer ^ 1]);
      if (key + 2 * kBlockN < live.end) loader.load();
      if (key < seen.end && key + kBlockN > seen.begin)
        wave.step(buffers[buffer], key, live, key < unmasked.begin || key + kBlockN > unmasked.end);
    }
  }
  wave.epilogue(params.partials);
  if (!work.split.whole())
    params.partials.join(problem, work, BlockTeam<kWaves>{*reinterpret_cast<int*>(buffers)}, true);
}

template <class Body>
void with_shape(const AttentionProblem& problem, Body body) {
  with_cache_types(problem, [&]<class T, class Stored>(T /*q*/, Stored /*kv*/) {
    with_head_sizes<256>(problem.kv, kPanelDims, [&]<int kDimQk, int kDimV>() {
      body.template operator()<T, Stored, HeadShape<kDimQk, kDimV, Stored>>();
    });
  });
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  const Params params(problem, launch);
  const int64_t blocks = most_tiles(problem, launch.config.block_m) + params.schedule.slots(*launch.device);
  with_shape(problem, [&]<class T, class Stored, class Shape>() {
    launch_kernel(attention_tiled_kernel<T, Stored, Shape>, {blocks, kThreads, sizeof(typename Shape::Smem)},
                  launch, params);
  });
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
  with_shape(problem, [&]<class T, class Stored, class Shape>() {
    config.block_m = Shape::kBlockM;
    config.block_n = Shape::kRuns * kPanelKeys;
  });
  TileParams::derive(device, config);
}

ops::Need needs(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (larger(problem.kv.k.head_size, problem.kv.v.head_size) > 256) return "heads of at most 256";
  return ops::needs_rows(problem, 8, true);
}

constexpr int kStreamRows = 32;  ///< The most for which the streaming kernel is the faster, on an H200

ops::Need mixed_needs(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::needs_mix(problem, kStreamRows);
}

/// Even if both go to the streaming kernel they go apart, as it sizes its workers by the tallest sequence.
std::vector<ops::Part<AttentionProblem>> parts(const AttentionProblem& problem,
                                               const ops::DeviceInfo& device) {
  const auto [few, many] = ops::divided(problem, kStreamRows);
  return {{few, "gpu.attention_stream"},
          {many, needs(many, device) == nullptr ? "gpu.attention_tiled" : "gpu.attention_stream"}};
}

constexpr Config kConfigs[] = {{.stages = 2, .splits = ops::kAnySplits}};
const ops::Entry<AttentionProblem> kEntry({.name = "gpu.attention_tiled",
                                           .configs = kConfigs,
                                           .needs = needs,
                                           .derive = derive,
                                           .cost = ops::portable_tiled_cost,
                                           .scratch = scratch_of<Params>,
                                           .launch = launch_attention});
const ops::Entry<AttentionProblem> kMixedEntry(
    {.name = "gpu.attention_mixed", .needs = mixed_needs, .cost = ops::portable_mixed_cost, .parts = parts});

}  // namespace
}  // namespace tenon::gpu
