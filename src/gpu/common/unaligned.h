// Reading a row that may start at any address, by cutting its chunks from the aligned ones that hold them.
#pragma once

#include "gpu/common/elements.h"

namespace tenon::gpu {

/// Whether a matrix starts and ends on 16 bytes, so that every aligned chunk that it touches lies within it.
inline bool is_framed(const ops::Rows& matrix, int rows, int columns, int element_bytes,
                      bool shuffled = false) {
  const auto* first = static_cast<const char*>(matrix.data);
  return ops::is_aligned(first, 16) &&
         (shuffled || ops::is_aligned(first + (matrix.offset(rows - 1) + columns) * element_bytes, 16));
}

/// kChunks chunks of a row. Loading and cutting are apart, so that many windows can be in flight. `bytes` is
/// what is left of the row: any integer.
template <int kChunks>
class Window {
 public:
  /// The aligned chunks must lie within the tensor. They are `stride` bytes apart, which for a source that is
  /// not aligned must be 16.
  TENON_DEVICE void load(const void* source, int bytes, int stride) {
    offset_ = static_cast<int>(reinterpret_cast<std::uintptr_t>(source) % 16);
    const int wanted = bytes > 0 ? offset_ + smaller(bytes, 16 * kChunks) : 0;
    const I8* first = static_cast<const I8*>(source) - offset_;
    TENON_UNROLL
    for (int c = 0; c <= kChunks; ++c) set(c, load_chunk<false>(first + c * stride, wanted - 16 * c, true));
  }

  /// The same with a stride of 16, where the row goes on for at least a chunk past the window.
  TENON_DEVICE void load_whole(const void* source, bool read_once) {
    offset_ = static_cast<int>(reinterpret_cast<std::uintptr_t>(source) % 16);
    const I8* first = static_cast<const I8*>(source) - offset_;
    TENON_UNROLL
    for (int c = 0; c <= kChunks; ++c) {
      const I8* chunk = first + 16 * c;
      set(c, read_once ? load_briefly(reinterpret_cast<const Pack*>(chunk))
                       : load_chunk<false>(chunk, 16, true));
    }
  }

  /// The slow way, which touches no byte outside the row.
  TENON_DEVICE void gather(const void* source, int bytes, int stride) {
    offset_ = 0;
    TENON_UNROLL
    for (int c = 0; c < kChunks; ++c)
      set(c, load_chunk<false>(static_cast<const I8*>(source) + c * stride, bytes - 16 * c, false));
    set(kChunks, {});
  }

  /// Moves the row's first byte to the start.
  TENON_DEVICE void cut() {
    shift<2>();
    shift<1>();
    TENON_UNROLL
    for (int w = 0; w < 4 * kChunks; ++w)
      words_[w] =
          static_cast<uint32_t>((std::uint64_t{words_[w + 1]} << 32 | words_[w]) >> (offset_ % 4 * 8));
  }

  /// After `cut`, clears what lies past the row's end.
  TENON_DEVICE void trim(int bytes) {
    const uint32_t partial = (1U << 8 * (bytes & 3)) - 1;
    TENON_UNROLL
    for (int w = 0; w < 4 * kChunks; ++w) {
      if (w >= bytes >> 2) words_[w] &= w == bytes >> 2 ? partial : 0;
    }
  }

  TENON_DEVICE Pack chunk(int c) const {
    return {words_[4 * c], words_[4 * c + 1], words_[4 * c + 2], words_[4 * c + 3]};
  }

 private:
  TENON_DEVICE void set(int c, const Pack& chunk) {
    TENON_UNROLL
    for (int w = 0; w < 4; ++w) words_[4 * c + w] = chunk.word[w];
  }

  template <int kWords>
  TENON_DEVICE void shift() {
    TENON_UNROLL
    for (int w = 0; w < 4 * kChunks + kWords; ++w) {
      const uint32_t near = words_[w];  // Choosing between the elements themselves would index the array.
      const uint32_t far = words_[w + kWords];
      words_[w] = (offset_ & 4 * kWords) != 0 ? far : near;
    }
  }

  uint32_t words_[4 * kChunks + 4];
  int offset_;
};

}  // namespace tenon::gpu
