// The epilogue of Hopper's grouped GEMM: a warp's 16 rows are activated, quantised and scattered.
#pragma once

#include "gpu/activation/activate.h"
#include "gpu/moe/layer.h"
#include "hopper/common/box.h"

namespace tenon::hopper {

/// Rows of bf16 or codes leave through a box of shared memory, 128 bytes of each at a time.
class ScatterEpilogue {
 public:
  /// `pairs` has the warp's `rows` live rows.
  TENON_DEVICE ScatterEpilogue(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                               Box<16>& box, const int* pairs, int rows, int first_column)
      : problem_(problem),
        layer_(layer),
        gemm_(gemm),
        box_(box),
        pairs_(pairs),
        rows_(rows),
        first_column_(first_column) {}

  /// T is the weights' type.
  template <class T, int kFrags>
  TENON_DEVICE void write(const Fragment* results) {
    is_bf16<T>() ? write_bf16<kFrags>(results) : write_floats<kFrags>(results);
  }

  /// The first half of `acc` is gates and the second is ups.
  template <class T>
  TENON_DEVICE void write_h(Fragment (&acc)[32]) {
    auto& h = reinterpret_cast<Fragment(&)[16]>(acc);
    with_activation(problem_.activation, [&](auto f) {
      each_acc(h, [&](float& gate, int i, int t, int j) { gate = f(gate, acc[16 + t].v[i][j]); });
    });
    if constexpr (sizeof(T) == 1) {
      float amax[2] = {};
      is_bf16<T>() ? round<Bf16>(h, amax) : round<F16>(h, amax);
      if (!layer_.has_h()) return write_codes<T>(h, amax);
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (owns_row(i)) layer_.raise_scale(problem_, pairs_[8 * i + lane_row()], first_column_, amax[i]);
      }
    }
    write<T, 16>(h);
  }

 private:
  TENON_DEVICE bool owns_row(int i) const { return lane_quad() == 0 && 8 * i + lane_row() < rows_; }

  template <class T>
  TENON_DEVICE bool is_bf16() const {
    return sizeof(T) == 2 ? std::is_same_v<T, Bf16> : problem_.dtype == DType::BF16;
  }

  template <int kFrags>
  TENON_DEVICE void write_bf16(const Fragment* results) {
    set_targets(2);
    TENON_UNROLL
    for (int first = 0; first < kFrags; first += 8) {
      TENON_UNROLL
      for (int i = 0; i < 4; ++i)
        stmatrix_16x16(box_, i, pack_fragments<Bf16>(results[first + 2 * i], results[first + 2 * i + 1]));
      store_box(16 * first);
    }
  }

  /// The four lanes of a row fill a sector, so these go straight from the registers.
  template <int kFrags>
  TENON_DEVICE void write_floats(const Fragment* results) const {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * i + lane_row();
      if (row >= rows_) continue;
      float* const target = gemm_.out.row<float>(pairs_[row]) + first_column_ + 2 * lane_quad();
      TENON_UNROLL
      for (int t = 0; t < kFrags; ++t) {
        if (first_column_ + 8 * t < gemm_.columns)
          *reinterpret_cast<Words<2>*>(target + 8 * t) =
              __builtin_bit_cast(Words<2>, rounded<F16>(results[t].v[i]));
      }
    }
  }

  /// To the precision of Out, in fp32's range.
  template <class Out>
  static TENON_DEVICE FloatPair rounded(const float (&pair)[2]) {
    if constexpr (std::is_same_v<Out, Bf16>) return unpack_pair<Out>(pack_pair<Out>(pair[0], pair[1]));
    return {ops::to_half_precision(pair[0]), ops::to_half_precision(pair[1])};
  }

  template <class Out>
  TENON_DEVICE void round(Fragment (&h)[16], float (&amax)[2]) const {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      TENON_UNROLL
      for (int t = 0; t < 16; ++t) {
        const FloatPair pair = rounded<Out>(h[t].v[i]);
        h[t].v[i][0] = pair.low;
        h[t].v[i][1] = pair.high;
        if (first_column_ + 8 * t < gemm_.columns)
          amax[i] = larger_magnitude(amax[i], larger_magnitude(fabsf(pair.low), fabsf(pair.high)));
      }
      amax[i] = quad_amax(amax[i]);
    }
  }

  /// The tile is a whole block of scales, unless the scale is static.
  template <class T>
  TENON_DEVICE void write_codes(const Fragment (&h)[16], const float (&amax)[2]) {
    set_targets(1);
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * i + lane_row();
      const float scale = problem_.h_scale != nullptr
                              ? *problem_.h_scale
                              : ops::scale_for(amax[i], problem_.weight_dtype, ScaleRule::Exact).value;
      if (problem_.h_scale == nullptr && owns_row(i)) {
        *const_cast<float*>(layer_.h_scale.address(pairs_[row], first_column_ / ops::kScaleBlock)) = scale;
      }
      if (std::is_same_v<T, I8> && owns_row(i)) layer_.spoil_if_nan(pairs_[row], amax[i]);
      const float inverse = 1 / scale;
      TENON_UNROLL
      for (int t = 0; t < 16; ++t) {
        const float low = h[t].v[i][0] * inverse;
        const float high = h[t].v[i][1] * inverse;
        const uint32_t codes = narrow_pair<T>(low, high);
        reinterpret_cast<std::uint16_t*>(&box_.chunk(row, t / 2))[t % 2 * 4 + lane_quad()] =
            static_cast<std::uint16_t>(codes);
      }
    }
    store_box(0);
  }

  /// Eight lanes take a row.
  TENON_DEVICE void set_targets(int element_bytes) {
    bytes_left_ = (gemm_.columns - first_column_) * element_bytes - lane() % 8 * 16;
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t offset = gemm_.out.offset(pairs_[smaller(4 * i + lane() / 8, rows_ - 1)]) + first_column_;
      targets_[i] = static_cast<char*>(gemm_.out.data) + offset * element_bytes + lane() % 8 * 16;
    }
  }

  TENON_DEVICE void store_box(int first_byte) {
    wave_sync();
    Pack chunks[4];
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) chunks[i] = box_.chunk(4 * i + lane() / 8, lane() % 8);
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (4 * i + lane() / 8 < rows_ && first_byte < bytes_left_)
        *reinterpret_cast<Pack*>(targets_[i] + first_byte) = chunks[i];
    }
    wave_sync();
  }

  const MoeProblem& problem_;
  const Layer& layer_;
  const GroupedGemm& gemm_;
  Box<16>& box_;
  const int* pairs_;
  const int rows_, first_column_;
  int bytes_left_ = 0;
  char* targets_[4];
};

}  // namespace tenon::hopper
