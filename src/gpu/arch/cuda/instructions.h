// The PTX instructions that src/gpu/ uses, for sm_80 and later.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "gpu/arch/types.h"

#define TENON_DEVICE __device__ __forceinline__
#define TENON_UNROLL _Pragma("unroll")
#define TENON_PRAGMA(text) _Pragma(#text)
#define TENON_UNROLL_BY(count) TENON_PRAGMA(unroll count)
#define TENON_NO_UNROLL TENON_UNROLL_BY(1)
/// Keeps registers low enough for `blocks` blocks on an SM.
#define TENON_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

namespace tenon::gpu {

/// Shared memory of more than 48 KB. The launch must give its size, and the kernel declares no other.
template <class Layout>
TENON_DEVICE Layout& large_smem() {
  extern __shared__ Pack dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

TENON_DEVICE void wave_sync() { __syncwarp(); }

TENON_DEVICE bool any_lane(bool condition) { return __any_sync(~0U, condition) != 0; }
TENON_DEVICE int count_lanes(bool condition) { return __popc(__ballot_sync(~0U, condition)); }

// Hints that only AMD's compiler needs.
TENON_DEVICE void sched_barrier() {}
template <class Word>
TENON_DEVICE void fence_operand(Word& /*value*/) {}

/// Reads a word of each 64 bytes. PTX cannot prefetch constants, and ptxas drops a load that nothing uses.
template <class Param>
TENON_DEVICE void warm_parameter(const Param& param) {
  constexpr int kWords = sizeof(Param) / 4;
  const auto* const words = reinterpret_cast<const uint32_t*>(&param);
  uint32_t mixed = words[kWords - 1];
  TENON_UNROLL
  for (int i = 0; i < kWords - 1; i += 16) mixed ^= words[i];
  if (mixed == 0x9e3779b9) asm volatile("nanosleep.u32 0;");
}

/// PDL. The next kernel is released only after the wait, so that when it starts, all but this one have
/// finished. Other libraries rely on that: FlashInfer's all-reduce loads its residual before its own wait.
///
/// The lines of the kernel's parameters that are given reach the constant cache meanwhile.
template <class... Params>
TENON_DEVICE void grid_dependency_wait([[maybe_unused]] const Params&... params) {
#if __CUDA_ARCH__ >= 900
  (warm_parameter(params), ...);
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The one exception, for a successor that is Tenon's and has asked for it (head_start.h).
TENON_DEVICE void release_successor([[maybe_unused]] Release release) {
#if __CUDA_ARCH__ >= 900
  if (release.early) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TENON_DEVICE int load_counter(const int* counter) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
TENON_DEVICE int count_arrival(int* counter, int term) {
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %0;" : "+r"(term) : "l"(counter) : "memory");
  return term;
}
TENON_DEVICE int count_round(int* counter, int period) {
  return static_cast<int>(atomicInc(reinterpret_cast<unsigned*>(counter), period - 1));
}

/// Brings a line to L2. L2 is coherent, so this is harmless even while another kernel writes the line.
TENON_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// The same for a range, whose start and size are multiples of 16 bytes. Only cards with PDL do it.
TENON_DEVICE void prefetch_range([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/// The policy of a load that is read once: L2 drops its lines first, which makes a stream a few percent
/// faster on an H100. Where blocks read the same lines, a copy with any policy is slower than one with none.
TENON_DEVICE std::uint64_t evict_first() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

#define TENON_LOAD_FIRST_OUT(l1)                                                            \
  asm volatile("ld.global" l1 ".L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;" \
               : "=r"(r.word[0]), "=r"(r.word[1]), "=r"(r.word[2]), "=r"(r.word[3])         \
               : "l"(address), "l"(evict_first()))

/// For data that is read once. It stays out of L1, and L2 fetches its whole line and drops it first.
TENON_DEVICE Words<4> load_once(const Words<4>* address) {
  Words<4> r;
  TENON_LOAD_FIRST_OUT(".L1::no_allocate");
  return r;
}
/// The same through L1, for data that the next few loads also want.
TENON_DEVICE Words<4> load_briefly(const Words<4>* address) {
  Words<4> r;
  TENON_LOAD_FIRST_OUT("");
  return r;
}
#undef TENON_LOAD_FIRST_OUT

/// For a whole wave: `own`, as a base for stage_chunk's targets. The shuffle hides the address's uniform part
/// from ptxas, which for sm_90 encodes a copy with such a part and a policy as an illegal instruction.
TENON_DEVICE Pack* stage_base(Pack* own) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(own));
  return static_cast<Pack*>(__cvta_shared_to_generic(__shfl_sync(~0U, address, threadIdx.x % 32)));
}
/// Starts to copy a chunk that is read once to smem. Unless `live`, nothing is read and zeros are written.
TENON_DEVICE void stage_chunk(Pack* target, const void* source, bool live) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(live ? 16 : 0), "l"(evict_first())
               : "memory");
}
/// The same for a chunk that other blocks read too.
TENON_DEVICE void stage_shared_chunk(Pack* target, const void* source, bool live) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(live ? 16 : 0)
               : "memory");
}
/// For this thread's copies.
TENON_DEVICE void wait_staged() { asm volatile("cp.async.wait_all;" ::: "memory"); }

