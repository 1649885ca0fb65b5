// Attention at decode, where the time is that of reading the cache once. It takes any call.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V have any layout, page size and element type, and go from memory to the matrix cores through
// registers alone (panels.h). Smem, 8 KB a wave, holds Q and then the results.
//
// Waves work alone, with no barrier. A worker is one wave for each work item: a KV head, 16 packed query
// rows, and 128 elements of the output. Workers take KV splits (split_kv.h), and run the online softmax 32
// keys a step. A wave issues the loads of V before QK, and those of the next K before PV, so it always has
// loads in flight. It prefetches to L2 its first rows, before the grid dependency wait, and the next ones of
// an fp8 cache, whose loads alone are too few bytes to keep memory busy.
#include "gpu/attention/split_kv.h"
#include "ops/attention/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWaves = kThreads / kWave;
constexpr int kWavesPerSm = kWave == 32 ? 8 : 6;  ///< At 255 registers; on gfx942, what LDS holds
constexpr int kSlice = 128;                       ///< Elements of a head that are in registers at a time
constexpr int kSliceSteps = kSlice / 32;

struct WorkItem {
  int kv_head, first_row, first_dim;
};

struct Schedule {
  Partials partials;
  ops::Divisor items, slices, kv_heads;
};

/// For a cache of rows of at most 256 bytes, or their first 256.
template <class Stored>
TENON_DEVICE void prefetch_rows(const ops::Cache& kv, int head, ops::KeyPlace place) {
  const auto ask = [&](const ops::CacheSide& side) {
    const Stored* row = static_cast<const Stored*>(side.data) + side.offset(place.block, head, place.token);
    prefetch(row);
    if (sizeof(Stored) * side.head_size > 128) prefetch(reinterpret_cast<const char*>(row) + 128);
  };
  ask(kv.k);
  ask(kv.v);
}

union Smem {
  StoredOperand<kWave> queries[ops::kMaxHeadSize / 32];
  float results[16][kSlice + 4];  ///< Padded against bank conflicts
};

template <class T, class Stored, Access kAccess>
class SplitAttention {
 public:
  TENON_DEVICE SplitAttention(const AttentionProblem& problem, const Sequence& s, WorkItem item, Smem& smem)
      : problem_(problem), s_(s), item_(item), smem_(smem), value_scale_(common_scale(problem.kv.v)) {}

  TENON_DEVICE void mainloop(KeyRange split) {
    const int first_query = row(0).query;
    const int last_query = row(15).query;
    const KeyRange live = problem_.visible(s_, first_query, last_query);
    const KeyRange unmasked = unmasked_keys(problem_, s_, first_query, last_query);
    const int begin = larger(split.begin, live.begin / kPanelKeys * kPanelKeys);
    const int end = smaller(split.end, live.end);
    if (begin >= end || live.begin == live.end) return;
    const bool token_scales =
        std::is_same_v<Stored, Fp8> && (problem_.kv.k.token_scales || problem_.kv.v.token_scales);
    if (problem_.kv.v.token_scales) value_scale_ = kTinyScale;

    Slice keys;
    Slice values;
    // Loads come back in order, so an index is always asked for before the keys and values of its time.
    const PendingPlace first(problem_, s_, begin, live);
    PendingPlace pending(problem_, s_, begin + kPanelKeys, live);
    load_queries();
    ops::KeyPlace place = first.place(problem_, s_);
    keys.load_keys(problem_.kv.k, item_.kv_head, place, 0);
    for (int key = begin; key < end; key += kPanelKeys) {
      const ops::KeyPlace next = pending.place(problem_, s_);
      pending = PendingPlace(problem_, s_, key + 2 * kPanelKeys, live);
      values.load_values(problem_.kv.v, item_.kv_head, place, item_.first_dim);
      if (kAccess == Access::Rows && sizeof(Stored) == 1 && key + kPanelKeys < end)
        prefetch_rows<Stored>(problem_.kv, item_.kv_head, next);
      const FloatPair scales = token_scales ? load_token_scales(place) : FloatPair{};

      Fragment scores[kKeyFrags] = {};
      TENON_NO_UNROLL
      for (int d = 0; d < problem_.kv.k.head_size; d += kSlice) {
        gemm_qk(scores, keys, d / 32);
        const bool scored = d + kSlice >= problem_.kv.k.head_size;
        if (scored) place = next;
        if (!scored || key + kPanelKeys < end)
          keys.load_keys(problem_.kv.k, item_.kv_head, place, scored ? 0 : d + kSlice);
      }

      const int own_key = key + 8 * lane_quad();
      if (token_scales) scale_columns(scores, scales.low);
      to_logits(scores, problem_, rows_, own_key, PanelKeyOffset{});
      if (key < unmasked.begin || key + kPanelKeys > unmasked.end) {
        mask(scores, problem_, rows_, s_.keys, own_key, PanelKeyOffset{});
      }
      softmax_.step(scores);
      if (token_scales && problem_.kv.v.token_scales) apply_value_scales(scores, scales.high);
      gemm_pv(scores, values, live_keys(key, live));
    }
  }

