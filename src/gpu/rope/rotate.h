// The rotation of a head that is spread over neighbouring lanes, eight elements each. kAligned says that the
// tables' rows, and both halves of the rotated range, start on multiples of eight elements.
#pragma once

#include "core/half_range.h"
#include "gpu/common/elements.h"
#include "ops/rope/problem.h"

namespace tenon::gpu {

using ops::RopeProblem;

/// What a head of T is held in between steps. fp16 is too short of range for that.
template <class T>
using Held = std::conditional_t<std::is_same_v<T, F16>, float, T>;

/// The end of a step: rounds to T's precision.
template <class T>
TENON_DEVICE Raw<Held<T>> held(Floats x) {
  if constexpr (std::is_same_v<T, F16>) {
    TENON_UNROLL
    for (float& value : x.v) value = ops::to_half_precision(value);
  }
  return from_floats<Held<T>>(x);
}

template <class To, class From>
TENON_DEVICE Raw<To> converted(const Raw<From>& raw) {
  if constexpr (std::is_same_v<To, From>) {
    return raw;
  } else {
    return from_floats<To>(to_floats<From>(raw));
  }
}

/// Where an element stands in the rotation; `index` counts from the first rotated element.
struct RotaryPair {
  bool rotated, second;
  int number, partner, column;  ///< Of the pair; the other element; the table's entry

  TENON_DEVICE RotaryPair(const RopeProblem& problem, int index)
      : rotated(index >= 0 && index < problem.rotary_width) {
    const int half = problem.rotary_width / 2;
    second = problem.neox ? index >= half : index % 2 != 0;
    const int distance = problem.neox ? half : 1;
    const int first = second ? index - distance : index;
    partner = problem.rotary_begin + (!rotated ? index : second ? first : index + distance);
    number = problem.neox ? first : index / 2;
    column = problem.entry_per_element ? index : number;
  }
};

struct Angles {
  Floats cos, sin;
};

/// The table entries of elements d..d+7. `row` is the token's, unless it has one for each axis.
template <class T, bool kAligned>
TENON_DEVICE Angles load_angles(const RopeProblem& problem, int token, int64_t row, int d) {
  Angles angles{};
  if constexpr (kAligned) {
    const RotaryPair pair(problem, d - problem.rotary_begin);
    const int start = pair.column & ~7;
    const auto read = [&]<class Entry>(Entry /*tag*/) {
      const Raw<Entry> cos = load(problem.cos.row<Entry>(row) + start, pair.rotated ? 8 : 0, true);
      const Raw<Entry> sin = load(problem.sin.row<Entry>(row) + start, pair.rotated ? 8 : 0, true);
      return Angles{to_floats<Entry>(cos), to_floats<Entry>(sin)};
    };
    const Angles loaded = problem.table_dtype == DType::F32 ? read(float{}) : read(T{});
    if (problem.neox || problem.entry_per_element) return loaded;
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {
      angles.cos.v[e] = select(pair.column == start, loaded.cos.v[e / 2], loaded.cos.v[4 + e / 2]);
      angles.sin.v[e] = select(pair.column == start, loaded.sin.v[e / 2], loaded.sin.v[4 + e / 2]);
    }
  } else {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {
      const RotaryPair pair(problem, d + e - problem.rotary_begin);
      if (!pair.rotated) continue;
      if (problem.axes != nullptr) row = problem.table_row(token, pair.number);
      angles.cos.v[e] = load_as(problem.table_dtype, problem.cos.data, problem.cos.offset(row) + pair.column);
      angles.sin.v[e] = load_as(problem.table_dtype, problem.sin.data, problem.sin.offset(row) + pair.column);
    }
  }
  return angles;
}

/// A token's indices, all asked for before any is waited for.
struct TokenIndices {
  int slot;
  int64_t table_row;

  TENON_DEVICE TokenIndices(const RopeProblem& problem, int token) {
    const int64_t given = token < problem.slot_count ? problem.slots[token] : -1;
    const int64_t position = problem.positions != nullptr ? problem.positions[token] : 0;
    const int64_t offset = problem.offsets != nullptr ? problem.offsets[token] : 0;
    slot = problem.checked_slot(given);
    table_row = problem.clamped_row(position, offset);
  }
};

/// `raw` holds elements d..d+7, and pack_of(i) gives the head's elements 8i..8i+7.
template <class T, bool kAligned, class PackOf>
TENON_DEVICE Raw<Held<T>> rotate(const Raw<Held<T>>& raw, const Angles& angles, const RopeProblem& problem,
                                 int d, PackOf pack_of) {
  Floats x = to_floats<Held<T>>(raw);
  Floats partners;
  if constexpr (kAligned) {
    const Floats other =
        to_floats<Held<T>>(pack_of(RotaryPair(problem, d - problem.rotary_begin).partner / 8));
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) partners.v[e] = select(problem.neox, other.v[e], other.v[e ^ 1]);
  } else {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {
      const int partner = RotaryPair(problem, d + e - problem.rotary_begin).partner;
      const Floats other = to_floats<Held<T>>(pack_of(partner / 8));
      partners.v[e] = other.v[0];
      TENON_UNROLL
      for (int i = 1; i < 8; ++i) partners.v[e] = i == partner % 8 ? other.v[i] : partners.v[e];
    }
  }
  const RotaryPair first(problem, d - problem.rotary_begin);
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) {
    const RotaryPair pair = kAligned ? first : RotaryPair(problem, d + e - problem.rotary_begin);
    const float sin =
        (kAligned && !problem.neox ? e % 2 != 0 : pair.second) ? angles.sin.v[e] : -angles.sin.v[e];
    if (pair.rotated) x.v[e] = fmaf(x.v[e], angles.cos.v[e], sin * partners.v[e]);
  }
  return held<T>(x);
}

/// For a head within one wave.
template <class T, bool kAligned>
TENON_DEVICE Raw<Held<T>> rotate(const Raw<Held<T>>& raw, const Angles& angles, const RopeProblem& problem,
                                 int d) {
  const int leader = lane() - d / 8;
  return rotate<T, kAligned>(raw, angles, problem, d, [&](int pack) { return shuffle(raw, leader + pack); });
}

inline bool has_aligned_rotation(const RopeProblem& problem) {
  const int entry_bytes = size_of(problem.table_dtype);
  return problem.rotary_width == 0 || (problem.rotary_width % 16 == 0 && problem.cos.aligned(entry_bytes) &&
                                       problem.sin.aligned(entry_bytes));
}

}  // namespace tenon::gpu
