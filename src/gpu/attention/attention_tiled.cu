// Attention at prefill, on any GPU.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size. Shared memory has two buffers,
// each with a step's keys and values as finished operands (attention/steps.h).
//
// A block of eight waves owns a tile of one KV head's packed query rows, with the queries and sums in
// registers. A step is 32 or 64 keys, and has one barrier. The waves that bring operands then write the next
// step to the other buffer, load the one after, and read the page table for the third. The others start on
// the products at once, so that one wave's softmax tends to run beside another's products.
//
// KV heads go in bands. Within one, the tiles with the most keys start first and the heads alternate; as the
// dies take blocks in turn too, a head's blocks run on one die if the band is a multiple of the dies.
#include "core/kernel.h"
#include "gpu/arch/hints.h"
#include "gpu/attention/rows.h"
#include "gpu/attention/steps.h"
#include "gpu/common/tile_order.h"
#include "ops/attention/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;

/// For heads of up to kKeys elements in q and K, and kValues in V.
template <int kKeys, int kValues>
struct HeadShape {
  static constexpr int kKeyDims = kKeys, kValueDims = larger(kValues, kPanelDims);
  /// Of 16 rows, in a wave. With two, an operand read from shared memory serves four MFMAs on gfx942.
  static constexpr int kRowTiles = kValueDims <= 128 ? kWave / 32 : 1;
  static constexpr int kRows = 16 * kRowTiles * kWaves;
  /// Of 32 keys, in a step: two if there is a wave for each panel, room for both buffers, and registers for
  /// the scores beside the queries.
  static constexpr int kRuns = StepLoader<F16, 2, kKeyDims, kValueDims>::kPanels <= kWaves &&
                                       2 * sizeof(StepOperands<2, kKeyDims, kValueDims>) <= kSharedBytes &&
                                       kRowTiles * kKeyDims <= 256
                                   ? 2
                                   : 1;
  using Operands = StepOperands<kRuns, kKeyDims, kValueDims>;
  /// Steps of 32 elements of the queries that wait in shared memory, where registers are too few for them.
  static constexpr int kParked = kWave == 32 ? smaller(kKeyDims / 32 - 2, 4) : 0;
  struct Buffers {
    Operands buffers[2];
  };
  struct BuffersAndQueries : Buffers {
    Pack queries[larger(kParked, 1)][kRowsPerLane][kThreads];
  };
  using Shared = std::conditional_t<kParked == 0, Buffers, BuffersAndQueries>;
};

/// A wave's rows.
template <class T, class Stored, class Shape>
class WaveRows {
 public:
  static constexpr int kRowTiles = Shape::kRowTiles;
  using Scores = Tile[kRowTiles][Shape::kRuns * kKeyTiles];

