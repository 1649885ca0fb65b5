// The fused linear layers as two steps, for core/fused.h.
#pragma once

#include "core/cost.h"
#include "ops/gemm/problem.h"
#include "ops/quant/problem.h"

namespace tenon::ops {

/// In microseconds: a launch between two others, and its passes over memory.
inline double row_step_time(double bytes, const DeviceInfo& device) {
  return device.vendor == Vendor::Cpu ? 0 : 1.5 + memory_time(bytes, device);
}

inline Rows from_row(const Rows& rows, int first, DType type) {
  return {static_cast<char*>(rows.data) + rows.offset(first) * size_of(type), rows.outer_stride, 0};
}

struct ProductThenActivation {
  static constexpr bool kMinorFirst = false;
  const GatedLinearProblem& whole;

  int rows() const { return whole.m; }
  int64_t row_bytes() const { return int64_t{ceil_div(whole.n, 8)} * 16; }
  double minor_time(const DeviceInfo& device) const { return row_step_time(3.0 * whole.m * whole.n, device); }

  LinearProblem main(void* between, int first, int count) const {
    LinearProblem p = static_cast<const LinearProblem&>(whole);
    p.m = count;
    p.x = from_row(p.x, first, p.dtype);
    p.out = {between, row_bytes() / 2, 0};
    return p;
  }
  ActivationProblem minor(void* between, int first, int count) const {
    ActivationProblem p = whole.activation;
    p.dtype = whole.dtype;
    p.rows = count;
    p.width = whole.n / 2;
    p.x = {between, row_bytes() / 2, 0};
    p.out = from_row(whole.out, first, p.dtype);
    return p;
  }
};

/// A slice's scales follow its codes.
struct QuantizeThenProduct {
  static constexpr bool kMinorFirst = true;
  const QuantizingLinearProblem& whole;

  int rows() const { return whole.m; }
  int64_t row_bytes() const { return int64_t{groups()} * (kScaleBlock + 4); }
  double minor_time(const DeviceInfo& device) const { return row_step_time(3.0 * whole.m * whole.k, device); }

  LinearProblem main(void* between, int first, int count) const {
    LinearProblem p = static_cast<const LinearProblem&>(whole);
    p.m = count;
    p.x = codes(between);
    p.x_scale = {scales(between, count), groups(), 1};
    p.out = from_row(p.out, first, p.out_dtype);
    return p;
  }
  QuantizeProblem minor(void* between, int first, int count) const {
    QuantizeProblem p;
    p.dtype = whole.x_dtype;
    p.rows = count;
    p.width = whole.k;
    p.x = from_row(whole.x, first, p.dtype);
    p.target = {whole.dtype, codes(between), scales(between, count), groups(), 1, kScaleBlock};
    return p;
  }

 private:
  int groups() const { return ceil_div(whole.k, kScaleBlock); }
  Rows codes(void* between) const { return {between, int64_t{groups()} * kScaleBlock, 0}; }
  float* scales(void* between, int count) const {
    return between != nullptr ? reinterpret_cast<float*>(codes(between).row<char>(count)) : nullptr;
  }
};

}  // namespace tenon::ops
