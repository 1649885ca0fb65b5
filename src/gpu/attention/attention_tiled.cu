// Attention at prefill, on any GPU.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size. Smem is double-buffered, with a
// step's K and V as finished mma operands (kv_loader.h).
//
// A block of eight waves owns a tile of one KV head's packed query rows, with Q and the accumulators in
// registers. A step of the online softmax is 32 or 64 keys, and has one barrier. The waves that load operands
// then write the next step to the other buffer, load the one after, and read the page table for the third.
// The others start on QK at once, so that one wave's softmax tends to run beside another's mmas.
//
// KV heads go in raster groups. Within one, the tiles with the most keys start first and the heads alternate;
// as AMD's dies (XCDs) take blocks in turn too, a head's blocks run on one die if the group is a multiple of
// the dies.
#include "gpu/attention/kv_loader.h"
#include "gpu/attention/rows.h"
#include "gpu/common/raster.h"
#include "ops/attention/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;

/// For heads of up to kDimQk elements in Q and K, and kDimV in V.
template <int kDimQk, int kDimV>
struct HeadShape {
  static constexpr int kKeyDims = kDimQk, kValueDims = larger(kDimV, kPanelDims);
  /// Of 16 rows, in a wave. With two, an operand read from shared memory serves four MFMAs on gfx942.
  static constexpr int kRowFrags = kValueDims <= 128 ? kWave / 32 : 1;
  static constexpr int kBlockM = 16 * kRowFrags * kWaves;
  /// Of 32 keys, in a step: two if there is a wave for each panel, room for both buffers, and registers for
  /// the scores beside the queries.
  static constexpr int kRuns = KvLoader<F16, 2, kKeyDims, kValueDims>::kPanels <= kWaves &&
                                       2 * sizeof(KvTile<2, kKeyDims, kValueDims>) <= kSmemBytes &&
                                       kRowFrags * kKeyDims <= 256
                                   ? 2
                                   : 1;
  using Operands = KvTile<kRuns, kKeyDims, kValueDims>;
  /// Steps of 32 elements of Q that stay in smem, where registers are too few for them.
  static constexpr int kQInSmem = kWave == 32 ? smaller(kKeyDims / 32 - 2, 4) : 0;
  struct Buffers {
    Operands buffers[2];
  };
  struct BuffersAndQueries : Buffers {
    Pack queries[larger(kQInSmem, 1)][kRowsPerLane][kThreads];
  };
  using Smem = std::conditional_t<kQInSmem == 0, Buffers, BuffersAndQueries>;
};

/// A wave's rows.
template <class T, class Stored, class Shape>
class WaveRows {
 public:
  static constexpr int kRowFrags = Shape::kRowFrags;
  using Scores = Fragment[kRowFrags][Shape::kRuns * kKeyFrags];

