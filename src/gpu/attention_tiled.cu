// Attention at prefill, on any GPU.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size. Shared memory (32 KB) holds one
// step's keys and values as finished operands: widened, V transposed, and in the order that lanes read them.
//
// A block owns one KV head and 16 packed query rows for each wave, with the queries and sums in registers. In
// a step (64 keys, or 32 for heads wider than 128) each wave loads one panel for the next step, then uses all
// of this step's. The tiles with the most keys start first.
#include "gpu/attention/panels.h"
#include "gpu/attention/rows.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWave;
constexpr int kTileRows = 16 * kWaves;

template <class T, class Stored, int kHead>
struct TiledAttention {
  static constexpr int kAcross = kHead / kPanelDims;    ///< Panels along the head
  static constexpr int kRuns = kWaves / (2 * kAcross);  ///< Panels along the keys
  static constexpr int kKeys = kRuns * kPanelKeys;
  using Panel = Panels<Stored, Access::Rows, 1>;
  /// [K or V][run][operand][lane]
  using Shared = Pack[2][kRuns][8 * kAcross][kWave];

  const AttentionProblem& p;
  const Sequence& s;
  const int kv_head;
  const int first_row;  ///< The wave's
  Shared& shared;
  Pack queries[kHead / 32][kRowsPerLane] = {};
  QueryRows rows{};
  Softmax softmax{};
  Tile sums[8 * kAcross] = {};

  static TENON_DEVICE bool loads_values() { return wave_index() >= kWaves / 2; }
  static TENON_DEVICE int loaded_run() { return wave_index() / kAcross % kRuns; }
  static TENON_DEVICE int loaded_panel() { return wave_index() % kAcross; }

  TENON_DEVICE PackedRow own_row(int i) const {
    return {p, s, kv_head, first_row + i * kLaneRows + lane_row()};
  }

  TENON_DEVICE void load_queries() {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = own_row(i);
      rows.set(i, p, s, own.query, own.head);
      Pack steps[kHead / 32];
      rows.scale[i] *= load_query<T, Stored>(steps, p.q.row<T>(own.token, own.head), p.kv.k.head_size, true);
      TENON_UNROLL
      for (int step = 0; step < kHead / 32; ++step) queries[step][i] = steps[step];
    }
  }

  TENON_DEVICE void load_panel(Panel& panel, int key, KeyRange live) const {
    const ops::KeyPlace place = locate(p, s, key + loaded_run() * kPanelKeys, live);
    if (loads_values()) {
      panel.load_values(p.kv.v, kv_head, place, loaded_panel() * kPanelDims);
    } else {
      panel.load_keys(p.kv.k, kv_head, place, loaded_panel() * kPanelDims);
    }
  }

  TENON_DEVICE void share(const Panel& panel) const {
    TENON_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (loads_values()) {
        shared[1][loaded_run()][8 * loaded_panel() + i][lane()] = panel.value_operand(i);
      } else {
        shared[0][loaded_run()][8 * loaded_panel() + i][lane()] = panel.key_operand(i);
      }
    }
  }

  TENON_DEVICE void step(int key, bool masked) {
    Tile scores[kRuns * kKeyTiles] = {};
    TENON_UNROLL
    for (int step = 0; step < kHead / 32; ++step) {
      if (step / kPanelSteps * kPanelDims >= p.kv.k.head_size) continue;
      TENON_UNROLL
      for (int t = 0; t < kRuns * kKeyTiles; ++t) {
        mma<Operand<Stored>>(scores[t], queries[step],
                             shared[0][t / kKeyTiles][step * kKeyTiles + t % kKeyTiles][lane()]);
      }
    }
    const int own_key = key + 8 * lane_quad();
    to_logits(scores, p, rows, own_key, PanelKeyOffset{});
    if (masked) mask(scores, p, rows, s.keys, own_key, PanelKeyOffset{});
    softmax.step(scores);
    if (softmax.shrank()) softmax.rescale(sums);
    TENON_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Pack weights[kRowsPerLane];
      pack_weights<Operand<Stored>>(&scores[run * kKeyTiles], weights);
      TENON_UNROLL
      for (int c = 0; c < 8 * kAcross; ++c) {
        if (c / 8 * kPanelDims < p.kv.v.head_size)
          mma<Operand<Stored>>(sums[c], weights, shared[1][run][c][lane()]);
      }
    }
  }

  TENON_DEVICE void write() const {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = own_row(i);
      const float sum = row_sum(softmax.sum[i]);
      const float factor = common_scale(p.kv.v) * close_row(p, own.token, own.head, softmax.top[i], sum,
                                                            own.live && lane_quad() == 0);
      TENON_UNROLL
      for (int c = 0; c < kAcross * kLaneColumns; ++c) {
        const int first = c / kLaneColumns * 8;
        const int d = Panel::value_dim(first, kLaneColumns * lane_quad() + c % kLaneColumns);
        Floats values;
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) values.v[e] = sums[first + e].v[i][c % kLaneColumns] * factor;
        store(p.out.row<T>(own.token, own.head) + d, from_floats<T>(values),
              own.live ? p.kv.v.head_size - d : 0, true);
      }
    }
  }
};

template <class T, class Stored, int kHead>
__global__ void __launch_bounds__(kThreads) attention_tiled_kernel(const AttentionProblem p) {
  using Work = TiledAttention<T, Stored, kHead>;
  __shared__ typename Work::Shared shared;
  await_inputs();
  const TileSlots slots{p.group, kTileRows};
  const auto slot = static_cast<int>(slots.count(p) - 1 - block_index() / p.kv.heads);
  const Sequence s = p.sequence(slots.owner(p, slot));
  const int tile = slot - slots.first(p, s.index);
  if (tile < 0 || tile >= ceil_div(s.queries * p.group, kTileRows)) return;

  const int first_query = tile * kTileRows / p.group;
  const int last_query = smaller((tile * kTileRows + kTileRows - 1) / p.group, s.queries - 1);
  const KeyRange live = p.visible(s, first_query, last_query);
  const KeyRange unmasked = unmasked_keys(p, s, first_query, last_query);
  Work work{p, s, static_cast<int>(block_index() % p.kv.heads), tile * kTileRows + 16 * wave_index(), shared};
  work.load_queries();

  typename Work::Panel panel;
  if (live.begin < live.end) work.load_panel(panel, live.begin, live);
  for (int key = live.begin; key < live.end; key += Work::kKeys) {
    __syncthreads();
    work.share(panel);
    __syncthreads();
    if (key + Work::kKeys < live.end) work.load_panel(panel, key + Work::kKeys, live);
    work.step(key, key < unmasked.begin || key + Work::kKeys > unmasked.end);
  }
  work.write();
}

}  // namespace

void attention_tiled(const AttentionProblem& p, const ops::Launch& where) {
  const bool wide = larger(p.kv.k.head_size, p.kv.v.head_size) > 128;
  with_16_bit_type(p.dtype, [&]<class T>(T /*tag*/) {
    with_cache_type<T>(p.kv.dtype, [&]<class Stored>(Stored /*tag*/) {
      launch(wide ? attention_tiled_kernel<T, Stored, 256> : attention_tiled_kernel<T, Stored, 128>,
             {TileSlots{p.group, kTileRows}.count(p) * p.kv.heads, kThreads}, where, p);
    });
  });
}

}  // namespace tenon::gpu
