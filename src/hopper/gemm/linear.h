// Linear layers on wgmma, from a batch of decodes to prefill. linear.cu and gated_linear.cu have the entries.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem. Both are K-major, and the weight
// is plain or shuffled (loaders.h).
//
// A tile is 64 rows of x (linear_stream) or 128 (linear_tiled), by any multiple of 16 rows of the weight: the
// width that wastes least of the last round of tiles over the SMs (wave quantisation). linear_transposed
// swaps the operands, so that the free width fits an M that is far from a multiple of 128. linear_plan.h
// chooses the tile, and scheduler.h deals them out.
//
// The kernel is warp-specialised. A producer warp loads each operand by TMA and a third the scales, and each
// consumer warpgroup takes 64 rows of operand A (mainloop.h). The consumers run their own epilogues, and
// start the next tile. Smem holds the barriers, the stages, the epilogue's boxes, any split-K partial sums
// and the block scales (linear_layout.h).
//
// The next kernel's blocks can start only as this one's leave, so the prologue is on the critical path. Each
// role works out its addresses before it waits for the kernel before. With a head start the weight's producer
// does not wait at all, and fills the stages meanwhile; without, its first K blocks are prefetched to L2.
#pragma once

#include "hopper/gemm/linear_layout.h"
#include "hopper/gemm/loaders.h"

