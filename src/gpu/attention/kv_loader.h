// A step's K and V on their way from global memory, through registers, to shared memory, where the tiled
// attention kernel finds them as finished operands: widened, and V transposed.
//
// Each wave loads one panel (panels.h) or none, and a lane eight elements of eight keys. Unlike the streaming
// kernel's, these loads leave the data in L2 for the other blocks of the KV head.
#pragma once

#include "gpu/attention/panels.h"
#include "gpu/gemm/tile_shape.h"

namespace tenon::gpu {

/// The operands of kRuns runs of 32 keys.
template <int kRuns, int kKeyDims, int kValueDims>
struct KvTile {
  /// A plane has 32 elements of each key, and its rows are in the order of `permuted_row`.
  Plane<kPanelKeys> keys[kRuns][kKeyDims / 32];
  /// Row r of operand c is the element c / 8 * kPanelDims + 8 * r + c % 8 of the head.
  Pack values[kRuns][kValueDims / kLaneRows][kWave];

  /// Odd planes swap neighbouring rows, so that eight lanes can write one row of two planes without a bank
  /// conflict.
  static TENON_DEVICE int key_slot(int plane, int row, int chunk) {
    return plane_slot(row ^ (plane % 2), chunk);
  }

  /// For the fragment `frag` of a run's scores, and the 32 elements of Q in `step`.
  TENON_DEVICE Pack key_operand(int run, int step, int frag) const {
    return keys[run][step][4 * kLaneRows * frag + key_slot(step, lane_row(), lane_quad())];
  }
  TENON_DEVICE Pack value_operand(int run, int frag) const { return values[run][frag][lane()]; }

  /// Each lane has kValueDims / 32 parts of its row i of the result: eight elements from result_dim(part).
  static TENON_DEVICE int result_dim(int part) {
    return part / kLaneColumns * kPanelDims + 8 * (kLaneColumns * lane_quad() + part % kLaneColumns);
  }
  static TENON_DEVICE Floats results(const Fragment* acc, int i, int part) {
    Floats x;
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] = acc[part / kLaneColumns * 8 + e].v[i][part % kLaneColumns];
    return x;
  }
};

/// Where the head is narrower than kKeyDims or kValueDims, the operands have zeros.
template <class Stored, int kRuns, int kKeyDims, int kValueDims>
class KvLoader {
 public:
  using Operands = KvTile<kRuns, kKeyDims, kValueDims>;
  static constexpr int kKeyPanels = ceil_div(kKeyDims, kPanelDims);
  static constexpr int kRunPanels = kKeyPanels + kValueDims / kPanelDims;
  static constexpr int kPanels = kRuns * kRunPanels;

  /// For the steps that cover `live`, which is not empty.
  TENON_DEVICE KvLoader(const AttentionProblem& problem, const Sequence& s, int kv_head, KeyRange live)
      : problem_(problem), s_(s), live_(live), wave_(uniform(wave_index())) {
    const auto aim = [&](const ops::CacheSide& side, int dim) {
      block_stride_ = side.block_stride;
      token_stride_ = side.token_stride;
      first_ = static_cast<const Stored*>(side.data) + kv_head * side.head_stride + dim;
      within_head_ = dim < side.head_size;
    };
    // Lane 8 * group + i finds the key that the lanes of `group` load i-th.
    const int own = lane() % kPanelKeys;
    if (of_values()) {
      aim(problem.kv.v, value_panel() * kPanelDims + 8 * lane_row());
      group_ = lane_quad();
      key_ = own;
    } else {
      aim(problem.kv.k, 32 * key_plane() + lane() % 4 * 8);
      group_ = lane() / kLaneRows;
      key_ = unpermuted_row(own / 8 + own % 8 * 4);
    }
    key_ += live.begin + run() * kPanelKeys;
    entry_ = problem.table_entry(s, live_key());
  }

  /// Loads the next step, and asks the page table about the one after.
  TENON_DEVICE void load() {
    if (wave_ >= kPanels) return;
    const ops::KeyPlace place = problem_.place(s_, live_key(), entry_);
    const int64_t own = place.block * block_stride_ + place.token * token_stride_;
    int64_t offsets[8];
    TENON_UNROLL
    for (int i = 0; i < 8; ++i) offsets[i] = shuffle(own, 8 * group_ + i);
    if (within_head_) {
      TENON_UNROLL
      for (int i = 0; i < 8; ++i) raw_[i] = gpu::load(first_ + offsets[i], 8, true);
    }
    key_ += kRuns * kPanelKeys;
    entry_ = problem_.table_entry(s_, live_key());
  }

  /// The values become T.
  template <class T>
  TENON_DEVICE void store(Operands& operands) const {
    if (wave_ >= kPanels) return;
    if (of_values()) {
      TENON_UNROLL
      for (int e = 0; e < 8; ++e)
        operands.values[run()][8 * value_panel() + e][lane()] = column_of<Stored, T>(raw_, e);
    } else if (kKeyDims % kPanelDims == 0 || key_plane() < kKeyDims / 32) {
      Pack* const plane = operands.keys[run()][key_plane()];
      TENON_UNROLL
      for (int i = 0; i < 8; ++i)
        plane[i / 2 * 32 + Operands::key_slot(key_plane(), group_ + i % 2 * 4, lane() % 4)] = widen(raw_[i]);
    }
  }

 private:
  TENON_DEVICE int run() const { return wave_ / kRunPanels; }
  TENON_DEVICE bool of_values() const { return value_panel() >= 0; }
  TENON_DEVICE int value_panel() const { return wave_ % kRunPanels - kKeyPanels; }
  TENON_DEVICE int key_plane() const { return wave_ % kRunPanels * kPanelSteps + lane() % kLaneRows / 4; }
  /// The nearest live key stands in for any other, which will be masked; no unused slot or entry is read.
  TENON_DEVICE int live_key() const { return clamped(key_, live_.begin, live_.end - 1); }

  const AttentionProblem& problem_;
  const Sequence& s_;
  const KeyRange live_;
  const int wave_;
  int64_t block_stride_, token_stride_;
  const Stored* first_;  ///< The lane's elements of the cache's first token
  bool within_head_;
  int group_, key_, entry_;
  Raw<Stored> raw_[8] = {};
};

}  // namespace tenon::gpu
