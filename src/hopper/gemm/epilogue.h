// The epilogue of Hopper's prefill GEMM: each warp stores its own 16 rows through smem.
#pragma once

#include "gpu/common/elements.h"
#include "hopper/common/box.h"
#include "ops/gemm/problem.h"

namespace tenon::hopper {

/// Stores 16-bit results, and does not wait for the stores. All SMs finish their tiles at once, so smem is
/// slow to drain. The warp keeps the columns that do not fit there in registers, and defers their stores to
/// the next tile's mainloop.
template <int kFrags, int kOutBoxes>
class Epilogue {
 public:
  /// `map` describes the output if its rows are aligned, and is otherwise null.
  TENON_DEVICE Epilogue(const ops::LinearProblem& problem, const TensorMap* map, Box<16> (&boxes)[kOutBoxes])
      : problem_(problem), map_(map), boxes_(boxes) {}

  TENON_DEVICE void convert(const Fragment (&results)[kFrags]) {
    problem_.out_dtype == DType::BF16 ? pack<Bf16>(results) : pack<F16>(results);
  }

  TENON_DEVICE void store(int first_m, int first_n) {
    first_m_ = first_m;
    first_n_ = first_n;
    store_frags<0, kAtOnce>();
    deferred_ = kFrags > kAtOnce;
  }

  TENON_DEVICE void store_deferred() {
    if constexpr (kFrags > kAtOnce) {
      if (deferred_) store_frags<kAtOnce, kFrags>();
      deferred_ = false;
    }
  }

 private:
  static constexpr int kAtOnce = smaller(kFrags, 8 * kOutBoxes);
  static_assert(kFrags <= 2 * kAtOnce);

  template <class Out>
  TENON_DEVICE void pack(const Fragment (&results)[kFrags]) {
    TENON_UNROLL
    for (int t = 0; t < kFrags; t += 2) packed_[t / 2] = pack_fragments<Out>(results[t], results[t + 1]);
  }

  /// The lane's two columns of a fragment, in row lane_row() + 8 * i.
  TENON_DEVICE uint32_t pair(int frag, int i) const { return packed_[frag / 2].word[frag % 2 * 2 + i]; }

  template <int kFirst, int kEnd>
  TENON_DEVICE void store_frags() {
    if (lane() == 0) tma_store_wait();
    wave_sync();
    map_ != nullptr ? store_tma<kFirst, kEnd>() : store_unaligned<kFirst, kEnd>();
  }

  /// By stmatrix and TMA store, in boxes of 64 columns. If the width is no multiple of 64, the last two
  /// overlap.
  template <int kFirst, int kEnd>
  TENON_DEVICE void store_tma() {
    constexpr int kBoxes = ceil_div(kEnd - kFirst, 8);
    const auto first_frag = [](int box) { return smaller(kFirst + 8 * box, kEnd - 8); };
    TENON_UNROLL
    for (int i = 0; i < 4 * kBoxes; ++i)
      stmatrix_16x16(boxes_[i / 4], i % 4, packed_[first_frag(i / 4) / 2 + i % 4]);
    fence_proxy_async();
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kBoxes; ++i) {
      if (lane() == 0) tma_store(&boxes_[i], *map_, {first_n_ + 8 * first_frag(i), first_m_});
    }
  }

  /// For rows that start anywhere. A row is laid in shared memory from its first aligned column, its head,
  /// so that it leaves in chunks of 16 bytes. The columns before the head wrap round into the last chunk.
  /// Narrow stores are slow in L2, so only that chunk, and one that the output ends in, take them.
  template <int kFirst, int kEnd>
  TENON_DEVICE void store_unaligned() {
    const auto chunk = [&](int row, int c) -> Pack& { return boxes_[(c - kFirst) / 8].chunk(row, c % 8); };
    const auto elements = [&](int row, int c) { return reinterpret_cast<std::uint16_t*>(&chunk(row, c)); };
    const int own_head = head_of(target(lane_row()));
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int column = 2 * lane_quad() + e % 2;
      TENON_UNROLL
      for (int c = kFirst; c < kEnd; ++c) {
        const uint32_t near = pair(c, e / 2);
        const uint32_t far = pair((c + 1) % kFrags, e / 2);
        elements(lane_row() + e / 2 * 8, c)[(column - own_head) & 7] =
            static_cast<std::uint16_t>((column < own_head ? far : near) >> (e % 2 * 16));
      }
    }
    wave_sync();