namespace tenon::hopper::dense {

/// In K blocks: how far one warpgroup falls behind the other at the end of a wide tile, so that each
/// multiplies during the other's epilogue. On an H200 that gains 2% at a short K, and 3 gains no more.
inline constexpr int kStagger = 2;

/// How an operand reaches smem.
struct Feed {
  TileMaps maps;
  bool shared;  ///< The blocks of a pair take turns to multicast a K block.
  bool read_once;
};

struct Params {
  Feed a, b;
  OutputMaps out;
  LinearProblem problem;
  DenseScheduler scheduler;
  SplitK split_k;
  Layout layout;
  int prefetched;  ///< K blocks of the weight that a block brings to L2 before the kernel before this one has
                   ///< ended
  SigmoidGate activation;
  bool staggers;
  bool head_start;  ///< See gpu/arch/head_start.h.
};

/// For one warp, and operand A or B. On an H200, one warp takes 0.17 us to issue a stage's loads of both.
template <class S, bool kOfA>
TENON_DEVICE void produce(const Params& params, typename S::Smem& smem) {
  const DenseScheduler& scheduler = params.scheduler;
  const Layout& layout = params.layout;
  const Feed& feed = kOfA ? params.a : params.b;
  const bool read_once = kOfA == S::kTransposed && feed.read_once;
  const int k_blocks = scheduler.k_blocks();
  PipelineState<kMaxStages> state;
  scheduler.each_tile([&](int first_a, int first_b) {
    TileLoader tile(feed.maps, kOfA ? first_a : first_b, scheduler.first_k_block());
    if (kOfA != S::kTransposed || !params.head_start) grid_dependency_wait();
    const auto each_stage = [&](auto load) {
      TENON_NO_UNROLL
      for (int k_block = 0; k_block < k_blocks; ++k_block, state.advance(layout.stages), tile.advance()) {
        Mbarrier& full = smem.pipeline.acquire(state);
        if (!elect_one()) continue;
        full.arrive_expect_tx(tile.bytes());
        load(k_block, smem.at(state.stage * layout.stage_bytes + (kOfA ? layout.a : layout.b)), full);
      }
    };
    if (!feed.shared)
      return each_stage(
          [&](int /*k_block*/, char* target, Mbarrier& full) { tile.load(target, full, read_once); });
    each_stage([&](int k_block, char* target, Mbarrier& full) {
      if (((k_block ^ block_number()) & 1) == 0)
        tile.multicast(target, full, scheduler.first_writer(), read_once);
    });
  });
}

/// For one thread, while the kernel before this one may still run. The tiles that share rows of the weight
/// take different K blocks of them.
template <class S>
TENON_DEVICE void prefetch_weight(const Params& params) {
  const DenseScheduler& scheduler = params.scheduler;
  const TileMaps& maps = (S::kTransposed ? params.a : params.b).maps;
  const auto [row, column] = scheduler.first_place();
  const int first = params.prefetched * (S::kTransposed ? column : row);
  TileLoader weight(maps, maps.block * (S::kTransposed ? row : column), scheduler.first_k_block() + first);
  TENON_NO_UNROLL
  for (int left = smaller(params.prefetched, scheduler.k_blocks() - first); left > 0;
       --left, weight.advance())
    weight.prefetch();
}

/// For one warp.
template <class S>
TENON_DEVICE void load_scales(const Params& params, typename S::Smem& smem) {
  const DenseScheduler& scheduler = params.scheduler;
  PipelineState<kMaxStages> state;
  uint32_t count = 0;
  scheduler.each_tile([&](int first_a, int first_b) {
    if constexpr (S::kBlockScales) {
      ScaleLoader<S::kBlockM> scales(params.problem, first_a, first_b, scheduler.first_k_block());
      auto* const ring = smem.template at<StageScales>(params.layout.block_scales);
      grid_dependency_wait();
      TENON_NO_UNROLL
      for (int left = scheduler.k_blocks(); left > 0; --left, state.advance(params.layout.stages))
        scales.load(ring[state.stage], smem.pipeline.acquire(state));
    }
    if (!smem.scales.needed(params.problem)) return;
    grid_dependency_wait();
    Mbarrier& full = smem.scale_pipeline.acquire(count++);
    smem.scales.load(params.problem, S::kTransposed ? first_b : first_a, S::kTransposed ? first_a : first_b);
    full.arrive();
  });
}

template <class S>
TENON_DEVICE S::Output output_of(const Params& params, typename S::Smem& smem, int warp) {
  Box<16>* const boxes = smem.template at<Box<16>>(params.layout.out);
  if constexpr (S::kTransposed) {
    return {params.problem, params.out, boxes + warp / 4 * 4 * params.layout.boxes, warp,
            params.scheduler.splits() > 1};
  } else if constexpr (S::kGated) {
    return {params.problem, params.out, params.activation, boxes + warp * params.layout.boxes};
  } else {
    return {params.problem, params.out, boxes + warp * params.layout.boxes};
  }
}

template <class S>
TENON_DEVICE void consume(const Params& params, typename S::Smem& smem, int warp) {
  using T = S::T;
  const LinearProblem& problem = params.problem;
  const DenseScheduler& scheduler = params.scheduler;
  const Layout& layout = params.layout;
  const int k_blocks = scheduler.k_blocks();
  const int a_rows = S::kTransposed ? problem.n : problem.m;
  Mainloop<T, kMaxStages, S::kRegisters, Loads::TmaMulticast, ScalesIf<S::kBlockScales>> mainloop{
      weight_operand(S::kTransposed && problem.shuffled, smem.at(layout.a), S::kBlockM)
          .from_row(warp / 4 * 64),
      weight_operand(!S::kTransposed && problem.shuffled, smem.at(layout.b), params.b.maps.block),
      smem.pipeline,
      layout.stages,
      static_cast<uint32_t>(layout.stage_bytes),
      smem.template at<ScalesIf<S::kBlockScales>>(layout.block_scales),
      16 * warp,
      scheduler.multicasts() ? 2 : 1,
      scheduler.first_writer()};

  auto epilogue = output_of<S>(params, smem, warp);
  PipelineState<1> scale_state;
  const auto with_scales = [&](auto apply) {
    if (S::kGated || !smem.scales.needed(problem)) return;
    smem.scale_pipeline.wait(scale_state);
    apply();
    smem.scale_pipeline.release_lanes(scale_state);
    scale_state.advance();
  };
  const auto leave_stages = [&] {
    if (!S::kGated && layout.reuses_stages) params.split_k.leave_stages(smem.stages_drained);
  };
  Fragment acc[S::kMostWidth / 8] = {};
  grid_dependency_wait();
  scheduler.each_tile([&](int first_a, int first_b) __attribute__((always_inline)) {
    if (S::kBlockM > 64 && first_a + warp / 4 * 64 >= a_rows) {
      mainloop.skip(k_blocks);
      leave_stages();
      return with_scales([] {});
    }
    const int width = params.b.maps.block;
    const int handoff = params.staggers && first_a + 64 < a_rows ? k_blocks - 1 - warp / 4 * kStagger : -1;
    with_width<S::kLeastWidth, S::kMostWidth>(acc, width, [&](auto& part) __attribute__((always_inline)) {
      mainloop.run(part, k_blocks, [&](int k_block) {
        if (S::kBlockM > 64 && sizeof(part) >= sizeof(Fragment[16]) && k_block == handoff)
          warp < 4 ? named_barrier_arrive(3, 2 * kWarpgroup) : named_barrier_sync(3, 2 * kWarpgroup);
        if constexpr (S::kGated) {
          epilogue.activate_next();
        } else if (sizeof(part) > sizeof(Fragment[16]) && k_block == k_blocks / 2) {
          epilogue.store_deferred();
        }
      });
      // Or the columns past the width would hold the registers that promotion needs.
      TENON_UNROLL
      for (int t = sizeof(part) / sizeof(Fragment); kPromotes<T> && t < S::kMostWidth / 8; ++t) acc[t] = {};
    });
    leave_stages();
    first_a += S::kTransposed ? warp / 4 * 64 : 16 * warp;  // Of those that store together
    bool stores = first_a < a_rows;
    if (!S::kGated && stores && scheduler.splits() > 1)
      stores = params.split_k.reduce<T>(acc, smem.at(layout.partials), smem.partials_arrived[warp], warp,
                                        scheduler.split());
    with_scales([&] {
      if constexpr (S::kTransposed) {
        smem.scales.apply_transposed(acc, warp, width);
      } else {
        smem.scales.apply(acc, warp, width);
      }
    });
    if (stores) epilogue.store(acc, first_a, first_b, width);
  });
  epilogue.finish();
}

template <class S>
TENON_DEVICE void run_block(const Params& params) {
  auto& smem = dynamic_smem<typename S::Smem>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    smem.pipeline.init(S::kConsumerWarps * (params.scheduler.multicasts() ? 2 : 1),
                       S::kBlockScales ? 2 + kWave : 2);
    smem.scale_pipeline.init(S::kConsumerWarps * kWave, kWave);
    smem.stages_drained.init(S::kConsumerWarps * params.scheduler.splits());
    for (Mbarrier& barrier : smem.partials_arrived) barrier.init(1);
    Mbarrier::fence_init();
  }
  if (warp == 2 && elect_one()) {
    params.a.maps.prefetch();
    params.b.maps.prefetch();
  }
  params.scheduler.sync();
  if (warp == 1 && !params.head_start && elect_one()) prefetch_weight<S>(params);
  if (warp == 2 && params.out.aligned && elect_one()) {
    prefetch_tensormap(params.out.whole);
    if (params.out.inner_tiles > 0) prefetch_tensormap(params.out.inner);
  }
  if (warp >= S::kConsumerWarps) {
    if constexpr (S::kBlockM > 64) setmaxnreg_dec<40>();
    if (warp == S::kConsumerWarps) produce<S, true>(params, smem);
    if (warp == S::kConsumerWarps + 1) produce<S, false>(params, smem);
    if (warp == S::kConsumerWarps + 2) load_scales<S>(params, smem);
  } else {
    if constexpr (S::kBlockM > 64) setmaxnreg_inc<S::kRegisters>();
    consume<S>(params, smem, warp);
  }
  if (params.scheduler.multicasts())
    cluster_sync_relaxed();  // The other block may still be releasing this one's stages.
}

