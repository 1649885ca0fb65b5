// Plans, for cards that need not be present. The wave models supply the tables of kernels.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <tuple>

#include "core/planner.h"
#include "ops/moe/problem.h"
#include "ops/sparse/problem.h"

namespace tenon::ops {
namespace {

struct Card {
  DeviceInfo device;
  const char* model;
};

Card h100() { return {{"H100", Vendor::Nvidia, 132, DType::E4M3FN, true}, TENON_MODEL_PATH}; }
Card a100() { return {{"A100", Vendor::Nvidia, 108, DType::E4M3FN, false}, TENON_MODEL_PATH}; }
Card mi300x() {
  return {{"MI300X", Vendor::Amd, 304, DType::E4M3FNUZ, false, 8, 64 << 10}, TENON_AMD_MODEL_PATH};
}

template <class Problem>
Step best(const Problem& problem, const Card& card, const Step& pin = {}) {
  const auto entry =
      reinterpret_cast<decltype(&tenon_backend)>(dlsym(dlopen(card.model, RTLD_NOW), "tenon_backend"));
  std::vector<TableRow> rows;
  std::ranges::copy_if(entry()->table(), std::back_inserter(rows),
                       [](const TableRow& row) { return row.problem_type == typeid(Problem).name(); });
  const auto choice = Planner<Problem>(rows, card.device).choose(problem, pin);
  return {choice.kernel->name, choice.config};
}

template <class Problem>
std::string_view chosen(const Problem& problem, const Card& card, std::string_view forced = "") {
  return best(problem, card, {forced}).kernel;
}

LinearProblem product(int m, int n, int k) {
  LinearProblem p;
  p.dtype = p.out_dtype = DType::BF16;
  p.m = m;
  p.n = n;
  p.k = k;
  p.x.outer_stride = p.weight.outer_stride = k;
  p.out.outer_stride = n;
  return p;
}

AttentionProblem attention(int queries, DType cache = DType::BF16, int head_size = 128) {
  AttentionProblem p;
  p.dtype = p.q_dtype = p.out_dtype = DType::BF16;
  p.kv.dtype = cache;
  p.kv.k.head_size = p.kv.v.head_size = head_size;
  p.batch = 8;
  p.heads = 32;
  p.group = 4;
  p.kv.heads = 8;
  p.max_queries = queries;
  p.tokens = p.batch * queries;
  p.max_keys = 8192;
  return p;
}

TEST(Choice, LinearOnHopper) {
  EXPECT_EQ(chosen(product(1, 7168, 2048), h100()), "gpu.linear_stream");
  EXPECT_EQ(chosen(product(8, 256, 7168), h100()), "gpu.linear_narrow");
  EXPECT_EQ(chosen(product(1, 1536, 128), h100()), "gpu.linear_stream");
  EXPECT_EQ(chosen(product(32, 7168, 2048), h100()), "hopper.linear_stream");
  EXPECT_EQ(chosen(product(128, 256, 7168), h100()), "hopper.linear_stream");
  EXPECT_EQ(chosen(product(4096, 7168, 2048), h100()), "hopper.linear_tiled");
}

int blocks(const LinearProblem& p, const Config& config) {
  return ceil_div(p.m, config.block_m) * ceil_div(p.n, config.block_n) * config.splits;
}

TEST(Choice, ABatchOfDecodesReadsTheWeightOnMostSms) {
  for (const int m : {32, 100, 256}) {
    for (const int n : {2112, 5120, 6144}) {
      const LinearProblem p = product(m, n, 7168);
      const int count = blocks(p, best(p, h100()).config);
      EXPECT_TRUE(count >= 96 && count <= 132) << m << " x " << n << " has " << count << " blocks";
    }
  }
}

TEST(Choice, OnlyFewTilesSplitKOverACluster) {
  const Config config = best(product(32, 1280, 8192), h100()).config;
  EXPECT_GT(config.splits, 1);
  EXPECT_EQ(config.cluster, config.splits);
  EXPECT_EQ(best(product(32, 8192, 1024), h100()).config.splits, 1);
  EXPECT_EQ(best(product(4096, 1280, 8192), h100()).config.splits, 1);
}

TEST(Choice, ASplitOfKMayMulticast) {
  const Config config = best(product(256, 1280, 8192), h100()).config;
  EXPECT_GT(config.splits, 1);
  EXPECT_EQ(config.cluster, 2 * config.splits);
}

TEST(Choice, TheWidthFillsTheLastRoundOfTiles) {
  EXPECT_EQ(best(product(512, 6144, 4096), h100()).config.block_n, 192);
  EXPECT_EQ(best(product(2048, 1280, 8192), h100()).config.block_n, 160);
  EXPECT_EQ(best(product(2048, 4096, 4096), h100()).config.block_n, 256);
}

TEST(Choice, TheOperandsSwapIfATileOfXWouldBeMostlyEmpty) {
  const Step step = best(product(150, 16384, 4096), h100());
  EXPECT_EQ(step.kernel, "hopper.linear_transposed");
  EXPECT_EQ(step.config.block_m, 160);
  EXPECT_EQ(chosen(product(150, 16383, 4096), h100()), "hopper.linear_tiled");
}

TEST(Choice, APinNarrowsTheChoice) {
  EXPECT_EQ(best(product(32, 2112, 7168), h100(), {.config = {.splits = 3}}).config.cluster, 3);
  EXPECT_EQ(best(product(32, 2112, 7168), h100(), {.config = {.block_n = 176}}).kernel,
            "hopper.linear_tiled");
  EXPECT_EQ(best(attention(1), h100(), {.config = {.splits = 7}}).config.splits, 7);
  EXPECT_THROW(best(product(32, 2112, 128), h100(), {.config = {.splits = 3}}), Error);
  EXPECT_THROW(best(product(32, 2112, 128), h100(), {.config = {.block_n = 100}}), Error);
}

PackedMatrices int4(int n, int k) {
  static constexpr std::uint8_t kBytes = 0;  // The choice never reads them.
  return {.codes = &kBytes, .scales = &kBytes, .n = n, .chunks = k / 32, .groups = k / 128, .group_shift = 7};
}

TEST(Choice, PackedLinear) {
  PackedLinearProblem p{product(1, 5120, 2048)};
  p.packed = int4(p.n, p.k);
  EXPECT_EQ(chosen(p, h100()), "gpu.packed_linear_stream");
  for (const int m : {64, 4096}) {
    p.m = m;
    EXPECT_EQ(chosen(p, h100()), "hopper.packed_linear");
  }
  EXPECT_EQ(chosen(p, a100()), "gpu.packed_linear_tiled");
}

TEST(Choice, AMostlyEmptyLastRoundIsALaunchOfItsOwn) {
  PackedLinearProblem p{product(15 * 128, 28 * 256, 8192)};  // Three rounds and 24 tiles
  p.packed = int4(p.n, p.k);
  EXPECT_EQ(chosen(p, h100()), "hopper.packed_linear_tail");
  p.m -= 128;
  EXPECT_EQ(chosen(p, h100()), "hopper.packed_linear");
}

TEST(Choice, EighteenClustersOfSixDoNotRunAtOnce) {
  PackedLinearProblem p{product(1, 18 * 256, 16384)};
  p.packed = int4(p.n, p.k);
  EXPECT_NE(best(p, h100(), {"hopper.packed_linear"}).config.splits, 6);
}

TEST(Choice, PackedMoe) {
  PackedMoeProblem p;
  p.dtype = p.x_dtype = DType::BF16;
  for (const auto& [w, n, k] : {std::tuple(&p.w1, 512, 7168), std::tuple(&p.w2, 7168, 256)}) {
    w->n = n;
    w->k = k;
    w->packed = int4(n, k);
    w->row_bytes = w->packed.row_bytes();
  }
  p.choices.experts = p.choices.local_experts = 384;
  p.choices.top_k = 8;
  p.choices.tokens = 1;
  EXPECT_EQ(chosen(p, h100()), "gpu.packed_moe_gemv");
  p.choices.tokens = 16;
  EXPECT_EQ(chosen(p, h100()), "gpu.packed_moe_stream");
  p.choices.tokens = 4096;
  EXPECT_EQ(chosen(p, h100()), "hopper.packed_moe");
  EXPECT_TRUE(chosen(p, a100()).starts_with("gpu."));
}

TEST(Choice, Mla) {
  MlaProblem p;
  p.q_dtype = p.kv.dtype = DType::BF16;
  p.kv.k.head_size = kMaxLatent;
  p.rope_size = kMaxRope;
  p.batch = p.tokens = p.max_queries = p.kv.heads = 1;
  p.kv.v.head_size = kMaxLatent;
  p.heads = 12;
  EXPECT_EQ(chosen(p, h100()), "gpu.mla_stream");
  p.batch = p.tokens = 8;
  EXPECT_EQ(chosen(p, h100()), "hopper.mla_stream");
  EXPECT_EQ(chosen(p, a100()), "gpu.mla_stream");
  p.heads = 128;
  EXPECT_EQ(chosen(p, h100()), "hopper.mla_tiled");
  EXPECT_EQ(chosen(p, mi300x()), "gpu.mla_tiled");
  p.heads = 48;
  EXPECT_EQ(chosen(p, mi300x()), "gpu.mla_stream");
  p.kv.dtype = DType::E4M3FN;
  EXPECT_EQ(chosen(p, h100()), "hopper.mla_stream");
  p.heads = 12;
  EXPECT_EQ(chosen(p, h100()), "gpu.mla_stream");
  p.heads = 128;
  p.rope_size = 32;
  EXPECT_EQ(chosen(p, h100()), "gpu.mla_stream");
}

TEST(Choice, SparseMla) {
  SparseMlaProblem p;
  p.dtype = p.q_dtype = p.kv.dtype = DType::BF16;
  p.kv.k.head_size = p.kv.v.head_size = kMaxLatent;
  p.rope_size = kMaxRope;
  p.max_queries = p.kv.heads = 1;
  p.max_keys = 2048;
  p.batch = p.tokens = 8;
  p.heads = 16;
  EXPECT_EQ(chosen(p, h100()), "gpu.sparse_mla");
  p.heads = 128;
  EXPECT_EQ(chosen(p, h100()), "hopper.sparse_mla");
  EXPECT_EQ(chosen(p, a100()), "gpu.sparse_mla");
}

TEST(Choice, FewLongRowsOfLogitsTakeAClusterEach) {
  TopKeysProblem p;
  p.tokens = 1;
  p.ranges.limit = 131072;
  EXPECT_EQ(best(p, h100()).config.cluster, 8);
  EXPECT_EQ(chosen(p, a100()), "gpu.top_keys");
  p.ranges.limit = 8192;
  EXPECT_EQ(chosen(p, h100()), "gpu.top_keys");
}

TEST(Choice, Moe) {
  MoeProblem p;
  p.dtype = p.x_dtype = p.weight_dtype = DType::BF16;
  p.w1 = {.n = 512,
          .k = 7168,
          .row_bytes = 2 * 7168,
          .scales = {},
          .bias = {},
          .packed = {},
          .shared_scales = {}};
  p.w2 = {
      .n = 7168, .k = 256, .row_bytes = 2 * 256, .scales = {}, .bias = {}, .packed = {}, .shared_scales = {}};
  for (ExpertMatrices* w : {&p.w1, &p.w2}) w->expert_stride = w->n * (w->row_stride = w->row_bytes);
  p.choices.experts = p.choices.local_experts = 256;
  p.choices.tokens = p.choices.top_k = 8;
  EXPECT_EQ(chosen(p, h100()), "hopper.moe_stream");
  EXPECT_EQ(chosen(p, a100()), "gpu.moe_stream");
  MoeProblem small = p;
  small.w1.k = small.w2.n = 1024;
  small.w1.row_bytes = 2 * 1024;
  small.choices.tokens = 1;
  EXPECT_EQ(chosen(small, h100()), "gpu.moe_gemv");
  p.choices.tokens = 4096;
  EXPECT_EQ(chosen(p, h100()), "hopper.moe_tiled");
  EXPECT_EQ(chosen(p, a100()), "gpu.moe_tiled");
  EXPECT_EQ(chosen(p, mi300x()), "gpu.moe_tiled");
  p.scheme = MoeScheme::Mxfp4;
  for (ExpertMatrices* w : {&p.w1, &p.w2}) w->row_bytes /= 4;
  EXPECT_EQ(chosen(p, h100()), "gpu.moe_tiled");
  p.choices.tokens = 512;
  EXPECT_EQ(chosen(p, mi300x()), "gpu.moe_stream");
  p.choices.tokens = 4096;
  p.w1.row_stride = 8;
  EXPECT_EQ(chosen(p, mi300x()), "gpu.moe_stream");
}

TEST(Choice, LinearElsewhere) {
  for (const Card& device : {a100(), mi300x()}) {
    EXPECT_EQ(chosen(product(32, 7168, 2048), device), "gpu.linear_stream");
    EXPECT_EQ(chosen(product(4096, 7168, 2048), device), "gpu.linear_tiled");
  }
}

TEST(Choice, Attention) {
  EXPECT_EQ(chosen(attention(1), h100()), "hopper.attention_stream");
  EXPECT_EQ(chosen(attention(16), h100()), "hopper.attention_stream");
  EXPECT_EQ(chosen(attention(4), a100()), "gpu.attention_stream");
  EXPECT_EQ(chosen(attention(1024), h100()), "hopper.attention_tiled");
  EXPECT_EQ(chosen(attention(1024), mi300x()), "gpu.attention_tiled");
  EXPECT_EQ(chosen(attention(1024, DType::E4M3FN), h100()), "hopper.attention_tiled");
  EXPECT_EQ(chosen(attention(1024, DType::BF16, 100), h100()), "gpu.attention_stream");
}

TEST(Choice, OneLongSequenceDoesNotDecideForTheDecodesBesideIt) {
  static constexpr int kStarts = 0;  // The choice never reads them.
  const auto ragged = [](int tokens, int longest, DType cache = DType::BF16) {
    AttentionProblem p = attention(longest, cache);
    p.tokens = tokens;
    p.cu_seqlens_q = &kStarts;
    return p;
  };
  EXPECT_EQ(chosen(ragged(7 + 17, 17), h100()), "hopper.attention_mixed");
  EXPECT_EQ(chosen(ragged(7 + 1024, 1024), mi300x()), "gpu.attention_mixed");
  EXPECT_EQ(chosen(ragged(7 + 1024, 1024, DType::E4M3FN), h100()), "hopper.attention_mixed");
  EXPECT_EQ(chosen(ragged(7 + 12, 12), h100()), "hopper.attention_stream");
  EXPECT_EQ(chosen(ragged(7 + 12, 12), a100()), "gpu.attention_mixed");
  EXPECT_EQ(chosen(ragged(7 + 4, 4), a100()), "gpu.attention_stream");
  EXPECT_EQ(chosen(ragged(7 * 1024 + 17, 1024), h100()), "hopper.attention_tiled");

  AttentionProblem prompts_only = ragged(7 + 1024, 1024);
  prompts_only.min_queries = 17;
  EXPECT_EQ(chosen(prompts_only, h100()), "hopper.attention_tiled");
}

TEST(Choice, AForcedKernelRunsOrSaysWhyNot) {
  EXPECT_EQ(chosen(attention(1), h100(), "hopper.attention_tiled"), "hopper.attention_tiled");
  try {
    chosen(attention(1), a100(), "hopper.attention_tiled");
    FAIL() << "an A100 has no wgmma";
  } catch (const Error& error) {
    EXPECT_EQ(error.message, "kernel hopper.attention_tiled cannot run this call, expected a Hopper GPU");
  }
}

}  // namespace
}  // namespace tenon::ops
