// The host wave model itself: its formats and layouts against published values, and the faults that it must
// expose.
#include <gtest/gtest.h>

#include <cmath>

#include "ops/backend.h"
#include "wave_model/cdna_hardware.h"
#include "wave_model/hopper_hardware.h"
#include "wave_model/scheduler.h"

namespace tenon::model {
namespace {

TEST(Formats, KnownCodes) {
  EXPECT_EQ(decode(Format::E4m3fn, 0x38), 1);
  EXPECT_EQ(decode(Format::E4m3fn, 0x7e), 448);
  EXPECT_EQ(decode(Format::E4m3fn, 0x01), 0x1p-9F);
  EXPECT_TRUE(std::isnan(decode(Format::E4m3fn, 0xff)));
  EXPECT_EQ(decode(Format::E4m3fnuz, 0x40), 1);
  EXPECT_EQ(decode(Format::E4m3fnuz, 0xff), -240);
  EXPECT_TRUE(std::isnan(decode(Format::E4m3fnuz, 0x80)));
  EXPECT_EQ(encode(Format::E4m3fnuz, -0.0F), 0);
  EXPECT_EQ(encode(Format::E4m3fnuz, 1000), 0x80);
  EXPECT_EQ(decode(Format::F16, 0x7bff), 65504);
  EXPECT_EQ(encode(Format::F16, 65520), 0x7c00);
  EXPECT_EQ(encode(Format::Bf16, -3), 0xc040);
}

TEST(Formats, EveryCodeRoundTripsAndTiesGoToEven) {
  for (const auto& [format, largest] : {std::pair{Format::Bf16, 0x7f7fU},
                                        {Format::F16, 0x7bffU},
                                        {Format::E4m3fn, 0x7eU},
                                        {Format::E4m3fnuz, 0x7fU}}) {
    for (std::uint32_t code = 0; code < largest; ++code) {
      const float low = decode(format, code);
      ASSERT_EQ(encode(format, low), code);
      ASSERT_EQ(encode(format, low + (decode(format, code + 1) - low) / 2), code + code % 2);
    }
  }
}

struct Place {
  int lane, element;
};

/// Sets one element of A to 2 and one of B to 3. Returns where the 6 lands, or lane -1.
Place product_of(Instruction instruction, int lanes, Place in_a, Place in_b) {
  std::uint32_t a[64][4] = {};
  std::uint32_t b[64][2] = {};
  float c[64][4] = {};
  a[in_a.lane][in_a.element / 2] = 0x4000U << (in_a.element % 2 * 16);
  b[in_b.lane][in_b.element / 2] = 0x4040U << (in_b.element % 2 * 16);
  run_grid({1, lanes, lanes}, [&] {
    MatrixOperands operands{Format::Bf16, a[threadIdx.x], b[threadIdx.x], c[threadIdx.x]};
    execute(instruction, &operands);
  });
  for (int i = 0; i < 4 * lanes; ++i) {
    if (c[i / 4][i % 4] == 6) return {i / 4, i % 4};
  }
  return {-1, 0};
}

TEST(Layouts, Mfma) {
  // A[5][9] is in lane 37, B[9][14] in lane 46, and D[5][14] in lane 30; each as element 1.
  const Place result = product_of(mfma_8_bytes, 64, {37, 1}, {46, 1});
  EXPECT_EQ(result.lane, 30);
  EXPECT_EQ(result.element, 1);
  EXPECT_EQ(product_of(mfma_8_bytes, 64, {37, 1}, {46, 2}).lane, -1);
}

TEST(Layouts, Mma) {
  // A[13][11] is a7 of lane 21, B[11][6] is b3 of lane 25, and D[13][6] is c2 of lane 23.
  const Place result = product_of(mma_m16n8k16, 32, {21, 7}, {25, 3});
  EXPECT_EQ(result.lane, 23);
  EXPECT_EQ(result.element, 2);
  EXPECT_EQ(product_of(mma_m16n8k16, 32, {21, 3}, {25, 3}).lane, -1);
}

/// In each of two blocks, one wave reads what the other writes. Returns how many reads saw the write.
int handovers(bool with_barrier, unsigned writer) {
  int seen = 0;
  std::array<bool, 2> written{};
  run_grid({2, 64, 32}, [&] {
    if (threadIdx.x == 32 * writer) written[blockIdx.x] = true;
    if (with_barrier) barrier();
    if (threadIdx.x == 32 * (1 - writer) && written[blockIdx.x]) ++seen;
  });
  return seen;
}

TEST(Scheduler, AMissingBarrierShowsWhicheverWaveWrites) {
  for (const unsigned writer : {0, 1}) {
    EXPECT_EQ(handovers(true, writer), 2);
    EXPECT_EQ(handovers(false, writer), 1);
  }
}

TEST(Scheduler, ADivergentWaveInstructionIsAnError) {
  const auto kernel = [] {
    if (threadIdx.x != 7) execute(wave_barrier, nullptr);
  };
  EXPECT_THROW(run_grid({1, 32, 32}, kernel), ops::Error);
}

TEST(Scheduler, AWaitThatNothingEndsIsAnError) {
  EXPECT_THROW(run_grid({1, 32, 32}, [] { wait_until([] { return false; }); }), ops::Error);
}

TEST(Scheduler, ABlockThatHasEndedHasNoSharedMemory) {
  const auto kernel = [](bool keep_alive) {
    return [=] {
      if (cluster_rank() == 1) dynamic_shared(0);
      if (keep_alive) cluster_barrier();
    };
  };
  EXPECT_NO_THROW(run_grid({2, 32, 32, 2, 16}, kernel(true)));
  EXPECT_THROW(run_grid({2, 32, 32, 2, 16}, kernel(false)), ops::Error);
}

TEST(Tma, ALoadIsSwizzledAndLandsOnlyWhenWaitedFor) {
  alignas(16) std::uint16_t source[8][64] = {};
  source[3][17] = 42;
  const TensorMap map{reinterpret_cast<char*>(source), {64, 8, 1, 1}, {2, 128, 0, 0}, {64, 8, 1, 1}, true};
  std::array<std::uint16_t, 2> seen{};
  run_grid({1, 32, 32, 1, 1032}, [&] {
    if (threadIdx.x != 0) return;
    // Element 17 is in piece 2, which row 3 keeps as piece 1.
    const auto* target = static_cast<std::uint16_t*>(shared_pointer(3 * 128 + 16 + 2, 2, 0));
    auto* barrier = static_cast<Mbarrier*>(shared_pointer(1024, 8, 0));
    *barrier = {0, 1, 1, 0};
    barrier->arrive(1024);
    tma_load(0, map, {}, 1024, 0);
    seen[0] = *target;
    wait_until([&] { return barrier->phase == 1; });
    seen[1] = *target;
  });
  EXPECT_EQ(seen, (std::array<std::uint16_t, 2>{0xffff, 42}));
}

}  // namespace
}  // namespace tenon::model