/// For a kernel of shape S, whose weight and result have those maps.
template <class S>
void launch_shape(void (*kernel)(Params), const LinearProblem& problem, const TileMaps& weight,
                  const OutputMaps& out, const ops::Launch& launch, const SigmoidGate& activation = {}) {
  const Config& config = launch.config;
  const Product product(problem, config, S::kTransposed);
  const DenseScheduler scheduler(product.m, product.n, ops::num_k_blocks(problem), product.config,
                                 *launch.device);
  const TileMaps x(problem, problem.x, problem.m, config.block_m);
  const Layout layout = Layout::of<S>(problem, product);
  // With fewer K blocks than stages, the first warpgroup could reach the next tile's barrier before the
  // second had passed this one's.
  const bool staggers = config.splits == 1 && ops::num_k_blocks(problem) >= layout.stages;
  release_early(launch);
  const Params params{{S::kTransposed ? weight : x, scheduler.shares_m(), scheduler.reads_m_once()},
                      {S::kTransposed ? x : weight, scheduler.shares_n(), scheduler.reads_n_once()},
                      out,
                      problem,
                      scheduler,
                      split_k_of(product),
                      layout,
                      ceil_div(kPrefetchBytes, 128 * config.block_n),
                      activation,
                      staggers,
                      has_head_start(launch, problem.weight_extent())};
  launch_kernel(kernel, {scheduler.blocks(), S::kThreads, params.layout.bytes, config.cluster}, launch,
                params);
}

constexpr Config tile(int block_m, int cluster, int splits) {
  return {.block_m = block_m, .block_n = ops::kAnyWidth, .cluster = cluster, .splits = splits};
}

}  // namespace tenon::hopper::dense
