// The indexer's logits on wgmma.
//
//   logit[t, i] = scale_i * sum_j weight[t, j] * max(0, q[t, j] . key_i)
//
// Keys are operand A, 64 to a warpgroup, and come straight from their loads (index_keys.h).
// Operand B is in smem: the queries of a group of tokens, as up to four products of 64 (token, head) pairs.
// So a lane sums its heads in place, while another warpgroup has the tensor cores. Both are widened to fp16,
// since fp8's wgmma, at twice the rate, keeps only 14 bits of a sum.
//
// The schedule is stream-K: the groups' keys are laid end to end, and each persistent block takes an equal
// share, which it works out from the ranges on the device. Neighbours in a group that have the same table and
// start are a run, and share a pass over the keys.
#include "core/kernel.h"
#include "hopper/common/box.h"
#include "hopper/sparse/index_keys.h"

namespace tenon::hopper {
namespace {

constexpr int kThreads = 2 * kWarpgroup, kWarps = kThreads / kWave;
constexpr int kBlocksPerSm = 2;
constexpr int kStepKeys = kWarps * kWarpKeys;
constexpr int kPairs = 64, kProducts = 4;
constexpr int kOverhead = 2;  ///< To start on a token takes about as long as so many steps.

struct Smem {
  Box<kPairs> q[kProducts][2];
  /// Of a lane's 16 columns, by its quad. They are halved, since x + |x| stands for max(0, x): it keeps NaN.
  Four weights[kProducts][4][4];
  int warp_costs[kWarps];
  int first_group, start;  ///< The second is in the costs of all groups.
};

TENON_DEVICE int cost_of(ops::KeyRange keys) {
  return keys.end > keys.begin ? kOverhead + ceil_div(keys.end - keys.begin, kStepKeys) : 0;
}

/// Lane t has what is known of token t of the group. Those past the last have no keys.
struct Group {
  int first_token, tokens;
  ops::KeyRange keys{};
  const int* table = nullptr;

  TENON_DEVICE Group(const IndexLogitsProblem& problem, int number, int size)
      : first_token(number * size), tokens(smaller(size, problem.tokens - first_token)) {
    if (lane() >= tokens) return;
    keys = problem.scored(first_token + lane());
    table = problem.pages.of(first_token + lane());
  }
};

/// The part of a group's cost that is a block's.
struct Fraction {
  int begin, end, whole;

  TENON_DEVICE ops::KeyRange of(ops::KeyRange keys) const {
    const int origin = keys.begin / kWarpKeys * kWarpKeys;
    const int64_t steps = keys.end > keys.begin ? ceil_div(keys.end - origin, kStepKeys) : 0;
    const auto at = [&](int part) { return origin + kStepKeys * static_cast<int>(steps * part / whole); };
    return {at(begin), smaller(at(end), keys.end)};
  }
};

/// A token's heads are padded to kHeads.
template <int kHeads>
class Scorer {
 public:
  TENON_DEVICE Scorer(const IndexLogitsProblem& problem, const Group& group, Smem& smem)
      : problem_(problem), group_(group), smem_(smem) {}

  TENON_DEVICE void run(const Fraction& fraction) const {
    bool staged = false;
    for (int first = 0, end = 0; first < group_.tokens; first = end) {
      const int* const table = shuffle(group_.table, first);
      const int begin = shuffle(group_.keys.begin, first);
      end = first_lane(lane() > first &&
                       (lane() >= group_.tokens || group_.table != table || group_.keys.begin != begin));
      const int own_end = lane() >= first && lane() < end ? group_.keys.end : 0;
      const ops::KeyRange keys = uniform(fraction.of({begin, static_cast<int>(wave_max(own_end))}));
      if (keys.begin >= keys.end) continue;
      IndexKeyStream<kStepKeys> stream(problem_, table, keys.begin + wave_index() * kWarpKeys, keys.end);
      if (!staged) stage_queries();
      staged = true;
      mainloop(stream, keys, {first, end, begin, own_end});
    }
  }

 private:
  static constexpr int kTokens = kPairs / kHeads;  ///< Of a product

  /// Tokens from `first` up to `end`, whose keys start at `begin`.
  struct Run {
    int first, end, begin;
    int own_end;  ///< Lane t has the end of token t's keys, or 0 outside the run.
  };

