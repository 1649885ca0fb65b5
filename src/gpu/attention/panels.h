// K and V, read from any cache layout straight into mma operands.
//
// A panel is 32 keys by kPanelDims elements of the head, which is eight loads for each lane. The rows of the
// key operands are permuted so that a lane's scores belong to the keys 8 * quad ... 8 * quad + 7, in order:
// packed, they are its share of P, the operand of PV.
#pragma once

#include "gpu/attention/query.h"

namespace tenon::gpu {

inline constexpr int kPanelKeys = 32;
inline constexpr int kPanelDims = 8 * kLaneRows;
inline constexpr int kKeyFrags = kPanelKeys / kLaneRows;  ///< Fragments of scores for a panel's keys
inline constexpr int kPanelSteps = kPanelDims / 32;       ///< mmas along the head in a key panel

enum class Access : std::uint8_t {
  Rows,     ///< K and V are aligned runs of 8 elements of a head.
  Tokens,   ///< K is as above, and V is aligned runs of 8 tokens.
  Anything  ///< One load for each element.
};

/// The key of a lane's score in a run of panels, counted from the run's first key + 8 * quad.
struct PanelKeyOffset {
  TENON_DEVICE int operator()(int frag, int column) const {
    return frag / kKeyFrags * kPanelKeys + frag % kKeyFrags * kLaneColumns + column;
  }
};

/// The key that a lane loads for a fragment of scores, counted from the panel's first.
TENON_DEVICE int panel_key(int frag) {
  return lane_row() / kLaneColumns * 8 + frag * kLaneColumns + lane_row() % kLaneColumns;
}

/// Lane l finds key first_key + l % 32, in two steps: this asks for the table's entry, and `place` waits for
/// it. A key outside `live`, which is not empty, stands in for its nearest live one: it will be masked, and
/// no unused slot or table entry is ever read.
struct PendingPlace {
  int key, entry;

  TENON_DEVICE PendingPlace(const AttentionProblem& problem, const Sequence& s, int first_key, KeyRange live)
      : key(clamped(first_key + lane() % kPanelKeys, live.begin, live.end - 1)),
        entry(problem.table_entry(s, key)) {}
  TENON_DEVICE ops::KeyPlace place(const AttentionProblem& problem, const Sequence& s) const {
    return problem.place(s, key, entry);
  }
};

/// The token scales of K and V, or 1, for the key that a lane has found.
TENON_DEVICE FloatPair load_token_scales(const ops::Cache& kv, int head, ops::KeyPlace place) {
  const auto scale = [&](const ops::CacheSide& side) {
    return side.token_scales ? *side.scale_at(place.block, head, place.token) : 1.0F;
  };
  return {scale(kv.k), scale(kv.v)};
}

/// Multiplies the scores of a panel's keys, the fragments from `first`. Lane l holds the factor of key l.
TENON_DEVICE void scale_keys(Fragment* first, float factor) {
  TENON_UNROLL
  for (int n = 0; n < kKeyFrags * kLaneColumns; ++n) {
    const float own = shuffle(factor, 8 * lane_quad() + n);
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) first[n / kLaneColumns].v[i][n % kLaneColumns] *= own;
  }
}

/// Element e of each of eight rows, as T: an 8 x 8 transpose within the lane's registers.
template <class Stored, class T = Operand<Stored>>
TENON_DEVICE Pack column_of(const Raw<Stored>* rows, int e) {
  Pack column;
  TENON_UNROLL
  for (int w = 0; w < 4; ++w) {
    const Raw<Stored>& a = rows[2 * w];
    const Raw<Stored>& b = rows[2 * w + 1];
    if constexpr (std::is_same_v<Stored, Fp8>) {
      column.word[w] = widen_pair<T>(zip_bytes(a.word[e / 4], b.word[e / 4], e / 2 % 2), e % 2);
    } else {
      column.word[w] = join_halves(a.word[e / 2], b.word[e / 2], e % 2);
    }
  }
  return column;
}

/// kPanels panels side by side along the head. Elements past the head's end are zero.
template <class Stored, Access kAccess, int kPanels>
class Panels {
 public:
  static constexpr int kOperands = 8 * kPanels;

  /// Operand step * kKeyFrags + frag is for the scores `frag` and the elements first_dim + 32 * step onward.
  TENON_DEVICE void load_keys(const ops::CacheSide& k, int head, ops::KeyPlace place, int first_dim) {
    const Stored* own = static_cast<const Stored*>(k.data) + k.offset(place.block, head, place.token);
    const int d = first_dim + 8 * lane_quad();
    const int64_t start = kAccess == Access::Rows ? d : k.dim_offset(d);
    const int64_t step_stride = kAccess == Access::Rows ? 32 : k.dim_offset(32);
    const Stored* rows[kKeyFrags];
    TENON_UNROLL
    for (int frag = 0; frag < kKeyFrags; ++frag) rows[frag] = shuffle(own, panel_key(frag)) + start;
    fill(k.head_size - first_dim, [&](int index, int dims) {
      const int step = index / kKeyFrags;
      return stream(rows[index % kKeyFrags] + step * step_stride, dims - 32 * step - 8 * lane_quad(),
                    kAccess != Access::Anything);
    });
  }

