// The running softmax of 16 query rows whose scores are sums over the waves of a block.
//
// The waves leave their terms in shared memory. Each thread then adds up a few scores of one row and turns
// them into weights, so no work is done twice, and every wave reads all the weights back as an operand.
#pragma once

#include "gpu/attention/panels.h"

namespace tenon::gpu {

template <class Stored, int kWaves>
class BlockSoftmax {
 public:
  struct Total {
    float top, sum;
  };
  /// The padding keeps every access free of bank conflicts.
  struct Shared {
    Four terms[kWaves][16][kPanelKeys / 4 + 1];
    Pack weights[4][16 + 2];  ///< By quad and row
    float shrinks[16];
    Total totals[16];
  };

  TENON_DEVICE explicit BlockSoftmax(Shared& shared) : shared_(shared) {}

  /// The row that this thread works on.
  static TENON_DEVICE int own_row() { return thread_index() / kRowLanes; }

  /// Takes a wave's terms of the logits of a panel's keys, of which own_row() sees the first `visible`.
  TENON_DEVICE void step(const Tile (&terms)[kKeyTiles], int visible) {
    TENON_UNROLL
    for (int i = 0; i < 2 * kRowsPerLane; ++i) {
      Four four;
      TENON_UNROLL
      for (int e = 0; e < 4; ++e)
        four.v[e] = terms[(i % 2 * 4 + e) / kLaneColumns].v[i / 2][e % kLaneColumns];
      shared_.terms[wave_index()][i / 2 * kLaneRows + lane_row()][2 * lane_quad() + i % 2] = four;
    }
    __syncthreads();
    weigh(logits(visible));
    __syncthreads();
  }

  /// Gives the last step's weights, and brings sums from before it into line with them.
  template <int kTiles>
  TENON_DEVICE void read(Pack (&weights)[kRowsPerLane], Tile (&sums)[kTiles]) const {
    float shrinks[kRowsPerLane];
    bool shrank = false;
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      weights[i] = shared_.weights[lane_quad()][i * kLaneRows + lane_row()];
      shrinks[i] = shared_.shrinks[i * kLaneRows + lane_row()];
      shrank |= shrinks[i] != 1;
    }
    if (any_lane(shrank)) each_sum(sums, [&](float& sum, int i, int, int) { sum *= shrinks[i]; });
  }

  /// After the last step, lets every thread read every row's `total`.
  TENON_DEVICE void finish() const {
    const Total own{top_, group_sum(sum_, kRowLanes)};
    __syncthreads();  // Earlier totals have been read.
    if (first_key() == 0) shared_.totals[own_row()] = own;
    __syncthreads();
  }
  TENON_DEVICE Total total(int row) const { return shared_.totals[row]; }

 private:
  static constexpr int kRowLanes = kWaves * kWave / 16;
  static constexpr int kOwnKeys = kPanelKeys / kRowLanes;

  struct alignas(4 * kOwnKeys) Logits {
    float v[kOwnKeys];
  };

  static TENON_DEVICE int first_key() { return thread_index() % kRowLanes * kOwnKeys; }

  TENON_DEVICE Logits logits(int visible) const {
    Logits sums;
    TENON_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      const Logits terms =
          reinterpret_cast<const Logits*>(shared_.terms[wave][own_row()])[first_key() / kOwnKeys];
      TENON_UNROLL
      for (int e = 0; e < kOwnKeys; ++e) sums.v[e] = wave == 0 ? terms.v[e] : sums.v[e] + terms.v[e];
    }
    TENON_UNROLL
    for (int e = 0; e < kOwnKeys; ++e) sums.v[e] = e < visible - first_key() ? sums.v[e] : -INFINITY;
    return sums;
  }

  TENON_DEVICE void weigh(const Logits& logits) {
    float largest = logits.v[0];
    TENON_UNROLL
    for (int e = 1; e < kOwnKeys; ++e) largest = fmaxf(largest, logits.v[e]);
    const float top = raised_top(top_, group_max(largest, kRowLanes), kHeadroom<Stored>);
    const float base = base_of(top);
    const float shrink = fast_exp2(top_ - base);
    top_ = top;
    sum_ *= shrink;
    Words<kOwnKeys / 2> weights;
    TENON_UNROLL
    for (int e = 0; e < kOwnKeys; e += 2) {
      const FloatPair pair{fast_exp2(logits.v[e] - base), fast_exp2(logits.v[e + 1] - base)};
      sum_ += pair.low + pair.high;
      weights.word[e / 2] = pack_weight_pair<Operand<Stored>>(pair.low, pair.high);
    }
    reinterpret_cast<decltype(weights)*>(
        &shared_.weights[first_key() / 8][own_row()])[first_key() % 8 / kOwnKeys] = weights;
    if (first_key() == 0) shared_.shrinks[own_row()] = shrink;
  }

  Shared& shared_;
  float top_ = -INFINITY;  ///< See `raised_top`.
  float sum_ = 0;          ///< Of this thread's weights
};

}  // namespace tenon::gpu
