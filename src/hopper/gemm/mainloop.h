// The mainloop of Hopper's GEMMs, and the weight layouts that feed it.
//
// A stage holds a K block, which is 128 bytes of K from both operands, and any block scales. Producers fill
// stages, and each consumer warpgroup multiplies 64 rows of operand A by all of operand B. A lone warp issues
// an instruction only every five cycles or so, so both sides work out their addresses before the loop. A
// kernel chooses which of x and the weight is A, its tile scheduler and its epilogue.
//
// TMA sees every operand as 16-bit words, so the producers are the same for int8 and fp8.
#pragma once

#include "core/kernel.h"
#include "gpu/gemm/operands.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {

inline ops::Need tma_needs(const ops::LinearProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.k > 0, "at least one column in x") : "a Hopper GPU";
}

/// For x or a plain weight.
inline TensorMap operand_map(const ops::LinearProblem& problem, const ops::Rows& matrix, int rows,
                             int box_rows) {
  return matrix_map({matrix.data, matrix.outer_stride / problem.chunk * 8, 0}, rows,
                    problem.k / problem.chunk * 8, box_rows);
}

/// x in tiles of `tokens` rows. On an H100, TMA is several times slower at filling rows past the end with
/// zeros than at loading them, so the last tile has a box of just its own rows. The rest of its stage may
/// hold anything: a row of x touches no accumulators but its own, and those are not stored.
struct TokenMaps {
  TensorMap last_and_whole[2];

  TokenMaps(const ops::LinearProblem& problem, int tokens)
      : last_and_whole{operand_map(problem, problem.x, problem.m, (problem.m - 1) % tokens + 1),
                       operand_map(problem, problem.x, problem.m, tokens)} {}
};

/// Loads one tile of x.
template <int kBlockM>
class TokenLoader {
 public:
  // ptxas 13.0 gets `rows_ == kBlockM` wrong after a clamp, so this divides.
  TENON_DEVICE TokenLoader(const TokenMaps& maps, int m, int first_m)
      : first_m_(first_m),
        rows_(clamped(m - first_m, 0, kBlockM)),
        map_(maps.last_and_whole[rows_ / kBlockM]) {}

  TENON_DEVICE void prefetch() const { prefetch_tensormap(map_); }
  TENON_DEVICE int bytes() const { return 128 * rows_; }
  TENON_DEVICE void load(Box<kBlockM>& box, int k_block, Mbarrier& full) const {
    if (rows_ > 0) tma_load(&box, map_, {k_block * kBoxWidth, first_m_}, full);
  }

 private:
  const int first_m_, rows_;
  const TensorMap& map_;
};

/// An operand's place in stage 0.
struct Operand {
  Descriptor first;
  int step_bytes;  ///< To the next 32 bytes of K
  int row_bytes;   ///< To the next row, taken over a multiple of 16
};

template <int kRows>
TENON_DEVICE Operand activation_operand(const Box<kRows>& box, int first_row) {
  return {k_major(box.chunks[first_row]), 32, 128};
}

/// A plain weight is swizzled. A shuffled one needs no swizzle: its blocks of 16 rows x 16 bytes are already
/// wgmma's unswizzled layout.
template <int kRows>
TENON_DEVICE Operand weight_operand(bool shuffled, const Box<kRows>& box, int first_row) {
  if (!shuffled) return activation_operand(box, first_row);
  return {k_major_unswizzled(&box.chunks[first_row / 8], kRows), 32 * kRows, 16};
}

/// Walks along K through a weight's tensor map, whose last axis counts the chunks of a shuffled one.
struct WeightIterator {
  Coord coord;
  int x_step, w_step;

  TENON_DEVICE WeightIterator(bool shuffled, int first_row, int first_k_block)
      : x_step(shuffled ? 0 : kBoxWidth), w_step(shuffled ? 8 : 0) {
    coord = {first_k_block * x_step, shuffled ? first_row / 16 : first_row, 0, first_k_block * w_step};
  }
  TENON_DEVICE void advance() {
    coord.x += x_step;
    coord.w += w_step;
  }
};

/// For a stage's `rows` rows in `parts` boxes: a plain weight is divided by rows, and a shuffled one along K.
inline TensorMap weight_map(const ops::LinearProblem& problem, int rows, int parts) {
  if (!problem.shuffled) return operand_map(problem, problem.weight, problem.n, rows / parts);
  return tensor_map(problem.weight.data,
                    {{{128, 1, 128},
                      {problem.n / 16, int64_t{128} * (problem.weight_k / problem.chunk), rows / 16},
                      {},
                      {problem.k / problem.chunk, 128, 8 / parts}}},
                    false);
}

