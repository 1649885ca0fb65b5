// The steps before, between and after the expert layer's GEMMs, and the layout of its scratch (layer.h).
// They run in that order for each slice of the tokens.
//
// Before: the first blocks sort the pairs (gpu/routing/sort.h). If x must be quantised, a further one takes
// each row.
//
// Between: h becomes codes. For fp16 codes a team owns a row, and reads it twice.
//
// After: the sum of sum.h. A thread owns eight columns, and has 160 bytes of rows in flight.
#include "gpu/arch/ceiling.h"
#include "gpu/gemm/realign.h"
#include "gpu/moe/sum.h"
#include "gpu/quant/row.h"
#include "gpu/routing/sort.h"
#include "ops/moe/slices.h"

namespace tenon::gpu {
namespace {

constexpr int kSumThreads = 128;
constexpr int kSlabStep = Layer::kSlabStep;
constexpr int kNarrowThreads = 512;
/// Up to this many elements, each row's block finds the amax of all of x by itself, which spares two
/// launches.
constexpr int64_t kSmallTensor = 1 << 19;

template <class T>
__global__ void TENON_LAUNCH_BOUNDS(kSortThreads, 2)
    moe_prepare_kernel(const Sort sort, int* tile_counters, const int tile_counter_count, float* raised,
                       const int64_t raised_count, const QuantizeProblem x, QuantizeSchedule schedule) {
  if (block_index() < sort.blocks) {
    __shared__ Sorter::Smem smem;
    Sorter sorter(sort, smem);
    grid_dependency_wait(sort);
    for (int64_t i = block_index() * kSortThreads + thread_index(); i < raised_count;
         i += int64_t{sort.blocks} * kSortThreads)
      raised[i] = 0;
    for (int i = thread_index(); i < tile_counter_count && block_index() == 0; i += kSortThreads)
      tile_counters[i] = 0;
    return sorter.run();
  }
  grid_dependency_wait(x, schedule);
  __shared__ float amax_parts[kAmaxParts];
  if (x.target.needs_tensor_amax()) {
    const float amax = packs_amax<T>(x, thread_index(), kSortThreads, schedule.aligned);
    const float both = group_max(amax, kSortThreads / kAmaxParts);
    if (thread_index() % 2 == 0) amax_parts[thread_index() / 2] = both;
    schedule.amax_parts = amax_parts;
    __syncthreads();
  }
  quantize_row<T, RowSource::Plain, 0>(x, x.norm, x.target, x.width, schedule, block_index() - sort.blocks);
}

__global__ void __launch_bounds__(kNarrowThreads)
    moe_narrow_kernel(const Layer layer, const int width, const Teams teams) {
  __shared__ float partials[kWave];
  const int64_t pair = teams.row(block_index());
  const ops::Choices& choices = layer.sorted.choices;
  grid_dependency_wait();
  const int end = pair < choices.live() * choices.top_k && layer.kept[pair] != 0 ? width : 0;
  const auto each_pack = [&](auto visit) {
    for (int column = teams.column(0); column < end; column += 8 * teams.size.value)
      visit(to_floats<float>(load(layer.h.row<float>(pair) + column, end - column, width % 8 == 0)), column);
  };
  float amax = 0;
  each_pack([&](const Floats& h, int /*column*/) { amax = fmaxf(amax, largest_magnitude(h)); });
  const float scale = ops::half_range_scale(teams.max(amax, partials));
  const float inverse = 1 / scale;
  each_pack([&](const Floats& h, int column) {
    if (column == 0) *const_cast<float*>(layer.h_scale.address(static_cast<int>(pair))) = scale;
    store(layer.h_codes.row<F16>(pair) + column, from_floats<F16>(scaled(h, inverse)), 8, true);
  });
}

template <class T>
__global__ void __launch_bounds__(kSumThreads)
    moe_sum_kernel(const MoeProblem problem, const Layer layer, const ops::Rows y, const int first_column,
                   const ops::Divisor row_blocks, const bool aligned) {
  const int token = row_blocks.divide(block_number());
  const int column =
      first_column + 8 * ((block_number() - token * row_blocks.value) * kSumThreads + wave_index() * kWave);
  const int end = smaller(first_column + layer.slab, problem.hidden());
  grid_dependency_wait(problem, layer, y);
  if (uniform(column) >= end || token >= problem.choices.live()) return;
  sum_choices<T>(problem, y, token, column, end, aligned, [&](int pair) { return layer.kept[pair]; });
}

QuantizeProblem quantiser(const MoeProblem& problem, int rows, int width, const ops::Rows& source,
                          const ops::Rows& codes, const ops::OperandScales& scales, bool scale_given) {
  const int group = problem.scheme == MoeScheme::Block   ? ops::kScaleBlock
                    : problem.scheme == MoeScheme::Token ? kPerToken
                                                         : kPerTensor;
  QuantizeProblem quantize;
  quantize.dtype = problem.dtype;
  quantize.rows = rows;
  quantize.width = width;
  quantize.x = source;
  auto* const data = const_cast<float*>(scales.data);
  quantize.target = {problem.weight_dtype, codes,      data, scales.row_stride, scales.block_stride, group,
                     ScaleRule::Exact,     scale_given};
  return quantize;
}

void moe_prepare(const MoeProblem& problem, const Layer& layer, const ops::Launch& launch) {
  QuantizeProblem x;
  if (layer.x_codes.outer_stride != 0) {
    x = quantiser(problem, problem.choices.tokens, problem.hidden(), problem.x, layer.x_codes, layer.x_scale,
                  problem.x_scale.data != nullptr);
    x.live_rows = problem.choices.live_tokens;
    x.target.row_scales = layer.x_row_scales;
    x.target.found_earlier = problem.found_x_scale;
  }
  if (x.rows * x.width > (x.target.needs_tensor_amax() ? kSmallTensor : 8 * kSmallTensor)) {
    ops::Launch apart = launch;
    apart.workspace = layer.amax_parts;
    quantize(x, apart);
    x.rows = 0;
  }
  const Sort sort(layer.sorted, layer.block_rows, layer.kept, launch.device->sms);
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(moe_prepare_kernel<T>, {sort.blocks + x.rows, kSortThreads}, launch, sort,
                  layer.tile_counters, layer.tile_counter_count, const_cast<float*>(layer.h_scale.data),
                  problem.found_h_scale ? 0 : layer.raised_scales, x,
                  QuantizeSchedule{Teams(kSortThreads), x.rows > 0 && is_aligned(x), nullptr,
                                   ops::Divisor(ops::kScaleBlock)});
  });
}

