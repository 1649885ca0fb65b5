// The scheduler and epilogue of the streaming grouped GEMMs.
//
// A block takes up to kBlockM pairs of one expert. Its waves each own a strip of 32 weight rows, or if K is
// long, several run split-K on one strip and reduce their accumulators through smem in a fixed order. Blocks
// past the end of the sorted list end at once.
//
// With a token or two, memory would idle through the sort and between the GEMMs. So before the grid
// dependency wait, block b of the list prefetches its columns of the expert that pair b chose. That is seldom
// its own expert, but together the blocks cover all the active ones.
#pragma once

#include <bit>

#include "gpu/gemm/epilogue.h"
#include "gpu/moe/epilogue.h"

namespace tenon::gpu {

TENON_INLINE int strip_columns(const GroupedGemm& gemm) { return gemm.gated ? 16 : 32; }

/// Where a wave works. Of a gated GEMM it has 16 gate rows and their 16 up rows.
struct StripPlace {
  int expert, tokens, first_column;

  /// The weight's row that is the strip's row r; one past the last repeats that.
  TENON_DEVICE int row(const GroupedGemm& gemm, int r) const {
    if (!gemm.gated) return smaller(first_column + r, gemm.columns - 1);
    return r / 16 * gemm.columns + smaller(first_column + r % 16, gemm.columns - 1);
  }
};

struct StreamSchedule {
  static constexpr int kWaves = 4;                  ///< In a block, unless there are more splits
  static constexpr int64_t kEarlyBytes = 96 << 10;  ///< For each SM. More was slower on an H100.

  ops::Divisor splits;  ///< Waves on a strip; a power of two
  int waves;
  ops::Divisor n_blocks;
  int early_bytes = 0;  ///< Of each row, prefetched before the wait

  StreamSchedule(const MoeProblem& problem, const GroupedGemm& gemm, const ops::Launch& launch)
      : splits(splits_of(gemm.w, launch.config.splits)),
        waves(larger(kWaves, splits.value)),
        n_blocks(ceil_div(ceil_div(gemm.columns, strip_columns(gemm)), waves / splits.value)) {
    if (problem.choices.expert_mask != nullptr || problem.choices.tokens > 2) return;
    if (!gemm.first && !gemm.w.packed) return;  // The first GEMM then keeps memory busy by itself.
    const int64_t kept = kEarlyBytes * launch.device->sms;
    early_bytes =
        static_cast<int>(smaller<int64_t>(kept / problem.choices.pairs() / gemm.w.n, gemm.w.row_bytes));
  }

  /// At most `wanted`. They leave each wave three K blocks of 128 bytes, or three steps of a packed weight.
  static int splits_of(const ops::ExpertMatrices& w, int wanted) {
    const int turns = w.packed ? ceil_div(w.packed.chunks, 4) : ceil_div(w.row_bytes, 128);
    return static_cast<int>(std::bit_floor<unsigned>(clamped(turns / 3, 1, wanted)));
  }
  /// Whether either product has that many.
  static bool takes_splits(const MoeProblem& problem, int splits) {
    return larger(splits_of(problem.w1, splits), splits_of(problem.w2, splits)) == splits;
  }
  Grid grid(const Layer& layer) const { return {int64_t{layer.most_blocks} * n_blocks.value, waves * kWave}; }
};

/// W is the weights' type, or for packed ones what they widen to.
template <class W, int kBlockM, int kMostWaves = StreamSchedule::kWaves>
class StreamBlock {
 public:
  static constexpr int kTokenFrags = kBlockM / kLaneRows;
  using Acc = Fragment[2][kTokenFrags];

  TENON_DEVICE StreamBlock(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                           const StreamSchedule& schedule)
      : problem_(problem),
        layer_(layer),
        gemm_(gemm),
        schedule_(schedule),
        wave_(uniform(wave_index())),
        block_(schedule.n_blocks.divide(block_number())),
        first_column_((block_number() - block_ * schedule.n_blocks.value) * schedule.splits.divide(waves()) *
                      strip_columns(gemm)) {}

  /// The expert to prefetch before the wait, or -1.
  TENON_DEVICE int early_expert() const {
    const ops::Choices& choices = problem_.choices;
    if (schedule_.early_bytes == 0 || block_ >= choices.pairs() || wave_column() >= gemm_.columns) return -1;
    const int id = choices.ids.row<int>(block_ / choices.top_k)[block_ % choices.top_k];
    return id < choices.local_experts ? id : -1;
  }
  TENON_DEVICE int splits() const { return schedule_.splits.value; }
  TENON_DEVICE int split() const { return wave_ & (splits() - 1); }
  TENON_DEVICE int wave_column() const {
    return first_column_ + schedule_.splits.divide(wave_) * strip_columns(gemm_);
  }

