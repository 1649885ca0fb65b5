// The second launch of the chunked delta rule: the products with the state, chunk after chunk.
//
// A block has one value head of a sequence. Two warpgroups each keep 64 rows of the state in their fp32
// accumulators, and round them to bf16 only as operand A. They leave a chunk's output in the place of its V.
// Two more warpgroups apply any gated norm to that and store it, and then refill the stage by TMA.
#pragma once

#include "hopper/common/pipeline.h"
#include "hopper/delta/record.h"

namespace tenon::hopper::delta {

inline constexpr int kStages = 5;
inline constexpr int kScanners = 2 * kWarpgroup, kWriters = 2 * kWarpgroup;

struct ScanSmem {
  Ring<Record, kStages> stages;
  Ring<Mbarrier, kStages> loaded, scanned;
};

class StateScan {
 public:
  TENON_DEVICE StateScan(const DeltaProblem& problem, const DeltaSequence& s, int head)
      : problem_(problem), s_(s), head_(head) {}

  TENON_DEVICE void run(ScanSmem& smem) {
    clear(state_);
    if (s_.resumes != 0) load_state();
    PipelineState<kStages> stage;
    int first = 0;
    TENON_NO_UNROLL
    for (int last = s_.checkpoint_slot >= 0 ? 0 : 1; last < 2; ++last) {  // To any checkpoint, and to the end
      const int end = last != 0 ? s_.length : s_.checkpoint;
      TENON_NO_UNROLL
      for (; first < end; first += kChunkTokens, stage.advance()) {
        smem.loaded[stage].wait(stage.phase);
        step(smem.stages[stage]);
        smem.scanned[stage].arrive();
      }
      store_state(last != 0 ? s_.slot : s_.checkpoint_slot);
    }
  }

 private:
  static constexpr int kFrags = kDeltaSize / 8, kTokenFrags = kChunkTokens / 8;
  using ByToken = Fragment[kTokenFrags];

  /// Calls visit(the address of two neighbouring elements, their accumulators).
  template <class Visit>
  TENON_DEVICE void each_pair(int slot, Visit visit) {
    with_stored_type(problem_.state_dtype, [&]<class T>(T /*tag*/) {
      TENON_UNROLL
      for (int i = 0; i < 2; ++i) {
        T* const first = static_cast<T*>(problem_.state.data) + 2 * lane_quad() +
                         problem_.state_offset(slot, head_, 16 * wave_index() + 8 * i + lane_row());
        TENON_UNROLL
        for (int t = 0; t < kFrags; ++t) visit(first + 8 * t, state_[t].v[i]);
      }
    });
  }
  TENON_DEVICE void load_state() {
    each_pair(s_.slot, []<class T>(T* source, float (&values)[2]) {
      FloatPair pair;
      if constexpr (sizeof(T) == 4) {
        pair = *reinterpret_cast<const FloatPair*>(source);
      } else {
        pair = unpack_pair<T>(*reinterpret_cast<const uint32_t*>(source));
      }
      values[0] = pair.low;
      values[1] = pair.high;
    });
  }
  TENON_DEVICE void store_state(int slot) {
    each_pair(slot, []<class T>(T* target, const float (&values)[2]) {
      if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<FloatPair*>(target) = {values[0], values[1]};
      } else {
        *reinterpret_cast<uint32_t*>(target) = pack_pair<T>(values[0], values[1]);
      }
    });
  }

  template <int kCount>
  static TENON_DEVICE void round_to_operands(Pack (&operands)[kCount], const Fragment* acc) {
    TENON_UNROLL
    for (int i = 0; i < kCount; ++i) operands[i] = pack_fragments<Bf16>(acc[2 * i], acc[2 * i + 1]);
  }
  /// The lane's row for ldmatrix and stmatrix, which transpose the warp's columns of 16 tokens.
  static TENON_DEVICE Pack* values_of(Record& record, int half) {
    return &record.values.chunk(16 * half + lane() / 16 * 8 + lane() % 8, 2 * wave_index() + lane() / 8 % 2);
  }

  /// Everything is transposed: rows are those of the state, and columns are tokens.
  TENON_DEVICE void step(Record& record) {
    Fragment both[2 * kTokenFrags] = {};  // R and O
    TENON_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Pack v = ldmatrix<true>(values_of(record, half));
      TENON_UNROLL
      for (int w = 0; w < 4; ++w) {
        const FloatPair pair = unpack_pair<Bf16>(v.word[w]);
        both[2 * half + w / 2].v[w % 2][0] = pair.low;
        both[2 * half + w / 2].v[w % 2][1] = pair.high;
      }
    }
    Pack state[kFrags / 2];
    round_to_operands(state, state_);
    const Descriptor from_start = k_major(&record.from_start);
    fence_operands(both);
    wgmma_fence();
    TENON_UNROLL
    for (int i = 0; i < kFrags / 2; ++i)
      wgmma<Bf16>(both, state[i], from_start + (i / 4 * sizeof(Box<2 * kChunkTokens>) + i % 4 * 32), true);
    wgmma_commit();
    TENON_UNROLL
    for (int t = 0; t < kFrags; t += 2) {
      const Four decay = reinterpret_cast<const Four&>(record.decay[8 * t + 4 * lane_quad()]);
      each_acc(reinterpret_cast<Fragment(&)[2]>(state_[t]),
               [&](float& value, int /*row*/, int frag, int j) { value *= decay.v[2 * frag + j]; });
    }
    fence_operands(state_);
    wgmma_wait<0>();
    fence_operands(both);

