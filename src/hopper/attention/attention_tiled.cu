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

#include "hopper/attention/producer.h"
#include "hopper/kernels.h"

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

  TENON_DEVICE Consumer(const AttentionProblem& p, Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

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
      for (int i = 0; i < 2; ++i) rows.set(i, p_, job.sequence, query(job, i), job.head);
      if (kBiased) to_logits(scores_, p_, rows, own_key, TileKeyOffset{});
      if (masked) mask(scores_, p_, rows, job.sequence.keys, own_key, TileKeyOffset{});
    }
    softmax_.step(scores_, kBiased ? 1 : p_.scale * kLog2E);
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
          common_scale(p_.kv.v) * close_row<T>(p_, token, job.head, softmax.top[i], row_sum(softmax.sum[i]),
                                               live && lane_quad() == 0);
      T* out = p_.out.row<T>(token, job.head) + 8 * lane_quad();
      const int count = live ? p_.kv.v.head_size - 8 * lane_quad() : 0;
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

  const AttentionProblem& p_;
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

__global__ void attention_jobs_kernel(const AttentionProblem p, const JobList jobs, const int blocks) {
  await_inputs();
  jobs.build(p, blocks);
}

template <class T, int kQk, int kV, bool kBiased>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_tiled_kernel(const __grid_constant__ AttentionParameters a) {
  auto& shared = shared_memory<AttentionShared<kQk, kV>>();
  const int warp = uniform(wave_index());
  if (thread_index() == 0) {
    prefetch_map(a.q);
    prefetch_map(a.k);
    prefetch_map(a.v);
    shared.init();
  }
  __syncthreads();
  await_inputs();
  if (warp >= kAttentionConsumerWarps) {
    release_registers<40>();
    const int role = warp - kAttentionConsumerWarps;
    if (role == 0 && lane() == 0) load_jobs_and_queries(a, shared);
    if (role == 1) load_keys(a, shared);
    if (role == 2) load_values(a, shared);
  } else {
    claim_registers<232>();
    Consumer<T, kQk, kV, kBiased>(a.p, shared, warp).run();
  }
}

template <class T, int kQk, int kV>
void launch_attention(const AttentionProblem& p, const ops::Launch& where) {
  using Shared = AttentionShared<kQk, kV>;
  const ops::Cache& kv = p.kv;
  const int box_keys = p.paged ? std::gcd(kv.page.value, Shared::kKeys) : Shared::kKeys;
  const auto side_map = [&](const ops::CacheSide& side) {
    return tensor_map(side.data, {{{side.head_size, 1, kBoxWidth},
                                   {kv.page.value, side.token_stride, box_keys},
                                   {kv.heads, side.head_stride},
                                   {kv.blocks, side.block_stride}}});
  };
  const TensorMap q = tensor_map(p.q.data, {{{kv.k.head_size, 1, kBoxWidth},
                                             {p.tokens, p.q.outer_stride, kJobQueries},
                                             {p.heads, p.q.inner_stride}}});
  const AttentionParameters a{
      q, side_map(kv.k), side_map(kv.v), p, {static_cast<int*>(where.workspace)}, box_keys};

  const int64_t most_jobs = (int64_t{p.tokens} / kJobQueries + p.batch) * p.heads;
  const auto blocks = static_cast<int>(smaller<int64_t>(most_jobs, where.device->units));
  const bool biased = p.soft_cap > 0 || p.alibi_slopes != nullptr || p.scale <= 0 || kv.k.scale != nullptr;
  launch(attention_jobs_kernel, {1, kWave}, where, p, a.jobs, blocks);
  launch(biased ? attention_tiled_kernel<T, kQk, kV, true> : attention_tiled_kernel<T, kQk, kV, false>,
         {blocks, 3 * kWarpgroup, sizeof(Shared)}, where, a);
}

}  // namespace

std::size_t attention_tiled_workspace(const AttentionProblem& p) { return JobList::bytes(p); }

void attention_tiled(const AttentionProblem& p, const ops::Launch& where) {
  const auto fits = [&](int qk, int v) { return p.kv.k.head_size <= qk && p.kv.v.head_size <= v; };
  with_16_bit_type(p.dtype, [&]<class T>(T /*tag*/) {
    if (fits(64, 64)) return launch_attention<T, 64, 64>(p, where);
    if (fits(128, 128)) return launch_attention<T, 128, 128>(p, where);
    if (fits(192, 128)) return launch_attention<T, 192, 128>(p, where);
    return launch_attention<T, 256, 256>(p, where);
  });
}

}  // namespace tenon::hopper
