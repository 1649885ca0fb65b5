// The fields that several families share.
#pragma once

#include "tenon/activation.h"
#include "tenon/gate.h"
#include "tenon/gemm.h"
#include "tenon/rope.h"
#include "torch/operator.h"

namespace tenon::torch {

template <>
inline constexpr auto kChoices<Activation> = std::array{"silu", "gelu", "gelu_tanh", "swiglu", "situ"};
template <>
inline constexpr auto kChoices<CacheLayout> = std::array{"nhd", "hnd", "classic", "shuffled"};
template <>
inline constexpr auto kChoices<GateFunction> = std::array{"silu", "sigmoid"};
template <>
inline constexpr auto kChoices<RopeStyle> = std::array{"neox", "gptj"};
template <>
inline constexpr auto kChoices<WeightLayout> = std::array{"plain", "shuffled"};
template <>
inline constexpr auto kChoices<WeightFormat> = std::array{"int4", "fp4", "int8", "fp8"};

// NOLINTBEGIN(bugprone-macro-parentheses): w is part of a member's path
/// The members of the PackedWeight `w`, which the schema calls w_codes, w_scales and so on.
#define TENON_PACKED_FIELDS(w)                                           \
  TENON_FIELD(w.codes, .name = #w "_codes");                             \
  TENON_FIELD(w.scales, .name = #w "_scales", .optional = true);         \
  TENON_FIELD(w.zeros, .name = #w "_zeros", .optional = true);           \
  TENON_FIELD(w.row_scales, .name = #w "_row_scales", .optional = true); \
  TENON_FIELD(w.format, .name = #w "_format");                           \
  TENON_FIELD(w.group, .name = #w "_group");                             \
  TENON_FIELD(w.n, .name = #w "_n", .symbolic = true);                   \
  TENON_FIELD(w.k, .name = #w "_k", .symbolic = true)
// NOLINTEND(bugprone-macro-parentheses)

void activation_fields(auto& fields, auto& args) {
  TENON_FIELD(activation);
  TENON_FIELD(limit);
  TENON_FIELD(beta);
  TENON_FIELD(linear_beta);
}

void written_cache_fields(auto& fields, KvCache& args) {
  TENON_FIELD(k, .name = "k_cache", .label = "cache.k", .written = 'w');
  TENON_FIELD(v, .name = "v_cache", .label = "cache.v", .written = 'x');
  TENON_FIELD(layout, .label = "cache.layout");
  TENON_FIELD(k_scale, .written = 'y', .optional = true);
  TENON_FIELD(v_scale, .written = 'z', .optional = true);
}

void rotation_fields(auto& fields, Rotation& args, bool optional) {
  TENON_FIELD(positions, .optional = optional);
  TENON_FIELD(cos, .optional = optional);
  TENON_FIELD(sin, .optional = optional);
  TENON_FIELD(style);
  TENON_FIELD(width);
  TENON_FIELD(tail);
  TENON_FIELD(offsets, .optional = true);
}

/// An operator's last field, since a call by position may leave it out.
void axes_field(auto& fields, Rotation& args) { TENON_FIELD(axes, .optional = true, .defaulted = true); }

}  // namespace tenon::torch
