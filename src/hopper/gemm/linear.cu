// Linear layers on wgmma, from a batch of decodes to prefill.
//
//   out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n]
//
// Operands are 16-bit, or int8 or fp8 with the scales of ops::LinearProblem. Both are K-major, and the weight
// is plain or shuffled (loaders.h). x is wgmma's operand A, and the weight is B.
//
// A tile is 64 rows of x (linear_stream) or 128 (linear_tiled), by any multiple of 16 rows of the weight: the
// width that wastes least of the last round of tiles over the SMs (wave quantisation). scheduler.h deals them
// out.
//
// The kernel is warp-specialised. One producer warp loads the operands by TMA and one the scales, and each
// consumer warpgroup takes 64 rows (mainloop.h). Every consumer warp runs its own epilogue, and starts the
// next tile. Smem holds the barriers, the stages, the epilogue's boxes, any split-K partial sums and the
// block scales.
#include "gpu/gemm/realign.h"
#include "hopper/gemm/epilogue.h"
#include "hopper/gemm/epilogue_scales.h"
#include "hopper/gemm/loaders.h"
#include "hopper/gemm/scheduler.h"
#include "hopper/gemm/split_k.h"
#include "ops/gemm/plan.h"

namespace tenon::hopper {
namespace {

using ops::LinearProblem;

constexpr int kMaxStages = 16;

/// What a kernel fixes. Its configurations choose the rest at run time.
template <class Type, int kRows>
struct Shape {
  using T = Type;
  static constexpr int kBlockM = kRows;
  static constexpr int kConsumerWarps = kRows / 16;
  static constexpr int kLeastWidth = kRows == 64 ? 16 : 48;
  static constexpr int kMostWidth = 2 * kRows;
  static constexpr int kRegisters = kRows == 64 ? 255 : 232;
  /// setmaxnreg takes a whole warpgroup of producers.
  static constexpr int kThreads = kRows == 64 ? kWarpgroup + 2 * kWave : 3 * kWarpgroup;
  /// fp8 promotion leaves no registers in which to defer stores.
  using Output = Epilogue<kMostWidth / 8, !kPromotes<T>>;

  /// The start of smem.
  struct alignas(1024) Smem {
    EpilogueScales<T, kBlockM, kMostWidth> scales;
    Pipeline<kMaxStages> pipeline;
    Pipeline<1> scale_pipeline;
    Mbarrier partials_arrived[kConsumerWarps];

    template <class V = char>
    TENON_DEVICE V* at(int offset) {
      return reinterpret_cast<V*>(reinterpret_cast<char*>(this) + offset);
    }
  };
};

/// The rest of smem, in bytes from its start. A stage holds only the rows that x has; wgmma then reads on
/// into what follows, for rows that are not stored.
struct Layout {
  int stages, stage_bytes, boxes;
  int x, weight, out, partials, block_scales, bytes;

