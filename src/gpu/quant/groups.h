// Quantisation to fp8 in groups of 128, as block-scaled GEMMs take their input.
//
//   scale = max(amax, 1e-10) / the largest code;   codes = x * (1 / scale)
//
// Rows are 16-bit and aligned, in multiples of 16. Eight lanes own a group, with one chunk of codes each.
#pragma once

#include "gpu/common/elements.h"
#include "ops/gemm/problem.h"
#include "ops/quant/problem.h"

namespace tenon::gpu {

inline constexpr int kGroupLanes = ops::kScaleBlock / 16;

struct QuantizedShare {
  Pack codes;
  float scale;
};

/// For a whole wave, each of whose lanes has 16 elements of a group.
template <class T>
TENON_DEVICE QuantizedShare quantize_share(const Pack (&packs)[2], DType type) {
  const Floats low = to_floats<T>(packs[0]), high = to_floats<T>(packs[1]);
  const ops::Scale scale =
      ops::scale_for(group_amax(amax_of(low, amax_of(high)), kGroupLanes), type, ScaleRule::Exact);
  return {chunk_of_codes<Fp8>(low, high, scale.inverse), scale.value};
}

/// A lane's share of a group. The groups of all rows are numbered in order.
template <class T>
class GroupShare {
 public:
  int row = 0, group = 0;

  /// Share `index` of `rows` rows of `width`, which row_of(row) finds. Past the last it is empty.
  template <class Row>
  TENON_DEVICE void load(int index, int rows, int width, ops::Divisor groups, Row row_of) {
    row = groups.divide(index / kGroupLanes);
    group = index / kGroupLanes - row * groups.value;
    left_ = row < rows ? width - column() : 0;
    const T* const source = row_of(row) + column();
    packs_[0] = gpu::load(source, left_, true);
    packs_[1] = gpu::load(source + 8, left_, true);
  }

  TENON_DEVICE int column() const { return group * ops::kScaleBlock + 16 * (lane() % kGroupLanes); }

  /// For a whole wave. Gives codes(chunk) the lane's, if it has any, and scale(value) each group's once.
  template <class Codes, class Scale>
  TENON_DEVICE void quantize(DType type, Codes codes, Scale scale) const {
    const QuantizedShare own = quantize_share<T>(packs_, type);
    if (left_ <= 0) return;
    codes(own.codes);
    if (lane() % kGroupLanes == 0) scale(own.scale);
  }

 private:
  int left_ = 0;
  Pack packs_[2] = {};
};

/// Up to 16 rows in shared memory, of kGroups groups in all.
template <int kGroups>
class QuantizedRows {
 public:
  static int most_rows(int width) { return smaller(kGroups / ceil_div(width, ops::kScaleBlock), kMostRows); }

  /// For all `threads` of a block. A row has `groups` groups.
  template <class T, class Row>
  TENON_DEVICE void fill(DType type, int rows, int width, ops::Divisor groups, int threads, Row row_of) {
    const int shares = rows * groups.value * kGroupLanes;
    const int wave_first = uniform(wave_index()) * kWave;
    TENON_NO_UNROLL
    for (int first = wave_first; first < shares; first += kInFlight * threads) {
      GroupShare<T> own[kInFlight];
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * threads < shares)
          own[i].load(first + i * threads + lane(), rows, width, groups, row_of);
      }
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * threads >= shares) break;
        own[i].quantize(
            type,
            [&](const Pack& chunk) {
              codes_[own[i].row * stride(groups.value) + own[i].column() / 16] = chunk;
            },
            [&](float scale) { scales_[own[i].row * groups.value + own[i].group] = scale; });
      }
    }
    __syncthreads();
  }

  TENON_DEVICE const Fp8* row(int index, int groups) const {
    return reinterpret_cast<const Fp8*>(codes_ + index * stride(groups));
  }
  TENON_DEVICE ops::OperandScales scales(int groups) const { return {scales_, groups, 1}; }

 private:
  static constexpr int kMostRows = 16, kInFlight = 4;

  /// In chunks. Half a line of padding puts the quads of two neighbouring rows on different banks.
  static TENON_DEVICE int stride(int groups) { return groups * kGroupLanes + 4; }

  Pack codes_[kGroups * kGroupLanes + 4 * kMostRows];
  float scales_[kGroups];
};

}  // namespace tenon::gpu
