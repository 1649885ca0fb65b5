#include "core/overlap.h"

#include <algorithm>
#include <numeric>

namespace tenon::ops {
namespace {

/// The byte offsets of a view are the sums of stride * i, for each term, with 0 <= i <= steps.
class Offsets {
 public:
  void add(const Tensor& tensor) {
    const int bytes = size_of(tensor.dtype);
    add(1, bytes - 1);
    for (int dim = 0; dim < tensor.rank; ++dim) {
      if (tensor.shape[dim] > 1) add(tensor.strides[dim] * bytes, tensor.shape[dim] - 1);
    }
  }

  bool contains(int64_t offset) {
    std::sort(terms_.begin(), terms_.end(), [](Term a, Term b) { return a.stride > b.stride; });
    return search(0, offset, reach_);
  }

 private:
  struct Term {
    int64_t stride = 0;
    int64_t steps = 0;
  };

  void add(int64_t stride, int64_t steps) {
    if (stride == 0) return;
    auto* term = std::find_if(terms_.begin(), terms_.end(), [&](Term t) { return t.stride == stride; });
    if (term == terms_.end()) term = &terms_[count_++];
    *term = {stride, term->steps + steps};
    reach_ += stride * steps;
  }

  // NOLINTNEXTLINE(misc-no-recursion): one level for each term
  bool search(int index, int64_t offset, int64_t reach) {
    if (index == count_) return offset == 0;
    const auto [stride, steps] = terms_[index];
    const int64_t rest = reach - stride * steps;
    const int64_t first = ceil_div(std::max<int64_t>(offset - rest, 0), stride);
    const int64_t last = std::min({steps, offset / stride, first + window(index, rest)});
    for (int64_t i = first; i <= last; ++i) {
      if (--budget_ < 0 || search(index + 1, offset - i * stride, rest)) return true;
    }
    return false;
  }

  /// How far past its least count a term need be tried. Every `period` of its steps can be traded for steps
  /// of the next term until that one runs out, and then only the terms after it can make up a difference.
  int64_t window(int index, int64_t rest) const {
    if (index + 1 == count_) return 0;
    const int64_t stride = terms_[index].stride;
    const Term next = terms_[index + 1];
    const int64_t period = next.stride / std::gcd(stride, next.stride);
    return period + (rest - next.stride * next.steps) / stride;
  }

  std::array<Term, 2 * Tensor::kMaxRank + 1> terms_{};
  int count_ = 0;
  int64_t reach_ = 0;
  int budget_ = 1 << 22;  ///< Steps of the search
};

}  // namespace

Extent extent_of(const Tensor& tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) elements += (tensor.shape[dim] - 1) * tensor.strides[dim];
  return {tensor.data, elements * size_of(tensor.dtype)};
}

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.shape[dim] != b.shape[dim] || (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim])) return false;
  }
  return true;
}

bool overlaps_itself(const Tensor& tensor) {
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    int64_t inner_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        inner_reach += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.strides[dim] <= inner_reach) return true;
  }
  return false;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const Extent of_a = extent_of(a), of_b = extent_of(b);
  if (!of_a.meets(of_b)) return false;
  // Count a's bytes up from its first and b's down from its last: they meet if the two offsets can add up to
  // the distance between those ends.
  Offsets offsets;
  offsets.add(a);
  offsets.add(b);
  return offsets.contains(of_b.end - 1 - of_a.begin);
}

}  // namespace tenon::ops
