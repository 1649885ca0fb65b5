// MLA at decode with many query rows, where the tensor cores bound the time.
//
//   out = softmax(scale * q . row) row[:512]      with the options of ops::MlaProblem
//
// Shared memory holds three stages of 64 cache rows, each as nine boxes of 16-bit elements. That leaves no
// room for the queries, so nearly all of their latent part stays in registers. Once a stage has been scored,
// its weights take the place of its rope part.
//
// A worker is one block for each 64 query rows (token, head), and takes an equal stretch of the batch's keys
// (gpu/attention/split.h). One warpgroup scores a stage and runs the softmax, while two others weigh the
// stage before, 256 output columns each. Those two also refill the stage that they have finished, row by row
// with cp.async, so pages of any size cost the same. 16-bit rows announce themselves as they land. An fp8 row
// lands packed, and is first widened to fp16 where it lies.
#include "core/kernel.h"
#include "gpu/mla/operands.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {
namespace {

constexpr int kRows = 64;
constexpr int kKeys = 64;
constexpr int kStages = 3;
constexpr int kLatentBoxes = kMaxLatent / kBoxWidth;
constexpr int kPacks = kMaxLatent / 32;  ///< A lane's loads of a query's latent part
constexpr int kWeighers = 2 * kWarpgroup;
constexpr int kThreads = kWarpgroup + kWeighers;

using Walk = PieceWalk<kKeys, 4>;

enum NamedBarrier : std::uint8_t { kAmongScorers = 1, kAmongWeighers, kAmongAll };

struct Shared {
  Ring<Box<kKeys>[kLatentBoxes + 1], kStages> stages;
  union {
    Box<kRows> q_rope;
    float factors[kRows];  ///< At the end of a piece
  };
  Pack q_first[2][kRows];  ///< The first 16 latent elements, for which the registers are too few
  Ring<float[kRows], kStages> shrinks;
  // Neither role has registers to spare for these.
  Walk walk;
  Ring<Piece, 3> pieces;
  Ring<Barrier, kStages> landed, scored;
};

struct Parameters {
  MlaProblem problem;
  Split split;
  int units;  ///< Blocks in a worker
};

/// The stage that a piece fills last, which first carries its queries to the scorers.
TENON_DEVICE Slot<kStages> query_slot(Slot<kStages> first) { return first.stage + kStages - 1; }

/// What both roles know of a piece.
struct Task {
  const Parameters& params;
  const Piece& piece;
  Shared& shared;
  uint32_t number;  ///< The block's pieces before this one
  int first_row;
  int warp;  ///< In its warpgroup

  TENON_DEVICE int end() const { return smaller(piece.keys.end, piece.sequence.keys); }
  TENON_DEVICE int row_index(int i) const { return 16 * warp + 8 * i + lane_row(); }
  TENON_DEVICE PackedRow row(int i) const {
    return {params.problem, piece.sequence, 0, first_row + row_index(i)};
  }
};

/// For one warp: finds the next piece that has any of the block's rows.
TENON_DEVICE void post_piece(const Parameters& params, Shared& shared, Walk walk, int first_row,
                             uint32_t number) {
  Piece piece;
  do {
    piece = walk.next(params.problem);
    if (first_row == 0 && piece.sequence.queries > 0) params.split.record(piece);
  } while (
      any_lane(piece.sequence.queries > 0 && first_row >= piece.sequence.queries * params.problem.heads));
  wave_sync();  // Every lane has read the walk.
  if (!elect()) return;
  shared.walk = walk;
  shared.pieces[number] = piece;
}

template <class Stored>
class Scorer {
 public:
  TENON_DEVICE void run(const Task& task) {
    const MlaProblem& problem = task.params.problem;
    Shared& shared = task.shared;
    const int begin = uniform(task.piece.keys.begin);
    const int end = uniform(task.end());
    Softmax<T, Stored> softmax;
    if (begin < end) score(task, begin, end, softmax);

    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float factor = task.params.split.close<T>(problem, task.piece, task.row(i), softmax.top[i],
                                                      row_sum(softmax.sum[i]), true);
      if (lane_quad() == 0) shared.factors[task.row_index(i)] = factor * common_scale(problem.kv.v);
    }
    named_wait(kAmongAll, kThreads);
    named_wait(kAmongAll, kThreads);  // The factors have been read.
  }

 private:
  using T = Operand<Stored>;

