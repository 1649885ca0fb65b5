// The online softmax of a block's kBlockM query rows, whose scores are sums of kTerms terms from different
// waves.
//
// The waves leave their terms in shared memory. Each thread then adds up a few scores of one row and turns
// them into P, so no work is done twice, and every wave reads all of P back as an operand. The caller puts a
// barrier between `post` and `step`, and another between `step` and `read`.
#pragma once

#include "gpu/attention/combine.h"
#include "gpu/attention/panels.h"

namespace tenon::gpu {

template <class Stored, int kWaves, int kBlockM, int kTerms>
class BlockSoftmax {
 public:
  struct Total {
    float row_max, row_sum;
  };
  /// The padding keeps the wide accesses free of bank conflicts.
  struct Smem {
    Four terms[kTerms][kBlockM][kPanelKeys / 4 + 1];
    StoredOperand<kWave == 32 ? 32 : 72> p[kBlockM / 16];
    float rescales[kBlockM];
    Total totals[kBlockM];
  };

  TENON_DEVICE explicit BlockSoftmax(Smem& smem) : smem_(smem) {}

  /// The row that this thread works on.
  static TENON_DEVICE int own_row() { return thread_index() / kRowLanes; }

  /// Takes term number `term` of the logits of a panel's keys, for the 16 rows from `row`.
  TENON_DEVICE void post(const Fragment (&terms)[kKeyFrags], int term, int row) {
    TENON_UNROLL
    for (int i = 0; i < 2 * kRowsPerLane; ++i) {
      Four four;
      TENON_UNROLL
      for (int e = 0; e < 4; ++e)
        four.v[e] = terms[(i % 2 * 4 + e) / kLaneColumns].v[i / 2][e % kLaneColumns];
      smem_.terms[term][row + i / 2 * kLaneRows + lane_row()][2 * lane_quad() + i % 2] = four;
    }
  }

  /// Makes P. own_row() sees the panel's first `visible` keys.
  TENON_DEVICE void step(int visible) { exponentiate(logits(visible)); }

  /// Gives the last step's P for 16 rows, and rescales their accumulators.
  template <int kFrags>
  TENON_DEVICE void read(Pack (&p)[kRowsPerLane], Fragment (&acc)[kFrags], int row) const {
    float rescales[kRowsPerLane];
    bool rescaled = false;
    smem_.p[row / 16].read(slot(lane_row(), lane_quad()), p);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      rescales[i] = smem_.rescales[row + i * kLaneRows + lane_row()];
      rescaled |= rescales[i] != 1;
    }
    if (any_lane(rescaled)) each_acc(acc, [&](float& sum, int i, int, int) { sum *= rescales[i]; });
  }

  /// After the last step, lets every wave `finalize` any rows.
  TENON_DEVICE void finish() const {
    const Total own{row_max_, group_sum(row_sum_, kRowLanes)};
    __syncthreads();  // Earlier totals have been read.
    if (first_key() == 0) smem_.totals[own_row()] = own;
    __syncthreads();
  }

  /// `Partials::finalize`, with the cache's scale, for 16 rows.
  TENON_DEVICE void finalize(const AttentionProblem& problem, const Partials& partials, const Work& work,
                             int row, bool writes_lse, float (&factors)[kRowsPerLane]) const {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int own = row + i * kLaneRows + lane_row();
      const Total total = smem_.totals[own];
      factors[i] =
          common_scale(problem.kv.v) * partials.finalize<P>(problem, work, own, total.row_max, total.row_sum,
                                                            writes_lse && lane_quad() == 0);
    }
  }

 private:
  using P = Operand<Stored>;
  static constexpr int kRowLanes = kWaves * kWave / kBlockM;
  static constexpr int kOwnKeys = kPanelKeys / kRowLanes;

  struct alignas(smaller(4 * kOwnKeys, 16)) Logits {
    float v[kOwnKeys];
  };

  static TENON_DEVICE int slot(int row, int quad) { return kWave == 32 ? 4 * row + quad : 18 * quad + row; }
  static TENON_DEVICE int first_key() { return thread_index() % kRowLanes * kOwnKeys; }

  TENON_DEVICE Logits logits(int visible) const {
    Logits z;
    TENON_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      const Logits terms =
          reinterpret_cast<const Logits*>(smem_.terms[term][own_row()])[first_key() / kOwnKeys];
      TENON_UNROLL
      for (int e = 0; e < kOwnKeys; ++e) z.v[e] = term == 0 ? terms.v[e] : z.v[e] + terms.v[e];
    }
    TENON_UNROLL
    for (int e = 0; e < kOwnKeys; ++e) z.v[e] = e < visible - first_key() ? z.v[e] : -INFINITY;
    return z;
  }

  TENON_DEVICE void exponentiate(const Logits& logits) {
    float step_max = logits.v[0];
    TENON_UNROLL
    for (int e = 1; e < kOwnKeys; ++e) step_max = fmaxf(step_max, logits.v[e]);
    const float row_max = next_row_max<P>(row_max_, group_max(step_max, kRowLanes),
                                          [&] { return group_max(row_sum_, kRowLanes); });
    const float base = base_of(row_max);
    const float rescale = fast_exp2(row_max_ - base);
    row_max_ = row_max;
    row_sum_ *= rescale;
    TENON_UNROLL
    for (int e = 0; e < kOwnKeys; e += 2) {
      const FloatPair pair{fast_exp2(logits.v[e] - base), fast_exp2(logits.v[e + 1] - base)};
      row_sum_ += pair.low + pair.high;
      smem_.p[own_row() / 16].write(slot(own_row() % kLaneRows, first_key() / 8), own_row() % 16 / kLaneRows,
                                    first_key() % 8 / 2 + e / 2, pack_p_pair<P>(pair.low, pair.high));
    }
    if (first_key() == 0) smem_.rescales[own_row()] = rescale;
  }

  Smem& smem_;
  float row_max_ = -INFINITY;  ///< See `next_row_max`.
  float row_sum_ = 0;          ///< Of this thread's P
};

}  // namespace tenon::gpu
