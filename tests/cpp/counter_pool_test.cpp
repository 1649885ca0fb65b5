// The kept counters, on a made-up runtime whose stream is a pointer to its LaunchOrder.
#include "gpu/arch/counter_pool.h"

#include <gtest/gtest.h>

#include <list>

namespace tenon::gpu {
namespace {

struct Runtime {
  static inline std::list<std::vector<int>> slabs;
  static inline std::multimap<std::uint64_t, std::function<void()>> at_graph_end;
  static inline bool out_of_memory = false;

  static std::optional<LaunchOrder> order_of(void* stream) {
    return stream != nullptr ? std::optional(*static_cast<LaunchOrder*>(stream)) : std::nullopt;
  }
  static void* allocate_zeros(std::size_t bytes) {
    return out_of_memory ? nullptr : slabs.emplace_back(bytes / sizeof(int)).data();
  }
  static void after_graph(void* stream, const std::function<void()>& function) {
    at_graph_end.emplace(static_cast<LaunchOrder*>(stream)->capture.value_or(0), function);
  }
};

struct Counters : testing::Test {
  CounterPool<Runtime> pool;

  ~Counters() override {
    Runtime::slabs.clear();
    Runtime::at_graph_end.clear();
    Runtime::out_of_memory = false;
  }
  std::span<int> find(LaunchOrder order, int count = 100) { return pool.find(count, &order); }
  static void destroy_graph(std::uint64_t capture) {
    while (const auto node = Runtime::at_graph_end.extract(capture)) node.mapped()();
  }
};

TEST_F(Counters, AreSharedOnlyByLaunchesInOrder) {
  const std::array<LaunchOrder, 5> orders{{{{}, 1}, {{}, 2}, {0, 1}, {7, 1}, {7, 2}}};
  for (const int count : {1, 33, 1000, kMaxCounters}) {
    for (const LaunchOrder& order : orders) {
      const std::span<int> counters = find(order, count);
      ASSERT_GE(counters.size(), count);
      EXPECT_EQ(find(order, 1).data(), counters.data());
      for (int& counter : counters) ++counter;
    }
    for (const LaunchOrder& order : orders) {
      for (int& counter : find(order, count)) ASSERT_EQ(--counter, 0);
    }
  }
}

TEST_F(Counters, ComeBackWhenTheirGraphEndsAndNoSooner) {
  const int* const alive = find({1, 1}).data();
  for (std::uint64_t capture = 2; capture < 1000; ++capture) {
    ASSERT_NE(find({capture, 1}).data(), alive);
    ASSERT_FALSE(find({capture, 1}, kMaxCounters).empty());
    destroy_graph(capture);
  }
  EXPECT_EQ(Runtime::slabs.size(), 1);
}

TEST_F(Counters, AreDeclinedPastTheLimit) {
  std::uint64_t streams = 0;
  while (streams < 2000 && !find({{}, streams}).empty()) ++streams;
  EXPECT_EQ(streams * kMaxCounters * sizeof(int), 64 << 20);
  EXPECT_FALSE(find({{}, 0}).empty());
}

TEST_F(Counters, AreDeclinedWithoutMemoryOrAKnownOrder) {
  EXPECT_TRUE(pool.find(1, nullptr).empty());
  Runtime::out_of_memory = true;
  EXPECT_TRUE(find({{}, 1}).empty());
  Runtime::out_of_memory = false;
  EXPECT_FALSE(find({{}, 1}).empty());
}

}  // namespace
}  // namespace tenon::gpu
