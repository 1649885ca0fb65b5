// The running softmax of a block's kRows query rows, whose scores are sums of kTerms terms from different
// waves.
//
// The waves leave their terms in shared memory. Each thread then adds up a few scores of one row and turns
// them into weights, so no work is done twice, and every wave reads all the weights back as an operand. The
// caller puts a barrier between `post` and `step`, and another between `step` and `read`.
#pragma once

#include "gpu/attention/split.h"

namespace tenon::gpu {

template <class Stored, int kWaves, int kRows, int kTerms>
class BlockSoftmax {
 public:
  struct Total {
    float top, sum;
  };
  /// The padding keeps the wide accesses free of bank conflicts.
  struct Shared {
    Four terms[kTerms][kRows][kPanelKeys / 4 + 1];
    StoredOperand<kWave == 32 ? 32 : 72> weights[kRows / 16];
    float shrinks[kRows];
    Total totals[kRows];
  };

  TENON_DEVICE explicit BlockSoftmax(Shared& shared) : shared_(shared) {}

  /// The row that this thread works on.
  static TENON_DEVICE int own_row() { return thread_index() / kRowLanes; }

  /// Takes term number `term` of the logits of a panel's keys, for the 16 rows from `row`.
  TENON_DEVICE void post(const Tile (&terms)[kKeyTiles], int term, int row) {
    TENON_UNROLL
    for (int i = 0; i < 2 * kRowsPerLane; ++i) {
      Four four;
      TENON_UNROLL
      for (int e = 0; e < 4; ++e)
        four.v[e] = terms[(i % 2 * 4 + e) / kLaneColumns].v[i / 2][e % kLaneColumns];
      shared_.terms[term][row + i / 2 * kLaneRows + lane_row()][2 * lane_quad() + i % 2] = four;
    }
  }

  /// Makes the weights. own_row() sees the panel's first `visible` keys.
  TENON_DEVICE void step(int visible) { weigh(logits(visible)); }

  /// Gives the last step's weights of 16 rows, and brings sums from before it into line with them.
  template <int kTiles>
  TENON_DEVICE void read(Pack (&weights)[kRowsPerLane], Tile (&sums)[kTiles], int row) const {
    float shrinks[kRowsPerLane];
    bool shrank = false;
    shared_.weights[row / 16].read(slot(lane_row(), lane_quad()), weights);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      shrinks[i] = shared_.shrinks[row + i * kLaneRows + lane_row()];
      shrank |= shrinks[i] != 1;
    }
    if (any_lane(shrank)) each_sum(sums, [&](float& sum, int i, int, int) { sum *= shrinks[i]; });
  }

  /// After the last step, lets every wave `close` any rows.
  TENON_DEVICE void finish() const {
    const Total own{top_, group_sum(sum_, kRowLanes)};
    __syncthreads();  // Earlier totals have been read.
    if (first_key() == 0) shared_.totals[own_row()] = own;
    __syncthreads();
  }

  /// `Split::close`, with the cache's scale, for 16 rows of a block whose first is the sequence's first_row.
  TENON_DEVICE void close(const AttentionProblem& problem, const Split& split, const Piece& piece,
                          int first_row, int row, bool writes_sums, float (&factors)[kRowsPerLane]) const {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int own = row + i * kLaneRows + lane_row();
      const Total total = shared_.totals[own];
      factors[i] = common_scale(problem.kv.v) *
                   split.close<Weight>(problem, piece, {problem, piece.sequence, 0, first_row + own},
                                       total.top, total.sum, writes_sums);
    }
  }

 private:
  using Weight = Operand<Stored>;
  static constexpr int kRowLanes = kWaves * kWave / kRows;
  static constexpr int kOwnKeys = kPanelKeys / kRowLanes;

  struct alignas(smaller(4 * kOwnKeys, 16)) Logits {
    float v[kOwnKeys];
  };

  static TENON_DEVICE int slot(int row, int quad) { return kWave == 32 ? 4 * row + quad : 18 * quad + row; }
  static TENON_DEVICE int first_key() { return thread_index() % kRowLanes * kOwnKeys; }

  TENON_DEVICE Logits logits(int visible) const {
    Logits sums;
    TENON_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      const Logits terms =
          reinterpret_cast<const Logits*>(shared_.terms[term][own_row()])[first_key() / kOwnKeys];
      TENON_UNROLL
      for (int e = 0; e < kOwnKeys; ++e) sums.v[e] = term == 0 ? terms.v[e] : sums.v[e] + terms.v[e];
    }
    TENON_UNROLL
    for (int e = 0; e < kOwnKeys; ++e) sums.v[e] = e < visible - first_key() ? sums.v[e] : -INFINITY;
    return sums;
  }

  TENON_DEVICE void weigh(const Logits& logits) {
    float largest = logits.v[0];
    TENON_UNROLL
    for (int e = 1; e < kOwnKeys; ++e) largest = fmaxf(largest, logits.v[e]);
    const float top = moved_top<Weight, Stored>(top_, group_max(largest, kRowLanes),
                                                [&] { return group_max(sum_, kRowLanes); });
    const float base = base_of(top);
    const float shrink = fast_exp2(top_ - base);
    top_ = top;
    sum_ *= shrink;
    TENON_UNROLL
    for (int e = 0; e < kOwnKeys; e += 2) {
      const FloatPair pair{fast_exp2(logits.v[e] - base), fast_exp2(logits.v[e + 1] - base)};
      sum_ += pair.low + pair.high;
      shared_.weights[own_row() / 16].write(slot(own_row() % kLaneRows, first_key() / 8),
                                            own_row() % 16 / kLaneRows, first_key() % 8 / 2 + e / 2,
                                            pack_weight_pair<Weight>(pair.low, pair.high));
    }
    if (first_key() == 0) shared_.shrinks[own_row()] = shrink;
  }

  Shared& shared_;
  float top_ = -INFINITY;  ///< See `moved_top`.
  float sum_ = 0;          ///< Of this thread's weights
};

}  // namespace tenon::gpu