  /// A thread takes half of a query. Its chunks are transposed, since a lane's 16 codes of a key serve four
  /// steps of K.
  TENON_DEVICE void stage_queries() const {
    const int half = thread_index() % 2;
    __syncthreads();  // The last group's queries have been read.
    TENON_UNROLL
    for (int round = 0; round < 2 * kPairs * kProducts / kThreads; ++round) {
      const int pair = (round * kThreads + thread_index()) / 2, row = pair % kPairs;
      if (pair / kPairs * kTokens >= group_.tokens) break;
      const int token = group_.first_token + pair / kHeads, head = pair % kHeads;
      const bool live = pair / kHeads < group_.tokens && head < problem_.heads;
      Pack codes[4];
      TENON_UNROLL
      for (int c = 0; c < 4; ++c)
        codes[c] = load_codes(problem_.q.row<char>(token, head) + 64 * half + 16 * c, live);
      const float weight = live ? problem_.weights.row<float>(token)[head] : 0;
      TENON_UNROLL
      for (int i = 0; i < 8; ++i) {
        const auto word = [&](int c) { return widen_fp8(codes[c].word[i / 2], i % 2); };
        smem_.q[pair / kPairs][half].chunk(row, i) = {word(0), word(1), word(2), word(3)};
      }
      if (half == 0)
        smem_.weights[pair / kPairs][row / 16][row % 8 / 2].v[row / 8 % 2 * 2 + row % 2] = 0.5F * weight;
    }
    fence_proxy_async();
    __syncthreads();
  }

  TENON_DEVICE void mainloop(IndexKeyStream<kStepKeys>& stream, ops::KeyRange keys, const Run& run) const {
    const int own_first = wave_index() * kWarpKeys;
    const int first_product = uniform(run.first / kTokens), end_product = uniform(ceil_div(run.end, kTokens));
    const int first_token = first_product * kTokens + lane_quad() / 2 % kTokens;
    float* const first_row = problem_.out.row<float>(group_.first_token + first_token);
    const Descriptor q = k_major(smem_.q);
    TENON_NO_UNROLL
    for (int step = keys.begin; step < keys.end; step += kStepKeys) {
      Pack operands[8];
      TENON_UNROLL
      for (int i = 0; i < 32; ++i)
        operands[i / 4].word[i % 4] = widen_fp8(stream.chunks[i / 16][i % 2].word[i / 4 % 4], i / 2 % 2);
      const float scale = stream.scale;
      stream.advance(step + own_first);
      const int key = step + own_first + lane_quad() % 2 * 8 + lane_row();
      const int tested = key >= run.begin && lane_quad() < 2 * kTokens ? key : INT32_MAX;
      float* target = first_row + key;
      TENON_NO_UNROLL
      for (int product = first_product, token = first_token; product < end_product;
           ++product, token += kTokens) {
        Fragment acc[kPairs / 8];
        const uint32_t low = static_cast<uint32_t>(q.bits) + product * (sizeof(smem_.q[0]) / 16);
        wgmma_fence();
        TENON_UNROLL
        for (int i = 0; i < 8; ++i)
          wgmma<F16>(acc, operands[i],
                     descriptor(low + i / 4 * (sizeof(Box<kPairs>) / 16) + i % 4 * 2, q.bits >> 32), i > 0);
        wgmma_commit();
        const bool stores = tested < shuffle(run.own_end, token);
        Four weights[4];
        TENON_UNROLL
        for (int i = 0; i < 4; ++i) weights[i] = smem_.weights[product][i][lane_quad()];
        wgmma_wait<0>();
        fence_operands(acc);
        const float logit = scale * sum_heads(acc, weights);
        if (stores) *target = logit;
        target += kTokens * problem_.out.outer_stride;
      }
    }
  }

  /// Returns the sum for the lane's row lane_quad() % 2, and of two tokens, for token lane_quad() / 2.
  static TENON_DEVICE float sum_heads(Fragment (&acc)[kPairs / 8], const Four (&weights)[4]) {
    float sums[2][2] = {};  // By half of the columns, and row
    each_acc(acc, [&](float x, int i, int t, int j) {
      sums[t / 4][i] += weights[t / 2].v[t % 2 * 2 + j] * (x + fabsf(x));
    });
    // A lane keeps one of two sums, and gives the other to its partner.
    const auto fold = [](float low, float high, int bit) {
      const bool upper = (lane() & bit) != 0;
      return select(upper, high, low) +
             map_words(select(upper, low, high), [&](uint32_t word) { return shuffle_word_xor(word, bit); });
    };
    if constexpr (kTokens == 2)
      return fold(fold(sums[0][0], sums[0][1], 1), fold(sums[1][0], sums[1][1], 1), 2);
    const float own = fold(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], 1);
    return fold(own, own, 2);
  }

