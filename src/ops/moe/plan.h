// What the costs of the GPU's expert kernels share. They are in microseconds. Only the device knows the
// routing, so it is taken to be uniform.
#pragma once

#include "core/cost.h"
#include "ops/moe/problem.h"

namespace tenon::ops {

struct MoeLoad {
  double pairs;    ///< Of the local experts
  double experts;  ///< Those that any pair reaches
  double reading;  ///< The time to read their weights once

  MoeLoad(const MoeProblem& p, const DeviceInfo& device)
      : pairs(1.0 * p.choices.pairs() * p.choices.local_experts / p.choices.experts),
        experts(reached(p.choices)),
        reading(
            memory_time(experts * (1.0 * p.w1.n * p.w1.row_bytes + 1.0 * p.w2.n * p.w2.row_bytes), device)) {}

  /// In the sorted list. Each expert's last is partly empty.
  double blocks(int block_m) const { return well_overlapped(experts, pairs / block_m + 0.4 * experts); }

 private:
  static double reached(const Choices& c) {
    const int shared = c.shared ? 1 : 0;
    const double missed = std::pow(1 - 1.0 / (c.experts - shared), c.tokens * (c.top_k - shared));
    return (c.local_experts - shared) * (1 - missed) + shared;
  }
};

}  // namespace tenon::ops
