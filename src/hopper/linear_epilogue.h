// The end of a tile of Hopper's prefill product: its scales and bias, and the two ways out to memory.
#pragma once

#include "gpu/linear_output.h"
#include "hopper/box.h"

namespace tenon::hopper {

/// What turns a tile's sums into results. It is loaded while the tile is being multiplied.
template <class T, int kHeight, int kWidth>
struct TileScales {
  alignas(16) Column<T> columns[kWidth];
  float rows[kHeight];

  static TENON_DEVICE bool needed(const ops::LinearProblem& p) {
    return p.bias != nullptr || (sizeof(T) == 1 && !p.block_scales);
  }

  TENON_DEVICE void load(const ops::LinearProblem& p, int first_m, int first_n, int thread, int threads) {
    for (int c = thread; c < kWidth; c += threads) columns[c] = Column<T>(p, first_n + c);
    for (int r = thread; r < kHeight; r += threads) rows[r] = row_scale<T>(p, first_m + r);
  }

  TENON_DEVICE void apply(Tile (&sums)[kWidth / 8], int warp) const {
    const float own[2] = {rows[16 * warp + lane_row()], rows[16 * warp + 8 + lane_row()]};
    each_sum(sums, [&](float& sum, int i, int t, int j) {
      sum = columns[8 * t + 2 * lane_quad() + j].result(sum, own[i]);
    });
  }
};

/// Sends a warp's 16 rows off by TMA, in boxes of 64 columns; if the width is no multiple of 64, the last two
/// overlap. The whole GPU finishes its tiles at once, so a box is slow to drain. Rather than wait for one,
/// the warp keeps the columns that do not fit in registers, and sends them from within the next tile's loop.
template <int kTiles, int kOutBoxes>
class Sender {
 public:
  TENON_DEVICE Sender(const TensorMap& out, Box<16> (&boxes)[kOutBoxes]) : out_(out), boxes_(boxes) {}

  TENON_DEVICE void take(const Tile (&results)[kTiles], bool bf16) {
    bf16 ? pack<Bf16>(results) : pack<F16>(results);
  }

  TENON_DEVICE void send(int first_m, int first_n) {
    corner_ = {first_n, first_m};
    send_boxes<0, kOutBoxes>();
    keeps_some_ = kBoxes > kOutBoxes;
  }

  TENON_DEVICE void send_kept() {
    if (keeps_some_) send_boxes<kOutBoxes, kBoxes>();
    keeps_some_ = false;
  }

 private:
  static constexpr int kBoxes = ceil_div(kTiles, 8);
  static_assert(kBoxes >= kOutBoxes && kBoxes <= 2 * kOutBoxes);

  static TENON_DEVICE int first_tile(int box) { return smaller(8 * box, kTiles - 8); }

  template <class Out>
  TENON_DEVICE void pack(const Tile (&results)[kTiles]) {
    TENON_UNROLL
    for (int i = 0; i < 4 * kBoxes; ++i) {
      const int tile = first_tile(i / 4) + i % 4 * 2;
      packed_[i / 4][i % 4] = pack_tiles<Out>(results[tile], results[tile + 1]);
    }
  }

  template <int kFirst, int kEnd>
  TENON_DEVICE void send_boxes() {
    if (lane() == 0) await_stores();
    wave_sync();
    TENON_UNROLL
    for (int i = 4 * kFirst; i < 4 * kEnd; ++i)
      store_tiles(boxes_[i / 4 - kFirst], i % 4, packed_[i / 4][i % 4]);
    fence_async_reads();
    wave_sync();
    TENON_UNROLL
    for (int i = kFirst; i < kEnd; ++i) {
      if (lane() == 0) store_box(&boxes_[i - kFirst], out_, {corner_.x + 8 * first_tile(i), corner_.y});
    }
  }

  const TensorMap& out_;
  Box<16> (&boxes_)[kOutBoxes];
  Corner corner_;
  bool keeps_some_ = false;
  Pack packed_[kBoxes][4];
};

/// For an output that TMA cannot write: 32 columns at a time pass through shared memory, and leave row by
/// row.
template <int kTiles>
TENON_DEVICE void write_rows(const ops::LinearProblem& p, const Tile (&sums)[kTiles], Box<16>& box,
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
    with_stored_type(p.out_dtype, [&]<class Out>(Out /*tag*/) {
      Out* target = p.out.row<Out>(first_m) + n;
      TENON_UNROLL
      for (int row = 0; row < 16; ++row, target += p.out.outer_stride) {
        const Out value = from_float<Out>(rows[row][lane() ^ row % 4 * 8]);
        if (row < p.m - first_m) *target = value;
      }
    });
  }
}

}  // namespace tenon::hopper
