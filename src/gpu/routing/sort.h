// The counting sort of (token, expert) pairs, for sort_experts and for the expert layer.
//
// Every block counts all the pairs, and those that come before its own share, so no block waits for another.
// It then puts its share in place, a chunk of kSortThreads pairs at a time.
#pragma once

#include "gpu/common/teams.h"
#include "ops/routing/problem.h"

namespace tenon::gpu {

inline constexpr int kSortThreads = 512;

/// With `pair_weights`, the list is as sort_experts promises. The expert layer needs neither an order within
/// an expert nor padding, and gets `block_rows` and `kept` instead.
struct Sort {
  ops::SortProblem problem;
  int* block_rows;  ///< The pairs in each block of the list
  int* kept;        ///< For each pair of a live token, whether it is in the list
  ops::Divisor top_k, block;
  int blocks, share;

  Sort(const ops::SortProblem& given, int* rows, int* kept_pairs, int sms)
      : problem(given),
        block_rows(rows),
        kept(kept_pairs),
        top_k(problem.choices.top_k),
        block(problem.block) {
    const int chunks = larger(ceil_div(problem.choices.pairs(), kSortThreads), 1);
    share = ceil_div(chunks, sms) * kSortThreads;
    blocks = ceil_div(chunks, share / kSortThreads);
  }

  /// -1 if it is out of range.
  TENON_DEVICE int expert_of(int pair) const {
    const int token = top_k.divide(pair);
    return problem.choices.id(token, pair - token * top_k.value);
  }
};

class Sorter {
 public:
  struct Smem {
    int next[ops::kMaxExperts];  ///< The pairs before the share, and then where the next goes, or kDropped
    int later[ops::kMaxExperts];
    int chunk[kSortThreads];
    int wave_sums[2][kSortThreads / kWave];
  };

  TENON_DEVICE Sorter(const Sort& sort, Smem& smem)
      : sort_(sort), problem_(sort.problem), smem_(smem), begin_(block_number() * sort.share) {
    for (int e = thread_index(); e < ops::kMaxExperts; e += kSortThreads) smem.next[e] = smem.later[e] = 0;
    __syncthreads();
  }

  TENON_DEVICE void run() {
    const int pairs = problem_.choices.live() * problem_.choices.top_k;
    count(pairs);
    lay_out();
    for (int first = begin_; first < smaller(begin_ + sort_.share, pairs); first += kSortThreads) {
      place(first + thread_index(), pairs);
    }
  }

 private:
  static constexpr int kDropped = INT32_MIN;  ///< Stays negative, however many pairs draw a place from it
  static constexpr int kInFlight = 8;
  static constexpr int kOwned = ops::kMaxExperts / kSortThreads;

  TENON_DEVICE void count(int pairs) {
    for (int first = thread_index(); first < pairs; first += kInFlight * kSortThreads) {
      int experts[kInFlight];
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        experts[i] = sort_.expert_of(smaller(first + i * kSortThreads, pairs - 1));
      TENON_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = first + i * kSortThreads;
        if (pair < pairs && experts[i] >= 0)
          atomicAdd((pair < begin_ ? smem_.next : smem_.later) + experts[i], 1);
      }
    }
    __syncthreads();
  }

  /// Replaces the values of a thread's experts by the sums of those before them, and returns the whole sum.
  static TENON_DEVICE int exclusive_scan(int (&values)[kOwned], int* wave_sums) {
    int own = 0;
    TENON_UNROLL
    for (int i = 0; i < kOwned; ++i) own += values[i];
    const auto [before, total] = block_scan<kSortThreads>(own, wave_sums);
    int running = before + own;
    TENON_UNROLL
    for (int i = kOwned - 1; i >= 0; --i) values[i] = running -= values[i];
    return total;
  }

  TENON_DEVICE void lay_out() {
    const ops::Choices& choices = problem_.choices;
    const int first = kOwned * thread_index();
    int locals[kOwned];
    int counts[kOwned];
    TENON_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      const bool kept = first + i < choices.experts &&
                        (choices.expert_mask == nullptr || choices.expert_mask[first + i] != 0);
      counts[i] = kept ? smem_.next[first + i] + smem_.later[first + i] : 0;
      locals[i] = choices.expert_mask == nullptr ? first + i : static_cast<int>(kept);
    }
    if (choices.expert_mask != nullptr) exclusive_scan(locals, smem_.wave_sums[0]);
    int first_blocks[kOwned];
    TENON_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      if (locals[i] >= choices.local_experts) counts[i] = 0;
      first_blocks[i] = sort_.block.divide(counts[i] + problem_.block - 1);
    }
    const int blocks = exclusive_scan(first_blocks, smem_.wave_sums[1]);
    if (block_index() == 0 && thread_index() == 0) {
      problem_.totals[0] = blocks * problem_.block;
      problem_.totals[1] = choices.live();
    }
    TENON_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      smem_.next[first + i] =
          counts[i] > 0 ? first_blocks[i] * problem_.block + smem_.next[first + i] : kDropped;
      if (block_index() == 0) describe(locals[i], first_blocks[i], counts[i]);
    }
    __syncthreads();
  }

  TENON_DEVICE void describe(int expert, int block, int count) const {
    TENON_NO_UNROLL
    for (; count > 0; ++block, count -= problem_.block) {
      problem_.block_experts[block] = expert;
      if (sort_.block_rows != nullptr) sort_.block_rows[block] = smaller(count, problem_.block);
    }
    TENON_NO_UNROLL
    for (; count < 0 && problem_.pair_weights != nullptr; ++count) {
      problem_.pairs[block * problem_.block + count] =
          problem_.choices.top_k << ops::kTokenBits | problem_.choices.tokens;
      problem_.pair_weights[block * problem_.block + count] = 0;
    }
  }

  TENON_DEVICE void place(int pair, int pairs) {
    const int expert = pair < pairs ? sort_.expert_of(pair) : -1;
    const bool ordered = problem_.pair_weights != nullptr;
    int slot = 0;
    if (ordered) {
      if (expert >= 0) slot = smem_.next[expert];
      smem_.chunk[thread_index()] = expert;
      __syncthreads();
      for (int other = 0; other < thread_index(); ++other) slot += smem_.chunk[other] == expert ? 1 : 0;
    }
    const int drawn = expert >= 0 ? atomicAdd(&smem_.next[expert], 1) : kDropped;
    const bool kept = drawn >= 0;
    if (ordered) __syncthreads();
    if (!ordered && pair < pairs) sort_.kept[pair] = static_cast<int>(kept);
    if (!kept) return;
    const int token = sort_.top_k.divide(pair);
    const int column = pair - token * sort_.top_k.value;
    problem_.pairs[ordered ? slot : drawn] = column << ops::kTokenBits | token;
    if (ordered) problem_.pair_weights[slot] = problem_.choices.weight(token, column);
  }

  const Sort& sort_;
  const ops::SortProblem& problem_;
  Smem& smem_;
  const int begin_;
};

}  // namespace tenon::gpu
