// MLA at decode with many query rows, as with several query tokens or under context parallelism, on any GPU.
//
//   out = softmax(scale * q . row) row[:512]      with the options of ops::MlaProblem
//
// Rows are aligned, and have 512 + 64 elements. Shared memory holds a step's 32 of them, widened to 16 bits.
//
// A worker is one block for each 64 query rows (token, head), and takes an equal stretch of the batch's keys
// (attention/split.h). Each of eight waves scores 16 query rows on half of a cache row, and weighs one panel
// of the output's elements. A step has two barriers. Before the first, the waves score the keys and take
// their values into registers. Between the two, they share out the softmax (attention/block_softmax.h),
// replace the keys by the next ones and start to load those after. Then they weigh the values.
#include "core/kernel.h"
#include "gpu/common/tile_order.h"
#include "gpu/mla/block_softmax.h"
#include "gpu/mla/rows.h"

namespace tenon::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kThreads = kWaves * kWave;
constexpr int kRows = 64;
constexpr int kSteps = 9;                     ///< Products along half of a row; the last is of its rope part.
constexpr int kParked = kWave == 32 ? 5 : 0;  ///< Those whose queries the registers have no room for
constexpr int kPanels = kMaxLatent / kPanelDims;
constexpr int kOwnTiles = kRows / 16 * kPanels / kWaves;  ///< Of 16 rows, that a wave weighs

using Keys = KeyRows<(kMaxLatent + kMaxRope) / 8>;
template <class Stored>
using RowSoftmax = BlockSoftmax<Stored, kWaves, kRows, 2>;

struct Schedule {
  Split split;
  ops::Divisor units;
  DieOrder order;
};

template <class Stored>
struct Shared {
  union {
    Keys keys;
    StagedRows<8> results[kWaves];
  };
  RowSoftmax<Stored>::Shared softmax;
  StoredOperand<kParked == 0 ? 1 : kThreads> queries[larger(kParked, 1)];
};

/// Brings a step's keys through registers. Four neighbouring threads take 64 bytes of a row at a time.
template <class Stored>
class KeyLoader {
 public:
  TENON_DEVICE KeyLoader(const MlaProblem& problem, const Sequence& s, int begin, int end)
      : problem_(problem), s_(s), end_(end), entry_(LatentKey(problem, s, begin + own_key(), end).entry) {}

  /// Loads the step from `key`, and asks the page table about the one after.
  TENON_DEVICE void load(int key) {
    const Stored* const row = LatentKey(smaller(key + own_key(), end_ - 1), entry_).row<Stored>(problem_) +
                              first_load() * 8 * kParts;
    entry_ = LatentKey(problem_, s_, key + kPanelKeys + own_key(), end_).entry;
    TENON_UNROLL
    for (int i = 0; i < kRounds; ++i)
      raw_[i] = load_chunk<false>(row + i * kAtOnce * 8 * kParts, has_round(i) ? 16 : 0, true);
  }

  TENON_DEVICE void store(Keys& keys) const {
    TENON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int own = kParts == 1 ? 0 : part ^ thread_index() / 2 % 2;  // This order has no bank conflict.
      Pack* const first = keys.at(own_key(), kParts * first_load() + own);
      TENON_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const auto word = [&](int w) { return own == 0 ? raw_[i].word[w] : raw_[i].word[w ^ 2]; };
        const Pack chunk = widen_part<Stored>({word(0), word(1), word(2), word(3)}, 0);
        if (has_round(i)) first[Keys::place(0, i * kParts * kAtOnce)] = chunk;
      }
    }
  }

 private:
  static constexpr int kParts = 2 / sizeof(Stored);  ///< The chunks that one load widens to
  static constexpr int kLoads = (kMaxLatent + kMaxRope) / 8 / kParts;
  static constexpr int kAtOnce = kThreads / kPanelKeys;
  static constexpr int kRounds = ceil_div(kLoads, kAtOnce);

  static TENON_DEVICE int own_key() { return thread_index() / 4 % kPanelKeys; }
  static TENON_DEVICE int first_load() { return thread_index() / (4 * kPanelKeys) * 4 + thread_index() % 4; }
  static TENON_DEVICE bool has_round(int i) {
    return (i + 1) * kAtOnce <= kLoads || i * kAtOnce + first_load() < kLoads;
  }

  const MlaProblem& problem_;
  const Sequence& s_;
  const int end_;
  int entry_;
  Pack raw_[kRounds];
};

