// The epilogue of Hopper's dense GEMM where operand A is the weight, so that the accumulators hold out^T.
#pragma once

#include "hopper/gemm/epilogue.h"

namespace tenon::hopper {

/// As `Epilogue`, for an aligned 16-bit output. A warp holds 16 columns of it, so a warpgroup fills the boxes
/// of its four warps together, 16 rows in each. All its warps make every call.
template <int kFrags, bool kDefers>
class TransposedEpilogue {
 public:
  static constexpr int boxes(int width) { return Epilogue<kFrags, kDefers>::boxes(width); }

  /// `boxes` are the warpgroup's.
  TENON_DEVICE TransposedEpilogue(const ops::LinearProblem& problem, const OutputMaps& maps, Box<16>* boxes,
                                  int warp)
      : problem_(problem), maps_(maps), boxes_(boxes), warp_(warp) {}

  TENON_DEVICE void store(const Fragment (&results)[kFrags], int first_n, int first_m, int width) {
    first_m_ = first_m;
    first_n_ = first_n;
    rows_ = smaller(width, problem_.m - first_m);
    problem_.out_dtype == DType::BF16 ? pack_results<Bf16>(packed_, results)
                                      : pack_results<F16>(packed_, results);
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

  const ops::LinearProblem& problem_;
  const OutputMaps& maps_;
  Box<16>* const boxes_;
  const int warp_;
  int first_m_ = 0, first_n_ = 0, rows_ = 0;
  bool deferred_ = false;
  Pack packed_[kFrags / 2];
};

}  // namespace tenon::hopper
