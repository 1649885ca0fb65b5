// A consumer warpgroup of the streaming kernel (stream.h), for one piece of work of at most kRows rows.
#pragma once

#include "hopper/attention/stream_softmax.h"

namespace tenon::hopper {

template <class Shape, int kRows>
class StreamConsumer {
 public:
  using Smem = StreamSmem<Shape>;
  using State = PipelineState<Smem::kSlots>;

  TENON_DEVICE StreamConsumer(Smem& smem, int warpgroup, const WarpgroupTeam<>& team)
      : smem_(smem),
        own_(smem.rows[warpgroup]),
        softmax_smem_(smem.softmax[warpgroup]),
        team_(team),
        softmax_(softmax_smem_, team) {}

  /// work() reads it from smem, so that it holds no registers meanwhile.
  template <class Problem, class Read>
  TENON_DEVICE void run(const Problem& problem, const Partials& partials, Read work, State& state) {
    load_queries(problem, work());
    const StreamKeys keys = uniform(StreamKeys(problem, work()));
    const KeyRange unmasked = uniform(work().unmasked(problem, kRows));
    TENON_UNROLL
    for (auto& panel : acc_) clear(panel);
    TENON_NO_UNROLL
    for (int key = keys.begin; key < keys.end; key += kStreamKeys)
      step(problem, state, key, key < unmasked.begin || key + kStreamKeys > unmasked.end);
    epilogue(problem, partials, work());
  }

 private:
  using Stored = Shape::Stored;
  using Qk = Shape::Qk;
  using Pv = Shape::Pv;
  static constexpr int kFrags = kRows / 8;
  using Softmax = TransposedSoftmax<Shape, kFrags>;
  static constexpr int kPacks = 2 * Shape::kKeyPanels, kRopePacks = Shape::kLatent ? 2 : 0;
  using RowQuery = Query<kPacks, kRopePacks>;
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr bool kMayHaveTokenScales = kFp8 && !Shape::kLatent;

  static TENON_DEVICE int thread() { return static_cast<int>(threadIdx.x % kWarpgroup); }

  /// Four lanes take a row. With 64 rows each has two, whose loads are in flight together.
  template <class Problem>
  TENON_DEVICE void load_queries(const Problem& problem, const Work& work) {
    const auto load = [&](int index) {
      return RowQuery(problem, work.sequence, work.row(problem, index), true,
                      [](int pack) { return pack % (kPacks - kRopePacks) * 32 + 8 * lane_quad(); });
    };
    team_.sync();  // The last results have left.
    if (8 * team_.wave() < kRows) {
      const int index = thread() / 4;
      RowQuery query = load(index);
      if constexpr (kRows > kWarpgroup / 4) {
        RowQuery second = load(index + kWarpgroup / 4);
        store_query(problem, work, index + kWarpgroup / 4, second);
      }
      store_query(problem, work, index, query);
    }
    fence_proxy_async();
    team_.sync();
  }

  /// Q becomes wgmma's B. An fp8 key reaches a lane four neighbouring elements at a time, where wgmma wants
  /// two pairs that are 8 apart, so for such a cache Q's pairs are dealt out likewise.
  template <class Problem>
  TENON_DEVICE void store_query(const Problem& problem, const Work& work, int index, RowQuery& query) {
    const float scale = query.template finish<Qk>(problem);
    if (lane_quad() == 0)
      Softmax::begin_row(softmax_smem_, problem, work.sequence, work.row(problem, index), index, scale);
    TENON_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = pack % 2 * 4 + lane_quad();
      const auto& words = query.packs[pack].word;
      if constexpr (kFp8) {
        TENON_UNROLL
        for (int odd = 0; odd < 2; ++odd)
          reinterpret_cast<Words<2>*>(&own_.q[pack / 2].chunk(index, (column & 6) + odd))[column % 2] = {
              words[odd], words[2 + odd]};
      } else {
        own_.q[pack / 2].chunk(index, column) = query.packs[pack];
      }
    }
  }