template <class Stored>
class Attender {
 public:
  TENON_DEVICE Attender(const MlaProblem& problem, const Piece& piece, int first_row, Shared<Stored>& shared)
      : problem_(problem),
        piece_(piece),
        s_(piece.sequence),
        first_row_(first_row),
        wave_(uniform(wave_index())),
        shared_(shared),
        softmax_(shared.softmax) {}

  TENON_DEVICE void attend() {
    const int begin = uniform(piece_.keys.begin);
    const int end = uniform(smaller(piece_.keys.end, s_.keys));
    if (begin >= end) return;
    KeyLoader<Stored> loader(problem_, s_, begin, end);
    loader.load(begin);
    load_queries();
    __syncthreads();  // The last piece's results have left.
    loader.store(shared_.keys);
    if (begin + kPanelKeys < end) loader.load(begin + kPanelKeys);
    const int limit = problem_.limit(s_, row(softmax_.own_row()).query);
    __syncthreads();

    TENON_NO_UNROLL
    for (int key = begin; key < end; key += kPanelKeys) {
      score();
      Pack values[8];
      read_values(values);
      __syncthreads();
      if (key + kPanelKeys < end) loader.store(shared_.keys);
      softmax_.step(limit - key);
      if (key + 2 * kPanelKeys < end) loader.load(key + 2 * kPanelKeys);
      __syncthreads();
      weigh(values);
    }
  }

  TENON_DEVICE void write(const Split& split) const {
    softmax_.finish();
    TENON_UNROLL
    for (int t = 0; t < kOwnTiles; ++t) {
      if (!is_live(weighed_row(t))) break;
      float factors[kRowsPerLane];
      softmax_.close(problem_, split, piece_, first_row_, weighed_row(t), panel() == 0, factors);
      write_latent_rows<true>(problem_, split, piece_, first_row_ + weighed_row(t), panel() * kPanelDims,
                              sums_[t], factors, shared_.results[wave_]);
    }
  }

 private:
  using T = Operand<Stored>;

  TENON_DEVICE PackedRow row(int index) const { return {problem_, s_, 0, first_row_ + index}; }
  TENON_DEVICE bool is_live(int index) const { return first_row_ + index < s_.queries * problem_.heads; }
  TENON_DEVICE int half() const { return wave_ % 2; }
  TENON_DEVICE int scored_row() const { return wave_ / 2 * 16; }
  TENON_DEVICE int panel() const { return wave_ % kPanels; }
  TENON_DEVICE int weighed_row(int tile) const { return 16 * (tile * (kWaves / kPanels) + wave_ / kPanels); }

