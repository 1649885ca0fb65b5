// A thread's part of a state in the recurrent delta rule. Eight lanes share a row.
#pragma once

#include "gpu/delta/inputs.h"

namespace tenon::gpu::delta_recurrent {

inline constexpr int kThreads = 2 * kDeltaSize, kRowLanes = 8;
inline constexpr int kRows = kDeltaSize * kRowLanes / kThreads, kFours = kDeltaSize / kRowLanes / 4;

TENON_DEVICE int own_row(int i) { return i * (kThreads / kRowLanes) + thread_index() % kThreads / kRowLanes; }
TENON_DEVICE int own_column(int four) { return 4 * (four * kRowLanes + thread_index() % kRowLanes); }

/// Where it lies in one slot.
template <class Stored>
struct StatePlace {
  using Raw4 = Words<sizeof(Stored)>;

  const DeltaProblem& problem;
  int slot, head;
  bool aligned;

  TENON_DEVICE Stored* at(int i, int four) const {
    return static_cast<Stored*>(problem.state.data) + problem.state_offset(slot, head, own_row(i)) +
           own_column(four);
  }
  TENON_DEVICE int count(int i, int four) const {
    return own_row(i) < problem.v.size ? smaller(problem.k.size - own_column(four), 4) : 0;
  }
  static TENON_DEVICE Raw4 first_four(const Raw<Stored>& eight) {
    Raw4 four;
    TENON_UNROLL
    for (int w = 0; w < int{sizeof(Stored)}; ++w) four.word[w] = eight.word[w];
    return four;
  }
};

/// As it is loaded. Past the last row and column are zeros.
template <class Stored>
struct LoadedRows {
  using Place = StatePlace<Stored>;
  Place::Raw4 fours[kRows][kFours] = {};

  // Not a function that returns one: clang 21 for AMD miscompiles a lambda that captures the result.
  TENON_DEVICE LoadedRows(const Place& place, bool resumes) {
    if (!resumes) return;
    TENON_UNROLL
    for (int n = 0; n < kRows * kFours; ++n) {
      const int i = n / kFours, f = n % kFours;
      if (place.count(i, f) <= 0) continue;
      fours[i][f] = place.aligned ? *reinterpret_cast<const Place::Raw4*>(place.at(i, f))
                                  : Place::first_four(gather(place.at(i, f), place.count(i, f)));
    }
  }
};

/// In fp32.
template <class Stored>
struct StateRows {
  using Place = StatePlace<Stored>;
  Four values[kRows][kFours];

  TENON_DEVICE explicit StateRows(const LoadedRows<Stored>& loaded) {
    TENON_UNROLL
    for (int n = 0; n < kRows * kFours; ++n) {
      Raw<Stored> raw{};
      TENON_UNROLL
      for (int w = 0; w < int{sizeof(Stored)}; ++w)
        raw.word[w] = loaded.fours[n / kFours][n % kFours].word[w];
      const Floats wide = to_floats<Stored>(raw);
      values[n / kFours][n % kFours] = {wide.v[0], wide.v[1], wide.v[2], wide.v[3]};
    }
  }

  TENON_DEVICE void store(const Place& place) const {
    TENON_UNROLL
    for (int n = 0; n < kRows * kFours; ++n) {
      const int i = n / kFours, f = n % kFours;
      const Four& four = values[i][f];
      const Raw<Stored> raw = from_floats<Stored>({four.v[0], four.v[1], four.v[2], four.v[3]});
      if (!place.aligned) {
        scatter(place.at(i, f), raw, place.count(i, f));
      } else if (place.count(i, f) > 0) {
        // As one integer: where the counts are constants, nvcc stores a struct's words one by one.
        using Whole = std::conditional_t<sizeof(Stored) == 4, __uint128_t, std::uint64_t>;
        *reinterpret_cast<Whole*>(place.at(i, f)) = __builtin_bit_cast(Whole, Place::first_four(raw));
      }
    }
  }
};

}  // namespace tenon::gpu::delta_recurrent
