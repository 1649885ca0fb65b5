// Attention at decode, where the time is that of reading the cache once. It takes any call.
//
//   out = softmax(scale * q k^T) v      with the options of ops::AttentionProblem
//
// K and V have any layout, page size and element type, and go from memory to the matrix cores through
// registers alone (attention/panels.h). Shared memory, 8 KB a wave, holds the queries and then the results.
//
// Waves work alone, with no barrier. A worker is one wave for each unit: a KV head, 16 packed query rows, and
// 128 elements of the output. Workers take equal stretches of the batch's keys (attention/split.h), 32 keys a
// step. A wave asks for the values before it scores the keys, and for the next keys before it weighs the
// values, so it always has loads in flight. It asks L2 for its first rows before it waits for the kernel
// ahead, and for the next ones of an fp8 cache, whose loads alone are too few bytes to keep memory busy.
#include "core/kernel.h"
#include "gpu/attention/split.h"
#include "ops/attention/plan.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWaves = kThreads / kWave;
constexpr int kWavesPerUnit = kWave == 32 ? 8 : 6;  ///< What a multiprocessor's registers hold
constexpr int kSlice = 128;                         ///< Elements of a head that are in registers at a time
constexpr int kSliceSteps = kSlice / 32;

struct Unit {
  int kv_head, first_row, first_dim;
};

struct Schedule {
  Split split;
  ops::Divisor units, slices, kv_heads;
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

union Scratch {
  StoredOperand<kWave> queries[ops::kMaxHeadSize / 32];
  float results[16][kSlice + 4];
};

template <class T, class Stored, Access kAccess>
class Attender {
 public:
  TENON_DEVICE Attender(const AttentionProblem& problem, const Sequence& s, Unit unit, Scratch& scratch)
      : problem_(problem), s_(s), unit_(unit), scratch_(scratch), value_scale_(common_scale(problem.kv.v)) {}

  TENON_DEVICE void attend(KeyRange piece) {
    const int first_query = row(0).query;
    const int last_query = row(15).query;
    const KeyRange live = problem_.visible(s_, first_query, last_query);
    const KeyRange unmasked = unmasked_keys(problem_, s_, first_query, last_query);
    const int begin = larger(piece.begin, live.begin / kPanelKeys * kPanelKeys);
    const int end = smaller(piece.end, live.end);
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
    keys.load_keys(problem_.kv.k, unit_.kv_head, place, 0);
    for (int key = begin; key < end; key += kPanelKeys) {
      const ops::KeyPlace next = pending.place(problem_, s_);
      pending = PendingPlace(problem_, s_, key + 2 * kPanelKeys, live);
      values.load_values(problem_.kv.v, unit_.kv_head, place, unit_.first_dim);
      if (kAccess == Access::Rows && sizeof(Stored) == 1 && key + kPanelKeys < end)
        prefetch_rows<Stored>(problem_.kv, unit_.kv_head, next);
      const FloatPair scales = token_scales ? load_token_scales(place) : FloatPair{};

      Tile scores[kKeyTiles] = {};
      TENON_NO_UNROLL
      for (int d = 0; d < problem_.kv.k.head_size; d += kSlice) {
        score(scores, keys, d / 32);
        const bool scored = d + kSlice >= problem_.kv.k.head_size;
        if (scored) place = next;
        if (!scored || key + kPanelKeys < end)
          keys.load_keys(problem_.kv.k, unit_.kv_head, place, scored ? 0 : d + kSlice);
      }

      const int own_key = key + 8 * lane_quad();
      if (token_scales) scale_columns(scores, scales.low);
      to_logits(scores, problem_, rows_, own_key, PanelKeyOffset{});
      if (key < unmasked.begin || key + kPanelKeys > unmasked.end) {
        mask(scores, problem_, rows_, s_.keys, own_key, PanelKeyOffset{});
      }
      softmax_.step(scores);
      if (token_scales && problem_.kv.v.token_scales) apply_value_scales(scores, scales.high);
      weigh(scores, values, live_keys(key, live));
    }
  }

