// Drawn sizes, up to and past every limit, for the operators that take a workspace. A call is either refused
// or planned, and then refused a workspace that is too short. No address here is real, so any access crashes.
#include <gtest/gtest.h>

#include <random>
#include <string>

#include "tenon/tenon.h"

namespace tenon {
namespace {

using std::int64_t;

constexpr int kTrials = 20000;

class Sizes : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (std::string_view(GetParam()) == "cpu") return;
    ASSERT_TRUE(load_backend(TENON_MODEL_PATH).ok());
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  /// On, beside or between the powers of two up to 2^bits.
  int64_t size(int bits = 32) {
    const int64_t power = int64_t{1} << below(bits + 1);
    const std::array choices = {power, power, power + 1, 2 * power - 1, power + below(power)};
    return choices.at(below(choices.size()));
  }

  /// Each of any 14 tensors in a row has 2^59 bytes of address space to itself.
  Tensor tensor(DType type, std::initializer_list<int64_t> shape) {
    return Tensor::contiguous(address(1 + tensors_++ % 14), type, shape);
  }

  template <class Args, class Draw>
  void check(const std::string& name, Status (*call)(const Args&, const Context&), Draw draw) {
    int refused = 0;
    for (int trial = 0; trial < kTrials && !HasFailure(); ++trial) {
      SCOPED_TRACE(trial);
      const Args args = draw();
      Plan plan;
      const Status status =
          call(args, {.plan = &plan, .plan_only = true, .backend = backend(), .kernel = {}});
      if (!status.ok()) {
        EXPECT_EQ(status.code, StatusCode::InvalidArgument) << status.message;
        EXPECT_TRUE(status.message.starts_with(name + ": ")) << status.message;
        EXPECT_NE(status.message.find(", expected "), std::string::npos) << status.message;
        ++refused;
        continue;
      }
      for (const std::string_view kernel : plan.candidates) {
        if (!kernel.empty()) check_workspace(name, kernel, [&](const Context& c) { return call(args, c); });
      }
    }
    EXPECT_GT(refused, kTrials / 100);
    EXPECT_GT(shortages_, kTrials / 100);
  }

 private:
  static void* address(std::uintptr_t region) { return reinterpret_cast<void*>(region << 59); }
  static std::string_view backend() { return std::string_view(GetParam()) == "cpu" ? "" : GetParam(); }

  template <class Call>
  void check_workspace(const std::string& name, std::string_view kernel, Call call) {
    SCOPED_TRACE(kernel);
    Plan plan;
    ASSERT_TRUE(call({.plan = &plan, .plan_only = true, .backend = backend(), .kernel = kernel}).ok());
    const std::size_t needed = plan.workspace_bytes;
    ASSERT_LT(needed, std::size_t{1} << 63) << "a size has wrapped round";
    if (needed == 0) return;
    const std::size_t given = below(2) == 0 ? needed - 1 : below(static_cast<int64_t>(needed));
    const Status status =
        call({.workspace = address(15), .workspace_bytes = given, .backend = backend(), .kernel = kernel});
    EXPECT_EQ(status.code, StatusCode::WorkspaceTooSmall);
    EXPECT_EQ(status.message, name + ": workspace has " + std::to_string(given) + " bytes, expected " +
                                  std::to_string(needed));
    ++shortages_;
  }

