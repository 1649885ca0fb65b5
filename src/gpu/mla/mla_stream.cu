// MLA at decode with few heads, where the time is that of reading the cache once. It takes any call.
//
//   out = softmax(scale * q . row) row[:L]      with the options of ops::MlaProblem
//
// A cache row is both key and value, which the matrix cores want in different orders. A lane's 16-byte loads
// are its key operands as they are; it then leaves them in shared memory, and reads them back across the keys
// as value operands. fp8 stays packed until it is in registers for an mma.
//
// A block is a team of gpu/attention/split_kv.h. Its tile is 16 query rows (token, head), and a step 32 keys.
// Each of a block's four waves owns 128 latent elements, for both QK and PV, and a quarter of the rope part's
// scores. The waves add their scores and share out the online softmax (block_softmax.h). Meanwhile the next
// keys are on their way to the registers. A block prefetches its first keys to L2 before the grid dependency
// wait.
#include "gpu/mla/block_softmax.h"
#include "gpu/mla/rows.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 4;
constexpr int kThreads = kWaves * kWave;

constexpr int kSlice = kMaxLatent / kWaves;
constexpr int kRopeFrags = kKeyFrags / 2;  ///< A wave scores half of the keys, on half of the rope part.

template <class Stored>
using RowSoftmax = BlockSoftmax<Stored, kWaves, 16, kWaves>;

template <class Stored>
struct Smem {
  using Rows = KeyRows<kSlice * sizeof(Stored) / 16>;
  /// The packs of a query that pass through here. On NVIDIA that puts two rows in the order of their
  /// registers.
  static constexpr int kQueryPacks = kRowsPerLane > 1 ? 5 : 1;
  Rows rows[kWaves];
  StoredOperand<kWave> queries[kWaves][kQueryPacks];
  RowSoftmax<Stored>::Smem softmax;
  int mailbox;
};

template <class Stored, bool kRegular>
class SplitAttention {
 public:
  TENON_DEVICE SplitAttention(const MlaProblem& problem, const Work& work, Smem<Stored>& smem)
      : problem_(problem),
        work_(work),
        s_(work.sequence),
        wave_(uniform(wave_index())),
        smem_(smem),
        softmax_(smem.softmax) {
    each_acc(acc_, [](float& sum, int, int, int) { sum = 0; });
  }

  TENON_DEVICE void mainloop() {
    const int begin = work_.keys.begin;
    const int end = smaller(work_.keys.end, s_.keys);
    if (begin >= end) return;
    const int own = lane() % kPanelKeys;
    const LatentKey first(problem_, s_, begin + own, end);
    int entry = LatentKey(problem_, s_, begin + kPanelKeys + own, end).entry;
    Query<5, 1> queries[kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      queries[i] = Query<5, 1>(problem_, s_, row(i * kLaneRows + lane_row()), kRegular, [&](int pack) {
        return pack < 4 ? latent_dim(pack / kPacks) + pack % kPacks * 8 : rope_dim();
      });
    }
    load_keys(first);
    keep_queries(queries);
    const int limit = problem_.limit(s_, row(softmax_.own_row()).query);

    for (int key = begin; key < end; key += kPanelKeys) {
      Fragment scores[kKeyFrags];
      gemm_qk(scores);
      keep_keys();
      const LatentKey later(problem_, s_, key + 2 * kPanelKeys + own, end);
      load_keys({smaller(key + kPanelKeys + own, end - 1), entry});
      entry = later.entry;
      softmax_.post(scores, wave_, 0);
      __syncthreads();  // The scores are ready.
      softmax_.step(limit - key);
      __syncthreads();  // P is ready.
      gemm_pv();
    }
  }

  TENON_DEVICE void epilogue(const Partials& partials) const {
    softmax_.finish();
    float factors[kRowsPerLane];
    softmax_.finalize(problem_, partials, work_, 0, wave_ == 0, factors);
    write_latent_rows<kRegular>(problem_, partials, work_, 0, wave_ * kSlice, acc_, factors,
                                reinterpret_cast<StagedRows<8 * kPanels>&>(smem_.rows[wave_]));
  }

