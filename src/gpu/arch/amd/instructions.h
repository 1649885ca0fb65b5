// The CDNA instructions that src/gpu/ uses, for gfx942 and gfx950.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#include "gpu/arch/types.h"

#define TENON_DEVICE __device__ inline __attribute__((always_inline))
#define TENON_UNROLL _Pragma("unroll")
#define TENON_PRAGMA(text) _Pragma(#text)
#define TENON_UNROLL_BY(count) TENON_PRAGMA(unroll count)
#define TENON_NO_UNROLL TENON_UNROLL_BY(1)
/// HIP's second bound counts waves on each of a CU's four SIMDs.
#define TENON_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, ((threads) * (blocks) + 255) / 256)

// The host's pass serves both targets and sees gfx942, so a launcher must ask ops::DeviceInfo instead.
#ifdef __gfx950__
#define TENON_GFX950
#endif

namespace tenon::gpu {

template <class Element, int kCount>
using Vector = Element __attribute__((ext_vector_type(kCount)));

template <class Layout>
TENON_DEVICE Layout& large_smem() {
  __shared__ Layout layout;
  return layout;
}

/// A wave runs in lockstep, so this only keeps memory accesses on their side of it.
TENON_DEVICE void wave_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/// Hides HIP's own, which leaves the wait for LDS to the compiler: clang 22 omits it on some paths of a loop.
TENON_DEVICE void __syncthreads() {  // NOLINT(bugprone-reserved-identifier, readability-identifier-naming)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_waitcnt(0xc07f);  // lgkmcnt(0)
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TENON_DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }
TENON_DEVICE int count_lanes(bool condition) {
  return __builtin_popcountll(__builtin_amdgcn_ballot_w64(condition));
}

// Hints, which change no result. The compiler tends to delay a load, or an addition, until its use, which
// undoes a software pipeline.

/// No instruction moves across this point.
TENON_DEVICE void sched_barrier() { __builtin_amdgcn_sched_barrier(0); }
/// `value` is in a register at this point, and nothing is worked out from it any earlier.
template <class Word>
TENON_DEVICE void fence_operand(Word& value) {
  asm volatile("" : "+v"(value));
}

// There is no PDL: kernels of one stream never overlap.
template <class... Params>
TENON_DEVICE void grid_dependency_wait(const Params&... /*params*/) {}
TENON_DEVICE void release_successor(Release /*release*/) {}
TENON_DEVICE void prefetch(const void* /*address*/) {}
TENON_DEVICE void prefetch_range(const void* /*address*/, int /*bytes*/) {}

TENON_DEVICE int load_counter(const int* counter) {
  return __hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}
TENON_DEVICE int count_arrival(int* counter, int term) {
  return __hip_atomic_fetch_add(counter, term, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}
TENON_DEVICE int count_round(int* counter, int period) {
  return static_cast<int>(__builtin_amdgcn_atomic_inc32(reinterpret_cast<unsigned*>(counter), period - 1,
                                                        __ATOMIC_RELAXED, "agent"));
}

/// Names the address space, or a pointer that came from another lane gives a flat load, which every wait for
/// shared memory then waits for too.
template <int kWords>
TENON_DEVICE Words<kWords> load_once(const Words<kWords>* address) {
  using Global = const __attribute__((address_space(1))) Vector<uint32_t, kWords>*;
  const auto global = (Global)address;  // NOLINT(google-readability-casting): no named cast does this
  return __builtin_bit_cast(Words<kWords>, __builtin_nontemporal_load(global));
}

TENON_DEVICE Words<4> load_briefly(const Words<4>* address) { return *address; }

TENON_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TENON_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

/// For numbers without a sign, which order like their bits. NaN if either is.
TENON_DEVICE float larger_magnitude(float a, float b) {
  return __builtin_bit_cast(
      float, __builtin_elementwise_max(__builtin_bit_cast(uint32_t, a), __builtin_bit_cast(uint32_t, b)));
}

/// A float's bits, with the nearest bf16 in their high half.
constexpr uint32_t rounded_to_bf16(float x) {
  const auto bits = __builtin_bit_cast(uint32_t, x);
  return __builtin_isnan(x) != 0 ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
}
static_assert(rounded_to_bf16(0x1.01p0F) >> 16 == 0x3f80 && rounded_to_bf16(0x1.03p0F) >> 16 == 0x3f82 &&
              rounded_to_bf16(-0x1.0102p0F) >> 16 == 0xbf81 && rounded_to_bf16(0x1.ffp127F) >> 16 == 0x7f80);

/// Rounds to nearest even.
template <class T>
TENON_DEVICE uint32_t pack_pair(float low, float high) {
#ifndef TENON_GFX950
  // gfx942 has no instruction for bf16, and compilers before clang 19 truncate.
  if (std::is_same_v<T, Bf16>)
    return __builtin_amdgcn_perm(rounded_to_bf16(high), rounded_to_bf16(low), 0x07060302);
#endif
  using Native = std::conditional_t<std::is_same_v<T, Bf16>, __bf16, _Float16>;
  return __builtin_bit_cast(uint32_t,
                            __builtin_convertvector(Vector<float, 2>{low, high}, Vector<Native, 2>));
}

TENON_DEVICE float half_to_float(std::uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

namespace cdna {

TENON_DEVICE uint32_t ds_bpermute(int byte_address, uint32_t value) {
  return __builtin_amdgcn_ds_bpermute(byte_address, static_cast<int>(value));
}

/// The value of the lane that a DPP control names, or 0 if it names none.
template <int kControl>
TENON_DEVICE uint32_t dpp(uint32_t value) {
  return __builtin_amdgcn_update_dpp(0, static_cast<int>(value), kControl, 0xf, 0xf, true);
}

/// Into a scalar register.
template <int kLane>
TENON_DEVICE uint32_t readlane(uint32_t value) {
  return kLane == 0 ? __builtin_amdgcn_readfirstlane(static_cast<int>(value))
                    : __builtin_amdgcn_readlane(static_cast<int>(value), kLane);
}

/// Each byte of `selector` picks a byte: 0-3 from `low`, 4-7 from `high`.
TENON_DEVICE uint32_t perm(uint32_t high, uint32_t low, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

/// Does not saturate.
TENON_DEVICE uint32_t cvt_pk_fp8_f32(float low, float high) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(low, high, 0, false);
}

/// Sets c = instruction(a, b, c), with the registers seen as the types that it takes.
template <class Operand, class Sum, int kWords, class Instruction>
TENON_DEVICE void accumulate(float (&c)[4], Words<kWords> a, Words<kWords> b, Instruction instruction) {
  const Vector<float, 4> before = {c[0], c[1], c[2], c[3]};
  // By way of a vector: an int64_t made straight from two words makes the compiler load them a second time.
  const auto operand = [](const Words<kWords>& words) {
    Vector<uint32_t, kWords> vector = {};
    TENON_UNROLL
    for (int w = 0; w < kWords; ++w) vector[w] = words.word[w];
    return __builtin_bit_cast(Operand, vector);
  };
  const Vector<Sum, 4> sums = instruction(operand(a), operand(b), __builtin_bit_cast(Vector<Sum, 4>, before));
  const auto after = __builtin_bit_cast(Vector<float, 4>, sums);
  TENON_UNROLL
  for (int r = 0; r < 4; ++r) c[r] = after[r];
}

#define TENON_MFMA(name, ...)                                                            \
  [](auto x, auto y, auto sums) {                                                        \
    return __builtin_amdgcn_mfma_##name(x, y, sums, 0, 0, 0 __VA_OPT__(, ) __VA_ARGS__); \
  }

#ifdef TENON_GFX950

/// v_mfma_f32_16x16x32 for 16-bit T. For I8 it is v_mfma_i32_16x16x64_i8, and `c` holds the bits of int32
/// sums.
template <class T>
TENON_DEVICE void mfma_16_bytes(float (&c)[4], Words<4> a, Words<4> b) {
  if constexpr (std::is_same_v<T, Bf16>) {
    accumulate<Vector<__bf16, 8>, float>(c, a, b, TENON_MFMA(f32_16x16x32_bf16));
  } else if constexpr (std::is_same_v<T, F16>) {
    accumulate<Vector<_Float16, 8>, float>(c, a, b, TENON_MFMA(f32_16x16x32_f16));
  } else {
    accumulate<Vector<int, 4>, int>(c, a, b, TENON_MFMA(i32_16x16x64_i8));
  }
}

/// v_mfma_f32_16x16x128_f8f6f4 on e4m3, which scales of 0 select. Any other constant gives v_mfma_scale, and
/// clang 20 and 21 then put it where the hardware reads 0.
TENON_DEVICE void mfma_16x16x128_fp8(float (&c)[4], Words<8> a, Words<8> b) {
  accumulate<Vector<int, 8>, float>(c, a, b, TENON_MFMA(scale_f32_16x16x128_f8f6f4, 0, 0, 0));
}

/// v_permlane16_swap and v_permlane32_swap. In runs of kLanes lanes, the odd runs of `first` change places
/// with the even runs of `second`.
template <int kLanes>
TENON_DEVICE Words<2> permlane_swap(uint32_t first, uint32_t second) {
  return __builtin_bit_cast(Words<2>, kLanes == 16
                                          ? __builtin_amdgcn_permlane16_swap(first, second, false, false)
                                          : __builtin_amdgcn_permlane32_swap(first, second, false, false));
}

/// v_cvt_scalef32_pk_f16_fp8 on a half of the word, with a scale of 1.
TENON_DEVICE uint32_t cvt_pk_f16_fp8(uint32_t word, int half) {
  return __builtin_bit_cast(uint32_t, half == 0 ? __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1, false)
                                                : __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1, true));
}

/// v_cvt_scalef32_pk_bf16_fp8, likewise.
TENON_DEVICE uint32_t cvt_pk_bf16_fp8(uint32_t word, int half) {
  return __builtin_bit_cast(uint32_t, half == 0 ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1, false)
                                                : __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1, true));
}

