// The mainloop of the portable prefill GEMMs.
//
//   acc[m, n] += sum_k x[m, k] * weight[n, k]      for one tile (tile_shape.h)
//
// Smem is double-buffered. A pass multiplies from one buffer. Half way through, it writes the next pass's
// operands from registers to the other, and refills those registers from global memory, a whole K block at
// once. One barrier ends it. On NVIDIA's larger tiles the next pass's plain operands come by cp.async
// instead, which starts within the pass and is awaited at its end.
//
// The last K block, the only one that may be partial, goes first and is loaded in the prologue. So the loop's
// loads test no bounds; those that run past the end read an earlier step again, and are not used.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/loaders.h"
#include "gpu/gemm/wave_tile.h"

namespace tenon::gpu {

template <class Shape>
struct OperandBuffers {
  Plane<Shape::kBlockM> x[2][Shape::kPassSteps];
  Plane<Shape::kBlockN> weight[2][Shape::kPassSteps];
};

/// X and Weight are loaders (loaders.h), and Scales is from block_scales.h.
template <class T, class Shape, class X, class Weight, class Scales>
class Mainloop {
 public:
  using Acc = Accumulators<T, Shape>;

  TENON_DEVICE Mainloop(OperandBuffers<Shape>& buffers, const X& x, const Weight& weight,
                        const Scales& scales, int k_blocks)
      : buffers_(buffers), x_(x), weight_(weight), scales_(scales), k_blocks_(k_blocks) {}

