// Values seen as 32-bit words, which is what lanes exchange.
#pragma once

#include "gpu/arch/types.h"

namespace tenon::gpu {

/// `value`, a type of whole words, with each word replaced by change(word).
template <class V, class Change>
TENON_DEVICE V map_words(V value, Change change) {
  struct Bits {
    uint32_t word[sizeof(V) / 4];
  } bits = __builtin_bit_cast(Bits, value);
  TENON_UNROLL
  for (uint32_t& word : bits.word) word = change(word);
  return __builtin_bit_cast(V, bits);
}

}  // namespace tenon::gpu