  TENON_DEVICE WaveRows(const AttentionProblem& problem, const Sequence& s, int kv_head, int first_row)
      : problem_(problem), s_(s), kv_head_(kv_head), first_row_(first_row) {
    bool positive = true;
    TENON_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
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

  TENON_DEVICE void score(Scores& scores, const Shape::Operands& operands) {
    constexpr int kTiles = Shape::kRuns * kKeyTiles;
    const auto read = [&](int n) {
      const int slot = Shape::Operands::key_slot(n / kTiles, lane_row(), lane_quad());
      return operands.keys[n % kTiles / kKeyTiles][n / kTiles][4 * kLaneRows * (n % kKeyTiles) + slot];
    };
    each_operand<kSteps * kTiles>(read, [&](int n, const Pack& keys) {
      TENON_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        Pack queries[kRowsPerLane];
        TENON_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) queries[i] = query(r, n / kTiles, i);
        mma<Operand<Stored>>(scores[r][n % kTiles], queries, keys);
      }
    });
  }

  /// Adds the step that starts at `key` to the sums.
  TENON_DEVICE void add(const Shape::Operands& operands, int key, bool masked) {
    Scores scores = {};
    score(scores, operands);
    Pack weights[Shape::kRuns][kRowTiles][kRowsPerLane];
    const int own_key = key + 8 * lane_quad();
    TENON_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      if (!plain_) to_logits(scores[r], problem_, rows_[r], own_key, PanelKeyOffset{});
      if (masked) mask(scores[r], problem_, rows_[r], s_.keys, own_key, PanelKeyOffset{});
    }
    bool shrank = false;
    TENON_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      softmax_[r].step_rows(scores[r], [&](int i) { return plain_ ? rows_[r].scale[i] * kLog2E : 1; });
      shrank |= softmax_[r].shrank();
      TENON_UNROLL
      for (int run = 0; run < Shape::kRuns; ++run)
        pack_weights<T>(&scores[r][run * kKeyTiles], weights[run][r]);
    }
    if (shrank) {
      TENON_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        each_sum(sums_[r], [&](float& sum, int i, int, int) {
          sum *= softmax_[r].shrink[i];
          compute_now(sum);
        });
      }
    }
    const auto read = [&](int n) { return operands.values[n / kSumTiles][n % kSumTiles][lane()]; };
    each_operand<Shape::kRuns * kSumTiles>(read, [&](int n, const Pack& values) {
      TENON_UNROLL
      for (int r = 0; r < kRowTiles; ++r) mma<T>(sums_[r][n % kSumTiles], weights[n / kSumTiles][r], values);
    });
  }

  TENON_DEVICE void write() {
    first_row_ = uniform(first_row_);  // So that the rows are found again, and not kept through the loop
    TENON_UNROLL
    for (int n = 0; n < kRowTiles * kRowsPerLane; ++n) {
      const int r = n / kRowsPerLane;
      const int i = n % kRowsPerLane;
      const PackedRow own = own_row(r, i);
      const float sum = row_sum(softmax_[r].sum[i]);
      const float factor =
          common_scale(problem_.kv.v) *
          close_row<T>(problem_, own.token, own.head, softmax_[r].top[i], sum, own.live && lane_quad() == 0);
      TENON_UNROLL
      for (int c = 0; c < kSumTiles / 8 * kLaneColumns; ++c) {
        const int panel = c / kLaneColumns;
        const int d = panel * kPanelDims + 8 * (kLaneColumns * lane_quad() + c % kLaneColumns);
        Floats values;
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) values.v[e] = sums_[r][8 * panel + e].v[i][c % kLaneColumns] * factor;
        store(problem_.out.row<T>(own.token, own.head) + d, from_floats<T>(values),
              own.live ? problem_.kv.v.head_size - d : 0, true);
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kKeyDims / 32;
  static constexpr int kSumTiles = Shape::kValueDims / kLaneRows;

  TENON_DEVICE PackedRow own_row(int r, int i) const {
    return {problem_, s_, kv_head_, first_row_ + 16 * r + i * kLaneRows + lane_row()};
  }

  TENON_DEVICE Pack& query(int r, int step, int i) {
    if constexpr (Shape::kParked > 0) {
      static_assert(kRowTiles == 1);
      if (step < Shape::kParked)
        return large_shared<typename Shape::Shared>().queries[step][i][thread_index()];
    }
    return queries_[r][step][i];
  }

  /// Calls use(n, read(n)) for each n below kCount, with the reads a few places ahead.
  template <int kCount, class Read, class Use>
  static TENON_DEVICE void each_operand(Read read, Use use) {
    constexpr int kAhead = 3;
    Pack operands[kCount];
    TENON_UNROLL
    for (int n = 0; n < kCount + kAhead; ++n) {
      if (n < kCount) operands[n] = read(n);
      keep_order();
      if (n >= kAhead) use(n - kAhead, operands[n - kAhead]);
      keep_order();
    }
  }

  const AttentionProblem& problem_;
  const Sequence& s_;
  const int kv_head_;
  int first_row_;
  bool plain_;  ///< A logit is just a positive multiple of its score, so the scale can go into the exponent.
  Pack queries_[kRowTiles][kSteps][kRowsPerLane];
  QueryRows rows_[kRowTiles];
  Softmax<T, Stored> softmax_[kRowTiles];
  Tile sums_[kRowTiles][kSumTiles] = {};
};

/// `order` has a row for each KV head, and a column for each slot of TileSlots, from the last.
template <class T, class Stored, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 1)
    attention_tiled_kernel(const AttentionProblem problem, const TileOrder order) {
  constexpr int kKeys = Shape::kRuns * kPanelKeys;
  constexpr int kWaveRows = Shape::kRows / kWaves;
  static_assert(sizeof(typename Shape::Shared) <= kSharedBytes);
  auto& buffers = large_shared<typename Shape::Shared>().buffers;
  const TilePlace place = order.place(static_cast<int>(block_index()));
  await_inputs();
  const TileSlots slots{problem.group, Shape::kRows};
  const auto slot = static_cast<int>(slots.count(problem) - 1 - place.column);
  const Sequence s = problem.sequence(slots.owner(problem, slot));
  const int tile = slot - slots.first(problem, s.index);
  const int rows = s.queries * problem.group;
  if (tile < 0 || tile >= ceil_div(rows, Shape::kRows)) return;

  const auto query_of = [&](int row) { return problem.by_group.divide(smaller(row, rows - 1)); };
  const KeyRange live =
      problem.visible(s, query_of(tile * Shape::kRows), query_of((tile + 1) * Shape::kRows - 1));
  const int first_row = tile * Shape::kRows + kWaveRows * uniform(wave_index());
  const int first_query = query_of(first_row);
  const int last_query = query_of(first_row + kWaveRows - 1);
  const KeyRange seen = first_row < rows ? problem.visible(s, first_query, last_query) : KeyRange{};
  const KeyRange unmasked = unmasked_keys(problem, s, first_query, last_query);
  WaveRows<T, Stored, Shape> wave(problem, s, place.row, first_row);

  if (live.begin < live.end) {
    StepLoader<Stored, Shape::kRuns, Shape::kKeyDims, Shape::kValueDims> loader(problem, s, place.row, live);
    loader.load();
    loader.template store<T>(buffers[0]);
    if (live.begin + kKeys < live.end) loader.load();
    int buffer = 0;
    TENON_NO_UNROLL
    for (int key = live.begin; key < live.end; key += kKeys, buffer ^= 1) {
      __syncthreads();
      if (key + kKeys < live.end) loader.template store<T>(buffers[buffer ^ 1]);
      if (key + 2 * kKeys < live.end) loader.load();
      if (key < seen.end && key + kKeys > seen.begin)
        wave.add(buffers[buffer], key, key < unmasked.begin || key + kKeys > unmasked.end);
    }
  }
  wave.write();
}

