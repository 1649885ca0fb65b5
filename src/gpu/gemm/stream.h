// The mainloop of every streaming GEMM, dense or grouped, where the time is that of reading the weights once.
//
//   acc[n, m] += sum_k weight[n, k] * x[m, k]      over the wave's K blocks
//
// A wave multiplies kFrags x 16 rows of the weight by a few fragments of tokens. A dot product does not care
// about the order of its terms, so a lane's 16-byte load is already its share of a matrix operand, and no
// lane waits for another. A step is one such chunk for each lane of a quad, and a K block is kSteps steps: up
// to 4 KB of weights in flight.
//
// The operands are independent parts. Each has a Block of registers, which it can `load`, `settle` once the
// loads have landed, and `advance` past. The tokens are below. A format of weights also says how to `start`
// and to `multiply`: plain (below), MXFP4 in AITER's layouts (gpu/moe/stream_mxfp4.h) or packed
// (stream_packed.h).
#pragma once

#include "gpu/common/unaligned.h"
#include "gpu/gemm/operands.h"

namespace tenon::gpu {

/// The K blocks of a wave: every `stride`th from `first`.
struct SplitOfK {
  int first, stride;
};

/// `weights` have been started, and both operands are at split.first. In a `whole` K block no load tests its
/// bounds.
template <class Weights, class Tokens>
TENON_DEVICE void stream_mainloop(Fragment (&acc)[Weights::kFrags][Tokens::kFrags], Weights weights,
                                  Tokens tokens, int k, SplitOfK split) {
  struct Blocks {
    Weights::Block weights;
    Tokens::Block tokens;
  };
  const auto load = [&](Blocks& blocks, int k_block) {
    const auto both = [&](bool whole) {
      weights.load(blocks.weights, k_block, whole);
      tokens.load(blocks.tokens, k_block, whole);
    };
    Weights::kAligned && (k_block + 1) * Weights::kBlockK <= k ? both(true) : both(false);
    weights.advance(split.stride);
    tokens.advance(split.stride);
  };
  const auto is_live = [&](int k_block) { return k_block * Weights::kBlockK < k; };
  Blocks next;
  if (Weights::kOverlaps && is_live(split.first)) load(next, split.first);
  TENON_NO_UNROLL
  for (int k_block = split.first; is_live(k_block); k_block += split.stride) {
    if (!Weights::kOverlaps) load(next, k_block);
    Blocks blocks = next;
    weights.settle(blocks.weights, k_block);
    tokens.settle(blocks.tokens, k_block);
    // Only now, since a wait may cover every load in flight.
    if (Weights::kOverlaps && is_live(k_block + split.stride)) load(next, k_block + split.stride);
    weights.multiply(acc, blocks.weights, tokens, blocks.tokens);
  }
}

/// How the rows of an operand lie, in elements.
struct RowLayout {
  int length;
  int chunk_stride;
  bool framed = false;  ///< See `is_framed`. Only rows that are not aligned ask.
};

/// A lane's chunks of kRows rows: kParts neighbours in each step. What lies past a row's end is zeros, and is
/// not read. Rows that are not aligned are cut from aligned loads, and a lane's steps are then neighbours
/// too, so that three loads give two.
template <class T, int kRows, int kSteps, int kParts, bool kAligned, bool kReadOnce>
class RowChunks {
  static constexpr int kChunks = kSteps * kParts;

 public:
  using Block = std::conditional_t<kAligned, Pack[kRows][kChunks], Window<kChunks>[kRows]>;

  /// row(i) is where the lane's row i starts.
  template <class Row>
  TENON_DEVICE RowChunks(Row row, RowLayout layout, int first_k_block) : layout_(layout) {
    TENON_UNROLL
    for (int i = 0; i < kRows; ++i)
      rows_[i] = row(i) + int64_t{own_chunk(first_k_block)} * layout.chunk_stride;
  }

  static TENON_DEVICE void start() {}
  TENON_DEVICE void advance(int k_blocks) {
    TENON_UNROLL
    for (const T*& row : rows_) row += static_cast<unsigned>(k_blocks * 4 * kChunks * layout_.chunk_stride);
  }

  TENON_DEVICE void load(Block& block, int k_block, bool whole) const {
    if constexpr (kAligned) {
      each_chunk(k_block, whole, [&](int row, int index, const T* source, int count) {
        block[row][index] = load_chunk<kReadOnce>(source, count, true);
      });
    } else {
      load_windows(block, k_block);
    }
  }

  TENON_DEVICE void settle([[maybe_unused]] Block& block, [[maybe_unused]] int k_block) const {
    if constexpr (!kAligned) {
      TENON_UNROLL
      for (Window<kChunks>& window : block) window.cut();
      if ((k_block + 1) * kBlockK <= layout_.length) return;
      TENON_UNROLL
      for (Window<kChunks>& window : block) window.trim(left(k_block) * kBytes);
    }
  }

