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
// and the block scales.
#pragma once

#include "hopper/gemm/epilogue_gated.h"
#include "hopper/gemm/epilogue_scales.h"
#include "hopper/gemm/epilogue_transposed.h"
#include "hopper/gemm/linear_plan.h"
#include "hopper/gemm/loaders.h"

namespace tenon::hopper::dense {

using ops::LinearProblem;

inline constexpr int kMaxStages = 16;

enum class Form : std::uint8_t { Plain, Transposed, Gated };

/// What a kernel fixes. Its configurations choose the rest at run time.
template <class Type, int kRows, Form kForm = Form::Plain>
struct Shape {
  using T = Type;
  static constexpr bool kTransposed = kForm == Form::Transposed, kGated = kForm == Form::Gated;
  static constexpr int kBlockM = kRows;
  static constexpr int kConsumerWarps = kRows / 16;
  static constexpr int kLeastWidth = kRows == 64 ? 16 : 48;
  static constexpr int kMostWidth = 2 * kRows;
  static constexpr int kRegisters = kRows == 64 ? 255 : 232;
  /// setmaxnreg takes a whole warpgroup of producers.
  static constexpr int kThreads = kRows == 64 ? kWarpgroup + 3 * kWave : 3 * kWarpgroup;
  /// fp8 promotion leaves no registers in which to defer stores.
  using Output = std::conditional_t<
      kTransposed, TransposedEpilogue<kMostWidth / 8, !kPromotes<T>>,
      std::conditional_t<kGated, GatedEpilogue<T, kMostWidth / 8>, Epilogue<kMostWidth / 8, !kPromotes<T>>>>;

  /// The start of smem.
  struct alignas(1024) Smem {
    EpilogueScales<T, kTransposed ? kMostWidth : kBlockM, kTransposed ? kBlockM : kMostWidth> scales;
    Pipeline<kMaxStages> pipeline;
    Pipeline<1> scale_pipeline;
    Mbarrier partials_arrived[kConsumerWarps];

    template <class V = char>
    TENON_DEVICE V* at(int offset) {
      return reinterpret_cast<V*>(reinterpret_cast<char*>(this) + offset);
    }
  };
};

inline SplitK split_k_of(const Product& product) {
  return {product.config.block_n, product.config.splits, product.transposed ? 2 : 1};
}

/// The rest of smem, in bytes from its start. A stage holds only the rows that x has; wgmma then reads on
/// into what follows, for rows that are not stored.
struct Layout {
  int stages, stage_bytes, boxes;
  int a, b, out, partials, block_scales, bytes;

  template <class S>
  static Layout of(const LinearProblem& problem, const Product& product) {
    const Config& config = product.config;
    Layout layout{};
    layout.a = sizeof(typename S::Smem);
    layout.b =
        layout.a + 128 * (S::kTransposed ? S::kBlockM : smaller(ceil_div(problem.m, 8) * 8, S::kBlockM));
    layout.stage_bytes = layout.b - layout.a + 128 * config.block_n;
    layout.boxes = S::Output::boxes(config.block_n);
    const int out_bytes = S::kConsumerWarps * layout.boxes * sizeof(Box<16>);
    const int partial_bytes = S::kConsumerWarps * split_k_of(product).bytes();
    const int scale_bytes = problem.block_scales ? sizeof(StageScales) : 0;
    const int room = kMaxSmemBytes - layout.a - out_bytes - partial_bytes;
    layout.stages = smaller(room / (layout.stage_bytes + scale_bytes), kMaxStages);
    layout.out = layout.a + layout.stages * layout.stage_bytes;
    layout.partials = layout.out + out_bytes;
    layout.block_scales = layout.partials + partial_bytes;
    // Over half of smem, or two blocks of a launch may share an SM while another has none.
    layout.bytes = larger(layout.block_scales + layout.stages * scale_bytes, 116 * 1024);
    return layout;
  }
};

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
  int prefetched;  ///< K blocks of the weight that go to L2 before the kernel before this one has ended
  SigmoidGate activation;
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
      if (((k_block ^ block_number()) & 1) == 0) tile.multicast(target, full, read_once);
    });
  });
}

/// For one thread, while the kernel before this one may still run.
template <class S>
TENON_DEVICE void prefetch_operands(const Params& params) {
  params.scheduler.first_tile([&](int first_a, int first_b) {
    TileLoader a(params.a.maps, first_a, params.scheduler.first_k_block());
    TileLoader b(params.b.maps, first_b, params.scheduler.first_k_block());
    a.prefetch_map();
    b.prefetch_map();
    TileLoader& weight = S::kTransposed ? a : b;
    const int k_blocks = (S::kTransposed ? first_b : first_a) == 0
                             ? smaller(params.prefetched, params.scheduler.k_blocks())
                             : 0;
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks; ++k_block, weight.advance()) weight.prefetch();
  });
}

