// The quantisers, with the RMSNorm or gated activation that may come before them.
//
//   y = x, or rms_norm(x + residual), or f(gate, up);   scale = rule(amax |y|);   codes = y * (1 / scale)
//
// Rows are contiguous and lie at any stride. amax is over a group of a row, the row, or the whole tensor.
//
// A team owns a row (teams.h), and a group's amax is a shuffle among its lanes. With kKeep, each thread holds
// two packs in registers and memory is crossed once; otherwise each pass computes y again, and only the last
// writes. A second norm takes further blocks of the same launch. Only the whole tensor's amax needs a launch
// before.
#include "gpu/activate.h"
#include "gpu/kernels.h"
#include "gpu/norm_row.h"

namespace tenon::gpu {
namespace {

using ops::QuantizeProblem;
using ops::QuantTarget;
using ops::RowSource;

constexpr int kMaxThreads = 1024;
constexpr int kKeptPacks = 2;
constexpr int kAmaxParts = 256;

struct Schedule {
  Teams teams;
  bool aligned;
  float* amax_parts;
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
  if (target.dtype == DType::I8) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {
      const float code = __builtin_isnan(y.v[e]) != 0 ? 0 : rintf(clamped(y.v[e], -127.0F, 127.0F));
      bytes.word[e / 4] |= (static_cast<uint32_t>(static_cast<int>(code)) & 0xff) << (e % 4 * 8);
    }
  } else {
    bytes = from_floats<Fp8>(y);
  }
  store(target.codes.row<I8>(row) + column, bytes, count, aligned);
}

/// One row of the source: `input` is what a thread keeps of it, and `result` is y. Past the row's end both
/// are 0.
template <class T, RowSource kSource>
struct Source {
  const QuantizeProblem& p;
  NormRow<T> row;  ///< Also has the index, width and alignment for the other sources
  float norm_scale = 1;

  TENON_DEVICE Floats input(int column) const {
    if constexpr (kSource == RowSource::Norm) {
      return row.sum(row.read(row.p.x, column), row.read(row.p.residual, column), column);
    } else if constexpr (kSource == RowSource::Activation) {
      const T* gate = p.activation.x.row<T>(row.outer);
      return activate(p.activation, to_floats<T>(row.read(gate, column)),
                      to_floats<T>(row.read(gate + p.width, column)));
    } else {
      return to_floats<T>(row.read(p.x, column));
    }
  }

  TENON_DEVICE Floats result(const Floats& input, int column) const {
    if constexpr (kSource != RowSource::Norm) return input;
    return row.normalised(input, row.read(row.p.weight, column), column, 0, norm_scale);
  }
};

/// The scale that a whole row has, or any value if its groups have their own.
template <class RowAmax>
TENON_DEVICE ops::Scale scale_of_row(const QuantTarget& target, const Schedule& schedule, RowAmax row_amax) {
  if (target.static_scale) {
    const float given = *static_cast<const float*>(target.scales);
    return {given, 1 / given, 0};
  }
  float amax = 0;
  if (target.group == kPerTensor) {
    TENON_UNROLL
    for (int part = 0; part < kAmaxParts; part += kWave)
      amax = fmaxf(amax, schedule.amax_parts[part + lane()]);
    amax = group_max(amax);
  } else if (target.group == kPerToken) {
    amax = row_amax();
  }
  return ops::scale_for(amax, target.dtype, target.rule);
}

/// Every thread takes part in the reductions, so a row that is not live goes through with a width of 0.
template <class T, RowSource kSource, bool kKeep>
TENON_DEVICE void quantize_row(const QuantizeProblem& p, const NormProblem& norm, const QuantTarget& target,
                               int width, const Schedule& schedule, int64_t index) {
  __shared__ float partials[2][kWave];
  const Teams& teams = schedule.teams;
  const bool live = index < p.live();
  Source<T, kSource> source{p, {norm, index, 0, live ? width : 0, kKeep || schedule.aligned}};
  Floats kept[kKeptPacks];
  TENON_UNROLL
  for (int i = 0; i < (kKeep ? kKeptPacks : 0); ++i) kept[i] = source.input(teams.column(i));
  const auto each_pack = [&](auto visit) {
    if constexpr (kKeep) {
      TENON_UNROLL
      for (int i = 0; i < kKeptPacks; ++i) visit(kept[i], teams.column(i));
    } else {
      TENON_NO_UNROLL
      for (int i = 0; 8 * i * teams.size.value < width; ++i)
        visit(source.input(teams.column(i)), teams.column(i));
    }
  };

  if constexpr (kSource == RowSource::Norm) {
    float squares = 0;
    each_pack([&](const Floats& s, int /*column*/) {
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) squares += s.v[e] * s.v[e];
    });
    source.norm_scale = source.row.scale(teams.sum(squares, partials[0]));
  }
  const bool quantises = target.dtype != DType::Other;
  ops::Scale scale{};
  if (quantises) {
    scale = scale_of_row(target, schedule, [&] {
      float amax = 0;
      each_pack([&](const Floats& s, int column) {
        amax = fmaxf(amax, largest_magnitude(source.result(s, column)));
      });
      return teams.max(amax, partials[1]);
    });
    const bool owns_scale = target.group == kPerToken ? live : target.needs_tensor_amax() && index == 0;
    if (owns_scale && teams.column(0) == 0) target.store_scale(index, 0, scale);
  }

