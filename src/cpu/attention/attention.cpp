// Attention (tenon/attention.h has the formula): the schedule, and the first and last steps of each row.
//
// The rows of each sequence and KV head are cut into panels, so that the query heads of a group read their
// keys once. A job with a few rows goes to stream.cpp, any other to tiled.cpp. When that leaves too few jobs
// to share out, as in decode at a small batch, long key ranges are split as well; the parts meet in the
// workspace and are joined in order.
#include "cpu/attention/attention.h"

#include "core/kernel.h"
#include "cpu/attention/queue.h"
#include "ops/attention/problem.h"

namespace tenon::cpu {
namespace {

constexpr int kMostSplits = 16;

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

/// The workspace holds the queue's scratch, the number of panels before each sequence, and then any partial
/// results.
class Schedule {
 public:
  explicit Schedule(const AttentionProblem& p)
      : p_(p),
        most_rows_(int64_t{p.max_queries} * p.group),
        splits_(most_splits()),
        queue_((int64_t{p.tokens} * p.group / kPanel + p.batch) * p.kv.heads * splits_, most_rows_, false) {}

  std::size_t workspace_bytes() const {
    return queue_.scratch_bytes() + sizeof(int64_t) * table_size() +
           (splits_ > 1 ? sizeof(float) * p_.batch * p_.kv.heads * splits_ * job_size() : 0);
  }

  void run(void* workspace) {
    panels_before_ = reinterpret_cast<int64_t*>(static_cast<char*>(workspace) + queue_.scratch_bytes());
    partials_ = reinterpret_cast<float*>(panels_before_ + table_size());
    panels_before_[0] = 0;
    int used_splits = 1;
    for (int b = 0; b < p_.batch; ++b) {
      const ops::Sequence s = p_.sequence(b);
      panels_before_[b + 1] = panels_before_[b] + ceil_div(int64_t{s.queries} * p_.group, kPanel);
      used_splits = larger(used_splits, parts(p_.visible(s, 0, s.queries - 1)));
    }
    splits_ = used_splits;
    const int64_t whole_jobs = panels_before_[p_.batch] * p_.kv.heads;
    queue_.run(whole_jobs * splits_, workspace, [&](int64_t item, void* scratch) {
      attend_part(item / splits_, static_cast<int>(item % splits_), scratch);
    });
    if (splits_ > 1) parallel_for(whole_jobs, splits_ * job_size(), [&](int64_t index) { join(index); });
  }

 private:
  int most_splits() const {
    if (most_rows_ > kPanel) return 1;
    return static_cast<int>(
        ops::clamped<int64_t>(kWantedJobs / (int64_t{p_.batch} * p_.kv.heads), 1, kMostSplits));
  }
  int64_t table_size() const { return round_up(int64_t{p_.batch} + 1, kCacheLine / sizeof(int64_t)); }
  int64_t job_size() const { return most_rows_ * partial_size(p_); }
  int parts(ops::KeyRange keys) const {
    return ops::clamped((keys.end - keys.begin) / kLeastSplitKeys, 1, splits_);
  }

  /// A job before any split. Jobs run through a sequence's KV heads in turn, which keeps one head's keys in
  /// cache, and from its last panel to its first, which starts the longest causal rows first.
  AttentionJob whole_job(int64_t index) const {
    int b = 0;
    for (int end = p_.batch; end - b > 1;) {
      const int middle = b + (end - b) / 2;
      (panels_before_[middle] * p_.kv.heads <= index ? b : end) = middle;
    }
    const int64_t panels = panels_before_[b + 1] - panels_before_[b];
    index -= panels_before_[b] * p_.kv.heads;
    AttentionJob job;
    job.sequence = p_.sequence(b);
    job.kv_head = static_cast<int>(index / panels);
    job.group = p_.group;
    job.first_row = (panels - 1 - index % panels) * kPanel;
    job.rows =
        static_cast<int>(smaller<int64_t>(kPanel, int64_t{job.sequence.queries} * p_.group - job.first_row));
    job.keys = p_.visible(job.sequence, job.query(0), job.query(job.rows - 1));
    return job;
  }

  void attend_part(int64_t index, int part, void* scratch) const {
    AttentionJob job = whole_job(index);
    const int count = parts(job.keys);
    if (part >= count) return;
    if (count > 1) {
      job.keep_part(part, count);
      job.partials = partials_ + (index * splits_ + part) * job_size();
    }
    attend(p_, job, scratch);
  }

  void join(int64_t index) const {
    const AttentionJob job = whole_job(index);
    const int count = parts(job.keys);
    if (count == 1) return;
    for (int row = 0; row < job.rows; ++row) {
      join_row(p_, job, row, partials_ + index * splits_ * job_size(), count, job_size());
    }
  }

  const AttentionProblem& p_;
  int64_t most_rows_;
  int splits_;
  JobQueue queue_;
  int64_t* panels_before_ = nullptr;
  float* partials_ = nullptr;
};

std::size_t attention_workspace_bytes(const AttentionProblem& p, const ops::Launch& /*launch*/) {
  return Schedule(p).workspace_bytes();
}

void run_attention(const AttentionProblem& p, const ops::Launch& launch) {
  Schedule(p).run(launch.workspace);
}

const ops::Entry<ops::AttentionProblem> kEntry({.name = "cpu.attention",
                                                .workspace = attention_workspace_bytes,
                                                .launch = run_attention});

}  // namespace

const void* AttentionJob::query_row(const AttentionProblem& p, int row,
                                    uint16_t (&spare)[kMostKeySize]) const {
  if (!latent) return p.q.row<uint16_t>(token(row), head(row));
  const DType type = latent->q_dtype;
  const auto part = [&](const ops::Rows& q) {
    return element(q.data, type, q.offset(token(row), head(row)));
  };
  alignas(kCacheLine) float joined[kMostKeySize + kLanes];
  read_row(joined, part(p.q), type, latent->latent_size());
  read_row(joined + latent->latent_size(), part(latent->q_rope), type, latent->rope_size);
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
