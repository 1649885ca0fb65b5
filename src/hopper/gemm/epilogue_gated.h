// The epilogue of Hopper's dense GEMM with a gated activation: out = f(gate, up), in half as many columns.
//
// The accumulators alternate eight gate columns with their up columns (loaders.h), so a lane has both
// arguments. A tile's exponentials would take 6% of its time, with the tensor cores idle. So a warp only
// packs them to 16 bits, and activates 16 columns under each K block of its next tile.
#pragma once

#include "gpu/activation/activate.h"
#include "hopper/gemm/epilogue.h"

namespace tenon::hopper {

/// For an aligned output of type T, and a tile with no split K.
template <class T, int kFrags>
class GatedEpilogue {
 public:
  static constexpr int boxes(int /*width*/) { return kFrags / 16; }

  /// `boxes` are the warp's.
  TENON_DEVICE GatedEpilogue(const ops::LinearProblem& problem, const OutputMaps& maps,
                             const SigmoidGate& activation, Box<16>* boxes)
      : problem_(problem), maps_(maps), activation_(activation), boxes_(boxes) {}

  /// `first_n` and `width` count the accumulators' columns.
  TENON_DEVICE void store(const Fragment (&results)[kFrags], int first_m, int first_n, int width) {
    drain();
    first_m_ = first_m;
    first_column_ = first_n / 2;
    steps_ = ceil_div(larger(smaller(width, problem_.n - first_n), 0), 32);
    Pack packed[kFrags / 2];
    pack_results<T>(packed, results);
    if (lane() == 0) tma_store_wait();
    wave_sync();
    TENON_UNROLL
    for (int step = 0; step < kAtOnce; ++step) activate(step, packed[2 * step], packed[2 * step + 1]);
    TENON_UNROLL
    for (int t = 0; t < kKept; ++t) kept_[t] = packed[2 * kAtOnce + t];
    step_ = kAtOnce;
    if (step_ >= steps_) send();
  }

  /// Activates the next 16 columns, if any are left. Registers can only be named by constants, so the rest
  /// then move up.
  TENON_DEVICE void activate_next() {
    if (step_ >= steps_) return;
    activate(step_, kept_[0], kept_[1]);
    TENON_UNROLL
    for (int t = 2; t < kKept; ++t) kept_[t - 2] = kept_[t];
    if (++step_ == steps_) send();
  }

  /// Before the block ends.
  TENON_DEVICE void finish() {
    drain();
    if (lane() == 0) tma_store_wait();
  }

 private:
  /// The widest tile leaves registers to keep only three quarters of it.
  static constexpr int kKept = smaller(kFrags / 2, 12), kAtOnce = (kFrags / 2 - kKept) / 2;

  /// Each Pack has eight gate columns and then their up columns.
  TENON_DEVICE void activate(int step, const Pack& left, const Pack& right) const {
    Pack results;
    TENON_UNROLL
    for (int w = 0; w < 4; ++w) {
      const Pack& own = w < 2 ? left : right;
      const FloatPair gate = unpack_pair<T>(own.word[w % 2]), up = unpack_pair<T>(own.word[2 + w % 2]);
      results.word[w] = pack_pair<T>(activation_(gate.low, up.low), activation_(gate.high, up.high));
    }
    stmatrix_16x16(boxes_[step >> 2], step & 3, results);
  }

  TENON_DEVICE void send() const {
    fence_proxy_async();
    wave_sync();
    TENON_UNROLL
    for (int box = 0; box < kFrags / 16; ++box) {
      if (lane() == 0 && 4 * box < steps_) maps_.store(boxes_[box], first_m_, first_column_, box);
    }
    wave_sync();  // Or ptxas takes the warp to have diverged, and gives up the uniform registers.
  }

  TENON_DEVICE void drain() {
    TENON_NO_UNROLL
    while (step_ < steps_) activate_next();
  }

  const ops::LinearProblem& problem_;
  const OutputMaps& maps_;
  const SigmoidGate& activation_;
  Box<16>* const boxes_;
  int first_m_ = 0, first_column_ = 0, step_ = 0, steps_ = 0;
  Pack kept_[kKept] = {};
};

}  // namespace tenon::hopper