  each_pack([&](const Floats& s, int column) {
    const Floats y = source.result(s, column);
    if constexpr (kSource == RowSource::Norm) source.row.write(s, y, column);
    if (!quantises) return;
    const int count = source.row.width - column;
    if (target.group > 0) {
      scale = ops::scale_for(group_max(largest_magnitude(y), target.group / 8), target.dtype, target.rule);
      if (count > 0 && (column & (target.group - 1)) == 0)
        target.store_scale(index, column / target.group, scale);
    }
    store_codes(target, index, column, scaled(y, scale.inverse), count, source.row.aligned);
  });
}

template <class T, RowSource kSource, bool kKeep>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_kernel(const QuantizeProblem p, const Schedule schedule) {
  const int64_t blocks = schedule.teams.blocks(p.rows);
  await_inputs();
  if (kSource != RowSource::Norm || block_index() < blocks) {
    quantize_row<T, kSource, kKeep>(p, p.norm, p.target, p.width, schedule,
                                    schedule.teams.row(block_index()));
  } else if constexpr (kSource == RowSource::Norm) {
    quantize_row<T, kSource, false>(p, p.second, {}, p.second.width, schedule,
                                    schedule.teams.row(block_index() - blocks));
  }
}

/// Each of kAmaxParts blocks, one team each, leaves the amax of its share of the live rows.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    tensor_amax_kernel(const QuantizeProblem p, const Schedule schedule) {
  __shared__ float partials[kWave];
  await_inputs();
  const int packs = ceil_div(p.width, 8);
  const int threads = schedule.teams.threads;
  const int64_t end = p.live() * packs;
  float amax = 0;
  for (int64_t i = block_index() * threads + thread_index(); i < end; i += int64_t{kAmaxParts} * threads) {
    const int column = 8 * static_cast<int>(i % packs);
    amax = fmaxf(amax, largest_magnitude(to_floats<T>(
                           load(p.x.row<T>(i / packs) + column, p.width - column, schedule.aligned))));
  }
  amax = schedule.teams.max(amax, partials);
  if (thread_index() == 0) schedule.amax_parts[block_index()] = amax;
}

bool is_aligned(const QuantizeProblem& p) {
  const int bytes = size_of(p.dtype);
  return p.width % 8 == 0 && p.x.aligned(bytes) && p.activation.x.aligned(bytes) &&
         p.target.codes.aligned(1, p.target.dtype == DType::E2M1X2 ? 4 : 8) &&
         (p.source != RowSource::Norm || gpu::is_aligned(p.norm)) &&
         (p.second.width == 0 || gpu::is_aligned(p.second));
}

template <class T, RowSource kSource>
void launch_quantize(const QuantizeProblem& p, const ops::Launch& where) {
  const int wanted = larger(ceil_div(p.width, 8 * kKeptPacks), p.target.group / 8);
  const Schedule schedule{Teams(smaller(wanted, kMaxThreads)), is_aligned(p),
                          static_cast<float*>(where.workspace)};
  const bool keep = schedule.aligned && wanted <= kMaxThreads;
  launch(keep ? quantize_kernel<T, kSource, true> : quantize_kernel<T, kSource, false>,
         {schedule.teams.blocks(p.rows) * (p.second.width > 0 ? 2 : 1), schedule.teams.threads}, where, p,
         schedule);
}

}  // namespace

std::size_t quantize_workspace(const QuantizeProblem& p) {
  return p.target.needs_tensor_amax() ? kAmaxParts * sizeof(float) : 0;
}

void quantize(const QuantizeProblem& p, const ops::Launch& where) {
  with_float_type(p.dtype, [&]<class T>(T /*tag*/) {
    if (p.source == RowSource::Norm) return launch_quantize<T, RowSource::Norm>(p, where);
    if (p.source == RowSource::Activation) return launch_quantize<T, RowSource::Activation>(p, where);
    if (p.target.needs_tensor_amax()) {
      const int threads = p.rows * p.width > 8 * kAmaxParts * kMaxThreads ? kMaxThreads : 128;
      launch(tensor_amax_kernel<T>, {kAmaxParts, threads}, where, p,
             Schedule{Teams(threads), is_aligned(p), static_cast<float*>(where.workspace)});
    }
    launch_quantize<T, RowSource::Plain>(p, where);
  });
}

}  // namespace tenon::gpu
