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
#include "gpu/kernels.h"
#include "gpu/quantize_row.h"

namespace tenon::gpu {
namespace {

constexpr int kMaxThreads = 1024;

template <class T, RowSource kSource, bool kKeep>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_kernel(const QuantizeProblem p, const QuantizeSchedule schedule) {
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
    tensor_amax_kernel(const QuantizeProblem p, const QuantizeSchedule schedule) {
  __shared__ float partials[kWave];
  await_inputs();
  const int64_t threads = schedule.teams.threads;
  const float amax = schedule.teams.max(
      packs_amax<T>(p, block_index() * threads + thread_index(), kAmaxParts * threads, schedule.aligned),
      partials);
  if (thread_index() == 0) schedule.amax_parts[block_index()] = amax;
}

template <class T, RowSource kSource>
void launch_quantize(const QuantizeProblem& p, const ops::Launch& where) {
  const int wanted = larger(ceil_div(p.width, 8 * kKeptPacks), p.target.group / 8);
  const QuantizeSchedule schedule{Teams(smaller(wanted, kMaxThreads)), is_aligned(p),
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
             QuantizeSchedule{Teams(threads), is_aligned(p), static_cast<float*>(where.workspace)});
    }
    launch_quantize<T, RowSource::Plain>(p, where);
  });
}

}  // namespace tenon::gpu
