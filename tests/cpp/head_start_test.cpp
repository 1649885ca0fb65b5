// When a captured product may load its weights early. Nodes are numbered, and tensors are ranges of `memory`.
#include "gpu/arch/head_start.h"

#include <gtest/gtest.h>

namespace tenon::gpu {
namespace {

struct HeadStart : testing::Test {
  std::array<char, 64> memory{};
  LastLaunch last;
  std::vector<int> released;

  ops::Extent bytes(int first, int count) const { return {&memory.at(first), count}; }
  GraphNode node(int number, std::uint64_t capture = 1) { return {capture, &memory.at(number)}; }

  /// Node `number` follows the one before it.
  void launch(int number, std::vector<ops::Extent> written, bool is_short = false) {
    const std::function<void()> release = [this, number] { released.push_back(number); };
    last.record(node(number - 1), node(number), written, is_short ? release : nullptr);
  }
};

TEST_F(HeadStart, NeedsTheLastLaunchAsItsPredecessor) {
  EXPECT_FALSE(last.settles({}, bytes(0, 8)));
  launch(1, {bytes(32, 8)});
  EXPECT_TRUE(last.settles(node(1), bytes(0, 8)));
  EXPECT_FALSE(last.settles(node(2), bytes(0, 8)));
  EXPECT_FALSE(last.settles(node(1, 2), bytes(0, 8)));
}

TEST_F(HeadStart, IsRefusedIfThePredecessorWritesOneByte) {
  launch(1, {bytes(0, 4), bytes(16, 8)});
  EXPECT_TRUE(last.settles(node(1), bytes(4, 12)));
  EXPECT_FALSE(last.settles(node(1), bytes(3, 12)));
  EXPECT_FALSE(last.settles(node(1), bytes(5, 12)));
}

TEST_F(HeadStart, AfterAnEarlyReleaseTwoKernelsMayRun) {
  launch(1, {bytes(0, 8)});
  launch(2, {bytes(8, 8)}, true);
  last.release_early(node(2));
  last.release_early(node(2));
  EXPECT_EQ(released, std::vector{2});
  EXPECT_TRUE(last.settles(node(2), bytes(16, 8)));
  EXPECT_FALSE(last.settles(node(2), bytes(0, 8)));
  launch(3, {bytes(16, 8)});
  EXPECT_TRUE(last.settles(node(3), bytes(0, 16)));
}

TEST_F(HeadStart, NoReleaseFollowsAnAnswerOrAnotherLibrarysKernel) {
  launch(1, {bytes(0, 8)});
  launch(2, {bytes(8, 8)}, true);
  EXPECT_TRUE(last.settles(node(2), bytes(0, 8)));
  last.release_early(node(2));
  launch(4, {bytes(8, 8)}, true);  // Node 3 is not Tenon's.
  last.release_early(node(4));
  launch(5, {bytes(8, 8)}, true);
  last.release_early(node(6));
  EXPECT_TRUE(released.empty());
}

}  // namespace
}  // namespace tenon::gpu