  static TENON_DEVICE Pack chunk(const Block& block, int row, int step, int part = 0) {
    if constexpr (kAligned) {
      return block[row][step * kParts + part];
    } else {
      return block[row].chunk(step * kParts + part);
    }
  }

  /// Calls visit(row, index, source, count) for each aligned chunk, where `count` is positive if the row has
  /// it.
  template <class Visit>
  TENON_DEVICE void each_chunk(int k_block, bool whole, Visit visit) const {
    TENON_UNROLL
    for (int i = 0; i < kRows * kChunks; ++i) {
      const int chunk = i % kChunks / kParts * 4 * kParts + i % kParts;
      visit(i / kChunks, i % kChunks, rows_[i / kChunks] + chunk * layout_.chunk_stride,
            whole ? 1 : left(k_block) - chunk * kChunk<T>);
    }
  }

  /// The elements of a row from the lane's first in that K block.
  TENON_DEVICE int left(int k_block) const { return layout_.length - own_chunk(k_block) * kChunk<T>; }
  TENON_DEVICE int length() const { return layout_.length; }

 private:
  static constexpr int kBlockK = 4 * kChunks * kChunk<T>;
  static constexpr int kBytes = sizeof(T);

  static TENON_DEVICE int own_chunk(int k_block) {
    return 4 * kChunks * k_block + (kAligned ? kParts : kChunks) * lane_quad();
  }

  TENON_DEVICE void load_windows(Block& windows, int k_block) const {
    const int bytes = left(k_block) * kBytes;
    const int apart = layout_.chunk_stride * kBytes;
    const auto each_row = [&](auto read) {
      TENON_UNROLL
      for (int i = 0; i < kRows; ++i) read(windows[i], rows_[i]);
    };
    if ((k_block + 1) * kBlockK + kChunk<T> <= layout_.length && apart == 16 &&
        (layout_.framed || k_block > 0)) {
      each_row([&](Window<kChunks>& window, const T* row) { window.load_whole(row, kReadOnce); });
    } else if (layout_.framed) {
      each_row([&](Window<kChunks>& window, const T* row) { window.load(row, bytes, apart); });
    } else {
      each_row([&](Window<kChunks>& window, const T* row) { window.gather(row, bytes, apart); });
    }
  }

  const T* rows_[kRows];
  const RowLayout layout_;
};

/// A wave's place in smem for one K block of weights
struct WaveStage {
  Pack chunks[kCanStage ? 8 : 1][kCanStage ? kWave : 1];
};

/// RowChunks for aligned weights, by way of smem. Each lane copies its own chunks there, and starts on the
/// next K block as soon as it has taken one, so its loads overlap its arithmetic at no cost in registers.
///
/// Loads to registers would also need their lines in L1. An SM keeps the carve-out of its last kernel for as
/// long as launches overlap on it, and after attention that leaves 28 KB: on an H200 they were up to 1.6
/// times slower.
template <class T, int kRows, int kSteps>
class StagedChunks {
  using Rows = RowChunks<T, kRows, kSteps, 1, true, true>;

 public:
  using Block = Rows::Block;

  template <class Row>
  TENON_DEVICE StagedChunks(Row row, RowLayout layout, SplitOfK split, WaveStage& stage)
      : rows_(row, layout, split.first), split_(split), own_(stage_base(&stage.chunks[0][lane()])) {}

  TENON_DEVICE void start() { request(split_.first); }
  static TENON_DEVICE void advance(int /*k_blocks*/) {}
  static TENON_DEVICE void load(Block& /*block*/, int /*k_block*/, bool /*whole*/) {}

  TENON_DEVICE void settle(Block& block, int k_block) {
    wait_staged();
    TENON_UNROLL
    for (int i = 0; i < kRows * kSteps; ++i) block[i / kSteps][i % kSteps] = own_[i * kWave];
    request(k_block + split_.stride);
  }

  static TENON_DEVICE Pack chunk(const Block& block, int row, int step) { return block[row][step]; }
  TENON_DEVICE int length() const { return rows_.length(); }

 private:
  TENON_DEVICE void request(int k_block) {
    constexpr int kBlockK = kSteps * kStep<T>;
    const auto copy = [&](int row, int step, const T* source, int count) {
      stage_chunk(own_ + (row * kSteps + step) * kWave, source, count > 0);
    };
    if ((k_block + 1) * kBlockK <= length()) {
      rows_.each_chunk(k_block, true, copy);
    } else if (k_block * kBlockK < length()) {
      rows_.each_chunk(k_block, false, copy);
    }
    rows_.advance(split_.stride);
  }