  TENON_DEVICE void write(const Split& split, const Piece& piece) {
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = row(i * kLaneRows + lane_row());
      const float factor = value_scale_ * split.close<T>(problem_, piece, own, softmax_.top[i],
                                                         row_sum(softmax_.sum[i]), unit_.first_dim == 0);
      if (!own.live) continue;
      TENON_UNROLL
      for (int c = 0; c < Slice::kOperands * kLaneColumns; ++c) {
        const int d = Slice::value_dim(c / kLaneColumns, kLaneColumns * lane_quad() + c % kLaneColumns);
        scratch_.results[i * kLaneRows + lane_row()][d] =
            sums_[c / kLaneColumns].v[i][c % kLaneColumns] * factor;
      }
    }
    wave_sync();

    const int live_rows = smaller(16, s_.queries * problem_.group - unit_.first_row);
    for (int index = 4 * lane(); index < live_rows * kSlice; index += 4 * kWave) {
      const PackedRow out = row(index / kSlice);
      const int d = unit_.first_dim + index % kSlice;
      if (d >= problem_.kv.v.head_size) continue;
      const auto four = *reinterpret_cast<const Four*>(&scratch_.results[index / kSlice][index % kSlice]);
      if (piece.whole()) {
        write_four(problem_, out.token, out.head, d, four, 1);
      } else {
        *reinterpret_cast<Four*>(split.values +
                                 split.partial_row(problem_, piece, out) * split.partial_width + d) = four;
      }
    }
    wave_sync();
  }

 private:
  using Slice = Panels<Stored, kAccess, kSlice / kPanelDims>;
  static constexpr float kTinyScale = 1e-30F;

  TENON_DEVICE PackedRow row(int index) const {
    return {problem_, s_, unit_.kv_head, unit_.first_row + index};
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
    for (int step = 0; step < ops::kMaxHeadSize / 32; ++step)
      scratch_.queries[step].write(lane(), rows[step]);
  }

  TENON_DEVICE void score(Tile (&scores)[kKeyTiles], const Slice& keys, int first_step) const {
    TENON_UNROLL
    for (int step = 0; step < kSliceSteps; ++step) {
      Pack queries[kRowsPerLane];
      scratch_.queries[first_step + step].read(lane(), queries);
      TENON_UNROLL
      for (int t = 0; t < kKeyTiles; ++t)
        mma<Operand<Stored>>(scores[t], queries, keys.key_operand(step * kKeyTiles + t));
    }
  }

  TENON_DEVICE void weigh(const Tile (&weights)[kKeyTiles], const Slice& values, const Pack& live) {
    Pack operand[kRowsPerLane];
    pack_weights<T>(weights, operand);
    if (softmax_.shrank()) softmax_.rescale(sums_);
    TENON_UNROLL
    for (int c = 0; c < Slice::kOperands; ++c)
      mma<T>(sums_[c], operand, values.template value_operand<T>(c, live));
  }

  TENON_DEVICE FloatPair load_token_scales(ops::KeyPlace place) const {
    const auto scale = [&](const ops::CacheSide& side) {
      return side.token_scales ? *side.scale_at(place.block, unit_.kv_head, place.token) : 1.0F;
    };
    return {scale(problem_.kv.k), scale(problem_.kv.v)};
  }

  /// Lane l holds the factor of key l.
  static TENON_DEVICE void scale_columns(Tile (&scores)[kKeyTiles], float factor) {
    each_sum(scores, [&](float& z, int, int t, int j) {
      z *= shuffle(factor, 8 * lane_quad() + PanelKeyOffset{}(t, j));
    });
  }

  /// The sums count in units of the largest scale so far. To keep fp16 weights in range it is the step's own
  /// largest, as far down as the sums have room for.
  TENON_DEVICE void apply_value_scales(Tile (&weights)[kKeyTiles], float scale) {
    float largest = group_max(fabsf(scale));
    if constexpr (kNarrow<T>) least_unit_ = fmaxf(least_unit_, largest * 0x1p-14F);
    largest = fmaxf(kNarrow<T> ? least_unit_ : value_scale_, largest);
    scale_columns(weights, scale / largest);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) softmax_.shrink[i] *= value_scale_ / largest;
    value_scale_ = largest;
  }

  const AttentionProblem& problem_;
  const Sequence& s_;
  const Unit unit_;
  Scratch& scratch_;
  float value_scale_;
  float least_unit_ = kTinyScale;
  QueryRows rows_{};
  Softmax<T, Stored> softmax_;
  Tile sums_[Slice::kOperands] = {};
};

