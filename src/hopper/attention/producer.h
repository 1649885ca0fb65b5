// The producer side of Hopper's prefill attention: three warps that fill shared memory with jobs and queries,
// keys, and values.
#pragma once

#include "hopper/attention/scheduler.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {

inline constexpr int kAttentionConsumerWarps = 8;

struct AttentionParameters {
  TensorMap q;     ///< Axes: element, token, head
  TensorMap k, v;  ///< Axes: element, token in the page, head, block
  AttentionProblem problem;
  JobList jobs;
  int box_keys;  ///< Keys in one copy: it divides both a page and a tile.
};

/// For heads padded to kQk and kV elements.
template <int kQk, int kV>
struct AttentionShared {
  static constexpr int kKeys = kV > 128 ? 64 : 128;
  static constexpr int kQueryStages = kQk > 128 ? 1 : 2;
  static constexpr int kStages = 2;

  Ring<Box<kJobQueries>[kQk / kBoxWidth], kQueryStages> q;
  Ring<Box<kKeys>[kQk / kBoxWidth], kStages> k;
  Ring<Box<kKeys>[kV / kBoxWidth], kStages> v;
  Ring<Job, 4> jobs;
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline;
  Pipeline<4> job_pipeline;
  Barrier edge_landed;

  TENON_DEVICE void init() {
    q_pipeline.init(kAttentionConsumerWarps);
    k_pipeline.init(kAttentionConsumerWarps);
    v_pipeline.init(kAttentionConsumerWarps);
    job_pipeline.init((kAttentionConsumerWarps + 2) * kWave);
    edge_landed.init(1);
    Barrier::publish_inits();
  }

  /// Waits for the block's job number `count`.
  TENON_DEVICE const Job& job(uint32_t count) {
    job_pipeline.wait(count);
    return jobs[count];
  }
};

/// For one thread.
template <class Shared>
TENON_DEVICE void load_jobs_and_queries(const AttentionParameters& params, Shared& shared) {
  for (uint32_t count = 0;; ++count) {
    Barrier& posted = shared.job_pipeline.acquire(count);
    const Job& job = shared.jobs[count] = params.jobs.job<Shared::kKeys>(
        params.problem, count == 0 ? static_cast<int>(blockIdx.x) : params.jobs.draw());
    posted.arrive();
    if (job.ends_list()) return;
    Barrier& full = shared.q_pipeline.acquire(count);
    full.arrive_expecting(sizeof(shared.q[0]));
    int element = 0;
    for (auto& box : shared.q[count]) {
      load_box(&box, params.q, {element, job.sequence.first_query + job.first_query, job.head}, full);
      element += kBoxWidth;
    }
  }
}

/// Calls visit(job, key, count) for each tile of keys that the block goes through.
template <class Shared, class Visit>
TENON_DEVICE void each_key_tile(Shared& shared, Visit visit) {
  uint32_t tiles = 0;
  for (uint32_t count = 0; !shared.job(count).ends_list(); ++count) {
    const Job& job = shared.jobs[count];
    for (int key = job.tiles.begin; key < job.tiles.end; key += Shared::kKeys) visit(job, key, tiles++);
    shared.job_pipeline.release_lanes(count);
  }
}

/// Copies a tile, one run of box_keys keys for each lane at a time. `acquire` returns the barrier to complete
/// on. A run with no live key is replaced by one that has, so that no unused table entry is read.
template <int kKeys, int kBoxes, class Acquire>
TENON_DEVICE void load_key_tile(const AttentionParameters& params, const TensorMap& map, const Job& job,
                                int key, Box<kKeys> (&boxes)[kBoxes], Acquire acquire) {
  const auto place_of = [&](int row) {
    if (job.live.begin == job.live.end) return ops::KeyPlace{};
    return params.problem.place(job.sequence,
                                clamped(key + row, job.live.begin, job.live.end - 1) & -params.box_keys);
  };
  int row = lane() * params.box_keys;
  ops::KeyPlace place = place_of(row);
  const int kv_head = job.head / params.problem.group;
  Barrier& barrier = acquire();
  if (lane() == 0) barrier.arrive_expecting(sizeof(boxes));
  wave_sync();
  while (row < kKeys) {
    TENON_UNROLL
    for (int i = 0; i < kBoxes; ++i) {
      load_box(boxes[i].pieces[row], map, {i * kBoxWidth, place.token, kv_head, place.block}, barrier);
    }
    row += kWave * params.box_keys;
    if (row < kKeys) place = place_of(row);
  }
  wave_sync();
}

/// For one warp.
template <class Shared>
TENON_DEVICE void load_keys(const AttentionParameters& params, Shared& shared) {
  each_key_tile(shared, [&](const Job& job, int key, uint32_t count) {
    load_key_tile(params, params.k, job, key, shared.k[count],
                  [&]() -> Barrier& { return shared.k_pipeline.acquire(count); });
  });
}

/// For one warp. A masked weight is 0, but 0 * NaN is not, so a tile that reaches outside the live keys lands
/// on a barrier of its own and has those rows zeroed before the consumers get it.
template <class Shared>
TENON_DEVICE void load_values(const AttentionParameters& params, Shared& shared) {
  uint32_t edges = 0;
  each_key_tile(shared, [&](const Job& job, int key, uint32_t count) {
    const bool edge = key < job.live.begin || key + Shared::kKeys > job.live.end;
    Barrier* full = nullptr;
    load_key_tile(params, params.v, job, key, shared.v[count], [&]() -> Barrier& {
      full = &shared.v_pipeline.acquire(count);
      return edge ? shared.edge_landed : *full;
    });
    if (!edge) return;
    shared.edge_landed.wait(edges++ % 2);
    for (int row = lane() / 8; row < Shared::kKeys; row += kWave / 8) {
      if (key + row >= job.live.begin && key + row < job.live.end) continue;
      for (auto& box : shared.v[count]) box.pieces[row][lane() % 8] = {};
    }
    fence_async_reads();
    wave_sync();
    if (lane() == 0) full->arrive();
  });
}

}  // namespace tenon::hopper