/// A stage's block scales: one for each row of x, and for each block of rows that the weight's tile touches.
template <int kBlockM>
struct alignas(16) StageScales {
  float weights[4], tokens[kBlockM];
};

/// Copies the block scales of one tile's stages in turn. For one warp.
template <int kBlockM>
class ScaleLoader {
 public:
  /// `weight` is the first scale of the tile's block of rows number `lane`, and row r of the tile is x's
  /// row(r).
  template <class Row>
  TENON_DEVICE ScaleLoader(const float* weight, int64_t weight_stride, const ops::OperandScales& x,
                           int first_k_block, Row row)
      : weight_(weight + first_k_block * weight_stride),
        weight_stride_(weight_stride),
        token_stride_(x.block_stride) {
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i) tokens_[i] = x.address(row(i * kWave + lane()), first_k_block);
  }

  /// For a dense GEMM. A row past the last repeats that one.
  TENON_DEVICE ScaleLoader(const ops::LinearProblem& problem, int first_m, int first_n, int first_k_block)
      : ScaleLoader(problem.weight_scale.address(smaller(first_n + lane() * ops::kScaleBlock, problem.n - 1) /
                                                 ops::kScaleBlock),
                    problem.weight_scale.block_stride, problem.x_scale, first_k_block,
                    [&](int r) { return smaller(first_m + r, problem.m - 1); }) {}

  TENON_DEVICE void load(StageScales<kBlockM>& scales, Mbarrier& full) {
    if (lane() < 3) cp_async(&scales.weights[lane()], weight_);
    weight_ += weight_stride_;
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (lane() < kBlockM) cp_async(&scales.tokens[i * kWave + lane()], tokens_[i]);
      tokens_[i] += token_stride_;
    }
    full.cp_async_arrive();
  }

 private:
  static constexpr int kRounds = ceil_div(kBlockM, kWave);
  const float* weight_;
  const int64_t weight_stride_, token_stride_;
  const float* tokens_[kRounds];
};

/// The block scales of a lane's accumulators, when x is operand A. Unless the width is a multiple of 128, a
/// tile may start inside a block of the weight's rows, at a multiple of 16. `read` does all the arithmetic,
/// because it runs under the tensor cores' work.
template <int kBlockN>
class RowScales {
 public:
  TENON_DEVICE explicit RowScales(int first_n = 0) : skipped_(first_n % ops::kScaleBlock) {
    TENON_UNROLL
    for (auto& rows : factors_) rows[0] = rows[1] = 1;
  }

  template <int kBlockM>
  TENON_DEVICE void read(const StageScales<kBlockM>& scales, int first_row) {
    const Four weights = *reinterpret_cast<const Four*>(scales.weights);
    TENON_UNROLL
    for (int run = 0; run < kBlockN / kRun; ++run) {
      const int block = run * kRun / ops::kScaleBlock;
      const bool next =
          kRun < ops::kScaleBlock && skipped_ + run * kRun % ops::kScaleBlock >= ops::kScaleBlock;
      const float weight = next ? weights.v[block + 1] : weights.v[block];
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) factors_[run][i] = weight * scales.tokens[first_row + lane_row() + 8 * i];
    }
  }
  TENON_DEVICE float operator()(int i, int frag, int /*column*/) const {
    return factors_[8 * frag / kRun][i];
  }

 private:
  /// Columns that share a scale
  static constexpr int kRun = kBlockN % ops::kScaleBlock == 0 ? ops::kScaleBlock : 16;
  const int skipped_;  ///< Rows of the first block that lie before the tile
  float factors_[kBlockN / kRun][2];
};

template <int kBlockM, int kBlockN>
struct Stage {
  Box<kBlockM> x;
  Box<kBlockN> weight;
};

/// A stage is full after `producers` arrivals, and is released by the consumers of `writers` blocks. Block
/// scales add a warp's arrivals to the first, and those of this block's consumer lanes to the second.
template <int kStages>
TENON_DEVICE void init_stages(Pipeline<kStages>& pipeline, int consumer_warps, bool block_scales,
                              int producers = 1, int writers = 1) {
  const int lanes = block_scales ? kWave : 0;
  pipeline.init(consumer_warps * (writers + lanes), producers + lanes);
}

/// What loads a stage's operands: this block's TMA, a cluster's multicast, or in part cp.async.
enum class Loads : std::uint8_t { Tma, TmaMulticast, CpAsync };

/// A consumer warpgroup's side of the pipeline.
template <class T, int kStageBytes, int kStages, Loads kLoads = Loads::Tma>
struct Mainloop {
  static constexpr bool kCpAsync = kLoads == Loads::CpAsync;

