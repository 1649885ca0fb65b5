// Attention at decode, where the time is that of reading the cache once. It takes any call.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V have any layout, page size and element type, and go from memory to the matrix cores through
// registers alone (panels.h). Smem, 8 KB a wave up to heads of 256, holds Q and then the results.
//
// Each wave is a team of split_kv.h, and works alone, with no barrier. Its tile is 16 packed query rows by
// 128 elements of the output, and it runs the online softmax 32 keys a step. A wave issues the loads of V
// before QK, and those of the next K before PV, so it always has loads in flight. It prefetches to L2 its
// first rows, before the grid dependency wait, and the next ones of an fp8 cache, whose loads alone are too
// few bytes to keep memory busy.
#include "gpu/attention/panels.h"
#include "gpu/attention/split_kv.h"
#include "ops/attention/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWaves = kThreads / kWave;
constexpr int kWavesPerSm = kWave == 32 ? 8 : 6;  ///< At 255 registers; on gfx942, what LDS holds
constexpr int kSlice = 128;                       ///< Elements of a head that are in registers at a time
constexpr int kSliceSteps = kSlice / 32;

/// As measured on an H200.
constexpr SplitKvShape kShape = {.teams_per_sm = kWavesPerSm,
                                 .block_m = 16,
                                 .block_n = kPanelKeys,
                                 .width = kSlice,
                                 .overhead = 2,
                                 .join = 1,
                                 .alone = 0.95F};

struct Params {
  AttentionProblem problem;
  SplitKvParams schedule;
  Partials partials;

  Params(const AttentionProblem& whole, const ops::Launch& launch)
      : problem(whole),
        schedule(whole, launch, kShape),
        partials(whole, launch, schedule.slots(), 16, kSlice) {}
};

/// For a cache of rows of at most 256 bytes, or their first 256.
template <class Stored>
TENON_DEVICE void prefetch_rows(const ops::Cache& kv, int head, ops::KeyPlace place) {
  const auto ask = [&](const ops::CacheSide& side) {
    const Stored* row = static_cast<const Stored*>(side.data) + side.offset(place.block, head, place.token);
    prefetch(row);
    if (sizeof(Stored) * side.head_size > 128) prefetch(reinterpret_cast<const char*>(row) + 128);
  };
  ask(kv.k);
  ask(kv.v);
}

template <int kMaxDim>
union WaveSmem {
  StoredOperand<kWave> queries[kMaxDim / 32];
  float results[16][kSlice + 4];  ///< Padded against bank conflicts
};

template <int kMaxDim>
struct Smem {
  WaveSmem<kMaxDim> waves[kWaves];
};

/// For heads of Q and K of up to kMaxDim elements.
template <class T, class Stored, Access kAccess, int kMaxDim>
class SplitAttention {
 public:
  TENON_DEVICE SplitAttention(const AttentionProblem& problem, const Work& work, WaveSmem<kMaxDim>& smem)
      : problem_(problem), work_(work), s_(work.sequence), smem_(smem) {}