  TENON_DEVICE void score(const Task& task, int begin, int end, Softmax<T, Stored>& softmax) {
    const MlaProblem& problem = task.params.problem;
    Shared& shared = task.shared;
    take_queries(task);
    const int unmasked = uniform(problem.limit(task.piece.sequence, problem.by_group.divide(task.first_row)));
    Slot<kStages> last = slot_;
    for (int key = begin; key < end; key += kKeys, slot_.advance()) {
      Tile scores[kKeys / 8];
      shared.landed[slot_].wait(slot_.phase);
      fence_async_reads();  // Here, because a weigher would wait in it for its copies in flight.
      start_scores(scores, k_along_rows(shared.stages[slot_]), shared);
      // Only now are the last weights handed over, so that their product runs under this softmax.
      if (key > begin) shared.scored[last].arrive();
      await_products<0>();
      pin(scores);
      if (key + kKeys > unmasked)
        mask_from(scores, limits_, key + 2 * lane_quad(), [](int t, int j) { return 8 * t + j; });
      softmax.step_rows(scores, [&](int i) { return scales_[i]; });

      named_wait(kAmongScorers, kWarpgroup);  // All have read the rope part.
      TENON_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        store_tiles(shared.stages[slot_][kLatentBoxes], step,
                    pack_tiles<T>(scores[2 * step], scores[2 * step + 1]), 16 * task.warp);
      }
      if (lane_quad() < 2)
        shared.shrinks[slot_][task.row_index(lane_quad())] =
            lane_quad() == 0 ? softmax.shrink[0] : softmax.shrink[1];
      fence_async_reads();
      last = slot_;
    }
    shared.scored[last].arrive();
  }

  TENON_DEVICE void take_queries(const Task& task) {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i)
      limits_[i] = task.params.problem.limit(task.piece.sequence, task.row(i).query);
    named_wait(kAmongAll, kThreads);
    auto& boxes = task.shared.stages[query_slot(slot_)];
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales_[i] = task.shared.shrinks[query_slot(slot_)][task.row_index(i)];
      TENON_UNROLL
      for (int piece = 2; piece < 4 * kPacks; ++piece) {
        queries_[piece / 2].word[piece % 2 * 2 + i] =
            boxes[piece / 8].piece(task.row_index(i), piece % 8).word[lane_quad()];
      }
    }
    named_wait(kAmongAll, kThreads);
  }

  TENON_DEVICE void start_scores(Tile (&scores)[kKeys / 8], Descriptor keys, Shared& shared) const {
    const auto at = [&](int step) { return keys + (step / 4 * sizeof(Box<kKeys>) + step % 4 * 32); };
    begin_products();
    TENON_UNROLL
    for (int step = 0; step < 4; ++step)
      wgmma<T>(scores, k_along_rows(&shared.q_rope) + step * 32, at(2 * kPacks + step), step > 0);
    wgmma<T>(scores, k_in_pieces(shared.q_first, kRows), at(0), true);
    TENON_UNROLL
    for (int step = 1; step < 2 * kPacks; ++step) wgmma<T>(scores, queries_[step], at(step), true);
    commit_products();
  }

  Slot<kStages> slot_;
  int limits_[2];
  float scales_[2];
  Pack queries_[2 * kPacks];
};

/// The weighers' share in filling stages. A row's 64 elements in a box are copied by kLanes neighbouring
/// lanes.
template <class Stored, bool kReadOnce>
class Filler {
  static constexpr bool kPacked = sizeof(Stored) == 1;
  static constexpr int kLanes = kBoxWidth * sizeof(Stored) / 16;
  static constexpr int kOwnRows = kKeys * kLanes / kWeighers;

 public:
  struct Entries {
    int of_row[kOwnRows];
  };

  /// The piece must have keys. One past its end stands in for its last.
  TENON_DEVICE Entries look_up(const Task& task, int first_key, int end) const {
    Entries entries;
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i)
      entries.of_row[i] = LatentKey(task.params.problem, task.piece.sequence, first_key + row(i), end).entry;
    return entries;
  }

  /// Starts to fill the next stage. For fp8 that is a group of copies, which is empty past the piece's end.
  TENON_DEVICE void copy(const Task& task, Entries entries, int first_key, int end) {
    if (first_key < end) {
      TENON_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        const int64_t offset =
            task.params.problem.row_offset(entries.of_row[i], smaller(first_key + row(i), end - 1));
        copy_async_run<kLatentBoxes + 1, sizeof(Box<kKeys>), kBoxWidth * sizeof(Stored), kReadOnce>(
            &task.shared.stages[copied_][0].piece(row(i), part() * (8 / kLanes)),
            static_cast<const Stored*>(task.params.problem.kv.k.data) + offset +
                part() * (kBoxWidth / kLanes));
      }
      if (!kPacked) task.shared.landed[copied_].arrive_after_copies();
      copied_.advance();
    }
    if (kPacked) commit_copies();
  }

  /// For fp8: widens and hands over the oldest stage being copied, when kLater have been started since.
  template <int kLater>
  TENON_DEVICE void publish(const Task& task, int first_key, int end) {
    if constexpr (kPacked) {
      await_copies<kLater>();
      if (first_key < end) widen_and_announce(task);
    }
  }

 private:
  TENON_DEVICE void widen_and_announce(const Task& task) {
    TENON_UNROLL
    for (int first = 0; first < kLatentBoxes; first += 3) {
      Box<kKeys>* const boxes = &task.shared.stages[published_][first];
      Pack packed[3];
      TENON_UNROLL
      for (int i = 0; i < 3; ++i) packed[i] = boxes[i].piece(row(0), 2 * part());
      TENON_UNROLL
      for (int i = 0; i < 6; ++i)
        boxes[i / 2].piece(row(0), 2 * part() + i % 2) = widen_part<Fp8>(packed[i / 2], i % 2);
    }
    task.shared.landed[published_].arrive();
    published_.advance();
  }

  static TENON_DEVICE int part() { return static_cast<int>(threadIdx.x % kLanes); }
  static TENON_DEVICE int row(int i) {
    return static_cast<int>(threadIdx.x / kLanes) + i * (kWeighers / kLanes);
  }

  Slot<kStages> copied_, published_;
};

