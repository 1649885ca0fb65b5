// A consumer warpgroup of the tiled kernel (attention_tiled.cu).
#pragma once

#include "hopper/attention/team.h"
#include "hopper/attention/tiled_smem.h"

namespace tenon::hopper {

template <class Shape>
class TiledConsumer {
 public:
  using Smem = TiledSmem<Shape>;

  TENON_DEVICE TiledConsumer(const TiledParams& params, Smem& smem, int warp)
      : params_(params), problem_(params.problem), smem_(smem), warp_(warp) {}

  TENON_DEVICE void run() {
    if (warpgroup() == kWarpgroups - 1) pass_turn();
    while (begin_work()) {
      const bool split = run_of_work();
      const Work work = own_work(work_count_ - 1);
      epilogue(work, softmax_, split);
      if (split && uniform(work.rows_left(problem_)) > 0) {
        const WarpgroupTeam<> team{smem_.mailboxes[warpgroup()], {kFirstTeam + warpgroup()}};
        params_.partials.join(problem_, work, team, smem_.wait_work(work_count_).work.sequence.queries == 0);
      }
      smem_.work_pipeline.release_lanes(work_count_ - 1);
    }
    if (kWarpgroups > 1 && warpgroup() == 0) take_turn();  // Leaves no arrival pending on the named barrier.
  }

 private:
  using Qk = Shape::Qk;
  using T = Shape::Pv;
  using RowSoftmax = OnlineSoftmax<T>;
  static constexpr int kBlockN = Shape::kBlockN;
  static constexpr int kWarpgroups = Shape::kWarpgroups;
  /// Named barriers, one of each for each warpgroup
  static constexpr int kFirstTurn = 1, kFirstTeam = kFirstTurn + kWarpgroups;

  struct KeyOffset {
    TENON_DEVICE int operator()(int frag, int column) const { return 8 * frag + column; }
  };

  TENON_DEVICE int warpgroup() const { return warp_ / 4; }
  /// In its warpgroup
  TENON_DEVICE int own_row(int i) const { return warp_ % 4 * 16 + 8 * i + lane_row(); }
  TENON_DEVICE Work own_work(uint32_t count) const {
    return smem_.posted[count].work.share(warpgroup(), kWarpgroups, 64);
  }

  // The ping-pong: a warpgroup waits for its own turn at the tensor cores, and arrives at the next one's.
  TENON_DEVICE void take_turn() const {
    named_barrier_sync(kFirstTurn + warpgroup(), smaller(kWarpgroups, 2) * kWarpgroup);
  }
  TENON_DEVICE void pass_turn() const {
    if (kWarpgroups > 1)
      named_barrier_arrive(kFirstTurn + (warpgroup() + 1 == kWarpgroups ? 0 : warpgroup() + 1),
                           2 * kWarpgroup);
  }