/// Makes h_codes from h. A scale for the whole of h must be there already; any other is found here.
void moe_quantize_h(const MoeProblem& problem, const Layer& layer, const ops::Launch& launch) {
  if (!problem.quantises()) {
    const Teams teams(smaller(ceil_div(problem.inner(), 8), kNarrowThreads));
    return launch_kernel(moe_narrow_kernel, {teams.blocks(problem.choices.pairs()), teams.threads}, launch,
                         layer, problem.inner(), teams);
  }
  QuantizeProblem h = quantiser(problem, problem.choices.pairs(), problem.inner(), layer.h, layer.h_codes,
                                layer.h_scale, problem.scheme == MoeScheme::Tensor);
  if (problem.dtype == DType::F16) h.dtype = DType::F32;
  quantize(h, launch);
}

void moe_sum(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
             const ops::Launch& launch) {
  const int row_blocks = ceil_div(gemm.columns - gemm.first_column, 8 * kSumThreads);
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(moe_sum_kernel<T>, {int64_t{problem.choices.tokens} * row_blocks, kSumThreads}, launch,
                  problem, layer, gemm.out, gemm.first_column, ops::Divisor(row_blocks),
                  has_aligned_out(problem));
  });
}

__global__ void __launch_bounds__(kWave) moe_live_kernel(int* own, const int* all, const int first) {
  grid_dependency_wait();
  if (thread_index() == 0) *own = larger(*all, first) - first;
}

__global__ void __launch_bounds__(kWave) moe_cover_kernel(float* all, const float* own, const bool starts) {
  grid_dependency_wait();
  if (thread_index() == 0) *all = starts ? *own : larger(*all, *own);
}

struct Steps : SliceSteps {
  LayOut* lay_out;
  GemmLauncher* launch_gemm;
  ChainLauncher* launch_chain;

  const float* run(const MoeProblem& problem, void* workspace, ops::MoeGoal goal) const {
    const Layer layer = lay_out(problem, launch, workspace);
    moe_prepare(problem, layer, launch);
    if (goal == ops::MoeGoal::XScale) return layer.x_scale.data;
    const bool chained = launch_chain != nullptr && goal == ops::MoeGoal::Out && !layer.recodes_h();
    chained ? launch_chain(problem, layer, layer.first(problem), layer.second(problem, 0), launch)
            : multiply(problem, layer, layer.first(problem));
    if (goal == ops::MoeGoal::HScale) return layer.h_scale.data;
    if (layer.recodes_h()) moe_quantize_h(problem, layer, launch);
    for (int column = 0; column < problem.hidden(); column += layer.slab) {
      if (column > 0 || !chained) multiply(problem, layer, layer.second(problem, column));
      if (layer.band == 0) moe_sum(problem, layer, layer.second(problem, column), launch);
    }
    return nullptr;
  }
  void multiply(const MoeProblem& problem, const Layer& layer, GroupedGemm gemm) const {
    if (Layer::copies_input(problem, gemm.first)) {
      const int rows = gemm.first ? problem.choices.tokens : problem.choices.pairs();
      gemm.in = aligned_copy(gemm.in, rows, gemm.w.k, layer.realigned, launch);
    }
    launch_gemm(problem, layer, gemm, launch);
  }
};

