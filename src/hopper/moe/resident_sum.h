// The expert layer's sum (gpu/moe/sum.h) between the tiles of the second GEMM, while a band of y is still in
// L2 (work_order.h).
//
// Lines that have been summed are dropped from L2, so y never reaches device memory. That is most of the
// gain: between the reads of the weights, a byte written costs an H200 over twice what a byte read does.
#pragma once

#include "gpu/moe/sum.h"
#include "hopper/moe/work_order.h"

namespace tenon::hopper {

class ResidentSum {
 public:
  /// The columns of a band, or 0 where a launch of its own is quicker: if all of y fits L2, if not even two
  /// tiles' width of it does, if tiles are so long that their weights push it out, or if they are so few that
  /// all sums would come last.
  static int band_of(const MoeProblem& problem, const ops::DeviceInfo& device) {
    const int64_t resident = int64_t{76'000} * device.sms;  // A fifth of L2, which also has the next band
    const ops::Choices& choices = problem.choices;
    const int64_t band =
        resident / (int64_t{Layer::y_bytes(problem)} * choices.pairs()) / kSumWidth * kSumWidth;
    const int64_t tiles = int64_t{smaller(choices.local_experts, choices.pairs())} *
                          ceil_div(problem.hidden(), TiledGemm::kBlockN);
    const bool pays = band < problem.hidden() && problem.w2.row_bytes <= 768 && tiles > sum_lag(device);
    const bool sums_its_type = problem.dtype == DType::BF16 || problem.weight_dtype == DType::F16;
    return sums_its_type && pays ? static_cast<int>(band) : 0;
  }

  ResidentSum(const MoeProblem& problem, const Layer& layer)
      : aligned_out_(has_aligned_out(problem)),
        whole_lines_(layer.y.aligned(Layer::y_bytes(problem), kLineBytes / Layer::y_bytes(problem))) {}

  /// For warp `warp` of `warps`, which share the work. T is the weights' type, and 8-bit ones mean a bf16
  /// layer.
  template <class T>
  TENON_DEVICE void run(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                        const WorkTile<T>& work, int warp, int warps) const {
    using Out = std::conditional_t<std::is_same_v<T, F16>, F16, Bf16>;
    using Y = Summand<Out>;
    const int end = smaller(work.first_column + layer.band, gemm.columns);
    const int parts = ceil_div(end - work.first_column, kSumWidth);
    const int turns = uniform(smaller(work.rows, problem.choices.live() - work.first_token) * parts);
    TENON_NO_UNROLL
    for (int turn = warp; turn < turns; turn += warps) {
      const int token = work.first_token + turn / parts, first = work.first_column + turn % parts * kSumWidth;
      sum_choices<Out, kSumWidth / (8 * kWave)>(problem, gemm.out, token, first, end, aligned_out_,
                                                [&](int pair) { return layer.kept[pair]; });
      wave_sync();
      discard<Y>(gemm.out, token, problem.choices.top_k, first, end);
      wave_sync();
    }
  }

 private:
  static constexpr int kLineBytes = 128;

  template <class Y>
  TENON_DEVICE void discard(const ops::Rows& y, int token, int top_k, int first, int end) const {
    constexpr int kLine = kLineBytes / sizeof(Y), kLines = kSumWidth / kLine;
    const int column = first + lane() % kLines * kLine;
    TENON_NO_UNROLL
    for (int j = lane() / kLines; j < top_k && column < end && whole_lines_; j += kWave / kLines)
      discard_line(y.row<Y>(token * top_k + j) + column);
  }

  bool aligned_out_, whole_lines_;
};

}  // namespace tenon::hopper
