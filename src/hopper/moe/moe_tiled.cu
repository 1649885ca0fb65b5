// The expert layer as two grouped products on wgmma, for prefill and decode alike.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of gpu/moe/layer.h
//
// Weights are plain or shuffled, and shared memory holds four stages (gemm_loop.h). A tile is up to 128 pairs
// of one expert by 256 weight rows; in the first product those are 128 gate rows and their up rows, so a lane
// has both arguments of the activation, and a row of the tile is a whole block of h's scales (moe_results.h).
// A scale that covers more than that takes one more launch, to quantise h.
//
// One persistent block runs on each multiprocessor. One warp looks tiles up in the sorted list, one loads the
// weights by TMA, two gather the rows by cp.async, and two warpgroups multiply 64 rows each. Tiles of at most
// 64 rows go to the two in turn, which at decode leaves the loads as the only limit.
//
// Blocks draw tiles from a counter, and as late as they can. So tiles that share weights start together, and
// L2 still has what the first of them has read.
#include "hopper/gemm/mainloop.h"
#include "hopper/gemm/tile_scales.h"
#include "hopper/moe/epilogue.h"

namespace tenon::hopper {
namespace {

constexpr int kHeight = 128;
constexpr int kWidth = 256;
constexpr int kStages = 4;
constexpr int kJobs = 4;
constexpr int kNotice = 6;  ///< The steps that are still to be loaded when the next tile is drawn
constexpr int kConsumerWarps = 8;
constexpr int kLoaderWarps = 3;
constexpr int kGatherers = 2 * kWave;

/// A tile, once it has been looked up. One with no rows ends the list.
template <class T>
struct Job {
  TileScales<T, kHeight, kWidth> scales;
  int in_rows[kHeight], pairs[kHeight];
  int expert, rows, first_column;
};

template <class T>
struct Shared {
  Ring<Stage<kHeight, kWidth>, kStages> stages;
  Box<16> out[kConsumerWarps];
  Ring<StageScales<kHeight>, kStages> block_scales;
  Ring<Job<T>, kJobs> jobs;
  Pipeline<kStages> pipeline;
  Pipeline<kJobs> job_pipeline;
  Barrier nearly_loaded;
};

struct Parameters {
  TensorMap weight;
  MoeProblem problem;
  Layer layer;
  Product product;
  int steps, column_tiles;
  int band;  ///< Blocks of the list that are walked together, to share an expert's weights in L2
  bool scales_sums;
  bool few_pairs;  ///< Most experts have a single tile of rows.
};

/// The weight's row that is row r of a tile; one past the last repeats that.
TENON_DEVICE int weight_row(const Product& product, int first_column, int r) {
  if (!product.first) return smaller(first_column + r, product.columns - 1);
  return r / 128 * product.columns + smaller(first_column + r % 128, product.columns - 1);
}

/// For one warp.
template <class T>
TENON_DEVICE void look_up(const Parameters& params, Job<T>& job, int index, int blocks) {
  const int first_block = index / (params.band * params.column_tiles) * params.band;
  const int within = index - first_block * params.column_tiles;
  const int height = smaller(params.band, blocks - first_block);
  const int block = first_block + within % height;
  const int first_column = within / height * (params.product.first ? kWidth / 2 : kWidth);
  const int expert = params.layer.sorted.block_experts[block];
  const int rows = params.layer.block_rows[block];
  int entries[kHeight / kWave];
  TENON_UNROLL
  for (int i = 0; i < kHeight / kWave; ++i)
    entries[i] = params.layer.sorted.pairs[int64_t{block} * kHeight + i * kWave + lane()];
  TENON_UNROLL
  for (int i = 0; i < kHeight / kWave; ++i) {
    const int r = i * kWave + lane();
    if (r >= rows) break;
    job.in_rows[r] = params.product.in_row(params.problem, entries[i]);
    job.pairs[r] = Product::pair(params.problem, entries[i]);
    if (params.scales_sums) job.scales.rows[r] = params.product.row_factor(params.problem, entries[i]);
  }
  for (int first = 0; first < kWidth && params.scales_sums; first += 4 * kWave) {
    Column<T> columns[4];
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = weight_row(params.product, first_column, first + i * kWave + lane());
      columns[i] = {params.product.column_factor(params.problem, expert, row),
                    params.product.bias(expert, row)};
    }
    TENON_UNROLL
    for (int i = 0; i < 4; ++i) job.scales.columns[first + i * kWave + lane()] = columns[i];
  }
  if (lane() > 0) return;
  job.expert = expert;
  job.rows = rows;
  job.first_column = first_column;
}

template <class T>
TENON_DEVICE void post_jobs(const Parameters& params, Shared<T>& shared) {
  const int blocks = params.layer.sorted.totals[0] / kHeight;
  Slot<kJobs> slot;
  for (uint32_t count = 0;; ++count, slot.advance()) {
    Barrier& posted = shared.job_pipeline.acquire(slot);
    int index = static_cast<int>(blockIdx.x);
    if (count > 0) {
      if (params.steps > kNotice) shared.nearly_loaded.wait((count - 1) % 2);
      index =
          uniform(lane() == 0 ? atomicAdd(&params.layer.tile_counters[params.product.first ? 0 : 1], 1) : 0) +
          static_cast<int>(gridDim.x);
    }
    const bool more = index < blocks * params.column_tiles;
    if (more) look_up(params, shared.jobs[slot], index, blocks);
    if (!more && lane() == 0) shared.jobs[slot].rows = 0;
    posted.arrive();
    if (!more) return;
  }
}

/// Calls visit(job, rows) for each of the block's tiles.
template <class T, class Visit>
TENON_DEVICE void each_job(Shared<T>& shared, Visit visit) {
  for (Slot<kJobs> slot;; slot.advance()) {
    shared.job_pipeline.wait(slot);
    const int rows = uniform(shared.jobs[slot].rows);
    if (rows == 0) return;
    visit(shared.jobs[slot], rows);
    shared.job_pipeline.release_lanes(slot);
  }
}

/// Eight threads copy a row. Rows past a tile's last hold anything, and so do their results.
template <class T>
TENON_DEVICE void gather_rows(const Parameters& params, Shared<T>& shared, int thread) {
  constexpr int kPass = kGatherers / 8;
  const auto row_chunks = static_cast<uint32_t>(params.product.in.outer_stride / kChunk<T>);
  Slot<kStages> slot;
  each_job(shared, [&](const Job<T>& job, int rows) {
    uint32_t starts[kHeight / kPass];  // In chunks
    TENON_UNROLL
    for (int i = 0; i < kHeight / kPass; ++i)
      starts[i] = job.in_rows[smaller(thread / 8 + i * kPass, rows - 1)] * row_chunks;
    TENON_NO_UNROLL
    for (int step = 0; step < params.steps; ++step, slot.advance()) {
      const bool live = 128 * step + thread % 8 * 16 < params.product.w.row_bytes;
      const uint32_t chunk = live ? 8 * step + thread % 8 : 0;
      Pack* const target = &shared.stages[slot].x.piece(thread / 8, thread % 8);
      Barrier& full = shared.pipeline.acquire(slot);
      TENON_UNROLL
      for (int i = 0; i < kHeight / kPass; ++i) {
        if (i % 2 == 0 && i * kPass >= rows) break;
        copy_async(target + i * kPass * 8,
                   static_cast<const Pack*>(params.product.in.data) + (starts[i] + chunk), live);
      }
      full.arrive_after_copies();
    }
  });
}

/// For one warp.
template <class T>
TENON_DEVICE void load_weights_and_scales(const Parameters& params, Shared<T>& shared) {
  const Product& product = params.product;
  const bool block_scales = kTwoLevels<T> && params.problem.scheme == MoeScheme::Block;
  Slot<kStages> slot;
  each_job(shared, [&](const Job<T>& job, int rows) {
    WeightWalk weight(product.w.shuffled, uniform(job.expert * product.w.n + job.first_column), 0);
    const bool read_once = params.few_pairs && rows < kHeight;
    const int row = weight_row(product, job.first_column, lane() % 2 * 128);
    ScaleLoader<kHeight> scales(product.w.scale(job.expert, row / ops::kScaleBlock),
                                product.w.scales.column_stride, product.in_scale, 0,
                                [&](int r) { return job.in_rows[smaller(r, rows - 1)]; });
    TENON_NO_UNROLL
    for (int step = 0; step < params.steps; ++step, slot.advance(), weight.advance()) {
      Barrier& full = shared.pipeline.acquire(slot);
      if (elect()) {
        full.arrive_expecting(sizeof(Box<kWidth>));
        load_box(&shared.stages[slot].weight, params.weight, weight.corner, full, read_once);
        if (step + kNotice + 1 == params.steps) shared.nearly_loaded.arrive();
      }
      if (block_scales) scales.load(shared.block_scales[slot], full);
    }
  });
}

template <class T>
TENON_DEVICE void consume(const Parameters& params, Shared<T>& shared, int warp) {
  const bool block_scales = kTwoLevels<T> && params.problem.scheme == MoeScheme::Block;
  Multiplier<T, sizeof(shared.stages[0]), kStages, Filling::Gathered> multiplier{
      {},
      weight_operand(params.product.w.shuffled, shared.stages[0].weight, 0),
      shared.pipeline,
      block_scales};
  Tile sums[kWidth / 8] = {};
  int turn = 0;
  each_job(shared, [&](const Job<T>& job, int rows) {
    const bool shared_tile = rows > kHeight / 2;
    turn ^= 1;
    if (!shared_tile && turn == warp / 4) return multiplier.skip(params.steps);
    const int strip = shared_tile ? warp : warp % 4;
    multiplier.a = activation_operand(shared.stages[0].x, strip / 4 * 64);
    RowScales<kWidth> scale;
    multiplier.multiply(sums, params.steps, scale, [&](int /*step*/) {
      if (block_scales) scale.read(shared.block_scales[multiplier.slot], 16 * strip);
    });
    if (16 * strip >= rows) return;
    if (params.scales_sums) job.scales.apply(sums, strip);
    RowScatter scatter(params.problem, params.layer, params.product, shared.out[warp], &job.pairs[16 * strip],
                       rows - 16 * strip, job.first_column);
    params.product.first ? scatter.write_h<T>(sums) : scatter.write<T, kWidth / 8>(sums);
  });
}

template <class T>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    moe_tiled_kernel(const __grid_constant__ Parameters params) {
  auto& shared = shared_memory<Shared<T>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(params.weight);
    init_stages(shared.pipeline, kConsumerWarps, params.problem.scheme == MoeScheme::Block, 1 + kGatherers);
    shared.job_pipeline.init((kConsumerWarps + kLoaderWarps) * kWave, kWave);
    shared.nearly_loaded.init(1);
    Barrier::publish_inits();
  }
  __syncthreads();
  await_inputs();
  if (warp >= kConsumerWarps) {
    release_registers<40>();
    const int role = warp - kConsumerWarps;
    if (role < 2) gather_rows(params, shared, role * kWave + lane());
    if (role == 2) load_weights_and_scales(params, shared);
    if (role == 3) post_jobs(params, shared);
  } else {
    claim_registers<232>();
    consume(params, shared, warp);
  }
}

