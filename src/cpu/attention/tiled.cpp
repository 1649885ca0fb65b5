// Attention for panels of rows, as in prefill: out = softmax(Q K^T) V by the online softmax, a block of keys
// at a time.
//
// Everything is held transposed, with the rows along the lanes:
//   scores[key][row] = K[key][d] * queries[d][row]
//   outputs[d][row] += V[key][d] * weights[key][row]
// So the softmax never sums across lanes, and keys and values are staged as they lie. With bf16 words the
// weights are rounded to bf16, as on a GPU. The scratch is about 380 KiB, or for MLA 670; small heads touch
// little of it.
#include <new>

#include "cpu/attention/attention.h"

namespace tenon::cpu {
namespace {

template <class T, bool kLatent>
class TiledAttention {
  using Words = WordsOf<T>;
  static constexpr int kElements = Words::kElements;
  static constexpr int kPanels = kLatent ? kLatentPanels : 1, kRows = kPanels * kPanel;

 public:
  TiledAttention(const AttentionProblem& p, const AttentionJob& job)
      : blocks_(p, job), p_(p), job_(job), scoring_(p) {
    for (int first = 0; first < job.rows; first += kLanes) {
      const T* q[kLanes];
      uint16_t spare[kLanes][kMostKeySize];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = smaller(first + lane, job.rows - 1), head = job.head(row);
        q[lane] = static_cast<const T*>(job.query_row(p, row, spare[lane]));
        positions_[first + lane] = job.position(row);
        slopes_[first + lane] = p.slope(job.sequence.index, head);
        row_scales_[first + lane] = scoring_.row_scale(job, row);
      }
      const int64_t ahead = kLatent || p.q_dtype != p.dtype ? 0 : 2 * p.q.outer_stride * (kLanes / job.group);
      pack_lanes(lanes(queries_, first)[0], q, p.kv.k.head_size, ahead);
      store(row_max_ + first, splat(kNoMax));
      store(sums_ + first, Floats{});
    }
    const int size = round_up(p.kv.v.head_size, larger(kLanes, kTileRows));
    for (int panel = 0; panel < panels(); ++panel)
      std::memset(outputs_[panel], 0, sizeof(float) * kPanel * size);
  }

  void run() {
    for (int first = job_.keys.begin; first < job_.keys.end; first += kBlockKeys) {
      multiply_keys(blocks_.read_keys(first));
      const bool as_they_are = scoring_.leaves_products(job_, first, first + blocks_.keys.count);
      for (int row = 0; row < job_.rows; row += kLanes) {
        if (!as_they_are) score(row, first);
        softmax_step(row);
      }
      add_values(blocks_.read_values(first));
    }
    deliver();
  }

 private:
  /// Some lanes of a panel, by its rows.
  struct Lanes {
    float* first;
    float* operator[](int index) const { return first + index * kPanel; }
  };
  template <int kDepth>
  static Lanes lanes(float (&panels)[kPanels][kDepth][kPanel], int row) {
    return {&panels[row / kPanel][0][row % kPanel]};
  }
  int panels() const { return kLatent ? ceil_div(job_.rows, kPanel) : 1; }
  int rows_in(int panel) const { return smaller(kPanel, job_.rows - panel * kPanel); }

  void multiply_keys(WantedRows wanted) {
    const int words = ceil_div(p_.kv.k.head_size, kElements), keys = round_up(blocks_.keys.count, kTileRows);
    for (int first = 0; first < words; first += kStageWidth) {
      const int depth = smaller(kStageWidth, words - first);
      for (int key = 0; key < keys; ++key) {
        const T* k = blocks_.keys.row<T>(key);
        for (int word = 0; word < depth; word += kLanes) {
          const int64_t d = int64_t{first + word} * kElements;

          store(stage_[key] + word, Words::from_row(k + d, kRunLength));
        }
      }
      for (int panel = 0; panel < panels(); ++panel) {
        const PanelProduct product{.c = scores_[panel][0],
                                   .a = stage_[0],
                                   .b = queries_[panel][first],
                                   .rows = keys,
                                   .depth = depth,
                                   .tokens = rows_in(panel),
                                   .add = first > 0};
        product.run<Words>(wanted);
      }
    }
  }

  /// This and `softmax_step` take the kLanes rows from `row` on.
  void score(int row, int first_key) {
    const Ints distance = load_bytes<Ints>(positions_ + row) - first_key;
    const Floats slope = load(slopes_ + row), row_scale = load(row_scales_ + row);
    for (int key = 0; key < blocks_.keys.count; ++key) {
      float* at = lanes(scores_, row)[key];
      store(at, scoring_.score(load(at), row_scale * blocks_.keys.scales[key], distance - key, slope));
    }
  }

