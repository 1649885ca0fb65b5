// The quantisation of one row by a team of threads; quantize.cu describes it.
#pragma once

#include "gpu/activation/activate.h"
#include "gpu/norm/row.h"
#include "ops/quant/problem.h"

namespace tenon::gpu {

using ops::QuantizeProblem;
using ops::QuantTarget;
using ops::RowSource;

inline constexpr int kAmaxParts = 256;

struct QuantizeSchedule {
  Teams teams;
  bool aligned;
  float* amax_parts;
  ops::Divisor group;  ///< The target's, if it has groups
};

/// Stores the first `count` of eight values, which are already divided by their scale.
TENON_DEVICE void store_codes(const QuantTarget& target, int64_t row, int column, const Floats& y, int count,
                              bool aligned) {
  Raw<I8> bytes{};
  if (target.dtype == DType::E2M1X2) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) bytes.word[0] |= static_cast<uint32_t>(ops::to_e2m1(y.v[e])) << (4 * e);
    I8* codes = target.codes.row<I8>(row) + column / 2;
    if (aligned && count > 0) {
      *reinterpret_cast<uint32_t*>(codes) = bytes.word[0];
    } else {
      scatter(codes, bytes, smaller(count / 2, 4));
    }
    return;
  }
  bytes = target.dtype == DType::I8 ? from_floats<I8>(y) : from_floats<Fp8>(y);
  store(target.codes.row<I8>(row) + column, bytes, count, aligned);
}

/// One row of the source: `input` is what a thread keeps of it, and `result` is y. Past the row's end both
/// are 0.
template <class T, RowSource kSource>
struct Source {
  const QuantizeProblem& problem;
  NormRow<T> row;  ///< Also has the index, width and alignment for the other sources
  float norm_scale = 1;

  TENON_DEVICE Floats input(int column) const {
    if constexpr (kSource == RowSource::Norm) {
      return row.sum(row.read(row.problem.x, column), row.read(row.problem.residual, column), column);
    } else if constexpr (kSource == RowSource::Activation) {
      const T* gate = problem.activation.x.row<T>(row.outer);
      return activate(problem.activation, to_floats<T>(row.read(gate, column)),
                      to_floats<T>(row.read(gate + problem.width, column)));
    } else {
      return to_floats<T>(row.read(problem.x, column));
    }
  }

  TENON_DEVICE Raw<T> weight(int column) const {
    return kSource == RowSource::Norm ? row.read(row.problem.weight, column) : Raw<T>{};
  }

  TENON_DEVICE Floats result(const Floats& input, const Raw<T>& weight, int column) const {
    if constexpr (kSource != RowSource::Norm) return input;
    return row.normalised(input, weight, column, 0, norm_scale);
  }
};

/// The scale that a whole row has, or any value if its groups have their own. `amax` is the row's, or 0.
TENON_DEVICE ops::Scale scale_of_row(const QuantTarget& target, const QuantizeSchedule& schedule,
                                     float amax) {
  if (target.static_scale) {
    const float given = *static_cast<const float*>(target.scales);
    return {given, 1 / given, 0};
  }
  if (target.group == kPerTensor) {
    amax = 0;
    TENON_UNROLL
    for (int part = 0; part < kAmaxParts; part += kWave)
      amax = fmaxf(amax, schedule.amax_parts[part + lane()]);
    amax = group_max(amax);
  }
  return ops::scale_for(amax, target.dtype, target.rule);
}

