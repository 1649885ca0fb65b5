// Per-head RMSNorm, RoPE and the KV cache write, in one launch; any of the steps may be left out.
//
//   (a, b) -> (a cos - b sin, b cos + a sin);   cache[slot] = value / scale
//
// q, k and v are [tokens, heads, D]; the cache has any layout of ops::CacheSide.
//
// A team of up to 64 lanes takes a head, eight elements a lane, and finds the other element of each pair by a
// shuffle; with kTwoWaves, for NVIDIA's heads over 256, through shared memory. A wider head of v is cut into
// slices, unless its scale needs all of it. With many tokens, a team goes through several heads of one token
// and one of q, k and v, which share their angles. A head is wholly in registers before any of it is written,
// so outputs may be inputs. kAligned says that every row, table and half of the rotated range starts on a
// multiple of eight elements. With kGathers the angles are still read one by one, as multimodal RoPE needs.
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
  int team_shift;   ///< A head has 2^team_shift lanes,
  int slice_shift;  ///< and one of v is 2^slice_shift slices, which count as heads.
  int run;          ///< The heads of a team
  int q_runs, k_runs;
  ops::Divisor runs;  ///< Of a token
  bool k_packs, v_packs;
};

template <class T, bool kAligned, bool kTwoWaves, bool kGathers = !kAligned>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kAligned ? 6 : 3)
    rope_kernel(const Release release, const RopeProblem problem, const Schedule schedule) {
  release_successor(release);
  const int team = 1 << schedule.team_shift;
  const int64_t item = (block_index() * kThreads + thread_index()) >> schedule.team_shift;
  const int64_t wanted =
      item <= INT32_MAX ? schedule.runs.divide(static_cast<int>(item)) : item / schedule.runs.value;
  const auto run = static_cast<int>(item - wanted * schedule.runs.value);
  // Every lane takes part in the shuffles, so those past the last token or head go on, and move nothing.
  const auto token = static_cast<int>(smaller<int64_t>(wanted, problem.tokens - 1));
  const bool is_q = run < schedule.q_runs;
  const bool is_v = run >= schedule.q_runs + schedule.k_runs;
  const int first = (run - (is_q   ? 0
                            : is_v ? schedule.q_runs + schedule.k_runs
                                   : schedule.q_runs)) *
                    schedule.run;
  const int shift = is_v ? schedule.slice_shift : 0;
  const int end = wanted > token ? 0
                  : is_q         ? problem.q_heads
                  : is_v         ? problem.v_heads << shift
                                 : problem.k_heads;
  const int d = 8 * (thread_index() & (team - 1));
  const int width = is_v ? problem.cache.v.head_size : problem.head_size;
  const ops::Rows source = is_q ? problem.q : is_v ? problem.v : problem.k;
  const auto dim_of = [&](int unit) { return d + 8 * team * (unit & ((1 << shift) - 1)); };
  const auto read = [&](int unit) {
    return load(source.row<T>(token, unit >> shift) + dim_of(unit), unit < end ? width - dim_of(unit) : 0,
                kAligned);
  };
  const auto* norm_weight = static_cast<const T*>(is_v   ? nullptr
                                                  : is_q ? problem.q_norm_weight
                                                         : problem.k_norm_weight);
  if (schedule.run == 1) {  // The indices may yet change, but seldom do.
    const auto [slot, row] = TokenIndices(problem, token);
    if (problem.rotary_width > 0 && d < problem.rotary_width / 2) {
      const int entry_bytes = problem.table_dtype == DType::F32 ? 4 : 2;
      for (const ops::Rows& table : {problem.cos, problem.sin})
        prefetch(static_cast<const char*>(table.data) + (table.offset(row) + d) * entry_bytes);
    }
    if (norm_weight != nullptr && d < width) prefetch(norm_weight + d);
    if (slot >= 0 && !is_q && first < end && d == 0) {
      const ops::CacheSide& side = is_v ? problem.cache.v : problem.cache.k;
      const int block = problem.cache.page.divide(slot);
      prefetch(static_cast<const char*>(side.data) +
               side.offset(block, first >> shift, slot - block * problem.cache.page.value) *
                   (ops::is_fp8(problem.cache.dtype) ? 1 : 2));
    }
  }
  grid_dependency_wait();

  Pack next = read(first);
  TENON_NO_UNROLL
  for (int unit = first + 2; unit < smaller(first + schedule.run, end); ++unit) {
    if (dim_of(unit) < width) prefetch(source.row<T>(token, unit >> shift) + dim_of(unit));
  }
  const Pack weight = load(norm_weight + d, norm_weight != nullptr ? width - d : 0, kAligned);
  const auto [slot, row] = TokenIndices(problem, token);
  const Angles angles =
      problem.rotary_width > 0 ? load_angles<T, !kGathers>(problem, token, row, d) : Angles{};
  const int last = first + (kTwoWaves ? 0 : schedule.run - 1);
  TENON_NO_UNROLL
  for (int unit = first; unit <= last; ++unit) {
    auto x = converted<Held<T>, T>(next);
    if (unit < last) next = read(unit + 1);
    if (problem.rotary_width > 0) {
      if (problem.q_norm_weight != nullptr || problem.k_norm_weight != nullptr) {
        const auto normalised = normalise<T, kTwoWaves>(x, weight, problem, team);
        if (norm_weight != nullptr) x = normalised;
      }
      const auto rotated = rotate_team<T, kAligned, kTwoWaves>(x, angles, problem, d);
      if (!is_v) x = rotated;
    }
    float amax = 0;
    if (problem.cache.k.token_scales || problem.cache.v.token_scales)
      amax = reduce_team<kTwoWaves>(amax_of(to_floats<Held<T>>(x)), team, Amax{});

    if (unit >= end) continue;
    const Pack result = converted<T, Held<T>>(x);
    if (is_q) {
      store(problem.q_out.row<T>(token, unit) + d, result, width - d, kAligned);
      if (problem.zeros.data != nullptr)
        store(problem.zeros.row<T>(token, unit) + d, Pack{}, width - d, kAligned);
    } else if (is_v) {
      if (slot >= 0)
        write_cache<T>(problem.cache, problem.cache.v, schedule.v_packs, slot, unit >> shift, dim_of(unit), x,
                       amax);
    } else if (slot >= 0 || !problem.caches) {
      if (problem.k_out.data != nullptr)
        store(problem.k_out.row<T>(token, unit) + d, result, width - d, kAligned);
      if (problem.caches)
        write_cache<T>(problem.cache, problem.cache.k, schedule.k_packs, slot, unit, d, x, amax);
    }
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

/// Of the lanes that hold so many elements, rounded up to a power of two
int lane_shift(int width) { return std::bit_width<unsigned>(larger(ceil_div(width, 8), 1) - 1); }

int team_shift(const RopeProblem& problem) {
  const ops::CacheSide& v = problem.cache.v;
  return lane_shift(v.token_scales ? larger(problem.head_size, v.head_size) : problem.head_size);
}

void launch_rope(const RopeProblem& problem, const ops::Launch& launch) {
  const int cache_bytes = size_of(problem.cache.dtype);
  const int shift = team_shift(problem), run = launch.config.block_m;
  const int slice_shift = larger(lane_shift(problem.cache.v.head_size) - shift, 0);
  const int q_runs = ceil_div(problem.q_heads, run), k_runs = ceil_div(problem.k_heads, run);
  const Schedule schedule{shift,
                          slice_shift,
                          run,
                          q_runs,
                          k_runs,
                          ops::Divisor(q_runs + k_runs + ceil_div(problem.v_heads << slice_shift, run)),
                          problem.caches && problem.cache.k.packs_dims(cache_bytes),
                          problem.caches && problem.cache.v.packs_dims(cache_bytes)};
  const int64_t threads = int64_t{problem.tokens} * schedule.runs.value << shift;
  with_16_bit_type(problem.dtype, [&]<class T>(T /*tag*/) {
    constexpr bool kWide = 8 * kWave < ops::kMaxHeadSize;
    const bool aligned = is_aligned(problem), one_axis = problem.axes == nullptr;
    const auto narrow = !aligned   ? rope_kernel<T, false, false>
                        : one_axis ? rope_kernel<T, true, false>
                                   : rope_kernel<T, true, false, true>;
    const auto wide = aligned && one_axis ? rope_kernel<T, true, kWide> : rope_kernel<T, false, kWide>;
    launch_kernel(1 << shift > kWave ? wide : narrow, {ceil_div(threads, kThreads), kThreads}, launch,
                  Release{}, problem, schedule);
  });
}

/// Longer runs save instructions, once single heads would more than fill the SMs.
double cost(const RopeProblem& problem, const ops::DeviceInfo& device, const Config& config) {
  const int team = 1 << team_shift(problem);
  if (config.block_m == 1) return 1;
  if (team > kWave) return ops::kUnfit;
  return 2048.0 * device.sms /
         (1.0 * team * problem.tokens * (problem.q_heads + problem.k_heads + problem.v_heads));
}

/// block_m is the heads of a team.
constexpr Config kConfigs[] = {{.block_m = 1}, {.block_m = 4}};
const ops::Entry<ops::RopeProblem> kEntry(
    {.name = "gpu.rope", .configs = kConfigs, .cost = cost, .launch = launch_rope});

}  // namespace
}  // namespace tenon::gpu
