// Packed weights (include/tenon/packed.h) as operand A of the mainloop.
//
// wgmma takes only A from registers, so the product is transposed: a consumer warpgroup has 64 rows of the
// weight, and the tile's rows of x are wgmma's width, which may be narrow. A stage holds 128 columns: two
// swizzled boxes of x, and then the codes, scales and zero points of the tile's strips, as they lie in
// memory. ldmatrix gives a lane the words whose pairs are its registers of A, in the order of K.
//
// At decode the time is that of the widening's instructions, so there are up to four consumer warpgroups,
// which hide each other's latencies.
#pragma once

#include "core/cost.h"
#include "gpu/gemm/widen.h"
#include "hopper/gemm/mainloop.h"

namespace tenon::hopper {

inline constexpr int kPackedKBlock = 128;
inline constexpr int kPackedThreads = 5 * kWarpgroup;  ///< At most; each begins with 96 registers.
inline constexpr int kPackedRegisters = 112, kPackedProducerRegisters = 32;

/// The narrowest wgmma that is built for so many rows of x.
TENON_INLINE constexpr int packed_width(int rows) { return rows <= 16 ? 16 : ceil_div(rows, 32) * 32; }

/// In microseconds on an H200: that of the widening, or of the tensor cores.
inline double packed_stage_time(int weight_rows, double width) {
  return ops::well_overlapped(0.0752 + 2.13e-3 * weight_rows + 2.73e-3 * width, 37e-6 * weight_rows * width);
}

/// Where a stage's parts are, in bytes from its start.
struct PackedStage {
  int box_bytes;  ///< Of x
  int groups;     ///< In the stage's part of a row
  int codes, scales, zeros;
  int weight_bytes, bytes;
  bool has_scales, has_zeros;

  PackedStage(const ops::PackedMatrices& w, int x_rows, int weight_rows)
      : box_bytes(128 * packed_width(x_rows)),
        groups(larger(kPackedKBlock >> smaller(w.group_shift, 7), 1)),
        codes(2 * box_bytes),
        scales(codes + weight_rows * kPackedKBlock * ops::code_bits(w.format) / 8),
        has_scales(w.scales != nullptr),
        has_zeros(w.zeros != nullptr) {
    const int scale_bytes = weight_rows * groups * bytes_of_scale(w);
    const int zero_bytes = w.zeros != nullptr ? weight_rows * groups : 0;
    zeros = scales + ceil_div(scale_bytes, 128) * 128;
    weight_bytes = scales - codes + scale_bytes + zero_bytes;
    bytes = ceil_div(zeros + zero_bytes, 1024) * 1024;
  }

  static int bytes_of_scale(const ops::PackedMatrices& w) {
    return w.scales == nullptr ? 0 : w.format == WeightFormat::Fp4 ? 1 : 2;
  }
};

/// The producer's side. The strips of all matrices are one axis.
class PackedLoader {
 public:
  /// A tile is `rows` rows in one run, or if `run_rows` is not 0, in two that start that far apart.
  PackedLoader(const ops::PackedMatrices& w, int matrices, int rows, int run_rows, const PackedStage& stage)
      : stage_(stage),
        chunks_(kPackedKBlock * ops::code_bits(w.format) / 128),
        scale_words_(8 * PackedStage::bytes_of_scale(w)),

        group_shift_(w.group_shift) {
    const int runs = run_rows != 0 ? 2 : 1;
    const int64_t strips = int64_t{matrices} * w.strips() - run_rows / ops::kStripRows;
    const auto map = [&](const void* data, Axis within, Axis chunks) {
      const int64_t words = within.size * chunks.size;
      return tensor_map(data,
                        {{within,
                          chunks,
                          {strips, words, rows / runs / ops::kStripRows},
                          {runs, run_rows / ops::kStripRows * words, runs}}},
                        false);
    };
    codes_ = map(w.codes, {128, 1, 128}, {w.chunks, 128, chunks_});
    if (scale_words_ > 0)
      scales_ = map(w.scales, {int64_t{w.groups} * scale_words_, 1, stage.groups * scale_words_}, {});
    if (stage_.has_zeros) zeros_ = map(w.zeros, {int64_t{w.groups} * 8, 1, stage.groups * 8}, {});
  }

