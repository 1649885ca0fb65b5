// The quantisers, with the RMSNorm or gated activation that may come before them.
//
//   y = x, or rms_norm(x + residual), or f(gate, up);   scale = rule(amax |y|);   codes = y * (1 / scale)
//
// Rows are contiguous and lie at any stride. amax is over a group of a row, the row, or the whole tensor.
//
// A team owns a row (teams.h), and a group's amax is a shuffle among its lanes. Each thread keeps kPacks
// packs in registers, so memory is crossed once; with kPacks = 0, each pass computes y again, and only the
// last writes. A second norm takes further blocks of the same launch. Only the whole tensor's amax needs a
// launch before.
#include "gpu/kernels.h"
#include "gpu/quant/row.h"

namespace tenon::gpu {
namespace {

constexpr int kMaxThreads = 1024;

template <class T, RowSource kSource, int kPacks>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_kernel(const QuantizeProblem p, const QuantizeSchedule schedule) {
  const int64_t blocks = schedule.teams.blocks(p.rows);
  const auto run = [&](const NormProblem& norm, const QuantTarget& target, int width, int64_t block) {
    const int64_t index = schedule.teams.row(block);
    if constexpr (kPacks == 1 && kSource == RowSource::Norm)
      NormRow<T>{norm, index, 0, index < p.rows ? width : 0, true}.prefetch_pack(schedule.teams.column(0));
    await_inputs();
    quantize_row<T, kSource, kPacks>(p, norm, target, width, schedule, index);
  };
  if (kSource != RowSource::Norm || block_index() < blocks) {
    run(as_plain(p.norm), p.target, p.width, block_index());
  } else {
    run(as_plain(p.second), {}, p.second.width, block_index() - blocks);
  }
}

/// Each of kAmaxParts blocks, one team each, leaves the amax of its share of the live rows.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    tensor_amax_kernel(const QuantizeProblem p, const QuantizeSchedule schedule) {
  __shared__ float partials[kWave];
  await_inputs();
  const int64_t threads = schedule.teams.threads;
  const float amax = schedule.teams.amax(
      packs_amax<T>(p, block_index() * threads + thread_index(), kAmaxParts * threads, schedule.aligned),
      partials);
  if (thread_index() == 0) schedule.amax_parts[block_index()] = amax;
}

template <class T, RowSource kSource>
void launch_quantize(const QuantizeProblem& p, const ops::Launch& where) {
  const bool aligned = is_aligned(p);
  const auto threads = [&](int packs) {
    return larger(ceil_div(larger(p.width, p.second.width), 8 * packs), p.target.group / 8);
  };
  const auto start = [&](auto* kernel, int team) {
    const QuantizeSchedule schedule{Teams(team), aligned, static_cast<float*>(where.workspace)};
    launch(kernel, {schedule.teams.blocks(p.rows) * (p.second.width > 0 ? 2 : 1), schedule.teams.threads},
           where, p, schedule);
  };
  if (!aligned || threads(2) > kMaxThreads)
    return start(quantize_kernel<T, kSource, 0>, smaller(threads(2), kMaxThreads));
  // With few rows, latency is all that counts, and the widest team is the quickest.
  if constexpr (sizeof(T) == 2) {
    if (threads(1) <= kMaxThreads && p.rows <= where.device->units)
      return start(quantize_kernel<T, kSource, 1>, threads(1));
  }
  start(quantize_kernel<T, kSource, 2>, threads(2));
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