/// For one warp.
template <class S>
TENON_DEVICE void load_scales(const Params& params, typename S::Smem& smem) {
  const DenseScheduler& scheduler = params.scheduler;
  PipelineState<kMaxStages> state;
  uint32_t count = 0;
  scheduler.each_tile([&](int first_a, int first_b) {
    if (kPromotes<typename S::T> && !S::kTransposed && params.problem.block_scales) {
      ScaleLoader<S::kBlockM> scales(params.problem, first_a, first_b, scheduler.first_k_block());
      auto* const ring = smem.template at<StageScales>(params.layout.block_scales);
      TENON_NO_UNROLL
      for (int left = scheduler.k_blocks(); left > 0; --left, state.advance(params.layout.stages))
        scales.load(ring[state.stage], smem.pipeline.acquire(state));
    }
    if (!smem.scales.needed(params.problem)) return;
    Mbarrier& full = smem.scale_pipeline.acquire(count++);
    if (scheduler.splits() > 1) first_b += params.split_k.first_column(scheduler.rank());
    smem.scales.load(params.problem, S::kTransposed ? first_b : first_a, S::kTransposed ? first_a : first_b);
    full.arrive();
  });
}

template <class S>
TENON_DEVICE S::Output output_of(const Params& params, typename S::Smem& smem, int warp) {
  Box<16>* const boxes = smem.template at<Box<16>>(params.layout.out);
  if constexpr (S::kTransposed) {
    return {params.problem, params.out, boxes + warp / 4 * 4 * params.layout.boxes, warp};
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
  Mainloop<T, kMaxStages, S::kRegisters, Loads::TmaMulticast> mainloop{
      weight_operand(S::kTransposed && problem.shuffled, smem.at(layout.a), S::kBlockM)
          .from_row(warp / 4 * 64),
      weight_operand(!S::kTransposed && problem.shuffled, smem.at(layout.b), params.b.maps.block),
      smem.pipeline,
      layout.stages,
      static_cast<uint32_t>(layout.stage_bytes),
      !S::kTransposed && problem.block_scales,
      smem.template at<StageScales>(layout.block_scales),
      16 * warp,
      scheduler.multicasts() ? 2 : 1,
      scheduler.multicasts() ? 0 : scheduler.rank()};

  auto epilogue = output_of<S>(params, smem, warp);
  Fragment acc[S::kMostWidth / 8] = {};
  PipelineState<1> scale_state;
  scheduler.each_tile([&](int first_a, int first_b) __attribute__((always_inline)) {
    int width = params.b.maps.block;
    if (S::kBlockM > 64 && first_a + warp / 4 * 64 >= a_rows) {
      mainloop.skip(k_blocks);
    } else {
      with_width<S::kLeastWidth, S::kMostWidth>(acc, width, [&](auto& part) __attribute__((always_inline)) {
        mainloop.run(part, k_blocks, [&](int k_block) {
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
    }
    first_a += S::kTransposed ? warp / 4 * 64 : 16 * warp;  // Of those that store together
    if (!S::kGated && scheduler.splits() > 1 && first_a < a_rows) {
      const SplitK& split_k = params.split_k;
      split_k.reduce<T>(acc, smem.at(layout.partials + warp * split_k.bytes()), smem.partials_arrived[warp],
                        scheduler.rank());
      first_b += split_k.first_column(scheduler.rank());
      width = split_k.columns(scheduler.rank());
    }
    if (!S::kGated && smem.scales.needed(problem)) {
      smem.scale_pipeline.wait(scale_state);
      if constexpr (S::kTransposed) {
        smem.scales.apply_transposed(acc, warp, width);
      } else {
        smem.scales.apply(acc, warp, width);
      }
      smem.scale_pipeline.release_lanes(scale_state);
    }
    scale_state.advance();
    if (first_a < a_rows) epilogue.store(acc, first_a, first_b, width);
  });
  epilogue.finish();
}

template <class S>
TENON_DEVICE void run_block(const Params& params) {
  auto& smem = dynamic_smem<typename S::Smem>();
  const int warp = uniform(wave_index());
  if (warp == S::kConsumerWarps && elect_one()) prefetch_operands<S>(params);
  if (thread_index() == 0) {
    smem.pipeline.init(S::kConsumerWarps * (params.scheduler.multicasts() ? 2 : 1),
                       params.problem.block_scales ? 2 + kWave : 2);
    smem.scale_pipeline.init(S::kConsumerWarps * kWave, kWave);
    for (Mbarrier& barrier : smem.partials_arrived) barrier.init(1);
    Mbarrier::fence_init();
  }
  if (thread_index() == kWave && params.out.usable) {
    prefetch_tensormap(params.out.whole);
    if (params.out.inner_tiles > 0) prefetch_tensormap(params.out.inner);
  }
  params.scheduler.sync();
  grid_dependency_wait();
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
  const Params params{{S::kTransposed ? weight : x, scheduler.shares_m(), scheduler.reads_m_once()},
                      {S::kTransposed ? x : weight, scheduler.shares_n(), scheduler.reads_n_once()},
                      out,
                      problem,
                      scheduler,
                      split_k_of(product),
                      Layout::of<S>(problem, product),
                      ceil_div(kPrefetchBytes, 128 * config.block_n),
                      activation};
  launch_kernel(kernel, {scheduler.blocks(), S::kThreads, params.layout.bytes, config.cluster}, launch,
                params);
}

constexpr Config tile(int block_m, int cluster, int splits) {
  return {.block_m = block_m, .block_n = ops::kAnyWidth, .cluster = cluster, .splits = splits};
}

}  // namespace tenon::hopper::dense
