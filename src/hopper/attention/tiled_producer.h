// The producer warps of the tiled kernel (attention_tiled.cu).
//
//   Warp   16-bit cache, or fp8 with a widening group   Other fp8 caches
//   0      schedules                                    schedules, and loads K and V
//   1      loads K                                      loads a third of Q, and widens a third of K and V
//   2      loads V                                      likewise
//   3      loads Q                                      likewise
//   4-7    each widen a quarter of K and V
#pragma once

#include "hopper/attention/gathered_row.h"
#include "hopper/attention/tiled_smem.h"

namespace tenon::hopper {

/// Gathers that warp's share of a tile's packed rows, as they are. 16 fp8 elements take the first of their
/// two chunks.
template <class Shape>
TENON_DEVICE void load_q(const AttentionProblem& problem, const RowTile& tile, TiledSmem<Shape>& smem,
                         uint32_t count, int warp) {
  constexpr int kBoxes = Shape::kDimQk / kBoxWidth;
  const bool fp8 = ops::is_fp8(problem.q_dtype);
  const int column = lane() % 8;
  const int size = !fp8 || column % 2 == 0 ? problem.kv.k.head_size - 8 * column : 0;
  Mbarrier& full = smem.q_pipeline.acquire(count);
  TENON_NO_UNROLL
  for (int first = warp * kWave; first < Shape::kBlockM; first += Shape::kQueryWarps * kWave) {
    const PackedRow own = tile.row(problem, first + lane());
    const GatheredRow rows(
        static_cast<const char*>(problem.q.data) + problem.q.offset(own.token, own.head) * (fp8 ? 1 : 2),
        own.live);
    TENON_UNROLL_BY(4)
    for (int index = 0; index < kWave; index += 4) {
      const GatheredRow row = shuffle(rows, index + lane() / 8);
      Pack* const target = &smem.q[count][0].chunk(first + index + lane() / 8, column);
      const auto live = [&](int box) { return row.live() && box * kBoxWidth < size; };
      if (fp8) {
        cp_async_row<kBoxes, sizeof(Box<Shape::kBlockM>), kBoxWidth, false>(target, row.chunk(column / 2),
                                                                            live);
      } else {
        cp_async_row<kBoxes, sizeof(Box<Shape::kBlockM>), 2 * kBoxWidth, false>(target, row.chunk(column),
                                                                                live);
      }
    }
  }
  full.cp_async_arrive();
}

/// Where a key lies, or else the nearest live one, so that no unused table entry is read.
template <class Posted>
TENON_DEVICE ops::KeyPlace live_place(const AttentionProblem& problem, const Posted& posted, int key,
                                      int alignment) {
  if (posted.live.begin == posted.live.end) return {};
  return problem.place(posted.work.sequence,
                       clamped(key, posted.live.begin, posted.live.end - 1) & -alignment);
}

/// Loads a KV tile by TMA, from word `first` of its rows. Each lane takes a run of keys in one page at a
/// time. `acquire` returns the barrier to complete on.
template <int kBlockN, int kBoxes, class Posted, class Acquire>
TENON_DEVICE void load_kv_tile(const TiledParams& params, const TensorMap& map, const Posted& posted, int key,
                               int first, Box<kBlockN> (&boxes)[kBoxes], Acquire acquire) {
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
      tma_load(boxes[i].chunks[row], map,
               {first + i * kBoxWidth, place.token, posted.work.kv_head, place.block}, barrier);
    row += kWave * run;
    if (row < kBlockN) place = live_place(params.problem, posted, key + row, alignment);
  }
  wave_sync();
}

/// As it is stored. It is the block's KV tile number `count`.
template <class Shape, class Posted>
TENON_DEVICE void load_k_tile(const TiledParams& params, TiledSmem<Shape>& smem, const Posted& posted,
                              int key, uint32_t count) {
  if constexpr (Shape::kFp8) {
    load_kv_tile(params, params.k, posted, key, 0, smem.k.packed[count],
                 [&]() -> Mbarrier& { return smem.packed_k_pipeline.acquire(count); });
  } else {
    load_kv_tile(params, params.k, posted, key, 0, smem.k.tiles[count],
                 [&]() -> Mbarrier& { return smem.k_pipeline.acquire(count); });
  }
}

template <class Shape, class Posted>
TENON_DEVICE void load_packed_v_tile(const TiledParams& params, TiledSmem<Shape>& smem, const Posted& posted,
                                     int key, uint32_t count) {
  load_kv_tile(params, params.v, posted, key, posted.work.first_dim / 2, smem.v.packed[count],
               [&]() -> Mbarrier& { return smem.packed_v_pipeline.acquire(count); });
}

