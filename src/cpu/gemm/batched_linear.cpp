// out[b, m, n] = (sum over k of Q(x[b, m, k]) * weight[b, n, k] + bias[b, n]) / out_scale, where Q quantises
// a group of a row and gives what the codes stand for. The weight is fp8 or fp4; or 16-bit, and then Q does
// nothing. Inputs have any strides.
//
// An item is a few tokens times a block of weight rows, of one batch. It walks along K in pieces, widening
// both operands to fp32 on the stack: the tokens once, and then a vector's worth of rows at a time.
#include "core/kernel.h"
#include "cpu/common/amax.h"
#include "cpu/common/fp4.h"
#include "cpu/common/parallel.h"
#include "ops/gemm/problem.h"

namespace tenon::cpu {
namespace {

using ops::BatchedLinearProblem;
using ops::Strided3;

constexpr int kTokens = 16;
constexpr int kRows = 256;
constexpr int kPiece = 256;

/// Where `count` elements from (batch, row, column) on lie side by side: in the tensor, or else in `spare`.
const void* adjacent(const Strided3& tensor, int bytes, int batch, int row, int column, int count,
                     void* spare) {
  const char* first = static_cast<const char*>(tensor.data) + tensor.offset(batch, row, column) * bytes;
  if (tensor.column_stride == 1) return first;
  const auto gather = [&]<class T>(T) {
    for (int i = 0; i < count; ++i) {
      std::memcpy(static_cast<T*>(spare) + i, first + i * tensor.column_stride * bytes, sizeof(T));
    }
  };
  bytes == 1 ? gather(uint8_t{}) : bytes == 2 ? gather(uint16_t{}) : gather(uint32_t{});
  return spare;
}

/// As read_row, for at most kPiece elements.
void read_strided(float* target, const Strided3& tensor, DType type, int batch, int row, int column,
                  int count) {
  uint32_t spare[kPiece];
  read_row(target, adjacent(tensor, size_of(type), batch, row, column, count, spare), type, count);
}

template <class Code>
class BatchProduct {
  static constexpr bool kFp4 = std::is_same_v<Code, E2m1x2>;
  static constexpr bool kQuantises = !std::is_same_v<Code, float>;

 public:
  BatchProduct(const BatchedLinearProblem& p, int batch, int first_token, int first_row)
      : p_(p),
        batch_(batch),
        first_token_(first_token),
        first_row_(first_row),
        tokens_(smaller(kTokens, p.m - first_token)),
        rows_(smaller(kRows, p.n - first_row)) {}

  void run() {
    std::memset(sums_, 0, tokens_ * sizeof(sums_[0]));
    for (int column = 0; column < p_.k; column += kPiece) {
      const int count = smaller(kPiece, p_.k - column);
      for (int t = 0; t < tokens_; ++t) widen_token(t, column, count);
      for (int r = 0; r < rows_; r += kLanes) {
        // Past the last row, the last is read again.
        for (int lane = 0; lane < kLanes; ++lane) {
          widen_weights(weights_[lane], first_row_ + smaller(r + lane, rows_ - 1), column, count);
        }
        for (int t = 0; t < tokens_; ++t) multiply(t, r, count);
      }
    }
    write();
  }

 private:
  ops::Scale group_scale(int t, int first_column) const {
    const int end = smaller(first_column + p_.group, p_.k);
    alignas(kCacheLine) float values[kPiece];
    Amax amax;
    for (int column = first_column; column < end; column += kPiece) {
      const int count = smaller(kPiece, end - column);
      read_strided(values, p_.x, p_.dtype, batch_, first_token_ + t, column, count);
      amax.add(values, count);
    }
    return ops::scale_for(amax.value(), p_.weight_dtype, kFp4 ? ScaleRule::Even : ScaleRule::Exact);
  }

  void widen_token(int t, int column, int count) {
    read_strided(x_[t], p_.x, p_.dtype, batch_, first_token_ + t, column, count);
    for (int i = 0; kQuantises && i < count; i += kLanes) {
      if (i % kFp4Group == 0 && (column + i) % p_.group == 0) scales_[t] = group_scale(t, column + i);
      const Floats scaled = load(x_[t] + i) * scales_[t].inverse;
      if constexpr (kFp4) {
        store(x_[t] + i, from_e2m1(to_e2m1(scaled)) * scales_[t].value);
      } else if constexpr (kQuantises) {
        store(x_[t] + i, rounded<Code>(scaled) * scales_[t].value);
      }
    }
  }