  TENON_DEVICE void mainloop() {
    const ops::Cache& kv = problem_.kv;
    const KeyRange live = work_.visible(problem_, 16);
    const KeyRange unmasked = work_.unmasked(problem_, 16);
    const int begin = larger(work_.keys.begin, live.begin / kPanelKeys * kPanelKeys);
    const int end = smaller(work_.keys.end, live.end);
    if (begin >= end || live.begin == live.end) return;
    const bool token_scales = std::is_same_v<Stored, Fp8> && (kv.k.token_scales || kv.v.token_scales);

    Slice keys;
    Slice values;
    // Loads come back in order, so an index is always asked for before the keys and values of its time.
    const PendingPlace first(problem_, s_, begin, live);
    PendingPlace pending(problem_, s_, begin + kPanelKeys, live);
    load_queries();
    ops::KeyPlace place = first.place(problem_, s_);
    keys.load_keys(kv.k, work_.kv_head, place, 0);
    for (int key = begin; key < end; key += kPanelKeys) {
      const ops::KeyPlace next = pending.place(problem_, s_);
      pending = PendingPlace(problem_, s_, key + 2 * kPanelKeys, live);
      values.load_values(kv.v, work_.kv_head, place, work_.first_dim);
      if (kAccess == Access::Rows && sizeof(Stored) == 1 && key + kPanelKeys < end)
        prefetch_rows<Stored>(kv, work_.kv_head, next);
      const FloatPair scales = token_scales ? load_token_scales(kv, work_.kv_head, place) : FloatPair{};

      Fragment scores[kKeyFrags] = {};
      TENON_NO_UNROLL
      for (int d = 0; d < kv.k.head_size; d += kSlice) {
        gemm_qk(scores, keys, d / 32);
        const bool scored = d + kSlice >= kv.k.head_size;
        if (scored) place = next;
        if (!scored || key + kPanelKeys < end)
          keys.load_keys(kv.k, work_.kv_head, place, scored ? 0 : d + kSlice);
      }

      const int own_key = key + 8 * lane_quad();
      if (token_scales) scale_keys(scores, scales.low);
      to_logits(scores, problem_, rows_, own_key, PanelKeyOffset{});
      if (key < unmasked.begin || key + kPanelKeys > unmasked.end) {
        mask(scores, problem_, rows_, s_.keys, own_key, PanelKeyOffset{});
      }
      softmax_.step(scores, [](int /*row*/) { return 1.0F; });
      if (token_scales && kv.v.token_scales) {
        softmax_.rescale_by(value_unit_.move_to(group_max(fabsf(scales.high))));
        scale_keys(scores, scales.high * fast_reciprocal(value_unit_.unit));
      }
      gemm_pv(scores, values, live_keys(key, live));
    }
  }

  TENON_DEVICE void epilogue(const Partials& partials) {
    wave_sync();
    const int live_rows = smaller(16, work_.rows_left(problem_));
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = i * kLaneRows + lane_row();
      const float factor = value_unit_.of(problem_.kv.v) *
                           partials.finalize<T>(problem_, work_, row, softmax_.row_max[i],
                                                quad_sum(softmax_.row_sum[i]), lane_quad() == 0);
      if (row >= live_rows) continue;
      TENON_UNROLL
      for (int c = 0; c < Slice::kOperands * kLaneColumns; ++c) {
        const int d = Slice::value_dim(c / kLaneColumns, kLaneColumns * lane_quad() + c % kLaneColumns);
        smem_.results[row][d] = acc_[c / kLaneColumns].v[i][c % kLaneColumns] * factor;
      }
    }
    wave_sync();
    for (int index = 4 * lane(); index < live_rows * kSlice; index += 4 * kWave) {
      partials.write(problem_, work_, index / kSlice, index % kSlice,
                     *reinterpret_cast<const Four*>(&smem_.results[index / kSlice][index % kSlice]));
    }
    wave_sync();
  }

 private:
  using Slice = Panels<Stored, kAccess, kSlice / kPanelDims>;

  /// Each lane reads back only what it stores here.
  TENON_DEVICE void load_queries() {
    Pack rows[kMaxDim / 32][kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = work_.row(problem_, i * kLaneRows + lane_row());
      Query<kMaxDim / 32> query(problem_, s_, own, kAccess != Access::Anything,
                                [](int step) { return 32 * step + 8 * lane_quad(); });
      rows_.set(i, problem_, s_, own.query, own.head);
      rows_.scale[i] = query.template finish<Operand<Stored>>(problem_);
      TENON_UNROLL
      for (int step = 0; step < kMaxDim / 32; ++step) rows[step][i] = query.packs[step];
    }
    TENON_UNROLL
    for (int step = 0; step < kMaxDim / 32; ++step) smem_.queries[step].write(lane(), rows[step]);
  }

  TENON_DEVICE void gemm_qk(Fragment (&scores)[kKeyFrags], const Slice& keys, int first_step) const {
    TENON_UNROLL
    for (int step = 0; step < kSliceSteps; ++step) {
      Pack queries[kRowsPerLane];
      smem_.queries[first_step + step].read(lane(), queries);
      TENON_UNROLL
      for (int t = 0; t < kKeyFrags; ++t)
        mma<Operand<Stored>>(scores[t], queries, keys.key_operand(step * kKeyFrags + t));
    }
  }

  TENON_DEVICE void gemm_pv(const Fragment (&p)[kKeyFrags], const Slice& values, const Pack& live) {
    Pack operand[kRowsPerLane];
    pack_p<T>(p, operand);
    if (softmax_.rescaled()) softmax_.rescale_o(acc_);
    TENON_UNROLL
    for (int c = 0; c < Slice::kOperands; ++c)
      mma<T>(acc_[c], operand, values.template value_operand<T>(c, live));
  }

  const AttentionProblem& problem_;
  const Work& work_;
  const Sequence& s_;
  WaveSmem<kMaxDim>& smem_;
  ValueUnit value_unit_;
  QueryRows rows_{};
  OnlineSoftmax<T> softmax_;
  Fragment acc_[Slice::kOperands] = {};
};