/// Each block starts with the work of its own number, and then draws numbers from a counter. It does so only
/// as its loads near the end of the last, so that the work goes to whichever block is free first.
template <class Shape>
TENON_DEVICE void schedule(const TiledParams& params, TiledSmem<Shape>& smem) {
  const AttentionProblem& problem = params.problem;
  const int share = params.share.tiled_sms(problem);
  const int blocks = uniform(share > 0 ? share : params.share.sms);
  const TileScheduler<Shape::kBlockM, Shape::kBlockN> scheduler(problem, params.schedule, blocks);
  const int size = block_number() < blocks ? scheduler.size() : 0;
  if (scheduler.splits() && block_number() < size && lane() == 0)
    params.partials.announce(smaller(blocks, size));
  uint32_t count = 0;
  uint32_t tiles = 0;
  for (int number = block_number(); number < size;) {
    const Work work = scheduler.work(problem, params.schedule, number);
    if (uniform(work.split.count) > 0) {
      Mbarrier& posted = smem.work_pipeline.acquire(count);
      if (lane() == 0) {
        smem.posted[count] = {work, problem.visible(work.sequence, 0, work.sequence.queries - 1),
                              work.unmasked(problem, Shape::kBlockM)};
        posted.arrive();
      }
      wave_sync();
      if constexpr (Shape::kQueryWarps > 1) {
        const KeyRange keys = uniform(smem.posted[count].work.keys);
        for (int key = keys.begin; key < keys.end; key += Shape::kBlockN, ++tiles) {
          load_k_tile(params, smem, smem.posted[count], key, tiles);
          load_packed_v_tile(params, smem, smem.posted[count], key, tiles);
        }
      } else if (size > blocks) {
        smem.work_wanted.wait(count % 2);
      }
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

/// Calls visit(posted, count) for each of the block's work.
template <class Shape, class Visit>
TENON_DEVICE void each_posted(TiledSmem<Shape>& smem, Visit visit) {
  for (uint32_t count = 0; uniform(smem.wait_work(count).work.sequence.queries) > 0; ++count) {
    visit(smem.posted[count], count);
    smem.work_pipeline.release_lanes(count);
  }
}

/// Calls visit(posted, key, count) for each KV tile that the block goes through.
template <class Shape, class Visit>
TENON_DEVICE void each_kv_tile(TiledSmem<Shape>& smem, Visit visit) {
  uint32_t tiles = 0;
  each_posted(smem, [&](const auto& posted, uint32_t /*count*/) {
    const KeyRange keys = uniform(posted.work.keys);
    for (int key = keys.begin; key < keys.end; key += Shape::kBlockN) visit(posted, key, tiles++);
  });
}

template <class Shape>
TENON_DEVICE void load_queries(const AttentionProblem& problem, TiledSmem<Shape>& smem) {
  each_posted(smem,
              [&](const auto& posted, uint32_t count) { load_q(problem, posted.work, smem, count, 0); });
  cp_async_wait_all();
}

template <class Shape>
TENON_DEVICE void load_k(const TiledParams& params, TiledSmem<Shape>& smem) {
  each_kv_tile(smem, [&](const auto& posted, int key, uint32_t count) {
    const KeyRange keys = posted.work.keys;
    if (lane() == 0 && key == larger(keys.begin, keys.end - 2 * Shape::kBlockN)) smem.work_wanted.arrive();
    load_k_tile(params, smem, posted, key, count);
  });
}

template <class Shape>
  requires Shape::kFp8
TENON_DEVICE void load_v(const TiledParams& params, TiledSmem<Shape>& smem) {
  each_kv_tile(smem, [&](const auto& posted, int key, uint32_t count) {
    load_packed_v_tile(params, smem, posted, key, count);
  });
}

/// A masked P is 0, but 0 * NaN is not, so a tile that reaches outside the live keys lands on an mbarrier of
/// its own and has those rows zeroed before the consumers get it.
template <class Shape>
TENON_DEVICE void load_v(const TiledParams& params, TiledSmem<Shape>& smem) {
  uint32_t edges = 0;
  each_kv_tile(smem, [&](const auto& posted, int key, uint32_t count) {
    const KeyRange live = posted.live;
    const bool edge = key < live.begin || key + Shape::kBlockN > live.end;
    Mbarrier* full = nullptr;
    load_kv_tile(params, params.v, posted, key, posted.work.first_dim, smem.v.tiles[count],
                 [&]() -> Mbarrier& {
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

/// Widens one in each kWarps runs of eight rows, from 8 * warp. Eight lanes take a chunk of those rows, which
/// the swizzle spreads over the banks. Rows for which `live` is false become zeros.
template <class T, int kWarps, int kBlockN, int kPacked, int kBoxes, class Live>
TENON_DEVICE void widen_tile(Box<kBlockN> (&packed)[kPacked], Box<kBlockN> (&wide)[kBoxes], int warp,
                             Live live) {
  constexpr int kChunks = ceil_div(kBlockN, 8 * kWarps) * kBoxes;
  constexpr int kAhead = 3;  // Loads in flight, as wgmma keeps smem busy
  const int own_row = lane() % 8;
  const int column = lane() / 8;
  const auto first_row = [&](int n) { return 8 * (warp + n / kBoxes * kWarps); };
  Pack raw[kChunks] = {};
  TENON_UNROLL
  for (int n = 0; n < kChunks + kAhead; ++n) {
    if (const int row = first_row(n) + own_row; n < kChunks && row < kBlockN && live(row))
      raw[n] = packed[n % kBoxes / 2].chunks[row][(n % kBoxes % 2 * 4 + column) ^ own_row];
    const int old = n - kAhead;
    if (old < 0 || first_row(old) >= kBlockN) continue;
    TENON_UNROLL
    for (int part = 0; part < 2; ++part) {
      wide[old % kBoxes].chunks[first_row(old) + own_row][(2 * column + part) ^ own_row] =
          widen<T>(Raw<Fp8>{raw[old].word[2 * part], raw[old].word[2 * part + 1]});
    }
  }
}

/// Where there are none, they are 1.
template <int kBlockN, class Posted>
TENON_DEVICE void copy_token_scales(const AttentionProblem& problem, const ops::CacheSide& side,
                                    const Posted& posted, int key, float* targets) {
  TENON_NO_UNROLL
  for (int row = lane(); row < kBlockN; row += kWave) {
    const ops::KeyPlace place = live_place(problem, posted, key + row, 1);
    if (side.token_scales && posted.live.begin < posted.live.end) {
      cp_async(&targets[row], side.scale_at(place.block, posted.work.kv_head, place.token));
    } else {
      targets[row] = 1;
    }
  }
}

/// Warps 1 and 2, which may have fewer rows than warp 0, also bring the token scales of K and of V.
template <class Shape, class Posted>
TENON_DEVICE void widen_kv_tile(const AttentionProblem& problem, TiledSmem<Shape>& smem, const Posted& posted,
                                int key, uint32_t count, int warp) {
  constexpr int kWarps = Shape::kWideningWarps;
  Mbarrier& k_full = smem.k_pipeline.acquire(count);
  const bool scales = (warp == 1 || warp == 2) && smem.has_token_scales(problem.kv);
  if (scales) [[unlikely]] {
    copy_token_scales<Shape::kBlockN>(problem, warp == 1 ? problem.kv.k : problem.kv.v, posted, key,
                                      warp == 1 ? smem.token_scales[count].k : smem.token_scales[count].v);
  }
  smem.packed_k_pipeline.wait(count);
  widen_tile<typename Shape::Qk, kWarps>(smem.k.packed[count], smem.k.tiles[count], warp,
                                         [](int /*row*/) { return true; });
  smem.packed_k_pipeline.release_lanes(count);
  if (scales) cp_async_wait_all();
  fence_proxy_async();
  k_full.arrive();

  const KeyRange live = posted.live;
  Mbarrier& v_full = smem.v_pipeline.acquire(count);
  smem.packed_v_pipeline.wait(count);
  widen_tile<typename Shape::Pv, kWarps>(smem.v.packed[count], smem.v.tiles[count], warp, [&](int row) {
    return key + row >= live.begin && key + row < live.end;
  });
  smem.packed_v_pipeline.release_lanes(count);
  fence_proxy_async();
  v_full.arrive();
}

/// A lone stage of Q is free only when the last work ends, so the first KV tile does not wait for it.
template <class Shape>
TENON_DEVICE void widen_tiles(const AttentionProblem& problem, TiledSmem<Shape>& smem, int warp) {
  constexpr bool kLoadsQ = Shape::kQueryWarps > 1;
  uint32_t tiles = 0;
  each_posted(smem, [&](const auto& posted, uint32_t count) {
    const KeyRange keys = uniform(posted.work.keys);
    if (kLoadsQ && Shape::kQueryStages > 1) load_q(problem, posted.work, smem, count, warp);
    for (int key = keys.begin; key < keys.end; key += Shape::kBlockN) {
      widen_kv_tile(problem, smem, posted, key, tiles++, warp);
      if (kLoadsQ && Shape::kQueryStages == 1 && key == keys.begin)
        load_q(problem, posted.work, smem, count, warp);
    }
  });
  cp_async_wait_all();
}

}  // namespace tenon::hopper
