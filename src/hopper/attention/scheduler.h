// The work list of Hopper's prefill attention. A job is 128 queries of one head.
//
// Jobs are numbered sequence by sequence. Within one, KV heads are taken in sections whose keys fit in L2,
// and within a section the jobs with the most keys come first. Blocks draw numbers from a counter, so the
// order in which jobs run varies, but no result depends on it.
#pragma once

#include "gpu/attention/rows.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

inline constexpr int kJobQueries = 128;

struct Job {
  Sequence sequence;  ///< Has no queries in the job that ends the list.
  int head, first_query;
  KeyRange tiles;     ///< The keys to go through; starts at a whole tile, and is never empty.
  KeyRange live;      ///< What any query of the sequence sees; other slots may hold anything.
  KeyRange unmasked;  ///< What all queries of the job see

  TENON_DEVICE bool ends_list() const { return sequence.queries == 0; }
};

/// Lives in the workspace.
struct JobList {
  int* words;  ///< The counter, then the first job of each sequence, then the number of jobs

  static std::size_t bytes(const AttentionProblem& problem) {
    return (problem.batch + std::size_t{2}) * sizeof(int);
  }
  TENON_DEVICE int& first_job(int b) const { return words[1 + b]; }

  /// For one warp. Each of `blocks` blocks starts with the job of its own number.
  TENON_DEVICE void build(const AttentionProblem& problem, int blocks) const {
    int64_t before = 0;
    for (int first = 0; first < problem.batch; first += kWave) {
      const int b = first + lane();
      const int jobs =
          b < problem.batch ? ceil_div(problem.sequence(b).queries, kJobQueries) * problem.heads : 0;
      const int64_t end = before + running_sum(jobs);
      if (b < problem.batch) first_job(b + 1) = static_cast<int>(smaller<int64_t>(end, ops::kMaxLength));
      before = shuffle(end, kWave - 1);
    }
    if (lane() == 0) {
      words[0] = blocks;
      first_job(0) = 0;
    }
  }

  TENON_DEVICE int draw() const { return atomicAdd(words, 1); }

  template <int kKeys>
  TENON_DEVICE Job job(const AttentionProblem& problem, int number) const {
    Job job{};
    if (number >= first_job(problem.batch)) return job;
    const int b = last_at_most(problem.batch, number, [&](int index) { return first_job(index); });
    const Sequence s = problem.sequence(b);
    constexpr int kSectionElements = 8 << 20;
    const int section_kv_heads =
        kSectionElements / (problem.kv.k.head_size + problem.kv.v.head_size) / larger(s.keys, 1);
    const int section_heads = clamped(section_kv_heads, 1, problem.kv.heads) * problem.group;
    const int per_head = ceil_div(s.queries, kJobQueries);
    const int first_head = (number - first_job(b)) / (per_head * section_heads) * section_heads;
    const int heads = smaller(section_heads, problem.heads - first_head);
    const int within = number - first_job(b) - first_head * per_head;

    job.sequence = s;
    job.head = first_head + within % heads;
    job.first_query = (per_head - 1 - within / heads) * kJobQueries;
    const int last_query = smaller(job.first_query + kJobQueries, s.queries) - 1;
    const KeyRange seen = problem.visible(s, job.first_query, last_query);
    job.tiles = {seen.begin / kKeys * kKeys, larger(seen.end, seen.begin / kKeys * kKeys + 1)};
    job.live = problem.visible(s, 0, s.queries - 1);
    job.unmasked = unmasked_keys(problem, s, job.first_query, last_query);
    return job;
  }
};

}  // namespace tenon::hopper