/// v_cvt_scalef32_pk_bf16_fp4 on a byte of the word, the low nibble first. Only the scale's exponent counts.
template <int kByte>
TENON_DEVICE uint32_t cvt_pk_bf16_fp4(uint32_t word, float scale) {
  return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, kByte));
}

#else

/// v_mfma_f32_16x16x16 for 16-bit T, and v_mfma_f32_16x16x32_fp8_fp8. For I8 it is v_mfma_i32_16x16x32_i8,
/// and `c` holds the bits of int32 sums.
template <class T>
TENON_DEVICE void mfma_8_bytes(float (&c)[4], Words<2> a, Words<2> b) {
  if constexpr (std::is_same_v<T, Bf16>) {
    accumulate<Vector<short, 4>, float>(c, a, b, TENON_MFMA(f32_16x16x16bf16_1k));
  } else if constexpr (std::is_same_v<T, F16>) {
    accumulate<Vector<_Float16, 4>, float>(c, a, b, TENON_MFMA(f32_16x16x16f16));
  } else if constexpr (std::is_same_v<T, Fp8>) {
    accumulate<int64_t, float>(c, a, b, TENON_MFMA(f32_16x16x32_fp8_fp8));
  } else {
    accumulate<int64_t, int>(c, a, b, TENON_MFMA(i32_16x16x32_i8));
  }
}

/// Converts a half of the word.
TENON_DEVICE FloatPair cvt_pk_f32_fp8(uint32_t word, int half) {
  const auto bits = static_cast<int>(word);
  return __builtin_bit_cast(FloatPair, half == 0 ? __builtin_amdgcn_cvt_pk_f32_fp8(bits, false)
                                                 : __builtin_amdgcn_cvt_pk_f32_fp8(bits, true));
}

/// Rounds toward zero.
TENON_DEVICE uint32_t cvt_pkrtz_f16_f32(float low, float high) {
  return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_pkrtz(low, high));
}

#endif
#undef TENON_MFMA

}  // namespace cdna
}  // namespace tenon::gpu
