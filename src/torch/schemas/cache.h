// The schema of the KV cache write.
#pragma once

#include "tenon/cache.h"
#include "torch/stack.h"

namespace tenon::torch {

inline KvCache read_cache(Stack& in) {
  return {in.tensor("cache.k"), in.tensor("cache.v"),
          in.choice<CacheLayout>("cache.layout", {"nhd", "hnd", "classic", "shuffled"}),
          in.optional_tensor("k_scale"), in.optional_tensor("v_scale")};
}
#define TENON_WRITTEN_CACHE \
  "Tensor(w!) k_cache, Tensor(x!) v_cache, str layout, Tensor(y!)? k_scale, Tensor(z!)? v_scale"

struct WriteCache {
  static constexpr auto kRun = write_cache;
  static constexpr const char* kName = "write_cache";
  static constexpr const char* kArguments = "Tensor k, Tensor v, " TENON_WRITTEN_CACHE ", Tensor slots";
  static WriteCacheArgs read(Stack& in) {
    return {.k = in.tensor("k"), .v = in.tensor("v"), .cache = read_cache(in), .slots = in.tensor("slots")};
  }
};

}  // namespace tenon::torch
