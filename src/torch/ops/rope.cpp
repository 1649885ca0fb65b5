#include "tenon/rope.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

TENON_OPERATOR(rope) {
  TENON_FIELD(q_out, .written = 'a');
  TENON_FIELD(k_out, .written = 'b', .optional = true);
  TENON_FIELD(q);
  TENON_FIELD(k, .optional = true);
  rotation_fields(fields, args.rotation, /*optional=*/false);
  TENON_FIELD(q_norm_weight, .optional = true, .defaulted = true);
  TENON_FIELD(k_norm_weight, .optional = true, .defaulted = true);
  TENON_FIELD(norm_eps, .defaulted = true);
  axes_field(fields, args.rotation);
}

TENON_OPERATOR(rope_and_cache) {
  TENON_FIELD(q_out, .written = 'a');
  TENON_FIELD(k_out, .written = 'b', .optional = true);
  TENON_FIELD(zeros, .written = 'c', .optional = true);
  TENON_FIELD(q);
  TENON_FIELD(k);
  TENON_FIELD(v);
  rotation_fields(fields, args.rotation, /*optional=*/false);
  written_cache_fields(fields, args.cache);
  TENON_FIELD(slots);
  TENON_FIELD(q_norm_weight, .optional = true);
  TENON_FIELD(k_norm_weight, .optional = true);
  TENON_FIELD(norm_eps);
  axes_field(fields, args.rotation);
}

}  // namespace
}  // namespace tenon::torch