  TENON_DEVICE void epilogue(const Partials& partials, const KvSplit& split) {
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = row(i * kLaneRows + lane_row());
      const float factor =
          value_scale_ * partials.finalize<T>(problem_, split, own, softmax_.row_max[i],
                                              quad_sum(softmax_.row_sum[i]), item_.first_dim == 0);
      if (!own.live) continue;
      TENON_UNROLL
      for (int c = 0; c < Slice::kOperands * kLaneColumns; ++c) {
        const int d = Slice::value_dim(c / kLaneColumns, kLaneColumns * lane_quad() + c % kLaneColumns);
        smem_.results[i * kLaneRows + lane_row()][d] = acc_[c / kLaneColumns].v[i][c % kLaneColumns] * factor;
      }
    }
    wave_sync();

    const int live_rows = smaller(16, s_.queries * problem_.group - item_.first_row);
    for (int index = 4 * lane(); index < live_rows * kSlice; index += 4 * kWave) {
      const PackedRow out = row(index / kSlice);
      const int d = item_.first_dim + index % kSlice;
      if (d >= problem_.kv.v.head_size) continue;
      const auto four = *reinterpret_cast<const Four*>(&smem_.results[index / kSlice][index % kSlice]);
      if (split.whole()) {
        write_four(problem_, out.token, out.head, d, four, 1);
      } else {
        *reinterpret_cast<Four*>(partials.o_accum +
                                 partials.partial_row(problem_, split, out) * partials.width + d) = four;
      }
    }
    wave_sync();
  }

 private:
  using Slice = Panels<Stored, kAccess, kSlice / kPanelDims>;
  static constexpr float kTinyScale = 1e-30F;

  TENON_DEVICE PackedRow row(int index) const {
    return {problem_, s_, item_.kv_head, item_.first_row + index};
  }

  /// Each lane reads back only what it stores here.
  TENON_DEVICE void load_queries() {
    Pack rows[ops::kMaxHeadSize / 32][kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = row(i * kLaneRows + lane_row());
      rows_.set(i, problem_, s_, own.query, own.head);
      Pack steps[ops::kMaxHeadSize / 32];
      rows_.scale[i] *=
          load_query<T, Stored>(steps, problem_.q.row<T>(own.token, own.head),
                                own.live ? problem_.kv.k.head_size : 0, kAccess != Access::Anything);
      TENON_UNROLL
      for (int step = 0; step < ops::kMaxHeadSize / 32; ++step) rows[step][i] = steps[step];
    }
    TENON_UNROLL
    for (int step = 0; step < ops::kMaxHeadSize / 32; ++step) smem_.queries[step].write(lane(), rows[step]);
  }

  TENON_DEVICE void gemm_qk(Fragment (&scores)[kKeyFrags], const Slice& keys, int first_step) const {
    TENON_UNROLL
    for (int step = 0; step < kSliceSteps; ++step) {
      Pack queries[kRowsPerLane];
      smem_.queries[first_step + step].read(lane(), queries);
      TENON_UNROLL
      for (int t = 0; t < kKeyFrags; ++t)
        mma<Operand<Stored>>(scores[t], queries, keys.key_operand(step * kKeyFrags + t));
    }
  }

  TENON_DEVICE void gemm_pv(const Fragment (&p)[kKeyFrags], const Slice& values, const Pack& live) {
    Pack operand[kRowsPerLane];
    pack_p<T>(p, operand);
    if (softmax_.rescaled()) softmax_.rescale_o(acc_);
    TENON_UNROLL
    for (int c = 0; c < Slice::kOperands; ++c)
      mma<T>(acc_[c], operand, values.template value_operand<T>(c, live));
  }

  TENON_DEVICE FloatPair load_token_scales(ops::KeyPlace place) const {
    const auto scale = [&](const ops::CacheSide& side) {
      return side.token_scales ? *side.scale_at(place.block, item_.kv_head, place.token) : 1.0F;
    };
    return {scale(problem_.kv.k), scale(problem_.kv.v)};
  }

  /// Lane l holds the factor of key l.
  static TENON_DEVICE void scale_columns(Fragment (&scores)[kKeyFrags], float factor) {
    each_acc(scores, [&](float& z, int, int t, int j) {
      z *= shuffle(factor, 8 * lane_quad() + PanelKeyOffset{}(t, j));
    });
  }

  /// The accumulators count in multiples of the largest scale so far. To keep an fp16 P in range it is the
  /// step's own largest, as far down as the accumulators have room for.
  TENON_DEVICE void apply_value_scales(Fragment (&p)[kKeyFrags], float scale) {
    float largest = group_max(fabsf(scale));
    if constexpr (kNarrow<T>) least_scale_ = fmaxf(least_scale_, largest * 0x1p-14F);
    largest = fmaxf(kNarrow<T> ? least_scale_ : value_scale_, largest);
    scale_columns(p, scale / largest);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) softmax_.rescale[i] *= value_scale_ / largest;
    value_scale_ = largest;
  }

  const AttentionProblem& problem_;
  const Sequence& s_;
  const WorkItem item_;
  Smem& smem_;
  float value_scale_;
  float least_scale_ = kTinyScale;
  QueryRows rows_{};
  OnlineSoftmax<T, Stored> softmax_;
  Fragment acc_[Slice::kOperands] = {};
};

