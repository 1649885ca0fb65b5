// The gated delta rule at decode, where the time is that of reading and writing the state once. It takes any
// call, token by token and in fp32, with the convolution, the gates and both norms in the same launch.
//
//   S = S diag(exp g);   u = beta (v - S k);   out = S q + (k . q) u;   S += u k^T
//
// A block owns a value head of a sequence, and keeps its state [V, K] in registers. Eight lanes share a row
// (state_rows.h), so both products with S need only shuffles. A thread of the block's first half prepares a
// channel of q and one of v, and one of the second half a channel of k and its decay; they meet in smem. The
// first blocks prefetch their states to L2 before the grid dependency wait.
//
// Value heads share the channels of q and k, so the last of them to have read their history moves it on.
#include "core/kernel.h"
#include "gpu/delta/state_rows.h"

namespace tenon::gpu::delta_recurrent {
namespace {

constexpr int kWaves = kThreads / kWave;

struct Smem {
  alignas(16) float q[kDeltaSize], k[kDeltaSize], decay[kDeltaSize], v[kDeltaSize], out[kDeltaSize];
  float squares[kWaves];
  int arrivals;
};

TENON_DEVICE bool has_q() { return thread_index() < kDeltaSize; }
TENON_DEVICE DeltaInput q_or_k(const DeltaProblem& problem) {
  return has_q() ? DeltaInput(problem.q) : DeltaInput(problem.k);
}

/// A thread's share of a token, as it is loaded.
class TokenInputs {
 public:
  TENON_DEVICE TokenInputs(const DeltaProblem& problem, const DeltaSequence& s, int head, int t)
      : shared_(problem, s, q_or_k(problem), problem.group.divide(head), column(), t) {
    if (has_q()) {
      v_ = {problem, s, problem.v, head, column(), t};
    } else {
      decay_ = {problem, s, head, column(), t};
    }
  }

  TENON_DEVICE void publish(const DeltaProblem& problem, Smem& smem) const {
    float first[1], second[1];
    shared_.values(problem, first);
    has_q() ? v_.values(problem, second) : decay_.values(problem, second);
    (has_q() ? smem.q : smem.k)[column()] = first[0];
    (has_q() ? smem.v : smem.decay)[column()] = second[0];
  }

  static TENON_DEVICE int column() { return thread_index() % kDeltaSize; }

 private:
  Channel<1> shared_, v_{};
  ColumnDecay<1> decay_{};
};

/// Takes the state past one token, and leaves its output in smem, with each wave's sum of squares.
template <class Stored>
TENON_DEVICE void recur(const DeltaProblem& problem, StateRows<Stored>& state, Smem& smem, float beta) {
  const auto four_of = [](const float* vector, int f) {
    return *reinterpret_cast<const Four*>(vector + own_column(f));
  };
  float qq = 0, kk = 0, qk = 0, with_q[kRows] = {}, with_k[kRows] = {};
  TENON_UNROLL
  for (int f = 0; f < kFours; ++f) {
    const Four q = four_of(smem.q, f), k = four_of(smem.k, f), decay = four_of(smem.decay, f);
    TENON_UNROLL
    for (int e = 0; e < 4; ++e) {
      qq += q.v[e] * q.v[e];
      kk += k.v[e] * k.v[e];
      qk += q.v[e] * k.v[e];
      TENON_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const float s = state.values[i][f].v[e] *= decay.v[e];
        with_q[i] += s * q.v[e];
        with_k[i] += s * k.v[e];
      }
    }
  }
  const float q_scale = problem.scale * l2_scale(problem, group_sum(qq, kRowLanes));
  const float k_scale = l2_scale(problem, group_sum(kk, kRowLanes));
  qk = group_sum(qk, kRowLanes);

  float u[kRows], squares = 0;  // u takes k's scale.
  TENON_UNROLL
  for (int i = 0; i < kRows; ++i) {
    u[i] = k_scale * beta * (smem.v[own_row(i)] - k_scale * group_sum(with_k[i], kRowLanes));
    const float out = q_scale * (group_sum(with_q[i], kRowLanes) + qk * u[i]);
    if (own_column(0) == 0) smem.out[own_row(i)] = out;
    squares += own_column(0) == 0 ? out * out : 0;
  }
  squares = group_sum(squares);
  if (lane() == 0) smem.squares[wave_index()] = squares;
  TENON_UNROLL
  for (int f = 0; f < kFours; ++f) {
    const Four k = four_of(smem.k, f);
    TENON_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) state.values[i / 4][f].v[i % 4] += u[i / 4] * k.v[i % 4];
  }
}

