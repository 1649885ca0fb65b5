// The mainloop of MLA with few heads, where the time is that of reading the cache once.
//
// A cache row is both key and value, which the matrix cores want in different orders. A lane's 16-byte loads
// are its key operands as they are; it then leaves them in shared memory, and reads them back across the keys
// as value operands. fp8 stays packed until it is in registers for an mma.
//
// A block is a team of gpu/attention/split_kv.h. Its tile is 16 query rows (token, head), and a step 32 keys.
// Each of a block's four waves owns 128 latent elements, for both QK and PV, and a quarter of the rope part's
// scores. The waves add their scores and share out the online softmax (block_softmax.h). Meanwhile the next
// keys are on their way to the registers.
//
// Where the keys lie, and how a row is stored, are parts. Lane l of `Keys` finds key l of each step: its
// `first` row, and then the `next`. With kHoles a row may be null. `Format` can `load` a step's rows, and
// once they have landed `settle` them as Operands.
#pragma once

#include "gpu/mla/block_softmax.h"
#include "gpu/mla/rows.h"

namespace tenon::gpu::mla_stream {

inline constexpr int kWaves = 4;
inline constexpr int kThreads = kWaves * kWave;

inline constexpr int kSlice = kMaxLatent / kWaves;
inline constexpr int kRopeFrags =
    kKeyFrags / 2;  ///< A wave scores half of the keys, on half of the rope part.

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

/// A lane's share of a step's keys.
template <class Stored>
struct KeyOperands {
  static constexpr int kPacks = 2 / sizeof(Stored);  ///< Of eight elements, in a chunk
  static constexpr int kLoads = 4 / kPacks;          ///< Of a chunk, for each key

  Pack latents[kKeyFrags][kLoads];
  Raw<Stored> ropes[kRopeFrags];
};

TENON_DEVICE int rope_dim(int wave) { return wave % 2 * 32 + 8 * lane_quad(); }

/// Rows of 16-bit or fp8 elements, which are operands as they are.
template <class T, bool kRegular>
class PlainRows {
 public:
  using Element = T;
  using Stored = T;  ///< In the operands, and in smem

  /// Where a pack of eight elements that the lane multiplies starts.
  static TENON_DEVICE int latent_dim(int wave, int pack) {
    return wave * kSlice + 8 * kPacks * (pack / kPacks * 4 + lane_quad()) + pack % kPacks * 8;
  }
  /// Which chunk of the wave's slice the lane's chunk `load` is, less first_chunk().
  static TENON_DEVICE int chunk_offset(int load) { return 4 * load; }
  static TENON_DEVICE int first_chunk() { return lane_quad(); }

  template <bool kHoles>
  TENON_DEVICE void load(const MlaProblem& problem, const Element* own, int wave) {
    const int latent = kRegular ? kMaxLatent : problem.latent_size();
    const auto left = [](const Element* row, int count) {
      return kHoles && row == nullptr ? 0 : kRegular ? 16 : count;
    };
    TENON_UNROLL
    for (int t = 0; t < kKeyFrags; ++t) {
      const Element* row = shuffle(own, panel_key(t));
      TENON_UNROLL
      for (int i = 0; i < KeyOperands<Stored>::kLoads; ++i) {
        const int d = latent_dim(wave, i * kPacks);
        operands_.latents[t][i] = load_chunk<true>(row + d, left(row, latent - d), kRegular);
      }
    }
    TENON_UNROLL
    for (int t = 0; t < kRopeFrags; ++t) {
      const Element* row = shuffle(own, panel_key(wave / 2 * kRopeFrags + t));
      operands_.ropes[t] =
          stream(row + latent + rope_dim(wave), left(row, problem.rope_size - rope_dim(wave)), kRegular);
    }
  }
  TENON_DEVICE const KeyOperands<Stored>& settle() const { return operands_; }

 private:
  static constexpr int kPacks = KeyOperands<Stored>::kPacks;
  KeyOperands<Stored> operands_;
};

template <class Problem, class Keys, class Format, bool kRegular>
class SplitAttention {
  using Stored = Format::Stored;
  using Element = Format::Element;

 public:
  TENON_DEVICE SplitAttention(const Problem& problem, const Work& work, Smem<Stored>& smem)
      : problem_(problem),
        work_(work),
        s_(work.sequence),
        wave_(uniform(wave_index())),
        smem_(smem),
        softmax_(smem.softmax) {
    clear(acc_);
  }

