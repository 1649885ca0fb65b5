// Attention at prefill, on wgmma and TMA.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V are rows of 16-bit elements, packed or in pages of any size. Shared memory holds two tiles each of
// keys and values, and the queries of up to two jobs: 192 KB for heads of 128.
//
// One persistent block on each multiprocessor runs jobs of 128 queries (attention_jobs.h). Three warps load
// (attention_loaders.h), and two warpgroups own 64 queries each. They take turns at the tensor cores: in its
// turn, a warpgroup starts the scores of the next tile and the weighted values of the last, then runs the
// softmax while the other multiplies. The next tile may belong to the next job, so the tensor cores do not
// idle between jobs.
#include <numeric>

#include "core/kernel.h"
#include "hopper/attention/producer.h"
#include "ops/attention/plan.h"

namespace tenon::hopper {
namespace {

struct TileKeyOffset {
  TENON_DEVICE int operator()(int tile, int column) const { return 8 * tile + column; }
};

/// Without kBiased, a logit is a positive multiple of its score, and the multiplication folds into the
/// softmax.
template <class T, int kQk, int kV, bool kBiased>
class Consumer {
 public:
  using Shared = AttentionShared<kQk, kV>;

  TENON_DEVICE Consumer(const AttentionProblem& problem, Shared& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp) {}

  TENON_DEVICE void run() {
    if (!begin_job()) return;
    if (warpgroup() == 1) pass_turn();
    shared_.k_pipeline.wait(0);
    take_turn();
    start_scores();
    pass_turn();
    await_products<0>();
    finish_scores();
    pack_weights();

    bool continued = false;  // Whether `sums_` holds earlier tiles of the job whose weights are packed
    while (true) {
      const bool job_ends = key_ + kKeys >= end_;
      key_ += kKeys;
      ++tiles_;
      if (job_ends) {
        ++jobs_;
        if (!begin_job()) break;
      }
      shared_.k_pipeline.wait(tiles_);
      take_turn();
      start_scores();
      start_values(continued);
      pass_turn();

      const RowSoftmax finished = softmax_;
      if (job_ends) softmax_ = RowSoftmax();
      await_products<1>();
      finish_scores();
      finish_values();
      if (job_ends) {
        write(finished);
      } else {
        softmax_.rescale(sums_);
      }
      continued = !job_ends;
      pack_weights();
    }
    if (warpgroup() == 0) take_turn();  // Leaves no arrival pending.
    start_values(continued);
    finish_values();
    write(softmax_);
  }

 private:
  using RowSoftmax = Softmax<T, T>;
  static constexpr int kKeys = Shared::kKeys;

  TENON_DEVICE int warpgroup() const { return warp_ / 4; }
  TENON_DEVICE void take_turn() const { named_wait(1 + warpgroup(), 2 * kWarpgroup); }
  TENON_DEVICE void pass_turn() const { named_arrive(2 - warpgroup(), 2 * kWarpgroup); }
  TENON_DEVICE int query(const Job& job, int i) const {
    return job.first_query + 16 * warp_ + 8 * i + lane_row();
  }

  TENON_DEVICE bool begin_job() {
    const Job& job = shared_.job(jobs_);
    if (uniform(job.sequence.queries) == 0) return false;
    key_ = uniform(job.tiles.begin);
    end_ = uniform(job.tiles.end);
    unmasked_ = uniform(job.unmasked);
    shared_.q_pipeline.wait(jobs_);
    return true;
  }

  TENON_DEVICE void start_scores() {
    const Descriptor q = k_along_rows(shared_.q[jobs_][0].pieces[64 * warpgroup()]);
    const Descriptor k = k_along_rows(shared_.k[tiles_]);
    pin(scores_);
    begin_products();
    TENON_UNROLL
    for (int step = 0; step < kQk / 16; ++step) {
      wgmma<T>(scores_, q + (step / 4 * sizeof(Box<kJobQueries>) + step % 4 * 32),
               k + (step / 4 * sizeof(Box<kKeys>) + step % 4 * 32), step > 0);
    }
    commit_products();
  }

