// The expert layer, where Q quantises as the scheme says and R rounds to out's precision:
//   [g | u] = Q(x) w1^T + bias1;  h = R(f(g, u));  y = R(Q(h) w2^T + bias2);  out = R(sum of w y)
//
// The pairs (token, column) are sorted by expert, and Q(x), h and y have a row for each, in that order. The
// steps are: sort; quantise and gather x; the first grouped product, with the activation after each wave;
// quantise h; the second product; and each token's sum, in the order of its columns. Apart from one wave's
// scratch, which is bounded, the workspace is proportional to the number of pairs in a slice of the tokens.
//
// In an fp16 layer h and y may pass fp16's range, so they are fp32. For weights that are not 8-bit, h's codes
// are then fp16, with a power of two for each row.
#include "core/half_range.h"
#include "core/kernel.h"
#include "core/workspace.h"
#include "cpu/activation/activation.h"
#include "cpu/moe/grouped.h"
#include "cpu/quant/quantize.h"
#include "ops/moe/problem.h"
#include "ops/moe/slices.h"

namespace tenon::cpu {
namespace {

using ops::MoeGoal;
using ops::MoeProblem;

constexpr int kPiece = 1024;

int scale_columns(const MoeProblem& p, int width) {
  return p.scheme == MoeScheme::Block ? ceil_div(width, ops::kScaleBlock) : 1;
}

/// Of h and y.
DType kept_type(const MoeProblem& p) { return p.dtype == DType::F16 ? DType::F32 : p.dtype; }

/// The parts of the workspace.
struct Buffers {
  int* places = nullptr;     ///< [T, k]; each pair's row, or -1
  float* weights = nullptr;  ///< Of each row
  uint8_t* rows = nullptr;   ///< [pairs, D]; Q(x), and later y
  float* scales = nullptr;   ///< Of `rows`
  uint8_t* h = nullptr;      ///< [pairs, I]
  uint8_t* codes = nullptr;  ///< What quantising gives: first for x, by token, and then for h
  float* code_scales = nullptr;
  float* tensor_scale = nullptr;              ///< The last one that was used
  float *scratch = nullptr, *sums = nullptr;  ///< See GroupedProduct
  std::size_t bytes = 0;

  Buffers(const MoeProblem& p, void* workspace) {
    const auto take = [&]<class T>(T*& part, int64_t count) {
      if (workspace) part = reinterpret_cast<T*>(static_cast<char*>(workspace) + bytes);
      bytes += round_up(sizeof(T) * count, kCacheLine);
    };
    const int64_t tokens = p.choices.tokens, pairs = p.choices.pairs(), wave = GroupedProduct::wave_rows(p);
    take(places, pairs);
    take(weights, pairs);
    take(rows, pairs * p.hidden() * size_of(kept_type(p)));
    take(h, pairs * p.inner() * size_of(kept_type(p)));
    take(scratch, wave * scratch_width(larger(p.hidden(), p.inner())));
    take(sums, wave * larger(p.w1.n, p.dtype == DType::F16 ? p.w2.n : 0));
    if (!p.quantises()) {
      if (p.dtype != DType::F16) return;
      take(codes, 2 * pairs * p.inner());
      take(code_scales, pairs);
      return;
    }
    take(tensor_scale, 1);
    take(scales, pairs * scale_columns(p, p.hidden()));
    take(codes, larger(tokens * p.hidden(), pairs * p.inner()));
    take(code_scales, larger(tokens * scale_columns(p, p.hidden()), pairs * scale_columns(p, p.inner())));
  }
};

class ExpertLayer {
 public:
  ExpertLayer(const MoeProblem& p, void* workspace)
      : p_(p), buffers_(p, workspace), sort_(p.choices, 1), live_(p.choices.live()) {}