  TENON_DEVICE void step(const AttentionProblem& problem, State& state, int key, bool masked) {
    Fragment scores[kFrags];
    smem_.pipeline.wait(state);
    gemm_qk(scores, smem_.slots[state]);
    float value_scales[2] = {};
    float unit_rescale = 1;
    if (kMayHaveTokenScales)
      read_token_scales(problem.kv, smem_.token_scales[state], scores, value_scales, unit_rescale);
    if (!Shape::kLatent) {
      smem_.release(state);
      state.advance();
    }

    if (softmax_.step(problem, scores, key, masked)) {
      TENON_UNROLL
      for (int t = 0; t < kFrags; ++t) scale_rows(t, softmax_.factors(t));
    }
    if (kMayHaveTokenScales && problem.kv.v.token_scales) {
      each_acc(scores, [&](float& p, int i, int, int) { p *= value_scales[i]; });
      TENON_UNROLL
      for (int t = 0; t < kFrags; ++t) scale_rows(t, {unit_rescale, unit_rescale});
    }
    TENON_UNROLL
    for (int t = 0; t < kFrags; t += 2)
      stmatrix_16x16_transposed(own_.p, team_.wave(), pack_fragments<Pv>(scores[t], scores[t + 1]), 8 * t);
    if (!Shape::kLatent) smem_.pipeline.wait(state);
    fence_proxy_async();
    team_.sync();
    gemm_pv(smem_.slots[state]);
    smem_.release(state);
    state.advance();
  }

