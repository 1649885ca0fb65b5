// MLA in absorbed form, over a cache of rows [latent | rope] that all heads share:
//   out = softmax(scale * [q_latent | q_rope] . row) row[:L]
// This is attention with one KV head whose values are the start of its keys, so the kernels are those of
// attention.h. They find, read and widen each row once, for both products and for all the rows of a job.
//
// A sequence's rows (query, head) are cut into jobs of 128. A share is the batch's work over kWantedJobs, and
// each job's keys are split into as many parts as the sequence has whole shares, which also balances a ragged
// batch. So there are at most kWantedJobs partial results. They meet in the workspace and are joined in
// order.
#include "cpu/attention/attention.h"

#include <algorithm>

#include "core/kernel.h"
#include "cpu/attention/queue.h"
#include "ops/mla/problem.h"

namespace tenon::cpu {
namespace {

constexpr int kJobRows = kLatentPanels * kPanel;

/// The workspace holds the queue's scratch, a Start for each sequence and one for the end, and then the
/// partial results.
class Schedule {
 public:
  explicit Schedule(const ops::MlaProblem& p)
      : p_(p), plain_(p), queue_(jobs(p.tokens) + p.batch + most_partials(), rows(p.max_queries), true) {
    plain_.kv.k.head_size += p.rope_size;
    plain_.window_right = 0;
  }

  std::size_t workspace_bytes() const {
    return queue_.scratch_bytes() + sizeof(Start) * table_size() +
           sizeof(float) * most_partials() * job_size();
  }

  void run(void* workspace) {
    if (p_.q_scale) plain_.scale *= *p_.q_scale;
    starts_ = reinterpret_cast<Start*>(static_cast<char*>(workspace) + queue_.scratch_bytes());
    partials_ = reinterpret_cast<float*>(starts_ + table_size());
    if (p_.clears_lse) clear_lse();
    plan();
    const Start end = starts_[p_.batch];
    queue_.run(end.item, workspace, [&](int64_t item, void* scratch) { attend_part(find(item), scratch); });
    if (end.partial > 0) parallel_queue(end.item, [&](int64_t item) { join(find(item)); });
  }

 private:
  /// How many items and partial results the sequences before this one have.
  struct Start {
    int64_t item = 0, partial = 0;
  };
  /// One part of a job. `partials` is where the job's first part goes.
  struct Item {
    AttentionJob job;
    int part = 0, parts = 1;
    float* partials = nullptr;
  };

  int64_t table_size() const { return round_up(int64_t{p_.batch} + 1, kCacheLine / sizeof(Start)); }
  int64_t rows(int queries) const { return int64_t{queries} * p_.heads; }
  int64_t jobs(int queries) const { return ceil_div(rows(queries), kJobRows); }
  int64_t job_size() const { return smaller<int64_t>(rows(p_.max_queries), kJobRows) * partial_size(p_); }
  int64_t most_partials() const {
    const int64_t most_parts = p_.max_keys / kLeastSplitKeys;
    const int64_t most_jobs = smaller<int64_t>(p_.batch * jobs(p_.max_queries), kWantedJobs);
    return most_parts < 2 ? 0 : smaller<int64_t>(most_jobs * most_parts, kWantedJobs);
  }
  int parts(const ops::Sequence& s) const { return static_cast<int>(larger<int64_t>(s.keys / share_, 1)); }

  void clear_lse() const {
    for (int token = 0; token < p_.tokens; ++token) {
      for (int head = 0; head < p_.heads; ++head) p_.lse.at(token, head) = -kInfinity;
    }
  }

  void plan() {
    double work = 0;  // Sequences that overlap could overflow an integer.
    for (int b = 0; b < p_.batch; ++b) {
      const ops::Sequence s = p_.sequence(b);
      work += static_cast<double>(jobs(s.queries) * s.keys);
    }
    share_ = static_cast<int64_t>(
        ops::clamped<double>(__builtin_ceil(work / kWantedJobs), kLeastSplitKeys, ops::kMaxLength));
    starts_[0] = {};
    for (int b = 0; b < p_.batch; ++b) {
      const ops::Sequence s = p_.sequence(b);
      const int64_t items = jobs(s.queries) * parts(s);
      starts_[b + 1] = {starts_[b].item + items, starts_[b].partial + (parts(s) > 1 ? items : 0)};
    }
  }

  /// A sequence's jobs run from last to first, which starts the longest causal rows first.
  Item find(int64_t index) const {
    const Start* start = std::ranges::upper_bound(starts_, starts_ + p_.batch, index, {}, &Start::item) - 1;
    index -= start->item;
    const ops::Sequence s = p_.sequence(static_cast<int>(start - starts_));
    Item item{.job = {.sequence = s, .group = p_.heads, .keys = {}, .latent = &p_}, .parts = parts(s)};
    item.part = static_cast<int>(index % item.parts);
    if (item.parts > 1) item.partials = partials_ + (start->partial + index - item.part) * job_size();
    AttentionJob& job = item.job;
    job.first_row = (jobs(s.queries) - 1 - index / item.parts) * kJobRows;
    job.rows = static_cast<int>(smaller<int64_t>(kJobRows, rows(s.queries) - job.first_row));
    job.keys.end = job.position(job.rows - 1) + 1;
    return item;
  }

  void attend_part(Item item, void* scratch) const {
    if (item.parts > 1) {
      item.job.keep_part(item.part, item.parts);
      item.job.partials = item.partials + item.part * job_size();
    }
    attend(plain_, item.job, scratch);
  }

  /// The parts of a job share out its rows.
  void join(const Item& item) const {
    if (item.parts == 1) return;
    for (int row = item.part; row < item.job.rows; row += item.parts) {
      join_row(plain_, item.job, row, item.partials, item.parts, job_size());
    }
  }

  const ops::MlaProblem& p_;
  AttentionProblem
      plain_;  ///< As the kernels see it: a key is a whole row, and a query sees none past its position.
  JobQueue queue_;
  int64_t share_ = 0;
  Start* starts_ = nullptr;
  float* partials_ = nullptr;
};

std::size_t mla_workspace_bytes(const ops::MlaProblem& p, const ops::Launch& /*launch*/) {
  return Schedule(p).workspace_bytes();
}

void run_mla(const ops::MlaProblem& p, const ops::Launch& launch) { Schedule(p).run(launch.workspace); }

const ops::Entry<ops::MlaProblem> kEntry({.name = "cpu.mla",
                                          .workspace = mla_workspace_bytes,
                                          .launch = run_mla});

}  // namespace
}  // namespace tenon::cpu
