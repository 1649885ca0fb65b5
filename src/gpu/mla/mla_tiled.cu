// MLA at decode with many query rows, as with several query tokens or under context parallelism, on any GPU.
//
//   out = softmax(scale * q . row) row[:512]      with the options of ops::MlaProblem
//
// Rows are aligned, and have 512 + 64 elements. Shared memory holds a step's 32 of them, widened to 16 bits.
//
// A block is a team of gpu/attention/split_kv.h, and its tile is 64 query rows (token, head).
// Each of eight waves runs QK for 16 query rows on half of a cache row, and PV for one panel of the output's
// elements. A step has two barriers. Before the first, the waves run QK and take V into registers. Between
// the two, they share out the online softmax (block_softmax.h), replace the keys by the next ones and start
// to load those after. Then they run PV.
#include "gpu/mla/block_softmax.h"
#include "gpu/mla/rows.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;
constexpr int kBlockM = 64;
constexpr int kSteps = 9;                      ///< mmas along half of a row; the last is of its rope part.
constexpr int kQInSmem = kWave == 32 ? 5 : 0;  ///< Those whose queries the registers have no room for
constexpr int kPanels = kMaxLatent / kPanelDims;
constexpr int kOwnFrags = kBlockM / 16 * kPanels / kWaves;  ///< Of 16 rows, in a wave's PV

using Keys = KeyRows<(kMaxLatent + kMaxRope) / 8>;
template <class Stored>
using RowSoftmax = BlockSoftmax<Stored, kWaves, kBlockM, 2>;

template <class Stored>
struct Smem {
  union {
    Keys keys;
    StagedRows<8> results[kWaves];
  };
  RowSoftmax<Stored>::Smem softmax;
  int mailbox;
  StoredOperand<kQInSmem == 0 ? 1 : kThreads> queries[larger(kQInSmem, 1)];
};

/// Brings a step's keys through registers. Four neighbouring threads take 64 bytes of a row at a time.
template <class Stored>
class KeyLoader {
 public:
  TENON_DEVICE KeyLoader(const MlaProblem& problem, const Sequence& s, int begin, int end)
      : problem_(problem), s_(s), end_(end), entry_(LatentKey(problem, s, begin + own_key(), end).entry) {}

  /// Loads the step from `key`, and asks the page table about the one after.
  TENON_DEVICE void load(int key) {
    const Stored* const row = LatentKey(smaller(key + own_key(), end_ - 1), entry_).row<Stored>(problem_) +
                              first_load() * 8 * kParts;
    entry_ = LatentKey(problem_, s_, key + kPanelKeys + own_key(), end_).entry;
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i)
      raw_[i] = load_chunk<false>(row + i * kAtOnce * 8 * kParts, has_round(i) ? 16 : 0, true);
  }

  TENON_DEVICE void store(Keys& keys) const {
    TENON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int own = kParts == 1 ? 0 : part ^ thread_index() / 2 % 2;  // This order has no bank conflict.
      Pack* const first = keys.at(own_key(), kParts * first_load() + own);
      TENON_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const auto word = [&](int w) { return select(own == 0, raw_[i].word[w], raw_[i].word[w ^ 2]); };
        const Pack chunk = widen_part<Stored>({word(0), word(1), word(2), word(3)}, 0);
        if (has_round(i)) first[Keys::place(0, i * kParts * kAtOnce)] = chunk;
      }
    }
  }

 private:
  static constexpr int kParts = 2 / sizeof(Stored);  ///< The chunks that one load widens to
  static constexpr int kLoads = (kMaxLatent + kMaxRope) / 8 / kParts;
  static constexpr int kAtOnce = kThreads / kPanelKeys;
  static constexpr int kRounds = ceil_div(kLoads, kAtOnce);

  static TENON_DEVICE int own_key() { return thread_index() / 4 % kPanelKeys; }
  static TENON_DEVICE int first_load() { return thread_index() / (4 * kPanelKeys) * 4 + thread_index() % 4; }
  static TENON_DEVICE bool has_round(int i) {
    return (i + 1) * kAtOnce <= kLoads || i * kAtOnce + first_load() < kLoads;
  }

  const MlaProblem& problem_;
  const Sequence& s_;
  const int end_;
  int entry_;
  Pack raw_[kRounds];
};