  /// Goes on from the work that has begun until the tensor cores must drain: at the end of the list, after
  /// work that is split, or for want of a second stage of Q. Leaves the last work's epilogue, and returns
  /// whether it is split.
  TENON_DEVICE bool run_of_work() {
    softmax_ = RowSoftmax();
    value_unit_ = {};
    // wgmma ignores these, but without them the compiler would keep the last run's in their registers.
    clear(scores_);
    clear(acc_);
    smem_.k_pipeline.wait(kv_count_);
    take_turn();
    issue_qk();
    pass_turn();
    wgmma_wait<0>();
    finish_qk();
    apply_value_scales();
    pack_p();

    bool continued = false;  // Whether `acc_` holds earlier KV tiles of the work that `p_` is of
    bool split = false;
    while (true) {
      const bool work_ends = key_ + kBlockN >= end_;
      key_ += kBlockN;
      ++kv_count_;
      if (work_ends) [[unlikely]] {
        split = uniform(smem_.posted[work_count_++].work.split.count) > 1;
        if (Shape::kQueryStages == 1 || split || !begin_work()) break;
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
      if (work_ends) [[unlikely]] {
        epilogue(own_work(work_count_ - 1), finished, false);
        smem_.work_pipeline.release_lanes(work_count_ - 1);
        value_unit_ = {};
      }
      apply_value_scales();
      if (!work_ends && softmax_.rescaled()) [[unlikely]]
        softmax_.rescale_o(acc_);
      continued = !work_ends;
      pack_p();
    }
    issue_pv(continued);
    finish_pv();
    return split;
  }

  TENON_DEVICE bool begin_work() {
    const auto& posted = smem_.wait_work(work_count_);
    if (uniform(posted.work.sequence.queries) == 0) return false;
    key_ = uniform(posted.work.keys.begin);
    end_ = uniform(posted.work.keys.end);
    unmasked_ = uniform(posted.unmasked);
    const float scale = uniform(problem_.scale * kLog2E * common_scale(problem_.kv.k));
    smem_.q_pipeline.wait(work_count_);
    if (problem_.q_dtype == (std::is_same_v<Qk, Bf16> ? DType::BF16 : DType::F16) && scale >= 0x1p-126F) {
      scales_[0] = scales_[1] = scale;
    } else {
      convert_q();
    }
    fence_proxy_async();
    return true;
  }

  /// Makes the warp's rows operands, where they lie.
  TENON_DEVICE void convert_q() {
    const Work work = own_work(work_count_);
    const bool fp8 = ops::is_fp8(problem_.q_dtype);
    TENON_NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto chunk = [&](int pack, int quad) -> Pack& {
        return smem_.q[work_count_][pack / 2].chunk(64 * warpgroup() + own_row(i), pack % 2 * 4 + quad);
      };
      Query<Shape::kDimQk / 32> query;
      query.load_scales(problem_, work.sequence, work.row(problem_, own_row(i)));
      TENON_UNROLL
      for (int pack = 0; pack < Shape::kDimQk / 32; ++pack) {
        query.packs[pack] = chunk(pack, fp8 ? lane_quad() & 2 : lane_quad());
        auto& words = query.packs[pack].word;
        if (fp8 && lane_quad() % 2 != 0) query.packs[pack] = {words[2], words[3], 0, 0};
      }
      scales_[0] = scales_[1];
      scales_[1] = query.template finish<Qk>(problem_);
      wave_sync();
      TENON_UNROLL
      for (int pack = 0; pack < Shape::kDimQk / 32; ++pack) chunk(pack, lane_quad()) = query.packs[pack];
    }
  }

  TENON_DEVICE void issue_qk() {
    const Descriptor q = k_major(smem_.q[work_count_][0].chunks[64 * warpgroup()]);
    const Descriptor k = k_major(smem_.k.tiles[kv_count_]);
    fence_operands(scores_);
    wgmma_fence();
    TENON_UNROLL
    for (int step = 0; step < Shape::kDimQk / 16; ++step) {
      wgmma<Qk>(scores_, q + (step / 4 * sizeof(Box<Shape::kBlockM>) + step % 4 * 32),
                k + (step / 4 * sizeof(Box<kBlockN>) + step % 4 * 32), step > 0);
    }
    wgmma_commit();
  }

  TENON_DEVICE void finish_qk() {
    fence_operands(scores_);
    const bool token_scales = smem_.has_token_scales(problem_.kv);
    if (!token_scales) smem_.k_pipeline.release(kv_count_);
    if (key_ + kBlockN >= end_) smem_.q_pipeline.release_lanes(work_count_);
    if (token_scales) [[unlikely]]
      scale_keys(smem_.token_scales[kv_count_].k, 1);
    const bool biased = is_biased(problem_);
    const bool masked = key_ < unmasked_.begin || key_ + kBlockN > unmasked_.end;
    if (biased || masked) [[unlikely]] {
      const Work& work = smem_.posted[work_count_].work;
      const int own_key = key_ + 2 * lane_quad();
      QueryRows rows;
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) {
        const PackedRow row = work.row(problem_, 64 * warpgroup() + own_row(i));
        rows.set(i, problem_, work.sequence, row.query, row.head);
        rows.scale[i] = scales_[i];
      }
      if (biased) to_logits(scores_, problem_, rows, own_key, KeyOffset{});
      if (masked) mask(scores_, problem_, rows, work.sequence.keys, own_key, KeyOffset{});
    }
    softmax_.step(scores_, [&](int i) { return biased ? 1 : scales_[i]; });
    fence_operands(scores_);
  }

  TENON_DEVICE void scale_keys(const float* scales, float factor) {
    TENON_UNROLL
    for (int t = 0; t < kBlockN / 8; ++t) {
      const FloatPair pair = reinterpret_cast<const FloatPair*>(scales)[4 * t + lane_quad()];
      TENON_UNROLL
      for (int n = 0; n < 4; ++n) scores_[t].v[n / 2][n % 2] *= (n % 2 == 0 ? pair.low : pair.high) * factor;
    }
  }

