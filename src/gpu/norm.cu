// RMSNorm and LayerNorm.
//
//   s = x + x_bias + residual;   out = (s - mean) * rsqrt(mean((s - mean)^2) + eps) * weight + bias
//
// where RMSNorm takes the mean as 0. Rows are contiguous and lie at any stride.
//
// A team of threads owns a row: part of a wave for a short row, else the whole block. Each thread keeps
// kPacks packs of s in registers, so memory is crossed once. With kPacks = 0, for rows that are unaligned or
// too long, each pass reads the row again; outputs are written only in the last, so they may be the inputs.
#include <bit>

#include "gpu/elements.h"
#include "gpu/kernels.h"

namespace tenon::gpu {
namespace {

using ops::NormProblem;

constexpr int max_threads(int packs) { return packs == 1 ? 1024 : 512; }

/// `partials` must not be in use by an earlier sum.
TENON_DEVICE float team_sum(float value, int team, float* partials) {
  if (team <= kWave) return group_sum(value, team);
  value = group_sum(value);
  if (lane() == 0) partials[wave_index()] = value;
  __syncthreads();
  return group_sum(lane() < team / kWave ? partials[lane()] : 0.0F);
}

/// One row, as seen by one thread. A row past the last has width 0.
template <class T>
struct Row {
  const NormProblem& p;
  int64_t outer, inner;
  int width;
  bool aligned;

  TENON_DEVICE Raw<T> read(const void* row, int column) const {
    return load(static_cast<const T*>(row) + column, row != nullptr ? width - column : 0, aligned);
  }
  TENON_DEVICE Raw<T> read(const ops::Rows& rows, int column) const {
    return load(rows.row<T>(outer, inner) + column, rows.data != nullptr ? width - column : 0, aligned);
  }

  TENON_DEVICE Floats sum(const Raw<T>& x, const Raw<T>& residual, int column) const {
    Floats s = to_floats<T>(x);
    const auto add = [&](const Raw<T>& raw) {
      const Floats term = to_floats<T>(raw);
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) s.v[e] += term.v[e];
    };
    if (p.x_bias != nullptr) add(read(p.x_bias, column));
    add(residual);
    return p.round_steps ? to_floats<T>(from_floats<T>(s)) : s;
  }

  TENON_DEVICE void write(Floats s, const Raw<T>& raw_weight, int column, float mean, float scale) const {
    if (p.residual_out.data != nullptr) {
      store(p.residual_out.row<T>(outer, inner) + column, from_floats<T>(s), width - column, aligned);
    }
    TENON_UNROLL
    for (float& value : s.v) value = (value - mean) * scale;
    if (p.round_steps) s = to_floats<T>(from_floats<T>(s));
    const Floats weight = to_floats<T>(raw_weight);
    const float offset = p.weight_offset + (p.weight == nullptr ? 1.0F : 0.0F);
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) s.v[e] *= weight.v[e] + offset;
    if (p.bias != nullptr) {
      const Floats bias = to_floats<T>(read(p.bias, column));
      TENON_UNROLL
      for (int e = 0; e < 8; ++e) s.v[e] += bias.v[e];
    }
    store(p.out.row<T>(outer, inner) + column, from_floats<T>(s), width - column, aligned);
  }
};