  Rows rows_;
  const SplitOfK split_;
  Pack* const own_;
};

/// The fp32 scales of kRows rows, for each 128 columns of a K block of kGroups times as many. They are 1 if
/// there are none, and past the end of K.
template <int kRows, int kGroups>
class GroupScales {
 public:
  using Block = float[larger(kGroups, 1)][kRows];

  /// If `given`, row(i) is where the scales of row i start.
  template <class Row>
  TENON_DEVICE GroupScales(bool given, Row row, int64_t stride) : given_(given), stride_(stride) {
    TENON_UNROLL
    for (int i = 0; i < (kGroups > 0 ? kRows : 0); ++i) rows_[i] = row(i);
  }

  TENON_DEVICE void load(Block& block, int k_block, int k, bool whole) const {
    TENON_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const bool live = given_ && (whole || group == 0 || (k_block * kGroups + group) * ops::kScaleBlock < k);
      TENON_UNROLL
      for (int i = 0; i < kRows; ++i)
        block[group][i] = live ? rows_[i][(k_block * kGroups + group) * stride_] : 1;
    }
  }

 private:
  const float* rows_[kRows];
  const bool given_;
  const int64_t stride_;
};

/// Rows of x, of type In, for those weights. A 16-bit row that meets 8-bit weights is quantised by its scale.
template <class In, int kTokenFrags, class Weights>
class StreamTokens {
  using Code = Weights::Operand;
  static constexpr bool kQuantises = sizeof(In) > sizeof(Code);
  static constexpr int kSteps = Weights::kSteps, kParts = Weights::kBlockK / (kSteps * kStep<In>);
  using Chunks = RowChunks<In, kTokenFrags, kSteps, kParts, Weights::kAligned, false>;
  /// Lane l has the scales of tokens l, l + kWave and so on.
  using Scales =
      GroupScales<ceil_div(kTokenFrags* kLaneRows, kWave), kQuantises || kPromotes<Code> ? kSteps / 2 : 0>;

 public:
  static constexpr int kFrags = kTokenFrags;
  struct Block {
    Chunks::Block chunks;
    Scales::Block scales;
    Pack codes[kFrags][kSteps];
  };
  int live_rows = kFrags * kLaneRows;  ///< The sums of later ones are not needed.

  /// row(t) is where the lane's row in fragment t starts. `scales` are read at scale_row(l) for token l, and
  /// apply here if they are `for_blocks`.
  template <class Row, class ScaleRow>
  TENON_DEVICE StreamTokens(Row row, int k, bool framed, const ops::OperandScales& scales, bool for_blocks,
                            ScaleRow scale_row, SplitOfK split)
      : chunks_(row, {k, kChunk<In>, framed}, split.first),
        scales_(
            kQuantises || for_blocks, [&](int i) { return scales.address(scale_row(i * kWave + lane())); },
            scales.block_stride),
        for_blocks_(for_blocks) {}

  /// For aligned rows with no scales.
  template <class Row>
  TENON_DEVICE StreamTokens(Row row, int k, SplitOfK split)
      : StreamTokens(row, k, false, {}, false, [](int /*token*/) { return 0; }, split) {}

  TENON_DEVICE void advance(int k_blocks) { chunks_.advance(k_blocks); }
  TENON_DEVICE void load(Block& block, int k_block, bool whole) const {
    chunks_.load(block.chunks, k_block, whole);
    scales_.load(block.scales, k_block, chunks_.length(), whole);
  }

  TENON_DEVICE void settle(Block& block, int k_block) const {
    chunks_.settle(block.chunks, k_block);
    if constexpr (kQuantises) {
      static_assert(kSteps == 2 && kFrags * kLaneRows <= kWave);
      const float own = 1 / block.scales[0][0];
      TENON_UNROLL
      for (int t = 0; t < kFrags; ++t) {
        const float inverse = shuffle(own, t * kLaneRows + lane_row());
        TENON_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          block.codes[t][step] =
              chunk_of_codes<Code>(to_floats<In>(Chunks::chunk(block.chunks, t, step, 0)),
                                   to_floats<In>(Chunks::chunk(block.chunks, t, step, 1)), inverse);
        }
      }
    }
  }

  static TENON_DEVICE Pack operand(const Block& block, int t, int step, int part = 0) {
    if constexpr (kQuantises) return block.codes[t][step];
    return Chunks::chunk(block.chunks, t, step, part);
  }

  /// `factor` times the block scale of the token in column j of the lane's accumulators.
  TENON_DEVICE float scale(const Block& block, int t, int j, int group, float factor) const {
    const float own = !kQuantises || for_blocks_ ? block.scales[group][t * kLaneRows / kWave] : 1;
    return shuffle(factor * own, t * kLaneRows % kWave + kLaneColumns * lane_quad() + j);
  }

 private:
  Chunks chunks_;
  Scales scales_;
  const bool for_blocks_;
};

