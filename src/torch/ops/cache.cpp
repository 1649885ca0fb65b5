#include "tenon/cache.h"

#include "torch/ops/parts.h"

namespace tenon::torch {
namespace {

TENON_OPERATOR(write_cache) {
  TENON_FIELD(k);
  TENON_FIELD(v);
  written_cache_fields(fields, args.cache);
  TENON_FIELD(slots);
}

}  // namespace
}  // namespace tenon::torch
