// The merge of attention results over disjoint sets of keys:
//   lse = ln sum of exp(lse[i]);  out = sum of exp(lse[i] - lse) * part[i]
// A part whose LSE is infinite is empty, and its row is not read.
#pragma once

#include "cpu/common/convert.h"

namespace tenon::cpu {

/// One row of a merge. Parts are added in order, in fp32.
struct RowMerge {
  void* out = nullptr;
  DType out_dtype = DType::Other, dtype = DType::Other;
  int size = 0, parts = 0;
  float out_scale = 1;

  /// lse_of(i) and row_of(i) describe part i. Returns the LSE of the whole.
  template <class LseOf, class RowOf>
  float run(const LseOf& lse_of, const RowOf& row_of) const {
    const auto each_part = [&](const auto& body) {
      for (int part = 0; part < parts; ++part) {
        const float lse = lse_of(part);
        if (__builtin_isinf(lse) == 0) body(part, lse);
      }
    };
    float peak = -kInfinity, sum = 0;
    each_part([&](int, float lse) { peak = larger(peak, lse); });
    each_part([&](int, float lse) { sum += __builtin_expf(lse - peak); });

    constexpr int kPiece = 512;
    for (int64_t first = 0; first < size; first += kPiece) {
      const int count = static_cast<int>(smaller<int64_t>(kPiece, size - first));
      alignas(kCacheLine) float row[kPiece], total[kPiece];
      for (int i = 0; i < count; i += kLanes) store(total + i, Floats{});
      each_part([&](int part, float lse) {
        const float weight = __builtin_expf(lse - peak);
        read_row(row, element(row_of(part), dtype, first), dtype, count);
        for (int i = 0; i < count; i += kLanes) store(total + i, load(total + i) + load(row + i) * weight);
      });
      write_row(element(out, out_dtype, first), out_dtype, total, count,
                sum == 0 ? 0 : 1 / (sum * out_scale));
    }
    return peak + __builtin_logf(sum);
  }
};

}  // namespace tenon::cpu