  TENON_DEVICE void run(Acc& acc, int columns) {
    if (k_blocks_ == 0) return;
    load_tail(stages_[0]);
    TENON_UNROLL
    for (int k_block = 1; k_block < Shape::kAhead; ++k_block) load(stages_[k_block], k_block);
    advance(0, 0);
    end_pass();
    TENON_NO_UNROLL
    for (int first = 0; first < kPasses * k_blocks_; first += kRound) {
      TENON_UNROLL
      for (int pass = 0; pass < kRound; ++pass) {
        const bool within_k = pass < kPasses || first + pass < kPasses * k_blocks_;
        multiply(acc, buffer_of(first, pass), within_k ? columns : 0, [&] { advance(first, pass + 1); });
        end_pass();
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kPassSteps;
  static constexpr int kPasses = 2 / kSteps;  ///< In a K block
  /// After this many passes the same buffers and registers come round again, so both have constant indices.
  /// Copies need that only of the registers, and ptxas spills if it can interleave two passes of theirs.
  static constexpr int kRound = larger(Shape::kCopies ? 1 : 2, kPasses* Shape::kAhead);
  using Mma = WaveMma<T, Shape, Scales>;

  /// A K block in flight.
  struct Stage {
    X::Staged x[2];
    Weight::Staged weight[2];
    Scales::Staged scales;
  };

  static TENON_DEVICE int buffer_of(int first, int pass) { return (kRound % 2 * first + pass) % 2; }

  /// A wave that starts copies waits for most of them to leave. So of the two on a scheduler, one does that
  /// as the pass begins and one half way through, and meanwhile the other has the tensor core.
  static TENON_DEVICE int refill_half() { return Shape::kCopies ? uniform(wave_index()) / 4 : 1; }

  static TENON_DEVICE void end_pass() {
    if constexpr (Shape::kCopies) wait_staged();
    __syncthreads();
  }

  TENON_DEVICE void load_tail(Stage& stage) const {
    TENON_UNROLL
    for (int s = 0; s < 2; ++s) {
      stage.x[s] = x_.load_tail(2 * (k_blocks_ - 1) + s);
      stage.weight[s] = weight_.load_tail(2 * (k_blocks_ - 1) + s);
    }
    stage.scales = scales_.load(k_blocks_ - 1);
  }

  /// The loop's K block t > 0 is the operands' t - 1.
  TENON_DEVICE void load(Stage& stage, int k_block) const {
    const int last_step = larger(2 * k_blocks_ - 3, 0);
    stage.scales = scales_.load(smaller(k_block, k_blocks_) - 1);
    TENON_UNROLL
    for (int s = 0; s < 2; ++s) stage.x[s] = x_.load(smaller(2 * (k_block - 1) + s, last_step));
    TENON_UNROLL
    for (int s = 0; s < 2; ++s) stage.weight[s] = weight_.load(smaller(2 * (k_block - 1) + s, last_step));
  }

  /// Fills the buffer for pass first + pass, and refills the stage if that empties it.
  TENON_DEVICE void advance(int first, int pass) {
    Stage& stage = stages_[pass / kPasses % Shape::kAhead];
    TENON_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      x_.store(buffers_.x[buffer_of(first, pass)][s], stage.x[pass % kPasses + s]);
      weight_.store(buffers_.weight[buffer_of(first, pass)][s], stage.weight[pass % kPasses + s]);
    }
    next_scales_ = stage.scales;
    sched_barrier();
    if ((pass + 1) % kPasses == 0) load(stage, first / kPasses + pass / kPasses + Shape::kAhead);
  }

  /// One pass: a WaveMma for each step or, for fp8, one in two halves.
  template <class Refill>
  TENON_DEVICE void multiply(Acc& acc, int buffer, int columns, Refill refill) const {
    constexpr bool kTwoMmas = Mma::kSteps < kSteps;
    Mma wave_mma(acc, next_scales_);
    if constexpr (kWave == 32 && !kTwoMmas && !std::is_same_v<Scales, NoBlockScales>) {
      // NVIDIA's compiler would start all these independent mmas at once, and spill. Branches stop that.
      refill();
      wave_mma.begin(buffers_.x[buffer], buffers_.weight[buffer]);
      TENON_UNROLL
      for (int part = 0; part < Acc::kColumnFrags / 2; ++part) {
        if (unpermuted_row(2 * part * kLaneRows) >= columns) break;
        wave_mma.template run<Acc::kColumnFrags / 2>(part);
      }
    } else {
      TENON_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half == 0 || kTwoMmas) wave_mma.begin(&buffers_.x[buffer][half], &buffers_.weight[buffer][half]);
        if (half == refill_half()) refill();
        sched_barrier();
        if (columns > 0) wave_mma.template run<kTwoMmas ? 1 : 2>(kTwoMmas ? 0 : half);
        sched_barrier();
      }
    }
  }

  OperandBuffers<Shape>& buffers_;
  const X& x_;
  const Weight& weight_;
  const Scales& scales_;
  const int k_blocks_;
  Stage stages_[Shape::kAhead];
  Scales::Staged next_scales_;  ///< Those of the buffer that was filled last
};

/// Adds `k_blocks` K blocks to at least the first `columns` columns of a wave's accumulators; a wave that
/// wants none only loads. Every thread of the block must call this, and shared memory is free again when it
/// returns.
template <class T, class Shape, class X, class Weight, class Scales>
TENON_DEVICE void mainloop(Accumulators<T, Shape>& acc, OperandBuffers<Shape>& buffers, const X& x,
                           const Weight& weight, const Scales& scales, int k_blocks, int columns) {
  Mainloop<T, Shape, X, Weight, Scales>(buffers, x, weight, scales, k_blocks).run(acc, columns);
}

/// What turns a tile's accumulators into results. It takes the buffers' place after the mainloop.
template <class T, class Shape>
struct EpilogueScales {
  alignas(16) Column<T> columns[Shape::kBlockN];
  float rows[Shape::kBlockM];

  /// For a lane's eight accumulators, from that row and column of the tile.
  TENON_DEVICE Floats results(Floats acc, int row, int column) const {
    const Column<T>* const own = &columns[column];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) acc.v[e] = own[e].result(acc.v[e], rows[row]);
    return acc;
  }
};

}  // namespace tenon::gpu
