// A thread's share of bringing an operand of mainloop.h from global memory to a plane.
//
// Every loader has the same three calls. load(step) tests no bounds, so the step must be whole, or be step 0.
// load_tail(step) gives zeros past the end of K. store(plane, staged) writes what either gave.
#pragma once

#include "gpu/common/elements.h"
#include "gpu/gemm/tile_shape.h"
#include "gpu/gemm/widen.h"
#include "ops/moe/problem.h"

namespace tenon::gpu {

/// For rows of aligned 16-byte chunks. kPermuted is for the weight, whose rows go to their `permuted_row`.
///
/// With kCopies nothing passes through registers: `store` starts asynchronous copies, for the mainloop to
/// await.
template <int kRows, int kThreads, bool kPermuted, bool kCopies>
class ChunkLoader {
 public:
  static constexpr int kSweep = kThreads / 4;  ///< The rows that one load of the block covers
  struct Chunks {
    Pack chunks[kRows / kSweep];
  };
  struct Place {
    int step;
    bool live;
  };
  using Staged = std::conditional_t<kCopies, Place, Chunks>;

  /// start(r) is the address of the tile's row r, which has `chunks` chunks. Neighbouring lanes read
  /// neighbouring bytes: in a shuffled weight, those are one chunk of several rows.
  template <class Start>
  TENON_DEVICE ChunkLoader(int chunks, bool shuffled, Start start) : chunk_stride_(shuffled ? 16 : 1) {
    const int thread = thread_index();
    const int quarter = thread / kLaneColumns % 4;
    const int row = shuffled ? thread / kLaneRows * kLaneColumns + thread % kLaneColumns : thread / 4;
    const int chunk = shuffled ? quarter % 2 * 2 + quarter / 2 : thread % 4;
    chunks_left_ = chunks - chunk;
    slot_ = plane_slot(kPermuted ? permuted_row(row) : row, chunk);
    TENON_UNROLL
    for (int i = 0; i < kRows / kSweep; ++i) {
      const void* const first = start(row + i * kSweep);
      sources_[i] = static_cast<const Pack*>(first) + clamped(chunks - 1, 0, chunk) * chunk_stride_;
    }
  }

  TENON_DEVICE Staged load(int step) const {
    if constexpr (kCopies) {
      return {step, true};
    } else {
      Staged staged;
      TENON_UNROLL
      for (int i = 0; i < kRows / kSweep; ++i) staged.chunks[i] = *source(i, step);
      return staged;
    }
  }
  TENON_DEVICE Staged load_tail(int step) const {
    Staged staged{};
    if (4 * step < chunks_left_) staged = load(step);
    return staged;
  }
  TENON_DEVICE void store(Pack* plane, const Staged& staged) const {
    TENON_UNROLL
    for (int i = 0; i < kRows / kSweep; ++i) {
      if constexpr (kCopies) {
        stage_shared_chunk(plane + slot_ + 4 * i * kSweep, source(i, staged.step), staged.live);
      } else {
        plane[slot_ + 4 * i * kSweep] = staged.chunks[i];
      }
    }
  }

 private:
  TENON_DEVICE const Pack* source(int i, int step) const {
    return sources_[i] + int64_t{4 * step} * chunk_stride_;
  }

  const Pack* sources_[kRows / kSweep];
  int chunk_stride_, chunks_left_, slot_;
};

/// For a packed weight, which is widened to T on its way. Two threads share a row, and each takes 16 columns
/// of a step. A step's branch on the format is a small part of its work, so one kernel serves them all.
template <class T>
class PackedLoader {
 public:
  struct Staged {
    Pack codes;
    uint32_t scale, zero;
  };

  /// weight_row(r) is the matrix's row that is the tile's row r.
  template <class Row>
  TENON_DEVICE PackedLoader(const ops::PackedMatrices& w, int matrix, Row weight_row)
      : w_(w), steps_(ops::code_bits(w.format) == 4 ? w.chunks : w.chunks / 2) {
    const int row = weight_row(unpermuted_row(thread_index() / 2));
    const int64_t group = w.first_group(matrix, row);
    const bool fp4 = w.format == WeightFormat::Fp4;
    codes_ = reinterpret_cast<const Pack*>(w.first_chunk(matrix, row));
    // So that no load needs a branch, what is absent is read from the codes, and a byte with its neighbour.
    scales_ = w.scales != nullptr ? static_cast<const std::uint16_t*>(w.scales) + (fp4 ? group / 2 : group)
                                  : reinterpret_cast<const std::uint16_t*>(w.codes);
    zeros_ = w.zeros != nullptr ? w.zeros + group : w.codes;
    scale_shift_ = fp4 ? row % 2 * 8 : 0;
  }