    const Descriptor pairs = k_major(&record.pairs);
    Pack operands[2];
    round_to_operands(operands, both);
    ByToken u;
    wgmma_fence();
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) wgmma<Bf16>(u, operands[i], pairs + i * 32, i > 0);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(u);

    round_to_operands(operands, u);
    ByToken out;  // ptxas would serialise the wgmmas if this were a part of `both`.
    const Descriptor to_end = mn_major(&record.to_end, sizeof(Box<kChunkTokens>));
    wgmma_fence();
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) wgmma<Bf16>(out, operands[i], pairs + (2 + i) * 32, i > 0);
    wgmma_commit();
    TENON_UNROLL
    for (int i = 0; i < 2; ++i) wgmma_mn_major<Bf16>(state_, operands[i], to_end + i * 2048, true);
    wgmma_commit();
    wgmma_wait<1>();
    fence_operands(out);
    each_acc(out, [&](float& value, int i, int t, int j) { value += both[kTokenFrags + t].v[i][j]; });
    TENON_UNROLL
    for (int half = 0; half < 2; ++half)
      stmatrix_transposed(values_of(record, half), pack_fragments<Bf16>(out[2 * half], out[2 * half + 1]));
    wgmma_wait<0>();
    fence_operands(state_);
  }

  const DeltaProblem& problem_;
  const DeltaSequence& s_;
  const int head_;
  Fragment state_[kFrags];
};

/// Eight threads take a token, and each two chunks of it.
template <class T>
class OutputWriter {
 public:
  TENON_DEVICE OutputWriter(const DeltaProblem& problem, const DeltaSequence& s, int head)
      : problem_(problem), s_(s), head_(head) {}

  /// For a sequence that is padding.
  TENON_DEVICE void write_zeros() const {
    for (int t = own_token(); t < s_.length; t += kChunkTokens) write(t, {Pack{}, Pack{}});
  }

  /// refill(chunk, stage) starts to load a chunk.
  template <class Refill>
  TENON_DEVICE void run(ScanSmem& smem, Refill refill) const {
    const ops::RowGate& norm = problem_.norm;
    Floats weights[2] = {{1, 1, 1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1, 1, 1}};
    TENON_UNROLL
    for (int i = 0; i < 2 && norm.weight.data != nullptr; ++i)
      weights[i] = load_floats(norm.weight.dtype, norm.weight.data, 8 * column(i), 8, true);
    Pair gates = read_gates(own_token());
    PipelineState<kStages> stage;
    TENON_NO_UNROLL
    for (int chunk = 0; chunk * kChunkTokens < s_.length; ++chunk, stage.advance()) {
      const int t = chunk * kChunkTokens + own_token();
      const Pair next_gates = read_gates(t + kChunkTokens);
      smem.scanned[stage].wait(stage.phase);
      Floats x[2];
      TENON_UNROLL
      for (int i = 0; i < 2; ++i)
        x[i] = to_floats<Bf16>(smem.stages[stage].values.chunk(own_token(), column(i)));
      named_barrier_sync(kOutputRead, kWriters);
      if (thread_index() == kScanners) refill(chunk + kStages, stage);
      if (norm.normalises) {
        const float factor =
            rms_scale(group_sum(sum_of_squares(x[0], sum_of_squares(x[1])), 8), kDeltaSize, norm.eps);
        TENON_UNROLL
        for (int i = 0; i < 2; ++i) {
          const Floats z = to_floats<T>(gates.packs[i]);
          TENON_UNROLL
          for (int e = 0; e < 8; ++e) x[i].v[e] *= factor * weights[i].v[e] * gate_value(norm, z.v[e]);
        }
      }
      if (t < s_.length) write(t, {from_floats<T>(x[0]), from_floats<T>(x[1])});
      gates = next_gates;
    }
  }

 private:
  static constexpr int kOutputRead = 1;
  struct Pair {
    Pack packs[2];
  };

  static TENON_DEVICE int own_token() { return thread_index() % kWriters / 8; }
  static TENON_DEVICE int column(int i) { return 8 * i + thread_index() % 8; }  ///< In chunks

  TENON_DEVICE Pair read_gates(int t) const {
    const T* const row = problem_.norm.gate.row<T>(s_.first + t, head_);
    const int count = problem_.norm.normalises ? s_.length - t : 0;
    return {load(row + 8 * column(0), count, true), load(row + 8 * column(1), count, true)};
  }
  TENON_DEVICE void write(int t, const Pair& results) const {
    TENON_UNROLL
    for (int i = 0; i < 2; ++i)
      store(problem_.out.row<T>(s_.first + t, head_) + 8 * column(i), results.packs[i], 8, true);
  }

  const DeltaProblem& problem_;
  const DeltaSequence& s_;
  const int head_;
};

}  // namespace tenon::hopper::delta
