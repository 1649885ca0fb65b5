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
#include "gpu/attention/split.h"
#include "gpu/kernels.h"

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
  TENON_DEVICE Attender(const AttentionProblem& p, const Sequence& s, Unit unit, Scratch& scratch)
      : p_(p), s_(s), unit_(unit), scratch_(scratch), value_scale_(common_scale(p.kv.v)) {}

  TENON_DEVICE void attend(KeyRange piece) {
    const int first_query = row(0).query;
    const int last_query = row(15).query;
    const KeyRange live = p_.visible(s_, first_query, last_query);
    const KeyRange unmasked = unmasked_keys(p_, s_, first_query, last_query);
    const int begin = larger(piece.begin, live.begin / kPanelKeys * kPanelKeys);
    const int end = smaller(piece.end, live.end);
    if (begin >= end || live.begin == live.end) return;
    const bool token_scales = std::is_same_v<Stored, Fp8> && (p_.kv.k.token_scales || p_.kv.v.token_scales);
    if (p_.kv.v.token_scales) value_scale_ = kTinyScale;

    Slice keys;
    Slice values;
    // Loads come back in order, so an index is always asked for before the keys and values of its time.
    const PendingPlace first(p_, s_, begin, live);
    PendingPlace pending(p_, s_, begin + kPanelKeys, live);
    load_queries();
    ops::KeyPlace place = first.place(p_, s_);
    keys.load_keys(p_.kv.k, unit_.kv_head, place, 0);
    for (int key = begin; key < end; key += kPanelKeys) {
      const ops::KeyPlace next = pending.place(p_, s_);
      pending = PendingPlace(p_, s_, key + 2 * kPanelKeys, live);
      values.load_values(p_.kv.v, unit_.kv_head, place, unit_.first_dim);
      if (kAccess == Access::Rows && sizeof(Stored) == 1 && key + kPanelKeys < end)
        prefetch_rows<Stored>(p_.kv, unit_.kv_head, next);
      const FloatPair scales = token_scales ? load_token_scales(place) : FloatPair{};

      Tile scores[kKeyTiles] = {};
      TENON_NO_UNROLL
      for (int d = 0; d < p_.kv.k.head_size; d += kSlice) {
        score(scores, keys, d / 32);
        const bool scored = d + kSlice >= p_.kv.k.head_size;
        if (scored) place = next;
        if (!scored || key + kPanelKeys < end)
          keys.load_keys(p_.kv.k, unit_.kv_head, place, scored ? 0 : d + kSlice);
      }

      const int own_key = key + 8 * lane_quad();
      if (token_scales) scale_columns(scores, scales.low);
      to_logits(scores, p_, rows_, own_key, PanelKeyOffset{});
      if (key < unmasked.begin || key + kPanelKeys > unmasked.end) {
        mask(scores, p_, rows_, s_.keys, own_key, PanelKeyOffset{});
      }
      softmax_.step(scores);
      if (token_scales && p_.kv.v.token_scales) apply_value_scales(scores, scales.high);
      weigh(scores, values, live_keys(key, live));
    }
  }

  TENON_DEVICE void write(const Split& split, const Piece& piece) {
    wave_sync();
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = row(i * kLaneRows + lane_row());
      const float factor = value_scale_ * split.close<T>(p_, piece, own, softmax_.top[i],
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

    const int live_rows = smaller(16, s_.queries * p_.group - unit_.first_row);
    for (int index = 4 * lane(); index < live_rows * kSlice; index += 4 * kWave) {
      const PackedRow out = row(index / kSlice);
      const int d = unit_.first_dim + index % kSlice;
      if (d >= p_.kv.v.head_size) continue;
      const auto four = *reinterpret_cast<const Four*>(&scratch_.results[index / kSlice][index % kSlice]);
      if (piece.whole()) {
        write_four(p_, out.token, out.head, d, four, 1);
      } else {
        *reinterpret_cast<Four*>(split.values + split.partial_row(p_, piece, out) * split.partial_width + d) =
            four;
      }
    }
    wave_sync();
  }

 private:
  using Slice = Panels<Stored, kAccess, kSlice / kPanelDims>;
  static constexpr float kTinyScale = 1e-30F;

  TENON_DEVICE PackedRow row(int index) const { return {p_, s_, unit_.kv_head, unit_.first_row + index}; }

  /// Each lane reads back only what it stores here.
  TENON_DEVICE void load_queries() {
    Pack rows[ops::kMaxHeadSize / 32][kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const PackedRow own = row(i * kLaneRows + lane_row());
      rows_.set(i, p_, s_, own.query, own.head);
      Pack steps[ops::kMaxHeadSize / 32];
      rows_.scale[i] *= load_query<T, Stored>(steps, p_.q.row<T>(own.token, own.head),
                                              own.live ? p_.kv.k.head_size : 0, kAccess != Access::Anything);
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
    return {scale(p_.kv.k), scale(p_.kv.v)};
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

  const AttentionProblem& p_;
  const Sequence& s_;
  const Unit unit_;
  Scratch& scratch_;
  float value_scale_;
  float least_unit_ = kTinyScale;
  QueryRows rows_{};
  Softmax<T, Stored> softmax_;
  Tile sums_[Slice::kOperands] = {};
};

int slices(const AttentionProblem& p) { return ceil_div(p.kv.v.head_size, kSlice); }
int units(const AttentionProblem& p) {
  return slices(p) * p.kv.heads * ceil_div(p.max_queries * p.group, 16);
}

template <class T, class Stored, Access kAccess>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kWavesPerUnit / kWaves)
    attention_stream_kernel(const AttentionProblem p, const Schedule schedule) {
  const Split& split = schedule.split;
  __shared__ Scratch scratch[kWaves];
  // Neighbouring waves take neighbouring heads of the same keys, so together they read whole pages.
  const int own_wave = uniform(wave_index());
  const int wave = static_cast<int>(block_index()) * kWaves + own_wave;
  const int worker = schedule.units.divide(wave);
  const int index = wave - worker * schedule.units.value;
  const int rest = schedule.slices.divide(index);
  const int row_tile = schedule.kv_heads.divide(rest);
  const Unit unit{rest - row_tile * p.kv.heads, row_tile * 16,
                  (index - rest * schedule.slices.value) * kSlice};
  if (worker >= split.workers) return;

  const auto guess = [&](const Piece& piece) {
    const KeyRange live = p.visible(piece.sequence, 0, piece.sequence.queries - 1);
    if (kAccess != Access::Rows || live.begin == live.end) return;
    const PendingPlace first(p, piece.sequence, piece.keys.begin, live);
    prefetch_rows<Stored>(p.kv, unit.kv_head, first.place(p, piece.sequence));
  };
  await_pieces<kPanelKeys, 2>(p, worker, split, guess, [&](const Piece& piece) {
    if (index == 0 && lane() == 0) split.record(piece);
    if (unit.first_row >= piece.sequence.queries * p.group) return;
    Attender<T, Stored, kAccess> attender(p, piece.sequence, unit, scratch[own_wave]);
    attender.attend(piece.keys);
    attender.write(split, piece);
  });
}

Split plan(const AttentionProblem& p, const ops::DeviceInfo& device) {
  return plan_split(p, kWavesPerUnit * device.units / units(p), kPanelKeys);
}

}  // namespace