/// The KV heads in a band. Few heads at a time keep their keys in L2, but a band should fill the GPU twice,
/// so that its short tiles even out its long ones.
int band_heads(int heads, int slots, const ops::DeviceInfo& device) {
  const int bands = larger(heads / ceil_div(2 * device.sms, slots), 1);
  return smaller(ceil_div(ceil_div(heads, bands), device.dies) * device.dies, heads);
}

/// Calls body(shape) with the smallest that holds the heads.
template <class Body>
void with_head_shape(const AttentionProblem& problem, Body body) {
  const auto fits = [&](int keys, int values) {
    return problem.kv.k.head_size <= keys && problem.kv.v.head_size <= larger(values, kPanelDims);
  };
  if (fits(64, 64)) return body(HeadShape<64, 64>{});
  if (fits(128, 128)) return body(HeadShape<128, 128>{});
  fits(192, 128) ? body(HeadShape<192, 128>{}) : body(HeadShape<256, 256>{});
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  const auto slots = static_cast<int>(TileSlots{problem.group, launch.config.block_m}.count(problem));
  const TileOrder order(problem.kv.heads, slots, band_heads(problem.kv.heads, slots, *launch.device));
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_cache_type<T>(problem.kv.dtype, [&]<class Stored>(Stored /*tag*/) {
      with_head_shape(problem, [&]<class Shape>(Shape /*tag*/) {
        launch_kernel(attention_tiled_kernel<T, Stored, Shape>,
                      {order.tiles, kThreads, sizeof(typename Shape::Shared)}, launch, problem, order);
      });
    });
  });
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  with_head_shape(problem, [&]<class Shape>(Shape /*tag*/) {
    config = {.block_m = Shape::kRows, .block_n = Shape::kRuns * kPanelKeys, .stages = 2};
  });
}

constexpr double kExtraCost = 0.5;

const ops::Entry<AttentionProblem> kEntry({
    .name = "gpu.attention_tiled",
    .needs = [](const AttentionProblem& problem, const auto&) { return ops::tiled_needs(problem); },
    .derive = derive,
    .cost = [](const AttentionProblem& problem, const auto&,
               const auto&) { return ops::tiled_cost(problem, kExtraCost); },
    .launch = launch_attention,
});

/// A batch with no prompts is still mixed if it may hold both decodes and drafts.
ops::Need mixed_needs(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (problem.max_queries <= ops::kStreamQueries)
    return ops::mixed_needs(problem, ops::decode_queries(problem));
  const ops::Need mix = ops::mixed_needs(problem, ops::kStreamQueries);
  return mix != nullptr ? mix : ops::tiled_needs(problem);
}

const ops::Entry<AttentionProblem> kMixedEntry({
    .name = "gpu.attention_mixed",
    .needs = mixed_needs,
    .cost = [](const AttentionProblem& problem, const auto&,
               const auto&) { return ops::mixed_cost(problem, kExtraCost); },
    .parts =
        [](const AttentionProblem& problem) { return ops::parts_by_length(problem, "gpu.attention_tiled"); },
});

}  // namespace
}  // namespace tenon::gpu
