// The mainloop of Hopper's GEMMs: a consumer warpgroup's side of the pipeline.
//
// A stage holds a K block: 128 bytes of K from both operands, and any block scales. Producers fill stages
// (loaders.h), and each consumer warpgroup multiplies 64 rows of operand A by all of operand B. The number
// and size of the stages are run-time values. So is wgmma's width, through `with_width`: the loop is small,
// so a kernel holds a copy for each width, and just one of everything else.
#pragma once

#include "gpu/gemm/operands.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"
#include "hopper/gemm/block_scales.h"

namespace tenon::hopper {

/// Calls body(the first `width` columns of acc), for a multiple of 16 that is at least kLeast.
template <int kLeast, int kMost, int kFrags, class Body>
TENON_DEVICE void with_width(Fragment (&acc)[kFrags], int width, Body body) {
  if constexpr (kLeast == kMost) {
    body(reinterpret_cast<Fragment(&)[kLeast / 8]>(acc));
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 32 * 16;
    width <= kMiddle ? with_width<kLeast, kMiddle>(acc, width, body)
                     : with_width<kMiddle + 16, kMost>(acc, width, body);
  }
}

/// An operand's descriptor, in halves, of which only the low one moves.
struct Operand {
  uint32_t low, high;
  uint32_t step;  ///< To the next 32 bytes of K, in the descriptor's unit of 16 bytes
  uint32_t row;   ///< To the next row, taken over a multiple of 8

  Operand() = default;
  TENON_DEVICE Operand(Descriptor first, int step_bytes, int row_bytes)
      : low(static_cast<uint32_t>(first.bits)),
        high(first.bits >> 32),
        step(step_bytes / 16),
        row(row_bytes / 16) {}

  TENON_DEVICE Operand from_row(int first) const {
    Operand rest = *this;
    rest.low += first * row;
    return rest;
  }
};

TENON_DEVICE Operand swizzled_operand(const void* first_row) { return {k_major(first_row), 32, 128}; }

/// A shuffled weight needs no swizzle: its blocks of 16 rows x 16 bytes are already wgmma's unswizzled
/// layout.
TENON_DEVICE Operand weight_operand(bool shuffled, const void* tile, int rows) {
  return shuffled ? Operand{k_major_unswizzled(tile, rows), 32 * rows, 16} : swizzled_operand(tile);
}

/// What loads a stage's operands: this block's TMA, perhaps a cluster's multicast, or in part cp.async.
enum class Loads : std::uint8_t { Tma, TmaMulticast, CpAsync };

/// Of a thread, where a block has a lone consumer warpgroup.
inline constexpr int kLoneRegisters = 255;

/// kRegisters is what a thread may use. Scales is a kind from block_scales.h.
template <class T, int kMaxStages, int kRegisters, Loads kLoads = Loads::Tma, class Scales = NoScales>
struct Mainloop {
  static constexpr bool kCpAsync = kLoads == Loads::CpAsync;
  using State = PipelineState<kMaxStages>;

  Operand a, b;
  Pipeline<kMaxStages>& pipeline;
  int stages;
  uint32_t stage_bytes;
  const Scales* scale_ring = nullptr;
  int first_row = 0;                  ///< The warp's, in those scales
  int writers = 1, first_writer = 0;  ///< The blocks of a cluster that load each stage
  State state{};
  /// With cp.async: the tile's first stage was full before the last proxy fence. One more would wait for the
  /// stores of the last epilogue.
  bool fenced = false;

  /// Sets `acc` to the product over the next `k_blocks` (at least 1) stages. Except in fp8, overlap(k_block)
  /// runs while a wgmma is in flight.
  template <int kFrags, class Overlap>
  TENON_DEVICE void run(Fragment (&acc)[kFrags], int k_blocks, Overlap overlap) {
    if constexpr (kPromotes<T>) {
      // fp8 promotion: wgmma accumulates fp8 in about 14 bits, so each K block is summed apart and added in
      // fp32.
      clear(acc);
      if constexpr (kRegisters == kLoneRegisters || kFrags == 2) {
        promote_under_next(acc, k_blocks);
      } else {
        promote_in_turn(acc, k_blocks);
      }
    } else {
      accumulate(acc, k_blocks, overlap);
    }
  }

  /// The same where operand A is a packed weight, which `weight` widens in registers (packed.h). A stage then
  /// has 128 columns, and B is two boxes of `box_bytes`. No wgmma stays in flight past a box, or ptxas would
  /// serialise them all; the other warpgroups fill the gaps.
  template <int kFrags, class Widened>
  TENON_DEVICE void run_widening(Fragment (&acc)[kFrags], int k_blocks, Widened weight, uint32_t box_bytes) {
    const auto multiply_box = [&](int box) {
      const uint32_t low = at(state).low_b + box * (box_bytes / 16);
      Pack operands[4];
      TENON_UNROLL
      for (int first = 0; first < 4; first += 2) {
        TENON_UNROLL
        for (int i = first; i < first + 2; ++i)
          operands[i] = weight.widen(static_cast<int>(state.stage * stage_bytes), box, i);
        wgmma_fence();
        TENON_UNROLL
        for (int i = first; i < first + 2; ++i)
          wgmma<T>(acc, operands[i], descriptor(low + i * b.step, b.high), true);
        wgmma_commit();
      }
      wait<0>(acc);
    };
    clear(acc);
    fence_operands(acc);
    TENON_NO_UNROLL
    for (int k_block = 0; k_block == 0 || k_block < k_blocks; ++k_block) {
      wait_full();
      if constexpr (kFrags <= 4) {  // Bound by the instructions that it issues
        multiply_box(0);
        multiply_box(1);
      } else {
        TENON_NO_UNROLL
        for (int box = 0; box < 2; ++box) multiply_box(box);
      }
      release(take());
    }
  }