  /// Waits for the grid dependency. multiply(acc, place, entries) adds the wave's split, where `entries` are
  /// those of the sorted list for the lane's row in each fragment.
  template <class Multiply>
  TENON_DEVICE void run(Multiply multiply) const {
    __shared__ Smem smem;
    const int* const list = layer_.sorted.pairs + int64_t{block_} * kBlockM;
    grid_dependency_wait();
    const int listed = layer_.sorted.totals[0];
    const StripPlace place{layer_.sorted.block_experts[block_], layer_.block_rows[block_], wave_column()};
    int entries[kTokenFrags];
    TENON_UNROLL
    for (int t = 0; t < kTokenFrags; ++t) entries[t] = list[t * kLaneRows + lane_row()];
    const int own_entry = list[thread_index() % kBlockM];
    if (block_ * kBlockM >= listed) return;

    const int line = lane() % 32;
    const FloatPair column{gemm_.column_factor(problem_, place.expert, place.row(gemm_, line)),
                           gemm_.bias(place.expert, place.row(gemm_, line))};
    const float row_factor = thread_index() < place.tokens ? gemm_.row_factor(problem_, own_entry) : 0;

    Acc acc = {};
    if (place.first_column < gemm_.columns) multiply(acc, place, entries);

    TENON_UNROLL
    for (int r = 0; r < 2; ++r) {
      each_acc(acc[r], [&](float& sum, int i, int t, int j) {
        smem.acc[wave_][t * kLaneRows + kLaneColumns * lane_quad() + j][16 * r + i * kLaneRows + lane_row()] =
            sum;
      });
    }
    if (lane() < 32) smem.columns[wave_][line] = column;
    if (thread_index() < place.tokens) {
      smem.rows[thread_index()] = row_factor;
      smem.pairs[thread_index()] = GroupedGemm::pair(problem_, own_entry);
    }
    __syncthreads();
    epilogue(smem, place.tokens);
  }

 private:
  TENON_DEVICE int waves() const {
    return kMostWaves == StreamSchedule::kWaves ? kMostWaves : schedule_.waves;
  }

  struct Smem {
    alignas(16) float acc[kMostWaves][kBlockM][32 + 4];
    alignas(16) FloatPair columns[kMostWaves][32];  ///< Each row's factor and bias
    float rows[kBlockM];
    int pairs[kBlockM];
  };

  /// A thread finishes eight columns of one token at a time.
  TENON_DEVICE void epilogue(const Smem& smem, int tokens) const {
    const int splits = schedule_.splits.value;
    const int packs = strip_columns(gemm_) / 8;
    const int strip = thread_index() % 16 / 4;
    const int pack = thread_index() % 4;
    const int column = first_column_ + strip * strip_columns(gemm_) + 8 * pack;
    if (strip * splits >= waves() || pack >= packs || column >= gemm_.columns) return;
    for (int token = thread_index() / 16; token < tokens; token += waves() * kWave / 16) {
      const auto results = [&](int first_row) {
        Floats acc{};
        TENON_NO_UNROLL
        for (int wave = strip * splits; wave < (strip + 1) * splits; ++wave) {
          const Floats terms =
              to_floats<float>(*reinterpret_cast<const Raw<float>*>(&smem.acc[wave][token][first_row]));
          TENON_UNROLL
          for (int e = 0; e < 8; ++e) acc.v[e] = add_acc<W>(acc.v[e], terms.v[e]);
        }
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) {
          const FloatPair own = smem.columns[strip * splits][first_row + e];
          acc.v[e] = Column<W>(own.low, own.high).result(acc.v[e], smem.rows[token]);
        }
        return acc;
      };
      // Columns past the last repeat it.
      write_results<W>(problem_, layer_, gemm_, smem.pairs[token], column, results(8 * pack),
                       [&] { return results(16 + 8 * pack); });
    }
  }

  const MoeProblem& problem_;
  const Layer& layer_;
  const GroupedGemm& gemm_;
  const StreamSchedule& schedule_;
  const int wave_, block_, first_column_;
};

}  // namespace tenon::gpu