int slices(const AttentionProblem& problem) { return ceil_div(problem.kv.v.head_size, kSlice); }
int units(const AttentionProblem& problem) {
  return slices(problem) * problem.kv.heads * ceil_div(problem.max_queries * problem.group, 16);
}

template <class T, class Stored, Access kAccess>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kWavesPerUnit / kWaves)
    attention_stream_kernel(const AttentionProblem problem, const Schedule schedule) {
  const Split& split = schedule.split;
  __shared__ Scratch scratch[kWaves];
  // Neighbouring waves take neighbouring heads of the same keys, so together they read whole pages.
  const int own_wave = uniform(wave_index());
  const int wave = static_cast<int>(block_index()) * kWaves + own_wave;
  const int worker = schedule.units.divide(wave);
  const int index = wave - worker * schedule.units.value;
  const int rest = schedule.slices.divide(index);
  const int row_tile = schedule.kv_heads.divide(rest);
  const Unit unit{rest - row_tile * problem.kv.heads, row_tile * 16,
                  (index - rest * schedule.slices.value) * kSlice};
  if (worker >= split.workers) return;

  const auto guess = [&](const Piece& piece) {
    const KeyRange live = problem.visible(piece.sequence, 0, piece.sequence.queries - 1);
    if (kAccess != Access::Rows || live.begin == live.end) return;
    const PendingPlace first(problem, piece.sequence, piece.keys.begin, live);
    prefetch_rows<Stored>(problem.kv, unit.kv_head, first.place(problem, piece.sequence));
  };
  await_pieces<kPanelKeys, 2>(problem, worker, split, guess, [&](const Piece& piece) {
    if (index == 0 && lane() == 0) split.record(piece);
    if (unit.first_row >= piece.sequence.queries * problem.group) return;
    Attender<T, Stored, kAccess> attender(problem, piece.sequence, unit, scratch[own_wave]);
    attender.attend(piece.keys);
    attender.write(split, piece);
  });
}

void launch_attention(const AttentionProblem& problem, const ops::Launch& launch) {
  const Split split(problem, launch);
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    with_cache_type<T>(problem.kv.dtype, [&]<class Stored>(Stored /*tag*/) {
      auto* kernel = attention_stream_kernel<T, Stored, Access::Anything>;
      if (problem.q.aligned(sizeof(T)) && problem.kv.k.packs_dims(sizeof(Stored))) {
        if (problem.kv.k.row_major() && problem.kv.v.packs_dims(sizeof(Stored))) {
          kernel = attention_stream_kernel<T, Stored, Access::Rows>;
        } else if (problem.kv.v.packs_tokens(sizeof(Stored), problem.kv.page.value)) {
          kernel = attention_stream_kernel<T, Stored, Access::Tokens>;
        }
      }
      launch_kernel(kernel, {ceil_div(int64_t{split.workers} * units(problem), kWaves), kThreads}, launch,
                    problem,
                    Schedule{split, ops::Divisor(units(problem)), ops::Divisor(slices(problem)),
                             ops::Divisor(problem.kv.heads)});
    });
  });
  attention_combine(problem, split, launch);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<AttentionProblem> kEntry({
    .name = "gpu.attention_stream",
    .configs = kConfigs,
    .derive =
        [](const AttentionProblem& problem, const ops::DeviceInfo& device, Config& config) {
          derive_splits(problem, kWavesPerUnit * device.sms / units(problem), config);
        },
    .cost = [](const AttentionProblem& problem, const auto&,
               const auto&) { return ops::stream_cost(problem); },
    .workspace = split_workspace,
    .launch = launch_attention,
});

}  // namespace
}  // namespace tenon::gpu
