// MLA at decode with few heads, where the time is that of reading the cache once. It takes any call.
//
//   out = softmax(scale * q . row) row[:L]      with the options of ops::MlaProblem
//
// A cache row is both key and value, which the matrix cores want in different orders. A lane's 16-byte loads
// are its key operands as they are; it then leaves them in shared memory, and reads them back across the keys
// as value operands. fp8 stays packed until it is in registers for a product.
//
// A worker is one block for each 16 query rows (token, head). Workers take equal stretches of the batch's
// keys (attention/split.h), 32 keys a step. Each of a block's four waves owns 128 latent elements, for both
// products, and a quarter of the rope part's scores. The waves add their scores and share out the softmax
// (attention/block_softmax.h). Meanwhile the next keys are on their way to the registers. A block asks L2 for
// its first keys before it waits for the kernel ahead.
#include "core/kernel.h"
#include "gpu/common/tile_order.h"
#include "gpu/mla/block_softmax.h"
#include "gpu/mla/rows.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 4;
constexpr int kThreads = kWaves * kWave;

constexpr int kSlice = kMaxLatent / kWaves;
constexpr int kRopeTiles = kKeyTiles / 2;  ///< A wave scores half of the keys, on half of the rope part.

struct Schedule {
  Split split;
  ops::Divisor units;
  DieOrder order;
};

template <class Stored>
using RowSoftmax = BlockSoftmax<Stored, kWaves, 16, kWaves>;

template <class Stored>
struct Shared {
  using Rows = KeyRows<kSlice * sizeof(Stored) / 16>;
  /// The packs of a query that pass through here. On NVIDIA that puts two rows in the order of their
  /// registers.
  static constexpr int kQueryPacks = kRowsPerLane > 1 ? 5 : 1;
  Rows rows[kWaves];
  StoredOperand<kWave> queries[kWaves][kQueryPacks];
  RowSoftmax<Stored>::Shared softmax;
};

template <class Stored, bool kRegular>
class Attender {
 public:
  TENON_DEVICE Attender(const MlaProblem& problem, const Piece& piece, int first_row, Shared<Stored>& shared)
      : problem_(problem),
        piece_(piece),
        s_(piece.sequence),
        first_row_(first_row),
        wave_(uniform(wave_index())),
        shared_(shared),
        softmax_(shared.softmax) {
    each_sum(sums_, [](float& sum, int, int, int) { sum = 0; });
  }

  TENON_DEVICE void attend() {
    const int begin = piece_.keys.begin;
    const int end = smaller(piece_.keys.end, s_.keys);
    if (begin >= end) return;
    const int own = lane() % kPanelKeys;
    const LatentKey first(problem_, s_, begin + own, end);
    int entry = LatentKey(problem_, s_, begin + kPanelKeys + own, end).entry;
    LatentQuery<4, 5> queries[kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      queries[i] = LatentQuery<4, 5>(problem_, row(i * kLaneRows + lane_row()), kRegular, [&](int pack) {
        return pack < 4 ? latent_dim(pack / kPacks) + pack % kPacks * 8 : rope_dim();
      });
    }
    load_keys(first);
    keep_queries(queries);
    const int limit = problem_.limit(s_, row(softmax_.own_row()).query);

    for (int key = begin; key < end; key += kPanelKeys) {
      Tile scores[kKeyTiles];
      score(scores);
      keep_keys();
      const LatentKey later(problem_, s_, key + 2 * kPanelKeys + own, end);
      load_keys({smaller(key + kPanelKeys + own, end - 1), entry});
      entry = later.entry;
      softmax_.post(scores, wave_, 0);
      __syncthreads();
      softmax_.step(limit - key);
      __syncthreads();
      weigh();
    }
  }

  TENON_DEVICE void write(const Split& split) const {
    softmax_.finish();
    float factors[kRowsPerLane];
    softmax_.close(problem_, split, piece_, first_row_, 0, wave_ == 0, factors);
    write_latent_rows<kRegular>(problem_, split, piece_, first_row_, wave_ * kSlice, sums_, factors,
                                reinterpret_cast<StagedRows<8 * kPanels>&>(shared_.rows[wave_]));
  }

