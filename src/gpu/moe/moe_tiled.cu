// The expert layer at prefill, on any GPU, as two grouped products.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of moe/layer.h
//
// Weights are 16-bit, int8, fp8 or MXFP4, plain or shuffled, and rows are aligned. With int8 or fp8, one more
// launch quantises h between the products.
//
// A block multiplies one block of the sorted list, whose rows it gathers as it loads, by a tile of that
// expert's weight (tiled/loop.h). In a gated product each wave has 32 gate rows and their up rows, so a lane
// has both arguments of the activation. Waves without a live row only load.
//
// Each die takes a run of the tiles that the list really has, in bands of the list's blocks, so that an
// expert's weights come to one L2 cache. The other blocks of the launch end at once.
#include "gpu/gemm/mainloop.h"
#include "gpu/gemm/operands.h"
#include "gpu/moe/epilogue.h"

namespace tenon::gpu {
namespace {

struct Schedule {
  ops::Divisor dies;
  int column_tiles;
  int band;  ///< Blocks of the list that are walked together: about those of one expert
};

/// Where a block works. Rows and columns past the last repeat it.
struct Job {
  int expert = 0, rows = 0, first_column = 0;
  const int* entries = nullptr;

  /// Has no rows if this block has no tile. The list's length is known only here, so this does the work of
  /// DieOrder and TileOrder.
  template <class Shape>
  static TENON_DEVICE Job find(const Layer& layer, const Product& product, const Schedule& schedule) {
    const int blocks = layer.sorted.totals[0] / Shape::kHeight;
    const int tiles = blocks * schedule.column_tiles;
    const int turn = schedule.dies.divide(static_cast<int>(block_index()));
    const int die = static_cast<int>(block_index()) - turn * schedule.dies.value;
    const int each = schedule.dies.divide(tiles + schedule.dies.value - 1);
    const int index = die * each + turn;
    if (turn >= each || index >= tiles) return {};
    const int first_block = index / (schedule.band * schedule.column_tiles) * schedule.band;
    const int within = index - first_block * schedule.column_tiles;
    const int height = smaller(schedule.band, blocks - first_block);
    const int block = first_block + within % height;
    return {uniform(layer.sorted.block_experts[block]), uniform(layer.block_rows[block]),
            within / height * (product.gated ? Shape::kWidth / 2 : Shape::kWidth),
            layer.sorted.pairs + int64_t{block} * Shape::kHeight};
  }