/// Every thread takes part in the reductions, so a row that is not live goes through with a width of 0.
template <class T, RowSource kSource, int kPacks>
TENON_DEVICE void quantize_row(const QuantizeProblem& problem, const NormProblem& norm,
                               const QuantTarget& target, int width, const QuantizeSchedule& schedule,
                               int64_t index) {
  __shared__ float partials[2][kWave];
  const Teams& teams = schedule.teams;
  const bool live = index < (kSource == RowSource::Plain ? problem.live() : problem.rows);
  Source<T, kSource> source{problem, {norm, index, 0, live ? width : 0, kPacks > 0 || schedule.aligned}};
  Floats kept[larger(kPacks, 1)];
  Raw<T> weights[larger(kPacks, 1)];
  TENON_UNROLL
  for (int i = 0; i < kPacks; ++i) weights[i] = source.weight(teams.column(i));
  TENON_UNROLL
  for (int i = 0; i < kPacks; ++i) kept[i] = source.input(teams.column(i));
  // Calls visit(input, weight, column) for each of this thread's packs.
  const auto each_pack = [&](auto visit) {
    if constexpr (kPacks > 0) {
      TENON_UNROLL
      for (int i = 0; i < kPacks; ++i) visit(kept[i], weights[i], teams.column(i));
    } else {
      TENON_NO_UNROLL
      for (int i = 0; 8 * i * teams.size.value < width; ++i)
        visit(source.input(teams.column(i)), source.weight(teams.column(i)), teams.column(i));
    }
  };

  if constexpr (kSource == RowSource::Norm) {
    float squares = 0;
    each_pack([&](const Floats& s, const Raw<T>& /*weight*/, int /*column*/) {
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) squares += s.v[e] * s.v[e];
    });
    source.norm_scale = source.row.scale(teams.sum(squares, partials[0]));
  }
  const bool quantises = target.dtype != DType::Other;
  ops::Scale scale{};
  if (quantises) {
    const bool has_row_scales = kSource == RowSource::Plain && target.row_scales != nullptr;
    float amax = 0;
    if (target.group == kPerToken || has_row_scales) {
      each_pack([&](const Floats& s, const Raw<T>& weight, int column) {
        amax = amax_of(source.result(s, weight, column), amax);
      });
      amax = teams.amax(amax, partials[1]);
    }
    scale = scale_of_row(target, schedule, amax);
    if (has_row_scales && live && teams.column(0) == 0)
      target.row_scales[index] = target.row_scale(scale.value, amax);
    const bool owns_scale = target.group == kPerToken ? live : target.needs_tensor_amax() && index == 0;
    if (owns_scale && teams.column(0) == 0) target.store_scale(index, 0, scale);
  }

  each_pack([&](const Floats& s, const Raw<T>& weight, int column) {
    Floats y = source.result(s, weight, column);
    if constexpr (kSource == RowSource::Norm) {
      source.row.write(norm.residual_out, s, column);
      source.row.write(norm.out, y, column);
    }
    if (!quantises) return;
    const int count = source.row.width - column;
    if (target.group > 0) {
      scale = ops::scale_for(group_amax(amax_of(y), target.group / 8), target.dtype, target.rule);
      if (count > 0 && (column & (target.group - 1)) == 0)
        target.store_scale(index, schedule.group.divide(column), scale);
    }
    y = scaled(y, scale.inverse);
    if (kSource == RowSource::Plain && target.infinity_is_nan() && ops::is_fp8(target.dtype))
      y = infinity_to_nan(y);
    store_codes(target, index, column, y, count, source.row.aligned);
  });
}

/// The largest finite magnitude in every `step`th pack of the live rows of a plain source, from pack `first`.
template <class T>
TENON_DEVICE float packs_amax(const QuantizeProblem& problem, int64_t first, int64_t step, bool aligned) {
  const int packs = ceil_div(problem.width, 8);
  const int64_t end = problem.live() * packs;
  float amax = 0;
  for (int64_t i = first; i < end; i += step) {
    const int column = 8 * static_cast<int>(i % packs);
    const Floats x =
        to_floats<T>(load(problem.x.row<T>(i / packs) + column, problem.width - column, aligned));
    amax = fmaxf(amax, largest_magnitude(infinity_to_nan(x)));
  }
  return amax;
}

inline bool is_aligned(const QuantizeProblem& problem) {
  const int bytes = size_of(problem.dtype);
  return problem.width % 8 == 0 && problem.x.aligned(bytes) && problem.activation.x.aligned(bytes) &&
         problem.target.codes.aligned(1, problem.target.dtype == DType::E2M1X2 ? 4 : 8) &&
         (problem.source != RowSource::Norm || is_aligned(problem.norm)) &&
         (problem.second.width == 0 || is_aligned(problem.second));
}

/// Launches gpu.quantize in its cheapest configuration, as a step of another kernel.
void quantize(const QuantizeProblem& problem, ops::Launch launch);

}  // namespace tenon::gpu
