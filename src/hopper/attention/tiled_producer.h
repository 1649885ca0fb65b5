// The four producer warps of the tiled kernel (attention_tiled.cu).
//
//   Warp   16-bit cache              fp8 cache
//   0      schedules and loads Q     the same
//   1      loads K                   widens half of K and of V
//   2      loads V                   widens the other half
//   3                                loads K and V, packed
#pragma once

#include <climits>

#include "hopper/attention/tiled_smem.h"

namespace tenon::hopper {

/// Gathers a tile's packed rows as they are. 16 fp8 elements take the first of their two chunks.
template <class Shape>
TENON_DEVICE void load_q(const AttentionProblem& problem, const RowTile& tile,
                         Box<Shape::kBlockM> (&boxes)[Shape::kDimQk / kBoxWidth]) {
  const int bytes = ops::is_fp8(problem.q_dtype) ? 1 : 2;
  const int column = lane() % 8;
  const int first = bytes == 2 ? 8 * column : column / 2 * 16;
  const int size = first == 8 * column ? problem.kv.k.head_size - first : 0;
  TENON_UNROLL_BY(2)
  for (int index = lane() / 8; index < Shape::kBlockM; index += kWave / 8) {
    const PackedRow row = tile.row(problem, index);
    const char* const source = static_cast<const char*>(problem.q.data) + (problem.q.offset(row.token, row.head) + first) * bytes;
    TENON_UNROLL
    for (int box = 0; box < Shape::kDimQk / kBoxWidth; ++box)
      cp_async(&boxes[box].chunk(index, column), source + box * kBoxWidth * bytes, row.live && box * kBoxWidth < size);
  }
}

/// Each block starts with the work of its own number, and then draws numbers from a counter. It does so
/// as late as it can, so that the work goes to whichever is free first.
template <class Shape>
TENON_DEVICE void schedule(const TiledParams& params, TiledSmem<Shape>& smem) {
  const AttentionProblem& problem = params.problem;
  const int share = params.share.tiled_sms(problem);
  const int blocks = share > 0 ? share : params.share.sms;
  const TileScheduler<Shape::kBlockM, Shape::kBlockN> scheduler(problem, params.schedule, blocks);
  const int size = block_number() < blocks ? scheduler.size() : 0;
  if (scheduler.splits() && block_number() < size && lane() == 0) params.partials.announce(smaller(blocks, size));
  uint32_t count = 0;
  for (int number = block_number(); number < size;) {
    const Work work = scheduler.work(problem, params.schedule, number);
    if (work.split.count > 0) {
      Mbarrier& posted = smem.work_pipeline.acquire(count);
      if (lane() == 0) {
        smem.posted[count] = {work, problem.visible(work.sequence, 0, work.sequence.queries - 1), work.unmasked(problem, Shape::kBlockM)};
        posted.arrive();
      }
      Mbarrier& q_full = smem.q_pipeline.acquire(count);
      load_q<Shape>(problem, work, smem.q[count]);
      q_full.cp_async_arrive();
      if (size > blocks) smem.work_wanted.wait(count % 2);
      ++count;
    }
    // There is a draw after each work, so the last one leaves the counter at 0.
    number = size > blocks ? blocks + uniform(lane() == 0 ? count_round(params.tickets, size) : 0) : size;
  }
  Mbarrier& posted = smem.work_pipeline.acquire(count);
  if (lane() == 0) {
    smem.posted[count].work.sequence.queries = 0;
    posted.arrive();
  }
  cp_async_wait_all();
}

/// Calls visit(posted, key, count) for each KV tile that the block goes through. One warp `leads`: two tiles before
/// the end of some work, it asks for the next.
template <class Shape, class Visit>
TENON_DEVICE void each_kv_tile(TiledSmem<Shape>& smem, bool leads, Visit visit) {
  uint32_t tiles = 0;
  for (uint32_t count = 0; smem.wait_work(count).work.sequence.queries > 0; ++count) {
    const auto& posted = smem.posted[count];
    const KeyRange keys = posted.work.keys;
    for (int key = keys.begin; key < keys.end; key += Shape::kBlockN) {
      if (leads && lane() == 0 && key == larger(keys.begin, keys.end - 2 * Shape::kBlockN)) smem.work_wanted.arrive();
      visit(posted, key, tiles++);
    }
    smem.work_pipeline.release_lanes(count);
  }
}

/// Where a key lies, or else the nearest live one, so that no unused table entry is read.
template <class Posted>
TENON_DEVICE ops::KeyPlace live_place(const AttentionProblem& problem, const Posted& posted, int key, int alignment) {
  if (posted.live.begin == posted.live.end) return {};
  return problem.place(posted.work.sequence, clamped(key, posted.live.begin, posted.live.end - 1) & -alignment);
}

/// Loads a KV tile by TMA, from word `first` of its rows. Each lane takes a run of keys in one page at a time.
/// `acquire` returns the barrier to complete on.
template <int kBlockN, int kBoxes, class Posted, class Acquire>
TENON_DEVICE void load_kv_tile(const TiledParams& params, const TensorMap& map, const Posted& posted, int key, int first,
                               Box<kBlockN> (&boxes)[kBoxes], Acquire acquire) {
  const int alignment = params.schedule.key_alignment;
  const int run = params.problem.paged ? alignment : kBlockN;
  int row = lane() * run;
  ops::KeyPlace place = live_place(params.problem, posted, key + row, alignment);
  Mbarrier& barrier = acquire();
  if (lane() == 0) barrier.arrive_expect_tx(sizeof(boxes));
  wave_sync();
  while (row < kBlockN) {
    TENON_UNROLL
    for (int i = 0; i < kBoxes; ++i)
      tma_load(boxes[i].chunks[row], map, {first + i * kBoxWidth, place.token, posted.work.kv_head, place.block}, barrier);
    row += kWave * run;
    if (row < kBlockN) place = live_place(params.problem, posted, key + row, alignment);
  }
  wave_sync();
}

template <class Shape>
TENON_DEVICE void load_k(const TiledParams& params, TiledSmem<Shape>& smem) {
  each_kv_tile(smem, true, [&](const auto& posted, int key, uint32_t count) {
    load_kv_tile(params, params.k, posted, key, 0, smem.k.tiles[count], [&]() -> Mbarrier& { return smem.k_pipeline.acquire(count); });
  });
}

/// A masked P is 0, but 0 * NaN is not, so a tile that reaches outside the live keys lands on an mbarrier of its own
/// and has those rows zeroed before the consumers get it.
template <class Shape>
TENON_DEVICE void load_v(const TiledParams& params, TiledSmem<Shape>& smem) {
  uint32_t edges = 0;
  each_kv_tile(smem, false, [&](const auto& posted, int key, uint32_t count) {
    const KeyRange live = posted.live;
    const bool edge = key < live.begin || key + Shape::kBlockN > live.end;
    Mbarrier* full = nullptr;
    load_kv_tile(params, params.v, posted, key, posted.work.first_dim, smem.v.tiles[count], [&]() -> Mbarrier& {
      full = &smem.v_pipeline.acquire(count);
      return edge ? smem.v_edge_landed : *full;
    });
    if (!edge) return;
    smem.v_edge_landed.wait(edges++ % 2);
    for (int row = lane() / 8; row < Shape::kBlockN; row += kWave / 8) {
      if (key + row >= live.begin && key + row < live.end) continue;
      for (auto& box : smem.v.tiles[count]) box.chunks[row][lane() % 8] = {};
    }
    fence_proxy_async();
    wave_sync();
    if (lane() == 0) full->arrive();
  });
}

template <class Shape>
TENON_DEVICE void load_packed(const TiledParams& params, TiledSmem<Shape>& smem) {
  each_kv_tile(smem, false, [&](const auto& posted, int key, uint32_t count) {
    load_kv_tile(params, params.k, posted, key, 0, smem.k.packed, [&]() -> Mbarrier& { return smem.packed_k_pipeline.acquire(count); });
    load_kv_tile(params, params.v, posted, key, posted.work.first_dim / 2, smem.v.packed,
                 [&]() -> Mbarrier& { return smem.packed_v_pipeline.acquire(count); });
  });
}

/// Widens every other eight rows, from 8 * half. Eight lanes take a chunk of those rows, which the swizzle spreads
/// over the banks. Rows outside `rows` become zeros.
template <class T, int kBlockN, int kPacked, int kBoxes>
TENON_DEVICE void widen_tile(Box<kBlockN> (&packed)[kPacked], Box<kBlockN> (&wide)[kBoxes], int half, KeyRange rows) {
  constexpr int kRows = kBoxes <= 2 ? 2 : 1;  // By these boxes, for up to four loads in flight
  constexpr int kAcross = smaller(kBoxes, 4);
  const int own_row = lane() % 8;
  const int column = lane() / 8;
  TENON_NO_UNROLL
  for (int first = 8 * half; first < kBlockN; first += 16 * kRows) {
    TENON_UNROLL
    for (int first_box = 0; first_box < kBoxes; first_box += kAcross) {
      const auto row = [&](int n) { return first + n / kAcross * 16 + own_row; };
      const auto box = [&](int n) { return first_box + n % kAcross; };
      Pack raw[kRows * kAcross] = {};
      TENON_UNROLL
      for (int n = 0; n < kRows * kAcross; ++n) {
        if (row(n) >= rows.begin && row(n) < rows.end) raw[n] = packed[box(n) / 2].chunks[row(n)][(box(n) % 2 * 4 + column) ^ own_row];
      }
      TENON_UNROLL
      for (int n = 0; n < kRows * kAcross; ++n) {
        TENON_UNROLL
        for (int part = 0; part < 2; ++part) {
          wide[box(n)].chunks[row(n)][(2 * column + part) ^ own_row] =
              widen<T>(Raw<Fp8>{raw[n].word[2 * part], raw[n].word[2 * part + 1]});
        }
      }
    }
  }
}

template <class Shape>
TENON_DEVICE void copy_token_scales(const AttentionProblem& problem, const typename TiledSmem<Shape>::Posted& posted, int key,
                                    int half, typename TiledSmem<Shape>::TokenScales& scales) {
  const ops::CacheSide& side = half == 0 ? problem.kv.k : problem.kv.v;
  float* const targets = half == 0 ? scales.k : scales.v;
  TENON_NO_UNROLL
  for (int row = lane(); row < Shape::kBlockN; row += kWave) {
    const ops::KeyPlace place = live_place(problem, posted, key + row, 1);
    if (side.token_scales && posted.live.begin < posted.live.end) {
      cp_async(&targets[row], side.scale_at(place.block, posted.work.kv_head, place.token));
    } else {
      targets[row] = 1;
    }
  }
}

/// For each of two warps. One also brings the token scales of K, and the other those of V.
template <class Shape>
TENON_DEVICE void widen_tiles(const AttentionProblem& problem, TiledSmem<Shape>& smem, int half) {
  each_kv_tile(smem, half == 0, [&](const auto& posted, int key, uint32_t count) {
    Mbarrier& k_full = smem.k_pipeline.acquire(count);
    const bool scales = smem.has_token_scales(problem.kv);
    if (scales) copy_token_scales<Shape>(problem, posted, key, half, smem.token_scales[count]);
    smem.packed_k_pipeline.wait(count);
    widen_tile<typename Shape::Qk>(smem.k.packed, smem.k.tiles[count], half, {INT_MIN, INT_MAX});
    smem.packed_k_pipeline.release_lanes(count);
    if (scales) cp_async_wait_all();
    fence_proxy_async();
    k_full.arrive();

    Mbarrier& v_full = smem.v_pipeline.acquire(count);
    smem.packed_v_pipeline.wait(count);
    widen_tile<typename Shape::Pv>(smem.v.packed, smem.v.tiles[count], half, {posted.live.begin - key, posted.live.end - key});
    smem.packed_v_pipeline.release_lanes(count);
    fence_proxy_async();
    v_full.arrive();
  });
}

}  // namespace tenon::hopper