  TENON_DEVICE int entry(int row) const { return entries[smaller(row, rows - 1)]; }
  /// The column of the result that the tile's column c goes to.
  TENON_DEVICE int column(const Product& product, int c) const {
    return first_column + (product.gated ? c / 64 * 32 + c % 32 : c);
  }
  TENON_DEVICE int weight_row(const Product& product, int c) const {
    return (product.gated ? c / 32 % 2 * product.columns : 0) +
           smaller(column(product, c), product.columns - 1);
  }
};

template <class W, class Shape>
union Shared {
  OperandBuffers<Shape> buffers;
  struct {
    TileFactors<W, Shape> factors;
    int pairs[Shape::kHeight];
  } end;
};

/// The type that products with weights of type W are taken in.
template <class W>
using Operand = std::conditional_t<std::is_same_v<W, Fp4>, Bf16, W>;

template <class W, bool kBlockScales, class Shape>
TENON_DEVICE void multiply(WaveSums<Operand<W>, Shape>& sums, OperandBuffers<Shape>& buffers,
                           const MoeProblem& problem, const Product& product, const Job& job) {
  const ops::ExpertMatrices& w = product.w;
  const int chunks = w.k / kChunk<Operand<W>>;
  const int turns = ceil_div(chunks, 8);
  const int columns_left = product.columns - job.column(product, Shape::wave_column());
  const int columns = uniform(Shape::wave_row() < job.rows ? columns_left + (product.gated ? 32 : 0) : 0);
  const auto in_row = [&](int row) { return product.in_row(problem, job.entry(row)); };
  const auto weight_row = [&](int c) { return job.weight_row(product, c); };
  const ChunkLoader<Shape::kHeight, Shape::kThreads, false> rows(
      chunks, false, [&](int row) { return product.in.row<Operand<W>>(in_row(row)); });
  if constexpr (std::is_same_v<W, Fp4>) {
    const Fp4Loader weight(w, job.expert, weight_row);
    Fp4InputLoader<Shape::kHeight, Shape::kThreads> x{rows, problem.dtype == DType::F16};
    TENON_NO_UNROLL
    for (; x.term < (x.splits ? 2 : 1); ++x.term)
      multiply_tile(sums, buffers, x, weight, NoBlockScales{}, turns, columns);
  } else {
    const ChunkLoader<Shape::kWidth, Shape::kThreads, true> weight(
        chunks, w.shuffled, [&](int c) { return w.row(job.expert, weight_row(c)); });
    if constexpr (kBlockScales) {
      const BlockScales<Shape> scales(
          [&](int row) { return product.in_scale.address(in_row(row)); }, product.in_scale.block_stride,
          [&](int c) { return w.scale(job.expert, weight_row(c) / ops::kScaleBlock); },
          w.scales.column_stride);
      multiply_tile(sums, buffers, rows, weight, scales, turns, columns);
    } else {
      multiply_tile(sums, buffers, rows, weight, NoBlockScales{}, turns, columns);
    }
  }
}

template <class W, bool kBlockScales, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(Shape::kThreads, Shape::kBlocks)
    moe_tiled_kernel(const MoeProblem problem, const Layer layer, const Product product,
                     const Schedule schedule) {
  static_assert(Shape::kWaveWidth == 64, "a wave has a group of gate rows and one of up rows");
  static_assert(Shape::kThreads == 2 * Shape::kWidth, "two threads share a row of an MXFP4 weight");
  auto& shared = large_shared<Shared<W, Shape>>();
  await_inputs();
  const Job job = Job::find<Shape>(layer, product, schedule);
  if (job.rows == 0) return;
  WaveSums<Operand<W>, Shape> sums;
  multiply<W, kBlockScales>(sums, shared.buffers, problem, product, job);

  const int thread = thread_index();
  if (thread < job.rows) {
    shared.end.factors.rows[thread] = product.row_factor(problem, job.entry(thread));
    shared.end.pairs[thread] = Product::pair(problem, job.entry(thread));
  }
  if (thread < Shape::kWidth) {
    const int row = job.weight_row(product, thread);
    shared.end.factors.columns[thread] = {product.column_factor(problem, job.expert, row),
                                          product.bias(job.expert, row)};
  }
  __syncthreads();
  const int own_column = job.column(product, Shape::wave_column() + 8 * lane_quad());
  sums.drain(job.rows, [&](int row, const Floats(&groups)[2]) {
    Floats values = shared.end.factors.results(groups[0], row, 0);
    const Floats second = shared.end.factors.results(groups[1], row, 1);
    const int end = smaller(own_column + (product.gated ? 32 : 64), product.columns);
    TENON_NO_UNROLL
    for (int column = own_column; column < end; column += 32, values = second)
      write_results<W>(problem, layer, product, shared.end.pairs[row], column, values,
                       [&] { return second; });
  });
}

/// The large tile is left out where it is no higher than the medium one.
using HighTile = std::conditional_t<(LargeTile::kHeight > MediumTile::kHeight), LargeTile, MediumTile>;

template <class W, bool kBlockScales, class Shape>
void launch_tiles(const MoeProblem& problem, const Layer& layer, const Product& product,
                  const ops::Launch& launch) {
  const int dies = launch.device->dies;
  const Schedule schedule{
      ops::Divisor(dies), ceil_div(product.columns, product.gated ? Shape::kWidth / 2 : Shape::kWidth),
      clamped(ceil_div(problem.choices.pairs() / problem.choices.experts, Shape::kHeight), 1, 8)};
  const int64_t tiles = int64_t{layer.most_blocks} * schedule.column_tiles;
  if (tiles > ops::kMaxLength)
    throw ops::Error{StatusCode::Unsupported, "a product has more than 2^29 tiles"};
  launch_kernel(moe_tiled_kernel<W, kBlockScales, Shape>,
                {ceil_div(tiles, dies) * dies, Shape::kThreads, sizeof(Shared<W, Shape>)}, launch, problem,
                layer, product, schedule);
}

template <class W, bool kBlockScales>
void launch_in_shape(const MoeProblem& problem, const Layer& layer, const Product& product,
                     const ops::Launch& launch) {
  if (launch.config == HighTile::kConfig)
    return launch_tiles<W, kBlockScales, HighTile>(problem, layer, product, launch);
  launch_tiles<W, kBlockScales, MediumTile>(problem, layer, product, launch);
}

void launch_product(const MoeProblem& problem, const Layer& layer, const Product& product,
                    const ops::Launch& launch) {
  if (problem.scheme == MoeScheme::Mxfp4) return launch_in_shape<Fp4, false>(problem, layer, product, launch);
  if (problem.scheme == MoeScheme::Block) return launch_in_shape<Fp8, true>(problem, layer, product, launch);
  with_operand_type(problem.weight_dtype,
                    [&]<class W>(W /*tag*/) { launch_in_shape<W, false>(problem, layer, product, launch); });
}

/// Only a scale for the whole of h is raised by the first product; moe_quantize_h finds the others itself.
Layer lay_out(const MoeProblem& problem, const Config& config, void* workspace) {
  Layer layer(problem, config.block_m, true, problem.quantises() || problem.dtype == DType::F16, workspace);
  if (problem.scheme != MoeScheme::Tensor) layer.raised_scales = 0;
  return layer;
}

ops::Need needs(const MoeProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (problem.scheme == MoeScheme::Block && problem.gated() && problem.inner() % 32 != 0)
    return "an intermediate size that is a multiple of 32";
  return ops::unless(problem.aligned(), "rows that are aligned to 16 bytes");
}

double cost(const MoeProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  const double load = static_cast<double>(problem.choices.pairs()) / problem.choices.experts;
  return 2 * larger(1.0, load / config.block_m) * config.block_m / 128;
}

constexpr Config kConfigs[] = {MediumTile::kConfig, HighTile::kConfig};
const ops::Entry<MoeProblem> kEntry({.name = "gpu.moe_tiled",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .cost = cost,
                                     .workspace = moe_workspace<lay_out>,
                                     .launch = launch_moe<lay_out, launch_product>});

}  // namespace
}  // namespace tenon::gpu