  TENON_DEVICE void prefetch_maps() const {
    prefetch_tensormap(codes_);
    if (scale_words_ > 0) prefetch_tensormap(scales_);
    if (stage_.has_zeros) prefetch_tensormap(zeros_);
  }
  TENON_DEVICE void prefetch(int strip, int k_block) const {
    tma_prefetch(codes_, {0, k_block * chunks_, strip});
  }

  /// The next K blocks' scales share lines of L2 with this one's, so only the codes are read once.
  TENON_DEVICE void load(char* stage, int strip, int k_block, Mbarrier& full, bool read_once) const {
    const int group = k_block * kPackedKBlock >> group_shift_;
    tma_load(stage + stage_.codes, codes_, {0, k_block * chunks_, strip}, full, read_once);
    if (scale_words_ > 0) tma_load(stage + stage_.scales, scales_, {group * scale_words_, 0, strip}, full);
    if (stage_.has_zeros) tma_load(stage + stage_.zeros, zeros_, {group * 8, 0, strip}, full);
  }

 private:
  TensorMap codes_{}, scales_{}, zeros_{};
  PackedStage stage_;
  int chunks_, scale_words_;

  int group_shift_;
};

/// The rows of a tile that a warp multiplies: for each of its accumulator rows g < 8, rows (g, 0) and (g, 1).
struct WarpRows {
  int warp;
  bool gated;

  /// A lane has a gate row and its up row, or else neighbouring rows, whose results it stores as one word.
  /// Four of the eight have those the other way round, so that ldmatrix meets each bank once.
  TENON_DEVICE int operator()(int g, int i) const {
    return gated ? 128 * i + 8 * warp + g : 16 * warp + 2 * g + (i ^ g / 4);
  }

  /// Rounds a lane's results of neighbouring rows into that word.
  template <class T>
  static TENON_DEVICE uint32_t pack(float first, float second) {
    const uint32_t pair = pack_pair<T>(first, second);
    return ptx::prmt(pair, 0, lane_row() < 4 ? 0x3210 : 0x1032);
  }
};

/// Where a lane reads in stage 0, as offsets into smem. It is the same for all formats, so that their loops
/// share its registers.
struct LanePlaces {
  const char* first_stage;
  int codes, groups[2];

  TENON_DEVICE LanePlaces(const ops::PackedMatrices& w, const PackedStage& stage, const char* stages,
                          WarpRows rows)
      : first_stage(stages) {
    const auto place = [](int row, int per_row) { return (row & ~15) * per_row + row % 16; };
    // A stage's row has as many chunks as a code has bits.
    codes = stage.codes + 16 * place(rows(lane() % 8, lane() / 8 % 2), ops::code_bits(w.format)) +
            lane() / 16 * 256;
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) groups[i] = place(rows(lane_row(), i), stage.groups);
  }
};

/// The consumer's side. A new scale may start at each kPeriod columns.
template <WeightFormat kFormat, class T, int kPeriod>
class WidenedWeight {
 public:
  TENON_DEVICE WidenedWeight(const ops::PackedMatrices& w, const PackedStage& stage, const LanePlaces& places)
      : w_(w), stage_(stage), places_(places) {}

  /// The operand for 16 columns of a box of 64, in the stage that is `offset` bytes on. Steps come in order.
  TENON_DEVICE Pack widen(int offset, int box, int step) {
    constexpr int kChunkSteps = 8 / kBits;
    const int first = 64 * box + 16 * step;
    if (step % (2 * kChunkSteps) == 0)
      words_ = ldmatrix<false>(
          reinterpret_cast<const Pack*>(places_.first_stage + offset + places_.codes + 2 * kBits * first));
    if (16 * step % kPeriod == 0) read_group(offset, first);
    Pack operand;
    TENON_UNROLL
    for (int w = 0; w < 4; ++w)
      operand.word[w] = wideners_[w % 2].pair(words_.word[step / kChunkSteps % 2 * 2 + w % 2],
                                              step % kChunkSteps * 2 + w / 2);
    return operand;
  }

 private:
  static constexpr int kBits = ops::code_bits(kFormat);
  using Scale = std::conditional_t<kFormat == WeightFormat::Fp4, std::uint8_t, std::uint16_t>;
  using Row = Widener<kFormat, T>;

