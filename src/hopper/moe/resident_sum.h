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
  static int band_of(const MoeProblem& problem) {
    constexpr int64_t kResidentBytes = 10'000'000;  // Of an L2 of 50 MB, which also has the next band
    const ops::Choices& choices = problem.choices;
    const int64_t band = kResidentBytes / (int64_t{2} * choices.pairs()) / kSumWidth * kSumWidth;
    const int64_t tiles = int64_t{smaller(choices.local_experts, choices.pairs())} *
                          ceil_div(problem.hidden(), TiledGemm::kBlockN);
    const bool pays = band < problem.hidden() && problem.w2.row_bytes <= 768 && tiles > kSumLag;
    return problem.dtype == DType::BF16 && pays ? static_cast<int>(band) : 0;
  }

  ResidentSum(const MoeProblem& problem, const Layer& layer)
      : aligned_out_(has_aligned_out(problem)), whole_lines_(layer.y.aligned(2, kLine)) {}

  /// For warp `warp` of `warps`, which share the work.
  template <class T>
  TENON_DEVICE void run(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                        const WorkTile<T>& work, int warp, int warps) const {
    const int end = smaller(work.first_column + layer.band, gemm.columns);
    const int parts = ceil_div(end - work.first_column, kSumWidth);
    const int turns = uniform(smaller(work.rows, problem.choices.live() - work.first_token) * parts);
    TENON_NO_UNROLL
    for (int turn = warp; turn < turns; turn += warps) {
      const int token = work.first_token + turn / parts, first = work.first_column + turn % parts * kSumWidth;
      if (first + 8 * lane() < end) {
        sum_choices<Bf16, kUsualChoices, kSumWidth / (8 * kWave)>(problem, gemm.out, token,
                                                                  first + 8 * lane(), end, aligned_out_,
                                                                  [&](int pair) { return layer.kept[pair]; });
      }
      wave_sync();
      discard(gemm.out, token, problem.choices.top_k, first, end);
      wave_sync();
    }
  }

 private:
  static constexpr int kLine = 64;  ///< In elements

  TENON_DEVICE void discard(const ops::Rows& y, int token, int top_k, int first, int end) const {
    constexpr int kLines = kSumWidth / kLine;
    const int column = first + lane() % kLines * kLine;
    TENON_NO_UNROLL
    for (int j = lane() / kLines; j < top_k && column < end && whole_lines_; j += kWave / kLines)
      discard_line(y.row<Bf16>(token * top_k + j) + column);
  }

  bool aligned_out_, whole_lines_;
};

}  // namespace tenon::hopper