  TENON_DEVICE Staged load(int step) const {
    const unsigned column = ops::kRunColumns * step + 16 * (thread_index() % 2);
    const unsigned group = (column >> w_.group_shift) * ops::kStripRows;
    return {codes_[(column >> (ops::code_bits(w_.format) == 4 ? 5 : 4)) * ops::kStripRows],
            scales_[group >> (w_.format == WeightFormat::Fp4 ? 1 : 0)], zeros_[group]};
  }
  /// Past the end of K it repeats the last step, which meets zeros in x.
  TENON_DEVICE Staged load_tail(int step) const { return load(smaller(step, steps_ - 1)); }
  TENON_DEVICE void store(Pack* plane, const Staged& staged) const {
    if (w_.format == WeightFormat::Int4) return widen_to<WeightFormat::Int4>(plane, staged);
    if (w_.format == WeightFormat::Fp4) return widen_to<WeightFormat::Fp4>(plane, staged);
    if (w_.format == WeightFormat::Int8) return widen_to<WeightFormat::Int8>(plane, staged);
    widen_to<WeightFormat::Fp8>(plane, staged);
  }

 private:
  template <WeightFormat kFormat>
  TENON_DEVICE void widen_to(Pack* plane, const Staged& staged) const {
    using Own = Widener<kFormat, T>;
    const int half = thread_index() % 2;
    const uint32_t scale = kFormat == WeightFormat::Fp4 ? staged.scale >> scale_shift_ & 0xff
                           : w_.scales != nullptr       ? staged.scale
                                                        : Own::kOne;
    const Own widener(scale, w_.zeros != nullptr ? staged.zero : ops::default_zero(kFormat));
    const Pack chunk = map_words(staged.codes, [&](uint32_t word) {  // Pairs 2 and 3 move to 0 and 1.
      return ops::code_bits(kFormat) == 4 ? word >> 8 * half : word;
    });
    TENON_UNROLL
    for (int i = 0; i < 2; ++i)
      plane[plane_slot(thread_index() / 2, 2 * half + i)] = widen_columns(widener, chunk, i);
  }

  const ops::PackedMatrices& w_;
  const Pack* codes_;
  const std::uint16_t* scales_;
  const std::uint8_t* zeros_;
  int steps_, scale_shift_;
};

/// For an expert's MXFP4 weight, which is scaled and widened to bf16 on its way. A step is 32 elements with
/// one scale, and two threads share a row.
class Fp4Loader {
 public:
  struct Staged {
    Words<2> codes;
    uint32_t scale;
  };

  /// weight_row(r) is the expert's row that is the tile's row r.
  template <class Row>
  TENON_DEVICE Fp4Loader(const ops::ExpertMatrices& w, int expert, Row weight_row) : w_(w) {
    const int row = weight_row(unpermuted_row(thread_index() / 2));
    codes_ = w.row(expert, row) + thread_index() % 2 * sizeof(Words<2>);
    scales_ = w.e8m0_row(expert, row);
  }

  TENON_DEVICE Staged load(int step) const {
    return {*reinterpret_cast<const Words<2>*>(codes_ + int64_t{step} * w_.chunk_stride()),
            scales_[w_.e8m0_offset(step)]};
  }
  TENON_DEVICE Staged load_tail(int step) const {
    return 16 * step < w_.row_bytes ? load(step) : Staged{{}, 127};
  }
  static TENON_DEVICE void store(Pack* plane, const Staged& staged) {
    const bool usual = !any_lane(!is_usual_scale(staged.scale));
    usual ? widen_to<true>(plane, staged) : widen_to<false>(plane, staged);
  }

 private:
  template <bool kUsual>
  static TENON_DEVICE void widen_to(Pack* plane, const Staged& staged) {
    TENON_UNROLL
    for (int w = 0; w < 2; ++w) {
      plane[plane_slot(thread_index() / 2, thread_index() % 2 * 2 + w)] =
          widen_fp4<kUsual>(staged.codes.word[w], staged.scale);
    }
  }

  const ops::ExpertMatrices& w_;
  const std::uint8_t* codes_;
  const std::uint8_t* scales_;
};

/// For the 16-bit rows that meet such a weight. fp16 has too few exponents for the weights, so an fp16 input
/// is the sum of two bf16 terms, and the product is taken once for each.
template <int kRows, int kThreads>
struct Fp4InputLoader {
  using Chunks = ChunkLoader<kRows, kThreads, false, false>;
  using Staged = Chunks::Staged;

  Chunks rows;
  bool splits;
  int term = 0;

  TENON_DEVICE Staged load(int step) const { return rows.load(step); }
  TENON_DEVICE Staged load_tail(int step) const { return rows.load_tail(step); }
  TENON_DEVICE void store(Pack* plane, Staged staged) const {
    TENON_UNROLL
    for (Pack& chunk : staged.chunks) chunk = in_fp4_order(splits ? bf16_term(chunk) : chunk);
    rows.store(plane, staged);
  }

  /// The first term is an element's top 8 significant bits, and the second the other 3; neither is rounded.
  TENON_DEVICE Pack bf16_term(const Pack& chunk) const {
    return map_words(chunk, [&](uint32_t word) {
      const auto part = [&](float value) {
        const auto top = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & 0xffff0000U);
        return __builtin_bit_cast(uint32_t, term == 0 ? top : value - top);
      };
      const FloatPair pair = unpack_pair<F16>(word);
      return join_halves(part(pair.low), part(pair.high), 1);
    });
  }
};

}  // namespace tenon::gpu
