// Attention at prefill, on wgmma and TMA.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit elements, packed or in pages of any size. Smem holds two stages each of K and V,
// and up to two of Q: 192 KB for heads of 128.
//
// The kernel is warp-specialised, with one persistent block on each SM. A work tile is 128 queries
// (scheduler.h). Three producer warps load by TMA (producer.h), and two consumer warpgroups own 64 queries
// each. They play ping-pong at the tensor cores: in its turn, a warpgroup issues QK of the next KV tile and
// PV of the last, then runs the online softmax under the other's wgmmas. The next KV tile may belong to the
// next work tile, so the tensor cores do not idle between those.
#include <numeric>

#include "hopper/attention/producer.h"
#include "ops/attention/plan.h"

namespace tenon::hopper {
namespace {

/// The ping-pong: a warpgroup waits for its own turn at the tensor cores, and arrives at the other's.
enum NamedBarrier : std::uint8_t { kWarpgroup0Turn = 1, kWarpgroup1Turn };

struct FragKeyOffset {
  TENON_DEVICE int operator()(int frag, int column) const { return 8 * frag + column; }
};

/// Without kBiased, a logit is a positive multiple of its score, and the multiplication folds into the
/// softmax.
template <class T, int kDimQk, int kDimV, bool kBiased>
class Consumer {
 public:
  using Smem = AttentionSmem<kDimQk, kDimV>;

  TENON_DEVICE Consumer(const AttentionProblem& problem, Smem& smem, int warp)
      : problem_(problem), smem_(smem), warp_(warp) {}

  TENON_DEVICE void run() {
    if (!begin_work()) return;
    if (warpgroup() == 1) pass_turn();
    smem_.k_pipeline.wait(0);
    take_turn();
    issue_qk();
    pass_turn();
    wgmma_wait<0>();
    finish_qk();
    pack_p();

    bool continued = false;  // Whether `acc_` holds earlier KV tiles of the work tile that `p_` is of
    while (true) {
      const bool work_ends = key_ + kBlockN >= end_;
      key_ += kBlockN;
      ++kv_count_;
      if (work_ends) {
        ++work_count_;
        if (!begin_work()) break;
      }
      smem_.k_pipeline.wait(kv_count_);
      take_turn();
      issue_qk();
      issue_pv(continued);
      pass_turn();

      const RowSoftmax finished = softmax_;
      if (work_ends) softmax_ = RowSoftmax();
      wgmma_wait<1>();
      finish_qk();
      finish_pv();
      if (work_ends) {
        epilogue(finished);
      } else {
        softmax_.rescale_o(acc_);
      }
      continued = !work_ends;
      pack_p();
    }
    if (warpgroup() == 0) take_turn();  // Leaves no arrival pending on the named barrier.
    issue_pv(continued);
    finish_pv();
    epilogue(softmax_);
  }

 private:
  using RowSoftmax = OnlineSoftmax<T, T>;
  static constexpr int kBlockN = Smem::kBlockN;

  TENON_DEVICE int warpgroup() const { return warp_ / 4; }
  TENON_DEVICE void take_turn() const { named_barrier_sync(kWarpgroup0Turn + warpgroup(), 2 * kWarpgroup); }
  TENON_DEVICE void pass_turn() const { named_barrier_arrive(kWarpgroup1Turn - warpgroup(), 2 * kWarpgroup); }
  TENON_DEVICE int query(const WorkTile& work, int i) const {
    return work.first_query + 16 * warp_ + 8 * i + lane_row();
  }

  TENON_DEVICE bool begin_work() {
    const WorkTile& work = smem_.wait_work(work_count_);
    if (uniform(work.sequence.queries) == 0) return false;
    key_ = uniform(work.keys.begin);
    end_ = uniform(work.keys.end);
    unmasked_ = uniform(work.unmasked);
    smem_.q_pipeline.wait(work_count_);
    return true;
  }

  TENON_DEVICE void issue_qk() {
    const Descriptor q = k_major(smem_.q[work_count_][0].chunks[64 * warpgroup()]);
    const Descriptor k = k_major(smem_.k[kv_count_]);
    fence_operands(scores_);
    wgmma_fence();
    TENON_UNROLL
    for (int step = 0; step < kDimQk / 16; ++step) {
      wgmma<T>(scores_, q + (step / 4 * sizeof(Box<kBlockM>) + step % 4 * 32),
               k + (step / 4 * sizeof(Box<kBlockN>) + step % 4 * 32), step > 0);
    }
    wgmma_commit();
  }

