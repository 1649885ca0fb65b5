// The validation of a packed weight, which linear layers share with experts.
#pragma once

#include <optional>

#include "core/call.h"
#include "ops/gemm/packed.h"

namespace tenon::ops {

/// What errors call the members of a PackedWeight.
struct PackedNames {
  const char *codes, *scales, *zeros, *row_scales, *format, *group, *n, *k;
};
#define TENON_PACKED_NAMES(name)                                      \
  {name ".codes",  name ".scales", name ".zeros", name ".row_scales", \
   name ".format", name ".group",  name ".n",     name ".k"}

/// For an x of type `dtype`. Without `experts` the tensors have no leading axis.
PackedMatrices packed_matrices(Call& call, const PackedWeight& weight, const PackedNames& names, DType dtype,
                               std::optional<int> experts = {});

}  // namespace tenon::ops
