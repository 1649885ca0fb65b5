// Whether strided views share memory. Slices of one packed matrix interleave without sharing any.
#pragma once

#include "tenon/tensor.h"

namespace tenon::ops {

// All three take well-formed tensors that are not empty.
bool same_view(const Tensor& a, const Tensor& b);
/// True unless each dimension steps over all of the dimensions with smaller strides.
bool overlaps_itself(const Tensor& tensor);
/// Never true of views that share no byte. It is exact for slices of one tensor that keep its strides,
/// however long. Views with different strides are searched row by row, and one that first meets the other
/// after some thousands of rows is missed: the general question is subset sum, which no call can afford, and
/// to refuse what is undecided would refuse valid calls, such as one on x[0::2] and x[1::4].
bool overlap(const Tensor& a, const Tensor& b);

}  // namespace tenon::ops
