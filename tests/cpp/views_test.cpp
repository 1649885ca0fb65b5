// The arithmetic that validation and paging rest on, against brute force.
#include "core/views.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <random>
#include <set>
#include <vector>

#include "core/overlap.h"

namespace tenon::ops {
namespace {

TEST(Divisor, IsExactAtTheEdgesOfEachQuotient) {
  for (const int value : {1, 2, 3, 7, 16, 48, 255, 1536, 65537, (1 << 29) - 1, 1 << 29}) {
    const Divisor divisor(value);
    const int top = INT_MAX / value * value;
    for (const int n : {0, value - 1, value, 2 * value - 1, top - 1, top, INT_MAX}) {
      EXPECT_EQ(divisor.divide(n), n / value) << n << " / " << value;
    }
  }
}

std::multiset<const char*> bytes_of(const Tensor& t) {
  std::multiset<const char*> bytes;
  const int size = size_of(t.dtype);
  for (int64_t i = 0; i < t.size(0) * t.size(1) * t.size(2); ++i) {
    const int64_t offset = i % t.size(0) * t.stride(0) + i / t.size(0) % t.size(1) * t.stride(1) +
                           i / t.size(0) / t.size(1) * t.stride(2);
    for (int byte = 0; byte < size; ++byte) bytes.insert(static_cast<char*>(t.data) + offset * size + byte);
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::array<char, 4096> memory{};
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  const auto draw = [&] {
    Tensor t = Tensor::contiguous(&memory[below(60)], below(2) == 0 ? DType::U8 : DType::BF16,
                                  {1 + below(below(2) == 0 ? 3 : 40), 1 + below(3), 1 + below(3)});
    t.strides = {below(40), below(12), below(3)};
    return t;
  };
  int shared_cases = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Tensor a = draw();
    const Tensor b = draw();
    const auto own = bytes_of(a);
    const bool shared =
        std::ranges::any_of(bytes_of(b), [&](const char* byte) { return own.contains(byte); });
    ASSERT_EQ(overlap(a, b), shared) << "trial " << trial;
    const bool repeats = std::ranges::adjacent_find(own) != own.end();
    ASSERT_TRUE(!repeats || overlaps_itself(a)) << "trial " << trial;
    shared_cases += shared ? 1 : 0;
  }
  EXPECT_GT(shared_cases, 500);
  EXPECT_LT(shared_cases, 4500);
}

TEST(Overlap, DecidesLongSlicesOfOneMatrix) {
  constexpr int64_t kRows = 1 << 18;
  constexpr int64_t kWidth = 8;
  std::vector<char> matrix(kRows * kWidth);
  const auto slice = [&](int64_t row, int64_t rows, int64_t step, int64_t column, int64_t columns) {
    Tensor t = Tensor::contiguous(&matrix[row * kWidth + column], DType::U8, {rows, columns});
    t.strides = {step * kWidth, 1};
    return t;
  };
  const Tensor left = slice(0, kRows / 2, 1, 0, 4);
  EXPECT_FALSE(overlap(left, slice(0, kRows, 1, 4, 4)));
  const Tensor corner = slice(kRows / 2 - 1, kRows / 2, 1, 3, 4);  // Shares the last byte of `left` alone.
  EXPECT_TRUE(overlap(left, corner));
  EXPECT_TRUE(overlap(corner, left));
  const Tensor even_rows = slice(0, kRows / 2, 2, 0, kWidth);
  EXPECT_TRUE(overlap(even_rows, slice(1, kRows / 4, 3, 0, kWidth)));
  EXPECT_FALSE(overlap(even_rows, slice(1, kRows / 4, 4, 0, kWidth)));
}

TEST(Overlap, FindsViewsThatFirstMeetAfterManyRows) {
  constexpr int64_t kStride = 20000;  // The second view starts half a row in, and gains a byte in each.
  const auto rows = [](int64_t address, int64_t count, int64_t stride) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): never read
    Tensor t = Tensor::contiguous(reinterpret_cast<void*>(address), DType::U8, {count, 1});
    t.strides = {stride, 1};
    return t;
  };
  const Tensor a = rows(kStride, kStride, kStride);
  EXPECT_FALSE(overlap(a, rows(kStride * 3 / 2, kStride / 2, kStride + 1)));
  EXPECT_TRUE(overlap(a, rows(kStride * 3 / 2, kStride / 2 + 1, kStride + 1)));
}

}  // namespace
}  // namespace tenon::ops
