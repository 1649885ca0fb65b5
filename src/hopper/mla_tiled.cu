// MLA at decode with many query rows, where the tensor cores bound the time.
//
//   out = softmax(scale * q . row) row[:512]      with the options of ops::MlaProblem
//
// Shared memory holds three stages of 64 cache rows, each as nine boxes of 16-bit elements. That leaves no room
// for the queries, so nearly all of their latent part stays in registers. Once a stage has been scored, its weights take the
// place of its rope part.
//
// A worker is one block for each 64 query rows (token, head), and takes an equal stretch of the batch's keys
// (gpu/attention/split.h). One warpgroup scores a stage and runs the softmax, while two others weigh the stage
// before, 256 output columns each. Those two also refill the stage that they have finished, row by row with
// cp.async, so pages of any size cost the same. An fp8 row lands packed, and is widened to fp16 where it lies.
#include "gpu/attention/latent.h"
#include "hopper/box.h"
#include "hopper/kernels.h"
#include "hopper/pipeline.h"

namespace tenon::hopper {
namespace {

constexpr int kRows = 64;
constexpr int kKeys = 64;
constexpr int kStages = 3;
constexpr int kLatentBoxes = kMaxLatent / kBoxWidth;
constexpr int kWeighers = 2 * kWarpgroup;
constexpr int kThreads = kWarpgroup + kWeighers;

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
  PieceWalk<kKeys> walk;
  Ring<Piece, 2> pieces;
  Ring<Barrier, kStages> landed, scored;
};

struct Parameters {
  MlaProblem p;
  Split split;
  int units;  ///< Blocks in a worker
  bool late;
};

/// What both roles know of a piece.
struct Task {
  const Parameters& a;
  const Piece& piece;
  Shared& shared;
  uint32_t number;  ///< The block's pieces before this one
  int first_row;
  int warp;  ///< In its warpgroup

