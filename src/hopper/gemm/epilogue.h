// The epilogue of Hopper's dense GEMM: each warp stores its own 16 rows through boxes of smem.
#pragma once

#include "gpu/common/elements.h"
#include "hopper/common/box.h"
#include "ops/gemm/problem.h"

namespace tenon::hopper {

/// An `aligned` 16-bit output, for TMA stores of 16 x 64. If a tile is no whole number of boxes, `inner` has
/// the tiles as an axis, so that TMA cuts a box at its tile's edge. `whole` serves the last tile of a row.
struct OutputMaps {
  TensorMap whole{}, inner{};
  int inner_tiles = 0;
  ops::Divisor width;
  bool aligned;

  static bool is_aligned(const ops::LinearProblem& problem) {
    return problem.out_dtype != DType::F32 && problem.n % 8 == 0 && problem.out.aligned(2);
  }

  OutputMaps(const ops::LinearProblem& problem, int block_n) : width(block_n), aligned(is_aligned(problem)) {
    if (!aligned) return;
    whole = matrix_map(problem.out, problem.m, problem.n, 16);
    if (block_n % kBoxWidth != 0) inner_tiles = (problem.n - 1) / block_n;
    if (inner_tiles == 0) return;
    inner = tensor_map(
        problem.out.data,
        {{{block_n, 1, kBoxWidth}, {problem.m, problem.out.outer_stride, 16}, {inner_tiles, block_n, 1}}});
  }

  /// For one thread: box number `index` of the tile that starts at (first_m, first_n).
  TENON_DEVICE void store(const Box<16>& box, int first_m, int first_n, int index) const {
    const int tile = width.divide(first_n);
    const bool cut = tile < inner_tiles;
    tma_store(&box, cut ? inner : whole, {(cut ? 0 : first_n) + index * kBoxWidth, first_m, cut ? tile : 0});
  }
};

template <class Out, int kFrags>
TENON_DEVICE void pack_results(Pack (&packed)[kFrags / 2], const Fragment (&results)[kFrags]) {
  TENON_UNROLL
  for (int t = 0; t < kFrags; t += 2) packed[t / 2] = pack_fragments<Out>(results[t], results[t + 1]);
}

/// Stores up to kFrags of results, and does not wait for TMA's stores. All SMs finish their tiles at once, so
/// smem is slow to drain. If kDefers, a warp has only two boxes: it keeps the columns past them in registers,
/// and defers their stores to the next tile's mainloop.
template <int kFrags, bool kDefers>
class Epilogue {
 public:
  /// Of one warp, for tiles of that width.
  static constexpr int boxes(int width) { return kDefers ? 2 : larger(ceil_div(width, kBoxWidth), 2); }

  /// `boxes` are the warp's.
  TENON_DEVICE Epilogue(const ops::LinearProblem& problem, const OutputMaps& maps, Box<16>* boxes)
      : problem_(problem), maps_(maps), boxes_(boxes) {}

  TENON_DEVICE void store(Fragment (&results)[kFrags], int first_m, int first_n, int width) {
    first_m_ = first_m;
    first_n_ = first_n;
    columns_ = smaller(width, problem_.n - first_n);
    // On every path, or the last tile's results would hold registers until here.
    problem_.out_dtype == DType::BF16 ? pack_results<Bf16>(packed_, results)
                                      : pack_results<F16>(packed_, results);
    if (maps_.aligned) {
      store_by_tma<0, kAtOnce>();
      deferred_ = columns_ > kAtOnce * kBoxWidth;
    } else if (problem_.out_dtype == DType::F32) {
      store_by_lanes<2>([&](int box, Box<16>& target) { stage_floats(&results[4 * box], target); });
    } else {
      store_by_lanes<1>([&](int box, Box<16>& target) { stage(box, target); });
      // Or they would hold registers through that, for a next tile that may not overwrite them all.
      clear(results);
    }
  }

  TENON_DEVICE void store_deferred() {
    if constexpr (kBoxes > kAtOnce) {
      if (deferred_) store_by_tma<kAtOnce, kBoxes>();
      deferred_ = false;
    }
  }

  /// Before the block ends.
  TENON_DEVICE void finish() {
    store_deferred();
    if (lane() == 0) tma_store_wait();
  }

 private:
  static constexpr int kBoxes = kFrags / 8;
  static constexpr int kAtOnce = kDefers ? 2 : kBoxes;

  TENON_DEVICE void stage(int box, Box<16>& target) const {
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) stmatrix_16x16(target, i, packed_[4 * box + i]);
  }
  static TENON_DEVICE void stage_floats(const Fragment* results, Box<16>& box) {
    TENON_UNROLL
    for (int i = 0; i < 8; ++i) {
      Pack& chunk = box.chunk(lane_row() + i % 2 * 8, i / 2 * 2 + lane_quad() / 2);
      reinterpret_cast<FloatPair*>(&chunk)[lane_quad() % 2] = {results[i / 2].v[i % 2][0],
                                                               results[i / 2].v[i % 2][1]};
    }
  }

