// Keys and values, read from any cache layout straight into matrix operands.
//
// A panel is 32 keys by kPanelDims elements of the head, which is eight loads for each lane. The rows of the
// key operands are dealt so that a lane's scores belong to the keys 8 * quad ... 8 * quad + 7, in order:
// packed, they are its share of the weights' operand.
#pragma once

#include "gpu/attention/softmax.h"

namespace tenon::gpu {

inline constexpr int kPanelKeys = 32;
inline constexpr int kPanelDims = 8 * kLaneRows;
inline constexpr int kKeyTiles = kPanelKeys / kLaneRows;  ///< Tiles of scores for a panel's keys
inline constexpr int kPanelSteps = kPanelDims / 32;       ///< Products along the head in a key panel

enum class Access : std::uint8_t {
  Rows,     ///< K and V are aligned runs of 8 elements of a head.
  Tokens,   ///< K is as above, and V is aligned runs of 8 tokens.
  Anything  ///< One load for each element.
};

/// The key of a lane's score in a run of panels, counted from the run's first key + 8 * quad.
struct PanelKeyOffset {
  TENON_DEVICE int operator()(int tile, int column) const {
    return tile / kKeyTiles * kPanelKeys + tile % kKeyTiles * kLaneColumns + column;
  }
};

/// Lane l gets the place of key first_key + l % 32. A key outside `live`, which is not empty, stands in for
/// its nearest live one: it will be masked, and no unused slot or table entry is ever read.
TENON_DEVICE ops::KeyPlace locate(const AttentionProblem& p, const Sequence& s, int first_key,
                                  KeyRange live) {
  return p.place(s, clamped(first_key + lane() % kPanelKeys, live.begin, live.end - 1));
}

/// Element i of a, below element j of b, as T.
template <class T, class Stored>
TENON_DEVICE uint32_t join(const Raw<Stored>& a, int i, const Raw<Stored>& b, int j) {
  if constexpr (std::is_same_v<Stored, Fp8>) {
    return widen_fp8<T>(a.word[i / 4], i % 4, b.word[j / 4], j % 4);
  } else {
    return join_halves(a.word[i / 2], i % 2, b.word[j / 2], j % 2);
  }
}

template <class T, class Stored>
TENON_DEVICE Pack widen(const Raw<Stored>& raw) {
  if constexpr (std::is_same_v<Stored, T>) {
    return raw;
  } else {
    return {join<T, Stored>(raw, 0, raw, 1), join<T, Stored>(raw, 2, raw, 3), join<T, Stored>(raw, 4, raw, 5),
            join<T, Stored>(raw, 6, raw, 7)};
  }
}

/// kPanels panels side by side along the head. Elements past the head's end are zero.
template <class T, class Stored, Access kAccess, int kPanels>
struct Panels {
  static constexpr int kOperands = 8 * kPanels;
  Raw<Stored> raw[kOperands];

  /// Operand step * kKeyTiles + tile is for the scores `tile` and the elements first_dim + 32 * step onward.
  TENON_DEVICE void load_keys(const ops::CacheSide& k, int head, ops::KeyPlace place, int first_dim) {
    const int64_t own = k.offset(place.block, head, place.token);
    TENON_UNROLL
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const int key = lane_row() / kLaneColumns * 8 + tile * kLaneColumns + lane_row() % kLaneColumns;
      const Stored* row = static_cast<const Stored*>(k.data) + shuffle(own, key);
      TENON_UNROLL
      for (int step = 0; step < kPanels * kPanelSteps; ++step) {
        const int d = first_dim + 32 * step + 8 * lane_quad();
        const int64_t offset = kAccess == Access::Rows ? d : k.dim_offset(d);
        raw[step * kKeyTiles + tile] = stream(row + offset, k.head_size - d, kAccess != Access::Anything);
      }
    }
  }

  TENON_DEVICE Pack key_operand(int index) const { return widen<T, Stored>(raw[index]); }

  /// Row `row` of value operand `index` is this element of the head, counted from first_dim.
  static TENON_DEVICE int value_dim(int index, int row) {
    return kAccess == Access::Tokens ? index * kLaneRows + row : index / 8 * kPanelDims + 8 * row + index % 8;
  }

  TENON_DEVICE void load_values(const ops::CacheSide& v, int head, ops::KeyPlace place, int first_dim) {
    const auto* data = static_cast<const Stored*>(v.data);
    if constexpr (kAccess == Access::Tokens) {
      const Stored* run = data + shuffle(v.offset(place.block, head, place.token & ~7), 8 * lane_quad());
      TENON_UNROLL
      for (int index = 0; index < kOperands; ++index) {
        const int d = first_dim + value_dim(index, lane_row());
        raw[index] = stream(run + d * v.dim_stride, v.head_size - d, true);
      }
    } else {
      const int64_t own = v.offset(place.block, head, place.token);
      TENON_UNROLL
      for (int key = 0; key < 8; ++key) {
        const Stored* row = data + shuffle(own, 8 * lane_quad() + key);
        TENON_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          const int d = first_dim + value_dim(8 * panel, lane_row());
          raw[8 * panel + key] = kAccess == Access::Rows
                                     ? stream(row + d, v.head_size - d, true)
                                     : gather(row + d * v.dim_stride, v.head_size - d, v.dim_stride);
        }
      }
    }
  }

  /// `live` is from `live_keys`: a run of tokens may reach into unused slots, and 0 * NaN is not 0.
  TENON_DEVICE Pack value_operand(int index, const Pack& live = {}) const {
    Pack operand;
    if constexpr (kAccess == Access::Tokens) {
      operand = widen<T, Stored>(raw[index]);
      TENON_UNROLL
      for (int w = 0; w < 4; ++w) operand.word[w] &= live.word[w];
    } else {  // An 8 x 8 transpose within the lane's registers.
      const int first = index / 8 * 8;
      TENON_UNROLL
      for (int w = 0; w < 4; ++w) {
        operand.word[w] = join<T, Stored>(raw[first + 2 * w], index % 8, raw[first + 2 * w + 1], index % 8);
      }
    }
    return operand;
  }
};

/// All ones in the places of this lane's keys that lie in `live`.
TENON_DEVICE Pack live_keys(int first_key, KeyRange live) {
  Pack bits{};
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) {
    const int key = first_key + 8 * lane_quad() + e;
    if (key >= live.begin && key < live.end) bits.word[e / 2] |= 0xffffU << (e % 2 * 16);
  }
  return bits;
}

/// Packs the weights of the 32 keys in kKeyTiles tiles into an operand.
template <class T>
TENON_DEVICE void pack_weights(const Tile* weights, Pack (&operand)[kRowsPerLane]) {
  TENON_UNROLL
  for (int i = 0; i < kRowsPerLane; ++i) {
    TENON_UNROLL
    for (int e = 0; e < 8; e += 2) {
      const float* pair = &weights[e / kLaneColumns].v[i][e % kLaneColumns];
      operand[i].word[e / 2] = pack_pair<T>(pair[0], pair[1]);
    }
  }
}

}  // namespace tenon::gpu