  TENON_DEVICE int end() const { return smaller(piece.keys.end, piece.sequence.keys); }
  TENON_DEVICE int row_index(int i) const { return 16 * warp + 8 * i + lane_row(); }
  TENON_DEVICE PackedRow row(int i) const { return {a.p, piece.sequence, 0, first_row + row_index(i)}; }
};

/// For one thread: finds the next piece that has any of the block's rows.
TENON_DEVICE void post_piece(const Parameters& a, Shared& shared, int first_row, uint32_t number) {
  Piece piece;
  do {
    piece = shared.walk.next(a.p);
    if (first_row == 0 && piece.sequence.queries > 0) a.split.record(piece);
  } while (piece.sequence.queries > 0 && first_row >= piece.sequence.queries * a.p.heads);
  shared.pieces[number] = piece;
}

template <class Stored>
class Scorer {
 public:
  TENON_DEVICE void run(const Task& task) {
    const MlaProblem& p = task.a.p;
    Shared& shared = task.shared;
    const int begin = uniform(task.piece.keys.begin);
    const int end = uniform(task.end());
    if (begin < end) load_queries(task);
    const int unmasked = uniform(p.limit(task.piece.sequence, task.first_row / p.heads));
    Softmax softmax;
    Slot<kStages> last = slot_;
    for (int key = begin; key < end; key += kKeys, slot_.advance()) {
      Tile scores[kKeys / 8];
      shared.landed[slot_].wait(slot_.phase);
      fence_async_reads();  // Here, because a weigher would wait in it for its copies in flight.
      start_scores(scores, shared);
      if (task.a.late && key > begin && lane() == 0) shared.scored[last].arrive();
      await_products<0>();
      pin(scores);
      each_sum(scores, [&](float& z, int i, int, int) { z *= scales_[i]; });
      if (key + kKeys > unmasked) mask_from(scores, limits_, key + 2 * lane_quad(), [](int t, int j) { return 8 * t + j; });
      softmax.step(scores);

      named_wait(kAmongScorers, kWarpgroup);  // All have read the rope part.
      TENON_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        store_tiles(shared.stages[slot_][kLatentBoxes], step, pack_tiles<T>(scores[2 * step], scores[2 * step + 1]), 16 * task.warp);
      }
      if (lane_quad() < 2) shared.shrinks[slot_][task.row_index(lane_quad())] = lane_quad() == 0 ? softmax.shrink[0] : softmax.shrink[1];
      fence_async_reads();
      wave_sync();
      if ((!task.a.late || key + kKeys >= end) && lane() == 0) shared.scored[slot_].arrive();
      last = slot_;
    }

    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float factor = task.a.split.close(p, task.piece, task.row(i), softmax.top[i], row_sum(softmax.sum[i]), true);
      if (lane_quad() == 0) shared.factors[task.row_index(i)] = factor * common_scale(p.kv.v);
    }
    named_wait(kAmongAll, kThreads);
    if (thread_index() == kWeighers) post_piece(task.a, shared, task.first_row, task.number + 1);
    named_wait(kAmongAll, kThreads);  // The factors have been read.
  }

 private:
  using T = Operand<Stored>;
  static constexpr int kPacks = kMaxLatent / 32;  ///< A lane's loads of a row's latent part

  TENON_DEVICE void load_queries(const Task& task) {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const PackedRow row = task.row(i);
      Pack packs[kPacks + 2];
      scales_[i] = load_latent_query<Stored, kPacks>(packs, task.a.p, row, true, [](int pack) { return pack % kPacks * 32 + 8 * lane_quad(); });
      limits_[i] = task.a.p.limit(task.piece.sequence, row.query);
      TENON_UNROLL
      for (int half = 0; half < 2; ++half) task.shared.q_rope.piece(task.row_index(i), 4 * half + lane_quad()) = packs[kPacks + half];
      if (lane_quad() < 2) task.shared.q_first[lane_quad()][task.row_index(i)] = packs[0];
      TENON_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const Pack pairs = transpose_in_row(packs[pack]);
        TENON_UNROLL
        for (int w = 0; w < 4; ++w) queries_[2 * pack + w / 2].word[w % 2 * 2 + i] = pairs.word[w];
      }
    }
    fence_async_reads();
    named_wait(kAmongScorers, kWarpgroup);
  }

  TENON_DEVICE void start_scores(Tile (&scores)[kKeys / 8], Shared& shared) const {
    const Descriptor keys = k_along_rows(shared.stages[slot_]);
    const auto at = [&](int step) { return keys + (step / 4 * sizeof(Box<kKeys>) + step % 4 * 32); };
    begin_products();
    TENON_UNROLL
    for (int step = 0; step < 4; ++step) wgmma<T>(scores, k_along_rows(&shared.q_rope) + step * 32, at(2 * kPacks + step), step > 0);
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

/// The weighers' share in filling stages. A row's 64 elements in a box are copied by kLanes neighbouring lanes.
template <class Stored>
class Filler {
 public:
  TENON_DEVICE void look_up(const Task& task, int first_key) {
    if (first_key >= task.end()) return;
    TENON_UNROLL
    for (int i = 0; i < kOwnRows; ++i) keys_[i] = {task.a.p, task.piece.sequence, first_key + row(i)};
  }

  /// Starts to copy the keys that were looked up, if there are any, and looks up the next.
  TENON_DEVICE void copy(const Task& task, int first_key) {
    if (first_key < task.end()) {
      TENON_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        const Stored* source = keys_[i].template row<Stored>(task.a.p) + part() * (kBoxWidth / kLanes);
        TENON_UNROLL
        for (int box = 0; box <= kLatentBoxes; ++box)
          copy_async(&task.shared.stages[copied_][box].piece(row(i), part() * (8 / kLanes)), source + box * kBoxWidth);
      }
      copied_.advance();
    }
    commit_copies();
    look_up(task, first_key + kKeys);
  }

  /// Hands over the oldest stage being copied, when kLater have been started since.
  template <int kLater>
  TENON_DEVICE void publish(const Task& task, int first_key) {
    await_copies<kLater>();
    if (first_key >= task.end()) return;
    TENON_UNROLL
    for (int first = 0; first < (kPacked ? kLatentBoxes : 0); first += 3) {
      Box<kKeys>* const boxes = &task.shared.stages[published_][first];
      Pack packed[3];
      TENON_UNROLL
      for (int i = 0; i < 3; ++i) packed[i] = boxes[i].piece(row(0), 2 * part());
      TENON_UNROLL
      for (int i = 0; i < 6; ++i) boxes[i / 2].piece(row(0), 2 * part() + i % 2) = widen_part<Fp8>(packed[i / 2], i % 2);
    }
    wave_sync();
    if (lane() == 0) task.shared.landed[published_].arrive();
    published_.advance();
  }

 private:
  static constexpr bool kPacked = sizeof(Stored) == 1;
  static constexpr int kLanes = kBoxWidth * sizeof(Stored) / 16;
  static constexpr int kOwnRows = kKeys * kLanes / kWeighers;

  static TENON_DEVICE int part() { return static_cast<int>(threadIdx.x % kLanes); }
  static TENON_DEVICE int row(int i) { return static_cast<int>(threadIdx.x / kLanes) + i * (kWeighers / kLanes); }

  Slot<kStages> copied_, published_;
  LatentKey keys_[kOwnRows];
};

