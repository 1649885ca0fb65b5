// The expert layer at decode, where the time is that of reading the active experts once. It takes any call.
//
//   h = f(x w1[e]^T);   y = h w2[e]^T      in the launches of layer.h
//
// Weights are plain or shuffled. A bf16 h needs no launch of its own: the first grouped GEMM raises its
// scales, and the second quantises it as it loads.
//
// A block takes up to kBlockM pairs of one expert. Its waves each own a strip of 32 weight rows (strip.h), or
// if K is long, several run split-K on one strip and reduce their accumulators through smem in a fixed order.
// Blocks past the end of the sorted list end at once.
#include <bit>

#include "gpu/gemm/epilogue.h"
#include "gpu/moe/epilogue.h"
#include "gpu/moe/strip.h"
#include "ops/moe/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 4;
constexpr int kThreads = kWaves * kWave;
constexpr int kKBlockBytes = 128;

struct Schedule {
  ops::Divisor splits;  ///< Waves on a strip; a power of two
  ops::Divisor n_blocks;
};

TENON_INLINE int strip_columns(const GroupedGemm& gemm) { return gemm.gated ? 16 : 32; }

template <int kBlockM>
struct Smem {
  alignas(16) float acc[kWaves][kBlockM][32 + 4];
  alignas(16) FloatPair columns[kWaves][32];  ///< Each row's factor and bias
  float rows[kBlockM];
  int pairs[kBlockM];
};

/// A thread finishes eight columns of one token at a time.
template <class W, int kBlockM>
TENON_DEVICE void epilogue(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                           const Schedule& schedule, const Smem<kBlockM>& smem, int tokens,
                           int first_column) {
  const int splits = schedule.splits.value;
  const int packs = strip_columns(gemm) / 8;
  const int strip = thread_index() % 16 / 4;
  const int pack = thread_index() % 4;
  const int column = first_column + strip * strip_columns(gemm) + 8 * pack;
  if (strip * splits >= kWaves || pack >= packs || column >= gemm.columns) return;
  for (int token = thread_index() / 16; token < tokens; token += kThreads / 16) {
    const auto results = [&](int first_row) {
      Floats acc{};
      TENON_NO_UNROLL
      for (int wave = strip * splits; wave < (strip + 1) * splits; ++wave) {
        const Floats terms =
            to_floats<float>(*reinterpret_cast<const Raw<float>*>(&smem.acc[wave][token][first_row]));
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) acc.v[e] = add_acc<W>(acc.v[e], terms.v[e]);
      }
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) {
        const FloatPair own = smem.columns[strip * splits][first_row + e];
        acc.v[e] = Column<W>(own.low, own.high).result(acc.v[e], smem.rows[token]);
      }
      return acc;
    };
    // Columns past the last repeat it.
    write_results<W>(problem, layer, gemm, smem.pairs[token], column, results(8 * pack),
                     [&] { return results(16 + 8 * pack); });
  }
}

/// The blocks that an SM's registers hold.
template <class W, class In, int kBlockM>
constexpr int blocks_per_sm() {
  if (!std::is_same_v<W, Fp4>) return kBlockM == kLaneRows ? 4 : 3;
  if (kBlockM > kLaneRows || std::is_same_v<In, F16>) return 2;
  return kWave == 32 ? 4 : 3;
}
template <class W, class In, int kBlockM>
constexpr int kBlocksPerSm = blocks_per_sm<W, In, kBlockM>();

template <class W, class In, int kBlockM, bool kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, (kBlocksPerSm<W, In, kBlockM>))
    moe_stream_kernel(const MoeProblem problem, const Layer layer, const GroupedGemm gemm,
                      const Schedule schedule) {
  using Work = Strip<W, In, kBlockM, kAligned>;
  __shared__ Smem<kBlockM> smem;
  const int wave = uniform(wave_index());
  const int splits = schedule.splits.value;
  const int block = schedule.n_blocks.divide(block_number());
  const int first_column = (block_number() - block * schedule.n_blocks.value) *
                           schedule.splits.divide(kWaves) * strip_columns(gemm);
  const int* const list = layer.sorted.pairs + int64_t{block} * kBlockM;
  grid_dependency_wait();
  const int listed = layer.sorted.totals[0];
  const StripPlace place{layer.sorted.block_experts[block], layer.block_rows[block],
                         first_column + schedule.splits.divide(wave) * strip_columns(gemm)};
  int entries[Work::kTokenFrags];
  TENON_UNROLL
  for (int t = 0; t < Work::kTokenFrags; ++t) entries[t] = list[t * kLaneRows + lane_row()];
  const int own_entry = list[thread_index() % kBlockM];
  if (block * kBlockM >= listed) return;

  const int line = lane() % 32;
  const FloatPair column{gemm.column_factor(problem, place.expert, place.row(gemm, line)),
                         gemm.bias(place.expert, place.row(gemm, line))};
  const float row_factor = thread_index() < place.tokens ? gemm.row_factor(problem, own_entry) : 0;

  const Work work(problem, gemm, place, entries);
  typename Work::Acc acc = {};
  if (place.first_column < gemm.columns) work.multiply(acc, wave & (splits - 1), splits);

  TENON_UNROLL
  for (int r = 0; r < 2; ++r) {
    each_acc(acc[r], [&](float& sum, int i, int t, int j) {
      smem.acc[wave][t * kLaneRows + kLaneColumns * lane_quad() + j][16 * r + i * kLaneRows + lane_row()] =
          sum;
    });
  }
  if (lane() < 32) smem.columns[wave][line] = column;
  if (thread_index() < place.tokens) {
    smem.rows[thread_index()] = row_factor;
    smem.pairs[thread_index()] = GroupedGemm::pair(problem, own_entry);
  }
  __syncthreads();
  epilogue<W>(problem, layer, gemm, schedule, smem, place.tokens, first_column);
}