  /// Not a part of `finish_qk`, where its branch would cost registers while PV is in flight.
  TENON_DEVICE void apply_value_scales() {
    if (!smem_.has_token_scales(problem_.kv)) [[likely]]
      return;
    const float* const scales = smem_.token_scales[kv_count_].v;
    float largest = 0;
    TENON_UNROLL
    for (int first = 0; first < kBlockN; first += kWave)
      largest = fmaxf(largest, fabsf(scales[first + lane()]));
    softmax_.rescale_by(
        value_unit_.move_to(__builtin_bit_cast(float, wave_max(__builtin_bit_cast(uint32_t, largest)))));
    scale_keys(scales, fast_reciprocal(value_unit_.unit));
    smem_.k_pipeline.release_lanes(kv_count_);
  }

  TENON_DEVICE void pack_p() {
    TENON_UNROLL
    for (int step = 0; step < kBlockN / 16; ++step)
      p_[step] = pack_fragments<T>(scores_[2 * step], scores_[2 * step + 1]);
  }

  /// For the KV tile before `kv_count_`.
  TENON_DEVICE void issue_pv(bool accumulate) {
    const Descriptor v = mn_major(smem_.v.tiles[kv_count_ - 1], sizeof(Box<kBlockN>));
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

  TENON_DEVICE void epilogue(Work work, const RowSoftmax& softmax, bool split) {
    if (!split) work.split.count = 1;  // Tells the compiler
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const PackedRow row = work.row(problem_, own_row(i));
      const float factor =
          value_unit_.of(problem_.kv.v) *
          params_.partials.template finalize<T>(problem_, work, own_row(i), softmax.row_max[i],
                                                quad_sum(softmax.row_sum[i]), lane_quad() == 0);
      const int size = row.live ? problem_.kv.v.head_size - work.first_dim : 0;
      const auto pair = [&](int t) { return FloatPair{acc_[t].v[i][0] * factor, acc_[t].v[i][1] * factor}; };
      if (split) {
        auto* const partial =
            reinterpret_cast<FloatPair*>(params_.partials.partial_row(work, own_row(i))) + lane_quad();
        TENON_UNROLL
        for (int t = 0; t < Shape::kDimV / 8; ++t) {
          if (8 * t < size) partial[4 * t] = pair(t);
        }
      } else if (ops::is_fp8(problem_.out_dtype)) {
        auto* const out =
            reinterpret_cast<std::uint16_t*>(problem_.out.row<Fp8>(row.token, row.head) + work.first_dim) +
            lane_quad();
        TENON_UNROLL
        for (int t = 0; t < Shape::kDimV / 8; ++t) {
          if (8 * t < size) out[4 * t] = static_cast<std::uint16_t>(narrow_fp8(pair(t).low, pair(t).high));
        }
      } else {
        T* const out = problem_.out.row<T>(row.token, row.head) + work.first_dim + 8 * lane_quad();
        TENON_UNROLL
        for (int t = 0; t < Shape::kDimV / 8; t += 4) {
          Floats values;
          TENON_UNROLL
          for (int e = 0; e < 8; ++e) values.v[e] = e % 2 == 0 ? pair(t + e / 2).low : pair(t + e / 2).high;
          store(out + 8 * t, transpose_in_row(from_floats<T>(values)), size - 8 * (t + lane_quad()), true);
        }
      }
    }
  }

  const TiledParams& params_;
  const AttentionProblem& problem_;
  Smem& smem_;
  const int warp_;
  uint32_t work_count_ = 0;  ///< The block's work before that in QK
  uint32_t kv_count_ = 0;    ///< Likewise its KV tiles
  int key_ = 0, end_ = 0;
  KeyRange unmasked_;
  float scales_[2] = {};
  RowSoftmax softmax_;
  ValueUnit value_unit_;
  // Each is set before it is used. With initialisers, nvcc copies them in a loop and leaves them in local
  // memory.
  Fragment scores_[kBlockN / 8];
  Pack p_[kBlockN / 16];
  Fragment acc_[Shape::kDimV / 8];
};

}  // namespace tenon::hopper
