// The threads and the shared memory of Hopper's dense GEMM (linear.h).
#pragma once

#include "hopper/gemm/epilogue_gated.h"
#include "hopper/gemm/epilogue_scales.h"
#include "hopper/gemm/epilogue_transposed.h"
#include "hopper/gemm/linear_plan.h"
#include "hopper/gemm/mainloop.h"
#include "hopper/gemm/split_k.h"

namespace tenon::hopper::dense {

using ops::LinearProblem;

inline constexpr int kMaxStages = 16;
/// With fewer, it is worth a handshake for split-K's sums to take the stages' place.
inline constexpr int kEnoughStages = 6;

enum class Form : std::uint8_t { Plain, BlockScaled, Transposed, Gated };

/// What a kernel fixes. Its configurations choose the rest at run time.
template <class Type, int kRows, Form kForm = Form::Plain>
struct Shape {
  using T = Type;
  static constexpr bool kTransposed = kForm == Form::Transposed, kGated = kForm == Form::Gated;
  static constexpr bool kBlockScales = kForm == Form::BlockScaled;
  static constexpr int kBlockM = kRows;
  static constexpr int kConsumerWarps = kRows / 16;
  static constexpr int kLeastWidth = kRows == 64 ? 16 : 48;
  static constexpr int kMostWidth = 2 * kRows;
  static constexpr int kRegisters = kRows == 64 ? kLoneRegisters : 232;
  /// setmaxnreg takes a whole warpgroup of producers.
  static constexpr int kThreads = kRows == 64 ? kWarpgroup + 3 * kWave : 3 * kWarpgroup;
  /// fp8 promotion leaves no registers in which to defer stores.
  using Output = std::conditional_t<
      kTransposed, TransposedEpilogue<kMostWidth / 8, !kPromotes<T>>,
      std::conditional_t<kGated, GatedEpilogue<T, kMostWidth / 8>, Epilogue<kMostWidth / 8, !kPromotes<T>>>>;

  /// The start of smem.
  struct alignas(1024) Smem {
    EpilogueScales<T, kTransposed ? kMostWidth : kBlockM, kTransposed ? kBlockM : kMostWidth> scales;
    Pipeline<kMaxStages> pipeline;
    Pipeline<1> scale_pipeline;
    Mbarrier stages_drained, partials_arrived[kConsumerWarps];

    template <class V = char>
    TENON_DEVICE V* at(int offset) {
      return reinterpret_cast<V*>(reinterpret_cast<char*>(this) + offset);
    }
  };
};

inline SplitK split_k_of(const Product& product) {
  const Config& config = product.config;
  return {(product.transposed ? config.block_m : smaller(ceil_div(product.m, 16) * 16, config.block_m)) / 16,
          config.block_n, config};
}

/// The rest of smem, in bytes from its start. A stage holds only the rows that x has; wgmma then reads on
/// into what follows, for rows that are not stored.
struct Layout {
  int stages, stage_bytes, boxes;
  int a, b, out, partials, block_scales, bytes;
  bool reuses_stages;  ///< For the boxes and the partial sums of a block's only tile

  template <class S>
  static Layout of(const LinearProblem& problem, const Product& product) {
    const Config& config = product.config;
    Layout layout{};
    layout.a = sizeof(typename S::Smem);
    layout.b =
        layout.a + 128 * (S::kTransposed ? S::kBlockM : smaller(ceil_div(problem.m, 8) * 8, S::kBlockM));
    layout.stage_bytes = layout.b - layout.a + 128 * config.block_n;
    layout.boxes = S::Output::boxes(config.block_n);
    const int out_bytes = S::kConsumerWarps * layout.boxes * sizeof(Box<16>);
    const int result_bytes = out_bytes + split_k_of(product).bytes();
    const int scale_bytes = S::kBlockScales ? sizeof(StageScales) : 0;
    const auto stages_beside = [&](int taken) {
      return smaller((kMaxSmemBytes - layout.a - taken) / (layout.stage_bytes + scale_bytes), kMaxStages);
    };
    layout.reuses_stages = config.splits > 1 && stages_beside(result_bytes) < kEnoughStages;
    layout.stages = stages_beside(layout.reuses_stages ? 0 : result_bytes);
    const int stages_end = layout.a + layout.stages * layout.stage_bytes;
    layout.out = layout.reuses_stages ? layout.a : stages_end;
    layout.partials = layout.out + out_bytes;
    layout.block_scales = larger(layout.out + result_bytes, stages_end);
    // Over half of smem, or two blocks of a launch may share an SM while another has none.
    layout.bytes = larger(layout.block_scales + layout.stages * scale_bytes, 116 * 1024);
    return layout;
  }
};

}  // namespace tenon::hopper::dense
