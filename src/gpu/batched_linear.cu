// MLA's small batched products, on fp8 or MXFP4 weights.
//
//   out[b, m, n] = (sum over groups g of s[b, m, g] * ws[b, n, g] * sum_{k in g} Q(x)[b, m, k] * w[b, n, k] +
//   bias) / out_scale
//
// x, the weight and its scales have any strides. The codes of both formats are exact in fp16, so that is what
// the matrix cores multiply.
//
// A wave computes 16 rows by 32 columns of one batch. If that leaves the GPU idle, the waves of a block
// instead take the groups of one such tile in turn, and add their sums in a fixed order. For each group it
// reads its rows of x once for their amax and again, from cache, to quantise them; the scales are applied in
// fp32.
#include "gpu/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

using ops::BatchedLinearProblem;

constexpr int kThreads = 128;
constexpr int kWaves = kThreads / kWave;
constexpr int kColumns = 32;
constexpr int kTiles = kColumns / kLaneRows;

struct Alignment {
  bool x, weight;
};

template <class T>
TENON_DEVICE Raw<T> load_strided(const ops::Strided3& tensor, int batch, int row, int column, int count,
                                 bool aligned) {
  const T* source = static_cast<const T*>(tensor.data) + tensor.offset(batch, row, column);
  return aligned ? load(source, count, true) : gather(source, count, tensor.column_stride);
}

/// Rounds values that are already divided by their scale to codes.
template <bool kFp4>
TENON_DEVICE Pack to_codes(Floats x) {
  if constexpr (kFp4) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) x.v[e] = ops::from_e2m1(ops::to_e2m1(x.v[e]));
    return from_floats<F16>(x);
  } else {
    return widen(from_floats<Fp8>(x));
  }
}

template <bool kFp4>
TENON_DEVICE Pack load_weights(const BatchedLinearProblem& p, int batch, int n, int k, bool aligned) {
  if constexpr (!kFp4) return widen(load_strided<Fp8>(p.weight, batch, n, k, p.k - k, aligned));
  const uint32_t nibbles =
      load_strided<I8>(p.weight, batch, n, k / 2, smaller((p.k - k) / 2, 4), false).word[0];
  Floats values;
  TENON_UNROLL
  for (int e = 0; e < 8; ++e) values.v[e] = ops::from_e2m1(static_cast<int>(nibbles >> (4 * e) & 15));
  return from_floats<F16>(values);
}

template <class T, bool kFp4>
__global__ void __launch_bounds__(kThreads)
    batched_linear_kernel(const BatchedLinearProblem p, const Alignment aligned, const bool splits) {
  const int64_t wave = splits ? block_index() : block_index() * kWaves + wave_index();
  const int first_n = static_cast<int>(wave % ceil_div(p.n, kColumns)) * kColumns;
  const int64_t strip = wave / ceil_div(p.n, kColumns);
  const int first_m = static_cast<int>(strip % ceil_div(p.m, 16)) * 16;
  await_inputs();
  if (strip / ceil_div(p.m, 16) >= p.batch) return;
  const auto batch = static_cast<int>(strip / ceil_div(p.m, 16));
  const auto row_of = [&](int i) { return first_m + i * kLaneRows + lane_row(); };
  const auto column_of = [&](int t, int j) {
    return first_n + t * kLaneRows + kLaneColumns * lane_quad() + j;
  };
  const auto load_x = [&](int i, int k) {
    return to_floats<T>(load_strided<T>(p.x, batch, row_of(i), k, row_of(i) < p.m ? p.k - k : 0, aligned.x));
  };

  Tile sums[kTiles] = {};
  for (int first = splits ? wave_index() * p.group : 0; first < p.k;
       first += splits ? kWaves * p.group : p.group) {
    const int end = smaller(first + p.group, p.k);
    ops::Scale scales[kRowsPerLane];
    TENON_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      float amax = 0;
      for (int k = first; k < end; k += 32)
        amax = fmaxf(amax, largest_magnitude(load_x(i, k + 8 * lane_quad())));
      scales[i] = ops::scale_for(row_max(amax), p.weight_dtype, kFp4 ? ScaleRule::Even : ScaleRule::Exact);
    }
    Tile parts[kTiles] = {};
    for (int step = first; step < end; step += 32) {
      const int k = step + 8 * lane_quad();
      Pack codes[kRowsPerLane];
      TENON_UNROLL
      for (int i = 0; i < kRowsPerLane; ++i)
        codes[i] = to_codes<kFp4>(scaled(load_x(i, k), scales[i].inverse));
      TENON_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        const int n = smaller(first_n + t * kLaneRows + lane_row(), p.n - 1);
        mma<F16>(parts[t], codes, load_weights<kFp4>(p, batch, n, k, aligned.weight));
      }
    }
    each_sum(sums, [&](float& sum, int i, int t, int j) {
      const int64_t offset = p.weight_scale.offset(batch, smaller(column_of(t, j), p.n - 1), first / 32);
      const float weight_scale =
          kFp4 ? ops::from_e8m0(static_cast<const std::uint8_t*>(p.weight_scale.data)[offset])
               : *static_cast<const float*>(p.weight_scale.data);
      sum += parts[t].v[i][j] * scales[i].value * weight_scale;
    });
  }

  if (splits) {
    __shared__ Tile partials[kWaves][kTiles][kWave];
    TENON_UNROLL
    for (int t = 0; t < kTiles; ++t) partials[wave_index()][t][lane()] = sums[t];
    __syncthreads();
    if (wave_index() > 0) return;
    each_sum(sums, [&](float& sum, int i, int t, int j) {
      TENON_UNROLL
      for (int other = 1; other < kWaves; ++other) sum += partials[other][t][lane()].v[i][j];
    });
  }

  const float factor = p.out_scale != nullptr ? 1 / *p.out_scale : 1;
  each_sum(sums, [&](float& sum, int i, int t, int j) {
    const int n = column_of(t, j);
    if (row_of(i) >= p.m || n >= p.n) return;
    if (p.bias.data != nullptr) sum += load_as(p.bias_dtype, p.bias.data, p.bias.offset(batch, 0, n));
    store_as(p.out_dtype, p.out.data, p.out.offset(batch, row_of(i)) + n, sum * factor);
  });
}

}  // namespace

void batched_linear(const BatchedLinearProblem& p, const ops::Launch& where) {
  const auto packs = [&](const ops::Strided3& tensor, int bytes) {
    return p.k % 8 == 0 && tensor.column_stride == 1 && ops::is_aligned(tensor.data, 8 * bytes) &&
           tensor.batch_stride % 8 == 0 && tensor.row_stride % 8 == 0;
  };
  const int64_t waves = int64_t{p.batch} * ceil_div(p.m, 16) * ceil_div(p.n, kColumns);
  const bool splits = waves < 4 * where.device->units && p.k > p.group && p.k < ops::kMaxLength / kWaves;
  with_16_bit_type(p.dtype, [&]<class T>(T /*tag*/) {
    launch(ops::is_fp8(p.weight_dtype) ? batched_linear_kernel<T, false> : batched_linear_kernel<T, true>,
           {splits ? waves : ceil_div(waves, kWaves), kThreads}, where, p,
           Alignment{packs(p.x, 2), packs(p.weight, 1)}, splits);
  });
}

}  // namespace tenon::gpu