  /// Passes over stages that hold nothing for this warpgroup.
  TENON_DEVICE void skip(int k_blocks) {
    fenced = false;
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      pipeline.wait(state);
      wave_sync();
      release(take());
    }
  }

  /// A stage is released one K block late, so the tensor cores always have work queued.
  template <int kFrags, class Overlap>
  TENON_DEVICE void accumulate(Fragment (&acc)[kFrags], int k_blocks, Overlap overlap) {
    State last = state;
    TENON_NO_UNROLL
    for (int k_block = 0; k_block == 0 || k_block < k_blocks; ++k_block) {
      if (k_block > 0 || !kCpAsync || !fenced) wait_full();
      issue(acc, at(state), k_block > 0);
      wgmma_wait<1>();
      if (k_block > 0) release(last);
      last = take();
      overlap(k_block);
    }
    if (kCpAsync) fenced = pipeline.is_full(state);
    fence_cp_async();
    wait<0>(acc);
    release(last);
  }

  /// A lone warpgroup, or the narrowest tile, has registers for two partial sums: one is promoted while the
  /// tensor cores fill the other. ptxas serialises a loop that reads one while the other's wgmma is still to
  /// be waited for from the last turn, so each wait is for all.
  template <int kFrags>
  TENON_DEVICE void promote_under_next(Fragment (&acc)[kFrags], int k_blocks) {
    Fragment even[kFrags];
    Fragment odd[kFrags];
    wait_full();
    issue(even, at(state), false);
    TENON_NO_UNROLL
    for (int left = k_blocks;; left -= 2) {
      if (left == 1) return promote_last(acc, even);
      promote_and_start(acc, even, odd);
      if (left == 2) return promote_last(acc, odd);
      promote_and_start(acc, odd, even);
    }
  }

  template <int kFrags>
  TENON_DEVICE void promote_and_start(Fragment (&acc)[kFrags], Fragment (&partial)[kFrags],
                                      Fragment (&next)[kFrags]) {
    const State own = take();
    const auto scales = scales_of<kFrags>(own);
    wait_full();
    wait<0>(partial);
    issue(next, at(state), false);
    release(own);
    promote(acc, partial, scales);
    fence_operands(acc);
  }

  template <int kFrags>
  TENON_DEVICE void promote_last(Fragment (&acc)[kFrags], Fragment (&partial)[kFrags]) {
    const State own = take();
    const auto scales = scales_of<kFrags>(own);
    wait<0>(partial);
    release(own);
    promote(acc, partial, scales);
  }

  /// Two warpgroups take turns: one promotes while the other has the tensor cores. The widest tiles leave
  /// registers for only half of their columns at a time; with unequal parts, ptxas may serialise.
  template <int kFrags>
  TENON_DEVICE void promote_in_turn(Fragment (&acc)[kFrags], int k_blocks) {
    constexpr int kPart = kFrags > 24 ? kFrags / 2 : kFrags, kLast = kFrags - kPart;
    Fragment partial[kPart];
    // Only the promotion stands between one wgmma and the next; the next full barrier is tested beforehand.
    Descriptors next = at(state);
    bool ready = kCpAsync && fenced;
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      if (!ready) wait_full();
      if constexpr (kLast > 0) {
        const auto scales = scales_of<kFrags, 0, kPart>(state);
        issue(partial, next, false);
        next = at(state, 8 * kLast);
        wait<0>(partial);
        promote(acc, partial, scales);
      }
      const auto scales = scales_of<kFrags, kLast, kPart>(state);
      issue(partial, next, false);
      const State own = take();
      next = at(state);
      ready = pipeline.is_full(state);
      fence_cp_async();
      wait<0>(partial);
      release(own);
      promote(acc + kLast, partial, scales);
    }
    if (kCpAsync) fenced = ready;
  }

  template <int kTileFrags, int kFirst = 0, int kFrags = kTileFrags>
  TENON_DEVICE auto scales_of(State stage) const {
    return Scales::template of_lane<kTileFrags, kFirst, kFrags>(scale_ring + stage.stage, first_row);
  }

  template <int kFrags, class LaneScales>
  static TENON_DEVICE void promote(Fragment* acc, Fragment (&partial)[kFrags], const LaneScales& scales) {
    each_acc(partial, [&](float& term, int i, int t, int j) { acc[t].v[i][j] += term * scales(i, t, j); });
  }

  /// The stage that the loop is at, which it then leaves.
  TENON_DEVICE State take() {
    const State own = state;
    state.advance(stages);
    return own;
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
    uint32_t low_a, low_b;
  };
  /// A stage's operands, from row `first` of B.
  TENON_DEVICE Descriptors at(State stage, int first = 0) const {
    return {a.low + stage.stage * (stage_bytes / 16),
            b.low + stage.stage * (stage_bytes / 16) + first * b.row};
  }

  template <int kFrags>
  TENON_DEVICE void issue(Fragment (&d)[kFrags], Descriptors operands, bool adds) {
    fence_operands<T>(d);
    wgmma_fence();
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      wgmma<T>(d, descriptor(operands.low_a + i * a.step, a.high),
               descriptor(operands.low_b + i * b.step, b.high), adds || i > 0);
    }
    wgmma_commit();
  }

  template <int kPending, int kFrags>
  static TENON_DEVICE void wait(Fragment (&d)[kFrags]) {
    wgmma_wait<kPending>();
    fence_operands<T>(d);
  }

  /// One arrival for the warp, whose lanes have met in a wait since they read the stage's scales.
  TENON_DEVICE void release(State done) {
    kLoads == Loads::TmaMulticast ? pipeline.release_to(writers, done, first_writer) : pipeline.release(done);
  }
};

}  // namespace tenon::hopper
