// The main loop of Hopper's matrix products, and the weight layouts that feed it.
//
// A stage holds 128 bytes of K from both operands, and any block scales. Loaders fill stages, and each
// consumer warpgroup multiplies 64 rows of operand A by all of operand B. A lone warp issues an instruction
// only every five cycles or so, so both sides work out their addresses before the loop. A kernel chooses
// which of x and the weight is A, which tiles a block takes, and what becomes of the sums.
//
// TMA sees every operand as 16-bit words, so the loaders are the same for int8 and fp8.
#pragma once

#include "core/kernel.h"
#include "gpu/gemm/operands.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {

inline int stages_in_k(const ops::LinearProblem& problem) { return ceil_div(problem.k, 8 * problem.chunk); }

inline ops::Need tma_needs(const ops::LinearProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.k > 0, "at least one column in x") : "a Hopper GPU";
}

/// For x or a plain weight.
inline TensorMap operand_map(const ops::LinearProblem& problem, const ops::Rows& matrix, int rows,
                             int box_rows) {
  return matrix_map({matrix.data, matrix.outer_stride / problem.chunk * 8, 0}, rows,
                    problem.k / problem.chunk * 8, box_rows);
}

/// x in tiles of `tokens` rows. TMA is several times slower at filling rows past the end with zeros than at
/// loading them, so the last tile has a box of just its own rows. The rest of its stage may hold anything: a
/// row of x touches no sums but its own, and those are not stored.
struct TokenMaps {
  TensorMap last_and_whole[2];

  TokenMaps(const ops::LinearProblem& problem, int tokens)
      : last_and_whole{operand_map(problem, problem.x, problem.m, (problem.m - 1) % tokens + 1),
                       operand_map(problem, problem.x, problem.m, tokens)} {}
};

/// Loads one tile of x.
template <int kTokens>
class TokenLoader {
 public:
  TENON_DEVICE TokenLoader(const TokenMaps& maps, int m, int first_m)
      : first_m_(first_m),
        rows_(clamped(m - first_m, 0, kTokens)),
        map_(maps.last_and_whole[rows_ / kTokens]) {
  }  // ptxas 13.0 gets `rows_ == kTokens` wrong after a clamp.

  TENON_DEVICE void prefetch() const { prefetch_map(map_); }
  TENON_DEVICE int bytes() const { return 128 * rows_; }
  TENON_DEVICE void load(Box<kTokens>& box, int step, Barrier& full) const {
    if (rows_ > 0) load_box(&box, map_, {step * kBoxWidth, first_m_}, full);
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
  return {k_along_rows(box.pieces[first_row]), 32, 128};
}

/// A plain weight is swizzled. A shuffled one needs no swizzle: its pieces of 16 rows x 16 bytes are already
/// wgmma's unswizzled layout.
template <int kRows>
TENON_DEVICE Operand weight_operand(bool shuffled, const Box<kRows>& box, int first_row) {
  if (!shuffled) return activation_operand(box, first_row);
  return {k_in_pieces(&box.pieces[first_row / 8], kRows), 32 * kRows, 16};
}

/// Walks along K through a weight's tensor map, whose last axis counts the chunks of a shuffled one.
struct WeightWalk {
  Corner corner;
  int x_step, w_step;

