// The schemas of RoPE.
#pragma once

#include "tenon/rope.h"
#include "torch/schemas/cache.h"
#include "torch/stack.h"

namespace tenon::torch {

inline Rotation read_rotation(Stack& in, bool optional = false) {
  Rotation rotation;
  for (const auto& [name, tensor] :
       {std::pair{"positions", &rotation.positions}, {"cos", &rotation.cos}, {"sin", &rotation.sin}}) {
    *tensor = optional ? in.optional_tensor(name) : in.tensor(name);
  }
  rotation.style = in.choice<RopeStyle>("style", {"neox", "gptj"});
  rotation.width = in.integer("width");
  rotation.tail = in.flag();
  rotation.offsets = in.optional_tensor("offsets");
  return rotation;
}
#define TENON_ROTATION \
  "Tensor positions, Tensor cos, Tensor sin, str style, int width, bool tail, Tensor? offsets"

struct Rope {
  static constexpr auto kRun = rope;
  static constexpr const char* kName = "rope";
  static constexpr const char* kArguments =
      "Tensor(a!) q_out, Tensor(b!)? k_out, Tensor q, Tensor? k, " TENON_ROTATION;
  static RopeArgs read(Stack& in) {
    return {.q_out = in.tensor("q_out"),
            .k_out = in.optional_tensor("k_out"),
            .q = in.tensor("q"),
            .k = in.optional_tensor("k"),
            .rotation = read_rotation(in)};
  }
};

struct RopeAndCache {
  static constexpr auto kRun = rope_and_cache;
  static constexpr const char* kName = "rope_and_cache";
  static constexpr const char* kArguments =
      "Tensor(a!) q_out, Tensor(b!)? k_out, Tensor(c!)? zeros, Tensor q, Tensor k, Tensor v, " TENON_ROTATION
      ", " TENON_WRITTEN_CACHE ", Tensor slots, Tensor? q_norm_weight, Tensor? k_norm_weight, float norm_eps";
  static RopeAndCacheArgs read(Stack& in) {
    return {.q_out = in.tensor("q_out"),
            .k_out = in.optional_tensor("k_out"),
            .zeros = in.optional_tensor("zeros"),
            .q = in.tensor("q"),
            .k = in.tensor("k"),
            .v = in.tensor("v"),
            .rotation = read_rotation(in),
            .cache = read_cache(in),
            .slots = in.tensor("slots"),
            .q_norm_weight = in.optional_tensor("q_norm_weight"),
            .k_norm_weight = in.optional_tensor("k_norm_weight"),
            .norm_eps = in.real()};
  }
};

}  // namespace tenon::torch