  /// fp8's one scale is left for the end.
  void widen_weights(float* target, int row, int column, int count) const {
    if constexpr (kFp4) {
      uint8_t spare[kPiece / 2];
      const auto* codes =
          static_cast<const uint8_t*>(adjacent(p_.weight, 1, batch_, row, column / 2, count / 2, spare));
      const auto* scales = static_cast<const uint8_t*>(p_.weight_scale.data);
      using Packed = std::conditional_t<kLanes == 16, std::uint64_t, uint32_t>;
      for (int i = 0; i < count; i += kLanes) {
        const std::uint64_t packed = load_bytes<Packed>(codes + i / 2, smaller(kLanes, count - i) / 2);
        const Bits words = lane_indices() < 8 ? Bits{} + static_cast<uint32_t>(packed)
                                              : Bits{} + static_cast<uint32_t>(packed >> 32);
        const float scale =
            ops::from_e8m0(scales[p_.weight_scale.offset(batch_, row, (column + i) / kFp4Group)]);
        store(target + i, from_e2m1(words >> as<Bits>((lane_indices() & 7) * 4)) * scale);
      }
    } else {
      read_strided(target, p_.weight, p_.weight_dtype, batch_, row, column, count);
    }
  }

  void multiply(int t, int r, int count) {
    Floats sums[kLanes] = {};
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = load(x_[t] + i);
      TENON_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] = fma(x, load(weights_[lane] + i), sums[lane]);
    }
    store(sums_[t] + r, load(sums_[t] + r) + sum_each(sums));
  }

  void write() {
    static_assert(kRows <= kPiece);
    alignas(kCacheLine) float bias[kRows] = {};
    if (p_.bias.data) read_strided(bias, p_.bias, p_.bias_dtype, batch_, 0, first_row_, rows_);
    const float weight_scale = kFp4 || !kQuantises ? 1 : *static_cast<const float*>(p_.weight_scale.data);
    const float out_scale = p_.out_scale ? *p_.out_scale : 1;
    for (int t = 0; t < tokens_; ++t) {
      for (int r = 0; r < rows_; r += kLanes) {
        store(sums_[t] + r, (load(sums_[t] + r) * weight_scale + load(bias + r)) / out_scale);
      }
      void* out = element(p_.out.data, p_.out_dtype, p_.out.offset(batch_, first_token_ + t) + first_row_);
      write_row(out, p_.out_dtype, sums_[t], rows_);
    }
  }

  alignas(kCacheLine) float x_[kTokens][kPiece];
  alignas(kCacheLine) float weights_[kLanes][kPiece];
  alignas(kCacheLine) float sums_[kTokens][kRows];
  ops::Scale scales_[kTokens];  ///< Of the group that each token is in
  const BatchedLinearProblem& p_;
  const int batch_, first_token_, first_row_, tokens_, rows_;
};

void run_batched_linear(const BatchedLinearProblem& p, const ops::Launch& /*launch*/) {
  const int64_t groups = ceil_div(p.m, kTokens), blocks = ceil_div(p.n, kRows);
  const auto run = [&]<class Code>(Code) {
    parallel_for(p.batch * blocks * groups, int64_t{smaller(kRows, p.n)} * p.k, [&](int64_t item) {
      BatchProduct<Code>(p, static_cast<int>(item / groups / blocks),
                         static_cast<int>(item % groups) * kTokens,
                         static_cast<int>(item / groups % blocks) * kRows)
          .run();
    });
  };
  if (p.weight_dtype == p.dtype) return run(float{});
  p.weight_dtype == DType::E2M1X2 ? run(E2m1x2{}) : with_fp8_type(p.weight_dtype, run);
}

const ops::Entry<ops::BatchedLinearProblem> kEntry({.name = "cpu.batched_linear",
                                                    .launch = run_batched_linear});

}  // namespace
}  // namespace tenon::cpu
