#pragma once

#include "ops/gate/problem.h"

namespace tenon::ops {

inline constexpr int kMaxDeltaSize = 128;  ///< Of K and V
inline constexpr int kHistory = 3;         ///< The past inputs that the convolution reads
inline constexpr int kDeltaChunk = 32;     ///< Tokens. A checkpoint lies between two chunks.
inline constexpr float kL2Eps = 1e-6F;

/// One sequence of the batch, clamped to the tensors. A slot of -1 is none.
struct DeltaSequence {
  int index = 0, first = 0, length = 0;
  int slot = -1, conv_slot = -1;  ///< Where its states are. Padding has no slot.
  int history = 0;                ///< Its first entry of the convolution's state
  int resumes = 0;                ///< Or else both states are zeros
  int checkpoint = 0, checkpoint_slot = -1;
};

/// One of q, k and v. Its elements are channels of the convolution, from `first_channel` on.
struct DeltaInput {
  Rows rows;
  int size = 0, first_channel = 0;

  TENON_INLINE int channel(int head, int column) const { return first_channel + head * size + column; }
};

/// A number for each token and value head, or with `by_column` for each of its K columns.
struct DeltaGate {
  Rows rows;
  DType dtype = DType::Other;
  bool by_column = false;

  TENON_INLINE int64_t offset(int token, int head, int column) const {
    return rows.offset(token, head) + (by_column ? column : 0);
  }
};

struct ConvState {
  std::uint16_t* data = nullptr;
  int64_t slot_stride = 0, entry_stride = 0, channel_stride = 0;

  TENON_INLINE std::uint16_t* at(int slot, int entry, int channel) const {
    return data + (slot * slot_stride + entry * entry_stride + channel * channel_stride);
  }
};

struct DeltaProblem {
  DType dtype = DType::Other, state_dtype = DType::Other;
  int tokens = 0, batch = 0, key_heads = 0, heads = 0;
  Divisor group;  ///< Value heads for each key head
  DeltaInput q, k, v;
  DeltaGate a, b;
  Rows out;
  Rows state;  ///< By slot and head
  int64_t state_row_stride = 0;
  int slot_count = 0;

  FloatArray conv_weight, a_log, dt_bias;
  ConvState conv;
  RowGate norm;
  float scale = 1, beta_scale = 1, lower_bound = 0;
  bool l2_norm = false, sigmoid_beta = false;

  const int *slots = nullptr, *cu_seqlens = nullptr, *accepted = nullptr;
  const int *checkpoint_offsets = nullptr, *checkpoint_slots = nullptr;
  const std::uint8_t* has_state = nullptr;
  int64_t slots_stride = 0;
  int drafts = 0;  ///< The columns of slots, or 0 if it has one for each sequence
  int each = 0;    ///< The tokens of every sequence, without cu_seqlens
  int min_length = 1, max_length = kMaxLength;  ///< Any other sequence has no tokens for this launch.

  TENON_INLINE int live_slot(int slot) const { return slot > 0 && slot < slot_count ? slot : -1; }
  TENON_INLINE int slot_at(int sequence, int column) const {
    return slots != nullptr ? live_slot(slots[sequence * slots_stride + column]) : sequence;
  }
  TENON_INLINE int first_token(int sequence) const {
    return cu_seqlens != nullptr ? clamped(cu_seqlens[sequence], 0, tokens) : sequence * each;
  }

  TENON_INLINE DeltaSequence sequence(int index) const {
    DeltaSequence s{index, first_token(index)};
    s.length = clamped(cu_seqlens != nullptr ? first_token(index + 1) - s.first : each, 0,
                       drafts > 0 ? drafts : kMaxLength);
    if (s.length < min_length || s.length > max_length) s.length = 0;
    s.history = accepted != nullptr ? clamped(accepted[index], 1, drafts) - 1 : 0;
    s.conv_slot = slot_at(index, 0);
    s.slot = s.conv_slot < 0 || s.history == 0 ? s.conv_slot : slot_at(index, s.history);
    s.resumes = has_state != nullptr ? has_state[index] : 1;
    if (checkpoint_offsets != nullptr) {
      s.checkpoint = checkpoint_offsets[index];
      if (s.checkpoint > 0 && s.checkpoint <= s.length && s.checkpoint % kDeltaChunk == 0)
        s.checkpoint_slot = live_slot(checkpoint_slots[index]);
    }
    return s;
  }

  /// Where the state goes after `done` tokens: as the sequence's own (0), or as its checkpoint (1).
  TENON_INLINE int target(const DeltaSequence& s, int done, int which) const {
    if (which == 1) return done == s.checkpoint ? s.checkpoint_slot : -1;
    return drafts > 0 ? slot_at(s.index, done - 1) : done == s.length ? s.slot : -1;
  }

  TENON_INLINE int64_t state_offset(int slot, int head, int row) const {
    return state.offset(slot, head) + row * state_row_stride;
  }
  TENON_INLINE int bias_index(int head, int column) const {
    return a.by_column ? head * k.size + column : head;
  }

  /// Where a channel's input is at a token of the sequence, from -kHistory on. Unless the sequence resumes,
  /// those before it are zeros instead.
  TENON_INLINE const std::uint16_t* input(const DeltaSequence& s, const DeltaInput& x, int head, int column,
                                          int token) const {
    return token >= 0 ? x.rows.row<std::uint16_t>(s.first + token, head) + column
                      : conv.at(s.conv_slot, s.history + kHistory + token, x.channel(head, column));
  }

  /// Leaves a channel's last inputs in the convolution's state, once nothing else will read the old ones.
  /// Drafts leave all that a later step could start from. An entry only moves down.
  TENON_INLINE void keep_history(const DeltaSequence& s, const DeltaInput& x, int head, int column) const {
    const auto keep_three = [&](int slot, int token) {
      std::uint16_t bits[kHistory];
      for (int j = 0; j < kHistory; ++j)
        bits[j] = token + j >= 0 || s.resumes != 0 ? *input(s, x, head, column, token + j) : 0;
      for (int j = 0; j < kHistory; ++j) *conv.at(slot, j, x.channel(head, column)) = bits[j];
    };
    if (s.checkpoint_slot >= 0) keep_three(s.checkpoint_slot, s.checkpoint - kHistory);
    keep_three(s.conv_slot, (drafts > 0 ? 1 : s.length) - kHistory);
    for (int token = 1; drafts > 0 && token < s.length; ++token)
      *conv.at(s.conv_slot, kHistory - 1 + token, x.channel(head, column)) =
          *input(s, x, head, column, token);
  }

  /// The most tokens that one sequence has, if none is empty.
  int longest() const { return drafts > 0 ? drafts : cu_seqlens != nullptr ? tokens - batch + 1 : each; }
  /// Whether the rows of the state can be read eight elements at a time.
  bool state_aligned() const {
    return k.size % 8 == 0 && state_row_stride % 8 == 0 && state.aligned(size_of(state_dtype));
  }
};

}  // namespace tenon::ops
