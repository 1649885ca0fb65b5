// Per-head RMSNorm, RoPE and the KV cache write, in one launch; any of the steps may be left out.
//
//   (a, b) -> (a cos - b sin, b cos + a sin);   cache[slot] = value / scale
//
// q, k and v are [tokens, heads, D]; the cache has any layout of ops::CacheSide.
//
// A team of up to 64 lanes owns one head of one token, eight elements a lane, and finds the other element of
// each pair by a shuffle; with kTwoWaves, for NVIDIA's heads over 256, through shared memory. A head is
// wholly in registers before any of it is written, so outputs may be inputs. kAligned says that every row,
// table and half of the rotated range starts on a multiple of eight elements.
#include <bit>

#include "core/kernel.h"
#include "gpu/rope/rotate.h"
#include "ops/rope/problem.h"

namespace tenon::gpu {
namespace {

constexpr int kThreads = 128;

template <bool kTwoWaves, class Combine>
TENON_DEVICE float reduce_team(float value, int team, Combine combine) {
  if constexpr (kTwoWaves) {
    __shared__ float partials[kThreads / kWave];  // A kernel makes one reduction of each kind.
    value = reduce_group(value, kWave, combine);
    if (lane() == 0) partials[wave_index()] = value;
    __syncthreads();
    return combine(value, partials[wave_index() ^ 1]);
  } else {
    return reduce_group(value, team, combine);
  }
}

template <class T, bool kAligned, bool kTwoWaves>
TENON_DEVICE Raw<Held<T>> rotate_team(const Raw<Held<T>>& raw, const Angles& angles,
                                      const RopeProblem& problem, int d) {
  if constexpr (kTwoWaves) {
    __shared__ Raw<Held<T>> packs[kThreads];
    packs[thread_index()] = raw;
    __syncthreads();
    const Raw<Held<T>>* head = &packs[thread_index() - d / 8];
    return rotate<T, kAligned>(raw, angles, problem, d, [&](int pack) { return head[pack]; });
  } else {
    return rotate<T, kAligned>(raw, angles, problem, d);
  }
}

template <class T, bool kTwoWaves>
TENON_DEVICE Raw<Held<T>> normalise(const Raw<Held<T>>& raw, const Pack& raw_weight,
                                    const RopeProblem& problem, int team) {
  Floats x = to_floats<Held<T>>(raw);
  const Floats weight = to_floats<T>(raw_weight);
  float squares = 0;
  TENON_UNROLL
  for (const float value : x.v) squares += value * value;
  const float scale =
      rms_scale(reduce_team<kTwoWaves>(squares, team, Sum{}), problem.head_size, problem.norm_eps);
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) x.v[e] = x.v[e] * scale * weight.v[e];
  return held<T>(x);
}

/// Stores elements d..d+7 of a head. `amax` is the whole head's, if the side has a scale for each token.
template <class T>
TENON_DEVICE void write_cache(const ops::Cache& cache, const ops::CacheSide& side, bool packs, int slot,
                              int head, int d, const Raw<Held<T>>& raw, float amax) {
  const int block = cache.page.divide(slot);
  const int token = slot - block * cache.page.value;
  if (side.scale == nullptr && packs && !ops::is_fp8(cache.dtype)) {
    T* target = static_cast<T*>(side.data) + side.offset(block, head, token) + side.dim_offset(d);
    return store(target, converted<T, Held<T>>(raw), side.head_size - d, true);
  }
  float scale = 1;
  if (side.token_scales) {
    scale = amax < INFINITY ? fmaxf(amax, ops::kMinAmax) / kFp8Max : ops::kNan;
    if (d == 0) *side.scale_at(block, head, token) = scale;
  } else if (side.scale != nullptr) {
    scale = *side.scale;
  }
  const Floats x = scaled(to_floats<Held<T>>(raw), 1 / scale);

  const auto put = [&]<class Stored>(Stored* data, const Raw<Stored>& stored) {
    Stored* target = data + side.offset(block, head, token) + side.dim_offset(d);
    if (packs) {
      store(target, stored, side.head_size - d, true);
    } else {
      scatter(target, stored, side.head_size - d, side.dim_shift > 0 ? 1 : side.dim_stride);
    }
  };
  if (ops::is_fp8(cache.dtype)) {
    put(static_cast<Fp8*>(side.data), from_floats<Fp8>(x));
  } else {
    put(static_cast<T*>(side.data), side.scale != nullptr ? from_floats<T>(x) : converted<T, Held<T>>(raw));
  }
}

struct Schedule {
  int team;  ///< Lanes for a head; a power of two
  bool k_packs, v_packs;
};

template <class T, bool kAligned, bool kTwoWaves>
__global__ void __launch_bounds__(kThreads) rope_kernel(const RopeProblem problem, const Schedule schedule) {
  const int all_heads = problem.q_heads + problem.k_heads + problem.v_heads;
  const int64_t item = block_index() * (kThreads / schedule.team) + thread_index() / schedule.team;
  // Every lane takes part in the shuffles, so those past the last token repeat it and write nothing.
  const bool live = item / all_heads < problem.tokens;
  const int token = live ? static_cast<int>(item / all_heads) : problem.tokens - 1;
  int head = static_cast<int>(item % all_heads);
  const bool is_q = head < problem.q_heads;
  const bool is_v = head >= problem.q_heads + problem.k_heads;
  head -= is_q ? 0 : is_v ? problem.q_heads + problem.k_heads : problem.q_heads;
  const int d = 8 * (thread_index() % schedule.team);
  const int count = (is_v ? problem.cache.v.head_size : problem.head_size) - d;
  const T* source = is_q   ? problem.q.row<T>(token, head)
                    : is_v ? problem.v.row<T>(token, head)
                           : problem.k.row<T>(token, head);
  const auto* norm_weight = static_cast<const T*>(is_v   ? nullptr
                                                  : is_q ? problem.q_norm_weight
                                                         : problem.k_norm_weight);
  grid_dependency_wait();

  auto x = converted<Held<T>, T>(load(source + d, count, kAligned));
  const Pack weight = load(norm_weight + d, norm_weight != nullptr ? count : 0, kAligned);
  const auto [slot, row] = TokenIndices(problem, token);
  if (problem.rotary_width > 0) {
    const Angles angles = load_angles<T, kAligned>(problem, row, d);
    if (problem.q_norm_weight != nullptr || problem.k_norm_weight != nullptr) {
      const auto normalised = normalise<T, kTwoWaves>(x, weight, problem, schedule.team);
      if (norm_weight != nullptr) x = normalised;
    }
    const auto rotated = rotate_team<T, kAligned, kTwoWaves>(x, angles, problem, d);
    if (!is_v) x = rotated;
  }
  float amax = 0;
  if (problem.cache.k.token_scales || problem.cache.v.token_scales) {
    amax = reduce_team<kTwoWaves>(amax_of(to_floats<Held<T>>(x)), schedule.team, Amax{});
  }

  if (!live) return;
  const Pack result = converted<T, Held<T>>(x);
  if (is_q) {
    store(problem.q_out.row<T>(token, head) + d, result, count, kAligned);
    if (problem.zeros.data != nullptr) store(problem.zeros.row<T>(token, head) + d, Pack{}, count, kAligned);
  } else if (is_v) {
    if (slot >= 0) write_cache<T>(problem.cache, problem.cache.v, schedule.v_packs, slot, head, d, x, amax);
  } else if (slot >= 0 || !problem.caches) {
    if (problem.k_out.data != nullptr) store(problem.k_out.row<T>(token, head) + d, result, count, kAligned);
    if (problem.caches)
      write_cache<T>(problem.cache, problem.cache.k, schedule.k_packs, slot, head, d, x, amax);
  }
}

bool is_aligned(const RopeProblem& problem) {
  bool aligned = problem.head_size % 8 == 0 && problem.cache.v.head_size % 8 == 0;
  for (const ops::Rows& rows : {problem.q, problem.k, problem.v, problem.q_out, problem.k_out, problem.zeros})
    aligned &= rows.aligned(2);
  for (const void* weight : {problem.q_norm_weight, problem.k_norm_weight})
    aligned &= ops::is_aligned(weight, 16);
  return aligned && has_aligned_rotation(problem);
}

void launch_rope(const RopeProblem& problem, const ops::Launch& launch) {
  const int cache_bytes = size_of(problem.cache.dtype);
  const int widest = larger(problem.head_size, problem.cache.v.head_size);
  const Schedule schedule{static_cast<int>(std::bit_ceil<unsigned>(ceil_div(widest, 8))),
                          problem.caches && problem.cache.k.packs_dims(cache_bytes),
                          problem.caches && problem.cache.v.packs_dims(cache_bytes)};
  const int64_t items = int64_t{problem.tokens} * (problem.q_heads + problem.k_heads + problem.v_heads);
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    constexpr bool kWide = 8 * kWave < ops::kMaxHeadSize;
    const bool aligned = is_aligned(problem);
    const auto narrow = aligned ? rope_kernel<T, true, false> : rope_kernel<T, false, false>;
    const auto wide = aligned ? rope_kernel<T, true, kWide> : rope_kernel<T, false, kWide>;
    launch_kernel(schedule.team > kWave ? wide : narrow,
                  {ceil_div(items, kThreads / schedule.team), kThreads}, launch, problem, schedule);
  });
}

const ops::Entry<ops::RopeProblem> kEntry({.name = "gpu.rope", .launch = launch_rope});

}  // namespace
}  // namespace tenon::gpu