  template <class S>
  static Layout of(const LinearProblem& problem, const Config& config) {
    Layout layout{};
    layout.x = sizeof(typename S::Smem);
    layout.weight = layout.x + 128 * smaller(ceil_div(problem.m, 8) * 8, S::kBlockM);
    layout.stage_bytes = layout.weight - layout.x + 128 * config.block_n;
    layout.boxes = S::Output::boxes(config.block_n);
    const int out_bytes = S::kConsumerWarps * layout.boxes * sizeof(Box<16>);
    const int partial_bytes = S::kConsumerWarps * SplitK(config.block_n, config.splits).bytes();
    const int scale_bytes = problem.block_scales ? sizeof(StageScales) : 0;
    const int room = kMaxSmemBytes - layout.x - out_bytes - partial_bytes;
    layout.stages = smaller(room / (layout.stage_bytes + scale_bytes), kMaxStages);
    layout.out = layout.x + layout.stages * layout.stage_bytes;
    layout.partials = layout.out + out_bytes;
    layout.block_scales = layout.partials + partial_bytes;
    // Over half of smem, or two blocks of a launch may share an SM while another has none.
    layout.bytes = larger(layout.block_scales + layout.stages * scale_bytes, 116 * 1024);
    return layout;
  }
};

struct Params {
  TileMaps x, weight;
  OutputMaps out;
  LinearProblem problem;
  DenseScheduler scheduler;
  SplitK split_k;
  Layout layout;
  bool read_once;
  int prefetched;  ///< K blocks of the weight that go to L2 before the kernel before this one has ended
};

/// For one warp. The blocks of a pair take turns to multicast a K block.
template <class S>
TENON_DEVICE void produce(const Params& params, typename S::Smem& smem) {
  const DenseScheduler& scheduler = params.scheduler;
  const Layout& layout = params.layout;
  const int k_blocks = scheduler.k_blocks();
  PipelineState<kMaxStages> state;
  scheduler.each_tile([&](int first_m, int first_n) {
    TileLoader x(params.x, first_m, scheduler.first_k_block());
    TileLoader weight(params.weight, first_n, scheduler.first_k_block());
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks;
         ++k_block, state.advance(layout.stages), x.advance(), weight.advance()) {
      Mbarrier& full = smem.pipeline.acquire(state);
      char* const stage = smem.at(state.stage * layout.stage_bytes);
      const bool turn = ((k_block ^ block_number()) & 1) == 0;
      if (!elect_one()) continue;
      full.arrive_expect_tx(x.bytes() + weight.bytes());
      if (!scheduler.shares_weight()) {
        weight.load(stage + layout.weight, full, params.read_once);
      } else if (turn) {
        weight.multicast(stage + layout.weight, full, params.read_once);
      }
      if (!scheduler.shares_x()) {
        x.load(stage + layout.x, full);
      } else if (turn) {
        x.multicast(stage + layout.x, full);
      }
    }
  });
}

/// For one thread, while the kernel before this one may still run.
TENON_DEVICE void prefetch_operands(const Params& params) {
  params.scheduler.first_tile([&](int first_m, int first_n) {
    TileLoader(params.x, first_m, 0).prefetch_map();
    TileLoader weight(params.weight, first_n, params.scheduler.first_k_block());
    weight.prefetch_map();
    const int k_blocks = first_m == 0 ? smaller(params.prefetched, params.scheduler.k_blocks()) : 0;
    TENON_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks; ++k_block, weight.advance()) weight.prefetch();
  });
}

/// For a warp of its own: one warp would take nearly as long over both loops as the tensor cores over a
/// stage.
template <class S>
TENON_DEVICE void load_scales(const Params& params, typename S::Smem& smem) {
  const DenseScheduler& scheduler = params.scheduler;
  PipelineState<kMaxStages> state;
  uint32_t count = 0;
  scheduler.each_tile([&](int first_m, int first_n) {
    if (kPromotes<typename S::T> && params.problem.block_scales) {
      ScaleLoader<S::kBlockM> scales(params.problem, first_m, first_n, scheduler.first_k_block());
      auto* const ring = smem.template at<StageScales>(params.layout.block_scales);
      TENON_NO_UNROLL
      for (int left = scheduler.k_blocks(); left > 0; --left, state.advance(params.layout.stages))
        scales.load(ring[state.stage], smem.pipeline.acquire(state));
    }
    if (!smem.scales.needed(params.problem)) return;
    Mbarrier& full = smem.scale_pipeline.acquire(count++);
    smem.scales.load(params.problem, first_m,
                     first_n + (scheduler.splits() > 1 ? params.split_k.first_column(scheduler.rank()) : 0));
    full.arrive();
  });
}

template <class S>
TENON_DEVICE void consume(const Params& params, typename S::Smem& smem, int warp) {
  using T = S::T;
  const LinearProblem& problem = params.problem;
  const DenseScheduler& scheduler = params.scheduler;
  const Layout& layout = params.layout;
  const int k_blocks = scheduler.k_blocks();
  Mainloop<T, kMaxStages, S::kRegisters, Loads::TmaMulticast> mainloop{
      swizzled_operand(smem.at(layout.x + warp / 4 * sizeof(Box<64>))),
      weight_operand(problem.shuffled, smem.at(layout.weight), params.weight.block),
      smem.pipeline,
      layout.stages,
      static_cast<uint32_t>(layout.stage_bytes),
      problem.block_scales,
      smem.template at<StageScales>(layout.block_scales),
      16 * warp,
      scheduler.multicasts() ? 2 : 1,
      scheduler.multicasts() ? 0 : scheduler.rank()};

  typename S::Output epilogue(problem, params.out,
                              smem.template at<Box<16>>(layout.out) + warp * layout.boxes);
  Fragment acc[S::kMostWidth / 8] = {};
  PipelineState<1> scale_state;
  scheduler.each_tile([&](int first_m, int first_n) __attribute__((always_inline)) {
    int width = params.weight.block;
    if (S::kBlockM > 64 && first_m + warp / 4 * 64 >= problem.m) {
      mainloop.skip(k_blocks);
    } else {
      with_width<S::kLeastWidth, S::kMostWidth>(acc, width, [&](auto& part) __attribute__((always_inline)) {
        mainloop.run(part, k_blocks, [&](int k_block) {
          if (sizeof(part) > sizeof(Fragment[16]) && k_block == k_blocks / 2) epilogue.store_deferred();
        });
        // Or the columns past the width would hold the registers that promotion needs.
        TENON_UNROLL
        for (int t = sizeof(part) / sizeof(Fragment); kPromotes<T> && t < S::kMostWidth / 8; ++t) acc[t] = {};
      });
    }
    const bool has_rows = first_m + 16 * warp < problem.m;
    if (scheduler.splits() > 1 && has_rows) {
      const SplitK& split_k = params.split_k;
      split_k.reduce<T>(acc, smem.at(layout.partials + warp * split_k.bytes()), smem.partials_arrived[warp],
                        scheduler.rank());
      first_n += split_k.first_column(scheduler.rank());
      width = split_k.columns(scheduler.rank());
    }
    if (smem.scales.needed(problem)) {
      smem.scale_pipeline.wait(scale_state);
      smem.scales.apply(acc, warp, width);
      smem.scale_pipeline.release_lanes(scale_state);
    }
    scale_state.advance();
    if (has_rows) epilogue.store(acc, first_m + 16 * warp, first_n, width);
  });
  epilogue.finish();
}