template <class Stored>
class SplitAttention {
 public:
  TENON_DEVICE SplitAttention(const MlaProblem& problem, const Work& work, Smem<Stored>& smem)
      : problem_(problem),
        work_(work),
        s_(work.sequence),
        wave_(uniform(wave_index())),
        smem_(smem),
        softmax_(smem.softmax) {}

  TENON_DEVICE void mainloop() {
    const int begin = uniform(work_.keys.begin);
    const int end = uniform(smaller(work_.keys.end, s_.keys));
    if (begin >= end) return;
    KeyLoader<Stored> loader(problem_, s_, begin, end);
    loader.load(begin);
    load_queries();
    __syncthreads();  // The last split's results have left.
    loader.store(smem_.keys);
    if (begin + kPanelKeys < end) loader.load(begin + kPanelKeys);
    const int limit = problem_.limit(s_, row(softmax_.own_row()).query);
    __syncthreads();  // The first keys are ready.

    TENON_NO_UNROLL
    for (int key = begin; key < end; key += kPanelKeys) {
      gemm_qk();
      Pack values[8];
      read_values(values);
      __syncthreads();  // The scores are ready, and the keys have been read.
      if (key + kPanelKeys < end) loader.store(smem_.keys);
      softmax_.step(limit - key);
      if (key + 2 * kPanelKeys < end) loader.load(key + 2 * kPanelKeys);
      __syncthreads();  // P and the next keys are ready.
      gemm_pv(values);
    }
  }

  TENON_DEVICE void epilogue(const Partials& partials) const {
    softmax_.finish();
    TENON_UNROLL
    for (int t = 0; t < kOwnFrags; ++t) {
      if (!is_live(pv_row(t))) break;
      float factors[kRowsPerLane];
      softmax_.finalize(problem_, partials, work_, pv_row(t), panel() == 0, factors);
      write_latent_rows<true>(problem_, partials, work_, pv_row(t), panel() * kPanelDims, acc_[t], factors,
                              smem_.results[wave_]);
    }
  }

 private:
  using T = Operand<Stored>;

  TENON_DEVICE PackedRow row(int index) const { return work_.row(problem_, index); }
  TENON_DEVICE bool is_live(int index) const { return index < work_.rows_left(problem_); }
  TENON_DEVICE int half() const { return wave_ % 2; }
  TENON_DEVICE int qk_row() const { return wave_ / 2 * 16; }
  TENON_DEVICE int panel() const { return wave_ % kPanels; }
  TENON_DEVICE int pv_row(int frag) const { return 16 * (frag * (kWaves / kPanels) + wave_ / kPanels); }