/// All that the previous kernel cannot have written.
template <class Stored>
TENON_DEVICE void prefetch_states(const DeltaProblem& problem, const DeltaSequence& s, int head) {
  if (s.slot < 0 || s.length == 0) return;
  constexpr int kLine = 128 / sizeof(Stored);
  const int row = thread_index() / 2, column = TokenInputs::column();
  for (int d = thread_index() % 2 * kLine; d < problem.k.size && row < problem.v.size; d += 2 * kLine)
    prefetch(static_cast<const Stored*>(problem.state.data) + problem.state_offset(s.slot, head, row) + d);
  const auto channel = [&](const DeltaInput& x, int own_head) {
    if (problem.conv.data == nullptr || column >= x.size || column % 8 != 0) return;
    prefetch(static_cast<const char*>(problem.conv_weight.data) +
             4 * x.channel(own_head, column) * (problem.conv_weight.dtype == DType::F32 ? 4 : 2));
    TENON_UNROLL
    for (int token = -kHistory; token < 0; ++token) prefetch(problem.input(s, x, own_head, column, token));
  };
  channel(q_or_k(problem), problem.group.divide(head));
  if (has_q()) channel(problem.v, head);
}

struct Schedule {
  int first_sequence, early_blocks;
  ops::Divisor heads;
  bool aligned;
  int* counters;  ///< One for each sequence and key head, if value heads share a convolution
};

/// The threads of a block's first half, each with a column of the output.
class Writer {
 public:
  TENON_DEVICE Writer(const DeltaProblem& problem, int head) : problem_(problem), head_(head) {
    fetch(weight_, problem.norm.weight, thread_index(), 0,
          live() && problem.norm.weight.data != nullptr ? 1 : 0);
  }
  TENON_DEVICE uint32_t fetch_gate(int token) const {
    return live() && problem_.norm.normalises
               ? problem_.norm.gate.row<std::uint16_t>(token, head_)[thread_index()]
               : 0;
  }
  TENON_DEVICE void write(int token, float value) const {
    if (live()) store_as(problem_.dtype, problem_.out.row<F16>(token, head_), thread_index(), value);
  }
  TENON_DEVICE float result(const Smem& smem, uint32_t gate) const {
    const float out = smem.out[thread_index() % kDeltaSize];
    if (!problem_.norm.normalises) return out;
    float squares = 0;
    TENON_UNROLL
    for (const float part : smem.squares) squares += part;
    const ops::FloatArray& array = problem_.norm.weight;
    const float weight = array.data != nullptr ? from_bits(array.dtype, weight_[0]) : 1;
    return out * rms_scale(squares, problem_.v.size, problem_.norm.eps) * weight *
           gate_value(problem_.norm, from_bits(problem_.dtype, gate));
  }

 private:
  TENON_DEVICE bool live() const { return thread_index() < problem_.v.size; }

  const DeltaProblem& problem_;
  const int head_;
  uint32_t weight_[1];
};

/// One token for each sequence, and whole heads whose states are contiguous.
bool is_decode(const DeltaProblem& problem) {
  return problem.each == 1 && problem.drafts == 0 && problem.k.size == kDeltaSize &&
         problem.v.size == kDeltaSize && problem.state_row_stride == kDeltaSize && problem.state_aligned();
}

/// Lets the compiler know that `is_decode`, which spares a third of the instructions, and leaves an SM the
/// registers for two blocks. One token reaches no checkpoint.
TENON_DEVICE DeltaProblem as_decode(DeltaProblem problem) {
  problem.each = problem.min_length = problem.max_length = 1;
  problem.drafts = 0;
  problem.cu_seqlens = problem.accepted = problem.checkpoint_offsets = nullptr;
  problem.state_row_stride = problem.q.size = problem.k.size = problem.v.size = kDeltaSize;
  return problem;
}

/// A block spends only part of its time loading. So that memory stays busy, one of its threads prefetches the
/// state of a block that will start while this one runs.
template <class Stored>
TENON_DEVICE void prefetch_successor(const DeltaProblem& problem, const Schedule& schedule) {
  const int successor = block_number() + schedule.early_blocks / 2,
            sequence = schedule.heads.divide(successor);
  if (schedule.early_blocks == 0 || successor >= static_cast<int>(gridDim.x)) return;
  if (const int slot = problem.slot_at(schedule.first_sequence + sequence, 0); slot >= 0)
    prefetch_range(problem.state.row<Stored>(slot, successor - sequence * problem.heads),
                   kDeltaSize * kDeltaSize * sizeof(Stored));
}