 private:
  using Rows = Smem<Stored>::Rows;
  static constexpr int kPacks = 2 / sizeof(Stored);  ///< Of eight elements, in a chunk
  static constexpr int kLoads = 4 / kPacks;          ///< Of a chunk, for each key
  /// The last packs of a query stay in registers: beside 16-bit keys there is room for just its rope part.
  static constexpr int kHeldPacks = sizeof(Stored) == 1 || kRowsPerLane == 1 ? 5 : 1;
  static constexpr int kPanels = kSlice / kPanelDims;

  TENON_DEVICE PackedRow row(int index) const { return work_.row(problem_, index); }
  TENON_DEVICE int latent_dim(int load) const {
    return wave_ * kSlice + 8 * kPacks * (4 * load + lane_quad());
  }
  TENON_DEVICE int rope_dim() const { return wave_ % 2 * 32 + 8 * lane_quad(); }

  TENON_DEVICE void keep_queries(Query<5, 1> (&queries)[kRowsPerLane]) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      scales_[i] = queries[i].template finish<Operand<Stored>>(problem_);
      TENON_UNROLL
      for (int pack = 0; pack < 5; ++pack) queries_[pack][i] = queries[i].packs[pack];
    }
    TENON_UNROLL
    for (int pack = 0; pack < Smem<Stored>::kQueryPacks; ++pack)
      smem_.queries[wave_][pack].write(lane(), queries_[pack]);
    wave_sync();
    TENON_UNROLL
    for (int pack = 0; pack < kHeldPacks; ++pack) read_queries(queries_[4 - pack], 4 - pack);
  }

  /// Lane l has key l of the step.
  TENON_DEVICE void load_keys(LatentKey key) {
    const Stored* own = key.row<Stored>(problem_);
    const int latent = kRegular ? kMaxLatent : problem_.latent_size();
    TENON_UNROLL
    for (int t = 0; t < kKeyFrags; ++t) {
      const Stored* source = shuffle(own, panel_key(t));
      TENON_UNROLL
      for (int i = 0; i < kLoads; ++i)
        keys_[t][i] =
            load_chunk<true>(source + latent_dim(i), kRegular ? 16 : latent - latent_dim(i), kRegular);
    }
    TENON_UNROLL
    for (int t = 0; t < kRopeFrags; ++t) {
      ropes_[t] = stream(shuffle(own, panel_key(wave_ / 2 * kRopeFrags + t)) + latent + rope_dim(),
                         kRegular ? 8 : problem_.rope_size - rope_dim(), kRegular);
    }
  }

  TENON_DEVICE void read_queries(Pack (&queries)[kRowsPerLane], int pack) const {
    if (pack < Smem<Stored>::kQueryPacks) smem_.queries[wave_][pack].read(lane(), queries);
  }

  TENON_DEVICE void gemm_qk(Fragment (&scores)[kKeyFrags]) {
    TENON_UNROLL
    for (int t = 0; t < kRopeFrags; ++t) {
      Fragment rope{};
      mma<Operand<Stored>>(rope, queries_[4], widen(ropes_[t]));
      scores[t] = wave_ < 2 ? rope : Fragment{};
      scores[kRopeFrags + t] = wave_ < 2 ? Fragment{} : rope;
    }
    TENON_UNROLL
    for (int pack = 0; pack < 4; ++pack) {
      if (pack < 5 - kHeldPacks) read_queries(queries_[pack], pack);
      TENON_UNROLL
      for (int t = 0; t < kKeyFrags; ++t)
        mma<Operand<Stored>>(scores[t], queries_[pack],
                             widen_part<Stored>(keys_[t][pack / kPacks], pack % kPacks));
    }
    each_acc(scores, [&](float& z, int i, int, int) { z *= scales_[i]; });
  }

  TENON_DEVICE void keep_keys() {
    Pack* const first = smem_.rows[wave_].at(panel_key(0), lane_quad());
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kKeyFrags * kLoads; ++i)
      first[Rows::place(i / kLoads * kLaneColumns, i % kLoads * 4)] = keys_[i / kLoads][i % kLoads];
  }

  TENON_DEVICE void gemm_pv() {
    Pack operand[kRowsPerLane];
    softmax_.read(operand, acc_, 0);
    const auto* first =
        reinterpret_cast<const Raw<Stored>*>(smem_.rows[wave_].at(8 * lane_quad(), lane_row() / kPacks)) +
        lane_row() % kPacks;
    TENON_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Raw<Stored> values[8];
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) values[e] = first[kPacks * Rows::place(e, panel * kLaneRows / kPacks)];
      TENON_UNROLL
      for (int e = 0; e < 8; ++e)
        mma<Operand<Stored>>(acc_[8 * panel + e], operand, column_of<Stored>(values, e));
    }
  }

  const MlaProblem& problem_;
  const Work& work_;
  const Sequence& s_;
  const int wave_;
  Smem<Stored>& smem_;
  RowSoftmax<Stored> softmax_;
  float scales_[kRowsPerLane];
  Pack queries_[5][kRowsPerLane];  ///< Four of the latent part, and one of the rope part
  Pack keys_[kKeyFrags][kLoads];
  Raw<Stored> ropes_[kRopeFrags];
  Fragment acc_[8 * kPanels];
};

