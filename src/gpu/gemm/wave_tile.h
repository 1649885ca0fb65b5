// The warp tile: a wave's accumulators, and the mmas that add to them from planes in smem.
#pragma once

#include "gpu/common/elements.h"
#include "gpu/gemm/block_scales.h"

namespace tenon::gpu {

/// For operands of type T. A lane has eight adjacent columns in each group of 32.
template <class T, class Shape>
struct Accumulators {
  static constexpr int kRowFrags = Shape::kWaveM / 16;
  static constexpr int kColumnFrags = Shape::kWaveN / kLaneRows;
  static constexpr int kGroupFrags = 32 / kLaneRows;
  static constexpr int kGroups = Shape::kWaveN / 32;

  Fragment frags[kRowFrags][kColumnFrags] = {};

  /// Calls visit(row, acc) for each of the lane's rows, counted in the block's tile; acc[g] are those of
  /// group g. This uses them up: they move through the first row of fragments, so that `visit` is compiled
  /// only once for it.
  template <class Visit>
  TENON_DEVICE void drain(int rows, Visit visit) {
    const int begin = uniform(Shape::wave_row());
    const int end = smaller(rows, begin + Shape::kWaveM);
    TENON_NO_UNROLL
    for (int first = begin; first < end; first += 16) {
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) {
        Floats acc[kGroups];
        TENON_UNROLL
        for (int e = 0; e < 8 * kGroups; ++e)
          acc[e / 8].v[e % 8] = frags[0][e / kLaneColumns].v[i][e % kLaneColumns];
        const int row = first + i * kLaneRows + lane_row();
        if (row < rows) visit(row, acc);
      }
      TENON_UNROLL
      for (int t = 0; t < (kRowFrags - 1) * kColumnFrags; ++t)
        frags[t / kColumnFrags][t % kColumnFrags] = frags[t / kColumnFrags + 1][t % kColumnFrags];
    }
  }
};

/// Adds kSteps steps to all of a wave's accumulators. The operands of the side with fewer fragments are kept
/// in registers, while the other side's pass by.
template <class T, class Shape, class Scales>
class WaveMma {
 public:
  using Acc = Accumulators<T, Shape>;
  /// mma_fp8 takes two steps at once.
  static constexpr int kSteps = std::is_same_v<T, Fp8> ? Shape::kPassSteps : 1;

  TENON_DEVICE WaveMma(Acc& acc, const Scales::Staged& scales) : acc_(acc), scales_(scales) {}

  TENON_DEVICE void begin(const Plane<Shape::kBlockM>* x, const Plane<Shape::kBlockN>* weight) {
    x_ = x;
    weight_ = weight;
    if (kEarly == 1) read(!kKeepsRows, 0);
    TENON_UNROLL
    for (int frag = 0; frag < kKept; ++frag) read(kKeepsRows, frag);
  }

  /// Takes one of kParts equal parts of the mmas.
  template <int kParts>
  TENON_DEVICE void run(int part) {
    constexpr int kCount = kKept * kPassing / kParts;
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int index = part * kCount + i;
      if (index % kKept == 0) {
        sched_barrier();
        if (index / kKept + kEarly < kPassing) read(!kKeepsRows, index / kKept + kEarly);
        sched_barrier();
      }
      if constexpr (kScaled) {  // One mma is promoted while the matrix core works on the next.
        partial_[index % 2] = {};
        multiply(partial_[index % 2], index);
        sched_barrier();
        if (i > 0) promote(index - 1);
        if (i + 1 == kCount) promote(index);
      } else {
        multiply(acc_.frags[row_frag(index)][column_frag(index)], index);
      }
    }
    sched_barrier();  // gfx950's fp8 MFMAs would otherwise drift into the next pass, and spill.
    TENON_UNROLL
    for (int index = part * kCount; kSteps == 2 && index < (part + 1) * kCount; ++index)
      fence_operand(acc_.frags[row_frag(index)][column_frag(index)].v[0][0]);
  }

 private:
  static constexpr bool kScaled = !std::is_same_v<Scales, NoBlockScales>;
  static constexpr bool kKeepsRows = Acc::kRowFrags < Acc::kColumnFrags;
  static constexpr int kKept = smaller(Acc::kRowFrags, Acc::kColumnFrags);
  static constexpr int kPassing = larger(Acc::kRowFrags, Acc::kColumnFrags);

  /// How many fragments early a passing one is read. The largest scaled warp tile has no registers for that.
  static constexpr int kEarly = kScaled && kSteps == 2 && kPassing > 4 ? 0 : 1;

  static TENON_DEVICE int row_frag(int index) { return kKeepsRows ? index % kKept : index / kKept; }
  static TENON_DEVICE int column_frag(int index) { return kKeepsRows ? index / kKept : index % kKept; }

  TENON_DEVICE void read(bool of_rows, int frag) { of_rows ? read_rows(frag) : read_columns(frag); }

  TENON_DEVICE void read_rows(int frag) {
    TENON_UNROLL
    for (int s = 0; s < kSteps; ++s) read_x(rows_[frag][s], rows_from(x_[s], Shape::wave_row() + 16 * frag));
    if constexpr (kScaled) {
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) row_scales_[frag][i] = scales_.of_row(16 * frag + i * kLaneRows);
    }
  }

  TENON_DEVICE void read_columns(int frag) {
    TENON_UNROLL
    for (int s = 0; s < kSteps; ++s)
      columns_[frag][s] = read_y(rows_from(weight_[s], Shape::wave_column() + frag * kLaneRows));
  }

  /// `first` is a multiple of 8, which the swizzle repeats after.
  static TENON_DEVICE auto rows_from(const Pack* plane, int first) {
    return [=](int row, int chunk) { return plane + 4 * first + plane_slot(row, chunk); };
  }

  TENON_DEVICE void multiply(Fragment& frag, int index) const {
    if constexpr (kSteps == 2) {
      mma_fp8_promoted(frag, rows_[row_frag(index)], columns_[column_frag(index)]);
    } else {
      mma<T>(frag, rows_[row_frag(index)][0], columns_[column_frag(index)][0]);
    }
  }

  TENON_DEVICE void promote(int index) {
    const int r = row_frag(index);
    const int c = column_frag(index);
    TENON_UNROLL
    for (int e = 0; e < kRowsPerLane * kLaneColumns; ++e) {
      const int i = e / kLaneColumns;
      float& sum = acc_.frags[r][c].v[i][e % kLaneColumns];
      sum += partial_[index % 2].v[i][e % kLaneColumns] *
             (row_scales_[r][i] * scales_.groups[c / Acc::kGroupFrags]);
      fence_operand(sum);
    }
  }

  Acc& acc_;
  const Scales::Staged scales_;
  const Plane<Shape::kBlockM>* x_ = nullptr;
  const Plane<Shape::kBlockN>* weight_ = nullptr;
  Pack rows_[Acc::kRowFrags][kSteps][kRowsPerLane];
  Pack columns_[Acc::kColumnFrags][kSteps];
  float row_scales_[Acc::kRowFrags][kRowsPerLane];
  Fragment partial_[2];
};

}  // namespace tenon::gpu
