// The second launch of the chunked delta rule: the products with the state, chunk after chunk.
//
// Rows of the state do not depend on each other. A wave keeps 16 of them in its fp32 accumulators, and rounds
// them to bf16 only as an operand. The waves of a block share the chunk's operands, which on NVIDIA pass
// through two stages of smem.
#pragma once

#include "gpu/delta/chunk.h"

namespace tenon::gpu {

class StateScan {
 public:
  static constexpr int kStagePacks = sizeof(ChunkOperands) / sizeof(Pack);
  struct Smem {
    Pack stages[2][kCanStage ? kStagePacks : 1];
  };

  TENON_DEVICE StateScan(const DeltaProblem& problem, const DeltaSequence& s, int head, int first_row,
                         bool aligned)
      : problem_(problem), s_(s), head_(head), first_row_(first_row), aligned_(aligned) {}

  TENON_DEVICE void run(ChunkRecord* record, Smem& smem) {
    const int chunks = ceil_div(s_.length, kChunkTokens);
    stage(record->operands, smem.stages[0]);
    Operand u0 = values_of(*record);
    each_eight([&](int step, int i, int column) {
      const int count = s_.resumes != 0 ? columns_from(i, column) : 0;
      unpack(state_[step], i,
             load_floats(problem_.state_dtype, problem_.state.data,
                         problem_.state_offset(s_.slot, head_, row(i)) + column, count, aligned_));
    });
    TENON_NO_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk, ++record) {
      Scores u;
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) unpack(u, i, to_floats<Bf16>(u0.packs[i]));
      if constexpr (kCanStage) {
        wait_staged();
        __syncthreads();  // This stage is full, and the other has been read.
      }
      if (chunk + 1 < chunks) {
        stage(record[1].operands, smem.stages[(chunk + 1) % 2]);
        u0 = values_of(record[1]);
      }
      if (chunk + kAhead < chunks && thread_index() == 0 && first_row_ == 0)
        prefetch_range(record + kAhead, sizeof(ChunkRecord));
      const Operand out = step(
          kCanStage ? reinterpret_cast<const ChunkOperands&>(smem.stages[chunk % 2]) : record->operands, u);
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) record->values[row(i)][lane_quad()] = out.packs[i];
      TENON_NO_UNROLL
      for (int which = 0; which < 2; ++which) {
        if (const int slot = problem_.target(s_, smaller((chunk + 1) * kChunkTokens, s_.length), which);
            slot >= 0)
          store_state(slot);
      }
    }
  }

 private:
  static constexpr int kAhead = 4;  ///< Chunks, for the prefetch to L2

  // 16 rows by 32 columns
  using Scores = Fragment[kKeyFrags];
  struct Operand {
    Pack packs[kRowsPerLane];
  };

  TENON_DEVICE int row(int i) const { return first_row_ + i * kLaneRows + lane_row(); }
  TENON_DEVICE int columns_from(int i, int column) const {
    return row(i) < problem_.v.size ? problem_.k.size - column : 0;
  }

  static TENON_DEVICE Floats eight_of(const Scores& scores, int i) {
    Floats eight;
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) eight.v[e] = scores[e / kLaneColumns].v[i][e % kLaneColumns];
    return eight;
  }
  static TENON_DEVICE void unpack(Scores& scores, int i, const Floats& eight) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) scores[e / kLaneColumns].v[i][e % kLaneColumns] = eight.v[e];
  }
  static TENON_DEVICE Operand rounded(const Scores& scores) {
    Operand operand;
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) operand.packs[i] = from_floats<Bf16>(eight_of(scores, i));
    return operand;
  }
  /// acc += x y^T
  static TENON_DEVICE void multiply(Scores& acc, const Operand& x, const Square& y) {
    TENON_UNROLL
    for (int t = 0; t < kKeyFrags; ++t) mma<Bf16>(acc[t], x.packs, y.packs[t][lane()]);
  }

  TENON_DEVICE Operand values_of(const ChunkRecord& record) const {
    Operand values;
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) values.packs[i] = record.values[row(i)][lane_quad()];
    return values;
  }

  static TENON_DEVICE void stage([[maybe_unused]] const ChunkOperands& operands,
                                 [[maybe_unused]] Pack* target) {
    if constexpr (kCanStage) {
      Pack* const own = stage_base(target + thread_index());
      const Pack* const source = reinterpret_cast<const Pack*>(&operands) + thread_index();
      TENON_UNROLL_BY(4)
      for (int i = 0; i + thread_index() < kStagePacks; i += static_cast<int>(blockDim.x))
        stage_chunk(own + i, source + i, true);
    }
  }

  /// Takes the state past a chunk, given U0, and returns its output.
  TENON_DEVICE Operand step(const ChunkOperands& chunk, Scores& u) {
    Scores out = {};
    TENON_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const Operand state = rounded(state_[step]);
      multiply(u, state, chunk.w[step]);
      multiply(out, state, chunk.q[step]);
    }
    const Operand update = rounded(u);
    TENON_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const Four decays[2] = {chunk.decay[8 * step + 2 * lane_quad()],
                              chunk.decay[8 * step + 2 * lane_quad() + 1]};
      each_acc(state_[step], [&](float& value, int /*row*/, int t, int j) {
        value *= decays[(t * kLaneColumns + j) / 4].v[(t * kLaneColumns + j) % 4];
      });
      multiply(state_[step], update, chunk.k[step]);
    }
    multiply(out, update, chunk.p);
    return rounded(out);
  }

  /// Calls visit(step, i, column) for each run of a lane's state.
  template <class Visit>
  static TENON_DEVICE void each_eight(Visit visit) {
    TENON_UNROLL
    for (int n = 0; n < kKeySteps * kRowsPerLane; ++n)
      visit(n / kRowsPerLane, n % kRowsPerLane, n / kRowsPerLane * 32 + 8 * lane_quad());
  }
  TENON_DEVICE void store_state(int slot) const {
    each_eight([&](int step, int i, int column) {
      store_floats(problem_.state_dtype, problem_.state.data,
                   problem_.state_offset(slot, head_, row(i)) + column, eight_of(state_[step], i),
                   columns_from(i, column), aligned_);
    });
  }

  const DeltaProblem& problem_;
  const DeltaSequence& s_;
  const int head_, first_row_;
  const bool aligned_;
  Scores state_[kKeySteps];
};

}  // namespace tenon::gpu
