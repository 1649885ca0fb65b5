// The main loop of the portable prefill products.
//
//   sums[m, n] += sum_k x[m, k] * weight[n, k]      for one tile (tiled/shape.h)
//
// Shared memory has two buffers. A pass multiplies from one. Half way through, it writes the next pass's
// operands from registers to the other, and refills those registers from global memory, a whole turn at once.
// One barrier ends it.
//
// K's last turn, the only one that may be partial, goes first and is loaded before the loop. So the loop's
// loads test no bounds; those that run past the end read an earlier step again, and are not used.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/loaders.h"
#include "gpu/gemm/wave_tile.h"

namespace tenon::gpu {

template <class Shape>
struct OperandBuffers {
  Plane<Shape::kHeight> x[2][Shape::kPassSteps];
  Plane<Shape::kWidth> weight[2][Shape::kPassSteps];
};

/// X and Weight are loaders (tiled/loaders.h), and Scales is from tiled/scales.h.
template <class T, class Shape, class X, class Weight, class Scales>
class TileLoop {
 public:
  using Sums = WaveSums<T, Shape>;

  TENON_DEVICE TileLoop(OperandBuffers<Shape>& buffers, const X& x, const Weight& weight,
                        const Scales& scales, int turns)
      : buffers_(buffers), x_(x), weight_(weight), scales_(scales), turns_(turns) {}

  TENON_DEVICE void run(Sums& sums, int columns) {
    if (turns_ == 0) return;
    load_tail(stages_[0]);
    TENON_UNROLL
    for (int turn = 1; turn < Shape::kAhead; ++turn) load(stages_[turn], turn);
    advance(0, 0);
    __syncthreads();
    TENON_NO_UNROLL
    for (int first = 0; first < kPasses * turns_; first += kRound) {
      TENON_UNROLL
      for (int pass = 0; pass < kRound; ++pass) {
        const bool within_k = pass < kPasses || first + pass < kPasses * turns_;
        multiply(sums, pass % 2, within_k ? columns : 0, [&] { advance(first, pass + 1); });
        __syncthreads();
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kPassSteps;
  static constexpr int kPasses = 2 / kSteps;  ///< In a turn
  /// After this many passes the same buffers and registers come round again, so both have constant indices.
  static constexpr int kRound = larger(2, kPasses* Shape::kAhead);
  using Work = Sweep<T, Shape, Scales>;

  /// A turn on its way.
  struct Stage {
    X::Staged x[2];
    Weight::Staged weight[2];
    Scales::Staged scales;
  };

  TENON_DEVICE void load_tail(Stage& stage) const {
    TENON_UNROLL
    for (int s = 0; s < 2; ++s) {
      stage.x[s] = x_.load_tail(2 * (turns_ - 1) + s);
      stage.weight[s] = weight_.load_tail(2 * (turns_ - 1) + s);
    }
    stage.scales = scales_.load(turns_ - 1);
  }

  /// The loop's turn t > 0 is K's turn t - 1.
  TENON_DEVICE void load(Stage& stage, int turn) const {
    const int last_step = larger(2 * turns_ - 3, 0);
    stage.scales = scales_.load(smaller(turn, turns_) - 1);
    TENON_UNROLL
    for (int s = 0; s < 2; ++s) stage.x[s] = x_.load(smaller(2 * (turn - 1) + s, last_step));
    TENON_UNROLL
    for (int s = 0; s < 2; ++s) stage.weight[s] = weight_.load(smaller(2 * (turn - 1) + s, last_step));
  }

  /// Fills the buffer for pass first + pass, and refills the stage if that empties it.
  TENON_DEVICE void advance(int first, int pass) {
    Stage& stage = stages_[pass / kPasses % Shape::kAhead];
    TENON_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      x_.store(buffers_.x[pass % 2][s], stage.x[pass % kPasses + s]);
      weight_.store(buffers_.weight[pass % 2][s], stage.weight[pass % kPasses + s]);
    }
    next_scales_ = stage.scales;
    keep_order();
    if ((pass + 1) % kPasses == 0) load(stage, first / kPasses + pass / kPasses + Shape::kAhead);
  }

  /// One pass: a sweep for each step or, for fp8, one in two halves.
  template <class Midway>
  TENON_DEVICE void multiply(Sums& sums, int buffer, int columns, Midway midway) const {
    constexpr bool kTwoSweeps = Work::kSteps < kSteps;
    Work sweep(sums, next_scales_);
    if constexpr (kWave == 32 && !kTwoSweeps && !std::is_same_v<Scales, NoBlockScales>) {
      // NVIDIA's compiler would start all these independent products at once, and spill. Branches stop that.
      midway();
      sweep.begin(buffers_.x[buffer], buffers_.weight[buffer]);
      TENON_UNROLL
      for (int part = 0; part < Sums::kColumnTiles; ++part) {
        if (dealt_to(part * kLaneRows) >= columns) break;
        sweep.template run<Sums::kColumnTiles>(part);
      }
    } else {
      TENON_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half == 0 || kTwoSweeps) sweep.begin(&buffers_.x[buffer][half], &buffers_.weight[buffer][half]);
        if (half == 1) midway();
        keep_order();
        if (columns > 0) sweep.template run<kTwoSweeps ? 1 : 2>(kTwoSweeps ? 0 : half);
        keep_order();
      }
    }
  }

  OperandBuffers<Shape>& buffers_;
  const X& x_;
  const Weight& weight_;
  const Scales& scales_;
  const int turns_;
  Stage stages_[Shape::kAhead];
  Scales::Staged next_scales_;  ///< Those of the buffer that was filled last
};

/// Adds `turns` turns of K to at least the first `columns` columns of a wave's sums; a wave that wants none
/// only loads. Every thread of the block must call this, and shared memory is free again when it returns.
template <class T, class Shape, class X, class Weight, class Scales>
TENON_DEVICE void multiply_tile(WaveSums<T, Shape>& sums, OperandBuffers<Shape>& buffers, const X& x,
                                const Weight& weight, const Scales& scales, int turns,
                                int columns = Shape::kWaveWidth) {
  TileLoop<T, Shape, X, Weight, Scales>(buffers, x, weight, scales, turns).run(sums, columns);
}

/// What turns a tile's sums into results. It takes the buffers' place once the loop is over.
template <class T, class Shape>
struct TileFactors {
  alignas(16) Column<T> columns[Shape::kWidth];
  float rows[Shape::kHeight];

  /// For the lane's eight sums of a row in the wave's group g.
  TENON_DEVICE Floats results(Floats sums, int row, int g) const {
    const Column<T>* const own = &columns[Shape::wave_column() + 32 * g + 8 * lane_quad()];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) sums.v[e] = own[e].result(sums.v[e], rows[row]);
    return sums;
  }
};

}  // namespace tenon::gpu
