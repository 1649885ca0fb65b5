// Shared memory, barriers and clusters on sm_90a.
#pragma once

#include "hopper/ptx/types.h"

namespace tenon::hopper {

TENON_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory. Swizzled tiles need its 1024-byte alignment, so a kernel that uses it
/// declares no other.
template <class Layout>
TENON_DEVICE Layout& shared_memory() {
  static_assert(sizeof(Layout) <= kSharedLimit);
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

// A producer warpgroup hands registers to the consumers.
template <int kRegisters>
TENON_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
TENON_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Barrier `id` (1 to 15) opens when `threads` have reached it, by either call.
TENON_DEVICE void named_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TENON_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Orders this thread's ordinary writes to shared memory before later reads by TMA or wgmma.
TENON_DEVICE void fence_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// A barrier for all threads of the cluster.
TENON_DEVICE void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// The same, but it orders no memory access, so it does not wait for stores to drain.
TENON_DEVICE void cluster_meet() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// True in one lane of a whole warp. Unlike a test of the lane's number, it lets ptxas keep to scalar
/// registers.
TENON_DEVICE bool elect() {
  uint32_t elected = 0;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

/// The policy of a copy that is `read_once`: L2 drops its lines first, which makes a stream a few percent
/// faster. Where blocks read the same lines, a copy with any policy is slower than one with none.
TENON_DEVICE std::uint64_t evict_first() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// cp.async: a thread's own copies to shared memory. Unless `live`, nothing is read and zeros are written.
TENON_DEVICE void copy_async(Pack* target, const void* source, bool live = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(live ? 16 : 0)
               : "memory");
}
/// kCount of them, so many bytes apart. The offsets go into the instructions.
template <int kCount, int kTargetStep, int kSourceStep, bool kReadOnce>
TENON_DEVICE void copy_async_run(Pack* target, const void* source) {
  if constexpr (kCount > 1) copy_async_run<kCount - 1, kTargetStep, kSourceStep, kReadOnce>(target, source);
#define TENON_PLACES \
  "r"(shared_address(target)), "l"(source), "n"((kCount - 1) * kTargetStep), "n"((kCount - 1) * kSourceStep)
  if constexpr (kReadOnce) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0 + %2], [%1 + %3], 16, %4;" ::TENON_PLACES,
        "l"(evict_first())
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0 + %2], [%1 + %3], 16;" ::TENON_PLACES : "memory");
  }
#undef TENON_PLACES
}
TENON_DEVICE void copy_async(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}
TENON_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all but the last kPending groups.
template <int kPending>
TENON_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Where `pointer` is in the shared memory of block `rank` of the cluster.
TENON_DEVICE uint32_t cluster_address(const void* pointer, int rank) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

TENON_DEVICE Four load_from_block(const float* pointer, int rank) {
  Four r;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(r.v[0]), "=f"(r.v[1]), "=f"(r.v[2]), "=f"(r.v[3])
               : "r"(cluster_address(pointer, rank))
               : "memory");
  return r;
}

/// An mbarrier. A phase ends when its arrivals, and the bytes announced for it, have all come.
class Barrier {
 public:
  /// A block or cluster barrier must follow before other threads use it.
  TENON_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  static TENON_DEVICE void publish_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_reads();
  }
  TENON_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /// Arrives once this thread's cp.async copies have landed.
  TENON_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  TENON_DEVICE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank))
                 : "memory");
  }
  TENON_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  /// Whether `wait` would return at once.
  TENON_DEVICE bool test(uint32_t parity) {
    uint32_t done = 0;
    asm volatile(
        "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\nselp.b32 %0, 1, 0, "
        "done;\n}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }
  /// Waits for the end of the phase with this parity.
  TENON_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\nretry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  TENON_DEVICE uint32_t address() const { return shared_address(this); }

 private:
  std::uint64_t state_;
};

}  // namespace tenon::hopper
