// The producer warpgroup of the streaming kernel (stream.h).
//
// It copies each key's row by itself, with cp.async, so pages of any size cost the same. Where a row lies is up to
// the problem alone: `table_entry` and `place`. A row that is not live, and the padding of a head, arrive as zeros.
#pragma once

#include "hopper/attention/stream_smem.h"

namespace tenon::hopper {

template <class Shape>
class StreamProducer {
 public:
  using Smem = StreamSmem<Shape>;

  template <class Problem>
  TENON_DEVICE void run(const Problem& problem, const Work& work, Smem& smem) {
    const StreamKeys keys(problem, work);
    if (keys.begin >= keys.end) return;
    const auto own_key = [&](int first, int i) { return clamped(first + row(i), keys.live.begin, keys.live.end - 1); };
    int entries[kOwnRows];
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i) entries[i] = problem.table_entry(work.sequence, own_key(keys.begin, i));

    TENON_NO_UNROLL
    for (int key = keys.begin; key < keys.end; key += kStreamKeys) {
      Row rows[kOwnRows];
      TENON_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        rows[i] = {problem.place(work.sequence, own_key(key, i), entries[i]), own_key(key, i) == key + row(i)};
        entries[i] = problem.table_entry(work.sequence, own_key(key + kStreamKeys, i));
      }
      Mbarrier& k_full = smem.pipeline.acquire(state_);
      copy<Shape::kKeyPanels>(smem.slots[state_], problem.kv.k, work.kv_head, rows);
      if constexpr (sizeof(Stored) == 1 && !Shape::kLatent) {
        copy_scales(&smem.token_scales[state_][0].low, problem.kv.k, work.kv_head, rows);
        copy_scales(&smem.token_scales[state_][0].high, problem.kv.v, work.kv_head, rows);
      }
      publish(k_full);
      if constexpr (!Shape::kLatent) {
        Mbarrier& v_full = smem.pipeline.acquire(state_);
        copy<Shape::kValuePanels>(smem.slots[state_], problem.kv.v, work.kv_head, rows);
        publish(v_full);
      }
    }
  }

  /// For one warp: brings the first step to L2. The lengths and the table may yet change.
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
        if (Shape::kLatent || d < problem.kv.k.head_size) prefetch(row_of(problem.kv.k, work.kv_head, place) + d);
        if (!Shape::kLatent && d < problem.kv.v.head_size) prefetch(row_of(problem.kv.v, work.kv_head, place) + d);
      }
    }
  }

 private:
  using Stored = Shape::Stored;
  static constexpr int kChunk = 16 / sizeof(Stored);     ///< Elements in one copy
  static constexpr int kLanes = kBoxWidth / kChunk;      ///< Neighbours that copy a row of a panel
  static constexpr int kOwnRows = kStreamKeys * kLanes / kWarpgroup;

  struct Row {
    ops::KeyPlace place;
    bool live;
  };

  static TENON_DEVICE int thread() { return static_cast<int>(threadIdx.x % kWarpgroup); }
  static TENON_DEVICE int part() { return static_cast<int>(threadIdx.x % kLanes); }
  static TENON_DEVICE int row(int i) { return thread() / kLanes + i * (kWarpgroup / kLanes); }

  static TENON_DEVICE const Stored* row_of(const ops::CacheSide& side, int head, ops::KeyPlace place) {
    return static_cast<const Stored*>(side.data) + head * side.head_stride + place.block * side.block_stride +
           place.token * side.token_stride;
  }

  template <int kPanels>
  static TENON_DEVICE void copy(Smem::Slot& slot, const ops::CacheSide& side, int head, const Row (&rows)[kOwnRows]) {
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const Stored* const source = row_of(side, head, rows[i].place) + part() * kChunk;
      TENON_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        cp_async_once(&slot[panel].chunk(row(0), part()) + i * kWarpgroup, source + panel * kBoxWidth,
                      rows[i].live && (Shape::kLatent || panel * kBoxWidth + part() * kChunk < side.head_size));
      }
    }
  }

  /// To every other float from `first`
  static TENON_DEVICE void copy_scales(float* first, const ops::CacheSide& side, int head, const Row (&rows)[kOwnRows]) {
    if (!side.token_scales || part() != 0) return;
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i) cp_async(first + 2 * row(i), side.scale_at(rows[i].place.block, head, rows[i].place.token));
  }

  TENON_DEVICE void publish(Mbarrier& full) {
    full.cp_async_arrive();
    state_.advance();
  }

  PipelineState<Smem::kSlots> state_;
};

}  // namespace tenon::hopper
