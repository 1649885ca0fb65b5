// Smem, setmaxnreg, named barriers, cp.async, clusters and mbarriers on sm_90a.
#pragma once

#include "hopper/ptx/types.h"

namespace tenon::hopper {

TENON_DEVICE uint32_t smem_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory. Swizzled tiles need its 1024-byte alignment, so a kernel that uses it
/// declares no other.
template <class Layout>
TENON_DEVICE Layout& dynamic_smem() {
  static_assert(sizeof(Layout) <= kMaxSmemBytes);
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

// Warpgroups trade the registers that the block began with. 384 threads begin with 168 each, so a producer
// warpgroup that keeps 40 leaves 232 for each of two consumers.
template <int kRegisters>
TENON_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
TENON_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Named barrier `id` (1 to 15; __syncthreads has 0) opens when `threads` have reached it, by either call.
TENON_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TENON_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Orders this thread's ordinary writes to smem before later reads by TMA or wgmma, which use the async
/// proxy.
TENON_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// A barrier for all threads of the cluster.
TENON_DEVICE void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// The same, but it orders no memory access, so it does not wait for stores to drain.
TENON_DEVICE void cluster_sync_relaxed() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// True in one lane of a whole warp. Unlike a test of the lane's number, it lets ptxas keep to uniform
/// registers.
TENON_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

/// Drops a line of 128 bytes from L2 without writing it back. It then holds anything.
TENON_DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/// The bitwise OR over a warp.
TENON_DEVICE uint32_t redux_or(uint32_t value) { return __reduce_or_sync(~0U, value); }

/// first + chunks. ptxas makes this two LEAs, and the same in C++ an IMAD.WIDE, which is slow beside wgmma:
/// with one for each gathered row, a bf16 expert layer takes up to a fifth longer.
TENON_DEVICE const Pack* lea(const Pack* first, uint32_t chunks) {
  const Pack* address = nullptr;
  asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(address) : "r"(chunks), "l"(first));
  return address;
}

// cp.async: a thread's own copies to shared memory. Unless `live`, nothing is read and zeros are written.
TENON_DEVICE void cp_async(Pack* target, const void* source, bool live = true) {
  gpu::stage_shared_chunk(target, source, live);
}
/// kCount of them, so many bytes apart, of which number i is live(i). The offsets go into the instructions.
template <int kCount, int kTargetStep, int kSourceStep, bool kReadOnce, class Live>
TENON_DEVICE void cp_async_row(Pack* target, const void* source, Live live) {
  if constexpr (kCount > 1)
    cp_async_row<kCount - 1, kTargetStep, kSourceStep, kReadOnce>(target, source, live);
#define TENON_PLACES                                                                                        \
  "r"(smem_address(target)), "l"(source), "n"((kCount - 1) * kTargetStep), "n"((kCount - 1) * kSourceStep), \
      "r"(live(kCount - 1) ? 16 : 0)
  if constexpr (kReadOnce) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0 + %2], [%1 + %3], 16, %4, %5;" ::TENON_PLACES,
        "l"(evict_first())
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0 + %2], [%1 + %3], 16, %4;" ::TENON_PLACES
                 : "memory");
  }
#undef TENON_PLACES
}
TENON_DEVICE void cp_async(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(target)), "l"(source)
               : "memory");
}
TENON_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all but the last kPending groups.
template <int kPending>
TENON_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

TENON_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Where `pointer` is in block `rank` of the cluster, as an address in distributed shared memory (DSMEM).
TENON_DEVICE uint32_t cluster_address(const void* pointer, int rank) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(smem_address(pointer)), "r"(rank));
  return address;
}

/// Adds to what block `rank` of the cluster has in the place of `own`.
TENON_DEVICE void add_remote(uint32_t& own, uint32_t term, int rank) {
  asm volatile("red.relaxed.cluster.shared::cluster.add.u32 [%0], %1;" ::"r"(cluster_address(&own, rank)),
               "r"(term)
               : "memory");
}

/// A phase ends when its arrivals, and the transaction bytes expected for it, have all come.
class Mbarrier {
 public:
  /// A block or cluster barrier must follow before other threads use it.
  TENON_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  static TENON_DEVICE void fence_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_proxy_async();
  }
  TENON_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /// Arrives once this thread's cp.async copies have landed.
  TENON_DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  TENON_DEVICE void arrive_remote(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank))
                 : "memory");
  }
  TENON_DEVICE void arrive_expect_tx(int bytes) {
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
  /// st.async: writes target[index] in block `rank` of the cluster, and counts the bytes on this barrier
  /// there.
  TENON_DEVICE void store_remote(Four* target, const Four& value, int rank, int index = 0) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
            "r"(cluster_address(target, rank) + 16 * index),
        "f"(value.v[0]), "f"(value.v[1]), "f"(value.v[2]), "f"(value.v[3]), "r"(cluster_address(this, rank))
        : "memory");
  }
  TENON_DEVICE uint32_t address() const { return smem_address(this); }

 private:
  std::uint64_t state_;
};

}  // namespace tenon::hopper