  /// Returns where the scale is, if that is the goal.
  const float* run(MoeGoal goal) {
    const ops::Choices& c = p_.choices;
    sort_.place([&](int token, int column, int place) {
      buffers_.places[token * c.top_k + column] = place;
      if (place >= 0) buffers_.weights[place] = c.weight(token, column);
    });
    const Operand x = p_.x_dtype == p_.dtype ? quantised(p_.dtype, p_.x, live_, p_.hidden(), p_.x_scale.data)
                                             : Operand{p_.x_dtype, p_.x, p_.x_scale};
    if (goal == MoeGoal::XScale) return buffers_.tensor_scale;
    GroupedProduct{p_, sort_, p_.w1, gather(x), buffers_.scratch}.run(
        buffers_.sums, [&](int expert, int place, const float* sums) { activate_row(expert, place, sums); });
    const int kept = sort_.start(c.local_experts);
    const Operand h = p_.dtype == DType::F16 && !p_.quantises()
                          ? narrowed(kept)
                          : quantised(kept_type(p_), {buffers_.h, p_.inner()}, kept, p_.inner(), p_.h_scale);
    if (goal == MoeGoal::HScale) return buffers_.tensor_scale;
    const GroupedProduct second{p_, sort_, p_.w2, h, buffers_.scratch};
    if (p_.dtype == DType::F16) {
      second.run(buffers_.sums,
                 [&](int expert, int place, const float* sums) { finish_row(expert, place, sums); });
    } else {
      second.run({buffers_.rows, p_.hidden()});
    }

    const int64_t pieces = ceil_div(p_.hidden(), kPiece);
    with_16_bit_type(p_.dtype, [&]<class T>(T) {
      parallel_for(live_ * pieces, int64_t{c.top_k} * smaller(kPiece, p_.hidden()),
                   [&](int64_t item) { add_up<T>(item / pieces, static_cast<int>(item % pieces) * kPiece); });
    });
    return nullptr;
  }

 private:
  /// Q of some rows, in their order.
  Operand quantised(DType dtype, const ops::Rows& rows, int count, int width,
                    const float* static_scale) const {
    if (!p_.quantises()) return {dtype, rows, {}};
    ops::QuantizeProblem q;
    q.dtype = dtype;
    q.x = rows;
    q.rows = count;
    q.width = width;
    const bool per_tensor = p_.scheme == MoeScheme::Tensor;
    *buffers_.tensor_scale = static_scale ? *static_scale : 0;
    q.target = {.dtype = p_.weight_dtype,
                .codes = {buffers_.codes, width},
                .scales = per_tensor ? buffers_.tensor_scale : buffers_.code_scales,
                .scale_row_stride = per_tensor ? 0 : scale_columns(p_, width),
                .scale_group_stride = 1,
                .group = per_tensor                      ? kPerTensor
                         : p_.scheme == MoeScheme::Token ? kPerToken
                                                         : ops::kScaleBlock,
                .static_scale = static_scale != nullptr,
                .row_scales = per_tensor ? buffers_.code_scales : nullptr,
                .found_earlier = static_scale == p_.h_scale ? p_.found_h_scale : p_.found_x_scale};
    run_quantize(q);
    return {p_.weight_dtype, q.target.codes, {buffers_.code_scales, scale_columns(p_, width), 1}};
  }

  /// The fp16 codes of the first `count` rows of an fp32 h.
  Operand narrowed(int count) const {
    const int width = p_.inner();
    const ops::Rows codes{buffers_.codes, width};
    parallel_for(count, width, [&](int64_t place) {
      const float* h = ops::Rows{buffers_.h, width}.row<float>(place);
      Floats amax{};
      for (int i = 0; i < width; i += kLanes) amax = max(abs(load(h + i, width - i)), amax);
      const float scale = ops::half_range_scale(max_lanes(amax)), inverse = 1 / scale;
      buffers_.code_scales[place] = scale;
      for (int i = 0; i < width; i += kLanes)
        store(codes.row<F16>(place) + i, load(h + i, width - i) * inverse, width - i);
    });
    return {DType::F16, codes, {}};
  }

  /// Copies each token's row, and its scales, to the places of its pairs.
  Operand gather(const Operand& x) const {
    const int64_t width = p_.hidden(), top_k = p_.choices.top_k;
    const int columns = p_.quantises() ? scale_columns(p_, p_.hidden()) : 0;
    parallel_for(live_ * top_k, width, [&](int64_t pair) {
      const int64_t place = buffers_.places[pair];
      if (place < 0) return;
      const auto token = static_cast<int>(pair / top_k);
      std::memcpy(element(buffers_.rows, x.dtype, place * width),
                  element(x.rows.data, x.dtype, x.rows.offset(token)), width * size_of(x.dtype));
      for (int i = 0; i < columns; ++i) buffers_.scales[place * columns + i] = x.scales.at(token, i);
    });
    return {x.dtype, {buffers_.rows, width}, {buffers_.scales, columns, 1}};
  }

