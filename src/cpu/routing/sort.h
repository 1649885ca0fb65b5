// A stable counting sort of the pairs (token, column) by local expert. The tokens are cut into a few shares,
// which count their pairs and later place them in parallel. The counts take 32 KiB of stack.
#pragma once

#include "cpu/common/parallel.h"
#include "ops/routing/problem.h"

namespace tenon::cpu {

class ExpertSort {
 public:
  /// Each expert's list is padded to a multiple of `block`.
  ExpertSort(const ops::Choices& choices, int block);

  /// Where an expert's list starts. After the last expert, the padded length of all.
  int start(int expert) const { return starts_[expert]; }
  int count(int expert) const { return counts_[expert]; }

  /// Calls take(token, column, place), in parallel, for each pair of a live token; a skipped one has place
  /// -1. It can be called once.
  template <class F>
  void place(const F& take) {
    each_pair([&](int* next, int token, int column) { take(token, column, next ? (*next)++ : -1); });
  }

 private:
  static constexpr int kMostShares = 16, kLeastSharePairs = 8192;
  static constexpr int kCounters =
      4 * ops::kMaxExperts;  ///< So with very many experts there are fewer shares.

  int* counters(int64_t share) { return next_ + share * choices_.local_experts; }

  /// Gives each pair its share's counter for its expert, or null.
  template <class F>
  void each_pair(const F& body) {
    parallel_queue(shares_, [&](int64_t share) {
      const ops::Choices c = choices_;  // A copy, which the stores cannot alias
      int* const next = counters(share);
      const auto boundary = [&](int64_t i) { return static_cast<int>(live_ * i / shares_); };
      for (int token = boundary(share), end = boundary(share + 1); token < end; ++token) {
        for (int column = 0; column < c.top_k; ++column) {
          const int id = c.id(token, column);
          const int expert = id >= 0 ? local_[id] : -1;
          body(expert >= 0 ? next + expert : nullptr, token, column);
        }
      }
    });
  }

  const ops::Choices& choices_;
  const int live_, shares_;
  int local_[ops::kMaxExperts];  ///< By id; -1 for one that is skipped
  int starts_[ops::kMaxExperts + 1], counts_[ops::kMaxExperts];
  int next_[kCounters];
};

}  // namespace tenon::cpu
