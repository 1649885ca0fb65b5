// Hints to the compiler, which change no result. AMD's tends to delay a load, or an addition, until its use,
// which undoes a software pipeline; the others need none.
#pragma once

#include "gpu/arch/arch.h"

namespace tenon::gpu {

/// No instruction moves across this point.
TENON_DEVICE void sched_barrier() {
#ifdef __HIP__
  __builtin_amdgcn_sched_barrier(0);
#endif
}

/// `value` is in a register at this point, and nothing is worked out from it any earlier.
template <class Word>
TENON_DEVICE void fence_operand([[maybe_unused]] Word& value) {
#ifdef __HIP__
  asm volatile("" : "+v"(value));
#endif
}

}  // namespace tenon::gpu