  TENON_DEVICE void finish_qk() {
    fence_operands(scores_);
    smem_.k_pipeline.release(kv_count_);
    if (key_ + kBlockN >= end_) smem_.q_pipeline.release(work_count_);
    const bool masked = key_ < unmasked_.begin || key_ + kBlockN > unmasked_.end;
    if (kBiased || masked) {
      const WorkTile& work = smem_.work_tiles[work_count_];
      const int own_key = key_ + 2 * lane_quad();
      QueryRows rows;
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) rows.set(i, problem_, work.sequence, query(work, i), work.head);
      if (kBiased) to_logits(scores_, problem_, rows, own_key, FragKeyOffset{});
      if (masked) mask(scores_, problem_, rows, work.sequence.keys, own_key, FragKeyOffset{});
    }
    softmax_.step(scores_, kBiased ? 1 : problem_.scale * kLog2E);
    fence_operands(scores_);
  }

  TENON_DEVICE void pack_p() {
    TENON_UNROLL
    for (int step = 0; step < kBlockN / 16; ++step)
      p_[step] = pack_fragments<T>(scores_[2 * step], scores_[2 * step + 1]);
  }

  /// For the KV tile before `kv_count_`.
  TENON_DEVICE void issue_pv(bool accumulate) {
    const Descriptor v = mn_major(smem_.v[kv_count_ - 1], sizeof(Box<kBlockN>));
    smem_.v_pipeline.wait(kv_count_ - 1);
    fence_operands(acc_);
    wgmma_fence();
    TENON_UNROLL
    for (int step = 0; step < kBlockN / 16; ++step)
      wgmma_mn_major<T>(acc_, p_[step], v + step * 2048, accumulate || step > 0);
    wgmma_commit();
  }

  TENON_DEVICE void finish_pv() {
    // issue_pv has seen this phase, so the wait only steers ptxas: its retry loop ends the basic block.
    // Otherwise ptxas hoists wgmma_wait above the softmax, which then no longer overlaps PV.
    smem_.v_pipeline.wait(kv_count_ - 1);
    wgmma_wait<0>();
    fence_operands(acc_);
    smem_.v_pipeline.release(kv_count_ - 1);
  }

  /// For the work tile before `work_count_`.
  TENON_DEVICE void epilogue(const RowSoftmax& softmax) {
    const WorkTile& work = smem_.work_tiles[work_count_ - 1];
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const bool live = query(work, i) < work.sequence.queries;
      const int token = work.sequence.first_query + query(work, i);
      const float factor = common_scale(problem_.kv.v) *
                           finalize_row<T>(problem_, token, work.head, softmax.row_max[i],
                                           quad_sum(softmax.row_sum[i]), live && lane_quad() == 0);
      T* out = problem_.out.row<T>(token, work.head) + 8 * lane_quad();
      const int count = live ? problem_.kv.v.head_size - 8 * lane_quad() : 0;
      TENON_UNROLL
      for (int d = 0; d < kDimV; d += 32) {
        Pack pack;
        TENON_UNROLL
        for (int w = 0; w < 4; ++w) {
          const float* pair = acc_[d / 8 + w].v[i];
          pack.word[w] = pack_pair<T>(pair[0] * factor, pair[1] * factor);
        }
        store(out + d, transpose_in_row(pack), count - d, true);
      }
    }
    smem_.work_pipeline.release_lanes(work_count_ - 1);
  }

  const AttentionProblem& problem_;
  Smem& smem_;
  const int warp_;
  uint32_t work_count_ = 0;  ///< The block's work tiles before the one in QK
  uint32_t kv_count_ = 0;    ///< Likewise its KV tiles
  int key_ = 0, end_ = 0;
  KeyRange unmasked_;
  RowSoftmax softmax_;
  // Each is set before it is used. With initialisers, nvcc copies them in a loop and leaves them in local
  // memory.
  Fragment scores_[kBlockN / 8];
  Pack p_[kBlockN / 16];
  Fragment acc_[kDimV / 8];
};

__global__ void attention_jobs_kernel(const AttentionProblem problem, const TileScheduler scheduler,
                                      const int blocks) {
  grid_dependency_wait();
  scheduler.build(problem, blocks);
}

