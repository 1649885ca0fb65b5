// The expert layer at prefill, on any GPU, as two grouped GEMMs.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of layer.h
//
// Weights are 16-bit, int8, fp8 or MXFP4, plain or shuffled, or else packed. Rows are aligned. With int8 or
// fp8, one more launch quantises h between the GEMMs.
//
// A block multiplies one block of the sorted list, whose rows it gathers as it loads, by a tile of that
// expert's weight (gpu/gemm/mainloop.h). In a gated GEMM each wave has 32 gate rows and their up rows, so a
// lane has both arguments of the activation. Waves without a live row only load.
//
// Each of AMD's dies (XCDs) takes a run of the tiles that the list really has, in raster groups of the list's
// blocks, so that an expert's weights come to one L2 cache. The other blocks of the launch end at once.
#include "gpu/gemm/mainloop.h"
#include "gpu/gemm/operands.h"
#include "gpu/moe/epilogue.h"
#include "ops/moe/plan.h"

namespace tenon::gpu {
namespace {

struct Schedule {
  ops::Divisor dies;
  int n_blocks;
  int raster_group;  ///< In blocks of the list: about those of one expert
};

/// Where a block works. Rows and columns past the last repeat it.
struct WorkTile {
  int expert = 0, rows = 0, first_column = 0;
  const int* entries = nullptr;

  /// Has no rows if this block has no tile. The list's length is known only here, so this does the work of
  /// XcdOrder and RasterOrder.
  template <class Shape>
  static TENON_DEVICE WorkTile find(const Layer& layer, const GroupedGemm& gemm, const Schedule& schedule) {
    const int blocks = layer.sorted.totals[0] / Shape::kBlockM;
    const int tiles = blocks * schedule.n_blocks;
    const int local = schedule.dies.divide(block_number());
    const int die = block_number() - local * schedule.dies.value;
    const int each = schedule.dies.divide(tiles + schedule.dies.value - 1);
    const int index = die * each + local;
    if (local >= each || index >= tiles) return {};
    const int first_block = index / (schedule.raster_group * schedule.n_blocks) * schedule.raster_group;
    const int within = index - first_block * schedule.n_blocks;
    const int height = smaller(schedule.raster_group, blocks - first_block);
    const int block = first_block + within % height;
    return {uniform(layer.sorted.block_experts[block]), uniform(layer.block_rows[block]),
            gemm.first_column + within / height * (gemm.gated ? Shape::kBlockN / 2 : Shape::kBlockN),
            layer.sorted.pairs + int64_t{block} * Shape::kBlockM};
  }