  TENON_DEVICE void read_token_scales(const ops::Cache& kv, const FloatPair* scales,
                                      Fragment (&scores)[kFrags], float (&value_scales)[2],
                                      float& unit_rescale) {
    const FloatPair* const own = scales + Softmax::own_key();
    if (kv.k.token_scales) each_acc(scores, [&](float& z, int i, int, int) { z *= own[8 * i].low; });
    if (!kv.v.token_scales) return;
    unit_rescale =
        value_unit_.move_to(group_max(fmaxf(fabsf(scales[lane()].high), fabsf(scales[kWave + lane()].high))));
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) value_scales[i] = own[8 * i].high * fast_reciprocal(value_unit_.unit);
  }

  TENON_DEVICE void scale_rows(int t, FloatPair factors) {
    TENON_UNROLL
    for (auto& panel : acc_) {
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) {
        panel[t].v[i][0] *= factors.low;
        panel[t].v[i][1] *= factors.high;
      }
    }
  }

  /// Calls issue(panel, step, a) for the four wgmmas of each panel, whose operands widen(panel, half, two)
  /// gives two at a time. One panel is widened while the last is multiplied.
  template <int kPanels, class Widen, class Issue>
  static TENON_DEVICE void each_widened(Widen widen, Issue issue) {
    Pack operands[2][4];
    TENON_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel >= 2) wgmma_wait<1>();
      TENON_UNROLL
      for (int half = 0; half < 2; ++half) widen(panel, half, &operands[panel % 2][2 * half]);
      wgmma_fence();
      TENON_UNROLL
      for (int step = 0; step < 4; ++step) issue(panel, step, operands[panel % 2][step]);
      wgmma_commit();
    }
    wgmma_wait<0>();
  }

  /// S^T = K Q^T
  TENON_DEVICE void gemm_qk(Fragment (&scores)[kFrags], Smem::Slot& keys) {
    const Descriptor q = k_major(own_.q);
    const auto q_at = [&](int panel, int step) { return q + (panel * sizeof(own_.q[0]) + 32 * step); };
    if constexpr (kFp8) {
      const auto widen = [&](int panel, int half, Pack* two) {
        const Pack raw =
            ldmatrix<false>(&keys[panel].chunk(16 * team_.wave() + lane() % 16, 2 * half + lane() / 16));
        TENON_UNROLL
        for (int n = 0; n < 8; ++n)
          two[n / 4].word[n % 4] = widen_fp8(raw.word[n / 4 * 2 + n % 2], n / 2 % 2);
      };
      each_widened<Shape::kKeyPanels>(widen, [&](int panel, int step, const Pack& a) {
        wgmma<Qk>(scores, a, q_at(panel, step), panel + step > 0);
      });
    } else {
      const Descriptor k = k_major(keys);
      fence_proxy_async();  // Not in the producer, where the fence would wait for its cp.async in flight.
      wgmma_fence();
      TENON_UNROLL
      for (int n = 0; n < 4 * Shape::kKeyPanels; ++n)
        wgmma<Qk>(scores, k + (n / 4 * sizeof(keys[0]) + n % 4 * 32), q_at(n / 4, n % 4), n > 0);
      wgmma_commit();
      wgmma_wait<0>();
    }
    fence_operands(scores);
  }

  /// O^T += V^T P^T. From fp8, ldmatrix gives a lane two neighbouring elements of the head, which become its
  /// two rows of the product.
  TENON_DEVICE void gemm_pv(Smem::Slot& values) {
    const Descriptor p = k_major(&own_.p);
    TENON_UNROLL
    for (auto& panel : acc_) fence_operands(panel);
    if constexpr (kFp8) {
      const auto widen = [&](int panel, int half, Pack* two) {
        const Pack raw = ldmatrix<true>(&values[panel].chunk(32 * half + lane(), team_.wave()));
        TENON_UNROLL
        for (int n = 0; n < 8; ++n)
          two[n / 4].word[n % 4] = widen_pair<Pv>(ptx::prmt(raw.word[n / 2], 0, 0x3120), n % 2);
      };
      each_widened<Shape::kValuePanels>(
          widen, [&](int panel, int step, const Pack& a) { wgmma<Pv>(acc_[panel], a, p + 32 * step, true); });
    } else {
      const Descriptor v = mn_major(values, sizeof(values[0]));
      wgmma_fence();
      TENON_UNROLL
      for (int step = 0; step < 4; ++step) {
        TENON_UNROLL
        for (int panel = 0; panel < Shape::kValuePanels; ++panel)
          wgmma_transposed_a<Pv>(acc_[panel], v + (panel * sizeof(values[0]) + 2048 * step), p + 32 * step);
      }
      wgmma_commit();
      wgmma_wait<0>();
    }
    TENON_UNROLL
    for (auto& panel : acc_) fence_operands(panel);
  }

  /// The results are transposed through Q's place, which holds half of the tallest tile.
  TENON_DEVICE void epilogue(const AttentionProblem& problem, const Partials& partials, const Work& work) {
    constexpr int kAtOnce = smaller(kRows, Shape::kTallRows / 2);
    const float unit = value_unit_.of(problem.kv.v);
    softmax_.finish([&](int row, float max, float sum) {
      return unit * partials.finalize<Pv>(problem, work, row, max, sum, true);
    });
    TENON_UNROLL
    for (int first = 0; first < kRows; first += kAtOnce) {
      const int live_rows = smaller(kAtOnce, work.rows_left(problem) - first);
      if (live_rows <= 0) break;
      if (first > 0) team_.sync();
      TENON_UNROLL
      for (int t = first / 8; t < (first + kAtOnce) / 8; ++t) {
        scale_rows(t, softmax_.factors(t));
        TENON_UNROLL
        for (int n = 0; n < 4 * Shape::kValuePanels; ++n) {
          const int i = n % 2;
          const int j = n / 2 % 2;
          const int d = 16 * team_.wave() + (kFp8 ? 2 * lane_row() + i : lane_row() + 8 * i);
          own_.results[8 * t - first + 2 * lane_quad() + j][n / 4 * 16 + (d / 4 ^ 2 * lane_quad())].v[d % 4] =
              acc_[n / 4][t].v[i][j];
        }
      }
      team_.sync();
      write_rows(problem, partials, work, first, live_rows);
    }
  }

  /// From Q's place. A split's rows are plain copies, whose loads can be in flight together.
  TENON_DEVICE void write_rows(const AttentionProblem& problem, const Partials& partials, const Work& work,
                               int first, int rows) const {
    constexpr int kFours = 16 * Shape::kValuePanels;  // In a row
    constexpr int kRowsAtOnce = kWarpgroup / kFours;
    const int column = thread() % kFours;
    const auto result = [&](int row) { return own_.results[row][column ^ (row & 6)]; };
    if (work.split.whole()) {
      TENON_UNROLL_BY(Shape::kLatent ? 4 : 1)
      for (int row = thread() / kFours; row < rows; row += kRowsAtOnce)
        partials.write<Shape::kLatent>(problem, work, first + row, 4 * column, result(row));
    } else if (Shape::kLatent || 4 * column < problem.kv.v.head_size) {
      TENON_UNROLL_BY(4)
      for (int row = thread() / kFours; row < rows; row += kRowsAtOnce)
        reinterpret_cast<Four*>(partials.partial_row(work, first + row))[column] = result(row);
    }
  }

  Smem& smem_;
  StreamRows<Shape>& own_;
  StreamSoftmaxSmem<Shape>& softmax_smem_;
  const WarpgroupTeam<>& team_;
  Softmax softmax_;
  ValueUnit value_unit_;
  Fragment acc_[Shape::kValuePanels][kFrags];
};

}  // namespace tenon::hopper