  TENON_DEVICE void load_queries() {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      LatentQuery<kSteps - 1, kSteps> own(
          problem_, row(scored_row() + i * kLaneRows + lane_row()), true, [&](int step) {
            return (step < kSteps - 1 ? half() * kMaxLatent / 2 + 32 * step : half() * 32) + 8 * lane_quad();
          });
      scales_[i] = own.template finish<Stored>(problem_);
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) queries_[step][i] = own.packs[step];
    }
    if constexpr (kParked > 0) {
      // The others pass through shared memory too, which puts them in the order of their registers.
      TENON_UNROLL
      for (int step = kSteps - 1; step >= 0; --step) {
        auto& stored = shared_.queries[step < kParked ? step : step - kParked];
        stored.write(thread_index(), queries_[step]);
        wave_sync();
        if (step >= kParked) stored.read(thread_index(), queries_[step]);
      }
    }
  }

  TENON_DEVICE void score() {
    Tile scores[kKeyTiles] = {};
    if (is_live(scored_row())) {
      const Pack* const latent = shared_.keys.at(panel_key(0), half() * kMaxLatent / 16 + lane_quad());
      const Pack* const rope = shared_.keys.at(panel_key(0), kMaxLatent / 8 + half() * 4 + lane_quad());
      TENON_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Pack* const keys = step < kSteps - 1 ? latent + Keys::place(0, 4 * step) : rope;
        if (step < kParked) shared_.queries[step].read(thread_index(), queries_[step]);
        TENON_UNROLL
        for (int t = 0; t < kKeyTiles; ++t)
          mma<T>(scores[t], queries_[step], keys[Keys::place(t * kLaneColumns, 0)]);
      }
    }
    each_sum(scores, [&](float& z, int i, int, int) { z *= scales_[i]; });
    softmax_.post(scores, half(), scored_row());
  }

  TENON_DEVICE void read_values(Pack (&operands)[8]) const {
    const Pack* const first = shared_.keys.at(8 * lane_quad(), panel() * kLaneRows + lane_row());
    Pack rows[8];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) rows[e] = first[Keys::place(e, 0)];
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) operands[e] = column_of<T>(rows, e);
  }

  TENON_DEVICE void weigh(const Pack (&values)[8]) {
    TENON_UNROLL
    for (int t = 0; t < kOwnTiles; ++t) {
      if (!is_live(weighed_row(t))) break;
      Pack weights[kRowsPerLane];
      softmax_.read(weights, sums_[t], weighed_row(t));
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) mma<T>(sums_[t][e], weights, values[e]);
    }
  }

  const MlaProblem& problem_;
  const Piece& piece_;
  const Sequence& s_;
  const int first_row_, wave_;
  Shared<Stored>& shared_;
  RowSoftmax<Stored> softmax_;
  float scales_[kRowsPerLane];
  Pack queries_[kSteps][kRowsPerLane];
  Tile sums_[kOwnTiles][8] = {};
};

int units(const MlaProblem& problem) { return ceil_div(problem.max_queries * problem.heads, kRows); }

template <class Stored>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, 1)
    mla_tiled_kernel(const MlaProblem problem, const Schedule schedule) {
  static_assert(sizeof(Shared<Stored>) <= kSharedBytes);
  const Split& split = schedule.split;
  const int block = schedule.order.block();
  const int worker = schedule.units.divide(block);
  const int first_row = (block - worker * schedule.units.value) * kRows;
  const auto guess = [&](const Piece& piece) {
    LatentKey(problem, piece.sequence, piece.keys.begin + thread_index() / 4, piece.sequence.keys)
        .prefetch_row<Stored>(problem, thread_index() % 4);
  };
  await_pieces<kPanelKeys, 6>(problem, worker, split, guess, [&](const Piece& piece) {
    if (first_row == 0 && thread_index() == 0) split.record(piece);
    if (first_row >= piece.sequence.queries * problem.heads) return;
    Attender<Stored> attender(problem, piece, first_row, large_shared<Shared<Stored>>());
    attender.attend();
    attender.write(split);
  });
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Split split(problem, launch);
  const int64_t blocks = int64_t{split.workers} * units(problem);
  with_latent_type(problem, [&]<class Stored>(Stored /*tag*/) {
    launch_kernel(mla_tiled_kernel<Stored>, {blocks, kThreads, sizeof(Shared<Stored>)}, launch, problem,
                  Schedule{split, ops::Divisor(units(problem)), DieOrder(blocks, *launch.device)});
  });
  attention_combine(problem, split, launch);
}

ops::Need needs(const MlaProblem& problem, const ops::DeviceInfo& /*device*/) {
  return ops::unless(problem.regular(), "aligned rows of 512 + 64");
}

void derive(const MlaProblem& problem, const ops::DeviceInfo& device, Config& config) {
  derive_splits(problem, device.sms / units(problem), config);
}

/// A tile takes 3.5 of the streaming kernel's passes. On NVIDIA it gains only where it saves reading 16-bit
/// rows.
double cost(const MlaProblem& problem, const ops::DeviceInfo& device, const Config& /*config*/) {
  return units(problem) * (ops::is_fp8(problem.kv.dtype) && device.vendor == ops::Vendor::Nvidia ? 4.5 : 3.5);
}

constexpr Config kConfigs[] = {{.block_m = kRows, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "gpu.mla_tiled",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .derive = derive,
                                     .cost = cost,
                                     .workspace = split_workspace,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::gpu