  TENON_DEVICE WeightWalk(bool shuffled, int first_row, int first_step)
      : x_step(shuffled ? 0 : kBoxWidth), w_step(shuffled ? 8 : 0) {
    corner = {first_step * x_step, shuffled ? first_row / 16 : first_row, 0, first_step * w_step};
  }
  TENON_DEVICE void advance() {
    corner.x += x_step;
    corner.w += w_step;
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
template <int kTokens>
struct alignas(16) StageScales {
  float weights[4], tokens[kTokens];
};

/// Copies the block scales of one tile's stages in turn. For one warp.
template <int kTokens>
class ScaleLoader {
 public:
  /// `weight` is the first scale of the tile's block of rows number `lane`, and row r of the tile is x's
  /// row(r).
  template <class Row>
  TENON_DEVICE ScaleLoader(const float* weight, int64_t weight_stride, const ops::OperandScales& x,
                           int first_step, Row row)
      : weight_(weight + first_step * weight_stride),
        weight_stride_(weight_stride),
        token_stride_(x.block_stride) {
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i) tokens_[i] = x.address(row(i * kWave + lane()), first_step);
  }

  /// For a dense product. A row past the last repeats that one.
  TENON_DEVICE ScaleLoader(const ops::LinearProblem& problem, int first_m, int first_n, int first_step)
      : ScaleLoader(problem.weight_scale.address(smaller(first_n + lane() * ops::kScaleBlock, problem.n - 1) /
                                                 ops::kScaleBlock),
                    problem.weight_scale.block_stride, problem.x_scale, first_step,
                    [&](int r) { return smaller(first_m + r, problem.m - 1); }) {}

  TENON_DEVICE void load(StageScales<kTokens>& scales, Barrier& full) {
    if (lane() < 3) copy_async(&scales.weights[lane()], weight_);
    weight_ += weight_stride_;
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (lane() < kTokens) copy_async(&scales.tokens[i * kWave + lane()], tokens_[i]);
      tokens_[i] += token_stride_;
    }
    full.arrive_after_copies();
  }

 private:
  static constexpr int kRounds = ceil_div(kTokens, kWave);
  const float* weight_;
  const int64_t weight_stride_, token_stride_;
  const float* tokens_[kRounds];
};

/// The block scales of a lane's sums, when x is operand A. Unless the width is a multiple of 128, a tile may
/// start inside a block of the weight's rows, at a multiple of 16. `read` does all the arithmetic, because it
/// runs under the tensor cores' work.
template <int kWidth>
class RowScales {
 public:
  TENON_DEVICE explicit RowScales(int first_n = 0) : skipped_(first_n % ops::kScaleBlock) {
    TENON_UNROLL
    for (auto& rows : factors_) rows[0] = rows[1] = 1;
  }

  template <int kTokens>
  TENON_DEVICE void read(const StageScales<kTokens>& scales, int first_row) {
    const Four weights = *reinterpret_cast<const Four*>(scales.weights);
    TENON_UNROLL
    for (int run = 0; run < kWidth / kRun; ++run) {
      const int block = run * kRun / ops::kScaleBlock;
      const bool next =
          kRun < ops::kScaleBlock && skipped_ + run * kRun % ops::kScaleBlock >= ops::kScaleBlock;
      const float weight = next ? weights.v[block + 1] : weights.v[block];
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) factors_[run][i] = weight * scales.tokens[first_row + lane_row() + 8 * i];
    }
  }
  TENON_DEVICE float operator()(int i, int tile, int /*column*/) const {
    return factors_[8 * tile / kRun][i];
  }

 private:
  static constexpr int kRun =
      kWidth % ops::kScaleBlock == 0 ? ops::kScaleBlock : 16;  ///< Columns that share a scale
  const int skipped_;  ///< Rows of the first block that lie before the tile
  float factors_[kWidth / kRun][2];
};

template <int kTokens, int kWeightRows>
struct Stage {
  Box<kTokens> x;
  Box<kWeightRows> weight;
};

/// A stage is full after `fillers` arrivals, and is released by the consumers of `writers` blocks. Block
/// scales add a warp's arrivals to the first, and those of this block's consumer lanes to the second.
template <int kStages>
TENON_DEVICE void init_stages(Pipeline<kStages>& pipeline, int consumer_warps, bool block_scales,
                              int fillers = 1, int writers = 1) {
  const int lanes = block_scales ? kWave : 0;
  pipeline.init(consumer_warps * (writers + lanes), fillers + lanes);
}

/// What writes a stage's operands: this block's TMA, that of a cluster's blocks, or in part cp.async.
enum class Filling : std::uint8_t { Own, Clustered, Gathered };

/// A consumer warpgroup's side of the pipeline.
template <class T, int kStageBytes, int kStages, Filling kFilling = Filling::Own>
struct Multiplier {
  static constexpr bool kGathered = kFilling == Filling::Gathered;

  Operand a, b;
  Pipeline<kStages>& pipeline;
  bool block_scales;
  int writers = 1;  ///< In a cluster, the blocks that write to each stage
  Slot<kStages> slot{};
  /// A gathered tile's first stage was full before the last fence. One more would wait for the stores of the
  /// last tile's results.
  bool fenced = false;