  TENON_DEVICE void load_queries() {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      Query<kSteps, 1> own(problem_, s_, row(qk_row() + i * kLaneRows + lane_row()), true, [&](int step) {
        return (step < kSteps - 1 ? half() * kMaxLatent / 2 + 32 * step : half() * 32) + 8 * lane_quad();
      });
      scales_[i] = own.template finish<Operand<Stored>>(problem_);
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) queries_[step][i] = own.packs[step];
    }
    if constexpr (kQInSmem > 0) {
      // The others pass through shared memory too, which puts them in the order of their registers.
      TENON_UNROLL
      for (int step = kSteps - 1; step >= 0; --step) {
        auto& stored = smem_.queries[step < kQInSmem ? step : step - kQInSmem];
        stored.write(thread_index(), queries_[step]);
        wave_sync();
        if (step >= kQInSmem) stored.read(thread_index(), queries_[step]);
      }
    }
  }

  TENON_DEVICE void gemm_qk() {
    Fragment scores[kKeyFrags] = {};
    if (is_live(qk_row())) {
      const Pack* const latent = smem_.keys.at(panel_key(0), half() * kMaxLatent / 16 + lane_quad());
      const Pack* const rope = smem_.keys.at(panel_key(0), kMaxLatent / 8 + half() * 4 + lane_quad());
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Pack* const keys = step < kSteps - 1 ? latent + Keys::place(0, 4 * step) : rope;
        if (step < kQInSmem) smem_.queries[step].read(thread_index(), queries_[step]);
        TENON_UNROLL
        for (int t = 0; t < kKeyFrags; ++t)
          mma<T>(scores[t], queries_[step], keys[Keys::place(t * kLaneColumns, 0)]);
      }
    }
    each_acc(scores, [&](float& z, int i, int, int) { z *= scales_[i]; });
    softmax_.post(scores, half(), qk_row());
  }

  TENON_DEVICE void read_values(Pack (&operands)[8]) const {
    const Pack* const first = smem_.keys.at(8 * lane_quad(), panel() * kLaneRows + lane_row());
    Pack rows[8];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) rows[e] = first[Keys::place(e, 0)];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) operands[e] = column_of<T>(rows, e);
  }

  TENON_DEVICE void gemm_pv(const Pack (&values)[8]) {
    TENON_UNROLL
    for (int t = 0; t < kOwnFrags; ++t) {
      if (!is_live(pv_row(t))) break;
      Pack p[kRowsPerLane];
      softmax_.read(p, acc_[t], pv_row(t));
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) mma<T>(acc_[t][e], p, values[e]);
    }
  }

  const MlaProblem& problem_;
  const Work& work_;
  const Sequence& s_;
  const int wave_;
  Smem<Stored>& smem_;
  RowSoftmax<Stored> softmax_;
  float scales_[kRowsPerLane];
  Pack queries_[kSteps][kRowsPerLane];
  Fragment acc_[kOwnFrags][8] = {};
};

/// The costs are as measured on an H200.
SplitKvShape shape_of(const MlaProblem& /*problem*/, const ops::DeviceInfo& /*device*/) {
  return {.teams_per_sm = 1,
          .block_m = kBlockM,
          .block_n = kPanelKeys,
          .width = kMaxLatent,
          .overhead = 6,
          .join = 2,
          .alone = 0.95F};
}
using Params = MlaParams<shape_of>;

template <class Stored>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 1) mla_tiled_kernel(const Params params) {
  static_assert(sizeof(Smem<Stored>) <= kSmemBytes);
  auto& smem = large_smem<Smem<Stored>>();
  const MlaProblem& problem = params.problem;
  const auto guess = [&](const Work& work) {
    LatentKey(problem, work.sequence, work.keys.begin + thread_index() / 4, work.sequence.keys)
        .prefetch_row<Stored>(problem, thread_index() % 4);
  };
  each_work<kBlockM, kPanelKeys>(problem, params.schedule, params.partials, params.order.block(),
                                 BlockTeam<kWaves>{smem.mailbox}, guess, [&](const Work& work) {
                                   SplitAttention<Stored> attention(problem, work, smem);
                                   attention.mainloop();
                                   attention.epilogue(params.partials);
                                 });
  if (wave_index() == 0) clear_unattended_lse(problem);
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Params params(problem, launch);
  with_cache_type(problem, [&]<class Stored>(Stored /*tag*/) {
    launch_kernel(mla_tiled_kernel<Stored>, {params.schedule.teams, kThreads, sizeof(Smem<Stored>)}, launch,
                  params);
  });
}

/// On NVIDIA the streaming kernel gains more from fp8, which this one widens in shared memory.
double cost(const MlaProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const bool loses_fp8 = ops::is_fp8(problem.kv.dtype) && device.vendor == ops::Vendor::Nvidia;
  return (0.4 + 2.75 * typical_m_blocks(problem, config.block_m)) * (loses_fp8 ? 1.35 : 1);
}

constexpr Config kConfigs[] = {{.block_m = kBlockM, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "gpu.mla_tiled",
                                     .configs = kConfigs,
                                     .needs = regular_needs,
                                     .derive = Params::derive,
                                     .cost = cost,
                                     .scratch = scratch_of<Params>,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::gpu