TENON_DEVICE Words<2> load_once(const Words<2>* address) {
  Words<2> r;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(r.word[0]), "=r"(r.word[1])
               : "l"(address));
  return r;
}

TENON_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TENON_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// For numbers without a sign. NaN if either is.
TENON_DEVICE float larger_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Rounds to nearest even.
template <class T>
TENON_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t pair = 0;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

TENON_DEVICE float half_to_float(std::uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

namespace ptx {

TENON_DEVICE uint32_t shfl_idx(uint32_t value, int lane) { return __shfl_sync(~0U, value, lane); }
TENON_DEVICE uint32_t shfl_bfly(uint32_t value, int mask) { return __shfl_xor_sync(~0U, value, mask); }

/// Each nibble of `selector` picks a byte of (a, b); its bit 3 spreads that byte's sign instead.
TENON_DEVICE uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

TENON_DEVICE uint32_t redux_max(uint32_t value) { return __reduce_max_sync(~0U, value); }

/// Adds -0, because sm_80 has no plain product.
TENON_DEVICE uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  return a;
}

TENON_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// (a & b) | c. Given two constants, the compiler would make two instructions of it.
TENON_DEVICE uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

TENON_DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// All ones in each half where |a| > b, else zeros.
TENON_DEVICE uint32_t set_abs_gt_f16x2(uint32_t a, uint32_t b) {
  asm("abs.f16x2 %0, %0; set.gt.u32.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#if __CUDA_ARCH__ >= 890
#define TENON_HAS_FP8_CVT
TENON_DEVICE uint32_t cvt_f16x2_e4m3x2(uint32_t word, int half) {
  std::uint16_t low = 0;
  std::uint16_t high = 0;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));  // Unlike a shift, this costs nothing.
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half == 0 ? low : high));
  return pair;
}
#endif

TENON_DEVICE uint32_t cvt_satfinite_e4m3x2(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

#define TENON_LDMATRIX(trans)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];"      \
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3]) \
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))                      \
               : "memory")

/// Four 8 x 8 matrices from smem. Lane 8m + r names row r of matrix m, and lane l gets word l % 4 of row l /
/// 4 of each, or of its transpose.
template <bool kTransposed>
TENON_DEVICE Pack ldmatrix(const Pack* row) {
  Pack pack;
  if constexpr (kTransposed) {
    TENON_LDMATRIX(".trans");
  } else {
    TENON_LDMATRIX("");
  }
  return pack;
}
#undef TENON_LDMATRIX

#define TENON_MMA(shape, type)                                               \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0][0]), "+f"(c[0][1]), "+f"(c[1][0]), "+f"(c[1][1])           \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1]))

template <class T>
TENON_DEVICE void mma_m16n8k16(float (&c)[2][2], Words<4> a, Words<2> b) {
  if constexpr (std::is_same_v<T, Bf16>) {
    TENON_MMA("m16n8k16", "bf16");
  } else {
    TENON_MMA("m16n8k16", "f16");
  }
}

// The cards between take this instruction too, but ptxas makes conversions and fp16 products of it.
#if (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200) && CUDART_VERSION >= 12040
#define TENON_HAS_FP8_MMA
TENON_DEVICE void mma_m16n8k32_e4m3(float (&c)[2][2], Words<4> a, Words<2> b) {
  TENON_MMA("m16n8k32", "e4m3");
}
#endif
#undef TENON_MMA

/// The same registers hold twice the elements, and `c` the bits of int32 sums.
TENON_DEVICE void mma_m16n8k32_s8(float (&c)[2][2], Words<4> a, Words<2> b) {
  int sums[4] = {__float_as_int(c[0][0]), __float_as_int(c[0][1]), __float_as_int(c[1][0]),
                 __float_as_int(c[1][1])};
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1]));
  TENON_UNROLL
  for (int r = 0; r < 4; ++r) c[r / 2][r % 2] = __int_as_float(sums[r]);
}

}  // namespace ptx
}  // namespace tenon::gpu
