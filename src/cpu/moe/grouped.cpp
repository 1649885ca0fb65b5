// out[row] = x[row] w[expert of row]^T, in waves (grouped.h has the schedule).
#include "cpu/moe/grouped.h"

namespace tenon::cpu {
namespace {

struct Group {
  int expert = 0;
  int first = 0, tokens = 0;  ///< In the sorted order
  int wave_row = 0;           ///< Where its scratch, and any fp32 results, start
};

class Wave {
 public:
  explicit Wave(const GroupedProduct& product)
      : product_(product), room_(GroupedProduct::wave_rows(product.p)) {}

  /// Calls body() with this holding each wave in turn.
  template <class F>
  void each(const F& body) {
    const auto flush = [&] {
      if (size_ > 0) body();
      size_ = rows_ = widest_ = 0;
    };
    for (const bool streamed : {true, false}) {
      for (int expert = 0; expert < product_.p.choices.local_experts; ++expert) {
        const int end = product_.sort.start(expert + 1);
        for (int first = product_.sort.start(expert); first < end; first += kGroupTokens) {
          const int tokens = smaller(kGroupTokens, end - first);
          if (streams(tokens) != streamed) continue;
          if (size_ == kMostGroups || rows_ + scratch_rows(tokens) > room_) flush();
          groups_[size_++] = {expert, first, tokens, rows_};
          rows_ += scratch_rows(tokens);
          widest_ = larger(widest_, tokens);
        }
      }
      flush();
    }
  }

  /// aim(problem, group) says where a group's results go.
  template <class F>
  void multiply(const F& aim) {
    for (int g = 0; g < size_; ++g) aim(problems_[g] = problem(groups_[g]), groups_[g]);
    const LinearSteps steps = linear_steps(problems_[0]);
    const ops::ExpertMatrices& w = product_.w;
    const auto scratch = [&](int64_t g) {
      return product_.scratch + groups_[g].wave_row * scratch_width(w.k);
    };
    if (steps.pack) {
      each_token(kLanes, int64_t{smaller(widest_, kLanes)} * w.k,
                 [&](int g, int token) { steps.pack(problems_[g], scratch(g), token); });
    }
    const int64_t blocks = ceil_div(w.n, steps.block_rows);
    const auto block = [&](int64_t item) {
      steps.multiply(problems_[item / blocks], scratch(item / blocks), static_cast<int>(item % blocks));
    };
    streams(widest_) ? parallel_for(size_ * blocks, int64_t{steps.block_rows} * w.k, block)
                     : parallel_queue(size_ * blocks, block);
  }

  /// Calls body(group, token) in parallel for every `step`-th token of each group.
  template <class F>
  void each_token(int step, int64_t item_elements, const F& body) const {
    int ends[kMostGroups], items = 0;
    for (int g = 0; g < size_; ++g) ends[g] = items += ceil_div(groups_[g].tokens, step);
    parallel_for(items, item_elements, [&](int64_t item) {
      int g = 0;
      while (ends[g] <= item) ++g;
      body(g, static_cast<int>(ends[g] - 1 - item) * step);
    });
  }

  const Group& group(int g) const { return groups_[g]; }

 private:
  static constexpr int kMostGroups = 64;

  LinearProblem problem(const Group& group) const {
    const ops::ExpertMatrices& w = product_.w;
    const Operand& x = product_.x;
    const int bytes = size_of(product_.p.weight_dtype);
    LinearProblem p;
    p.experts = &w;
    p.expert = group.expert;
    p.fp4 = product_.p.scheme == MoeScheme::Mxfp4;
    p.dtype = x.dtype;
    p.m = group.tokens;
    p.n = w.n;
    p.k = w.k;
    p.x = {element(x.rows.data, x.dtype, x.rows.offset(group.first)), x.rows.outer_stride};
    p.packed = w.packed;
    if (p.packed) return p;
    p.weight = {const_cast<uint8_t*>(w.matrix(group.expert)), w.row_stride_of(group.expert) / bytes};
    p.shuffled = w.shuffled;
    p.weight_k = w.row_bytes / bytes;
    p.chunk = kChunkBytes / bytes;
    if (product_.p.quantises()) {
      p.x_scale = x.scales;
      p.x_scale.data += group.first * x.scales.row_stride;
      p.weight_scale = w.scales_of(group.expert);
      p.block_scales = product_.p.scheme == MoeScheme::Block;
    }
    return p;
  }

  const GroupedProduct& product_;
  const int room_;
  int size_ = 0, rows_ = 0, widest_ = 0;
  Group groups_[kMostGroups];
  LinearProblem problems_[kMostGroups];
};

}  // namespace

void GroupedProduct::run(float* sums, Epilogue epilogue) const {
  const auto sums_of = [&](const Group& group, int64_t token) {
    return sums + (group.wave_row + token) * w.n;
  };
  Wave wave(*this);
  wave.each([&] {
    wave.multiply([&](LinearProblem& linear, const Group& group) {
      linear.out_dtype = DType::F32;
      linear.out = {sums_of(group, 0), w.n};
    });
    wave.each_token(1, w.n, [&](int g, int token) {
      const Group& group = wave.group(g);
      epilogue(group.expert, group.first + token, sums_of(group, token));
    });
  });
}

void GroupedProduct::run(const ops::Rows& out) const {
  Wave wave(*this);
  wave.each([&] {
    wave.multiply([&](LinearProblem& linear, const Group& group) {
      linear.out_dtype = p.dtype;
      linear.out = {element(out.data, p.dtype, out.offset(group.first)), out.outer_stride};
      linear.bias_dtype = w.bias_dtype;
      if (w.bias.data) linear.bias = element(w.bias.data, w.bias_dtype, w.bias.offset(group.expert));
    });
  });
}

}  // namespace tenon::cpu
