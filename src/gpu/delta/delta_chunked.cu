// The gated delta rule at prefill, in chunks of 32 tokens. For a chunk that is entered with the state S, let
// Q+ and K+ be q and k times the decays since its start, and K' be k times those up to its end. With A and P
// the lower triangles of the decayed k_i . k_j and q_i . k_j:
//
//   [W | U0] = (I + diag(beta) A)^-1 diag(beta) [K+ | V]                                      prepare.h
//   U = U0 - W S^T;   O = Q+ S^T + P U;   S = S diag(the chunk's decay) + U^T K'              scan.h
//   out = O, or its gated norm
//
// Only the second line is serial, and its blocks share out the rows of S. The others have a block for each
// chunk and head. Operands are bf16, whatever the inputs are; the solve and the state stay in fp32. Records
// (chunk.h) pass through the workspace, for as many heads at a time as it holds.
#include "gpu/delta/prepare.h"
#include "gpu/delta/scan.h"

namespace tenon::gpu {
namespace {

using Table = ChunkTable<ChunkRecord>;

__global__ void TENON_LAUNCH_BOUNDS(ChunkPreparation::kThreads, kWave == 32 ? 3 : 2)
    delta_prepare_kernel(const DeltaProblem problem, const Table table) {
  __shared__ ChunkPreparation::Smem smem;
  grid_dependency_wait();
  const Chunk<ChunkRecord> chunk(problem, table);
  if (chunk.tokens > 0 && chunk.s.slot >= 0) ChunkPreparation(problem, chunk, smem).run();
}

__global__ void __launch_bounds__(kDeltaSize / 16 * kWave)
    delta_scan_kernel(const DeltaProblem problem, const Table table, const int slices, const bool aligned) {
  const int item = quotient(block_number(), slices), index = quotient(item, table.heads);
  const int head = table.first_head + item - index * table.heads;
  const int first_row =
      16 * ((block_number() - item * slices) * static_cast<int>(blockDim.x) / kWave + wave_index());
  grid_dependency_wait();
  const DeltaSequence s = uniform(problem.sequence(index));
  if (s.length == 0 || s.slot < 0) return;
  StateScan(problem, s, head, first_row, aligned).run(table.of(s, head), large_smem<StateScan::Smem>());
}

/// A thread reads a column of the output, and after a transpose in smem four threads write each token.
__global__ void __launch_bounds__(kDeltaSize)
    delta_output_kernel(const DeltaProblem problem, const Table table, const bool aligned) {
  __shared__ Pack rows[kChunkTokens][kDeltaSize / 8 + 4];
  grid_dependency_wait();
  const Chunk<ChunkRecord> chunk(problem, table);
  if (chunk.tokens == 0) return;
  const bool padding = chunk.s.slot < 0;
  TENON_UNROLL
  for (int i = 0; i < kChunkTokens / 8; ++i) {
    const Pack eight =
        padding || thread_index() >= problem.v.size ? Pack{} : chunk.record->values[thread_index()][i];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e)
      reinterpret_cast<Bf16*>(rows[8 * i + e])[thread_index()] = element<Bf16>(eight, e);
  }
  __syncthreads();

  const int t = thread_index() / 4, token = chunk.s.first + chunk.first + t;
  const int width = t < chunk.tokens ? problem.v.size : 0;
  const bool normalises = problem.norm.normalises && !padding;
  const auto column = [](int i) { return 32 * i + thread_index() % 4 * 8; };
  Pack values[kKeySteps], gates[kKeySteps];
  float squares = 0;
  TENON_UNROLL
  for (int i = 0; i < kKeySteps; ++i) {
    gates[i] = load(problem.norm.gate.row<F16>(token, chunk.head) + column(i),
                    normalises ? width - column(i) : 0, aligned);
    values[i] = rows[t][column(i) / 8];
    squares = sum_of_squares(to_floats<Bf16>(values[i]), squares);
  }
  const float factor = rms_scale(group_sum(squares, 4), problem.v.size, problem.norm.eps);
  TENON_UNROLL
  for (int i = 0; i < kKeySteps; ++i) {
    Floats result = to_floats<Bf16>(values[i]);
    if (normalises)
      result = gated(problem.norm, scaled(result, factor), to_floats(problem.dtype, gates[i]), column(i),
                     width - column(i), aligned);
    store(problem.out.row<F16>(token, chunk.head) + column(i), from_floats(problem.dtype, result),
          width - column(i), aligned);
  }
  if (!padding && chunk.first + chunk.tokens == chunk.s.length)
    keep_histories(problem, chunk.s, chunk.head, thread_index());
}

void launch_chunked(const DeltaProblem& problem, const ops::Launch& launch) {
  const int slices = ceil_div(problem.v.size, launch.config.block_m);
  const bool aligned =
      problem.v.size % 8 == 0 && problem.out.aligned(2) && is_aligned(problem.norm, problem.dtype);
  Table::each(problem, launch, [&](const Table& table) {
    const Grid each_record{table.chunks * table.heads, kDeltaSize};
    launch_kernel(delta_prepare_kernel, each_record, launch, problem, table);
    launch_kernel(
        delta_scan_kernel,
        {problem.batch * table.heads * slices, launch.config.block_m / 16 * kWave, sizeof(StateScan::Smem)},
        launch, problem, table, slices, problem.state_aligned());
    launch_kernel(delta_output_kernel, each_record, launch, problem, table, aligned);
  });
}

/// The smaller tile is for blocks that have an SM each. With fewer rows, too few waves would share the
/// staging.
double cost(const DeltaProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int prompts = clamped((problem.tokens - problem.batch) / 512, 1, problem.batch);
  const double blocks = 1.0 * prompts * problem.heads * ceil_div(problem.v.size, config.block_m);
  return kFewTokens + 0.5 + 1e-3 * config.block_m * (blocks <= device.sms ? 1 : -1) +
         (blocks <= device.sms ? 0 : 0.3);
}

constexpr Config tile(int rows) { return {.block_m = rows, .block_n = kChunkTokens}; }
constexpr Config kConfigs[] = {tile(64), tile(128)};
const ops::Entry<DeltaProblem> kEntry({.name = "gpu.delta_chunked",
                                       .configs = kConfigs,
                                       .needs = Table::needs,
                                       .cost = cost,
                                       .scratch = Table::scratch,
                                       .launch = launch_chunked});

ops::Need mixed_needs(const DeltaProblem& problem, const ops::DeviceInfo& device) {
  if (const ops::Need need = needs_mix(problem)) return need;
  return Table::needs(problem, device);
}

double mixed_cost(const DeltaProblem& /*problem*/, const ops::DeviceInfo& /*device*/,
                  const Config& /*config*/) {
  return kFewTokens + 0.25;
}

std::vector<ops::Part<DeltaProblem>> parts(const DeltaProblem& problem, const ops::DeviceInfo& /*device*/) {
  return short_and_long(problem, "gpu.delta_chunked");
}

const ops::Entry<DeltaProblem> kMixedEntry(
    {.name = "gpu.delta_mixed", .needs = mixed_needs, .cost = mixed_cost, .parts = parts});

}  // namespace
}  // namespace tenon::gpu