  /// Turns scores into the words of P, in place, and rescales the accumulators to the new row max.
  void softmax_step(int row) {
    const Lanes scores = lanes(scores_, row), outputs = lanes(outputs_, row);
    constexpr int kStep = 4;  // Separate running maxima, since each waits for the one before
    const int keys = round_up(blocks_.keys.count, kStep);
    for (int key = blocks_.keys.count; key < keys; ++key) store(scores[key], splat(-kInfinity));
    const Floats old_max = load(row_max_ + row);
    Floats lane_max[kStep] = {old_max, old_max, old_max, old_max};
    for (int key = 0; key < keys; key += kStep) {
      TENON_UNROLL
      for (int i = 0; i < kStep; ++i) lane_max[i] = max(load(scores[key + i]), lane_max[i]);
    }
    const Floats row_max = max(max(lane_max[0], lane_max[1]), max(lane_max[2], lane_max[3]));
    store(row_max_ + row, row_max);

    const float to_log2 = scoring_.unit() * kLog2E;
    const bool token_scales = p_.kv.v.token_scales;
    Floats sum{};
    for (int key = 0; key < keys; key += kStep) {
      Floats weights[kStep];
      TENON_UNROLL
      for (int i = 0; i < kStep; ++i) {
        weights[i] = exp2_negative((load(scores[key + i]) - row_max) * to_log2);
      }
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      if (token_scales) {
        TENON_UNROLL
        for (int i = 0; i < kStep; ++i) weights[i] *= blocks_.values.scales[key + i];
      }
      TENON_UNROLL
      for (int i = 0; i < kStep; i += kElements) {
        store(scores[(key + i) / kElements], Words::from_floats(weights + i));
      }
    }

    const Floats rescale = exp2_negative((old_max - row_max) * to_log2);
    store(sums_ + row, fma(load(sums_ + row), rescale, sum));
    if (max_lanes(row_max > old_max ? splat(1) : Floats{}) == 0) return;
    const int size = p_.kv.v.head_size;
    for (int d = 0; d < size; ++d) store(outputs[d], load(outputs[d]) * rescale);
  }

  void add_values(WantedRows wanted) {
    const int size = p_.kv.v.head_size, depth = ceil_div(blocks_.values.count, kElements);
    for (int first = 0; first < size; first += kStageWidth) {
      const int width = round_up(smaller(kStageWidth, size - first), kTileRows);
      for (int word = 0; word < depth; ++word) {
        const T* v[kElements];
        TENON_UNROLL
        for (int i = 0; i < kElements; ++i) v[i] = blocks_.values.row<T>(word * kElements + i);
        for (int d = 0; d < width; d += kLanes) store(stage_[word] + d, Words::from_columns(v, first + d));
      }
      for (int panel = 0; panel < panels(); ++panel) {
        const PanelProduct product{.c = outputs_[panel][first],
                                   .a = stage_[0],
                                   .b = scores_[panel][0],
                                   .rows = width,
                                   .depth = depth,
                                   .tokens = rows_in(panel),
                                   .add = true};
        product.run<Words, true>(wanted);
      }
    }
  }

  void deliver() {
    alignas(kCacheLine) float by_row[kLanes][kMostValueSize];
    for (int first = 0; first < job_.rows; first += kLanes) {
      unpack_lanes(by_row, lanes(outputs_, first)[0], p_.kv.v.head_size);
      for (int row = first; row < smaller(first + kLanes, job_.rows); ++row) {
        deliver_row(p_, job_, row, by_row[row - first], {row_max_[row] * scoring_.unit(), sums_[row]});
      }
    }
  }

  alignas(kCacheLine) float queries_[kPanels][kMostKeySize / kElements][kPanel];
  alignas(kCacheLine) float stage_[kBlockKeys][kStageWidth];
  alignas(kCacheLine) float scores_[kPanels][kBlockKeys][kPanel];
  alignas(kCacheLine) float outputs_[kPanels][kMostValueSize][kPanel];
  alignas(kCacheLine) float row_max_[kRows], sums_[kRows], slopes_[kRows], row_scales_[kRows];
  alignas(kCacheLine) int positions_[kRows];
  BlockReader blocks_;

  const AttentionProblem& p_;
  const AttentionJob& job_;
  const Scoring scoring_;
};

template <bool kLatent>
constexpr std::size_t kScratchBytes =
    larger(sizeof(TiledAttention<F16, kLatent>), sizeof(TiledAttention<Bf16, kLatent>));

}  // namespace

std::size_t tiled_scratch_bytes(bool latent) { return latent ? kScratchBytes<true> : kScratchBytes<false>; }

void attend_tiled(const AttentionProblem& p, const AttentionJob& job, void* scratch) {
  with_16_bit_type(p.dtype, [&]<class T>(T) {
    job.latent ? (new (scratch) TiledAttention<T, true>(p, job))->run()
               : (new (scratch) TiledAttention<T, false>(p, job))->run();
  });
}

}  // namespace tenon::cpu