  /// `count` of a row's sums from `first` on, times `factor` and with their bias.
  static void read_sums(float* target, const ops::ExpertMatrices& w, int expert, const float* sums,
                        float factor, int first, int count) {
    if (w.bias.data)
      read_row(target, element(w.bias.data, w.bias_dtype, w.bias.offset(expert) + first), w.bias_dtype,
               count);
    for (int i = 0; i < count; i += kLanes) {
      const Floats product = load(sums + first + i, count - i) * factor;
      store(target + i, w.bias.data ? product + load(target + i) : product);
    }
  }

  /// Rounds `values`, and stores them in h or y from element `offset` on.
  void keep(uint8_t* matrix, int64_t offset, float* values, int count) const {
    if (p_.dtype == DType::F16) {
      for (int i = 0; i < count; ++i) values[i] = ops::to_half_precision(values[i]);
    }
    write_row(element(matrix, kept_type(p_), offset), kept_type(p_), values, count);
  }

  void activate_row(int expert, int64_t place, const float* sums) const {
    const float weight = p_.weight_first ? buffers_.weights[place] : 1;
    for (int first = 0; first < p_.inner(); first += kPiece) {
      const int count = smaller(kPiece, p_.inner() - first);
      alignas(kCacheLine) float gate[kPiece], up[kPiece];
      read_sums(gate, p_.w1, expert, sums, weight, first, count);
      if (p_.gated()) read_sums(up, p_.w1, expert, sums, weight, p_.inner() + first, count);
      for (int i = 0; i < count; i += kLanes) {
        store(gate + i, gated(p_.activation, load(gate + i), p_.gated() ? load(up + i) : splat(1)));
      }
      keep(buffers_.h, place * p_.inner() + first, gate, count);
    }
  }

  /// A row of y in an fp16 layer.
  void finish_row(int expert, int64_t place, const float* sums) const {
    const float scale = p_.quantises() ? 1 : buffers_.code_scales[place];
    for (int first = 0; first < p_.hidden(); first += kPiece) {
      const int count = smaller(kPiece, p_.hidden() - first);
      alignas(kCacheLine) float y[kPiece];
      read_sums(y, p_.w2, expert, sums, scale, first, count);
      keep(buffers_.rows, place * p_.hidden() + first, y, count);
    }
  }

  /// One piece of a token's output.
  template <class T>
  void add_up(int64_t token, int first) const {
    using Y = std::conditional_t<std::is_same_v<T, F16>, float, T>;
    const int count = smaller(kPiece, p_.hidden() - first), top_k = p_.choices.top_k;
    alignas(kCacheLine) float total[kPiece];
    for (int i = 0; i < count; i += kLanes) store(total + i, Floats{});
    for (int column = 0; column < top_k; ++column) {
      const int64_t place = buffers_.places[token * top_k + column];
      if (place < 0) continue;
      const Floats weight = splat(p_.weight_first ? 1 : buffers_.weights[place]);
      const auto* y = reinterpret_cast<const Y*>(buffers_.rows) + place * p_.hidden() + first;
      for (int i = 0; i < count; i += kLanes)
        store(total + i, fma(weight, load(y + i, count - i), load(total + i)));
    }
    write_row(p_.out.row<T>(token) + first, p_.dtype, total, count);
  }

  const MoeProblem& p_;
  const Buffers buffers_;
  ExpertSort sort_;
  const int live_;
};

struct Steps {
  static const float* run(const MoeProblem& p, void* workspace, MoeGoal goal) {
    return ExpertLayer(p, workspace).run(goal);
  }
  static void count_live(int* own, const int* all, int first) { *own = larger(*all, first) - first; }
  static void cover(float* all, const float* own, bool starts) { *all = starts ? *own : larger(*all, *own); }
};

ops::MoeSlices slices(const MoeProblem& p) {
  return {p, ops::kWorkspaceCeiling, [](const MoeProblem& part) { return Buffers(part, nullptr).bytes; }};
}

template <class Problem>
ops::Scratch moe_scratch(const Problem& p, const ops::Launch& /*launch*/) {
  return {slices(p).bytes()};
}

template <class Problem>
void run_moe(const Problem& p, const ops::Launch& launch) {
  slices(p).run(launch.workspace, Steps{});
}

const ops::Entry<ops::MoeProblem> kEntry({.name = "cpu.moe", .scratch = moe_scratch, .launch = run_moe});
const ops::Entry<ops::PackedMoeProblem> kPackedEntry({.name = "cpu.packed_moe",
                                                      .scratch = moe_scratch,
                                                      .launch = run_moe});

}  // namespace
}  // namespace tenon::cpu
