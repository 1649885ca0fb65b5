// The shapes, the parameters and the shared memory of the tiled kernel (attention_tiled.cu).
#pragma once

#include "gpu/attention/query.h"
#include "gpu/attention/tile_scheduler.h"
#include "hopper/attention/sm_share.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {

/// For heads padded to kDimQk and kDimAll elements.
template <class PvType, class StoredType, int kQk, int kDimAll>
struct TiledShape {
  using Stored = StoredType;
  using Qk = Operand<Stored>;
  using Pv = PvType;
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr int kDimQk = kQk;
  static constexpr int kDimV = smaller(kDimAll, 256);  ///< Of a tile: its accumulators take 128 registers.

  /// With heads of 64 the softmax takes longer than the products, so a third consumer keeps the tensor cores
  /// busier. With 512 and fp8, smem holds the Q of just one.
  static constexpr int kWarpgroups = kDimQk == 64 ? 3 : kDimQk == 512 && kFp8 ? 1 : 2;
  static constexpr int kBlockM = 64 * kWarpgroups;
  /// The most keys that smem holds two stages of, and for fp8 a packed one too
  static constexpr int kBlockN = kWarpgroups == 3 ? 96
                                 : kDimQk <= 128  ? 128
                                 : kDimQk == 192  ? (kFp8 ? 96 : 128)
                                 : kDimQk == 256  ? (kFp8 ? 64 : 80)
                                                  : 32;
  /// Three warps take longer to widen a tile than the consumers to multiply it. So where the registers allow,
  /// a further warpgroup does that.
  static constexpr bool kWideningGroup = kFp8 && kDimV == 128;
  static constexpr int kWideningWarps = kWideningGroup ? 4 : 3;
  static constexpr int kProducerWarps = kWideningGroup ? 8 : 4;
  /// They share what the block began with.
  static constexpr int kConsumerRegisters = kWarpgroups == 3 ? 152
                                            : kDimV == 256   ? 232
                                            : kWideningGroup ? 208
                                                             : 224;
  static constexpr int kProducerRegisters = kDimV == 256 ? 40 : 56;
  static constexpr int kWideningRegisters = 40;
  static constexpr int kQueryStages = kDimQk <= 128 ? 2 : 1;
  static constexpr int kPackedStages = kDimQk == 64 ? 2 : 1;
  /// The warps that load Q
  static constexpr int kQueryWarps = kFp8 && !kWideningGroup ? kWideningWarps : 1;
};

struct TiledParams {
  TensorMap k, v;  ///< Axes: 16-bit words of a row, token in the page, head, block
  AttentionProblem problem;
  TileParams schedule;  ///< Its key_alignment is the keys of one TMA load, if they are paged.
  Partials partials;
  SmShare share;
  int* tickets;  ///< A counter
};

/// K or V.
template <class Shape, int kDim>
struct TiledSide {
  using Tile = Box<Shape::kBlockN>[kDim / kBoxWidth];
  struct Wide {
    Ring<Tile, 2> tiles;
  };
  /// As TMA brings it, 128 elements in a row of a box
  struct WideAndPacked : Wide {
    Ring<Box<Shape::kBlockN>[ceil_div(kDim, 2 * kBoxWidth)], Shape::kPackedStages> packed;
  };
  using Type = std::conditional_t<Shape::kFp8, WideAndPacked, Wide>;
};

template <class Shape>
struct TiledSmem {
  static constexpr int kConsumerWarps = 4 * Shape::kWarpgroups;
  struct Posted {
    Work work;
    KeyRange live;      ///< What any query of the sequence sees; other slots may hold anything.
    KeyRange unmasked;  ///< What all rows of the tile see
  };
  struct alignas(8) TokenScales {
    float k[Shape::kFp8 ? Shape::kBlockN : 2], v[Shape::kFp8 ? Shape::kBlockN : 2];
  };

  Ring<Box<Shape::kBlockM>[Shape::kDimQk / kBoxWidth], Shape::kQueryStages> q;
  TiledSide<Shape, Shape::kDimQk>::Type k;
  TiledSide<Shape, Shape::kDimV>::Type v;
  Ring<TokenScales, 2> token_scales;  ///< With K's stage
  Ring<Posted, 4> posted;
  Pipeline<Shape::kQueryStages> q_pipeline;
  Pipeline<2> k_pipeline, v_pipeline;
  Pipeline<Shape::kPackedStages> packed_k_pipeline, packed_v_pipeline;
  Pipeline<4> work_pipeline;
  Mbarrier v_edge_landed, work_wanted;
  int mailboxes[Shape::kWarpgroups];

  static TENON_DEVICE bool has_token_scales(const ops::Cache& kv) {
    return Shape::kFp8 && (kv.k.token_scales || kv.v.token_scales);
  }

  TENON_DEVICE void init(const ops::Cache& kv) {
    q_pipeline.init(kConsumerWarps * kWave, Shape::kQueryWarps * kWave);
    k_pipeline.init(kConsumerWarps * (has_token_scales(kv) ? kWave : 1),
                    Shape::kFp8 ? Shape::kWideningWarps * kWave : 1);
    v_pipeline.init(kConsumerWarps, Shape::kFp8 ? Shape::kWideningWarps * kWave : 1);
    packed_k_pipeline.init(Shape::kWideningWarps * kWave);
    packed_v_pipeline.init(Shape::kWideningWarps * kWave);
    work_pipeline.init((kConsumerWarps + Shape::kProducerWarps - 1) * kWave);
    v_edge_landed.init(1);
    work_wanted.init(1);
    Mbarrier::fence_init();
  }

  /// Waits for the block's work number `count`.
  TENON_DEVICE const Posted& wait_work(uint32_t count) {
    work_pipeline.wait(count);
    return posted[count];
  }
};

}  // namespace tenon::hopper
