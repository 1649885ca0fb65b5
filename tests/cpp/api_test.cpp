// The public API as a C++ engine uses it, with no Python or PyTorch.
#include <gtest/gtest.h>

#include <bit>
#include <vector>

#include "tenon/tenon.h"

namespace tenon {
namespace {

constexpr std::uint16_t kBf16One = 0x3f80;
constexpr std::uint16_t kBf16Three = 0x4040;
constexpr std::uint16_t kBf16Nan = 0x7fc0;

struct Norm : testing::Test {
  std::vector<float> x = {2, -2, 2, -2, 0, 0, 0, 4};
  std::vector<float> out = std::vector<float>(8, 7);
  RmsNormArgs args;

  Norm() {
    args.x = Tensor::contiguous(x.data(), DType::F32, {2, 4});
    args.out = Tensor::contiguous(out.data(), DType::F32, {2, 4});
    args.eps = 0;
  }

  void expect_refused(const std::string& message) {
    const Status status = rms_norm(args);
    EXPECT_EQ(status.code, StatusCode::InvalidArgument);
    EXPECT_EQ(status.message, message);
    EXPECT_EQ(out, std::vector<float>(8, 7));
  }
};

TEST_F(Norm, RunsWithTheDefaultContext) {
  ASSERT_TRUE(rms_norm(args).ok());
  EXPECT_EQ(out, (std::vector<float>{1, -1, 1, -1, 0, 0, 0, 2}));
}

TEST_F(Norm, RefusesAMissingTensor) {
  args.out = {};
  expect_refused("rms_norm: out is missing, expected a tensor");
}

TEST_F(Norm, RefusesANullPointer) {
  args.x.data = nullptr;
  expect_refused("rms_norm: x has a null or misaligned pointer, expected one aligned to its element size");
}

TEST_F(Norm, RefusesANegativeStride) {
  args.x.strides[0] = -4;
  expect_refused("rms_norm: x has strides [-4, 1], expected none to be negative");
}

TEST_F(Norm, RefusesAShapeThatOverflows) {
  args.x = Tensor::contiguous(x.data(), DType::F32, {1 << 30, 1 << 30, 1 << 30});
  expect_refused(
      "rms_norm: x has shape [1073741824, 1073741824, 1073741824], expected at most 2^56 elements");
}

TEST_F(Norm, RefusesARankTooHigh) {
  args.x = Tensor::contiguous(x.data(), DType::F32, {1, 1, 1, 1, 1, 2, 4});
  expect_refused("rms_norm: x has rank 7, expected 0 to 6");
}

TEST(Api, RefusesAnEnumOutOfRange) {
  std::array<float, 3> memory{};
  GatedActivationArgs args;
  args.x = Tensor::contiguous(memory.data(), DType::F32, {2});
  args.out = Tensor::contiguous(&memory[2], DType::F32, {1});
  args.activation = std::bit_cast<Activation>(std::uint8_t{9});
  EXPECT_EQ(gated_activation(args).message, "gated_activation: activation is 9, expected 0 to 4");
}

TEST(Api, ReportsAModuleThatIsNotThere) {
  EXPECT_EQ(load_backend("no-such-module.so").code, StatusCode::InvalidArgument);
}

/// One query over 256 keys, on a GPU kernel that splits them and so needs a workspace.
struct Decode : testing::Test {
  std::vector<std::uint16_t> q = std::vector<std::uint16_t>(32, kBf16One);
  std::vector<std::uint16_t> kv = std::vector<std::uint16_t>(std::size_t{256} * 32, kBf16Three);
  std::vector<std::uint16_t> out = std::vector<std::uint16_t>(32, kBf16Nan);
  std::array<int, 2> cu_seqlens = {0, 256};
  alignas(64) std::array<char, 1 << 16> workspace{};
  AttentionArgs args;
  Plan plan;
  Context context;

 protected:
  void SetUp() override {
    ASSERT_TRUE(load_backend(TENON_MODEL_PATH).ok());
    args.q = Tensor::contiguous(q.data(), DType::BF16, {1, 1, 32});
    args.out = Tensor::contiguous(out.data(), DType::BF16, {1, 1, 32});
    args.kv.k = args.kv.v = Tensor::contiguous(kv.data(), DType::BF16, {256, 1, 32});
    args.cu_seqlens_k = Tensor::contiguous(cu_seqlens.data(), DType::I32, {2});
    context.backend = "model_cuda";
    context.plan = &plan;
    context.plan_only = true;
    ASSERT_TRUE(attention(args, context).ok());
    ASSERT_GT(plan.workspace_bytes, 0);
    ASSERT_LT(plan.workspace_bytes, workspace.size());
    context.plan_only = false;
    context.workspace = workspace.data();
    context.workspace_bytes = plan.workspace_bytes;
  }
};

TEST_F(Decode, StaysWithinThePlannedWorkspaceWhateverItHolds) {
  workspace.fill(-1);
  ASSERT_TRUE(attention(args, context).ok());
  EXPECT_EQ(plan.kernel, "hopper.attention_stream");
  EXPECT_EQ(out, std::vector<std::uint16_t>(32, kBf16Three));
  for (std::size_t i = plan.workspace_bytes; i < workspace.size(); ++i) ASSERT_EQ(workspace[i], char(-1));
}

TEST_F(Decode, RefusesAShortWorkspaceAndSaysWhatItNeeds) {
  --context.workspace_bytes;
  EXPECT_EQ(attention(args, context).code, StatusCode::WorkspaceTooSmall);
  EXPECT_EQ(plan.workspace_bytes, context.workspace_bytes + 1);
  EXPECT_EQ(out, std::vector<std::uint16_t>(32, kBf16Nan));
}

TEST_F(Decode, AsksOnceForAWorkspaceThatItLacks) {
  std::vector<std::size_t> asked;
  context.workspace = nullptr;
  context.allocate = [&](std::size_t bytes) {
    asked.push_back(bytes);
    return asked.size() == 1 ? nullptr : workspace.data();
  };
  EXPECT_EQ(attention(args, context).code, StatusCode::WorkspaceTooSmall);
  ASSERT_TRUE(attention(args, context).ok());
  EXPECT_EQ(asked, std::vector(2, plan.workspace_bytes));
  EXPECT_EQ(out, std::vector<std::uint16_t>(32, kBf16Three));
}

TEST_F(Decode, NeedsNoWorkspaceForOneSplit) {
  context.workspace = nullptr;
  context.kernel = "gpu.attention_stream";
  context.config.splits = 1;
  ASSERT_TRUE(attention(args, context).ok());
  EXPECT_EQ(plan.steps, (std::vector<Step>{{"gpu.attention_stream", {16, 32, 1, 1, 1}}}));
  EXPECT_EQ(out, std::vector<std::uint16_t>(32, kBf16Three));
}

TEST_F(Decode, LeavesCountersAtZeroAndReportsOthersInDebugMode) {
  std::array<int, 4> counters{};
  context.counters = counters;
  context.check_indices = true;
  ASSERT_TRUE(attention(args, context).ok());
  EXPECT_EQ(counters, (std::array<int, 4>{}));
  counters[2] = 5;
  EXPECT_EQ(attention(args, context).message, "attention: counters holds 5, expected only zeros");
}

TEST_F(Decode, RefusesAMisalignedWorkspace) {
  context.workspace = &workspace[8];
  EXPECT_EQ(attention(args, context).message,
            "attention: workspace is misaligned, expected 64-byte alignment");
}

}  // namespace
}  // namespace tenon