template <class Stored, bool kDecode>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kDecode ? 2 : 1)
    delta_recurrent_kernel(const DeltaProblem given, const Schedule schedule) {
  const DeltaProblem problem = kDecode ? as_decode(given) : given;
  __shared__ Smem smem;
  const int own_sequence = schedule.heads.divide(block_number()),
            index = schedule.first_sequence + own_sequence;
  const int head = block_number() - own_sequence * problem.heads, key_head = problem.group.divide(head);
  if (block_number() < schedule.early_blocks) prefetch_states<Stored>(problem, problem.sequence(index), head);
  grid_dependency_wait();

  const DeltaSequence s = problem.sequence(index);
  const bool aligned = kDecode || schedule.aligned;
  if (s.length == 0) return;
  const Writer writer(problem, head);
  if (s.slot < 0) {
    for (int t = 0; t < s.length; ++t) writer.write(s.first + t, 0);
    return;
  }
  const auto place = [&](int slot) { return StatePlace<Stored>{problem, slot, head, aligned}; };
  // Loads return in order, and these are needed first.
  const TokenInputs first(problem, s, head, 0);
  uint32_t beta = fetch_beta(problem, s.first, head), gate = writer.fetch_gate(s.first);
  const LoadedRows<Stored> loaded(place(s.slot), s.resumes != 0);
  if (kDecode && thread_index() == kThreads - 1) prefetch_successor<Stored>(problem, schedule);
  first.publish(problem, smem);

  StateRows<Stored> state(loaded);
  TENON_NO_UNROLL
  for (int t = 0; t < s.length; ++t) {
    if (t > 0) {
      beta = fetch_beta(problem, s.first + t, head);
      gate = writer.fetch_gate(s.first + t);
      TokenInputs(problem, s, head, t).publish(problem, smem);
    }
    __syncthreads();  // The token is prepared. After the last, the history has been read.
    const bool counts = t + 1 == s.length && thread_index() == 0 && schedule.counters != nullptr;
    const int arrivals = counts ? count_round(schedule.counters + own_sequence * problem.key_heads + key_head,
                                              problem.group.value)
                                : 0;
    recur(problem, state, smem, beta_of(problem, beta));
    TENON_NO_UNROLL
    for (int which = 0; which < 2; ++which) {
      if (const int slot = problem.target(s, t + 1, which); slot >= 0) state.store(place(slot));
    }
    if (counts) smem.arrivals = arrivals + 1;
    __syncthreads();  // The output is ready.
    writer.write(s.first + t, writer.result(smem, gate));
  }

  if (problem.conv.data == nullptr) return;
  const int column = TokenInputs::column();
  if (column < problem.k.size && (schedule.counters == nullptr || smem.arrivals == problem.group.value))
    problem.keep_history(s, q_or_k(problem), key_head, column);
  if (!has_q() && column < problem.v.size) problem.keep_history(s, problem.v, head, column);
}

bool shares_history(const DeltaProblem& problem) {
  return problem.conv.data != nullptr && problem.group.value > 1;
}

/// The sequences of one launch.
int slice_of(const DeltaProblem& problem) {
  return smaller(problem.batch,
                 shares_history(problem) ? kMaxCounters / problem.key_heads : INT32_MAX / problem.heads);
}

ops::Scratch scratch(const DeltaProblem& problem, const ops::Launch& /*launch*/) {
  return {0, shares_history(problem) ? slice_of(problem) * problem.key_heads : 0};
}

void launch_recurrent(const DeltaProblem& problem, const ops::Launch& launch) {
  with_float_type(problem.state_dtype, [&]<class Stored>(Stored /*tag*/) {
    for (int first = 0; first < problem.batch; first += slice_of(problem)) {
      launch_kernel(
          is_decode(problem) ? delta_recurrent_kernel<Stored, true> : delta_recurrent_kernel<Stored, false>,
          {smaller(slice_of(problem), problem.batch - first) * problem.heads, kThreads}, launch, problem,
          {first, launch.device->overlaps ? 2 * launch.device->sms : 0, ops::Divisor(problem.heads),
           problem.state_aligned(), shares_history(problem) ? launch.counters.data() : nullptr});
    }
  });
}

/// Only the device knows the lengths, so the unit of the delta rule's costs is one step of the longest
/// sequence here.
double cost(const DeltaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& /*config*/) {
  return problem.longest();
}

const ops::Entry<DeltaProblem> kEntry(
    {.name = "gpu.delta_recurrent", .cost = cost, .scratch = scratch, .launch = launch_recurrent});

}  // namespace
}  // namespace tenon::gpu::delta_recurrent
