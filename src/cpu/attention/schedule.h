// Cuts a batch of attention or MLA into jobs, from its real lengths.
//
// The rows (query, head) of each sequence and KV head are cut into jobs, so that the query heads of a group
// read their keys once. A share is the batch's work over kWantedJobs, and each job's keys are split into as
// many parts as its sequence has whole shares, which also balances a ragged batch. So there are at most
// kWantedJobs partial results. They meet in the workspace and are joined in order.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/attention/attention.h"
#include "cpu/common/parallel.h"

namespace tenon::cpu {

/// The workspace holds each thread's scratch, since a tiled job's panels are too large for a stack; a Start
/// for each sequence and one for the end; and then the partial results.
template <class Problem>
class Schedule {
  static constexpr bool kLatent = std::is_same_v<Problem, ops::MlaProblem>;
  static constexpr int kJobRows = kLatent ? kLatentPanels * kPanel : kPanel;
  static constexpr int kWantedJobs = 48, kLeastSplitKeys = 4 * kBlockKeys;

 public:
  /// `plain` is the problem as the kernels see it.
  Schedule(const Problem& p, const AttentionProblem& plain)
      : p_(p),
        plain_(plain),
        threads_(thread_count()),
        thread_bytes_(rows(p.max_queries) > kMostStreamRows ? tiled_scratch_bytes(kLatent) : 0) {}

  std::size_t workspace_bytes() const {
    return threads_ * thread_bytes_ + sizeof(Start) * table_size() + sizeof(float) * kWantedJobs * job_size();
  }

  void run(void* workspace) {
    char* const scratch = static_cast<char*>(workspace);
    starts_ = reinterpret_cast<Start*>(scratch + threads_ * thread_bytes_);
    partials_ = reinterpret_cast<float*>(starts_ + table_size());
    plan();
    const Start end = starts_[p_.batch];
    std::atomic<int64_t> next = 0;
    parallel_queue(smaller(threads_, end.item), [&](int64_t thread) {
      for (int64_t item = next++; item < end.item; item = next++)
        attend_part(find(item), scratch + thread * thread_bytes_);
    });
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
  int64_t rows(int queries) const { return int64_t{queries} * p_.group; }
  int64_t jobs_of_head(const ops::Sequence& s) const { return ceil_div(rows(s.queries), kJobRows); }
  int64_t jobs(const ops::Sequence& s) const { return jobs_of_head(s) * p_.kv.heads; }
  int64_t job_size() const { return smaller<int64_t>(rows(p_.max_queries), kJobRows) * partial_size(p_); }
  int keys(const ops::Sequence& s) const {
    const auto [begin, end] = p_.visible(s, 0, s.queries - 1);
    return end - begin;
  }
  int parts(const ops::Sequence& s) const { return larger(keys(s) / share_, 1); }

  void plan() {
    double work = 0;  // Sequences that overlap could overflow an integer.
    for (int b = 0; b < p_.batch; ++b) {
      const ops::Sequence s = p_.sequence(b);
      work += static_cast<double>(jobs(s)) * keys(s);
    }
    share_ = static_cast<int>(
        ops::clamped<double>(__builtin_ceil(work / kWantedJobs), kLeastSplitKeys, ops::kMaxLength));
    starts_[0] = {};
    for (int b = 0; b < p_.batch; ++b) {
      const ops::Sequence s = p_.sequence(b);
      const int64_t items = jobs(s) * parts(s);
      starts_[b + 1] = {starts_[b].item + items, starts_[b].partial + (parts(s) > 1 ? items : 0)};
    }
  }

  /// Jobs run through a sequence's KV heads in turn, which keeps one head's keys in cache, and from its last
  /// rows to its first, which starts the longest causal rows first.
  Item find(int64_t index) const {
    const Start* start = std::ranges::upper_bound(starts_, starts_ + p_.batch, index, {}, &Start::item) - 1;
    index -= start->item;
    const ops::Sequence s = p_.sequence(static_cast<int>(start - starts_));
    Item item{.job = {.sequence = s, .group = p_.group, .keys = {}}, .parts = parts(s)};
    item.part = static_cast<int>(index % item.parts);
    if (item.parts > 1) item.partials = partials_ + (start->partial + index - item.part) * job_size();
    AttentionJob& job = item.job;
    const int64_t number = index / item.parts, of_head = jobs_of_head(s);
    job.kv_head = static_cast<int>(number / of_head);
    job.first_row = (of_head - 1 - number % of_head) * kJobRows;
    job.rows = static_cast<int>(smaller<int64_t>(kJobRows, rows(s.queries) - job.first_row));
    if constexpr (kLatent) {
      job.latent = &p_;
      job.keys.end = job.position(job.rows - 1) + 1;
    } else {
      job.keys = p_.visible(s, job.query(0), job.query(job.rows - 1));
    }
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

  const Problem& p_;
  const AttentionProblem& plain_;
  int64_t threads_;
  std::size_t thread_bytes_;
  int share_ = 0;
  Start* starts_ = nullptr;
  float* partials_ = nullptr;
};

}  // namespace tenon::cpu
