// The scheduler and epilogue of the streaming grouped GEMMs.
//
// The mainloop is that of gpu/gemm/stream.h. A block takes up to kBlockM pairs of one expert. Its waves each
// own a strip of 32 weight rows, or if K is long, several run split-K on one strip and reduce their
// accumulators through smem in a fixed order. Blocks past the end of the sorted list end at once.
//
// With a token or two, memory would idle through the sort and between the GEMMs. So before the grid
// dependency wait, block b of the list prefetches its columns of the expert that pair b chose. That is seldom
// its own expert, but together the blocks cover all the active ones.
#pragma once

#include <bit>

#include "gpu/gemm/epilogue.h"
#include "gpu/moe/epilogue.h"
#include "gpu/moe/stream_weights.h"

namespace tenon::gpu {

TENON_INLINE int strip_columns(const GroupedGemm& gemm) { return gemm.gated ? 16 : 32; }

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
        n_blocks(
            ceil_div(ceil_div(gemm.columns - gemm.first_column, strip_columns(gemm)), waves / splits.value)) {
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

/// Stored is the weights' type, and In the input's.
template <class Stored, class In, int kBlockM, bool kAligned, int kMostWaves = StreamSchedule::kWaves>
class StreamBlock {
 public:
  TENON_DEVICE StreamBlock(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                           const StreamSchedule& schedule)
      : problem_(problem),
        layer_(layer),
        gemm_(gemm),
        schedule_(schedule),
        wave_(uniform(wave_index())),
        block_(schedule.n_blocks.divide(block_number())),
        first_column_(gemm.first_column + (block_number() - block_ * schedule.n_blocks.value) *
                                              schedule.splits.divide(waves()) * strip_columns(gemm)) {}

  TENON_DEVICE void run() const {
    __shared__ Smem smem;
    prefetch_early();
    grid_dependency_wait();
    const int listed = layer_.sorted.totals[0];
    const StripPlace place{layer_.sorted.block_experts[block_], wave_column()};
    const int tokens = layer_.block_rows[block_];
    const int own_entry = layer_.sorted.pairs[int64_t{block_} * kBlockM + lane() % kBlockM];
    if (block_ * kBlockM >= listed) return;

    const int line = lane() % 32;
    const FloatPair column{gemm_.column_factor(problem_, place.expert, place.row(gemm_, line)),
                           gemm_.bias(place.expert, place.row(gemm_, line))};
    const float row_factor = thread_index() < tokens ? gemm_.row_factor(problem_, own_entry) : 0;

    Acc acc = {};
    const int first_entry = uniform(own_entry);  // A token past the last repeats the first.
    if (place.first_column < gemm_.columns)
      multiply(acc, place, gemm_.in_row(problem_, lane() < tokens ? own_entry : first_entry));

    TENON_UNROLL
    for (int r = 0; r < 2; ++r) {
      each_acc(acc[r], [&](float& sum, int i, int t, int j) {
        smem.acc[wave_][t * kLaneRows + kLaneColumns * lane_quad() + j][16 * r + i * kLaneRows + lane_row()] =
            sum;
      });
    }
    if (lane() < 32) smem.columns[wave_][line] = column;
    if (thread_index() < tokens) {
      smem.rows[thread_index()] = row_factor;
      smem.pairs[thread_index()] = GroupedGemm::pair(problem_, own_entry);
    }
    __syncthreads();
    epilogue(smem, tokens);
  }

 private:
  static constexpr int kTokenFrags = kBlockM / kLaneRows;
  using W = std::conditional_t<PackedType<Stored>, In, Stored>;
  using Acc = Fragment[2][kTokenFrags];

  TENON_DEVICE SplitOfK split() const {
    return {wave_ & (schedule_.splits.value - 1), schedule_.splits.value};
  }
  TENON_DEVICE int wave_column() const {
    return first_column_ + schedule_.splits.divide(wave_) * strip_columns(gemm_);
  }

  TENON_DEVICE void prefetch_early() const {
    const ops::Choices& choices = problem_.choices;
    if (schedule_.early_bytes == 0 || block_ >= choices.pairs() || wave_column() >= gemm_.columns) return;
    const int id = choices.id(block_ / choices.top_k, block_ % choices.top_k);
    if (id >= 0) prefetch_expert<Stored, 2>(gemm_, {id, wave_column()}, split(), schedule_.early_bytes);
  }

  /// Lane l has the input's row for token l.
  TENON_DEVICE void multiply(Acc& acc, StripPlace place, int in_row) const {
    WaveStage* stages = nullptr;
    if constexpr (kIsPlain<Stored>) {
      __shared__ WaveStage own[kMostWaves];
      stages = own;
    }
    auto weights = expert_weights<Stored, In, 2, kAligned, 1>(problem_, gemm_, place, split(), stages);
    weights.start();
    const StreamTokens<In, kTokenFrags, decltype(weights)> tokens(
        [&](int t) { return gemm_.in.row<In>(shuffle(in_row, t * kLaneRows + lane_row())); }, gemm_.w.k,
        false, gemm_.in_scale, problem_.scheme == MoeScheme::Block, [&](int /*token*/) { return in_row; },
        split());
    stream_mainloop(acc, weights, tokens, gemm_.w.k, split());
  }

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