template <class S>
TENON_DEVICE void run_block(const Params& params) {
  auto& smem = dynamic_smem<typename S::Smem>();
  const int warp = uniform(wave_index());
  if (warp == S::kConsumerWarps && elect_one()) prefetch_operands(params);
  if (thread_index() == 0) {
    smem.pipeline.init(S::kConsumerWarps * (params.scheduler.multicasts() ? 2 : 1),
                       params.problem.block_scales ? 1 + kWave : 1);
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
    if (warp == S::kConsumerWarps) produce<S>(params, smem);
    if (warp == S::kConsumerWarps + 1) load_scales<S>(params, smem);
  } else {
    if constexpr (S::kBlockM > 64) setmaxnreg_inc<S::kRegisters>();
    consume<S>(params, smem, warp);
  }
  if (params.scheduler.multicasts())
    cluster_sync_relaxed();  // The other block may still be releasing this one's stages.
}

template <class T>
__global__ void __launch_bounds__(Shape<T, 64>::kThreads, 1)
    linear_stream_kernel(const __grid_constant__ Params params) {
  run_block<Shape<T, 64>>(params);
}

template <class T>
__global__ void __launch_bounds__(Shape<T, 128>::kThreads, 1)
    linear_tiled_kernel(const __grid_constant__ Params params) {
  run_block<Shape<T, 128>>(params);
}

/// Calls body(a Shape, its kernel).
template <class Body>
void with_variant(const LinearProblem& problem, const Config& config, Body body) {
  with_operand_type(problem.dtype, [&]<class T>(T /*tag*/) {
    config.block_m == 64 ? body(Shape<T, 64>{}, linear_stream_kernel<T>)
                         : body(Shape<T, 128>{}, linear_tiled_kernel<T>);
  });
}

void launch_linear(const LinearProblem& problem, const ops::Launch& launch) {
  const Config& config = launch.config;

  with_variant(problem, config, [&]<class S>(S /*shape*/, auto kernel) {
    const DenseScheduler scheduler(problem.m, problem.n, ops::num_k_blocks(problem), config, *launch.device);
    const Params params{{problem, problem.x, problem.m, config.block_m},
                        problem.shuffled ? TileMaps(problem, config.block_n)
                                         : TileMaps(problem, problem.weight, problem.n, config.block_n),
                        {problem, config.block_n, config.splits == 1},
                        problem,
                        scheduler,
                        {config.block_n, config.splits},
                        Layout::of<S>(problem, config),
                        scheduler.reads_weight_once(),
                        ceil_div(kPrefetchBytes, 128 * config.block_n)};
    launch_kernel(kernel, {scheduler.blocks(), S::kThreads, params.layout.bytes, config.cluster}, launch,
                  params);
  });
}

ops::Need needs(const LinearProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.k > 0, "at least one column in x") : "a Hopper GPU";
}

int least_width(const Config& config) { return config.block_m == 64 ? 16 : 48; }
int most_width(const Config& config) {
  return config.splits > 1 ? 8 * SplitK::kMaxFrags : 2 * config.block_m;
}

