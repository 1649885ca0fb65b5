// Attention for a few rows, as in decode: out = softmax(q K^T) V by the online softmax, a block of keys at a
// time.
//
// Scores have the keys along the lanes, and the sums of values have the head's elements along them. The work
// is bound by memory, so the cache is read in place: a block's values are prefetched while its keys are
// multiplied, and the next block's keys while its values are. The stack holds about 110 KiB, of which a
// 16-bit cache touches little.
#include "cpu/attention/attention.h"

namespace tenon::cpu {
namespace {

constexpr int kPassRows = 4;

template <class T>
class StreamAttention {
 public:
  StreamAttention(const AttentionProblem& p, const AttentionJob& job)
      : blocks_(p, job), p_(p), job_(job), scoring_(p), value_size_(round_up(p.kv.v.head_size, kRunLength)) {
    const int size = p.kv.k.head_size;
    for (int row = 0; row < job.rows; ++row) {
      uint16_t spare[kMostKeySize];
      const auto* q = static_cast<const T*>(job.query_row(p, row, spare));
      for (int d = 0; d < size; d += kRunLength) queries_[row][d / kRunLength] = Run<T>(q + d, size - d);
      for (int d = 0; d < value_size_; d += kLanes) store(outputs_[row] + d, Floats{});
      row_max_[row] = kNoMax;
      sums_[row] = Floats{};
    }
  }

  void run() {
    for (int first = job_.keys.begin; first < job_.keys.end; first += kBlockKeys) {
      multiply_keys(blocks_.read_keys(first));
      const bool as_they_are =
          blocks_.keys.count == kBlockKeys && scoring_.leaves_products(job_, first, first + kBlockKeys);
      for (int row = 0; row < job_.rows; ++row) {
        if (!as_they_are) score(row, first);
        softmax_step(row);
      }
      WantedRows wanted = blocks_.read_values(first);
      for (int row = 0; row < job_.rows; row += kPassRows) {
        with_constant<kPassRows>(job_.rows - row, [&](auto rows) { add_values<rows>(row, wanted); });
      }
    }
    for (int row = 0; row < job_.rows; ++row) {
      deliver_row(p_, job_, row, outputs_[row], {row_max_[row] * scoring_.unit(), sum_lanes(sums_[row])});
    }
  }

 private:
  void multiply_keys(WantedRows wanted) {
    const int pace = ceil_div(kLanes, job_.rows * ceil_div(p_.kv.k.head_size, kRunLength));
    const int size = p_.kv.k.head_size;
    for (int first = 0; first < blocks_.keys.count; first += kLanes) {
      for (int row = 0; row < job_.rows; ++row) {
        Floats products[kLanes] = {};
        for (int d = 0; d < size; d += kRunLength) {
          wanted.prefetch_next(pace);
          const Run<T> q = queries_[row][d / kRunLength];
          TENON_UNROLL
          for (int key = 0; key < kLanes; ++key) {
            products[key] = q.multiply_add(Run<T>(blocks_.keys.row<T>(first + key) + d), products[key]);
          }
        }
        store(scores_[row] + first, sum_each(products));
      }
    }
  }

  void score(int row, int first_key) {
    const Floats slope = splat(p_.slope(job_.sequence.index, job_.head(row)));
    const float row_scale = scoring_.row_scale(job_, row);
    const int distance = job_.position(row) - first_key;
    for (int key = 0; key < blocks_.keys.count; key += kLanes) {
      const Ints keys = lane_indices() + key;
      const Floats z = scoring_.score(load(scores_[row] + key), load(blocks_.keys.scales + key) * row_scale,
                                      distance - keys, slope);
      store(scores_[row] + key, keys < blocks_.keys.count ? z : splat(-kInfinity));
    }
  }

  /// Turns a row's scores into P, and rescales its accumulators to the new row max.
  void softmax_step(int row) {
    float* scores = scores_[row];
    const float to_log2 = scoring_.unit() * kLog2E;
    Floats lane_max = splat(row_max_[row]);
    for (int key = 0; key < blocks_.keys.count; key += kLanes) lane_max = max(load(scores + key), lane_max);
    const float row_max = max_lanes(lane_max);
    if (row_max > row_max_[row]) {
      const Floats rescale = exp2_negative(splat((row_max_[row] - row_max) * to_log2));
      for (int d = 0; d < value_size_; d += kLanes) {
        store(outputs_[row] + d, load(outputs_[row] + d) * rescale);
      }
      sums_[row] *= rescale;
      row_max_[row] = row_max;
    }
    Floats sum{};  // Added one by one to a heavy key's, faint weights would be rounded away.
    for (int key = 0; key < blocks_.keys.count; key += kLanes) {
      const Floats weight = exp2_negative((load(scores + key) - row_max) * to_log2);
      sum += weight;
      store(scores + key, p_.kv.v.token_scales ? weight * load(blocks_.values.scales + key) : weight);
    }
    sums_[row] += sum;
  }

  template <int kRows>
  void add_values(int first_row, WantedRows& wanted) {
    const int pace = ceil_div(8 * kRunLength, value_size_);
    for (int d = 0; d < value_size_; d += kRunLength) {
      Floats low[kRows] = {}, high[kRows] = {};
      for (int key = 0; key < blocks_.values.count; ++key) {
        if (key % 8 == 0) wanted.prefetch_next(pace);
        const T* v = blocks_.values.row<T>(key) + d;
        const Floats v_low = load(v), v_high = load(v + kLanes);
        TENON_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = splat(scores_[first_row + r][key]);
          low[r] = fma(weight, v_low, low[r]);
          high[r] = fma(weight, v_high, high[r]);
        }
      }
      TENON_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* out = outputs_[first_row + r] + d;
        store(out, load(out) + low[r]);
        store(out + kLanes, load(out + kLanes) + high[r]);
      }
    }
  }

  Run<T> queries_[kMostStreamRows][kMostKeySize / kRunLength];
  Floats sums_[kMostStreamRows];
  alignas(kCacheLine) float scores_[kMostStreamRows][kBlockKeys];
  alignas(kCacheLine) float outputs_[kMostStreamRows][kMostValueSize];
  BlockReader blocks_;
  float row_max_[kMostStreamRows];
  const AttentionProblem& p_;
  const AttentionJob& job_;
  const Scoring scoring_;
  const int value_size_;
};

}  // namespace

void attend_stream(const AttentionProblem& p, const AttentionJob& job) {
  with_16_bit_type(p.dtype, [&]<class T>(T) { StreamAttention<T>(p, job).run(); });
}

}  // namespace tenon::cpu
