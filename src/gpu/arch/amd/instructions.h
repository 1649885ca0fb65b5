// The CDNA instructions that src/gpu/ uses, for gfx942 and gfx950.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#include "gpu/arch/types.h"

#define TENON_DEVICE __device__ inline __attribute__((always_inline))
#define TENON_UNROLL _Pragma("unroll")
#define TENON_NO_UNROLL _Pragma("unroll 1")
/// HIP's second bound counts waves on each of a compute unit's four SIMDs.
#define TENON_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, ((threads) * (blocks) + 255) / 256)

namespace tenon::gpu {

#ifdef __gfx950__
inline constexpr float kFp8Max = 448;  // e4m3fn
#else
inline constexpr float kFp8Max = 240;  // e4m3fnuz
#endif

template <class Layout>
TENON_DEVICE Layout& large_shared() {
  __shared__ Layout layout;
  return layout;
}

/// A wave runs in lockstep, so this only keeps memory accesses on their side of it.
TENON_DEVICE void wave_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

TENON_DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

// Kernels of one stream never overlap here.
TENON_DEVICE void await_inputs() {}
TENON_DEVICE void prefetch(const void* /*address*/) {}

template <int kWords>
TENON_DEVICE Words<kWords> load_once(const Words<kWords>* address) {
  using Vector = uint32_t __attribute__((ext_vector_type(kWords)));
  return __builtin_bit_cast(Words<kWords>,
                            __builtin_nontemporal_load(reinterpret_cast<const Vector*>(address)));
}

TENON_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TENON_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

/// Rounds to nearest even.
template <class T>
TENON_DEVICE uint32_t pack_pair(float low, float high) {
  using Native = std::conditional_t<std::is_same_v<T, Bf16>, __bf16, _Float16>;
  using Pair = Native __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, Pair{static_cast<Native>(low), static_cast<Native>(high)});
}

TENON_DEVICE float half_to_float(std::uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

namespace cdna {

TENON_DEVICE uint32_t ds_bpermute(int byte_address, uint32_t value) {
  return __builtin_amdgcn_ds_bpermute(byte_address, static_cast<int>(value));
}

/// Each byte of `selector` picks a byte: 0-3 from `low`, 4-7 from `high`.
TENON_DEVICE uint32_t perm(uint32_t high, uint32_t low, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

/// Converts the low byte.
TENON_DEVICE float cvt_f32_fp8(uint32_t word) {
  return __builtin_amdgcn_cvt_f32_fp8(static_cast<int>(word), 0);
}

/// Does not saturate.
TENON_DEVICE uint32_t cvt_pk_fp8_f32(float low, float high) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(low, high, 0, false);
}

template <class T>
TENON_DEVICE void mfma_16x16x16(float (&c)[4], Words<2> a, Words<2> b) {
  using Sums = float __attribute__((ext_vector_type(4)));
  Sums sums = {c[0], c[1], c[2], c[3]};
  if constexpr (std::is_same_v<T, Bf16>) {
    using Operand = short __attribute__((ext_vector_type(4)));
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Operand, a),
                                                     __builtin_bit_cast(Operand, b), sums, 0, 0, 0);
  } else {
    using Operand = _Float16 __attribute__((ext_vector_type(4)));
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Operand, a),
                                                 __builtin_bit_cast(Operand, b), sums, 0, 0, 0);
  }
  TENON_UNROLL
  for (int r = 0; r < 4; ++r) c[r] = sums[r];
}

/// The same registers hold twice the elements, and `c` the bits of int32 sums.
TENON_DEVICE void mfma_16x16x32_i8(float (&c)[4], Words<2> a, Words<2> b) {
  using Sums = int __attribute__((ext_vector_type(4)));
  const Sums sums = __builtin_amdgcn_mfma_i32_16x16x32_i8(
      __builtin_bit_cast(int64_t, a), __builtin_bit_cast(int64_t, b), __builtin_bit_cast(Sums, c), 0, 0, 0);
  __builtin_memcpy(c, &sums, sizeof(sums));
}

}  // namespace cdna
}  // namespace tenon::gpu