template <class Stored, bool kReadOnce>
class Weigher {
 public:
  TENON_DEVICE void run(const Task& task, int half) {
    Shared& shared = task.shared;
    const int begin = uniform(task.piece.keys.begin);
    const int end = uniform(task.end());
    Entries next = begin < end ? start(task, begin, end) : Entries{};
    if (half == 0 && task.warp == 0)
      post_piece(task.params, shared, shared.walk, task.first_row, task.number + 1);

    Tile sums[kTiles];
    each_sum(sums, [](float& sum, int, int, int) { sum = 0; });
    for (int key = begin; key < end; key += kKeys, slot_.advance()) {
      const auto entries = next;
      next = filler_.look_up(task, key + (kStages + 1) * kKeys, end);
      shared.scored[slot_].wait(slot_.phase);
      const float shrink[2] = {shared.shrinks[slot_][task.row_index(0)],
                               shared.shrinks[slot_][task.row_index(1)]};
      if (any_lane(shrink[0] != 1 || shrink[1] != 1))
        each_sum(sums, [&](float& sum, int i, int, int) { sum *= shrink[i]; });
      const Descriptor weights = k_along_rows(&shared.stages[slot_][kLatentBoxes]);
      const Descriptor values =
          k_down_rows(&shared.stages[slot_][half * kLatentBoxes / 2], sizeof(Box<kKeys>));
      pin(sums);
      begin_products();
      TENON_UNROLL
      for (int step = 0; step < kKeys / 16; ++step)
        wgmma_down<Operand<Stored>>(sums, weights + step * 32, values + step * 2048, true);
      commit_products();
      await_products<0>();
      pin(sums);
      named_wait(kAmongWeighers, kWeighers);
      filler_.copy(task, entries, key + kStages * kKeys, end);
      filler_.template publish<1>(task, key + (kStages - 1) * kKeys, end);
    }

    named_wait(kAmongAll, kThreads);
    const float factors[2] = {shared.factors[task.row_index(0)], shared.factors[task.row_index(1)]};
    named_wait(kAmongAll, kThreads);
    each_sum(sums, [&](float& sum, int i, int, int) { sum *= factors[i]; });
    write(task, sums, half * 8 * kTiles);
  }

 private:
  using Entries = Filler<Stored, kReadOnce>::Entries;
  static constexpr int kTiles = kMaxLatent / 2 / 8;

  /// Fills the stages, and hands the queries to the scorers. Returns the entries of the next keys.
  TENON_DEVICE Entries start(const Task& task, int begin, int end) {
    Entries entries[kStages + 1];
    TENON_UNROLL
    for (int i = 0; i <= kStages; ++i) entries[i] = filler_.look_up(task, begin + i * kKeys, end);
    const int row = thread_index() / 4;
    LatentQuery<kPacks, kPacks + 2> query(
        task.params.problem, {task.params.problem, task.piece.sequence, 0, task.first_row + row}, true,
        [](int pack) { return pack % kPacks * 32 + 8 * lane_quad(); });
    filler_.copy(task, entries[0], begin, end);

    Shared& shared = task.shared;
    const float scale = query.template finish<Stored>(task.params.problem);
    if (lane_quad() == 0) shared.shrinks[query_slot(slot_)][row] = scale;
    if (lane_quad() < 2) shared.q_first[lane_quad()][row] = query.packs[0];
    TENON_UNROLL
    for (int pack = 0; pack < kPacks + 2; ++pack) {
      Box<kRows>& box = pack < kPacks ? shared.stages[query_slot(slot_)][pack / 2] : shared.q_rope;
      box.piece(row, pack % 2 * 4 + lane_quad()) = query.packs[pack];
    }
    named_wait(kAmongAll, kThreads);
    named_wait(kAmongAll, kThreads);  // The scorers have the queries.
    filler_.template publish<0>(task, begin, end);
    filler_.copy(task, entries[1], begin + kKeys, end);
    filler_.copy(task, entries[2], begin + 2 * kKeys, end);
    filler_.template publish<1>(task, begin + kKeys, end);
    return entries[kStages];
  }

