// The producers of Hopper's prefill attention: one warp schedules and loads Q, one loads K and one V.
#pragma once

#include "hopper/attention/scheduler.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {

inline constexpr int kAttentionConsumerWarps = 8;

struct AttentionParams {
  TensorMap q;     ///< Axes: element, token, head
  TensorMap k, v;  ///< Axes: element, token in the page, head, block
  AttentionProblem problem;
  TileScheduler scheduler;
  int box_keys;  ///< Keys in one TMA load: it divides both a page and a tile.
};

/// For heads padded to kDimQk and kDimV elements.
template <int kDimQk, int kDimV>
struct AttentionSmem {
  /// Two stages of 128 keys with heads of 256 would take 256 KB, and two of Q fit only up to heads of 128.
  static constexpr int kBlockN = kDimV > 128 ? 64 : 128;
  static constexpr int kQueryStages = kDimQk > 128 ? 1 : 2;
  static constexpr int kStages = 2;

  Ring<Box<kBlockM>[kDimQk / kBoxWidth], kQueryStages> q;
  Ring<Box<kBlockN>[kDimQk / kBoxWidth], kStages> k;
  Ring<Box<kBlockN>[kDimV / kBoxWidth], kStages> v;
  Ring<WorkTile, 4> work_tiles;
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline;
  Pipeline<4> work_pipeline;
  Mbarrier v_edge_landed;

  TENON_DEVICE void init() {
    q_pipeline.init(kAttentionConsumerWarps);
    k_pipeline.init(kAttentionConsumerWarps);
    v_pipeline.init(kAttentionConsumerWarps);
    work_pipeline.init((kAttentionConsumerWarps + 2) * kWave);
    v_edge_landed.init(1);
    Mbarrier::fence_init();
  }

  /// Waits for the block's work tile number `count`.
  TENON_DEVICE const WorkTile& wait_work(uint32_t count) {
    work_pipeline.wait(count);
    return work_tiles[count];
  }
};

/// For one thread.
template <class Smem>
TENON_DEVICE void schedule_and_load_q(const AttentionParams& params, Smem& smem) {
  for (uint32_t count = 0;; ++count) {
    Mbarrier& work_ready = smem.work_pipeline.acquire(count);
    const WorkTile& work = smem.work_tiles[count] = params.scheduler.work_tile<Smem::kBlockN>(
        params.problem, count == 0 ? block_number() : params.scheduler.fetch_next());
    work_ready.arrive();
    if (work.ends_list()) return;
    Mbarrier& full = smem.q_pipeline.acquire(count);
    full.arrive_expect_tx(sizeof(smem.q[0]));
    int element = 0;
    for (auto& box : smem.q[count]) {
      tma_load(&box, params.q, {element, work.sequence.first_query + work.first_query, work.head}, full);
      element += kBoxWidth;
    }
  }
}

/// Calls visit(work, key, count) for each KV tile that the block goes through.
template <class Smem, class Visit>
TENON_DEVICE void each_kv_tile(Smem& smem, Visit visit) {
  uint32_t tiles = 0;
  for (uint32_t count = 0; !smem.wait_work(count).ends_list(); ++count) {
    const WorkTile& work = smem.work_tiles[count];
    for (int key = work.keys.begin; key < work.keys.end; key += Smem::kBlockN) visit(work, key, tiles++);
    smem.work_pipeline.release_lanes(count);
  }
}

/// Loads a KV tile by TMA, one run of box_keys keys for each lane at a time. `acquire` returns the barrier to
/// complete on. A run with no live key is replaced by one that has, so that no unused table entry is read.
template <int kBlockN, int kBoxes, class Acquire>
TENON_DEVICE void load_kv_tile(const AttentionParams& params, const TensorMap& map, const WorkTile& work,
                               int key, Box<kBlockN> (&boxes)[kBoxes], Acquire acquire) {
  const auto place_of = [&](int row) {
    if (work.live.begin == work.live.end) return ops::KeyPlace{};
    return params.problem.place(work.sequence,
                                clamped(key + row, work.live.begin, work.live.end - 1) & -params.box_keys);
  };
  int row = lane() * params.box_keys;
  ops::KeyPlace place = place_of(row);
  const int kv_head = work.head / params.problem.group;
  Mbarrier& barrier = acquire();
  if (lane() == 0) barrier.arrive_expect_tx(sizeof(boxes));
  wave_sync();
  while (row < kBlockN) {
    TENON_UNROLL
    for (int i = 0; i < kBoxes; ++i) {
      tma_load(boxes[i].chunks[row], map, {i * kBoxWidth, place.token, kv_head, place.block}, barrier);
    }
    row += kWave * params.box_keys;
    if (row < kBlockN) place = place_of(row);
  }
  wave_sync();
}

/// For one warp.
template <class Smem>
TENON_DEVICE void load_k(const AttentionParams& params, Smem& smem) {
  each_kv_tile(smem, [&](const WorkTile& work, int key, uint32_t count) {
    load_kv_tile(params, params.k, work, key, smem.k[count],
                 [&]() -> Mbarrier& { return smem.k_pipeline.acquire(count); });
  });
}

/// For one warp. A masked P is 0, but 0 * NaN is not, so a tile that reaches outside the live keys lands on
/// an mbarrier of its own and has those rows zeroed before the consumers get it.
template <class Smem>
TENON_DEVICE void load_v(const AttentionParams& params, Smem& smem) {
  uint32_t edges = 0;
  each_kv_tile(smem, [&](const WorkTile& work, int key, uint32_t count) {
    const bool edge = key < work.live.begin || key + Smem::kBlockN > work.live.end;
    Mbarrier* full = nullptr;
    load_kv_tile(params, params.v, work, key, smem.v[count], [&]() -> Mbarrier& {
      full = &smem.v_pipeline.acquire(count);
      return edge ? smem.v_edge_landed : *full;
    });
    if (!edge) return;
    smem.v_edge_landed.wait(edges++ % 2);
    for (int row = lane() / 8; row < Smem::kBlockN; row += kWave / 8) {
      if (key + row >= work.live.begin && key + row < work.live.end) continue;
      for (auto& box : smem.v[count]) box.chunks[row][lane() % 8] = {};
    }
    fence_proxy_async();
    wave_sync();
    if (lane() == 0) full->arrive();
  });
}

}  // namespace tenon::hopper