 private:
  using Rows = Shared<Stored>::Rows;
  static constexpr int kPacks = 2 / sizeof(Stored);  ///< Of eight elements, in a chunk
  static constexpr int kLoads = 4 / kPacks;          ///< Of a chunk, for each key
  /// The last packs of a query stay in registers: beside 16-bit keys there is room for just its rope part.
  static constexpr int kHeldPacks = sizeof(Stored) == 1 || kRowsPerLane == 1 ? 5 : 1;
  static constexpr int kPanels = kSlice / kPanelDims;

  TENON_DEVICE PackedRow row(int index) const { return {problem_, s_, 0, first_row_ + index}; }
  TENON_DEVICE int latent_dim(int load) const {
    return wave_ * kSlice + 8 * kPacks * (4 * load + lane_quad());
  }
  TENON_DEVICE int rope_dim() const { return wave_ % 2 * 32 + 8 * lane_quad(); }

  TENON_DEVICE void keep_queries(LatentQuery<4, 5> (&queries)[kRowsPerLane]) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      scales_[i] = queries[i].template finish<Stored>(problem_);
      TENON_UNROLL
      for (int pack = 0; pack < 5; ++pack) queries_[pack][i] = queries[i].packs[pack];
    }
    TENON_UNROLL
    for (int pack = 0; pack < Shared<Stored>::kQueryPacks; ++pack)
      shared_.queries[wave_][pack].write(lane(), queries_[pack]);
    wave_sync();
    TENON_UNROLL
    for (int pack = 0; pack < kHeldPacks; ++pack) read_queries(queries_[4 - pack], 4 - pack);
  }

  /// Lane l has key l of the step.
  TENON_DEVICE void load_keys(LatentKey key) {
    const Stored* own = key.row<Stored>(problem_);
    const int latent = kRegular ? kMaxLatent : problem_.latent_size();
    TENON_UNROLL
    for (int t = 0; t < kKeyTiles; ++t) {
      const Stored* source = shuffle(own, panel_key(t));
      TENON_UNROLL
      for (int i = 0; i < kLoads; ++i)
        keys_[t][i] =
            load_chunk<true>(source + latent_dim(i), kRegular ? 16 : latent - latent_dim(i), kRegular);
    }
    TENON_UNROLL
    for (int t = 0; t < kRopeTiles; ++t) {
      ropes_[t] = stream(shuffle(own, panel_key(wave_ / 2 * kRopeTiles + t)) + latent + rope_dim(),
                         kRegular ? 8 : problem_.rope_size - rope_dim(), kRegular);
    }
  }

  TENON_DEVICE void read_queries(Pack (&queries)[kRowsPerLane], int pack) const {
    if (pack < Shared<Stored>::kQueryPacks) shared_.queries[wave_][pack].read(lane(), queries);
  }

  TENON_DEVICE void score(Tile (&scores)[kKeyTiles]) {
    TENON_UNROLL
    for (int t = 0; t < kRopeTiles; ++t) {
      Tile rope{};
      mma<Operand<Stored>>(rope, queries_[4], widen(ropes_[t]));
      scores[t] = wave_ < 2 ? rope : Tile{};
      scores[kRopeTiles + t] = wave_ < 2 ? Tile{} : rope;
    }
    TENON_UNROLL
    for (int pack = 0; pack < 4; ++pack) {
      if (pack < 5 - kHeldPacks) read_queries(queries_[pack], pack);
      TENON_UNROLL
      for (int t = 0; t < kKeyTiles; ++t)
        mma<Operand<Stored>>(scores[t], queries_[pack],
                             widen_part<Stored>(keys_[t][pack / kPacks], pack % kPacks));
    }
    each_sum(scores, [&](float& z, int i, int, int) { z *= scales_[i]; });
  }

  TENON_DEVICE void keep_keys() {
    Pack* const first = shared_.rows[wave_].at(panel_key(0), lane_quad());
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kKeyTiles * kLoads; ++i)
      first[Rows::place(i / kLoads * kLaneColumns, i % kLoads * 4)] = keys_[i / kLoads][i % kLoads];
  }

  TENON_DEVICE void weigh() {
    Pack operand[kRowsPerLane];
    softmax_.read(operand, sums_, 0);
    const auto* first =
        reinterpret_cast<const Raw<Stored>*>(shared_.rows[wave_].at(8 * lane_quad(), lane_row() / kPacks)) +
        lane_row() % kPacks;
    TENON_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Raw<Stored> values[8];
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) values[e] = first[kPacks * Rows::place(e, panel * kLaneRows / kPacks)];
      TENON_UNROLL
      for (int e = 0; e < 8; ++e)
        mma<Operand<Stored>>(sums_[8 * panel + e], operand, column_of<Stored>(values, e));
    }
  }

  const MlaProblem& problem_;
  const Piece& piece_;
  const Sequence& s_;
  const int first_row_, wave_;
  Shared<Stored>& shared_;
  RowSoftmax<Stored> softmax_;
  float scales_[kRowsPerLane];
  Pack queries_[5][kRowsPerLane];  ///< Four of the latent part, and one of the rope part
  Pack keys_[kKeyTiles][kLoads];
  Raw<Stored> ropes_[kRopeTiles];
  Tile sums_[8 * kPanels];
};