/// The registers hold two blocks, and so does shared memory unless it is AMD's 64 KiB.
template <class Stored>
constexpr int blocks_per_sm(int shared_bytes) {
  return kWave == 64 && 2 * static_cast<int>(sizeof(Smem<Stored>)) > shared_bytes ? 1 : 2;
}
template <class Stored>
constexpr int kBlocksPerSm = blocks_per_sm<Stored>(kSmemBytes);

/// The costs are as measured on an H200.
SplitKvShape shape_of(const MlaProblem& problem, const ops::DeviceInfo& device) {
  const int blocks = ops::is_fp8(problem.kv.dtype) ? blocks_per_sm<Fp8>(device.shared_bytes)
                                                   : blocks_per_sm<Bf16>(device.shared_bytes);
  return {.teams_per_sm = blocks,
          .block_m = 16,
          .block_n = kPanelKeys,
          .width = kMaxLatent,
          .overhead = 2,
          .join = 1,
          .alone = 0.95F};
}
using Params = MlaParams<shape_of>;

template <class Stored, bool kRegular>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kBlocksPerSm<Stored>) mla_stream_kernel(const Params params) {
  auto& smem = large_smem<Smem<Stored>>();
  const MlaProblem& problem = params.problem;
  const auto guess = [&](const Work& work) {
    if (!kRegular) return;
    LatentKey(problem, work.sequence, work.keys.begin + lane(), work.sequence.keys)
        .prefetch_row<Stored>(problem, wave_index());
  };
  each_work<16, kPanelKeys>(problem, params.schedule, params.partials, params.order.block(),
                            BlockTeam<kWaves>{smem.mailbox}, guess, [&](const Work& work) {
                              SplitAttention<Stored, kRegular> attention(problem, work, smem);
                              attention.mainloop();
                              attention.epilogue(params.partials);
                            });
  if (wave_index() == 0) clear_unattended_lse(problem);
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Params params(problem, launch);
  with_cache_type(problem, [&]<class Stored>(Stored /*tag*/) {
    launch_kernel(problem.regular() ? mla_stream_kernel<Stored, true> : mla_stream_kernel<Stored, false>,
                  {params.schedule.teams, kThreads, sizeof(Smem<Stored>)}, launch, params);
  });
}

/// The unit of MLA's costs is one pass of this kernel over the cache. Only the device knows the lengths, so
/// the others are as measured on an H200 for 8 sequences of 8,192 keys.
double cost(const MlaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  return typical_m_blocks(problem, config.block_m);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "gpu.mla_stream",
                                     .configs = kConfigs,
                                     .derive = Params::derive,
                                     .cost = cost,
                                     .scratch = scratch_of<Params>,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::gpu
