// Attention for a panel of rows, as in prefill: out = softmax(Q K^T) V with a running peak, a block of keys
// at a time.
//
// Everything is held transposed, with the rows along the lanes:
//   scores[key][row] = K[key][d] * queries[d][row]
//   outputs[d][row] += V[key][d] * weights[key][row]
// So the softmax never sums across lanes, and keys and values are staged as they lie. With bf16 words the
// weights are rounded to bf16, as on a GPU. The stack holds about 210 KiB; small heads touch little of it.
#include "cpu/attention.h"

namespace tenon::cpu {
namespace {

template <class T>
class TiledAttention {
  using Words = WordsOf<T>;
  static constexpr int kElements = Words::kElements;

 public:
  TiledAttention(const AttentionProblem& p, const AttentionJob& job) : p_(p), job_(job), scoring_(p) {
    for (int first = 0; first < job.rows; first += kLanes) {
      const T* q[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = smaller(first + lane, job.rows - 1), head = job.head(row);
        q[lane] = p.q.row<T>(job.token(row), head);
        positions_[first + lane] = job.position(row);
        slopes_[first + lane] = p.slope(job.sequence.index, head);
      }
      pack_lanes(queries_[0] + first, q, p.kv.k.head_size, 2 * p.q.outer_stride * (kLanes / job.group));
      store(peaks_ + first, splat(kNoPeak));
      store(sums_ + first, Floats{});
    }
    std::memset(outputs_, 0, sizeof(outputs_[0]) * round_up(p.kv.v.head_size, larger(kLanes, kTileRows)));
  }

  void run() {
    keys_.locate(p_, p_.kv.k, job_, job_.keys.begin);
    for (int first = job_.keys.begin; first < job_.keys.end; first += kBlockKeys) {
      values_.locate(p_, p_.kv.v, job_, first);

      keys_.make_readable(p_, p_.kv.k, buffer_);
      multiply_keys();
      const bool as_they_are = scoring_.leaves_products(job_, first, first + keys_.count);
      for (int row = 0; row < job_.rows; row += kLanes) {
        if (!as_they_are) score(row, first);
        weigh(row);
      }
      keys_.locate(p_, p_.kv.k, job_, first + kBlockKeys);

      values_.make_readable(p_, p_.kv.v, buffer_);
      add_values();
    }
    deliver();
  }

 private:
  void multiply_keys() {
    WantedRows wanted = values_.wanted(p_, p_.kv.v);
    const int words = ceil_div(p_.kv.k.head_size, kElements), keys = round_up(keys_.count, kTileRows);
    for (int first = 0; first < words; first += kStageWidth) {
      const int depth = smaller(kStageWidth, words - first);
      for (int key = 0; key < keys; ++key) {
        const T* k = keys_.row<T>(key);
        for (int word = 0; word < depth; word += kLanes) {
          const int64_t d = int64_t{first + word} * kElements;

          store(stage_[key] + word, Words::from_row(k + d, kRunLength));
        }
      }
      const PanelProduct product{.c = scores_[0],
                                 .a = stage_[0],
                                 .b = queries_[first],
                                 .rows = keys,
                                 .depth = depth,
                                 .tokens = job_.rows,
                                 .add = first > 0};
      product.run<Words>(wanted);
    }
  }

  /// This and `weigh` take the kLanes rows from `row` on.
  void score(int row, int first_key) {
    const Ints distance = load_bytes<Ints>(positions_ + row) - first_key;
    const Floats slope = load(slopes_ + row);
    for (int key = 0; key < keys_.count; ++key) {
      float* at = scores_[key] + row;
      store(at, scoring_.score(load(at), splat(keys_.scales[key]), distance - key, slope));
    }
  }