  TENON_DEVICE int entry(int row) const { return entries[smaller(row, rows - 1)]; }
  /// The column of the result that the tile's column c goes to.
  TENON_DEVICE int column(const GroupedGemm& gemm, int c) const {
    return first_column + (gemm.gated ? c / 64 * 32 + c % 32 : c);
  }
  TENON_DEVICE int weight_row(const GroupedGemm& gemm, int c) const {
    return (gemm.gated ? c / 32 % 2 * gemm.columns : 0) + smaller(column(gemm, c), gemm.columns - 1);
  }
};

template <class W, class Shape>
union Smem {
  OperandBuffers<Shape> buffers;
  struct {
    EpilogueScales<W, Shape> factors;
    int pairs[Shape::kBlockM];
  } epilogue;
};

template <class W, bool kBlockScales, class Shape>
TENON_DEVICE void multiply(Accumulators<Operand<W>, Shape>& acc, OperandBuffers<Shape>& buffers,
                           const MoeProblem& problem, const GroupedGemm& gemm, const WorkTile& work) {
  const ops::ExpertMatrices& w = gemm.w;
  const int chunks = kIsPacked<W> ? ceil_div(w.k, 8) : w.k / kChunk<Operand<W>>;
  const int k_blocks = ceil_div(chunks, 8);
  const int columns_left = gemm.columns - work.column(gemm, Shape::wave_column());
  const int columns = uniform(Shape::wave_row() < work.rows ? columns_left + (gemm.gated ? 32 : 0) : 0);
  const auto in_row = [&](int row) { return gemm.in_row(problem, work.entry(row)); };
  const auto weight_row = [&](int c) { return work.weight_row(gemm, c); };
  const ChunkLoader<Shape::kBlockM, Shape::kThreads, false, Shape::kCopies && !std::is_same_v<W, Fp4>> rows(
      chunks, false, [&](int row) { return gemm.in.row<Operand<W>>(in_row(row)); });
  if constexpr (kIsPacked<W>) {
    const PackedLoader<Operand<W>> weight(w.packed, work.expert, weight_row);
    mainloop(acc, buffers, rows, weight, NoBlockScales{}, k_blocks, columns);
  } else if constexpr (std::is_same_v<W, Fp4>) {
    const Fp4Loader weight(w, work.expert, weight_row);
    Fp4InputLoader<Shape::kBlockM, Shape::kThreads> x{rows, problem.dtype == DType::F16};
    TENON_NO_UNROLL
    for (; x.term < (x.splits ? 2 : 1); ++x.term)
      mainloop(acc, buffers, x, weight, NoBlockScales{}, k_blocks, columns);
  } else {
    const ChunkLoader<Shape::kBlockN, Shape::kThreads, true, Shape::kCopies> weight(
        chunks, w.shuffled, [&](int c) { return w.row(work.expert, weight_row(c)); });
    if constexpr (kBlockScales) {
      const BlockScales<Shape> scales(
          [&](int row) { return gemm.in_scale.address(in_row(row)); }, gemm.in_scale.block_stride,
          [&](int c) { return w.scales_of(work.expert).address(weight_row(c) / ops::kScaleBlock); },
          w.scales_of(work.expert).block_stride);
      mainloop(acc, buffers, rows, weight, scales, k_blocks, columns);
    } else {
      mainloop(acc, buffers, rows, weight, NoBlockScales{}, k_blocks, columns);
    }
  }
}

template <class W, bool kBlockScales, class Shape>
__global__ void TENON_LAUNCH_BOUNDS(Shape::kThreads, Shape::kBlocks)
    moe_tiled_kernel(const MoeProblem problem, const Layer layer, const GroupedGemm gemm,
                     const Schedule schedule) {
  static_assert(Shape::kWaveN == 64, "a wave has a group of gate rows and one of up rows");
  static_assert(Shape::kThreads == 2 * Shape::kBlockN, "two threads share a row of a weight that is widened");
  auto& smem = large_smem<Smem<W, Shape>>();
  grid_dependency_wait();
  const WorkTile work = WorkTile::find<Shape>(layer, gemm, schedule);
  if (work.rows == 0) return;
  Accumulators<Operand<W>, Shape> acc;
  multiply<W, kBlockScales>(acc, smem.buffers, problem, gemm, work);

  const int thread = thread_index();
  if (thread < work.rows) {
    smem.epilogue.factors.rows[thread] = gemm.row_factor(problem, work.entry(thread));
    smem.epilogue.pairs[thread] = GroupedGemm::pair(problem, work.entry(thread));
  }
  if (thread < Shape::kBlockN) {
    const int row = work.weight_row(gemm, thread);
    smem.epilogue.factors.columns[thread] = {gemm.column_factor(problem, work.expert, row),
                                             gemm.bias(work.expert, row)};
  }
  __syncthreads();
  const int own = Shape::wave_column() + 8 * lane_quad(), own_column = work.column(gemm, own);
  acc.drain(work.rows, [&](int row, const Floats(&groups)[2]) {
    Floats values = smem.epilogue.factors.results(groups[0], row, own);
    const Floats second = smem.epilogue.factors.results(groups[1], row, own + 32);
    const int end = smaller(own_column + (gemm.gated ? 32 : 64), gemm.columns);
    TENON_NO_UNROLL
    for (int column = own_column; column < end; column += 32, values = second)
      write_results<W>(problem, layer, gemm, smem.epilogue.pairs[row], column, values,
                       [&] { return second; });
  });
}

void launch_gemm(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                 const ops::Launch& launch) {
  const Config& config = launch.config;
  const int dies = launch.device->dies;
  const Schedule schedule{
      ops::Divisor(dies),
      ceil_div(gemm.columns - gemm.first_column, gemm.gated ? config.block_n / 2 : config.block_n),
      clamped(ceil_div(problem.choices.pairs() / problem.choices.experts, config.block_m), 1, 8)};
  const int64_t tiles = int64_t{layer.most_blocks} * schedule.n_blocks;
  if (tiles > ops::kMaxLength)
    throw ops::Error{StatusCode::Unsupported, "a product has more than 2^29 tiles"};
  with_tile<TallTile, MediumTile>(config, [&]<class Shape>(Shape /*tag*/) {
    const auto run = [&](auto* kernel, int smem_bytes) {
      launch_kernel(kernel, {ceil_div(tiles, dies) * dies, Shape::kThreads, smem_bytes}, launch, problem,
                    layer, gemm, schedule);
    };
    const auto by = [&]<class W>(W /*tag*/) {
      run(moe_tiled_kernel<W, false, Shape>, sizeof(Smem<W, Shape>));
    };
    if (gemm.w.packed) return with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) { by(Packed<T>{}); });
    if (problem.scheme == MoeScheme::Block)
      return run(moe_tiled_kernel<Fp8, true, Shape>, sizeof(Smem<Fp8, Shape>));
    problem.scheme == MoeScheme::Mxfp4 ? by(Fp4{}) : with_operand_type(problem.weight_dtype, by);
  });
}

