// Attention (tenon/attention.h has the formula): the first and last steps of each row.
//
// schedule.h cuts a call into jobs. One with a few rows goes to stream.cpp, any other to tiled.cpp.
#include "cpu/attention/attention.h"

#include "core/kernel.h"
#include "cpu/attention/schedule.h"
#include "ops/attention/problem.h"

namespace tenon::cpu {
namespace {

void finish_row(const AttentionProblem& p, int token, int head, const float* values, SoftmaxState state) {
  float factor = 1;
  const bool empty = state.sum == 0;
  if (empty) state.row_max = -kInfinity;
  if (p.sinks && p.sinks[head] != -kInfinity) {
    const float sink = p.sinks[head], row_max = larger(state.row_max, sink);
    factor = __builtin_expf(state.row_max - row_max);
    state = {row_max, state.sum * factor + (sink == row_max ? 1 : __builtin_expf(sink - row_max))};
  }
  if (p.lse.data) p.lse.at(token, head) = state.row_max + __builtin_logf(state.sum);

  const ops::CacheSide& v = p.kv.v;
  void* out = element(p.out.data, p.out_dtype, p.out.offset(token, head));
  if (empty) {
    std::memset(out, 0, static_cast<std::size_t>(size_of(p.out_dtype)) * v.head_size);
    return;
  }
  factor /= state.sum;
  if (v.scale && !v.token_scales) factor *= *v.scale;
  if (p.out_scale) factor /= *p.out_scale;
  write_row(out, p.out_dtype, values, v.head_size, factor);
}

ops::Scratch attention_scratch(const AttentionProblem& p, const ops::Launch& /*launch*/) {
  return {Schedule(p, p).workspace_bytes()};
}

void run_attention(const AttentionProblem& p, const ops::Launch& launch) {
  Schedule(p, p).run(launch.workspace);
}

const ops::Entry<ops::AttentionProblem> kEntry({.name = "cpu.attention",
                                                .scratch = attention_scratch,
                                                .launch = run_attention});

}  // namespace

const void* AttentionJob::query_row(const AttentionProblem& p, int row,
                                    uint16_t (&spare)[kMostKeySize]) const {
  const DType type = p.q_dtype;
  const auto part = [&](const ops::Rows& q) {
    return element(q.data, type, q.offset(token(row), head(row)));
  };
  if (!latent && type == p.dtype) return part(p.q);
  alignas(kCacheLine) float joined[kMostKeySize + kLanes];
  read_row(joined, part(p.q), type, latent ? latent->latent_size() : p.kv.k.head_size);
  if (latent) read_row(joined + latent->latent_size(), part(latent->q_rope), type, latent->rope_size);
  write_row(spare, p.dtype, joined, p.kv.k.head_size);  // Both 16-bit types hold every fp8 number.
  return spare;
}

void AttentionJob::keep_part(int part, int parts) {
  const auto [begin, end] = keys;
  const int64_t blocks = ceil_div(end - begin, kBlockKeys);
  const auto boundary = [&](int i) { return static_cast<int>(blocks * i / parts) * kBlockKeys; };
  keys = {begin + boundary(part), smaller(begin + boundary(part + 1), end)};
}

void deliver_row(const AttentionProblem& p, const AttentionJob& job, int row, const float* values,
                 SoftmaxState state) {
  if (!job.partials) return finish_row(p, job.token(row), job.head(row), values, state);
  float* partial = job.partials + row * partial_size(p);
  const int64_t width = partial_size(p) - kLanes;
  std::memcpy(partial, values, sizeof(float) * width);
  partial[width] = state.sum == 0 ? kNoMax : state.row_max;
  partial[width + 1] = state.sum;
}

void join_row(const AttentionProblem& p, const AttentionJob& job, int row, const float* partials, int parts,
              int64_t stride) {
  const int64_t width = partial_size(p) - kLanes;
  const float* first = partials + row * partial_size(p);
  SoftmaxState total{kNoMax, 0};
  for (int part = 0; part < parts; ++part)
    total.row_max = larger(total.row_max, first[part * stride + width]);
  alignas(kCacheLine) float values[kMostValueSize] = {};
  for (int part = 0; part < parts; ++part) {
    const float* partial = first + part * stride;
    const float weight = __builtin_expf(partial[width] - total.row_max);
    total.sum += weight * partial[width + 1];
    for (int d = 0; d < width; d += kLanes) {
      store(values + d, fma(splat(weight), load(partial + d), load(values + d)));
    }
  }
  finish_row(p, job.token(row), job.head(row), values, total);
}

}  // namespace tenon::cpu