/// The rows of all experts are one axis. For the first product a box is two runs of them, I rows apart.
TensorMap expert_map(const Product& product, int experts) {
  const ops::ExpertMatrices& w = product.w;
  const int runs = product.first ? 2 : 1;
  const int64_t rows = int64_t{experts} * w.n - (runs - 1) * product.columns;
  const Axis run{runs, product.columns * w.row_stride / 2, runs};
  if (!w.shuffled)
    return tensor_map(w.data,
                      {{{w.row_bytes / 2, 1, kBoxWidth}, {rows, w.row_stride / 2, kWidth / runs}, run}});
  return tensor_map(
      w.data,
      {{{128, 1, 128}, {rows / 16, 8 * w.row_stride, kWidth / 16 / runs}, run, {w.row_bytes / 16, 128, 8}}},
      false);
}

void launch_product(const MoeProblem& problem, const Layer& layer, const Product& product,
                    const ops::Launch& launch) {
  const int column_tiles = ceil_div(product.columns, product.first ? kWidth / 2 : kWidth);
  const int band = clamped(problem.choices.pairs() / (kHeight * problem.choices.local_experts), 1, 16);
  const bool scales_sums =
      product.scales_rows || product.w.bias.data != nullptr || (product.first && problem.weight_first);
  const Parameters params{expert_map(product, problem.choices.local_experts),
                          problem,
                          layer,
                          product,
                          ceil_div(product.w.row_bytes, 128),
                          column_tiles,
                          band,
                          scales_sums,
                          problem.choices.pairs() <= kHeight / 2 * problem.choices.local_experts};
  const int64_t blocks = smaller<int64_t>(int64_t{layer.most_blocks} * column_tiles, launch.device->sms);
  with_operand_type(problem.weight_dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(moe_tiled_kernel<T>, {blocks, 3 * kWarpgroup, sizeof(Shared<T>)}, launch, params);
  });
}