template <class Stored>
class Weigher {
 public:
  TENON_DEVICE void run(const Task& task, int half) {
    Shared& shared = task.shared;
    const int begin = uniform(task.piece.keys.begin);
    filler_.look_up(task, begin);
    TENON_NO_UNROLL
    for (int i = 0; i < kStages; ++i) filler_.copy(task, begin + i * kKeys);
    filler_.template publish<2>(task, begin);
    filler_.template publish<1>(task, begin + kKeys);

    Tile sums[kTiles];
    each_sum(sums, [](float& sum, int, int, int) { sum = 0; });
    for (int key = begin; key < uniform(task.end()); key += kKeys, slot_.advance()) {
      shared.scored[slot_].wait(slot_.phase);
      const float shrink[2] = {shared.shrinks[slot_][task.row_index(0)], shared.shrinks[slot_][task.row_index(1)]};
      if (any_lane(shrink[0] != 1 || shrink[1] != 1)) each_sum(sums, [&](float& sum, int i, int, int) { sum *= shrink[i]; });
      const Descriptor weights = k_along_rows(&shared.stages[slot_][kLatentBoxes]);
      const Descriptor values = k_down_rows(&shared.stages[slot_][half * kLatentBoxes / 2], sizeof(Box<kKeys>));
      pin(sums);
      begin_products();
      TENON_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) wgmma_down<Operand<Stored>>(sums, weights + step * 32, values + step * 2048, true);
      commit_products();
      await_products<0>();
      pin(sums);
      named_wait(kAmongWeighers, kWeighers);
      filler_.copy(task, key + kStages * kKeys);
      filler_.template publish<1>(task, key + (kStages - 1) * kKeys);
    }
    await_copies<0>();

    named_wait(kAmongAll, kThreads);
    const float factors[2] = {shared.factors[task.row_index(0)], shared.factors[task.row_index(1)]};
    named_wait(kAmongAll, kThreads);
    each_sum(sums, [&](float& sum, int i, int, int) { sum *= factors[i]; });
    write(task, sums, half * 8 * kTiles);
  }

 private:
  static constexpr int kTiles = kMaxLatent / 2 / 8;

  static TENON_DEVICE void write(const Task& task, const Tile (&sums)[kTiles], int first_dim) {
    const MlaProblem& p = task.a.p;
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const PackedRow row = task.row(i);
      if (!any_lane(row.live)) continue;
      if (task.piece.whole()) {
        F16* const out = p.out.row<F16>(row.token, row.head) + first_dim + 8 * lane_quad();
        TENON_UNROLL
        for (int t = 0; t < kTiles; t += 4) {
          Floats pairs;
          TENON_UNROLL
          for (int e = 0; e < 8; ++e) pairs.v[e] = sums[t + e / 2].v[i][e % 2];
          store(out + 8 * t, transpose_in_row(from_floats(p.out_dtype, pairs)), row.live ? 8 : 0, true);
        }
      } else if (row.live) {
        const Split& split = task.a.split;
        auto* const partial = reinterpret_cast<FloatPair*>(split.values + split.partial_row(p, task.piece, row) * kMaxLatent + first_dim);
        TENON_UNROLL
        for (int t = 0; t < kTiles; ++t) partial[4 * t + lane_quad()] = {sums[t].v[i][0], sums[t].v[i][1]};
      }
    }
  }

  Slot<kStages> slot_;
  Filler<Stored> filler_;
};

template <class Stored>
__global__ void __launch_bounds__(kThreads, 1) mla_tiled_kernel(const __grid_constant__ Parameters a) {
  auto& shared = shared_memory<Shared>();
  const int warp = uniform(wave_index());
  const int worker = static_cast<int>(blockIdx.x) / a.units;
  const int first_row = static_cast<int>(blockIdx.x) % a.units * kRows;
  if (thread_index() < kStages) {
    shared.landed[thread_index()].init(kWeighers / kWave);
    shared.scored[thread_index()].init(kWarpgroup / kWave);
    Barrier::publish_inits();
  }
  await_inputs();
  if (warp == 0) {
    const PieceWalk<kKeys> walk(a.p, worker, a.split.workers);
    if (lane() == 0) {
      shared.walk = walk;
      post_piece(a, shared, first_row, 0);
    }
  }
  __syncthreads();
  const auto each_task = [&](auto run) {
    for (uint32_t number = 0; uniform(shared.pieces[number].sequence.queries) > 0; ++number)
      run(Task{a, shared.pieces[number], shared, number, first_row, warp % 4});
  };
  if (warp < kWeighers / kWave) {
    release_registers<160>();
    Weigher<Stored> weigher;
    each_task([&](const Task& task) { weigher.run(task, warp / 4); });
  } else {
    claim_registers<184>();
    Scorer<Stored> scorer;
    each_task([&](const Task& task) { scorer.run(task); });
  }
}

int units(const MlaProblem& p) { return ceil_div(p.max_queries * p.heads, kRows); }

Split plan(const MlaProblem& p, const ops::DeviceInfo& device) { return plan_split(p, device.units / units(p), kKeys); }

}  // namespace

std::size_t mla_tiled_workspace(const MlaProblem& p, const ops::DeviceInfo& device) {
  return plan(p, device).place(p, nullptr);
}

void mla_tiled(const MlaProblem& p, const ops::Launch& where) {
  Parameters a{p, plan(p, *where.device), units(p), false};
  a.split.place(p, where.workspace);
  with_latent_type(p, [&]<class Stored>(Stored /*tag*/) {
    launch(mla_tiled_kernel<Stored>, {int64_t{a.split.workers} * a.units, kThreads, sizeof(Shared)}, where, a);
  });
  attention_combine(p, a.split, where);
}

}  // namespace tenon::hopper
