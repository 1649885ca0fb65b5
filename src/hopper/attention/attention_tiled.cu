// Attention for sequences of many rows, where the tensor cores bound the time: prompts, chunks and new turns.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit or fp8 elements, packed or in pages of any size. Smem holds two stages each of K
// and V in 16 bits, and up to two of Q (tiled_smem.h). fp8 lands in a buffer of its own and is widened from
// there, once for all the rows of a tile. K becomes fp16, so Q moves to fp16 too, each row scaled by a power
// of two.
//
// The kernel is warp-specialised, with one persistent block on each SM. A tile is 64 packed query rows for
// each consumer warpgroup, and gpu/attention/tile_scheduler.h orders the tiles and splits their keys.
// Producer warps load them (tiled_producer.h). The consumers play ping-pong at the tensor cores: in its turn,
// a warpgroup issues QK of the next KV tile and PV of the last, then runs the online softmax under the
// others' wgmmas. The next KV tile may belong to the next work, so the tensor cores do not idle between
// those.
#include <numeric>

#include "hopper/attention/stream_smem.h"
#include "hopper/attention/tiled_consumer.h"
#include "hopper/attention/tiled_producer.h"
#include "ops/attention/plan.h"

namespace tenon::hopper {
namespace {

template <class Shape>
constexpr int kThreads = Shape::kWarpgroups * kWarpgroup + Shape::kProducerWarps * kWave;

template <class Shape>
__global__ void __launch_bounds__(kThreads<Shape>, 1)
    attention_tiled_kernel(const __grid_constant__ TiledParams params) {
  using Smem = TiledSmem<Shape>;
  auto& smem = dynamic_smem<Smem>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_tensormap(params.k);
    prefetch_tensormap(params.v);
    smem.init(params.problem.kv);
  }
  __syncthreads();
  grid_dependency_wait();

  if (warp < Smem::kConsumerWarps) {
    if constexpr (Shape::kWarpgroups > 1) setmaxnreg_inc<Shape::kConsumerRegisters>();
    return TiledConsumer<Shape>(params, smem, warp).run();
  }
  const int role = warp - Smem::kConsumerWarps;
  if constexpr (Shape::kWideningGroup) {
    if (role >= 4) {
      setmaxnreg_dec<Shape::kWideningRegisters>();
      return widen_tiles(params.problem, smem, role - 4);
    }
  }
  if constexpr (Shape::kWarpgroups > 1) setmaxnreg_dec<Shape::kProducerRegisters>();
  if (role == 0) return schedule(params, smem);
  if constexpr (Shape::kQueryWarps > 1) {
    widen_tiles(params.problem, smem, role - 1);
  } else {
    if (role == 1) load_k(params, smem);
    if (role == 2) load_v(params, smem);
    if (role == 3) load_queries(params.problem, smem);
  }
}

/// Without the tensor maps. The tickets are the last counter.
TiledParams params_of(const AttentionProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;
  constexpr int kWidth = 256;
  const auto step = static_cast<float>(config.block_n);
  TileParams schedule{
      .max_splits = config.splits,
      .slices = ceil_div(problem.kv.v.head_size, kWidth),
      .width = kWidth,
      .key_alignment = problem.paged ? std::gcd(problem.kv.page.value, config.block_n & -config.block_n) : 1,
      .dies = 1,
      .overhead = 0.75F * step,  // As measured on an H200
      .join = 2 * step};
  const Partials partials(problem, launch, config.block_m / 64 * schedule.slots(*launch.device), 64, kWidth);
  return {{},
          {},
          problem,
          schedule,
          partials,
          SmShare(*launch.device),
          launch.counters.empty() ? nullptr : &launch.counters.back()};
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  TiledParams params = params_of(problem, launch);
  const ops::Cache& kv = problem.kv;
  const int per_word = 2 / size_of(kv.dtype);
  const auto side_map = [&](const ops::CacheSide& side) {
    return tensor_map(side.data, {{{side.head_size / per_word, 1, kBoxWidth},
                                   {kv.page.value, side.token_stride / per_word,
                                    problem.paged ? params.schedule.key_alignment : launch.config.block_n},
                                   {kv.heads, side.head_stride / per_word},
                                   {kv.blocks, side.block_stride / per_word}}});
  };
  params.k = side_map(kv.k);
  params.v = side_map(kv.v);
  with_shape<TiledShape>(problem, [&]<class Shape>(Shape /*tag*/) {
    launch_kernel(attention_tiled_kernel<Shape>,
                  {launch.device->sms, kThreads<Shape>, sizeof(TiledSmem<Shape>)}, launch, params);
  });
}

ops::Scratch scratch(const AttentionProblem& problem, const ops::Launch& launch) {
  ops::Scratch own = params_of(problem, launch).partials.scratch();
  ++own.counters;
  return own;
}

ops::Need needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  return problem.max_keys == 0 ? "at least one key" : ops::needs_rows(problem, 16, true);
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
  with_shape<TiledShape>(problem, [&]<class Shape>(Shape /*tag*/) {
    config.block_m = Shape::kBlockM;
    config.block_n = Shape::kBlockN;
  });
  TileParams::derive(device, config);
}

double cost(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/, const Config& /*config*/) {
  return 0.95 * ops::passes(problem, 128);
}

/// The most that the streaming kernel takes in one tile
int stream_rows(const AttentionProblem& problem) {
  int rows = 0;
  with_head_sizes<512>(
      problem.kv, 0, [&]<int kDimQk, int kDimV>() { rows = StreamShape<F16, F16, kDimQk, kDimV>::kBlockM; });
  return rows;
}

ops::Need mixed_needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  const ops::Need mix = ops::needs_mix(problem, stream_rows(problem));
  return mix != nullptr ? mix : needs(problem, device);
}

double mixed_cost(const AttentionProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  return 0.9 * cost(problem, device, config);
}

/// They run side by side (sm_share.h).
std::vector<ops::Part<AttentionProblem>> parts(const AttentionProblem& problem,
                                               const ops::DeviceInfo& /*device*/) {
  auto [few, many] = ops::divided(problem, stream_rows(problem));
  few.other_min_queries = many.min_queries;
  few.other_max_queries = many.max_queries;
  many.other_min_queries = few.min_queries;
  many.other_max_queries = few.max_queries;
  return {{many, "hopper.attention_tiled"}, {few, "hopper.attention_stream"}};
}

constexpr Config kConfigs[] = {{.stages = 2, .splits = ops::kAnySplits}};
const ops::Entry<AttentionProblem> kEntry({.name = "hopper.attention_tiled",
                                           .configs = kConfigs,
                                           .needs = needs,
                                           .derive = derive,
                                           .cost = cost,
                                           .scratch = scratch,
                                           .launch = launch_attention});
const ops::Entry<AttentionProblem> kMixedEntry(
    {.name = "hopper.attention_mixed", .needs = mixed_needs, .cost = mixed_cost, .parts = parts});

}  // namespace
}  // namespace tenon::hopper
