// Stands in for src/gpu/arch/{cuda,amd}/instructions.h, and for the keywords of CUDA and HIP.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call fmaxf and the like unqualified

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>
#include <vector>

#include "gpu/arch/types.h"
#include "wave_model/cdna_hardware.h"
#include "wave_model/hardware.h"
#include "wave_model/scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __global__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static
inline void __syncthreads() { tenon::model::barrier(); }
inline int atomicAdd(int* word, int term) { return std::exchange(*word, *word + term); }
template <class Word>
Word atomicMax(Word* word, Word value) {
  return std::exchange(*word, *word < value ? value : *word);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
#define TENON_DEVICE inline
#define TENON_UNROLL
#define TENON_UNROLL_BY(count)
#define TENON_NO_UNROLL
#define TENON_LAUNCH_BOUNDS(threads, blocks)

namespace tenon::gpu {

// Hints that only AMD's compiler needs.
TENON_DEVICE void sched_barrier() {}
template <class Word>
TENON_DEVICE void fence_operand(Word& /*value*/) {}

template <class T>
inline constexpr model::Format kFormat = std::is_same_v<T, Bf16> ? model::Format::Bf16 : model::Format::F16;

#if defined(TENON_MODEL_AMD) && !defined(TENON_GFX950)
template <>
inline constexpr model::Format kFormat<Fp8> = model::Format::E4m3fnuz;
#else
template <>
inline constexpr model::Format kFormat<Fp8> = model::Format::E4m3fn;
#endif
template <>
inline constexpr model::Format kFormat<I8> = model::Format::I8;

template <class Layout>
Layout& large_smem() {
  __shared__ Layout layout;
  return layout;
}

inline void wave_sync() { model::execute(model::wave_barrier, nullptr); }
inline int count_lanes(bool condition) {
  int votes = condition ? 1 : 0;
  model::execute(model::count_votes, &votes);
  return votes;
}
inline bool any_lane(bool condition) { return count_lanes(condition) > 0; }
template <class... Params>
void grid_dependency_wait(const Params&... /*params*/) {}
inline void release_successor(Release /*release*/) {}
inline void prefetch(const void* /*address*/) {}
inline void prefetch_range(const void* /*address*/, int /*bytes*/) {}

#ifndef TENON_MODEL_AMD
/// A thread's chunks land as late as they may, and their places hold NaN until then.
inline std::vector<std::pair<Pack*, Pack>>& staged_chunks() {
  static std::array<std::vector<std::pair<Pack*, Pack>>, 1024> of_threads;
  return of_threads.at(threadIdx.x);
}
inline Pack* stage_base(Pack* own) { return own; }
inline void stage_chunk(Pack* target, const void* source, bool live) {
  staged_chunks().emplace_back(target, live ? *static_cast<const Pack*>(source) : Pack{});
  *target = {~0U, ~0U, ~0U, ~0U};
}
inline void stage_shared_chunk(Pack* target, const void* source, bool live) {
  stage_chunk(target, source, live);
}
inline void wait_staged() {
  for (const auto& [target, chunk] : staged_chunks()) *target = chunk;
  staged_chunks().clear();
}
#endif

inline int count_arrival(int* counter, int term) { return atomicAdd(counter, term); }
/// Other lanes run first, so that one which polls does not keep them from it.
inline int load_counter(const int* counter) {
  bool others_ran = false;
  model::defer([&] { others_ran = true; });
  model::wait_until([&] { return others_ran; });
  return *counter;
}
inline int count_round(int* counter, int period) { return std::exchange(*counter, (*counter + 1) % period); }

template <int kWords>
Words<kWords> load_once(const Words<kWords>* address) {
  return *address;
}
inline Words<4> load_briefly(const Words<4>* address) { return *address; }

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float larger_magnitude(float a, float b) {
  return __builtin_bit_cast(uint32_t, a) > __builtin_bit_cast(uint32_t, b) ? a : b;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <class T>
uint32_t pack_pair(float low, float high) {
  return model::encode(kFormat<T>, low) | model::encode(kFormat<T>, high) << 16;
}

inline float half_to_float(std::uint16_t bits) { return model::decode(model::Format::F16, bits); }

inline uint32_t read_lane(uint32_t value, int source) {
  model::ShuffleOperands operands{value, source, 0};
  model::execute(model::shuffle, &operands);
  return operands.result;
}

inline uint32_t byte_of(uint32_t low, uint32_t high, uint32_t index) {
  return (index < 4 ? low : high) >> (index % 4 * 8) & 0xff;
}

#ifdef TENON_MODEL_AMD

namespace cdna {

inline uint32_t ds_bpermute(int byte_address, uint32_t value) { return read_lane(value, byte_address / 4); }

template <int kControl>
uint32_t dpp(uint32_t value) {
  model::DppOperands operands{kControl, value, 0};
  model::execute(model::mov_dpp, &operands);
  return operands.result;
}

template <int kLane>
uint32_t readlane(uint32_t value) {
  return read_lane(value, kLane);
}

inline uint32_t perm(uint32_t high, uint32_t low, uint32_t selector) {
  return model::perm_b32(high, low, selector);
}

inline uint32_t cvt_pk_fp8_f32(float low, float high) {
  return model::encode(kFormat<Fp8>, low) | model::encode(kFormat<Fp8>, high) << 8;
}

inline FloatPair fp8_pair(uint32_t word, int half) {
  const uint32_t bytes = half == 0 ? word : word >> 16;
  return {model::decode(kFormat<Fp8>, bytes & 0xff), model::decode(kFormat<Fp8>, bytes >> 8 & 0xff)};
}

template <class T, int kWords>
void mfma(model::Instruction instruction, float (&c)[4], const Words<kWords>& a, const Words<kWords>& b) {
  model::MatrixOperands operands{kFormat<T>, a.word, b.word, c};
  model::execute(instruction, &operands);
}

#ifdef TENON_GFX950

template <class T>
void mfma_16_bytes(float (&c)[4], Words<4> a, Words<4> b) {
  static_assert(!std::is_same_v<T, Fp8>, "no MFMA takes 16 bytes of fp8 from a lane");
  mfma<T>(model::mfma_16_bytes, c, a, b);
}

inline void mfma_16x16x128_fp8(float (&c)[4], Words<8> a, Words<8> b) {
  mfma<Fp8>(model::mfma_32_bytes, c, a, b);
}

template <int kLanes>
Words<2> permlane_swap(uint32_t first, uint32_t second) {
  model::SwapOperands operands = {first, second};
  model::execute(kLanes == 16 ? model::permlane16_swap : model::permlane32_swap, &operands);
  return {operands[0], operands[1]};
}

inline uint32_t cvt_pk_f16_fp8(uint32_t word, int half) {
  const FloatPair pair = fp8_pair(word, half);
  return pack_pair<F16>(pair.low, pair.high);
}

inline uint32_t cvt_pk_bf16_fp8(uint32_t word, int half) {
  const FloatPair pair = fp8_pair(word, half);
  return pack_pair<Bf16>(pair.low, pair.high);
}

template <int kByte>
uint32_t cvt_pk_bf16_fp4(uint32_t word, float scale) {
  const uint32_t byte = word >> (8 * kByte) & 0xff;
  return model::scaled_fp4_as_bf16(byte % 16, scale) | model::scaled_fp4_as_bf16(byte / 16, scale) << 16;
}

#else

template <class T>
void mfma_8_bytes(float (&c)[4], Words<2> a, Words<2> b) {
  mfma<T>(model::mfma_8_bytes, c, a, b);
}

inline FloatPair cvt_pk_f32_fp8(uint32_t word, int half) { return fp8_pair(word, half); }

inline uint32_t cvt_pkrtz_f16_f32(float low, float high) {
  return model::f16_toward_zero(low) | model::f16_toward_zero(high) << 16;
}

#endif

}  // namespace cdna

#else

namespace ptx {

inline uint32_t shfl_idx(uint32_t value, int lane) { return read_lane(value, lane); }
inline uint32_t shfl_bfly(uint32_t value, int mask) {
  return read_lane(value, static_cast<int>(threadIdx.x) ^ mask);
}

inline uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> (4 * i) & 15;
    const uint32_t byte = byte_of(a, b, nibble % 8);
    result |= (nibble < 8 ? byte : byte / 128 * 255) << (8 * i);
  }
  return result;
}

inline uint32_t redux_max(uint32_t value) {
  for (int mask = 1; mask < 32; mask *= 2) value = std::max(value, shfl_bfly(value, mask));
  return value;
}

inline uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  const auto half = [](uint32_t word, int shift) {
    return model::decode(model::Format::Bf16, word >> shift & 0xffff);
  };
  return pack_pair<Bf16>(half(a, 0) * half(b, 0), half(a, 16) * half(b, 16));
}

inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto value = [&](uint32_t word) {
      return model::decode(model::Format::Bf16, word >> shift & 0xffff);
    };
    return fmaf(value(a), value(b), value(c));
  };
  return pack_pair<Bf16>(half(0), half(16));
}