/// Only a scale for the whole of h is raised by the first GEMM; moe_quantize_h finds the others itself.
Layer lay_out(const MoeProblem& problem, const ops::Launch& launch, void* workspace) {
  Layer layer(problem, launch.config.block_m, true, problem.quantises() || problem.dtype == DType::F16,
              workspace);
  if (problem.scheme != MoeScheme::Tensor) layer.raised_scales = 0;
  return layer;
}

ops::Need needs(const MoeProblem& problem, const ops::DeviceInfo& /*device*/) {
  if (problem.scheme == MoeScheme::Block && problem.gated() && problem.inner() % 32 != 0)
    return "an intermediate size that is a multiple of 32";
  return ops::unless(problem.aligned(), "rows that are aligned to 16 bytes");
}

double cost(const MoeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const ops::MoeLoad load(problem, device);
  const double weights = 1.0 * problem.w1.n * problem.w1.k + 1.0 * problem.w2.n * problem.w2.k;
  const double work = load.blocks(config.block_m) * weights / config.block_n * tile_work(config);
  return 20 + ops::well_overlapped(load.reading, 0.43e-6 * work / device.sms);
}

constexpr Config kConfigs[] = {MediumTile::kConfig, TallTile::kConfig};
const ops::Entry<MoeProblem> kEntry({.name = "gpu.moe_tiled",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .cost = cost,
                                     .scratch = moe_scratch<lay_out>,
                                     .launch = launch_moe<lay_out, launch_gemm>});

double packed_cost(const ops::PackedMoeProblem& problem, const ops::DeviceInfo& device,
                   const Config& config) {
  return 1.3 * cost(problem, device, config);
}

const ops::Entry<ops::PackedMoeProblem> kPackedEntry({.name = "gpu.packed_moe_tiled",
                                                      .configs = kConfigs,
                                                      .cost = packed_cost,
                                                      .scratch = moe_scratch<lay_out>,
                                                      .launch = launch_moe<lay_out, launch_gemm>});

}  // namespace
}  // namespace tenon::gpu
