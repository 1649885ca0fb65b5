// Attention residuals.
//
//   y = sum_i softmax_i(RMS(c_i) . key_weight * query) c_i;   out = RMS(y) * weight
//
// over a token's rows of the bank and then residual + x. Rows are contiguous and lie at any stride.
//
// A block owns a token, and a thread 16 of its columns. Candidates go through an online softmax in groups, so
// each is read once and a group takes one barrier, while the next is on its way. The first blocks prefetch
// the bank and the weights to L2 before the grid dependency wait, and each block the rows of the one that
// will follow it.
#include "core/kernel.h"
#include "gpu/gate/gate.h"

namespace tenon::gpu {
namespace {

using ops::AttentionResidualProblem;

constexpr int kPacks = 2, kMostThreads = ops::kMaxResidualWidth / (8 * kPacks);
constexpr int kMostWaves = kMostThreads / kWave;

template <class T, bool kAligned>
class Mixer {
 public:
  TENON_DEVICE explicit Mixer(const AttentionResidualProblem& problem) : problem_(problem) {}

  TENON_DEVICE void prefetch_early() const {
    TENON_NO_UNROLL
    for (int index = 0; index < smaller(problem_.banked, 8) && thread_index() * 64 < problem_.width; ++index)
      prefetch(problem_.bank.row<T>(block_index(), index) + thread_index() * 64);
    TENON_UNROLL
    for (const void* vector : {problem_.key_weight, problem_.query, problem_.weight}) {
      if (vector != nullptr && block_number() == 0 && thread_index() * 64 < problem_.width)
        prefetch(static_cast<const T*>(vector) + thread_index() * 64);
    }
  }

  /// For an aligned problem. An SM holds one block, which spends only part of its time loading.
  TENON_DEVICE void prefetch_token(int64_t token) const {
    const int index = thread_index() - 2;
    if (token >= problem_.tokens || index >= smaller(problem_.banked, 8) ||
        (index == -2 && problem_.x.data == nullptr))
      return;
    prefetch_range(index == -2   ? problem_.x.row<T>(token)
                   : index == -1 ? problem_.residual.row<T>(token)
                                 : problem_.bank.row<T>(token, index),
                   2 * problem_.width);
  }

  TENON_DEVICE void run() {
    // The sum is candidate -1.
    const auto read_group = [&](Row(&group)[kGroup], int first, int from) {
      TENON_UNROLL
      for (int i = from; i < kGroup; ++i)
        group[i] =
            read(first + i < problem_.banked ? problem_.bank.row<T>(block_index(), first + i) : nullptr);
    };
    Row next[kGroup];
    read_group(next, -1, 1);
    const Row key_weight = read(problem_.key_weight), query = read(problem_.query);
    next[0] = last_candidate();
    write(problem_.residual_out, next[0]);
    write(problem_.bank_out, next[0]);
    TENON_UNROLL
    for (int p = 0; p < kPacks; ++p) probe_[p] = times(to_floats<T>(key_weight.packs[p]), query.packs[p]);
    TENON_NO_UNROLL
    for (int first = -1; first < problem_.banked; first += kGroup) {
      Row group[kGroup];
      TENON_UNROLL
      for (int i = 0; i < kGroup; ++i) group[i] = next[i];
      read_group(next, first + kGroup, 0);
      add(group, problem_.banked - first);
    }
    finish();
  }

 private:
  static constexpr int kGroup = kAligned ? 3 : 1;  ///< More would spill.
  struct Row {
    Pack packs[kPacks];
  };

  static TENON_DEVICE int column(int pack) {
    return 8 * (pack * static_cast<int>(blockDim.x) + thread_index());
  }
  static TENON_DEVICE Floats times(Floats x, const Pack& raw) {
    const Floats factor = to_floats<T>(raw);
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] *= factor.v[e];
    return x;
  }

  /// Null gives zeros.
  TENON_DEVICE Row read(const void* data) const {
    Row row;
    TENON_UNROLL
    for (int p = 0; p < kPacks; ++p)
      row.packs[p] = load(static_cast<const T*>(data) + column(p),
                          data != nullptr ? problem_.width - column(p) : 0, kAligned);
    return row;
  }
  TENON_DEVICE void write(const ops::Rows& rows, const Row& row) const {
    TENON_UNROLL
    for (int p = 0; p < kPacks; ++p)
      store(rows.row<T>(block_index()) + column(p), row.packs[p],
            rows.data != nullptr ? problem_.width - column(p) : 0, kAligned);
  }