  Operand a, b;
  Pipeline<kStages>& pipeline;
  bool block_scales;
  int writers = 1;  ///< In a cluster, the blocks that multicast to each stage
  PipelineState<kStages> state{};
  /// With cp.async: the tile's first stage was full before the last proxy fence. One more would wait for the
  /// stores of the last epilogue.
  bool fenced = false;

  /// Sets `acc` to the product over the next `k_blocks` (at least 1) stages. overlap(k_block) runs while a
  /// wgmma is in flight; for fp8 it must set up scale(row, frag, column) for the stage in `state`.
  template <int kFrags, class Scale, class Overlap>
  TENON_DEVICE void run(Fragment (&acc)[kFrags], int k_blocks, const Scale& scale, Overlap overlap) {
    if constexpr (kPromotes<T>) {
      // fp8 promotion: wgmma accumulates fp8 in about 14 bits, so each K block is summed apart and added in
      // fp32, while the other warpgroup has the tensor cores. The widest tile leaves registers for only half
      // of that at a time.
      constexpr int kPart = kFrags == 32 ? 16 : kFrags;
      Fragment partial[kPart];
      each_acc(acc, [](float& sum, int, int, int) { sum = 0; });
      // Only the promotion stands between one wgmma and the next; the next full barrier is tested beforehand.
      Descriptors next = at(state, 0);
      bool ready = kCpAsync && fenced;
      TENON_NO_UNROLL
      for (int k_block = 0; k_block < k_blocks; ++k_block) {
        if (!ready) wait_full();
        TENON_UNROLL
        for (int first = 0; first < kFrags; first += kPart) {
          const bool last = first + kPart == kFrags;
          const PipelineState<kStages> own = state;
          issue(partial, next, false);
          if (first == 0) overlap(k_block);
          if (first == 0 && block_scales) pipeline.release_lanes(own);
          if (last) state.advance();
          next = at(state, last ? 0 : 8 * kPart);
          if (last) ready = pipeline.is_full(state);
          if (last) fence_cp_async();
          wait(partial);
          if (last) release(own);
          each_acc(partial, [&](float& term, int i, int t, int j) {
            acc[first + t].v[i][j] += term * scale(i, first + t, j);
          });
        }
      }
      if (kCpAsync) fenced = ready;
    } else {
      // A stage is released one K block late, so the tensor cores always have work queued.
      PipelineState<kStages> last = state;
      TENON_NO_UNROLL
      for (int k_block = 0; k_block == 0 || k_block < k_blocks; ++k_block, state.advance()) {
        if (k_block > 0 || !kCpAsync || !fenced) wait_full();
        issue(acc, at(state, 0), k_block > 0);
        wgmma_wait<1>();
        if (k_block > 0) release(last);
        last = state;
        overlap(k_block);
      }
      if (kCpAsync) fenced = pipeline.is_full(state);
      fence_cp_async();
      wait(acc);
      release(last);
    }
  }

  /// Passes over stages that hold nothing for this warpgroup.
  TENON_DEVICE void skip(int k_blocks) {
    fenced = false;
    for (int k_block = 0; k_block < k_blocks; ++k_block, state.advance()) {
      pipeline.wait(state);
      if (block_scales) pipeline.release_lanes(state);
      wave_sync();
      release(state);
    }
  }

  /// wgmma sees what cp.async has written only after a proxy fence.
  static TENON_DEVICE void fence_cp_async() {
    if constexpr (kCpAsync) fence_proxy_async();
  }
  TENON_DEVICE void wait_full() {
    pipeline.wait(state);
    fence_cp_async();
  }

  struct Descriptors {
    Descriptor desc_a, desc_b;
  };
  /// A stage's operands, from row `first_row` of B.
  TENON_DEVICE Descriptors at(PipelineState<kStages> stage, int first_row) const {
    return {a.first + stage.stage * kStageBytes,
            b.first + stage.stage * kStageBytes + first_row * b.row_bytes};
  }

  template <int kFrags>
  TENON_DEVICE void issue(Fragment (&d)[kFrags], Descriptors operands, bool accumulate) {
    auto [desc_a, desc_b] = operands;
    fence_operands<T>(d);
    wgmma_fence();
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      wgmma<T>(d, desc_a, desc_b, accumulate || i > 0);
      desc_a = desc_a + a.step_bytes;
      desc_b = desc_b + b.step_bytes;
    }
    wgmma_commit();
  }

  template <int kFrags>
  static TENON_DEVICE void wait(Fragment (&d)[kFrags]) {
    wgmma_wait<0>();
    fence_operands<T>(d);
  }

  TENON_DEVICE void release(PipelineState<kStages> done) {
    kLoads == Loads::TmaMulticast ? pipeline.release_to(writers, done) : pipeline.release(done);
  }
};

}  // namespace tenon::hopper
