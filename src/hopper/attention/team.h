// Warpgroups as the teams of gpu/attention/combine.h.
#pragma once

#include "gpu/attention/combine.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

template <int kThreads>
struct NamedBarrier {
  int id;
  TENON_DEVICE void operator()() const { named_barrier_sync(id, kThreads); }
};

template <int kWarpgroups = 1>
using WarpgroupTeam = BarrierTeam<4 * kWarpgroups, NamedBarrier<kWarpgroups * kWarpgroup>>;

}  // namespace tenon::hopper