int slices(const AttentionProblem& problem) { return ceil_div(problem.kv.v.head_size, kSlice); }
int items(const AttentionProblem& problem) {
  return slices(problem) * problem.kv.heads * ceil_div(problem.max_queries * problem.group, 16);
}

template <class T, class Stored, Access kAccess>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kWavesPerSm / kWaves)
    attention_stream_kernel(const AttentionProblem problem, const Schedule schedule) {
  const Partials& partials = schedule.partials;
  __shared__ Smem smem[kWaves];
  // Neighbouring waves take neighbouring heads of the same keys, so together they read whole pages.
  const int own_wave = uniform(wave_index());
  const int wave = block_number() * kWaves + own_wave;
  const int worker = schedule.items.divide(wave);
  const int index = wave - worker * schedule.items.value;
  const int rest = schedule.slices.divide(index);
  const int m_block = schedule.kv_heads.divide(rest);
  const WorkItem item{rest - m_block * problem.kv.heads, m_block * 16,
                      (index - rest * schedule.slices.value) * kSlice};
  if (worker >= partials.workers) return;

  const auto guess = [&](const KvSplit& split) {
    const KeyRange live = problem.visible(split.sequence, 0, split.sequence.queries - 1);
    if (kAccess != Access::Rows || live.begin == live.end) return;
    const PendingPlace first(problem, split.sequence, split.keys.begin, live);
    prefetch_rows<Stored>(problem.kv, item.kv_head, first.place(problem, split.sequence));
  };
  each_split<kPanelKeys, 2>(problem, worker, partials, guess, [&](const KvSplit& split) {
    if (index == 0 && lane() == 0) partials.record(split);
    if (item.first_row >= split.sequence.queries * problem.group) return;
    SplitAttention<T, Stored, kAccess> attention(problem, split.sequence, item, smem[own_wave]);
    attention.mainloop(split.keys);
    attention.epilogue(partials, split);
  });
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  const Partials partials(problem, launch);
  const ops::Cache& kv = problem.kv;
  const Schedule schedule{partials, ops::Divisor(items(problem)), ops::Divisor(slices(problem)),
                          ops::Divisor(kv.heads)};
  const int64_t blocks = ceil_div(int64_t{partials.workers} * items(problem), kWaves);
  with_cache_types(problem.dtype, kv.dtype, [&]<class T, class Stored>(T /*q*/, Stored /*kv*/) {
    auto* kernel = attention_stream_kernel<T, Stored, Access::Anything>;
    if (problem.q.aligned(sizeof(T)) && kv.k.packs_dims(sizeof(Stored))) {
      if (kv.k.row_major() && kv.v.packs_dims(sizeof(Stored))) {
        kernel = attention_stream_kernel<T, Stored, Access::Rows>;
      } else if (kv.v.packs_tokens(sizeof(Stored), kv.page.value)) {
        kernel = attention_stream_kernel<T, Stored, Access::Tokens>;
      }
    }
    launch_kernel(kernel, {blocks, kThreads}, launch, problem, schedule);
  });
  attention_combine(problem, partials, launch);
}

void derive(const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
  derive_splits(problem, kWavesPerSm * device.sms / items(problem), config);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<AttentionProblem> kEntry({.name = "gpu.attention_stream",
                                           .configs = kConfigs,
                                           .derive = derive,
                                           .cost = ops::stream_cost,
                                           .workspace = split_workspace,
                                           .launch = launch_attention});

}  // namespace
}  // namespace tenon::gpu
