// The ways by which a warp's 16 rows of Hopper's prefill product leave for memory.
#pragma once

#include "gpu/elements.h"
#include "hopper/box.h"
#include "ops/problem/gemm.h"

namespace tenon::hopper {

/// Sends 16-bit results off, and does not wait for them to arrive. The whole GPU finishes its tiles at once,
/// so shared memory is slow to drain. The warp keeps the columns that do not fit there in registers, and
/// sends them from within the next tile's loop.
template <int kTiles, int kOutBoxes>
class Sender {
 public:
  /// `map` describes the output if its rows are aligned, and is otherwise null.
  TENON_DEVICE Sender(const ops::LinearProblem& p, const TensorMap* map, Box<16> (&boxes)[kOutBoxes])
      : p_(p), map_(map), boxes_(boxes) {}

  TENON_DEVICE void take(const Tile (&results)[kTiles]) {
    p_.out_dtype == DType::BF16 ? pack<Bf16>(results) : pack<F16>(results);
  }

  TENON_DEVICE void send(int first_m, int first_n) {
    first_m_ = first_m;
    first_n_ = first_n;
    send_tiles<0, kAtOnce>();
    keeps_some_ = kTiles > kAtOnce;
  }

  TENON_DEVICE void send_kept() {
    if constexpr (kTiles > kAtOnce) {
      if (keeps_some_) send_tiles<kAtOnce, kTiles>();
      keeps_some_ = false;
    }
  }

 private:
  static constexpr int kAtOnce = smaller(kTiles, 8 * kOutBoxes);
  static_assert(kTiles <= 2 * kAtOnce);

  template <class Out>
  TENON_DEVICE void pack(const Tile (&results)[kTiles]) {
    TENON_UNROLL
    for (int t = 0; t < kTiles; t += 2) packed_[t / 2] = pack_tiles<Out>(results[t], results[t + 1]);
  }

  /// The lane's two columns of a tile, in row lane_row() + 8 * i.
  TENON_DEVICE uint32_t pair(int tile, int i) const { return packed_[tile / 2].word[tile % 2 * 2 + i]; }

  template <int kFirst, int kEnd>
  TENON_DEVICE void send_tiles() {
    await_stores();
    wave_sync();
    map_ != nullptr ? send_boxes<kFirst, kEnd>() : send_rows<kFirst, kEnd>();
  }

  /// In boxes of 64 columns. If the width is no multiple of 64, the last two overlap.
  template <int kFirst, int kEnd>
  TENON_DEVICE void send_boxes() {
    constexpr int kBoxes = ceil_div(kEnd - kFirst, 8);
    const auto first_tile = [](int box) { return smaller(kFirst + 8 * box, kEnd - 8); };
    TENON_UNROLL
    for (int i = 0; i < 4 * kBoxes; ++i)
      store_tiles(boxes_[i / 4], i % 4, packed_[first_tile(i / 4) / 2 + i % 4]);
    fence_async_reads();
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kBoxes; ++i) {
      if (lane() == 0) store_box(&boxes_[i], *map_, {first_n_ + 8 * first_tile(i), first_m_});
    }
  }

  /// For rows that start anywhere. A bulk copy moves only aligned chunks of 16 bytes, so each row is laid in
  /// shared memory from its first aligned column, `head`. That makes one chunk fewer than there are tiles,
  /// and the eight columns left over at the two ends are stored from registers. Rows eight apart have the
  /// same head, and an odd number of chunks keeps the rows on different banks.
  template <int kFirst, int kEnd>
  TENON_DEVICE void send_rows() {
    constexpr int kChunks = kEnd - kFirst - 1;
    auto& staged = reinterpret_cast<std::uint16_t (&)[16][kChunks][8]>(boxes_);
    const int first_n = first_n_ + 8 * kFirst;
    const int row = first_m_ + lane_row();
    std::uint16_t* const targets[2] = {p_.out.row<std::uint16_t>(row) + first_n,
                                       p_.out.row<std::uint16_t>(row + 8) + first_n};
    const auto head = static_cast<int>((0 - reinterpret_cast<std::uintptr_t>(targets[0])) / 2 % 8);
    const int chunks = clamped((p_.n - first_n - head) / 8, 0, kChunks);  // Those within the output
    const auto store_one = [&](int i, int column, std::uint16_t value) {
      if (row + 8 * i < p_.m && column < p_.n - first_n) targets[i][column] = value;
    };
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int i = e / 2;
      const int column = 2 * lane_quad() + e % 2;
      const int place = (column - head) & 7;
      const bool early = column < head;  // Such a column ends the chunk before its tile.
      const auto result = [&](int if_early, int otherwise) {
        const uint32_t near = pair(kFirst + otherwise, i);
        const uint32_t far = pair(kFirst + if_early, i);
        return static_cast<std::uint16_t>((early ? far : near) >> (e % 2 * 16));
      };
      auto& own = staged[lane_row() + 8 * i];
      TENON_UNROLL
      for (int c = 0; c < kChunks; ++c) own[c][place] = result(c + 1, c);
      store_one(i, early ? column : 8 * kChunks + column, result(0, kChunks));
      if (chunks < kChunks) store_one(i, head + 8 * chunks + place, own[chunks][place]);
    }
    fence_async_reads();
    wave_sync();
    const int i = lane_quad();
    if (i < 2 && row + 8 * i < p_.m && chunks > 0)
      store_bytes((i == 0 ? targets[0] : targets[1]) + head, staged[lane_row() + 8 * i], 16 * chunks);
  }

  const ops::LinearProblem& p_;
  const TensorMap* const map_;
  Box<16> (&boxes_)[kOutBoxes];
  int first_m_ = 0, first_n_ = 0;
  bool keeps_some_ = false;
  Pack packed_[kTiles / 2];
};

/// For an fp32 output: 32 columns at a time pass through shared memory, and leave row by row.
template <int kTiles>
TENON_DEVICE void write_floats(const ops::LinearProblem& p, const Tile (&sums)[kTiles], Box<16>& box,
                               int first_m, int first_n) {
  auto& rows = reinterpret_cast<float (&)[16][32]>(box);
  TENON_UNROLL
  for (int first = 0; first < kTiles; first += 4) {
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < 2 * smaller(4, kTiles - first); ++i) {
      const int row = lane_row() + i % 2 * 8;
      const float* pair = sums[first + i / 2].v[i % 2];
      *reinterpret_cast<FloatPair*>(&rows[row][(i / 2 ^ row % 4) * 8 + 2 * lane_quad()]) = {pair[0], pair[1]};
    }
    wave_sync();
    const int n = first_n + 8 * first + lane();
    if (lane() >= 8 * (kTiles - first) || n >= p.n) continue;
    float* target = p.out.row<float>(first_m) + n;
    TENON_UNROLL
    for (int row = 0; row < 16; ++row, target += p.out.outer_stride) {
      const float value = rows[row][lane() ^ row % 4 * 8];
      if (row < p.m - first_m) *target = value;
    }
  }
}

}  // namespace tenon::hopper