  /// Sets `sums` to the product over the next `steps` (at least 1) stages. meanwhile(step) runs under the
  /// tensor cores' work; for fp8 it must set up scale(row, tile, column) for the stage in `slot`.
  template <int kTiles, class Scale, class Meanwhile>
  TENON_DEVICE void multiply(Tile (&sums)[kTiles], int steps, const Scale& scale, Meanwhile meanwhile) {
    if constexpr (kTwoLevels<T>) {
      // fp8 products keep about 14 bits, so each stage is summed apart and added in fp32, while the other
      // warpgroup has the tensor cores. The widest tile leaves registers for only half of that at a time.
      constexpr int kPart = kTiles == 32 ? 16 : kTiles;
      Tile part[kPart];
      each_sum(sums, [](float& sum, int, int, int) { sum = 0; });
      // Only the additions stand between one product and the next; the next stage is looked at beforehand.
      Start next = at(slot, 0);
      bool ready = kGathered && fenced;
      TENON_NO_UNROLL
      for (int step = 0; step < steps; ++step) {
        if (!ready) await_stage();
        TENON_UNROLL
        for (int first = 0; first < kTiles; first += kPart) {
          const bool last = first + kPart == kTiles;
          const Slot<kStages> own = slot;
          start(part, next, false);
          if (first == 0) meanwhile(step);
          if (first == 0 && block_scales) pipeline.release_lanes(own);
          if (last) slot.advance();
          next = at(slot, last ? 0 : 8 * kPart);
          if (last) ready = pipeline.is_full(slot);
          if (last) fence_gathered();
          finish(part);
          if (last) release(own);
          each_sum(part, [&](float& term, int i, int t, int j) {
            sums[first + t].v[i][j] += term * scale(i, first + t, j);
          });
        }
      }
      if (kGathered) fenced = ready;
    } else {
      // A stage is released one step late, so the tensor cores always have work queued.
      Slot<kStages> last = slot;
      TENON_NO_UNROLL
      for (int step = 0; step == 0 || step < steps; ++step, slot.advance()) {
        if (step > 0 || !kGathered || !fenced) await_stage();
        start(sums, at(slot, 0), step > 0);
        await_products<1>();
        if (step > 0) release(last);
        last = slot;
        meanwhile(step);
      }
      if (kGathered) fenced = pipeline.is_full(slot);
      fence_gathered();
      finish(sums);
      release(last);
    }
  }

  /// Passes over stages that hold nothing for this warpgroup.
  TENON_DEVICE void skip(int steps) {
    fenced = false;
    for (int step = 0; step < steps; ++step, slot.advance()) {
      pipeline.wait(slot);
      if (block_scales) pipeline.release_lanes(slot);
      wave_sync();
      release(slot);
    }
  }

  /// wgmma sees what cp.async has written only after a fence.
  static TENON_DEVICE void fence_gathered() {
    if constexpr (kGathered) fence_async_reads();
  }
  TENON_DEVICE void await_stage() {
    pipeline.wait(slot);
    fence_gathered();
  }

  struct Start {
    Descriptor left, right;
  };
  /// A stage's operands, from row `first_row` of B.
  TENON_DEVICE Start at(Slot<kStages> stage, int first_row) const {
    return {a.first + stage.stage * kStageBytes,
            b.first + stage.stage * kStageBytes + first_row * b.row_bytes};
  }

  template <int kTiles>
  TENON_DEVICE void start(Tile (&d)[kTiles], Start operands, bool accumulate) {
    auto [left, right] = operands;
    pin<T>(d);
    begin_products();
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      wgmma<T>(d, left, right, accumulate || i > 0);
      left = left + a.step_bytes;
      right = right + b.step_bytes;
    }
    commit_products();
  }

  template <int kTiles>
  static TENON_DEVICE void finish(Tile (&d)[kTiles]) {
    await_products<0>();
    pin<T>(d);
  }

  TENON_DEVICE void release(Slot<kStages> done) {
    kFilling == Filling::Clustered ? pipeline.release_to(writers, done) : pipeline.release(done);
  }
};

}  // namespace tenon::hopper