  TENON_DEVICE Row last_candidate() const {
    Row row = read(problem_.residual.row<T>(block_index()));
    if (problem_.x.data == nullptr) return row;
    const Row x = read(problem_.x.row<T>(block_index()));
    TENON_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      Floats sum = to_floats<T>(row.packs[p]);
      const Floats term = to_floats<T>(x.packs[p]);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) sum.v[e] += term.v[e];
      row.packs[p] = from_floats<T>(sum);
    }
    return row;
  }

  /// Each over the block. Successive calls take turns with two places in smem.
  template <int kCount>
  TENON_DEVICE void sum_over_block(float (&values)[kCount]) {
    auto& partials = places()[turn_ ^= 1];
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float sum = group_sum(values[i]);
      if (lane() == 0) partials[i][wave_index()] = sum;
    }
    __syncthreads();
    const int wave = lane() % kMostWaves;
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = group_sum(wave * kWave < static_cast<int>(blockDim.x) ? partials[i][wave] : 0, kMostWaves);
  }
  using Places = float[2][2 * kGroup][kMostWaves];
  static TENON_DEVICE Places& places() {
    __shared__ Places partials;
    return partials;
  }

  /// The group's first `live` are candidates.
  TENON_DEVICE void add(const Row (&group)[kGroup], int live) {
    float sums[2 * kGroup] = {};
    TENON_UNROLL
    for (int i = 0; i < kGroup * kPacks; ++i) {
      const Floats values = to_floats<T>(group[i / kPacks].packs[i % kPacks]);
      sums[i / kPacks] = sum_of_squares(values, sums[i / kPacks]);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) sums[kGroup + i / kPacks] += values.v[e] * probe_[i % kPacks].v[e];
    }
    sum_over_block(sums);

    float logits[kGroup], top = top_;
    TENON_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      logits[i] =
          i < live ? kLog2E * sums[kGroup + i] * rms_scale(sums[i], problem_.width, problem_.eps) : -INFINITY;
      top = fmaxf(top, logits[i]);
    }
    const float rescale = fast_exp2(top_ - top);
    top_ = top;
    total_ *= rescale;
    TENON_UNROLL
    for (Floats& eight : y_) eight = scaled(eight, rescale);
    TENON_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const float share = fast_exp2(logits[i] - top);
      total_ += share;
      TENON_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const Floats values = to_floats<T>(group[i].packs[p]);
        TENON_UNROLL
        for (int e = 0; e < 8; ++e) y_[p].v[e] += share * values.v[e];
      }
    }
  }

  TENON_DEVICE void finish() {
    const Row weight = read(problem_.weight);
    float squares[1] = {};
    TENON_UNROLL
    for (Floats& eight : y_) {
      eight = scaled(eight, 1 / total_);
      squares[0] = sum_of_squares(eight, squares[0]);
    }
    if (problem_.weight != nullptr) {
      sum_over_block(squares);
      const float factor = rms_scale(squares[0], problem_.width, problem_.out_eps);
      TENON_UNROLL
      for (int p = 0; p < kPacks; ++p) y_[p] = times(scaled(y_[p], factor), weight.packs[p]);
    }
    write(problem_.out, {from_floats<T>(y_[0]), from_floats<T>(y_[1])});
  }

  const AttentionResidualProblem& problem_;
  Floats probe_[kPacks];  ///< key_weight * query
  Floats y_[kPacks] = {};
  float top_ = -INFINITY, total_ = 0;
  int turn_ = 0;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    attention_residual_kernel(const AttentionResidualProblem problem, const int early_blocks) {
  Mixer<T, kAligned> mixer(problem);
  if (block_number() < early_blocks) mixer.prefetch_early();
  grid_dependency_wait(problem);
  if (kAligned) mixer.prefetch_token(block_index() + early_blocks);
  mixer.run();
}

bool is_aligned(const AttentionResidualProblem& p) {
  bool aligned = p.width % 8 == 0;
  for (const ops::Rows& rows : {p.out, p.x, p.residual, p.residual_out, p.bank, p.bank_out})
    aligned &= rows.aligned(2);
  for (const void* vector : {p.key_weight, p.query, p.weight}) aligned &= ops::is_aligned(vector, 16);
  return aligned;
}

void launch_residual(const AttentionResidualProblem& problem, const ops::Launch& launch) {
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(
        is_aligned(problem) ? attention_residual_kernel<T, true> : attention_residual_kernel<T, false>,
        {problem.tokens, ceil_div(problem.width, 8 * kPacks * kWave) * kWave}, launch, problem,
        launch.device->sms);
  });
}

const ops::Entry<AttentionResidualProblem> kEntry({.name = "gpu.attention_residual",
                                                   .launch = launch_residual});

}  // namespace
}  // namespace tenon::gpu