    constexpr int kPlain = smaller(kEnd, kFrags - 1);  // The end of the chunks that do not wrap
    const int columns = problem_.n - first_n_;
    const auto has = [&](int row, int column) { return first_m_ + row < problem_.m && column < columns; };
    // Every lane reads, so that the reads need no branch and are all in flight together.
    each_row<kEnd - kFirst <= 16 ? 16 : 32>([&](int row, int head, int place) {
      const int c = smaller(kFirst + place, kPlain - 1);
      const Pack results = chunk(row, c);
      if (kFirst + place < kPlain && has(row, head + 8 * c + 7))
        reinterpret_cast<Pack*>(target(row) + head)[c] = results;
    });
    if constexpr (kEnd == kFrags) {
      each_row<8>([&](int row, int head, int e) {
        const int column = head + e < 8 ? 8 * kPlain + head + e : head + e - 8;
        const std::uint16_t result = elements(row, kPlain)[e];
        if (has(row, column)) target(row)[column] = result;
      });
    }
    if (columns >= 8 * kFrags) return;
    each_row<8>([&](int row, int head, int e) {
      const int c = (columns - head) / 8;
      const int column = head + 8 * c + e;
      if (c >= kFirst && c < kPlain && has(row, column)) target(row)[column] = elements(row, c)[e];
    });
  }

  TENON_DEVICE std::uint16_t* target(int row) const {
    return problem_.out.row<std::uint16_t>(first_m_ + row) + first_n_;
  }
  /// Rows eight apart have the same.
  static TENON_DEVICE int head_of(const std::uint16_t* row) {
    return static_cast<int>((0 - reinterpret_cast<std::uintptr_t>(row)) / 2 % 8);
  }

  /// kLanes lanes take a row of the output, and each calls visit(row, head, its place among them).
  template <int kLanes, class Visit>
  TENON_DEVICE void each_row(Visit visit) const {
    TENON_UNROLL
    for (int first = 0; first < 8; first += kWave / kLanes) {
      const int row = first + lane() / kLanes;
      const int head = head_of(target(row));
      visit(row, head, lane() % kLanes);
      visit(row + 8, head, lane() % kLanes);
    }
  }

  const ops::LinearProblem& problem_;
  const TensorMap* const map_;
  Box<16> (&boxes_)[kOutBoxes];
  int first_m_ = 0, first_n_ = 0;
  bool deferred_ = false;
  Pack packed_[kFrags / 2];
};

/// For an fp32 output: 32 columns at a time pass through shared memory, and leave row by row.
template <int kFrags>
TENON_DEVICE void epilogue_fp32(const ops::LinearProblem& problem, const Fragment (&acc)[kFrags],
                                Box<16>& box, int first_m, int first_n) {
  auto& rows = reinterpret_cast<float (&)[16][32]>(box);
  TENON_UNROLL
  for (int first = 0; first < kFrags; first += 4) {
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < 2 * smaller(4, kFrags - first); ++i) {
      const int row = lane_row() + i % 2 * 8;
      const float* pair = acc[first + i / 2].v[i % 2];
      *reinterpret_cast<FloatPair*>(&rows[row][(i / 2 ^ row % 4) * 8 + 2 * lane_quad()]) = {pair[0], pair[1]};
    }
    wave_sync();
    const int n = first_n + 8 * first + lane();
    if (lane() >= 8 * (kFrags - first) || n >= problem.n) continue;
    float* target = problem.out.row<float>(first_m) + n;
    TENON_UNROLL
    for (int row = 0; row < 16; ++row, target += problem.out.outer_stride) {
      const float value = rows[row][lane() ^ row % 4 * 8];
      if (row < problem.m - first_m) *target = value;
    }
  }
}

}  // namespace tenon::hopper
