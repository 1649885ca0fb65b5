// A step's 16-bit K and V on their way to shared memory by cp.async, for the tiled attention kernel on
// NVIDIA. It has the calls of kv_loader.h, but holds no data in registers, which leaves a wave room for 32
// query rows.
//
// K and V lie alike, as rows, and ldmatrix transposes V as it reads. Half of the block copies each. A thread
// looks after one key of each run, so it reads the page table for itself.
#pragma once

#include "gpu/attention/kv_loader.h"

namespace tenon::gpu {

template <int kRuns, int kKeyDims, int kValueDims>
struct KvRows {
  static constexpr int kKeyPlanes = kKeyDims / 32, kValuePlanes = kValueDims / 32;

  /// K's and then V's. A plane has 32 elements of each key, and its rows are in the order of `permuted_row`.
  Plane<kPanelKeys> planes[kRuns][kKeyPlanes + kValuePlanes];

  TENON_DEVICE Pack key_operand(int run, int step, int frag) const {
    return planes[run][step][4 * kLaneRows * frag + plane_slot(lane_row(), lane_quad())];
  }
  /// Its rows are the elements 8 * frag ... 8 * frag + 7 of the head.
  TENON_DEVICE Pack value_operand(int run, int frag) const {
    return read_y_transposed(&planes[run][kKeyPlanes + frag / 4][plane_slot(lane(), frag % 4)]);
  }

  static TENON_DEVICE int result_dim(int part) { return 32 * part + 8 * lane_quad(); }
  /// A lane has two elements in each of four fragments. Its quad exchanges them as a 4 x 4 transpose.
  static TENON_DEVICE Floats results(const Fragment* acc, int i, int part) {
    Floats x;
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] = acc[4 * part + e / 2].v[i][e % 2];
    TENON_UNROLL
    for (int n = 0; n < 16; ++n) {
      const int mask = 1 + n / 8, low = n % 8, high = low | 2 * mask;
      if (low == high) continue;
      const bool is_high = (lane_quad() & mask) != 0;
      const float other = shuffle(is_high ? x.v[low] : x.v[high], lane() ^ mask);
      x.v[low] = is_high ? other : x.v[low];
      x.v[high] = is_high ? x.v[high] : other;
    }
    return x;
  }
};

/// For a block of 256 threads. Where the head is narrower than kKeyDims or kValueDims, the operands have
/// zeros.
template <class Stored, int kRuns, int kKeyDims, int kValueDims>
class KvCopier {
 public:
  using Operands = KvRows<kRuns, kKeyDims, kValueDims>;

  /// For the steps that cover `live`, which is not empty.
  TENON_DEVICE KvCopier(const AttentionProblem& problem, const Sequence& s, int kv_head, KeyRange live)
      : problem_(problem), s_(s), live_(live), key_(live.begin + unpermuted_row(row())) {
    first_ = static_cast<const Stored*>(side().data) + kv_head * side().head_stride;
    ask_table();
  }

  /// Finds the next step's rows, and asks the page table about the one after.
  TENON_DEVICE void load() {
    TENON_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const ops::KeyPlace place = problem_.place(s_, live_key(run), entries_[run]);
      sources_[run] = first_ + place.block * side().block_stride + place.token * side().token_stride;
    }
    key_ += kRuns * kPanelKeys;
    ask_table();
  }

  /// Starts the copies, which wait_staged() awaits.
  template <class T>
  TENON_DEVICE void store(Operands& operands) const {
    const int chunk = thread_index() % 4;
    TENON_UNROLL
    for (int n = 0; n < kRuns * Operands::kKeyPlanes; ++n) {
      const int run = n / Operands::kKeyPlanes, plane = n % Operands::kKeyPlanes,
                dim = 32 * plane + 8 * chunk;
      if (plane >= Operands::kValuePlanes && of_values()) continue;
      const bool within_head = dim < side().head_size;
      stage_shared_chunk(
          &operands.planes[run][plane + (of_values() ? Operands::kKeyPlanes : 0)][plane_slot(row(), chunk)],
          sources_[run] + (within_head ? dim : 0), within_head);
    }
  }

 private:
  static_assert(kKeyDims >= kValueDims);

  static TENON_DEVICE bool of_values() { return thread_index() >= 4 * kPanelKeys; }
  static TENON_DEVICE int row() { return thread_index() / 4 % kPanelKeys; }
  TENON_DEVICE const ops::CacheSide& side() const { return of_values() ? problem_.kv.v : problem_.kv.k; }
  /// The nearest live key stands in for any other, which will be masked; no unused slot or entry is read.
  TENON_DEVICE int live_key(int run) const {
    return clamped(key_ + run * kPanelKeys, live_.begin, live_.end - 1);
  }

  TENON_DEVICE void ask_table() {
    TENON_UNROLL
    for (int run = 0; run < kRuns; ++run) entries_[run] = problem_.table_entry(s_, live_key(run));
  }

  const AttentionProblem& problem_;
  const Sequence& s_;
  const KeyRange live_;
  int key_, entries_[kRuns];
  const Stored *first_, *sources_[kRuns];
};

}  // namespace tenon::gpu
