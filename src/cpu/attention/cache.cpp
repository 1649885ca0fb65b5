// How attention reads the cache: it finds a block of keys or values, and brings those of any layout and type
// to the one form that the kernels multiply. Nothing is read but the elements of the keys asked for.
#include "cpu/attention/attention.h"

namespace tenon::cpu {
namespace {

alignas(kCacheLine) constexpr uint16_t kZeroRow[kMostKeySize] = {};

constexpr int kSquare = 8;
using ShortRow = uint16_t __attribute__((vector_size(2 * kSquare)));
using ByteRow = uint8_t __attribute__((vector_size(kSquare)));

/// Copies one head, stored as Element, to the start of a row of the buffer.
template <class Element>
void gather_row(void* row, const ops::CacheSide& side, const void* source) {
  auto* target = static_cast<Element*>(row);
  const auto* elements = static_cast<const Element*>(source);
  const int size = side.head_size;
  constexpr int kChunk = kChunkBytes / sizeof(Element);
  if (side.row_major()) {
    std::memcpy(target, elements, sizeof(Element) * size);
  } else if ((1 << side.dim_shift) == kChunk) {
    const int64_t stride = side.dim_stride;
    for (int d = 0; d < size; d += kChunk, elements += stride) std::memcpy(target + d, elements, kChunkBytes);
  } else {
    for (int d = 0; d < size; ++d) std::memcpy(target + d, elements + side.dim_offset(d), sizeof(Element));
  }
}

/// The same for kSquare tokens that are adjacent at each element of the head, by transposing squares.
template <class Element>
void gather_transposed(uint16_t (*rows)[kMostKeySize], const ops::CacheSide& side, const void* source) {
  using Stored = std::conditional_t<sizeof(Element) == 2, ShortRow, ByteRow>;
  const auto* elements = static_cast<const Element*>(source);
  const int64_t stride = side.dim_stride, size = side.head_size;
  for (int64_t d = 0; d < size; d += kSquare) {
    ShortRow square[kSquare];
    TENON_UNROLL
    for (int i = 0; i < kSquare; ++i) {
      square[i] = __builtin_convertvector(load_bytes<Stored>(elements + (d + i) * stride), ShortRow);
    }
    TENON_UNROLL
    for (int round = 0; round < 3; ++round) {
      ShortRow zipped[kSquare];
      TENON_UNROLL
      for (int i = 0; i < kSquare; i += 2) {
        const ShortRow a = square[i / 2], b = square[i / 2 + kSquare / 2];
        zipped[i] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
        zipped[i + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
      }
      TENON_UNROLL
      for (int i = 0; i < kSquare; ++i) square[i] = zipped[i];
    }
    TENON_UNROLL
    for (int i = 0; i < kSquare; ++i) {
      store_bytes(reinterpret_cast<Element*>(rows[i]) + d, __builtin_convertvector(square[i], Stored));
    }
  }
}

template <class Element>
void gather(KeyBlock& block, const ops::CacheSide& side, KeyBlock::Buffer& buffer) {
  const bool has_squares = !side.row_major() && side.dim_shift == 0 && side.head_size % kSquare == 0;
  for (int key = 0; key < block.count;) {
    bool adjacent = has_squares && key + kSquare <= block.count;
    for (int i = 1; adjacent && i < kSquare; ++i) {
      adjacent = block.rows[key + i] == block.row<Element>(key) + i;
    }
    if (adjacent) {
      gather_transposed<Element>(buffer + key, side, block.rows[key]);
    } else {
      gather_row<Element>(buffer[key], side, block.rows[key]);
    }
    for (const int end = key + (adjacent ? kSquare : 1); key < end; ++key) block.rows[key] = buffer[key];
  }
}

/// Both 16-bit types hold every fp8 number exactly. A row may already be in the buffer, so it is widened
/// from its end.
template <class T, class Stored>
void widen_rows(KeyBlock& block, int size, KeyBlock::Buffer& buffer) {
  for (int key = 0; key < block.count; ++key) {
    const Stored* codes = block.row<Stored>(key);
    for (int d = round_up(size, kLanes) - kLanes; d >= 0; d -= kLanes) {
      store_bytes(buffer[key] + d, encode_exact(load(codes + d, size - d), T{}));
    }
    block.rows[key] = buffer[key];
  }
}

ops::KeyPlace place(const AttentionProblem& p, const AttentionJob& job, int key) {
  if (!job.latent) return p.place(job.sequence, key);
  return {ops::clamped(job.latent->table_entry(job.sequence, key), 0, p.kv.blocks - 1),
          key - p.kv.page.divide(key) * p.kv.page.value};
}

}  // namespace

void KeyBlock::locate(const AttentionProblem& p, const ops::CacheSide& side, const AttentionJob& job,
                      int first) {
  count = ops::clamped(job.keys.end - first, 0, kBlockKeys);
  for (int key = 0; key < kBlockKeys; key += kLanes) store(scales + key, splat(1));
  const int64_t element_bytes = size_of(p.kv.dtype);
  for (int key = 0; key < count;) {
    const auto [block, first_token] = place(p, job, first + key);
    const int in_page = p.paged ? smaller(count - key, p.kv.page.value - first_token) : count;
    for (int token = first_token; token < first_token + in_page; ++token, ++key) {
      rows[key] =
          static_cast<const char*>(side.data) + side.offset(block, job.kv_head, token) * element_bytes;
      if (side.token_scales) scales[key] = *side.scale_at(block, job.kv_head, token);
    }
  }
  for (int key = count; key < kBlockKeys; ++key) rows[key] = kZeroRow;
}

void KeyBlock::make_readable(const AttentionProblem& p, const ops::CacheSide& side, Buffer& buffer) {
  const int size = side.head_size, padded = round_up(size, kRunLength);
  if (ops::is_fp8(p.kv.dtype)) {
    if (!side.row_major()) gather<uint8_t>(*this, side, buffer);
    with_16_bit_type(p.dtype, [&]<class T>(T) {
      with_fp8_type(p.kv.dtype, [&]<class Stored>(Stored) { widen_rows<T, Stored>(*this, size, buffer); });
    });
  } else if (!side.row_major() || size != padded) {
    gather<uint16_t>(*this, side, buffer);
  }
  if (size == padded) return;
  for (int key = 0; key < count; ++key) store_bytes(buffer[key] + size, Bits{}, int64_t{2} * (padded - size));
}

WantedRows BlockReader::read_keys(int first) {
  if (!job_.latent) values.locate(p_, p_.kv.v, job_, first);
  keys.make_readable(p_, p_.kv.k, buffer_);
  return job_.latent ? WantedRows{} : values.wanted(p_, p_.kv.v);
}

WantedRows BlockReader::read_values(int first) {
  if (job_.latent) {
    values = keys;
  } else {
    values.make_readable(p_, p_.kv.v, buffer_);
  }
  keys.locate(p_, p_.kv.k, job_, first + kBlockKeys);
  return keys.wanted(p_, p_.kv.k);
}

}  // namespace tenon::cpu
