// The shapes and the shared memory of the streaming kernel (stream.h).
#pragma once

#include "gpu/attention/query.h"
#include "gpu/attention/split_kv.h"
#include "hopper/common/box.h"
#include "hopper/common/pipeline.h"

namespace tenon::hopper {

inline constexpr int kStreamKeys = 64;  ///< In a step: wgmma's M

/// 64 fp8 elements of each key of a step. Only ldmatrix reads it, and eight rows of a chunk fill the banks.
struct Fp8Panel {
  Pack chunks[kStreamKeys][4];

  TENON_DEVICE Pack& chunk(int row, int column) { return chunks[row][column ^ row / 2 % 4]; }
};

/// For heads padded to kDimQk and kDimV elements. With kLatent, V is the start of K's row.
template <class PvType, class StoredType, int kDimQk, int kDimV, bool kLatentRows = false>
struct StreamShape {
  using Stored = StoredType;
  using Qk = Operand<Stored>;
  using Pv = PvType;
  using Panel = std::conditional_t<sizeof(Stored) == 1, Fp8Panel, Box<kStreamKeys>>;
  static constexpr bool kLatent = kLatentRows;
  static constexpr int kKeyPanels = kDimQk / kBoxWidth, kValuePanels = kDimV / kBoxWidth;

  /// An SM has two consumer warpgroups: in a block each if smem holds two rings, or else sharing one.
  static constexpr int kWarpgroups = kDimV <= 128 ? 1 : 2;
  static constexpr int kBlocksPerSm = 2 / kWarpgroups;
  /// Of a warpgroup, at most: its accumulators take 64 registers, or in MLA 128.
  static constexpr int kTallRows = kLatent ? 32 : smaller(64 * 128 / kDimV, 64);
  static constexpr int kBlockM = kWarpgroups * kTallRows;
};

/// What a consumer warpgroup has to itself.
template <class Shape>
struct StreamRows {
  static constexpr int kRows = Shape::kTallRows;

  union {
    Box<kRows> q[Shape::kKeyPanels];
    Four results[kRows / 2][16 * Shape::kValuePanels];
  };
  Box<kRows> p;
};

template <class Shape>
struct StreamSoftmaxSmem {
  static constexpr int kRows = Shape::kTallRows;

  /// Each lane reads the two rows of a Fragment that it holds at once.
  struct alignas(16) TwoRows {
    float scale[2], max[2];
  };
  struct Bias {
    int position;
    float slope;
  };
  TwoRows pairs[kRows / 2];
  KeyRange seen[kRows];
  Bias biases[Shape::kLatent ? 1 : kRows];
  Four of_warps[kRows];  ///< A number from each warp
  alignas(8) float factors[kRows];
  Pack votes[3];
  int mailbox;
};

template <class Shape>
struct StreamSmem {
  using Scheduler = SplitKvScheduler<Shape::kBlockM, kStreamKeys>;
  using Slot = Shape::Panel[Shape::kKeyPanels];
  using TokenScales = FloatPair[sizeof(typename Shape::Stored) == 1 && !Shape::kLatent ? kStreamKeys : 1];
  /// The hardware keeps 1 KB for each block, and the work and the barriers take less than 512 bytes.
  static constexpr int kSlots =
      smaller<int>(((kMaxSmemBytes + 1024) / Shape::kBlocksPerSm - 1024 - 512 -
                    Shape::kWarpgroups * (sizeof(StreamRows<Shape>) + sizeof(StreamSoftmaxSmem<Shape>))) /
                       (sizeof(Slot) + sizeof(TokenScales)),
                   14);

  static_assert(kSlots >= 2);

  StreamRows<Shape> rows[Shape::kWarpgroups];
  Ring<Slot, kSlots> slots;  ///< Each step takes one for K and then one for V, or in MLA one for both.
  Ring<TokenScales, kSlots> token_scales;  ///< Of K and V, with K's slot
  StreamSoftmaxSmem<Shape> softmax[Shape::kWarpgroups];
  Pipeline<kSlots> pipeline;
  Scheduler scheduler;
  Ring<Work, 3> works;
  Pipeline<3> work_pipeline;

  /// wgmma reads 16-bit slots, and each warp releases them. The lanes read fp8 themselves.
  TENON_DEVICE void init() {
    pipeline.init(Shape::kWarpgroups * (sizeof(typename Shape::Stored) == 1 ? kWarpgroup : 4), kWarpgroup);
    work_pipeline.init((Shape::kWarpgroups + 1) * kWarpgroup);
    Mbarrier::fence_init();
  }
  /// Waits for the block's work number `count`.
  TENON_DEVICE const Work& wait_work(uint32_t count) {
    work_pipeline.wait(count);
    return works[count];
  }
  TENON_DEVICE void release(PipelineState<kSlots> state) {
    sizeof(typename Shape::Stored) == 1 ? pipeline.release_lanes(state) : pipeline.release(state);
  }
};

/// The steps of some work, and the keys in them that its rows may see. No others are read.
struct StreamKeys {
  KeyRange live;
  int begin, end;

  template <class Problem>
  TENON_DEVICE StreamKeys(const Problem& problem, const Work& work)
      : live(problem.visible(work.sequence, 0, work.sequence.queries - 1)),
        begin(work.keys.begin),
        end(live.begin < live.end ? smaller(work.keys.end, live.end) : 0) {}
};

}  // namespace tenon::hopper
