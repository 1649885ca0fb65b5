// Whether strided views share memory. Slices of one packed matrix interleave without sharing any.
#pragma once

#include "tenon/tensor.h"

namespace tenon::ops {

// All three take well-formed tensors that are not empty.
bool same_view(const Tensor& a, const Tensor& b);
/// True unless each dimension steps over all of the dimensions with smaller strides.
bool overlaps_itself(const Tensor& tensor);
/// Exact, except that a search too long for a call's budget counts as no overlap.
bool overlap(const Tensor& a, const Tensor& b);

}  // namespace tenon::ops
