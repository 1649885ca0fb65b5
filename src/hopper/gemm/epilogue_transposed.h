// The epilogue of Hopper's dense GEMM where operand A is the weight, so that the accumulators hold out^T.
#pragma once

#include "hopper/gemm/epilogue.h"

namespace tenon::hopper {

/// As `Epilogue`, for an aligned 16-bit output. A warp holds 16 columns of it, so a warpgroup fills the boxes
/// of its four warps together, 16 rows in each. All its warps make every call, unless K is split:
/// a block then has the results of only some.
template <int kFrags, bool kDefers>
class TransposedEpilogue {
 public:
  static constexpr int boxes(int width) { return Epilogue<kFrags, kDefers>::boxes(width); }

  /// `boxes` are the warpgroup's.
  TENON_DEVICE TransposedEpilogue(const ops::LinearProblem& problem, const OutputMaps& maps, Box<16>* boxes,
                                  int warp, bool splits_k)
      : problem_(problem), maps_(maps), boxes_(boxes), warp_(warp), splits_k_(splits_k) {}

  TENON_DEVICE void store(const Fragment (&results)[kFrags], int first_n, int first_m, int width) {
    first_m_ = first_m;
    first_n_ = first_n;
    rows_ = smaller(width, problem_.m - first_m);
    problem_.out_dtype == DType::BF16 ? pack_results<Bf16>(packed_, results)
                                      : pack_results<F16>(packed_, results);
    if (splits_k_) return store_alone();
    store_by_tma<0, kAtOnce>();
    deferred_ = rows_ > 16 * kAtOnce;
  }

  TENON_DEVICE void store_deferred() {
    if constexpr (kDefers) {
      if (deferred_) store_by_tma<kAtOnce, kFrags / 2>();
      deferred_ = false;
    }
  }

  TENON_DEVICE void finish() {
    store_deferred();
    if (lane() == 0) tma_store_wait();
  }

 private:
  static constexpr int kAtOnce = 4 * boxes(8 * kFrags);

  TENON_DEVICE void sync() const { named_barrier_sync(1 + warp_ / 4, kWarpgroup); }

  template <int kFirst, int kEnd>
  TENON_DEVICE void store_by_tma() {
    if (lane() == 0) tma_store_wait();
    sync();
    TENON_UNROLL
    for (int box = kFirst; box < kEnd; ++box) {
      if (16 * box < rows_) stmatrix_16x16_transposed(boxes_[box - kFirst], warp_ % 4, packed_[box]);
    }
    fence_proxy_async();
    sync();
    if (lane() > 0) return;
    TENON_NO_UNROLL
    for (int box = kFirst + warp_ % 4; box < kEnd && 16 * box < rows_; box += 4)
      tma_store(&boxes_[box - kFirst], maps_.whole, {first_n_, first_m_ + 16 * box});
  }

  /// Through a box of the warp's own. Two lanes fill a sector of a row.
  TENON_DEVICE void store_alone() const {
    Box<16>& box = boxes_[warp_ % 4];
    const int row = lane() / 2, column = first_n_ + 16 * (warp_ % 4) + 8 * (lane() % 2);
    F16* const target = problem_.out.row<F16>(first_m_ + row) + column;
    TENON_UNROLL
    for (int first = 0; first < kFrags / 2; first += 4) {
      if (16 * first >= rows_) break;
      wave_sync();
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) stmatrix_16x16_transposed(box, i, packed_[first + i]);
      wave_sync();
      TENON_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pack chunk = box.chunk(row, 2 * i + lane() % 2);
        if (16 * (first + i) + row < rows_ && column < problem_.n)
          *reinterpret_cast<Pack*>(target + 16 * (first + i) * problem_.out.outer_stride) = chunk;
      }
    }
  }

  const ops::LinearProblem& problem_;
  const OutputMaps& maps_;
  Box<16>* const boxes_;
  const int warp_;
  const bool splits_k_;
  int first_m_ = 0, first_n_ = 0, rows_ = 0;
  bool deferred_ = false;
  Pack packed_[kFrags / 2];
};

}  // namespace tenon::hopper