  TENON_DEVICE void finish_scores() {
    pin(scores_);
    shared_.k_pipeline.release(tiles_);
    if (key_ + kKeys >= end_) shared_.q_pipeline.release(jobs_);
    const bool masked = key_ < unmasked_.begin || key_ + kKeys > unmasked_.end;
    if (kBiased || masked) {
      const Job& job = shared_.jobs[jobs_];
      const int own_key = key_ + 2 * lane_quad();
      QueryRows rows;
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) rows.set(i, problem_, job.sequence, query(job, i), job.head);
      if (kBiased) to_logits(scores_, problem_, rows, own_key, TileKeyOffset{});
      if (masked) mask(scores_, problem_, rows, job.sequence.keys, own_key, TileKeyOffset{});
    }
    softmax_.step(scores_, kBiased ? 1 : problem_.scale * kLog2E);
    pin(scores_);
  }

  TENON_DEVICE void pack_weights() {
    TENON_UNROLL
    for (int step = 0; step < kKeys / 16; ++step)
      weights_[step] = pack_tiles<T>(scores_[2 * step], scores_[2 * step + 1]);
  }

  /// For the tile before `tiles_`.
  TENON_DEVICE void start_values(bool accumulate) {
    const Descriptor v = k_down_rows(shared_.v[tiles_ - 1], sizeof(Box<kKeys>));
    shared_.v_pipeline.wait(tiles_ - 1);
    pin(sums_);
    begin_products();
    TENON_UNROLL
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma_down<T>(sums_, weights_[step], v + step * 2048, accumulate || step > 0);
    commit_products();
  }

  TENON_DEVICE void finish_values() {
    // This wait is long over. Its loop ends the basic block, or ptxas lifts the next line above the softmax.
    shared_.v_pipeline.wait(tiles_ - 1);
    await_products<0>();
    pin(sums_);
    shared_.v_pipeline.release(tiles_ - 1);
  }

  /// Finishes the job before `jobs_`.
  TENON_DEVICE void write(const RowSoftmax& softmax) {
    const Job& job = shared_.jobs[jobs_ - 1];
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const bool live = query(job, i) < job.sequence.queries;
      const int token = job.sequence.first_query + query(job, i);
      const float factor =
          common_scale(problem_.kv.v) * close_row<T>(problem_, token, job.head, softmax.top[i],
                                                     row_sum(softmax.sum[i]), live && lane_quad() == 0);
      T* out = problem_.out.row<T>(token, job.head) + 8 * lane_quad();
      const int count = live ? problem_.kv.v.head_size - 8 * lane_quad() : 0;
      TENON_UNROLL
      for (int d = 0; d < kV; d += 32) {
        Pack pack;
        TENON_UNROLL
        for (int w = 0; w < 4; ++w) {
          const float* pair = sums_[d / 8 + w].v[i];
          pack.word[w] = pack_pair<T>(pair[0] * factor, pair[1] * factor);
        }
        store(out + d, transpose_in_row(pack), count - d, true);
      }
    }
    shared_.job_pipeline.release_lanes(jobs_ - 1);
  }

  const AttentionProblem& problem_;
  Shared& shared_;
  const int warp_;
  uint32_t jobs_ = 0;   ///< The block's jobs before the one being scored
  uint32_t tiles_ = 0;  ///< Likewise its tiles of keys
  int key_ = 0, end_ = 0;
  KeyRange unmasked_;
  RowSoftmax softmax_;
  // Each is set before it is used. With initialisers, nvcc copies them in a loop and leaves them in local
  // memory.
  Tile scores_[kKeys / 8];
  Pack weights_[kKeys / 16];
  Tile sums_[kV / 8];
};

__global__ void attention_jobs_kernel(const AttentionProblem problem, const JobList jobs, const int blocks) {
  await_inputs();
  jobs.build(problem, blocks);
}

template <class T, int kQk, int kV, bool kBiased>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_tiled_kernel(const __grid_constant__ AttentionParameters params) {
  auto& shared = shared_memory<AttentionShared<kQk, kV>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(params.q);
    prefetch_map(params.k);
    prefetch_map(params.v);
    shared.init();
  }
  __syncthreads();
  await_inputs();
  if (warp >= kAttentionConsumerWarps) {
    release_registers<40>();
    const int role = warp - kAttentionConsumerWarps;
    if (role == 0 && lane() == 0) load_jobs_and_queries(params, shared);
    if (role == 1) load_keys(params, shared);
    if (role == 2) load_values(params, shared);
  } else {
    claim_registers<232>();
    Consumer<T, kQk, kV, kBiased>(params.problem, shared, warp).run();
  }
}

