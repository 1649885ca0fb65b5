#include "tenon/activation.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

TENON_OPERATOR(gated_activation) {
  TENON_FIELD(out, .written = 'a');
  TENON_FIELD(x);
  activation_fields(fields, args);
}

}  // namespace
}  // namespace tenon::torch
