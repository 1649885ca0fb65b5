// The quantisers, with the RMSNorm or gated activation that may come before them.
//
//   y = x, or rms_norm(x + residual), or f(gate, up);   scale = rule(amax |y|);   codes = y * (1 / scale)
//
// Rows are contiguous and lie at any stride. amax is over a group of a row, the row, or the whole tensor.
//
// A team owns a row (gpu/common/teams.h), and a group's amax is a shuffle among its lanes. Each thread keeps
// kPacks packs in registers, so memory is crossed once; with kPacks = 0, each pass computes y again, and only
// the last writes. A second norm takes further blocks of the same launch. Only the whole tensor's amax needs
// a launch before. Plain rows that become fp8 in groups of 128 need no teams: see groups.h.
#include <algorithm>

#include "core/kernel.h"
#include "gpu/quant/groups.h"
#include "gpu/quant/row.h"

namespace tenon::gpu {
namespace {

constexpr int kMaxThreads = 1024;

template <class T, RowSource kSource, int kPacks>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_kernel(const Release release, const QuantizeProblem problem, const QuantizeSchedule schedule) {
  release_successor(release);
  const int64_t blocks = schedule.teams.blocks(problem.rows);
  const auto run = [&](const NormProblem& norm, const QuantTarget& target, int width, int64_t block) {
    const int64_t index = schedule.teams.row(block);
    if constexpr (kPacks == 1 && kSource == RowSource::Norm)
      NormRow<T>{norm, index, 0, index < problem.rows ? width : 0, true}.prefetch_pack(
          schedule.teams.column(0));
    grid_dependency_wait(problem, schedule);
    quantize_row<T, kSource, kPacks>(problem, norm, target, width, schedule, index);
  };
  if (kSource != RowSource::Norm || block_index() < blocks) {
    run(as_plain(problem.norm), problem.target, problem.width, block_index());
  } else {
    run(as_plain(problem.second), {}, problem.second.width, block_index() - blocks);
  }
}

/// Each of kAmaxParts blocks, one team each, leaves the amax of its share of the live rows.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    tensor_amax_kernel(const Release /*release*/, const QuantizeProblem problem,
                       const QuantizeSchedule schedule) {
  __shared__ float partials[kWave];
  grid_dependency_wait();
  const int64_t threads = schedule.teams.threads;
  const float amax = schedule.teams.amax(packs_amax<T>(problem, block_index() * threads + thread_index(),
                                                       kAmaxParts * threads, schedule.aligned),
                                         partials);
  if (thread_index() == 0) schedule.amax_parts[block_index()] = amax;
}

constexpr int kGroupThreads = 128;
constexpr int kShares = 2;  ///< Of groups, for each thread
constexpr Config kInGroups = keeping(2 * kShares);

template <class T>
__global__ void __launch_bounds__(kGroupThreads)
    quantize_groups_kernel(const Release release, const QuantizeProblem problem, const ops::Divisor groups) {
  release_successor(release);
  const QuantTarget& target = problem.target;
  grid_dependency_wait(problem);
  const auto rows = static_cast<int>(problem.live());
  GroupShare<T> shares[kShares];
  TENON_UNROLL
  for (int i = 0; i < kShares; ++i) {
    shares[i].load((block_number() * kShares + i) * kGroupThreads + thread_index(), rows, problem.width,
                   groups, [&](int row) { return problem.x.row<T>(row); });
  }
  TENON_UNROLL
  for (const GroupShare<T>& own : shares) {
    own.quantize(
        target.dtype,
        [&](const Pack& chunk) {
          *reinterpret_cast<Pack*>(target.codes.row<Fp8>(own.row) + own.column()) = chunk;
        },
        [&](float scale) {
          static_cast<float*>(
              target.scales)[own.row * target.scale_row_stride + own.group * target.scale_group_stride] =
              scale;
        });
  }
}

int64_t group_shares(const QuantizeProblem& problem) {
  return problem.rows * ceil_div(problem.width, ops::kScaleBlock) * kGroupLanes;
}

bool is_in_groups(const QuantizeProblem& problem) {
  const QuantTarget& target = problem.target;
  return problem.source == RowSource::Plain && problem.dtype != DType::F32 && ops::is_fp8(target.dtype) &&
         target.group == ops::kScaleBlock && target.rule == ScaleRule::Exact && problem.width > 0 &&
         problem.width % 16 == 0 && problem.x.aligned(2) && target.codes.aligned(1, 16) &&
         group_shares(problem) <= ops::kMaxLength;
}

void launch_groups(const QuantizeProblem& problem, const ops::Launch& launch) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(quantize_groups_kernel<T>,
                  {ceil_div(group_shares(problem), kShares * kGroupThreads), kGroupThreads}, launch,
                  Release{}, problem, ops::Divisor(ceil_div(problem.width, ops::kScaleBlock)));
  });
}