template <class T, int kPacks>
__global__ void __launch_bounds__(max_threads(kPacks))
    norm_kernel(const NormProblem p, const ops::Divisor team, const bool aligned) {
  __shared__ float partials[2][kWave];
  const int member = thread_index() - team.divide(thread_index()) * team.value;
  const int64_t index =
      block_index() * team.divide(static_cast<int>(blockDim.x)) + team.divide(thread_index());
  const Row<T> row{p, index / p.inner_rows, index % p.inner_rows, index < p.rows ? p.width : 0,
                   kPacks > 0 || aligned};
  const auto column_of = [&](int pack) { return 8 * (pack * team.value + member); };
  await_inputs();

  constexpr int kSlots = kPacks > 0 ? kPacks : 1;
  Raw<T> x[kSlots];
  Raw<T> residual[kSlots];
  Raw<T> weight[kSlots];
  Floats kept[kSlots];
  TENON_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    x[i] = row.read(p.x, column_of(i));
    residual[i] = row.read(p.residual, column_of(i));
    weight[i] = row.read(p.weight, column_of(i));
  }
  TENON_UNROLL
  for (int i = 0; i < kPacks; ++i) kept[i] = row.sum(x[i], residual[i], column_of(i));

  // Calls visit(s, weight, column) for each of this thread's packs.
  const auto each_pack = [&](auto visit) {
    if constexpr (kPacks > 0) {
      TENON_UNROLL
      for (int i = 0; i < kPacks; ++i) visit(kept[i], weight[i], column_of(i));
    } else {
      for (int c = column_of(0); c < row.width; c += 8 * team.value) {
        visit(row.sum(row.read(p.x, c), row.read(p.residual, c), c), row.read(p.weight, c), c);
      }
    }
  };

  const float share = 1.0F / static_cast<float>(p.width);
  float mean = 0;
  if (p.centre) {
    each_pack([&](const Floats& s, const Raw<T>& /*weight*/, int /*column*/) {
      TENON_UNROLL
      for (const float value : s.v) mean += value;
    });
    mean = team_sum(mean, team.value, partials[0]) / static_cast<float>(p.width);
  }
  float squares = 0;
  each_pack([&](const Floats& s, const Raw<T>& /*weight*/, int column) {
    TENON_UNROLL
    for (int e = 0; e < 8; ++e) {
      if (column + (kPacks > 0 ? 0 : e) < row.width) squares += (s.v[e] - mean) * (s.v[e] - mean);
    }
  });
  const float variance = team_sum(squares, team.value, partials[1]) * share + p.eps;
  const float scale = variance == 0 ? 0 : rsqrtf(variance);
  each_pack([&](const Floats& s, const Raw<T>& w, int column) { row.write(s, w, column, mean, scale); });
}

bool is_aligned(const NormProblem& p) {
  const int bytes = size_of(p.dtype);
  bool aligned = p.width % 8 == 0;
  for (const ops::Rows& rows : {p.x, p.residual, p.out, p.residual_out}) aligned &= rows.aligned(bytes);
  for (const void* vector : {p.weight, p.bias, p.x_bias}) aligned &= ops::is_aligned(vector, 8 * bytes);
  return aligned;
}

template <class T, int kPacks>
void launch_norm(const NormProblem& p, bool aligned, const ops::Launch& where) {
  const int wanted = smaller(ceil_div(p.width, 8 * larger(kPacks, 1)), max_threads(kPacks));
  const int team =
      wanted <= kWave ? static_cast<int>(std::bit_ceil<unsigned>(wanted)) : ceil_div(wanted, kWave) * kWave;
  const int threads = team <= kWave ? 256 : team;
  launch(norm_kernel<T, kPacks>, {ceil_div(p.rows, threads / team), threads}, where, p, ops::Divisor(team),
         aligned);
}

}  // namespace

void norm(const NormProblem& p, const ops::Launch& where) {
  const bool aligned = is_aligned(p);
  const auto fits = [&](int packs) { return aligned && p.width <= 8 * packs * max_threads(packs); };
  with_float_type(p.dtype, [&]<class T>(T /*tag*/) {
    // With few rows, latency is all that counts, and the widest team is the quickest.
    if (fits(1) && p.rows <= 2 * where.device->units) {
      launch_norm<T, 1>(p, aligned, where);
    } else if (fits(2)) {
      launch_norm<T, 2>(p, aligned, where);
    } else if (fits(4)) {
      launch_norm<T, 4>(p, aligned, where);
    } else {
      launch_norm<T, 0>(p, aligned, where);
    }
  });
}

}  // namespace tenon::gpu