std::size_t attention_stream_workspace(const AttentionProblem& p, const ops::DeviceInfo& device) {
  return plan(p, device).place(p, nullptr);
}

void attention_stream(const AttentionProblem& p, const ops::Launch& where) {
  Split split = plan(p, *where.device);
  split.place(p, where.workspace);
  with_16_bit_type(p.dtype, [&]<class T>(T /*tag*/) {
    with_cache_type<T>(p.kv.dtype, [&]<class Stored>(Stored /*tag*/) {
      auto* kernel = attention_stream_kernel<T, Stored, Access::Anything>;
      if (p.q.aligned(sizeof(T)) && p.kv.k.packs_dims(sizeof(Stored))) {
        if (p.kv.k.row_major() && p.kv.v.packs_dims(sizeof(Stored))) {
          kernel = attention_stream_kernel<T, Stored, Access::Rows>;
        } else if (p.kv.v.packs_tokens(sizeof(Stored), p.kv.page.value)) {
          kernel = attention_stream_kernel<T, Stored, Access::Tokens>;
        }
      }
      launch(kernel, {ceil_div(int64_t{split.workers} * units(p), kWaves), kThreads}, where, p,
             Schedule{split, ops::Divisor(units(p)), ops::Divisor(slices(p)), ops::Divisor(p.kv.heads)});
    });
  });
  attention_combine(p, split, where);
}

}  // namespace tenon::gpu