  static TENON_DEVICE void write(const Task& task, const Tile (&sums)[kTiles], int first_dim) {
    const MlaProblem& problem = task.params.problem;
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const PackedRow row = task.row(i);
      if (!any_lane(row.live)) continue;
      if (task.piece.whole()) {
        F16* const out = problem.out.row<F16>(row.token, row.head) + first_dim + 8 * lane_quad();
        TENON_UNROLL
        for (int t = 0; t < kTiles; t += 4) {
          Floats pairs;
          TENON_UNROLL
          for (int e = 0; e < 8; ++e) pairs.v[e] = sums[t + e / 2].v[i][e % 2];
          store(out + 8 * t, transpose_in_row(from_floats(problem.out_dtype, pairs)), row.live ? 8 : 0, true);
        }
      } else if (row.live) {
        const Split& split = task.params.split;
        auto* const partial = reinterpret_cast<FloatPair*>(
            split.values + split.partial_row(problem, task.piece, row) * kMaxLatent + first_dim);
        TENON_UNROLL
        for (int t = 0; t < kTiles; ++t) partial[4 * t + lane_quad()] = {sums[t].v[i][0], sums[t].v[i][1]};
      }
    }
  }

  Slot<kStages> slot_;
  Filler<Stored, kReadOnce> filler_;
};

/// kReadOnce promises that a worker is a single block.
template <class Stored, bool kReadOnce>
__global__ void __launch_bounds__(kThreads, 1) mla_tiled_kernel(const __grid_constant__ Parameters params) {
  auto& shared = shared_memory<Shared>();
  const int warp = uniform(wave_index());
  const int worker = static_cast<int>(blockIdx.x) / params.units;
  const int first_row = static_cast<int>(blockIdx.x) % params.units * kRows;
  if (thread_index() < kStages) {
    shared.landed[thread_index()].init(kWeighers);
    shared.scored[thread_index()].init(kWarpgroup);
    Barrier::publish_inits();
  }
  await_inputs();
  if (warp == 0)
    post_piece(params, shared, {params.problem, Walk::Run(params.problem), worker, params.split}, first_row,
               0);
  __syncthreads();
  const auto each_task = [&](auto run) {
    for (uint32_t number = 0; uniform(shared.pieces[number].sequence.queries) > 0; ++number)
      run(Task{params, shared.pieces[number], shared, number, first_row, warp % 4});
  };
  if (warp < kWeighers / kWave) {
    release_registers<160>();
    Weigher<Stored, kReadOnce> weigher;
    each_task([&](const Task& task) { weigher.run(task, warp / 4); });
  } else {
    claim_registers<184>();
    Scorer<Stored> scorer;
    each_task([&](const Task& task) { scorer.run(task); });
  }
}

int units(const MlaProblem& problem) { return ceil_div(problem.max_queries * problem.heads, kRows); }

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Parameters params{problem, Split(problem, launch), units(problem)};
  with_latent_type(problem, [&]<class Stored>(Stored /*tag*/) {
    launch_kernel(params.units == 1 ? mla_tiled_kernel<Stored, true> : mla_tiled_kernel<Stored, false>,
                  {int64_t{params.split.workers} * params.units, kThreads, sizeof(Shared)}, launch, params);
  });
  attention_combine(problem, params.split, launch);
}

ops::Need needs(const MlaProblem& problem, const ops::DeviceInfo& device) {
  return device.hopper ? ops::unless(problem.regular(), "aligned rows of 512 + 64") : "a Hopper GPU";
}

void derive(const MlaProblem& problem, const ops::DeviceInfo& device, Config& config) {
  derive_splits(problem, device.sms / units(problem), config);
}

double cost(const MlaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& /*config*/) {
  return units(problem) + (ops::is_fp8(problem.kv.dtype) ? 2.25 : 0.25);
}

constexpr Config kConfigs[] = {
    {.block_m = kRows, .block_n = kKeys, .stages = kStages, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "hopper.mla_tiled",
                                     .configs = kConfigs,
                                     .needs = needs,
                                     .derive = derive,
                                     .cost = cost,
                                     .workspace = split_workspace,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::hopper