  TENON_DEVICE void mainloop() {
    const int begin = work_.keys.begin;
    const int end = smaller(work_.keys.end, s_.keys);
    if (begin >= end) return;
    Keys keys(problem_, s_, begin, end);
    Query<5, 1> queries[kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      queries[i] = Query<5, 1>(problem_, s_, row(i * kLaneRows + lane_row()), kRegular, [&](int pack) {
        return pack < 4 ? Format::latent_dim(wave_, pack) : rope_dim(wave_);
      });
    }
    load_keys(keys.template first<Element>());
    keep_queries(queries);
    const int limit = problem_.limit(s_, row(softmax_.own_row()).query);

    for (int key = begin; key < end; key += kPanelKeys) {
      Fragment scores[kKeyFrags];
      const KeyOperands<Stored>& operands = format_.settle();
      gemm_qk(scores, operands);
      if constexpr (Keys::kHoles) hide_holes(scores);
      keep_keys(operands);
      load_keys(keys.template next<Element>(key));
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
  static constexpr int kPacks = KeyOperands<Stored>::kPacks, kLoads = KeyOperands<Stored>::kLoads;
  /// The last packs of a query stay in registers: beside 16-bit keys there is room for just its rope part.
  static constexpr int kHeldPacks = sizeof(Stored) == 1 || kRowsPerLane == 1 ? 5 : 1;
  static constexpr int kPanels = kSlice / kPanelDims;

  TENON_DEVICE PackedRow row(int index) const { return work_.row(problem_, index); }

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

  TENON_DEVICE void load_keys(const Element* own) {
    hole_ = own == nullptr;
    format_.template load<Keys::kHoles>(problem_, own, wave_);
  }

  TENON_DEVICE void hide_holes(Fragment (&scores)[kKeyFrags]) const {
    if (!any_lane(hole_)) return;
    TENON_UNROLL
    for (int n = 0; n < 8; ++n) {
      const float bias = shuffle(hole_ ? -INFINITY : 0.0F, 8 * lane_quad() + n);
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) scores[n / kLaneColumns].v[i][n % kLaneColumns] += bias;
    }
  }

  TENON_DEVICE void read_queries(Pack (&queries)[kRowsPerLane], int pack) const {
    if (pack < Smem<Stored>::kQueryPacks) smem_.queries[wave_][pack].read(lane(), queries);
  }

  TENON_DEVICE void gemm_qk(Fragment (&scores)[kKeyFrags], const KeyOperands<Stored>& keys) {
    TENON_UNROLL
    for (int t = 0; t < kRopeFrags; ++t) {
      Fragment rope{};
      mma<Operand<Stored>>(rope, queries_[4], widen(keys.ropes[t]));
      scores[t] = wave_ < 2 ? rope : Fragment{};
      scores[kRopeFrags + t] = wave_ < 2 ? Fragment{} : rope;
    }
    TENON_UNROLL
    for (int pack = 0; pack < 4; ++pack) {
      if (pack < 5 - kHeldPacks) read_queries(queries_[pack], pack);
      TENON_UNROLL
      for (int t = 0; t < kKeyFrags; ++t)
        mma<Operand<Stored>>(scores[t], queries_[pack],
                             widen_part<Stored>(keys.latents[t][pack / kPacks], pack % kPacks));
    }
    each_acc(scores, [&](float& z, int i, int, int) { z *= scales_[i]; });
  }

  TENON_DEVICE void keep_keys(const KeyOperands<Stored>& keys) {
    Pack* const first = smem_.rows[wave_].at(panel_key(0), Format::first_chunk());
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kKeyFrags * kLoads; ++i)
      first[Rows::place(i / kLoads * kLaneColumns, Format::chunk_offset(i % kLoads))] =
          keys.latents[i / kLoads][i % kLoads];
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

  const Problem& problem_;
  const Work& work_;
  const Sequence& s_;
  const int wave_;
  Smem<Stored>& smem_;
  RowSoftmax<Stored> softmax_;
  float scales_[kRowsPerLane];
  Pack queries_[5][kRowsPerLane];  ///< Four of the latent part, and one of the rope part
  Format format_;
  bool hole_ = false;  ///< At the lane's key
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
inline SplitKvShape shape_of(const MlaProblem& problem, const ops::DeviceInfo& device) {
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

}  // namespace tenon::gpu::mla_stream