int team_size(const QuantizeProblem& problem, int packs) {
  return larger(ceil_div(larger(problem.width, problem.second.width), 8 * packs), problem.target.group / 8);
}

void launch_quantize(const QuantizeProblem& problem, const ops::Launch& launch) {
  if (launch.config.block_n == kInGroups.block_n) return launch_groups(problem, launch);
  const auto run = [&](auto* kernel, int64_t blocks, const Teams& teams) {
    const QuantizeSchedule schedule{teams, is_aligned(problem), static_cast<float*>(launch.workspace),
                                    ops::Divisor(larger(problem.target.group, 1))};
    launch_kernel(kernel, {blocks, teams.threads}, launch, Release{}, problem, schedule);
  };
  const int packs = kept_packs(launch.config);
  const Teams teams(smaller(team_size(problem, packs == 1 ? 1 : 2), kMaxThreads));
  const int64_t blocks = teams.blocks(problem.rows) * (problem.second.width > 0 ? 2 : 1);
  with_float_type(problem.dtype, [&]<class T>(T /*tag*/) {
    if (problem.source == RowSource::Plain && problem.target.needs_tensor_amax()) {
      const bool large = problem.rows * problem.width > 8 * kAmaxParts * kMaxThreads;
      run(tensor_amax_kernel<T>, kAmaxParts, Teams(large ? kMaxThreads : 128));
    }
    with_value<0, 1, 2>(packs, [&]<int kPacks>() {
      if constexpr (kPacks != 1 || sizeof(T) == 2) {
        auto* kernel = quantize_kernel<T, RowSource::Plain, kPacks>;
        if (problem.source == RowSource::Norm) kernel = quantize_kernel<T, RowSource::Norm, kPacks>;
        if (problem.source == RowSource::Activation)
          kernel = quantize_kernel<T, RowSource::Activation, kPacks>;
        run(kernel, blocks, teams);
      }
    });
  });
}

double cost(const QuantizeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (config.block_n == kInGroups.block_n) return is_in_groups(problem) ? 0.5 : ops::kUnfit;
  const int packs = kept_packs(config);
  if (packs == 1 && problem.dtype == DType::F32) return ops::kUnfit;
  if (packs > 0 && (team_size(problem, packs) > kMaxThreads || !is_aligned(problem))) return ops::kUnfit;
  return row_cost(packs, problem.rows <= device.sms);
}

ops::Scratch scratch(const QuantizeProblem& problem, const ops::Launch& /*launch*/) {
  return {problem.target.needs_tensor_amax() ? kAmaxParts * sizeof(float) : 0};
}

constexpr Config kConfigs[] = {keeping(1), keeping(2), kInGroups, keeping(0)};
const ops::Entry<QuantizeProblem> kEntry({.name = "gpu.quantize",
                                          .configs = kConfigs,
                                          .cost = cost,
                                          .scratch = scratch,
                                          .launch = launch_quantize});

}  // namespace

void quantize(const QuantizeProblem& problem, ops::Launch launch) {
  launch.config = std::ranges::min(
      kConfigs, {}, [&](const Config& config) { return cost(problem, *launch.device, config); });
  launch_quantize(problem, launch);
}

}  // namespace tenon::gpu
