// The gated delta rule at prefill on wgmma, in chunks of 32 tokens, for heads of 128. For a chunk that is
// entered with the state S, let Q+ and K+ be q and k times the decays since its start, and K' be k times
// those up to its end. With A and P the lower triangles of the decayed k_i . k_j and q_i . k_j:
//
//   T = (I + diag(beta) A)^-1 diag(beta)                                                         prepare.h
//   R = V - K+ S^T;   U = T R;   O = Q+ S^T + P U;   S = S diag(the chunk's decay) + U^T K'      scan.h
//
// The first launch has a block for each chunk and head, and is bound by memory. The second is serial in the
// chunks. Operands are bf16, whatever the inputs are; the inverse and the state stay in fp32. Records
// (record.h) pass through the workspace, for as many heads at a time as it holds.
#include "hopper/delta/prepare.h"
#include "hopper/delta/scan.h"

namespace tenon::hopper::delta {
namespace {

using Table = ChunkTable<Record>;

constexpr int kRowWords = 256, kRecordRows = sizeof(Record) / (2 * kRowWords);  ///< As TMA sees a record

constexpr int blocks_per_sm(bool by_column) { return by_column ? 3 : 4; }

template <bool kByColumn>
__global__ void __launch_bounds__(kWarpgroup, blocks_per_sm(kByColumn))
    delta_prepare_kernel(const __grid_constant__ DeltaProblem problem, const Table table, const int ahead) {
  grid_dependency_wait();
  const Chunk<Record> chunk(problem, table);
  if (chunk.tokens > 0 && chunk.s.slot >= 0)
    Preparation<kByColumn>(problem, chunk, dynamic_smem<typename Preparation<kByColumn>::Smem>()).run(ahead);
}

template <class T>
__global__ void __launch_bounds__(kScanners + kWriters, 1)
    delta_scan_kernel(const __grid_constant__ TensorMap records, const __grid_constant__ DeltaProblem problem,
                      const Table table) {
  auto& smem = dynamic_smem<ScanSmem>();
  // An engine's prompts follow its decodes, and should start first.
  const int from_end = quotient(block_number(), table.heads);
  const int head = table.first_head + block_number() - from_end * table.heads;
  if (thread_index() < kStages) {
    smem.loaded[thread_index()].init(1);
    smem.scanned[thread_index()].init(kScanners);
    Mbarrier::fence_init();
  }
  __syncthreads();
  grid_dependency_wait();
  const DeltaSequence s = uniform(problem.sequence(problem.batch - 1 - from_end));
  if (s.length == 0) return;
  if (uniform(wave_index()) < kScanners / kWave) {
    setmaxnreg_inc<176>();
    if (s.slot >= 0) StateScan(problem, s, head).run(smem);
  } else {
    setmaxnreg_dec<80>();
    const OutputWriter<T> writer(problem, s, head);
    if (s.slot < 0) return writer.write_zeros();
    const auto first = static_cast<int>(table.of(s, head) - table.records);
    const auto refill = [&](int chunk, PipelineState<kStages> stage) {
      if (chunk * kChunkTokens >= s.length) return;
      smem.loaded[stage].arrive_expect_tx(sizeof(Record));
      tma_load(&smem.stages[stage], records, {0, (first + chunk) * kRecordRows}, smem.loaded[stage], true);
    };
    for (int chunk = 0; chunk < kStages && thread_index() == kScanners; ++chunk) refill(chunk, chunk);
    if (thread_index() >= kScanners + kWarpgroup)
      keep_histories(problem, s, head, thread_index() % kWarpgroup);
    writer.run(smem, refill);
  }
}

void launch_chunked(const DeltaProblem& problem, const ops::Launch& launch) {
  Table::each(problem, launch, [&](const Table& table) {
    const int count = table.chunks * table.heads;
    launch_kernel(
        problem.a.by_column ? delta_prepare_kernel<true> : delta_prepare_kernel<false>,
        {count, kWarpgroup, sizeof(Preparation<true>::Smem)}, launch, problem, table,
        kChunkTokens * ceil_div(blocks_per_sm(problem.a.by_column) * launch.device->sms, table.heads));
    const TensorMap records = tensor_map(
        table.records, {{{kRowWords, 1, kRowWords}, {int64_t{count} * kRecordRows, kRowWords, kRecordRows}}},
        false);
    with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
      launch_kernel(delta_scan_kernel<T>,
                    {problem.batch * table.heads, kScanners + kWriters, sizeof(ScanSmem)}, launch, records,
                    problem, table);
    });
  });
}

ops::Need needs(const DeltaProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  bool regular = problem.k.size == kDeltaSize && problem.v.size == kDeltaSize && problem.state_aligned() &&
                 is_aligned(problem.norm, problem.dtype) && ops::is_aligned(problem.conv_weight.data, 16);
  for (const ops::Rows& rows : {problem.q.rows, problem.k.rows, problem.v.rows, problem.out})
    regular &= rows.aligned(2);
  if (!regular) return "aligned heads of 128";
  if (problem.a.by_column) {
    if (problem.a_log.data == nullptr || problem.lower_bound == 0 || problem.lower_bound < kLeastBound ||
        !problem.l2_norm)
      return "a decay for each head, or else l2_norm and a lower bound of -5 or more";
    if (problem.a.dtype == DType::F32 || !problem.a.rows.aligned(2) ||
        !ops::is_aligned(problem.dt_bias.data, 16))
      return "aligned 16-bit rows in a, and an aligned dt_bias";
  }
  return Table::needs(problem, device);
}

ops::Need mixed_needs(const DeltaProblem& problem, const ops::DeviceInfo& device) {
  if (const ops::Need need = needs(problem, device)) return need;
  return needs_mix(problem);
}

/// In the unit of gpu.delta_recurrent, and just below the portable kernel's.
template <bool kMixed>
double cost(const DeltaProblem& /*problem*/, const ops::DeviceInfo& /*device*/, const Config& /*config*/) {
  return kFewTokens + (kMixed ? 0.1 : 0.2);
}

std::vector<ops::Part<DeltaProblem>> parts(const DeltaProblem& problem, const ops::DeviceInfo& /*device*/) {
  return short_and_long(problem, "hopper.delta_chunked");
}

constexpr Config kConfigs[] = {{.block_m = kDeltaSize, .block_n = kChunkTokens, .stages = kStages}};
const ops::Entry<DeltaProblem> kEntry({.name = "hopper.delta_chunked",
                                       .configs = kConfigs,
                                       .needs = needs,
                                       .cost = cost<false>,
                                       .scratch = Table::scratch,
                                       .launch = launch_chunked});
const ops::Entry<DeltaProblem> kMixedEntry(
    {.name = "hopper.delta_mixed", .needs = mixed_needs, .cost = cost<true>, .parts = parts});

}  // namespace
}  // namespace tenon::hopper::delta