template <class T, class Stored, Access kAccess, int kMaxDim>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kMaxDim <= 256 ? kWavesPerSm / kWaves : 1)
    attention_stream_kernel(const Params params) {
  const AttentionProblem& problem = params.problem;
  // Neighbouring waves take neighbouring heads of the same keys, so together they read whole pages.
  const int wave = uniform(wave_index());
  const auto guess = [&](const Work& work) {
    const KeyRange live = problem.visible(work.sequence, 0, work.sequence.queries - 1);
    if (kAccess != Access::Rows || live.begin == live.end) return;
    const PendingPlace first(problem, work.sequence, work.keys.begin, live);
    prefetch_rows<Stored>(problem.kv, work.kv_head, first.place(problem, work.sequence));
  };
  each_work<16, kPanelKeys>(problem, params.schedule, params.partials, block_number() * kWaves + wave,
                            WaveTeam{}, guess, [&](const Work& work) {
                              SplitAttention<T, Stored, kAccess, kMaxDim> attention(
                                  problem, work, large_smem<Smem<kMaxDim>>().waves[wave]);
                              attention.mainloop();
                              attention.epilogue(params.partials);
                            });
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  const Params params(problem, launch);
  const ops::Cache& kv = problem.kv;
  with_cache_types(problem, [&]<class T, class Stored>(T /*q*/, Stored /*kv*/) {
    const auto run = [&]<Access kAccess, int kMaxDim>() {
      launch_kernel(attention_stream_kernel<T, Stored, kAccess, kMaxDim>,
                    {ceil_div(params.schedule.teams, kWaves), kThreads, sizeof(Smem<kMaxDim>)}, launch,
                    params);
    };
    const bool packed = problem.q.aligned(size_of(problem.q_dtype)) && kv.k.packs_dims(sizeof(Stored));
    const bool usual = kv.k.head_size <= 256;
    if (packed && kv.k.row_major() && kv.v.packs_dims(sizeof(Stored)))
      return usual ? run.template operator()<Access::Rows, 256>()
                   : run.template operator()<Access::Rows, 512>();
    if (packed && usual && kv.v.packs_tokens(sizeof(Stored), kv.page.value))
      return run.template operator()<Access::Tokens, 256>();
    run.template operator()<Access::Anything, 512>();
  });
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
  SplitKvParams::derive(problem, device, kShape, config);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<AttentionProblem> kEntry({.name = "gpu.attention_stream",
                                           .configs = kConfigs,
                                           .derive = derive,
                                           .cost = ops::portable_stream_cost,
                                           .scratch = scratch_of<Params>,
                                           .launch = launch_attention});

}  // namespace
}  // namespace tenon::gpu