inline uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) { return (a & b) | c; }

inline uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    return half_to_float(a >> shift) * half_to_float(b >> shift) + half_to_float(c >> shift);
  };
  return pack_pair<F16>(half(0), half(16));
}

inline uint32_t set_abs_gt_f16x2(uint32_t a, uint32_t b) {
  const auto half = [&](int shift) {
    return fabsf(half_to_float(a >> shift)) > half_to_float(b >> shift) ? 0xffffU << shift : 0;
  };
  return half(0) | half(16);
}

inline uint32_t cvt_satfinite_e4m3x2(float low, float high) {
  const auto convert = [](float x) {
    return model::encode(model::Format::E4m3fn, fabsf(x) > 448 ? copysignf(448, x) : x);
  };
  return convert(low) | convert(high) << 8;
}

template <bool kTransposed>
Pack ldmatrix(const Pack* row) {
  Pack pack{};
  model::MatrixMove operands{const_cast<Pack*>(row), pack.word, false, kTransposed};
  model::execute(model::move_matrices, &operands);
  return pack;
}

template <class T>
void mma_m16n8k16(float (&c)[2][2], Words<4> a, Words<2> b) {
  model::MatrixOperands operands{kFormat<T>, a.word, b.word, reinterpret_cast<float*>(c)};
  model::execute(model::mma_m16n8k16, &operands);
}

inline void mma_m16n8k32_s8(float (&c)[2][2], Words<4> a, Words<2> b) { mma_m16n8k16<I8>(c, a, b); }

// As on sm_89, so that the tiled GEMMs test this path. The other kernels test sm_80's.
#define TENON_HAS_FP8_MMA
inline void mma_m16n8k32_e4m3(float (&c)[2][2], Words<4> a, Words<2> b) { mma_m16n8k16<Fp8>(c, a, b); }

}  // namespace ptx

#endif

}  // namespace tenon::gpu