  const IndexLogitsProblem& problem_;
  const Group& group_;
  Smem& smem_;
};

/// Returns the cost of a block's share, and leaves in smem a group at or shortly before its start.
TENON_DEVICE int find_share(const IndexLogitsProblem& problem, int group_size, Smem& smem) {
  const int each = ceil_div(problem.tokens, group_size * kThreads);  // A thread's groups
  const int end = smaller((thread_index() + 1) * each * group_size, problem.tokens);
  int own = 0;
  for (int token = thread_index() * each * group_size; token < end; ++token)
    own += cost_of(problem.scored(token));
  int through = inclusive_scan(own);
  if (lane() == kWave - 1) smem.warp_costs[wave_index()] = through;
  __syncthreads();
  int total = 0;
  TENON_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) {
    total += smem.warp_costs[warp];
    through += warp < wave_index() ? smem.warp_costs[warp] : 0;
  }
  const int share = ceil_div(total, static_cast<int>(gridDim.x)), begin = block_number() * share;
  if (through - own <= begin && begin < through) {
    smem.first_group = thread_index() * each;
    smem.start = through - own;
  }
  __syncthreads();
  return begin < total ? share : 0;
}

template <int kHeads>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    index_logits_kernel(const __grid_constant__ IndexLogitsProblem problem, const int group_size) {
  auto& smem = dynamic_smem<Smem>();
  grid_dependency_wait();
  const int share = find_share(problem, group_size, smem);
  if (share == 0) return;
  int start = smem.start - block_number() * share;  // Of the next group, from the start of the share
  for (int number = smem.first_group; start < share && number * group_size < problem.tokens; ++number) {
    const Group group(problem, number, group_size);
    const int cost =
        uniform(reduce_group(cost_of(group.keys), 2 * kProducts, [](int a, int b) { return a + b; }));
    const Fraction fraction{larger(-start, 0), smaller(share - start, cost), cost};
    if (fraction.begin < fraction.end) Scorer<kHeads>(problem, group, smem).run(fraction);
    start += cost;
  }
}

int64_t most_cost(const IndexLogitsProblem& problem) {
  return int64_t{problem.tokens} * (kOverhead + ceil_div(problem.ranges.limit, kStepKeys));
}

void launch_logits(const IndexLogitsProblem& given, const ops::Launch& launch) {
  IndexLogitsProblem problem = given;
  problem.keys = as_pages(given.keys);
  launch_kernel(
      problem.heads <= 32 ? index_logits_kernel<32> : index_logits_kernel<64>,
      {smaller<int64_t>(most_cost(problem), kBlocksPerSm * launch.device->sms), kThreads, sizeof(Smem)},
      launch, problem, launch.config.block_m);
}

ops::Need needs(const IndexLogitsProblem& problem, const ops::DeviceInfo& device) {
  if (!device.hopper) return "a Hopper GPU";
  if (problem.pages.table != nullptr && problem.keys.page.value % kWarpKeys != 0)
    return "pages of a multiple of 16";
  if (most_cost(problem) > ops::kMaxLength) return "under 2^36 logits";
  return ops::unless(problem.aligned() && problem.keys.row_stride < 1 << 27,
                     "aligned queries, and aligned keys under 2^27 bytes apart");
}

/// A group is as many tokens as a sequence is expected to have, if smem holds them.
void derive(const IndexLogitsProblem& problem, const ops::DeviceInfo& /*device*/, Config& config) {
  const ops::TokenPages& pages = problem.pages;
  const int each = pages.table == nullptr       ? problem.tokens
                   : pages.sequences != nullptr ? ceil_div(problem.tokens, pages.rows)
                                                : pages.each.value;
  config.block_m = clamped(each, 1, kProducts * (problem.heads <= 32 ? 2 : 1));
}

constexpr Config kConfigs[] = {{.block_n = kStepKeys}};
const ops::Entry<IndexLogitsProblem> kEntry({.name = "hopper.index_logits",
                                             .configs = kConfigs,
                                             .needs = needs,
                                             .derive = derive,
                                             .launch = launch_logits});

}  // namespace
}  // namespace tenon::hopper