template <class T, int kQk, int kV>
void launch_tiles(const AttentionProblem& problem, const ops::Launch& launch) {
  using Shared = AttentionShared<kQk, kV>;
  const ops::Cache& kv = problem.kv;
  const int box_keys = problem.paged ? std::gcd(kv.page.value, Shared::kKeys) : Shared::kKeys;
  const auto side_map = [&](const ops::CacheSide& side) {
    return tensor_map(side.data, {{{side.head_size, 1, kBoxWidth},
                                   {kv.page.value, side.token_stride, box_keys},
                                   {kv.heads, side.head_stride},
                                   {kv.blocks, side.block_stride}}});
  };
  const TensorMap q = tensor_map(problem.q.data, {{{kv.k.head_size, 1, kBoxWidth},
                                                   {problem.tokens, problem.q.outer_stride, kJobQueries},
                                                   {problem.heads, problem.q.inner_stride}}});
  const AttentionParameters params{
      q, side_map(kv.k), side_map(kv.v), problem, {static_cast<int*>(launch.workspace)}, box_keys};

  const int64_t most_jobs = (int64_t{problem.tokens} / kJobQueries + problem.batch) * problem.heads;
  const auto blocks = static_cast<int>(smaller<int64_t>(most_jobs, launch.device->sms));
  const bool biased =
      problem.soft_cap > 0 || problem.alibi_slopes != nullptr || problem.scale <= 0 || kv.k.scale != nullptr;
  launch_kernel(attention_jobs_kernel, {1, kWave}, launch, problem, params.jobs, blocks);
  launch_kernel(biased ? attention_tiled_kernel<T, kQk, kV, true> : attention_tiled_kernel<T, kQk, kV, false>,
                {blocks, 3 * kWarpgroup, sizeof(Shared)}, launch, params);
}

/// Calls body<kQk, kV>() with the smallest head sizes that hold the problem's.
template <class Body>
void with_head_sizes(const AttentionProblem& problem, Body body) {
  const auto fits = [&](int qk, int v) {
    return problem.kv.k.head_size <= qk && problem.kv.v.head_size <= v;
  };
  if (fits(64, 64)) return body.template operator()<64, 64>();
  if (fits(128, 128)) return body.template operator()<128, 128>();
  fits(192, 128) ? body.template operator()<192, 128>() : body.template operator()<256, 256>();
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_head_sizes(problem, [&]<int kQk, int kV> { launch_tiles<T, kQk, kV>(problem, launch); });
  });
}

ops::Need needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (problem.max_keys == 0) return "at least one key";
  const ops::Need tiles = ops::tiled_needs(problem);
  return tiles != nullptr ? tiles : ops::unless(size_of(problem.kv.dtype) == 2, "16-bit keys and values");
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  with_head_sizes(problem, [&]<int kQk, int kV> {
    using Shared = AttentionShared<kQk, kV>;
    config = {.block_m = kJobQueries, .block_n = Shared::kKeys, .stages = Shared::kStages};
  });
}

constexpr double kExtraCost = 0.25;

const ops::Entry<AttentionProblem> kEntry({
    .name = "hopper.attention_tiled",
    .needs = needs,
    .derive = derive,
    .cost = [](const AttentionProblem& problem, const auto&,
               const auto&) { return ops::tiled_cost(problem, kExtraCost); },
    .workspace = [](const AttentionProblem& problem, const auto&) { return JobList::bytes(problem); },
    .launch = launch_attention,
});

ops::Need mixed_needs(const AttentionProblem& problem, const ops::DeviceInfo& device) {
  const ops::Need mix = ops::mixed_needs(problem, ops::kStreamQueries);
  return mix != nullptr ? mix : needs(problem, device);
}

const ops::Entry<AttentionProblem> kMixedEntry({
    .name = "hopper.attention_mixed",
    .needs = mixed_needs,
    .cost = [](const AttentionProblem& problem, const auto&,
               const auto&) { return ops::mixed_cost(problem, kExtraCost); },
    .parts =
        [](const AttentionProblem& problem) {
          return ops::parts_by_length(problem, "hopper.attention_tiled");
        },
});

}  // namespace
}  // namespace tenon::hopper