  template <int kFirst, int kEnd>
  TENON_DEVICE void store_by_tma() {
    if (lane() == 0) tma_store_wait();
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kEnd - kFirst; ++i) {
      if ((kFirst + i) * kBoxWidth < columns_) stage(kFirst + i, boxes_[i]);
    }
    fence_proxy_async();
    wave_sync();
    if (lane() > 0) return;
    TENON_UNROLL
    for (int box = kFirst; box < kEnd; ++box) {
      if (box * kBoxWidth >= columns_) break;
      maps_.store(boxes_[box - kFirst], first_m_, first_n_, box);
    }
  }

  /// For rows that start anywhere, of results that are kWords 16-bit words each. Boxes of 64 words are staged
  /// in two by turns. Eight lanes take a row, and store the aligned chunks that end in the box. Narrow stores
  /// are slow in L2, so only the words before a row's first chunk and after its last take them.
  template <int kWords, class Stage>
  TENON_DEVICE void store_by_lanes(Stage stage_box) {
    const int words = kWords * columns_;
    const int place = lane() % 8;
    auto* const first_row = static_cast<std::uint16_t*>(problem_.out.data) +
                            kWords * (problem_.out.offset(first_m_ + lane() / 8) + first_n_);
    // Every lane reads, so that the reads need no branch and are in flight together.
    const auto each_row = [&](auto visit) {
      TENON_UNROLL
      for (int first = 0; first < 16; first += 4) {
        std::uint16_t* const target = first_row + kWords * first * problem_.out.outer_stride;
        const int row = first + lane() / 8;
        visit(row, target, static_cast<int>(reinterpret_cast<std::uintptr_t>(target) / 2 % 8),
              first_m_ + row < problem_.m);
      }
    };
    const auto chunk = [&](int row, uint32_t word) -> const Pack& {
      return boxes_[word / kBoxWidth % 2].chunk(row, word / 8 % 8);
    };
    const auto store_words_near = [&](bool end) {
      each_row([&](int row, std::uint16_t* target, int lag, bool live) {
        const int word = (end ? (words + lag) / 8 * 8 : 0) - lag + place;
        const std::uint16_t value = reinterpret_cast<const std::uint16_t*>(&chunk(row, word))[word & 7];
        if (live && word >= 0 && word < words && (end || lag > 0)) target[word] = value;
      });
    };
    TENON_NO_UNROLL
    for (int box = 0; box * kBoxWidth < words; ++box) {
      wave_sync();
      stage_one<kWords * kBoxes - 1>(box, stage_box);
      wave_sync();
      each_row([&](int row, std::uint16_t* target, int lag, bool live) {
        const int start = box * kBoxWidth + 8 * place - lag;
        const Pack results = cut(chunk(row, start), chunk(row, start + 8), start & 7);
        if (live && start >= 0 && start + 8 <= words) *reinterpret_cast<Pack*>(target + start) = results;
      });
      if (box == 0) store_words_near(false);
    }
    if (words > 0) store_words_near(true);
  }

  /// Registers can only be named by constants.
  template <int kLast, class Stage>
  TENON_DEVICE void stage_one(int box, Stage stage_box) const {
    if constexpr (kLast > 0) {
      if (box < kLast) return stage_one<kLast - 1>(box, stage_box);
    }
    stage_box(kLast, boxes_[kLast % 2]);
  }

  /// The eight words from `skip` on.
  static TENON_DEVICE Pack cut(const Pack& low, const Pack& high, int skip) {
    uint32_t pairs[8];
    TENON_UNROLL
    for (int i = 0; i < 8; ++i) pairs[i] = i < 4 ? low.word[i % 4] : high.word[i % 4];
    TENON_UNROLL
    for (int i = 0; i < 6; ++i) pairs[i] = (skip & 4) != 0 ? pairs[i + 2] : pairs[i];
    TENON_UNROLL
    for (int i = 0; i < 5; ++i) pairs[i] = (skip & 2) != 0 ? pairs[i + 1] : pairs[i];
    Pack chunk;
    TENON_UNROLL
    for (int i = 0; i < 4; ++i)
      chunk.word[i] =
          static_cast<uint32_t>((std::uint64_t{pairs[i + 1]} << 32 | pairs[i]) >> (skip % 2 * 16));
    return chunk;
  }

  const ops::LinearProblem& problem_;
  const OutputMaps& maps_;
  Box<16>* const boxes_;
  int first_m_ = 0, first_n_ = 0, columns_ = 0;
  bool deferred_ = false;
  Pack packed_[kFrags / 2];
};

}  // namespace tenon::hopper