  TENON_DEVICE WaveRows(const AttentionProblem& problem, const Sequence& s, int kv_head, int first_row)
      : problem_(problem), s_(s), kv_head_(kv_head), first_row_(first_row) {
    bool positive = true;
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) {
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) {
        const PackedRow own = own_row(r, i);
        rows_[r].set(i, problem, s, own.query, own.head);
        Pack steps[kSteps];
        rows_[r].scale[i] *=
            load_query<T, Stored>(steps, problem.q.row<T>(own.token, own.head), problem.kv.k.head_size, true);
        positive &= rows_[r].scale[i] >= 0x1p-126F;
        TENON_UNROLL
        for (int step = 0; step < kSteps; ++step) query(r, step, i) = steps[step];
      }
    }
    plain_ = problem.soft_cap <= 0 && problem.alibi_slopes == nullptr && !any_lane(!positive);
  }

  TENON_DEVICE void gemm_qk(Scores& scores, const Shape::Operands& operands) {
    constexpr int kFrags = Shape::kRuns * kKeyFrags;
    const auto read = [&](int n) {
      const int slot = Shape::Operands::key_slot(n / kFrags, lane_row(), lane_quad());
      return operands.keys[n % kFrags / kKeyFrags][n / kFrags][4 * kLaneRows * (n % kKeyFrags) + slot];
    };
    each_operand<kSteps * kFrags>(read, [&](int n, const Pack& keys) {
      TENON_UNROLL
      for (int r = 0; r < kRowFrags; ++r) {
        Pack queries[kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) queries[i] = query(r, n / kFrags, i);
        mma<Operand<Stored>>(scores[r][n % kFrags], queries, keys);
      }
    });
  }

  /// Adds the step that starts at `key` to the accumulators.
  TENON_DEVICE void step(const Shape::Operands& operands, int key, bool masked) {
    Scores scores = {};
    gemm_qk(scores, operands);
    Pack p[Shape::kRuns][kRowFrags][kRowsPerLane];
    const int own_key = key + 8 * lane_quad();
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) {
      if (!plain_) to_logits(scores[r], problem_, rows_[r], own_key, PanelKeyOffset{});
      if (masked) mask(scores[r], problem_, rows_[r], s_.keys, own_key, PanelKeyOffset{});
    }
    bool rescaled = false;
    TENON_UNROLL
    for (int r = 0; r < kRowFrags; ++r) {
      softmax_[r].step_rows(scores[r], [&](int i) { return plain_ ? rows_[r].scale[i] * kLog2E : 1; });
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
    const auto read = [&](int n) { return operands.values[n / kAccFrags][n % kAccFrags][lane()]; };
    each_operand<Shape::kRuns * kAccFrags>(read, [&](int n, const Pack& values) {
      TENON_UNROLL
      for (int r = 0; r < kRowFrags; ++r) mma<T>(acc_[r][n % kAccFrags], p[n / kAccFrags][r], values);
    });
  }

  TENON_DEVICE void epilogue() {
    // So that the rows are found again, and hold no registers in the mainloop
    first_row_ = uniform(first_row_);
    TENON_UNROLL
    for (int n = 0; n < kRowFrags * kRowsPerLane; ++n) {
      const int r = n / kRowsPerLane;
      const int i = n % kRowsPerLane;
      const PackedRow own = own_row(r, i);
      const float sum = quad_sum(softmax_[r].row_sum[i]);
      const float factor =
          common_scale(problem_.kv.v) * finalize_row<T>(problem_, own.token, own.head, softmax_[r].row_max[i],
                                                        sum, own.live && lane_quad() == 0);
      TENON_UNROLL
      for (int c = 0; c < kAccFrags / 8 * kLaneColumns; ++c) {
        const int panel = c / kLaneColumns;
        const int d = panel * kPanelDims + 8 * (kLaneColumns * lane_quad() + c % kLaneColumns);
        Floats values;
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) values.v[e] = acc_[r][8 * panel + e].v[i][c % kLaneColumns] * factor;
        store(problem_.out.row<T>(own.token, own.head) + d, from_floats<T>(values),
              own.live ? problem_.kv.v.head_size - d : 0, true);
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kKeyDims / 32;
  static constexpr int kAccFrags = Shape::kValueDims / kLaneRows;

  TENON_DEVICE PackedRow own_row(int r, int i) const {
    return {problem_, s_, kv_head_, first_row_ + 16 * r + i * kLaneRows + lane_row()};
  }

  TENON_DEVICE Pack& query(int r, int step, int i) {
    if constexpr (Shape::kQInSmem > 0) {
      static_assert(kRowFrags == 1);
      if (step < Shape::kQInSmem) return large_smem<typename Shape::Smem>().queries[step][i][thread_index()];
    }
    return queries_[r][step][i];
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
  const Sequence& s_;
  const int kv_head_;
  int first_row_;
  bool plain_;  ///< A logit is just a positive multiple of its score, so the scale can go into the exponent.
  Pack queries_[kRowFrags][kSteps][kRowsPerLane];
  QueryRows rows_[kRowFrags];
  OnlineSoftmax<T, Stored> softmax_[kRowFrags];
  Fragment acc_[kRowFrags][kAccFrags] = {};
};

/// `order` has a row for each KV head, and a column for each slot of TileSlots, from the last.
template <class T, class Stored, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 1)
    attention_tiled_kernel(const AttentionProblem problem, const RasterOrder order) {
  constexpr int kBlockN = Shape::kRuns * kPanelKeys;
  constexpr int kWaveM = Shape::kBlockM / kWaves;
  static_assert(sizeof(typename Shape::Smem) <= kSmemBytes);
  auto& buffers = large_smem<typename Shape::Smem>().buffers;
  const TileCoord place = order.place(block_number());
  grid_dependency_wait();
  const TileSlots slots{problem.group, Shape::kBlockM};
  const auto slot = static_cast<int>(slots.count(problem) - 1 - place.column);
  const Sequence s = problem.sequence(slots.owner(problem, slot));
  const int tile = slot - slots.first(problem, s.index);
  const int rows = s.queries * problem.group;
  if (tile < 0 || tile >= ceil_div(rows, Shape::kBlockM)) return;

  const auto query_of = [&](int row) { return problem.by_group.divide(smaller(row, rows - 1)); };
  const KeyRange live =
      problem.visible(s, query_of(tile * Shape::kBlockM), query_of((tile + 1) * Shape::kBlockM - 1));
  const int first_row = tile * Shape::kBlockM + kWaveM * uniform(wave_index());
  const int first_query = query_of(first_row);
  const int last_query = query_of(first_row + kWaveM - 1);
  const KeyRange seen = first_row < rows ? problem.visible(s, first_query, last_query) : KeyRange{};
  const KeyRange unmasked = unmasked_keys(problem, s, first_query, last_query);
  WaveRows<T, Stored, Shape> wave(problem, s, place.row, first_row);

  if (live.begin < live.end) {
    KvLoader<Stored, Shape::kRuns, Shape::kKeyDims, Shape::kValueDims> loader(problem, s, place.row, live);
    loader.load();
    loader.template store<T>(buffers[0]);
    if (live.begin + kBlockN < live.end) loader.load();
    int buffer = 0;
    TENON_NO_UNROLL
    for (int key = live.begin; key < live.end; key += kBlockN, buffer ^= 1) {
      __syncthreads();  // This buffer is full, and the other has been read.
      if (key + kBlockN < live.end) loader.template store<T>(buffers[buffer ^ 1]);
      if (key + 2 * kBlockN < live.end) loader.load();
      if (key < seen.end && key + kBlockN > seen.begin)
        wave.step(buffers[buffer], key, key < unmasked.begin || key + kBlockN > unmasked.end);
    }
  }
  wave.epilogue();
}

/// The KV heads in a raster group. Few heads at a time keep their keys in L2, but a group should fill the GPU
/// twice, so that its short tiles even out its long ones.
int raster_heads(int heads, int slots, const ops::DeviceInfo& device) {
  const int groups = larger(heads / ceil_div(2 * device.sms, slots), 1);
  return smaller(ceil_div(ceil_div(heads, groups), device.dies) * device.dies, heads);
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  const auto slots = static_cast<int>(TileSlots{problem.group, launch.config.block_m}.count(problem));
  const RasterOrder order(problem.kv.heads, slots, raster_heads(problem.kv.heads, slots, *launch.device));
  with_cache_types(problem.dtype, problem.kv.dtype, [&]<class T, class Stored>(T /*q*/, Stored /*kv*/) {
    with_head_sizes(problem.kv, kPanelDims, [&]<int kDimQk, int kDimV> {
      using Shape = HeadShape<kDimQk, kDimV>;
      launch_kernel(attention_tiled_kernel<T, Stored, Shape>,
                    {order.tiles, kThreads, sizeof(typename Shape::Smem)}, launch, problem, order);
    });
  });
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  with_head_sizes(problem.kv, kPanelDims, [&]<int kDimQk, int kDimV> {
    using Shape = HeadShape<kDimQk, kDimV>;
    config = {.block_m = Shape::kBlockM, .block_n = Shape::kRuns * kPanelKeys, .stages = 2};
  });
}

/// A batch with no prompts is still mixed if it may hold both decodes and drafts.
ops::Need mixed_needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  if (problem.max_queries <= ops::kStreamQueries)
    return ops::mixed_needs(problem, ops::decode_queries(problem));
  const ops::Need mix = ops::mixed_needs(problem, ops::kStreamQueries);
  return mix != nullptr ? mix : ops::tiled_needs(problem, device);
}

constexpr std::string_view kName = "gpu.attention_tiled";
const ops::Entry<AttentionProblem> kEntry({.name = kName,
                                           .needs = ops::tiled_needs,
                                           .derive = derive,
                                           .cost = ops::tiled_cost<false>,
                                           .launch = launch_attention});
const ops::Entry<AttentionProblem> kMixedEntry({.name = "gpu.attention_mixed",
                                                .needs = mixed_needs,
                                                .cost = ops::mixed_cost<false>,
                                                .parts = ops::parts_by_length<kName>});

}  // namespace
}  // namespace tenon::gpu