Layer lay_out(const MoeProblem& problem, const Config& /*config*/, void* workspace) {
  const bool writes_codes =
      problem.scheme == MoeScheme::Block || (problem.h_scale != nullptr && !problem.found_h_scale);
  return {problem, kHeight, !writes_codes, problem.quantises() || problem.dtype == DType::F16, workspace};
}

ops::Need needs(const MoeProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (problem.scheme == MoeScheme::Block && problem.inner() % ops::kScaleBlock != 0)
    return "whole blocks of scales";
  if (problem.scheme == MoeScheme::Mxfp4) return "8-bit or 16-bit weights";
  if (problem.w1.shuffled && problem.inner() % 16 != 0) return "whole blocks of shuffled rows";
  const int64_t widest =
      larger<int64_t>(problem.x.outer_stride, int64_t{problem.inner() + 32} * problem.choices.top_k);
  if (widest >= (int64_t{1} << 35) / problem.choices.tokens) return "x and h of under 2^35 elements";
  const auto stacked = [&](const ops::ExpertMatrices& w) {
    return !w.interleaved && w.expert_stride == w.n * w.row_stride &&
           int64_t{problem.choices.local_experts} * w.n <= ops::kMaxLength;
  };
  return ops::unless(problem.aligned() && problem.gated() && stacked(problem.w1) && stacked(problem.w2),
                     "aligned rows, and evenly spaced experts with gate rows before up rows");
}

double cost(const MoeProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  const double load = static_cast<double>(problem.choices.pairs()) / problem.choices.experts;
  return 1.02 * larger(1.0, load / config.block_m);
}

constexpr Config kConfigs[] = {{.block_m = kHeight, .block_n = kWidth, .stages = kStages}};
const ops::Entry<MoeProblem> kEntry({.name = "hopper.moe_tiled",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .cost = cost,
                                     .workspace = moe_workspace<lay_out>,
                                     .launch = launch_moe<lay_out, launch_product>});

}  // namespace
}  // namespace tenon::hopper
