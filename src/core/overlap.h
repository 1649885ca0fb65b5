// Whether strided views share memory. Slices of one packed matrix interleave without sharing any.
#pragma once

#include "core/views.h"
#include "tenon/tensor.h"

namespace tenon::ops {

// All take well-formed tensors that are not empty.
Extent extent_of(const Tensor& tensor);
bool same_view(const Tensor& a, const Tensor& b);
/// True unless each dimension steps over all of the dimensions with smaller strides.
bool overlaps_itself(const Tensor& tensor);
/// Never false of views that share a byte. Slices of one tensor, such as x[0::2] and x[1::4], are decided at
/// once however long. The general question is subset sum, so views that interleave with unrelated strides for
/// millions of rows count as overlapping.
bool overlap(const Tensor& a, const Tensor& b);

}  // namespace tenon::ops