/// Fitted on an H100. A stage takes the time of the tensor cores or of its loads from L2, which a pair shares
/// in part. Device memory falls short of its rate if SMs are idle, or if several clusters read each weight.
double cost(const LinearProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int width = config.block_n;
  const int k_blocks = ops::num_k_blocks(problem);
  if (width % 16 != 0 || width < least_width(config) || width > most_width(config) ||
      config.splits > k_blocks)
    return ops::kUnfit;
  const ClusterShape shape(problem.m, config);
  const double row_tiles = ceil_div(problem.m, config.block_m * shape.m);
  const double tiles = row_tiles * ceil_div(problem.n, width * shape.n);
  const double rounds = std::ceil(tiles / resident_clusters(device, config.cluster));
  const double rows = smaller(problem.m, config.block_m);
  const bool fp8 = ops::is_fp8(problem.dtype);
  const double wgmma = fp8 ? 0.0497 + 23.8e-6 * config.block_m * width : 18.8e-6 * config.block_m * width;
  const double loads = 0.109 + 570e-6 * (rows * (shape.n > 1 ? 0.5 : 1) + width * (shape.m > 1 ? 0.5 : 1));
  const double tile =
      ceil_div(k_blocks, config.splits) * ops::well_overlapped(wgmma, loads) + 0.978 + 2.13e-3 * width;
  const double idle = larger(1 - tiles * config.cluster / (rounds * device.sms), 0.0);
  const double reread = 1 - 1 / row_tiles;
  const double memory = ops::memory_time(problem, device) * (1 + 0.332 * idle + 0.202 * reread);
  const double exchange = config.splits > 1 ? 307e-6 * rounds * rows * width : 0;
  // At up to 16 rows a layer's other kernels are portable ones, which ask for far less shared memory. With
  // a Hopper GEMM among them, DeepSeek-V3's layer took 10 us longer on an H100, though each GEMM alone was
  // quicker.
  const double start = (problem.m <= 16 ? 3 : 0) + 1.65 + (config.cluster > 1 ? 0.872 : 0);
  return start + ops::well_overlapped(memory, rounds * tile) + exchange;
}

/// The narrowest with which all tiles run at once, since wider ones leave SMs idle. If there is none, the
/// cheapest.
int best_width(const LinearProblem& problem, const ops::DeviceInfo& device, Config config) {
  const ClusterShape shape(problem.m, config);
  const int row_tiles = ceil_div(problem.m, config.block_m * shape.m);
  const int columns = larger(resident_clusters(device, config.cluster) / row_tiles, 1) * shape.n;
  const int widest = clamped(16 * ceil_div(problem.n, 16 * columns), least_width(config), most_width(config));
  if (config.splits > 1 || widest < most_width(config)) return widest;
  int best = widest;
  double least = ops::kUnfit;
  for (config.block_n = widest; config.block_n >= widest / 2; config.block_n -= 16) {
    const double time = cost(problem, device, config);
    if (time < least) best = config.block_n;
    least = smaller(least, time);
  }
  return best;
}

void derive(const LinearProblem& problem, const ops::DeviceInfo& device, Config& config) {
  if (config.block_n == ops::kAnyWidth) config.block_n = best_width(problem, device, config);
  if (config.block_n > most_width(config)) return;
  with_variant(problem, config, [&]<class S>(S /*shape*/, auto /*kernel*/) {
    config.stages = Layout::of<S>(problem, config).stages;
  });
}

constexpr Config tile(int block_m, int cluster, int splits) {
  return {.block_m = block_m, .block_n = ops::kAnyWidth, .cluster = cluster, .splits = splits};
}
constexpr Config kStreamConfigs[] = {tile(64, 1, 1), tile(64, 2, 1), tile(64, 2, 2), tile(64, 3, 3),
                                     tile(64, 4, 4), tile(64, 6, 6), tile(64, 8, 8)};
constexpr Config kTiledConfigs[] = {tile(128, 1, 1), tile(128, 2, 1), tile(128, 2, 2),
                                    tile(128, 3, 3), tile(128, 4, 4), tile(128, 6, 6)};

constexpr ops::Kernel<LinearProblem> entry(std::string_view name, std::span<const Config> configs) noexcept {
  return {.name = name,
          .configs = configs,
          .needs = needs,
          .derive = derive,
          .cost = with_realigning<cost>,
          .workspace = realign_workspace,
          .launch = realigned<launch_linear>};
}
const ops::Entry<LinearProblem> kStreamEntry(entry("hopper.linear_stream", kStreamConfigs));
const ops::Entry<LinearProblem> kTiledEntry(entry("hopper.linear_tiled", kTiledConfigs));

}  // namespace
}  // namespace tenon::hopper