/// The registers hold two blocks, and so does shared memory unless it is AMD's 64 KiB.
template <class Stored>
constexpr int blocks_per_unit(int shared_bytes) {
  return kWave == 64 && 2 * static_cast<int>(sizeof(Shared<Stored>)) > shared_bytes ? 1 : 2;
}
template <class Stored>
constexpr int kBlocksPerUnit = blocks_per_unit<Stored>(kSharedBytes);

int units(const MlaProblem& problem) { return ceil_div(problem.max_queries * problem.heads, 16); }

template <class Stored, bool kRegular>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kBlocksPerUnit<Stored>)
    mla_stream_kernel(const MlaProblem problem, const Schedule schedule) {
  auto& shared = large_shared<Shared<Stored>>();
  const Split& split = schedule.split;
  const int block = schedule.order.block();
  const int worker = schedule.units.divide(block);
  const int first_row = (block - worker * schedule.units.value) * 16;
  const auto guess = [&](const Piece& piece) {
    if (!kRegular) return;
    LatentKey(problem, piece.sequence, piece.keys.begin + lane(), piece.sequence.keys)
        .prefetch_row<Stored>(problem, wave_index());
  };
  await_pieces<kPanelKeys, 2>(problem, worker, split, guess, [&](const Piece& piece) {
    if (first_row == 0 && thread_index() == 0) split.record(piece);
    if (first_row >= piece.sequence.queries * problem.heads) return;
    Attender<Stored, kRegular> attender(problem, piece, first_row, shared);
    attender.attend();
    attender.write(split);
  });
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Split split(problem, launch);
  const int64_t blocks = int64_t{split.workers} * units(problem);
  with_latent_type(problem, [&]<class Stored>(Stored /*tag*/) {
    launch_kernel(problem.regular() ? mla_stream_kernel<Stored, true> : mla_stream_kernel<Stored, false>,
                  {blocks, kThreads, sizeof(Shared<Stored>)}, launch, problem,
                  Schedule{split, ops::Divisor(units(problem)), DieOrder(blocks, *launch.device)});
  });
  attention_combine(problem, split, launch);
}

void derive(const MlaProblem& problem, const ops::DeviceInfo& device, Config& config) {
  const int blocks = ops::is_fp8(problem.kv.dtype) ? blocks_per_unit<Fp8>(device.shared_bytes)
                                                   : blocks_per_unit<Bf16>(device.shared_bytes);
  derive_splits(problem, blocks * device.sms / units(problem), config);
}

/// The unit of MLA's costs is one pass of this kernel over the cache.
double cost(const MlaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& /*config*/) {
  return units(problem);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "gpu.mla_stream",
                                     .configs = kConfigs,
                                     .derive = derive,
                                     .cost = cost,
                                     .workspace = split_workspace,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::gpu
