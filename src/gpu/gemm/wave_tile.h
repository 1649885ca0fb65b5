// A wave's share of a tile: its sums, and the products that add to them from planes in shared memory.
#pragma once

#include "gpu/arch/hints.h"
#include "gpu/common/elements.h"
#include "gpu/gemm/block_scales.h"

namespace tenon::gpu {

/// A wave's sums, of operands of type T. A lane has eight adjacent columns in each group of 32.
template <class T, class Shape>
struct WaveSums {
  static constexpr int kRowTiles = Shape::kWaveHeight / 16;
  static constexpr int kColumnTiles = Shape::kWaveWidth / kLaneRows;
  static constexpr int kGroupTiles = 32 / kLaneRows;
  static constexpr int kGroups = Shape::kWaveWidth / 32;

  Tile tiles[kRowTiles][kColumnTiles] = {};

  /// Calls visit(row, sums) for each of the lane's rows, counted in the block's tile; sums[g] are those of
  /// group g. This uses the sums up: they move through the first tile, so that `visit` is compiled only once
  /// for it.
  template <class Visit>
  TENON_DEVICE void drain(int rows, Visit visit) {
    const int begin = uniform(Shape::wave_row());
    const int end = smaller(rows, begin + Shape::kWaveHeight);
    TENON_NO_UNROLL
    for (int first = begin; first < end; first += 16) {
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) {
        Floats sums[kGroups];
        TENON_UNROLL
        for (int e = 0; e < 8 * kGroups; ++e)
          sums[e / 8].v[e % 8] = tiles[0][e / kLaneColumns].v[i][e % kLaneColumns];
        const int row = first + i * kLaneRows + lane_row();
        if (row < rows) visit(row, sums);
      }
      TENON_UNROLL
      for (int t = 0; t < (kRowTiles - 1) * kColumnTiles; ++t)
        tiles[t / kColumnTiles][t % kColumnTiles] = tiles[t / kColumnTiles + 1][t % kColumnTiles];
    }
  }
};

/// Adds kSteps steps to all of a wave's sums. The operands of the side with fewer tiles are kept in
/// registers, while the other side's pass by.
template <class T, class Shape, class Scales>
class Sweep {
 public:
  using Sums = WaveSums<T, Shape>;
  /// mma_fp8 takes two steps at once.
  static constexpr int kSteps = std::is_same_v<T, Fp8> ? Shape::kPassSteps : 1;

  TENON_DEVICE Sweep(Sums& sums, const Scales::Staged& scales) : sums_(sums), scales_(scales) {}

  TENON_DEVICE void begin(const Plane<Shape::kHeight>* x, const Plane<Shape::kWidth>* weight) {
    x_ = x;
    weight_ = weight;
    if (kEarly == 1) read(!kKeepsRows, 0);
    TENON_UNROLL
    for (int tile = 0; tile < kKept; ++tile) read(kKeepsRows, tile);
  }

  /// Takes one of kParts equal parts of the products.
  template <int kParts>
  TENON_DEVICE void run(int part) {
    constexpr int kCount = kKept * kPassing / kParts;
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int product = part * kCount + i;
      if (product % kKept == 0) {
        keep_order();
        if (product / kKept + kEarly < kPassing) read(!kKeepsRows, product / kKept + kEarly);
        keep_order();
      }
      if constexpr (kScaled) {  // A product is scaled and added while the matrix core works on the next.
        unscaled_[product % 2] = {};
        multiply(unscaled_[product % 2], product);
        keep_order();
        if (i > 0) add_scaled(product - 1);
        if (i + 1 == kCount) add_scaled(product);
      } else {
        multiply(sums_.tiles[row_tile(product)][column_tile(product)], product);
      }
    }
    keep_order();  // gfx950's fp8 products would otherwise drift into the next pass, and spill.
    TENON_UNROLL
    for (int product = part * kCount; kSteps == 2 && product < (part + 1) * kCount; ++product)
      compute_now(sums_.tiles[row_tile(product)][column_tile(product)].v[0][0]);
  }

 private:
  static constexpr bool kScaled = !std::is_same_v<Scales, NoBlockScales>;
  static constexpr bool kKeepsRows = Sums::kRowTiles < Sums::kColumnTiles;
  static constexpr int kKept = smaller(Sums::kRowTiles, Sums::kColumnTiles);
  static constexpr int kPassing = larger(Sums::kRowTiles, Sums::kColumnTiles);

  /// How many tiles early a passing one is read. The largest scaled sweep has no registers for that.
  static constexpr int kEarly = kScaled && kSteps == 2 && kPassing > 4 ? 0 : 1;

  static TENON_DEVICE int row_tile(int product) { return kKeepsRows ? product % kKept : product / kKept; }
  static TENON_DEVICE int column_tile(int product) { return kKeepsRows ? product / kKept : product % kKept; }

  TENON_DEVICE void read(bool of_rows, int tile) { of_rows ? read_rows(tile) : read_columns(tile); }

  TENON_DEVICE void read_rows(int tile) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int first = 16 * tile + i * kLaneRows;
      TENON_UNROLL
      for (int s = 0; s < kSteps; ++s) rows_[tile][s][i] = x_[s][row_slot_ + 4 * first];
      if constexpr (kScaled) row_scales_[tile][i] = scales_.of_row(first);
    }
  }

  TENON_DEVICE void read_columns(int tile) {
    TENON_UNROLL
    for (int s = 0; s < kSteps; ++s) columns_[tile][s] = weight_[s][column_slot_ + 4 * tile * kLaneRows];
  }

  TENON_DEVICE void multiply(Tile& tile, int product) const {
    if constexpr (kSteps == 2) {
      mma_fp8(tile, rows_[row_tile(product)], columns_[column_tile(product)]);
    } else {
      mma<T>(tile, rows_[row_tile(product)][0], columns_[column_tile(product)][0]);
    }
  }

  TENON_DEVICE void add_scaled(int product) {
    const int r = row_tile(product);
    const int c = column_tile(product);
    TENON_UNROLL
    for (int e = 0; e < kRowsPerLane * kLaneColumns; ++e) {
      const int i = e / kLaneColumns;
      float& sum = sums_.tiles[r][c].v[i][e % kLaneColumns];
      sum += unscaled_[product % 2].v[i][e % kLaneColumns] *
             (row_scales_[r][i] * scales_.groups[c / Sums::kGroupTiles]);
      compute_now(sum);
    }
  }

  Sums& sums_;
  const Scales::Staged scales_;
  const int row_slot_ = 4 * Shape::wave_row() + plane_slot(lane_row(), lane_quad());
  const int column_slot_ = 4 * Shape::wave_column() + plane_slot(lane_row(), lane_quad());
  const Plane<Shape::kHeight>* x_ = nullptr;
  const Plane<Shape::kWidth>* weight_ = nullptr;
  Pack rows_[Sums::kRowTiles][kSteps][kRowsPerLane];
  Pack columns_[Sums::kColumnTiles][kSteps];
  float row_scales_[Sums::kRowTiles][kRowsPerLane];
  Tile unscaled_[2];
};

}  // namespace tenon::gpu
