// The producer warpgroup of the streaming kernel (stream.h).
//
// It copies each key's row by itself, with cp.async, so pages of any size cost the same. Where a row lies is
// up to the problem alone: `table_entry` and `place`. A row that is not live, and the padding of a head,
// arrive as zeros.
//
// Each warp takes 16 keys of a step. Half of its lanes find one row of K each, and the other half those of V.
#pragma once

#include <climits>

#include "hopper/attention/gathered_row.h"
#include "hopper/attention/stream_smem.h"

namespace tenon::hopper {

template <class Shape>
class StreamProducer {
 public:
  using Smem = StreamSmem<Shape>;

  template <class Problem>
  TENON_DEVICE void run(const Problem& problem, const Work& work, Smem& smem) {
    const StreamKeys keys = uniform(StreamKeys(problem, work));
    if (keys.begin >= keys.end) return;
    const Sequence s = uniform(work.sequence);
    const bool of_values = !Shape::kLatent && lane() >= kWarpKeys;
    const ops::CacheSide& side = of_values ? problem.kv.v : problem.kv.k;
    const Rows rows(side, work.kv_head);
    const int own = first_key() + lane() % kWarpKeys;
    const auto nearest_live = [&](int key) { return clamped(key, keys.live.begin, keys.live.end - 1); };
    int entry = problem.table_entry(s, nearest_live(keys.begin + own));

    TENON_NO_UNROLL
    for (int first = keys.begin; first < keys.end; first += kStreamKeys) {
      const int key = first + own;
      const ops::KeyPlace place = problem.place(s, nearest_live(key), entry);
      entry = problem.table_entry(s, nearest_live(key + kStreamKeys));
      const auto live = static_cast<uint32_t>(key - keys.live.begin) <
                        static_cast<uint32_t>(keys.live.end - keys.live.begin);
      const GatheredRow row{rows.at(place), live};
      Mbarrier& k_full = smem.pipeline.acquire(state_);
      copy<Shape::kKeyPanels>(smem.slots[state_], row, 0, problem.kv.k.head_size);
      if (sizeof(Stored) == 1 && !Shape::kLatent && side.token_scales) {
        FloatPair& scales = smem.token_scales[state_][own];
        cp_async(of_values ? &scales.high : &scales.low,
                 side.scale_at(place.block, work.kv_head, place.token));
      }
      publish(k_full);
      if constexpr (!Shape::kLatent) {
        Mbarrier& v_full = smem.pipeline.acquire(state_);
        copy<Shape::kValuePanels>(smem.slots[state_], row, kWarpKeys, problem.kv.v.head_size);
        publish(v_full);
      }
    }
  }

  /// For one warp: brings the first step and queries to L2. The lengths and the table may yet change.
  template <class Problem>
  static TENON_DEVICE void prefetch_first(const Problem& problem, const Work& work) {
    const StreamKeys keys(problem, work);
    if (keys.begin >= keys.end) return;
    TENON_UNROLL
    for (int first = 0; first < kStreamKeys; first += kWave) {
      const int key = clamped(keys.begin + first + lane(), keys.live.begin, keys.live.end - 1);
      const ops::KeyPlace place = problem.place(work.sequence, key);
      TENON_UNROLL
      for (int d = 0; d < Shape::kKeyPanels * kBoxWidth; d += 128 / sizeof(Stored)) {
        if (Shape::kLatent || d < problem.kv.k.head_size)
          prefetch(Rows(problem.kv.k, work.kv_head).at(place) + d);
        if (!Shape::kLatent && d < problem.kv.v.head_size)
          prefetch(Rows(problem.kv.v, work.kv_head).at(place) + d);
      }
    }
    const PackedRow row = work.row(problem, lane());
    const int bytes = ops::is_fp8(problem.q_dtype) ? 1 : 2;
    const char* const query =
        static_cast<const char*>(problem.q.data) + problem.q.offset(row.token, row.head) * bytes;
    for (int offset = 0; row.live && offset < problem.kv.k.head_size * bytes; offset += 128)
      prefetch(query + offset);
  }

 private:
  using Stored = Shape::Stored;
  static constexpr int kWarpKeys = kStreamKeys / 4;
  static constexpr int kChunk = 16 / sizeof(Stored);  ///< Elements in one copy
  static constexpr int kLanes = kBoxWidth / kChunk;   ///< Neighbours that copy a row of a panel

  /// One head's rows of K or V
  struct Rows {
    const Stored* first;
    int64_t block_stride, token_stride;

    TENON_DEVICE Rows(const ops::CacheSide& side, int head)
        : first(static_cast<const Stored*>(side.data) + head * side.head_stride),
          block_stride(side.block_stride),
          token_stride(side.token_stride) {}
    TENON_DEVICE const Stored* at(ops::KeyPlace place) const {
      return first + static_cast<uint32_t>(place.block) * block_stride +
             static_cast<uint32_t>(place.token) * token_stride;
    }
  };

  static TENON_DEVICE int first_key() { return static_cast<int>(threadIdx.x / kWave % 4) * kWarpKeys; }

  /// Lane first_lane + i has the row of the warp's key i.
  template <int kPanels>
  static TENON_DEVICE void copy(Smem::Slot& slot, GatheredRow rows, int first_lane, int head_size) {
    const int part = lane() % kLanes;
    TENON_UNROLL
    for (int first = 0; first < kWarpKeys; first += kWave / kLanes) {
      const int own = first + lane() / kLanes;
      const GatheredRow row = shuffle(rows, first_lane + own);
      const int size = !row.live() ? 0 : Shape::kLatent ? INT_MAX : head_size - part * kChunk;
      cp_async_row<kPanels, sizeof(slot[0]), kBoxWidth * sizeof(Stored), true>(
          &slot[0].chunk(first_key() + own, part), row.chunk(part),
          [&](int panel) { return panel * kBoxWidth < size; });
    }
  }

  TENON_DEVICE void publish(Mbarrier& full) {
    full.cp_async_arrive();
    state_.advance();
  }

  PipelineState<Smem::kSlots> state_;
};

}  // namespace tenon::hopper