/// The most splits that leave each wave three K blocks.
int most_splits(const ops::ExpertMatrices& w) {
  return static_cast<int>(
      std::bit_floor<unsigned>(clamped(ceil_div(w.row_bytes, kKBlockBytes) / 3, 1, kWaves)));
}

void launch_gemm(const MoeProblem& problem, const Layer& layer, const GroupedGemm& gemm,
                 const ops::Launch& launch) {
  const int splits = smaller(launch.config.splits, most_splits(gemm.w));
  const int n_blocks = ceil_div(ceil_div(gemm.columns, strip_columns(gemm)), kWaves / splits);
  const auto multiply = [&]<class W, class In>(W /*weights*/, In /*input*/) {
    auto* kernel = layer.sorted.block == 32 ? moe_stream_kernel<W, In, 32, true>
                                            : moe_stream_kernel<W, In, kLaneRows, true>;
    if (!problem.aligned()) kernel = moe_stream_kernel<W, In, 32, false>;
    launch_kernel(kernel, {int64_t{layer.most_blocks} * n_blocks, kThreads}, launch, problem, layer, gemm,
                  Schedule{ops::Divisor(splits), ops::Divisor(n_blocks)});
  };
  if (problem.quantises()) {
    const auto by = [&](auto codes) {
      gemm.first || layer.has_h_codes() ? multiply(codes, codes) : multiply(codes, Bf16{});
    };
    problem.weight_dtype == DType::I8 ? by(I8{}) : by(Fp8{});
  } else {
    with_16_bit_type(problem.dtype, [&](auto tag) {
      problem.scheme == MoeScheme::Mxfp4 ? multiply(Fp4{}, tag) : multiply(tag, tag);
    });
  }
}

Layer lay_out(const MoeProblem& problem, const Config& config, void* workspace) {
  Layer layer(problem, config.block_m, true, problem.dtype == DType::F16, workspace);
  if (layer.has_h_codes() && problem.scheme != MoeScheme::Tensor) layer.raised_scales = 0;
  return layer;
}

/// Split-K makes blocks short, so that the last ones leave little of the GPU idle. Widening fp4 bounds the
/// time by itself, so there the further reductions show.
double cost(const MoeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  if (config.block_m < 32 && !problem.aligned()) return ops::kUnfit;
  if (config.splits > larger(most_splits(problem.w1), most_splits(problem.w2))) return ops::kUnfit;
  const bool fp4 = problem.scheme == MoeScheme::Mxfp4;
  double turns = 0;  // Of all strips, for one block of the list
  double tail = 0;   // Of one wave, in both products
  for (const ops::ExpertMatrices* w : {&problem.w1, &problem.w2}) {
    const double splits = smaller(config.splits, most_splits(*w));
    turns += w->n / 32.0 * (1.0 * w->row_bytes / kKBlockBytes + (fp4 ? 0.88 : 0.122) * splits);
    tail += w->row_bytes / (kKBlockBytes * splits);
  }
  const double turn = (0.0701 + 2.36e-3 * config.block_m) * (fp4 ? 2.18 : problem.quantises() ? 1.146 : 1);
  const ops::MoeLoad load(problem, device);
  const double busy = load.blocks(config.block_m) * turns * turn * (1 + 0.095 / config.splits) / device.sms;
  return 6.76 + ops::well_overlapped(load.reading, busy) + tail * (fp4 ? 0.748 : 0.416);
}

/// The splits are those of the GEMM with the longer K.
constexpr auto kConfigs =
    ops::with_splits({{.block_m = kLaneRows, .block_n = 32}, {.block_m = 32, .block_n = 32}}, {1, 2, kWaves});
const ops::Entry<MoeProblem> kEntry({.name = "gpu.moe_stream",
                                     .configs = kConfigs,
                                     .cost = cost,
                                     .workspace = moe_workspace<lay_out>,
                                     .launch = launch_moe<lay_out, launch_gemm>});

}  // namespace
}  // namespace tenon::gpu