  /// Turns scores into the words that weigh the values, in place, and moves the sums to the new peaks.
  void weigh(int row) {
    constexpr int kStep = 4;  // Separate running maxima, since each waits for the one before
    const int keys = round_up(keys_.count, kStep);
    for (int key = keys_.count; key < keys; ++key) store(scores_[key] + row, splat(-kInfinity));
    const Floats old_peak = load(peaks_ + row);
    Floats peaks[kStep] = {old_peak, old_peak, old_peak, old_peak};
    for (int key = 0; key < keys; key += kStep) {
      TENON_UNROLL
      for (int i = 0; i < kStep; ++i) peaks[i] = max(load(scores_[key + i] + row), peaks[i]);
    }
    const Floats peak = max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
    store(peaks_ + row, peak);

    const float to_log2 = scoring_.unit() * kLog2E;
    const bool token_scales = p_.kv.v.token_scales;
    Floats sum{};
    for (int key = 0; key < keys; key += kStep) {
      Floats weights[kStep];
      TENON_UNROLL
      for (int i = 0; i < kStep; ++i) {
        weights[i] = exp2_negative((load(scores_[key + i] + row) - peak) * to_log2);
      }
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      if (token_scales) {
        TENON_UNROLL
        for (int i = 0; i < kStep; ++i) weights[i] *= values_.scales[key + i];
      }
      TENON_UNROLL
      for (int i = 0; i < kStep; i += kElements) {
        store(scores_[(key + i) / kElements] + row, Words::from_floats(weights + i));
      }
    }

    const Floats shrink = exp2_negative((old_peak - peak) * to_log2);
    store(sums_ + row, fma(load(sums_ + row), shrink, sum));
    if (max_lanes(peak > old_peak ? splat(1) : Floats{}) == 0) return;
    const int size = p_.kv.v.head_size;
    for (int d = 0; d < size; ++d) store(outputs_[d] + row, load(outputs_[d] + row) * shrink);
  }

  void add_values() {
    WantedRows wanted = keys_.wanted(p_, p_.kv.k);
    const int size = p_.kv.v.head_size, depth = ceil_div(values_.count, kElements);
    for (int first = 0; first < size; first += kStageWidth) {
      const int width = round_up(smaller(kStageWidth, size - first), kTileRows);
      for (int word = 0; word < depth; ++word) {
        const T* v[kElements];
        TENON_UNROLL
        for (int i = 0; i < kElements; ++i) v[i] = values_.row<T>(word * kElements + i);
        for (int d = 0; d < width; d += kLanes) store(stage_[word] + d, Words::from_columns(v, first + d));
      }
      const PanelProduct product{.c = outputs_[first],
                                 .a = stage_[0],
                                 .b = scores_[0],
                                 .rows = width,
                                 .depth = depth,
                                 .tokens = job_.rows,
                                 .add = true};
      product.run<Words, true>(wanted);
    }
  }

  void deliver() const {
    alignas(kCacheLine) float by_row[kLanes][kMaxHeadSize];
    for (int first = 0; first < job_.rows; first += kLanes) {
      unpack_lanes(by_row, outputs_[0] + first, p_.kv.v.head_size);
      for (int row = first; row < smaller(first + kLanes, job_.rows); ++row) {
        deliver_row(p_, job_, row, by_row[row - first], {peaks_[row] * scoring_.unit(), sums_[row]});
      }
    }
  }

  alignas(kCacheLine) float queries_[kMaxHeadSize / kElements][kPanel];
  alignas(kCacheLine) float stage_[kBlockKeys][kStageWidth];
  alignas(kCacheLine) float scores_[kBlockKeys][kPanel];
  alignas(kCacheLine) float outputs_[kMaxHeadSize][kPanel];
  alignas(kCacheLine) float peaks_[kPanel], sums_[kPanel], slopes_[kPanel];
  alignas(kCacheLine) int positions_[kPanel];
  alignas(kCacheLine) KeyBlock::Buffer buffer_;
  KeyBlock keys_, values_;

  const AttentionProblem& p_;
  const AttentionJob& job_;
  const Scoring scoring_;
};

}  // namespace

void attend_tiled(const AttentionProblem& p, const AttentionJob& job) {
  with_16_bit_type(p.dtype, [&]<class T>(T) { TiledAttention<T>(p, job).run(); });
}

}  // namespace tenon::cpu