template <class T, int kDimQk, int kDimV, bool kBiased>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_tiled_kernel(const __grid_constant__ AttentionParams params) {
  auto& smem = dynamic_smem<AttentionSmem<kDimQk, kDimV>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_tensormap(params.q);
    prefetch_tensormap(params.k);
    prefetch_tensormap(params.v);
    smem.init();
  }
  __syncthreads();
  grid_dependency_wait();
  if (warp >= kAttentionConsumerWarps) {
    setmaxnreg_dec<40>();
    const int role = warp - kAttentionConsumerWarps;
    if (role == 0 && lane() == 0) schedule_and_load_q(params, smem);
    if (role == 1) load_k(params, smem);
    if (role == 2) load_v(params, smem);
  } else {
    setmaxnreg_inc<232>();
    Consumer<T, kDimQk, kDimV, kBiased>(params.problem, smem, warp).run();
  }
}

template <class T, int kDimQk, int kDimV>
void launch_tiles(const AttentionProblem& problem, const ops::Launch& launch) {
  using Smem = AttentionSmem<kDimQk, kDimV>;
  const ops::Cache& kv = problem.kv;
  const int box_keys = problem.paged ? std::gcd(kv.page.value, Smem::kBlockN) : Smem::kBlockN;
  const auto side_map = [&](const ops::CacheSide& side) {
    return tensor_map(side.data, {{{side.head_size, 1, kBoxWidth},
                                   {kv.page.value, side.token_stride, box_keys},
                                   {kv.heads, side.head_stride},
                                   {kv.blocks, side.block_stride}}});
  };
  const TensorMap q = tensor_map(problem.q.data, {{{kv.k.head_size, 1, kBoxWidth},
                                                   {problem.tokens, problem.q.outer_stride, kBlockM},
                                                   {problem.heads, problem.q.inner_stride}}});
  const AttentionParams params{
      q, side_map(kv.k), side_map(kv.v), problem, {static_cast<int*>(launch.workspace)}, box_keys};

  const int64_t most_work = (int64_t{problem.tokens} / kBlockM + problem.batch) * problem.heads;
  const auto blocks = static_cast<int>(smaller<int64_t>(most_work, launch.device->sms));
  const bool biased =
      problem.soft_cap > 0 || problem.alibi_slopes != nullptr || problem.scale <= 0 || kv.k.scale != nullptr;
  launch_kernel(attention_jobs_kernel, {1, kWave}, launch, problem, params.scheduler, blocks);
  launch_kernel(biased ? attention_tiled_kernel<T, kDimQk, kDimV, true>
                       : attention_tiled_kernel<T, kDimQk, kDimV, false>,
                {blocks, 3 * kWarpgroup, sizeof(Smem)}, launch, params);
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_head_sizes(problem.kv, 0,
                    [&]<int kDimQk, int kDimV> { launch_tiles<T, kDimQk, kDimV>(problem, launch); });
  });
}

ops::Need needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (problem.max_keys == 0) return "at least one key";
  const ops::Need tiles = ops::tiled_needs(problem, device);
  return tiles != nullptr ? tiles : ops::unless(size_of(problem.kv.dtype) == 2, "16-bit keys and values");
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  with_head_sizes(problem.kv, 0, [&]<int kDimQk, int kDimV> {
    using Smem = AttentionSmem<kDimQk, kDimV>;
    config = {.block_m = kBlockM, .block_n = Smem::kBlockN, .stages = Smem::kStages};
  });
}

ops::Need mixed_needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  const ops::Need mix = ops::mixed_needs(problem, ops::kStreamQueries);
  return mix != nullptr ? mix : needs(problem, device);
}

constexpr std::string_view kName = "hopper.attention_tiled";
const ops::Entry<AttentionProblem> kEntry({.name = kName,
                                           .needs = needs,
                                           .derive = derive,
                                           .cost = ops::tiled_cost<true>,
                                           .workspace = TileScheduler::bytes,
                                           .launch = launch_attention});
const ops::Entry<AttentionProblem> kMixedEntry({.name = "hopper.attention_mixed",
                                                .needs = mixed_needs,
                                                .cost = ops::mixed_cost<true>,
                                                .parts = ops::parts_by_length<kName>});

}  // namespace
}  // namespace tenon::hopper
