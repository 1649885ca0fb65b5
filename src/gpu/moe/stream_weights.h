// Some rows of one expert, in any format, as weights for the streaming mainloop (gpu/gemm/stream.h).
#pragma once

#include "gpu/gemm/stream_packed.h"
#include "gpu/moe/layer.h"
#include "gpu/moe/stream_mxfp4.h"

namespace tenon::gpu {

/// In the place of a weight's type: that packed format.
template <WeightFormat kStored>
struct PackedAs {
  static constexpr WeightFormat kFormat = kStored;
};
template <class W>
concept PackedType = requires { W::kFormat; };

/// Whether weights of that type use a WaveStage
template <class W>
inline constexpr bool kIsPlain = !PackedType<W> && !std::is_same_v<W, Fp4>;

/// Where a wave works. Of a gated GEMM it has 16 gate rows and their 16 up rows.
struct StripPlace {
  int expert, first_column;

  /// The weight's row that is the strip's row r; one past the last repeats that.
  TENON_DEVICE int row(const GroupedGemm& gemm, int r) const {
    if (!gemm.gated) return smaller(first_column + r, gemm.columns - 1);
    return r / 16 * gemm.columns + smaller(first_column + r % 16, gemm.columns - 1);
  }
};

/// For kFrags x 16 rows of type W, and tokens of type In. kScaleRun is that of PlainWeights.
template <class W, class In, int kFrags, bool kAligned, int kScaleRun>
TENON_DEVICE auto expert_weights(const MoeProblem& problem, const GroupedGemm& gemm, StripPlace place,
                                 SplitOfK split, [[maybe_unused]] WaveStage* stages) {
  const ops::ExpertMatrices& w = gemm.w;
  if constexpr (PackedType<W>) {
    return PackedWeights<W::kFormat, In, kFrags>(
        w.packed, place.expert, [&](int strip) { return place.row(gemm, 16 * strip) & ~15; }, split);
  } else {
    // Each row is found once, and then handed out: as an offset, or the compiler forgets that it is global.
    const int own = place.row(gemm, lane() % (16 * kFrags));
    const auto handed_out = [](const auto* start, const auto* address) {
      return [start, offset = address - start](int r) { return start + shuffle(offset, r); };
    };
    using Stored = std::conditional_t<std::is_same_v<W, Fp4>, I8, W>;
    constexpr int kBytes = sizeof(Stored);
    const auto rows = handed_out(reinterpret_cast<const Stored*>(w.matrix(place.expert)),
                                 reinterpret_cast<const Stored*>(w.row(place.expert, own)));
    const RowLayout layout{w.row_bytes / kBytes, w.chunk_stride() / kBytes};
    if constexpr (std::is_same_v<W, Fp4>) {
      const auto* const scales = static_cast<const std::uint8_t*>(w.scales.data);
      return Mxfp4Weights<In, kAligned>(w, rows, layout, handed_out(scales, w.e8m0_row(place.expert, own)),
                                        split);
    } else {
      const ops::OperandScales scales = w.scales_of(place.expert);
      return PlainWeights<W, kFrags, kAligned, kScaleRun>(
          rows, layout, problem.scheme == MoeScheme::Block,
          [&](int r) { return scales.address(place.row(gemm, r) / ops::kScaleBlock); }, scales.block_stride,
          split, stages[wave_index()]);
    }
  }
}

/// For a wave: its split's share of the first `bytes` of each of those rows goes to L2.
template <class W, int kFrags>
TENON_DEVICE void prefetch_expert(const GroupedGemm& gemm, StripPlace place, SplitOfK split, int bytes) {
  const ops::ExpertMatrices& w = gemm.w;
  if constexpr (PackedType<W>) {
    if (split.first > 0 || lane() > 0) return;
    TENON_UNROLL
    for (int strip = 0; strip < kFrags; ++strip) {
      prefetch_strip(w.packed, place.expert, place.row(gemm, 16 * strip) & ~15,
                     smaller(ceil_div(bytes, 16), w.packed.chunks));
    }
  } else {
    // A line is 128 bytes of the lane's row, or if shuffled, a sixteenth of that of 16 rows.
    constexpr int kLines = 2 / kFrags;  // Of a row, in a K block
    const int row = place.row(gemm, lane() % (16 * kFrags));
    const std::uint8_t* const first =
        w.row(place.expert, row) + (w.shuffled ? w.stored_row(row) % 16 * (128 - 16) : 0);
    TENON_NO_UNROLL
    for (int line = kLines * split.first + lane() / 16 % kLines; (line + 1) * 128 <= bytes;
         line += kLines * split.stride)
      prefetch(first + line * 8 * w.chunk_stride());
  }
}

}  // namespace tenon::gpu