/// Weights of type W, plain or shuffled. Runs of kScaleRun of the wave's rows share their block scales:
/// 1, 16 or 32.
template <class W, int kRowFrags, bool kAlignedRows, int kScaleRun>
class PlainWeights {
 public:
  using Operand = W;
  static constexpr bool kAligned = kAlignedRows, kOverlaps = false;
  static constexpr int kFrags = kRowFrags, kSteps = 4 / kFrags, kBlockK = kSteps * kStep<W>;

 private:
  static_assert(kAligned || kSteps == 2, "a lane's steps must lie in one block of scales");
  static constexpr int kRows = kFrags * kRowsPerLane;
  static constexpr bool kStaged = kCanStage && kAligned;
  using Chunks = std::conditional_t<kStaged, StagedChunks<W, kRows, kSteps>,
                                    RowChunks<W, kRows, kSteps, 1, kAligned, true>>;
  static constexpr int kScales = kScaleRun == 1 ? kRows : ceil_div(16 * kFrags, kScaleRun);
  static constexpr bool kOneScale = kScaleRun > 1 && kScales == 1;
  using Scales = GroupScales<kScales, kPromotes<W> ? kSteps / 2 : 0>;

 public:
  struct Block {
    Chunks::Block chunks;
    Scales::Block scales;
  };

  /// The wave's row r starts at row(r), and its block scales, if there are any, at scales(r).
  template <class Row, class ScaleRow>
  TENON_DEVICE PlainWeights(Row row, RowLayout layout, bool block_scales, ScaleRow scales,
                            int64_t scale_stride, SplitOfK split, WaveStage& stage)
      : chunks_(chunks_of([&](int i) { return row(i * kLaneRows + lane_row()); }, layout, split, stage)),
        scales_(
            block_scales,
            [&](int i) { return scales(kScaleRun == 1 ? i * kLaneRows + lane_row() : i * kScaleRun); },
            scale_stride) {}

  TENON_DEVICE void advance(int k_blocks) { chunks_.advance(k_blocks); }
  TENON_DEVICE void load(Block& block, int k_block, bool whole) const {
    chunks_.load(block.chunks, k_block, whole);
    scales_.load(block.scales, k_block, chunks_.length(), whole);
  }
  TENON_DEVICE void settle(Block& block, int k_block) { chunks_.settle(block.chunks, k_block); }
  /// After the grid dependency wait, or with a head start. The mainloop must follow.
  TENON_DEVICE void start() { chunks_.start(); }

  template <class Tokens>
  static TENON_DEVICE void multiply(Fragment (&acc)[kFrags][Tokens::kFrags], const Block& block,
                                    const Tokens& tokens, const Tokens::Block& x) {
    constexpr int kRun = kPromotes<W> ? 2 : 1;  // Steps to a promotion
    TENON_UNROLL
    for (int run = 0; run < kSteps / kRun; ++run) {
      TENON_UNROLL
      for (int t = 0; t < Tokens::kFrags; ++t) {
        // The branch also keeps ptxas from widening all of x at once, which spills.
        if (kPromotes<W> && Tokens::kFrags > 4 && t * kLaneRows >= tokens.live_rows) break;
        Fragment partial[kFrags] = {};
        TENON_UNROLL
        for (int i = 0; i < kRun * kFrags; ++i) {
          const int step = run * kRun + i / kFrags, r = i % kFrags;
          Pack rows[kRowsPerLane];
          TENON_UNROLL
          for (int row = 0; row < kRowsPerLane; ++row)
            rows[row] = Chunks::chunk(block.chunks, r * kRowsPerLane + row, step);
          mma<W>(kPromotes<W> ? partial[r] : acc[r][t], rows, Tokens::operand(x, t, step));
        }
        if constexpr (kPromotes<W>) {
          const auto& own = block.scales[run];
          float scales[kLaneColumns];
          TENON_UNROLL
          for (int j = 0; j < kLaneColumns; ++j)
            scales[j] = tokens.scale(x, t, j, run, kOneScale ? own[0] : 1);
          TENON_UNROLL
          for (int r = 0; r < kFrags; ++r) {
            promote(acc[r][t], partial[r], [&](int i, int j) {
              return kOneScale ? scales[j] : own[kScaleRun == 1 ? r * kRowsPerLane + i : r] * scales[j];
            });
          }
        }
      }
    }
  }

 private:
  template <class Row>
  static TENON_DEVICE Chunks chunks_of(Row row, RowLayout layout, SplitOfK split,
                                       [[maybe_unused]] WaveStage& stage) {
    if constexpr (kStaged) {
      return {row, layout, split, stage};
    } else {
      return {row, layout, split.first};
    }
  }

  Chunks chunks_;
  Scales scales_;
};

}  // namespace tenon::gpu