  std::mt19937_64 random_{0};  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  int tensors_ = 0;
  int shortages_ = 0;
};

int64_t blocks(int64_t size) { return (size + 127) / 128; }

TEST_P(Sizes, Linear) {
  check("linear", linear, [&] {
    const int64_t m = size(), n = size(), k = size();
    LinearArgs args;
    args.x = tensor(DType::BF16, {m, k});
    args.weight = tensor(DType::BF16, {n, k});
    args.out = tensor(DType::F32, {m, n});
    args.layout = below(4) == 0 ? WeightLayout::Shuffled : WeightLayout::Plain;
    return args;
  });
}

TEST_P(Sizes, ScaledLinear) {
  check("scaled_linear", scaled_linear, [&] {
    const int64_t m = size(), n = size(), k = size();
    const DType type = below(3) == 0 ? DType::I8 : DType::E4M3FN;
    const bool by_block = type != DType::I8 && below(2) == 0;
    ScaledLinearArgs args;
    args.x = tensor(type, {m, k});
    args.weight = tensor(type, {n, k});
    args.x_scale = tensor(DType::F32, {m, by_block ? blocks(k) : 1});
    args.weight_scale = tensor(DType::F32, {by_block ? blocks(n) : n, by_block ? blocks(k) : 1});
    args.out = tensor(DType::BF16, {m, n});
    return args;
  });
}

TEST_P(Sizes, Attention) {
  check("attention", attention, [&] {
    const int64_t tokens = size(), batch = size(), kv_heads = size(16), heads = kv_heads * size(14);
    const int64_t pages = size(), page = size(), width = size(8);
    AttentionArgs args;
    args.q = tensor(DType::F16, {tokens, heads, width});
    args.out = tensor(DType::F16, {tokens, heads, width});
    args.kv.k = args.kv.v = tensor(DType::F16, {pages, page, kv_heads, width});
    args.block_table = tensor(DType::I32, {batch, size()});
    args.kv_lens = tensor(DType::I32, {batch});
    args.cu_seqlens_q = tensor(DType::I32, {batch + 1});
    args.max_query_len = static_cast<int>(size(30) - 1);
    args.window_left = static_cast<int>(size(30) - 2);
    return args;
  });
}

TEST_P(Sizes, Mla) {
  check("mla_attention", mla_attention, [&] {
    const int64_t tokens = size(), batch = size(), heads = size(), latent = below(2) == 0 ? 512 : size(9);
    MlaAttentionArgs args;
    args.q_latent = tensor(DType::BF16, {tokens, heads, latent});
    args.q_rope = tensor(DType::BF16, {tokens, heads, 64});
    args.out = tensor(DType::BF16, {tokens, heads, latent});
    args.cache = tensor(below(2) == 0 ? DType::BF16 : DType::E4M3FN, {size(), size(), latent + 64});
    args.block_table = tensor(DType::I32, {batch, size()});
    args.kv_lens = tensor(DType::I32, {batch});
    args.cu_seqlens_q = tensor(DType::I32, {batch + 1});
    args.max_query_len = static_cast<int>(size(30) - 1);
    return args;
  });
}

TEST_P(Sizes, Moe) {
  check("moe", moe, [&] {
    const int64_t tokens = size(25), top_k = size(6), experts = size(11), hidden = size(), inner = size();
    MoeArgs args;
    args.scheme = static_cast<MoeScheme>(below(5));
    const auto matrices = [&](int64_t n, int64_t k) -> Experts {
      if (args.scheme == MoeScheme::None) return {tensor(DType::BF16, {experts, n, k}), {}, {}};
      if (args.scheme == MoeScheme::Mxfp4)
        return {tensor(DType::E2M1X2, {experts, n, k / 2}), tensor(DType::E8M0, {experts, n, k / 32}), {}};
      const bool by_block = args.scheme == MoeScheme::Block;
      return {tensor(DType::E4M3FN, {experts, n, k}),
              tensor(DType::F32, {experts, by_block ? blocks(n) : n, by_block ? blocks(k) : 1}),
              {}};
    };
    args.x = tensor(DType::BF16, {tokens, hidden});
    args.out = tensor(DType::BF16, {tokens, hidden});
    args.ids = tensor(DType::I32, {tokens, top_k});
    args.weights = tensor(DType::F32, {tokens, top_k});
    args.w1 = matrices(2 * inner, hidden);
    args.w2 = matrices(hidden, inner);
    return args;
  });
}

INSTANTIATE_TEST_SUITE_P(On, Sizes, testing::Values("cpu", "model_cuda"),
                         [](const auto& instance) { return std::string(instance.param); });

}  // namespace
}  // namespace tenon