/// Equal slabs of whole tiles, in a quarter of the workspace if they can be.
int slab_columns(int hidden, int64_t column_bytes) {
  const int64_t room = static_cast<int64_t>(workspace_ceiling()) / 4 / larger<int64_t>(column_bytes, 1);
  if (hidden <= larger<int64_t>(room, kSlabStep)) return hidden;
  const int steps = ceil_div(hidden, kSlabStep);
  return ceil_div(steps, ceil_div(steps, static_cast<int>(larger<int64_t>(room / kSlabStep, 1)))) * kSlabStep;
}

ops::MoeSlices slices(LayOut* lay_out, const MoeProblem& problem, const ops::Launch& launch) {
  return {problem, workspace_ceiling(),
          [&](const MoeProblem& part) { return lay_out(part, launch, nullptr).bytes; }};
}

}  // namespace

void SliceSteps::count_live(int* own, const int* all, int first) const {
  launch_kernel(moe_live_kernel, {1, kWave}, launch, own, all, first);
}
void SliceSteps::cover(float* all, const float* own, bool starts) const {
  launch_kernel(moe_cover_kernel, {1, kWave}, launch, all, own, starts);
}

Layer::Layer(const MoeProblem& problem, int block, bool wants_h, bool wants_h_codes, void* workspace)
    : sorted{problem.choices, block},
      most_blocks(static_cast<int>(problem.choices.padded_pairs(block) / block)),
      x_scale(problem.x_scale),
      h_scale{problem.h_scale} {
  const auto take = [&]<class V>(V*& array, int64_t count) {
    if (workspace != nullptr) array = reinterpret_cast<V*>(static_cast<char*>(workspace) + bytes);
    bytes += ceil_div(count * sizeof(V), 256) * 256;
  };
  const auto matrix = [&](int64_t rows, int columns, int element_bytes) {
    char* data = nullptr;
    const int64_t stride = int64_t{ceil_div(columns, 32)} * 32;
    take(data, rows * stride * element_bytes);
    return ops::Rows{data, stride, 0};
  };
  const auto scales = [&](int64_t rows, int columns, int64_t& count) {
    const int blocks = problem.scheme == MoeScheme::Block ? ceil_div(columns, ops::kScaleBlock) : 1;
    float* data = nullptr;
    count = problem.scheme == MoeScheme::Tensor ? 1 : rows * blocks;
    take(data, count);
    return ops::OperandScales{data, problem.scheme == MoeScheme::Tensor ? 0 : blocks,
                              problem.scheme == MoeScheme::Block ? 1 : 0};
  };
  const int pairs = problem.choices.pairs();
  take(sorted.pairs, problem.choices.padded_pairs(block));
  take(sorted.block_experts, most_blocks);
  take(sorted.totals, 2);
  take(block_rows, most_blocks);
  take(kept, pairs);
  tile_counter_count = 1 + 2 * ceil_div(problem.hidden(), kSlabStep);
  take(tile_counters, tile_counter_count);
  take(amax_parts, kAmaxParts);
  const int result_bytes = y_bytes(problem);
  slab = slab_columns(problem.hidden(), int64_t{pairs} * result_bytes);
  y = matrix(pairs, ceil_div(slab, 64) * 64, result_bytes);  // Whole cache lines
  if (wants_h) h = matrix(pairs, problem.inner(), result_bytes);
  if (wants_h_codes) h_codes = matrix(pairs, problem.inner(), problem.quantises() ? 1 : 2);
  take(realigned,
       static_cast<int64_t>(larger(
           aligned_copy_bytes(copies_input(problem, true) ? problem.choices.tokens : 0, problem.hidden()),
           aligned_copy_bytes(copies_input(problem, false) ? pairs : 0, problem.inner()))));
  int64_t count = 0;
  if (!problem.quantises()) {
    if (wants_h_codes) h_scale = scales(pairs, problem.inner(), count);
    return;
  }
  if (problem.x_dtype == problem.dtype) {
    const int tokens = problem.choices.tokens;
    x_codes = matrix(tokens, problem.hidden(), 1);
    if (problem.x_scale.data == nullptr) x_scale = scales(tokens, problem.hidden(), count);
    if (problem.scheme == MoeScheme::Tensor && problem.weight_dtype == DType::I8) take(x_row_scales, tokens);
  }
  // A scale that was found earlier is never raised further, but the attempt still marks an infinite row.
  if (problem.found_h_scale) raised_scales = 1;
  if (problem.h_scale != nullptr) return;
  h_scale = scales(pairs, problem.inner(), count);
  if (wants_h) raised_scales = count;
}

ops::Scratch layer_scratch(LayOut* lay_out, const MoeProblem& problem, const ops::Launch& launch) {
  return {slices(lay_out, problem, launch).bytes()};
}

void launch_layer(LayOut* lay_out, GemmLauncher* launch_gemm, ChainLauncher* launch_chain,
                  const MoeProblem& problem, const ops::Launch& launch) {
  slices(lay_out, problem, launch).run(launch.workspace, Steps{{launch}, lay_out, launch_gemm, launch_chain});
}

}  // namespace tenon::gpu