  TENON_DEVICE void read_group(int offset, int column) {
    const int group = kBits == 4 && kPeriod < 64 ? column / kPeriod : column >> w_.group_shift;
    const char* const stage = places_.first_stage + offset;
    const bool has_scales = kFormat == WeightFormat::Fp4 || stage_.has_scales;
    const bool has_zeros = ops::is_integer(kFormat) && stage_.has_zeros;
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto* const scales = reinterpret_cast<const Scale*>(stage + stage_.scales) + places_.groups[i];
      const auto* const zeros =
          reinterpret_cast<const std::uint8_t*>(stage + stage_.zeros) + places_.groups[i];
      wideners_[i] = Row(has_scales ? scales[16 * group] : Row::kOne,
                         has_zeros ? zeros[16 * group] : ops::default_zero(kFormat));
    }
  }

  const ops::PackedMatrices& w_;
  const PackedStage& stage_;
  const LanePlaces& places_;
  Pack words_;
  Row wideners_[2];
};

/// Calls body(acc) with accumulators of packed_width(tokens). ptxas has too few registers here to hand those
/// of several widths to one epilogue, so `body` includes that.
template <int kWidth = 16, class Body>
TENON_DEVICE void with_accumulators(int tokens, Body body) {
  if constexpr (kWidth < 128) {
    if (tokens > kWidth) return with_accumulators<packed_width(kWidth + 1)>(tokens, body);
  }
  Fragment acc[kWidth / 8];
  body(acc);
}

/// Sets `acc` to the product of the warp's rows with x, in the loop that is built for the weight's format.
template <class T, int kMaxStages, int kFrags>
TENON_DEVICE void multiply_packed(Mainloop<T, kMaxStages, kPackedRegisters>& mainloop,
                                  Fragment (&acc)[kFrags], int k_blocks, const ops::PackedMatrices& w,
                                  const PackedStage& stage, const LanePlaces& places) {
  const auto run = [&]<WeightFormat kFormat, int kPeriod>() __attribute__((always_inline)) {
    mainloop.run_widening(acc, k_blocks, WidenedWeight<kFormat, T, kPeriod>(w, stage, places),
                          stage.box_bytes);
  };
  using enum WeightFormat;
  if (w.format == Int4)
    return w.group_shift > 5 ? run.template operator()<Int4, 64>() : run.template operator()<Int4, 32>();
  if (w.format == Fp4)
    return w.group_shift > 4 ? run.template operator()<Fp4, 32>() : run.template operator()<Fp4, 16>();
  w.format == Int8 ? run.template operator()<Int8, 32>() : run.template operator()<Fp8, 32>();
}

/// Calls visit(values, token) for the lane's two results of each of the first `tokens` rows of x. The loop is
/// not unrolled, so `visit` may be long.
template <int kFrags, class Visit>
TENON_DEVICE void each_token(const Fragment (&acc)[kFrags], int tokens, Visit visit) {
  TENON_NO_UNROLL
  for (int first = 0; first < tokens; first += 16) {
    Fragment own[2] = {acc[0], acc[1]};
    TENON_UNROLL
    for (int t = 2; t < kFrags; t += 2) {
      if (8 * t != first) continue;
      own[0] = acc[t];
      own[1] = acc[t + 1];
      fence_operands(own);  // So that this is a branch, and not a select for every accumulator
    }
    TENON_UNROLL
    for (int c = 0; c < 4; ++c) {
      const int token = first + c / 2 * 8 + 2 * lane_quad() + c % 2;
      if (token < tokens) visit(FloatPair{own[c / 2].v[0][c % 2], own[c / 2].v[1][c % 2]}, token);
    }
  }
}

/// Unrolled, as visit(values, token, live). Loads need no branch if those for a token that is not live are
/// harmless.
template <int kFrags, class Visit>
TENON_DEVICE void each_token_unrolled(const Fragment (&acc)[kFrags], int tokens, Visit visit) {
  TENON_UNROLL
  for (int c = 0; c < 2 * kFrags; ++c) {
    if (c % 4 == 0 && 4 * c >= tokens) break;
    const int token = c / 2 * 8 + 2 * lane_quad() + c % 2;
    visit(FloatPair{acc[c / 2].v[0][c % 2], acc[c / 2].v[1][c % 2]}, token, token < tokens);
  }
}

}  // namespace tenon::hopper