  TENON_DEVICE Pack key_operand(int index) const { return widen(raw_[index]); }

  /// Row `row` of value operand `index` is this element of the head, counted from first_dim.
  static TENON_DEVICE int value_dim(int index, int row) {
    return kAccess == Access::Tokens ? index * kLaneRows + row : index / 8 * kPanelDims + 8 * row + index % 8;
  }

  TENON_DEVICE void load_values(const ops::CacheSide& v, int head, ops::KeyPlace place, int first_dim) {
    constexpr bool kRuns = kAccess == Access::Tokens;
    const int64_t stride = kAccess == Access::Rows ? 1 : v.dim_stride;
    const Stored* own = static_cast<const Stored*>(v.data) +
                        v.offset(place.block, head, kRuns ? place.token & ~7 : place.token);
    const int d = value_dim(0, lane_row());
    const Stored* rows[kRuns ? 1 : 8];
    TENON_UNROLL
    for (int key = 0; key < (kRuns ? 1 : 8); ++key)
      rows[key] = shuffle(own, 8 * lane_quad() + key) + (first_dim + d) * stride;
    fill(v.head_size - first_dim, [&](int index, int dims) {
      const int ahead = value_dim(kRuns ? index : index / 8 * 8, 0);
      const Stored* source = rows[kRuns ? 0 : index % 8] + ahead * stride;
      if constexpr (kAccess == Access::Anything) return gather(source, dims - ahead - d, stride);
      return stream(source, dims - ahead - d, true);
    });
  }

  /// `live` is from `live_keys`: a run of tokens may reach into unused slots, and 0 * NaN is not 0.
  template <class T>
  TENON_DEVICE Pack value_operand(int index, const Pack& live) const {
    if constexpr (kAccess != Access::Tokens) return column_of<Stored, T>(&raw_[index / 8 * 8], index % 8);
    Pack operand = widen<T>(raw_[index]);
    TENON_UNROLL
    for (int w = 0; w < 4; ++w) operand.word[w] &= live.word[w];
    return operand;
  }

 private:
  /// Sets each load to read(index, dims). When the head fills the panels, a constant stands in for `dims`, so
  /// that the usual case tests no bounds.
  template <class Read>
  TENON_DEVICE void fill(int dims, Read read) {
    if (kAccess != Access::Anything && dims >= kPanels * kPanelDims) {
      TENON_UNROLL
      for (int index = 0; index < kOperands; ++index) raw_[index] = read(index, ops::kMaxLength);
    } else {
      TENON_UNROLL
      for (int index = 0; index < kOperands; ++index) raw_[index] = read(index, dims);
    }
  }

  Raw<Stored> raw_[kOperands];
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

/// Lanes' shares of an X operand, in shared memory. On NVIDIA the words of a lane's two rows alternate, as
/// the matrix instruction's registers do, so that no moves come between a read and an mma.
template <int kSlots>
struct StoredOperand {
  Pack packs[kRowsPerLane][kSlots];

  TENON_DEVICE void write(int slot, const Pack (&rows)[kRowsPerLane]) {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      Pack words;
      TENON_UNROLL
      for (int w = 0; w < 4; ++w)
        words.word[w] = rows[(4 * i + w) % kRowsPerLane].word[(4 * i + w) / kRowsPerLane];
      packs[i][slot] = words;
    }
  }
  /// Word w of a lane's row i.
  TENON_DEVICE void write(int slot, int i, int w, uint32_t word) {
    packs[w * kRowsPerLane / 4][slot].word[w * kRowsPerLane % 4 + i] = word;
  }
  TENON_DEVICE void read(int slot, Pack (&rows)[kRowsPerLane]) const {
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const Pack words = packs[i][slot];
      TENON_UNROLL
      for (int w = 0; w < 4; ++w)
        rows[(4 * i + w) % kRowsPerLane].word[(4 * i + w) / kRowsPerLane] = words.word[w];
    }
  }
};

/// Packs P, for the 32 keys in kKeyFrags fragments, into an operand.
template <class T>
TENON_DEVICE void pack_p(const Fragment* p, Pack (&operand)[kRowsPerLane]) {
  TENON_UNROLL
  for (int i = 0; i < kRowsPerLane; ++i) {
    TENON_UNROLL
    for (int e = 0; e < 8; e += 2) {
      const float* pair = &p[e / kLaneColumns].v[i][e % kLaneColumns];
      operand[i].word[e / 2] = pack_p_pair<T>(pair[0], pair[1]);
    }
  }
}

}  // namespace tenon::gpu
