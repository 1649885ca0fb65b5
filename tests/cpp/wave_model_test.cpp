// The host wave model itself: its formats and layouts against published values, and the faults that it must
// expose.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "core/backend.h"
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

/// A row of the table of AMD's Matrix Instruction Calculator, or of its like for CDNA4.
struct Mfma {
  Instruction instruction;
  Format format;
  int k;
  Place (*holder)(int row, int k);  ///< Of A[row][k], and of B[k][row]
};

template <int kElements>
Place in_one_run(int row, int k) {
  return {row + 16 * (k / kElements), k % kElements};
}
Place in_two_runs(int row, int k) { return {row + 16 * (k % 64 / 16), k / 64 * 16 + k % 16}; }

void expect_product(const Mfma& mfma) {
  const bool integers = mfma.format == Format::I8;
  const int bits = mfma.format == Format::Bf16 || mfma.format == Format::F16 ? 16 : 8;
  std::minstd_rand random(mfma.k);
  int values[2][16][128] = {};
  std::uint32_t registers[2][64][8] = {};
  for (int operand = 0; operand < 2; ++operand) {
    for (int i = 0; i < 16 * mfma.k; ++i) {
      const int value = values[operand][i % 16][i / 16] = static_cast<int>(random() % 31) - 15;
      const std::uint32_t code = integers ? value & 0xff : encode(mfma.format, static_cast<float>(value));
      const auto [lane, element] = mfma.holder(i % 16, i / 16);
      registers[operand][lane][element * bits / 32] |= code << (element * bits % 32);
    }
  }
  const auto as_sum = [&](int x) { return integers ? std::bit_cast<float>(x) : static_cast<float>(x); };
  float c[64][4];
  for (int i = 0; i < 256; ++i) c[i / 4][i % 4] = as_sum(i);
  run_grid({1, 64, 64}, [&] {
    MatrixOperands operands{mfma.format, registers[0][threadIdx.x], registers[1][threadIdx.x],
                            c[threadIdx.x]};
    execute(mfma.instruction, &operands);
  });
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; ++j) {
      const int lane = j + 16 * (i / 4);
      const int sum = std::inner_product(values[0][i], values[0][i] + mfma.k, values[1][j], 4 * lane + i % 4);
      ASSERT_EQ(std::bit_cast<int>(c[lane][i % 4]), std::bit_cast<int>(as_sum(sum)))
          << "D[" << i << "][" << j << "] with K = " << mfma.k;
    }
  }
}

TEST(Layouts, MfmasOfGfx942) {
  expect_product({mfma_8_bytes, Format::Bf16, 16, in_one_run<4>});
  expect_product({mfma_8_bytes, Format::F16, 16, in_one_run<4>});
  expect_product({mfma_8_bytes, Format::E4m3fnuz, 32, in_one_run<8>});
  expect_product({mfma_8_bytes, Format::I8, 32, in_one_run<8>});
}

TEST(Layouts, MfmasOfGfx950) {
  expect_product({mfma_16_bytes, Format::Bf16, 32, in_one_run<8>});
  expect_product({mfma_16_bytes, Format::F16, 32, in_one_run<8>});
  expect_product({mfma_16_bytes, Format::I8, 64, in_one_run<16>});
  expect_product({mfma_32_bytes, Format::E4m3fn, 128, in_two_runs});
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

TEST(Cdna, DppControls) {
  const std::pair<int, std::array<int, 5>> sources_of_lanes_0_15_21_32_63[] = {
      {0xb1, {1, 14, 20, 33, 62}},    // quad_perm:[1,0,3,2]
      {0x4e, {2, 13, 23, 34, 61}},    // quad_perm:[2,3,0,1]
      {0x103, {3, -1, 24, 35, -1}},   // row_shl:3
      {0x113, {-1, 12, 18, -1, 60}},  // row_shr:3
      {0x123, {13, 12, 18, 45, 60}},  // row_ror:3
      {0x130, {1, 16, 22, 33, -1}},   // wave_shl:1
      {0x134, {1, 16, 22, 33, 0}},    // wave_rol:1
      {0x138, {-1, 14, 20, 31, 62}},  // wave_shr:1
      {0x13c, {63, 14, 20, 31, 62}},  // wave_ror:1
      {0x140, {15, 0, 26, 47, 48}},   // row_mirror
      {0x141, {7, 8, 18, 39, 56}},    // row_half_mirror
      {0x142, {-1, -1, 15, 31, 47}},  // row_bcast:15
      {0x143, {-1, -1, -1, 31, 31}},  // row_bcast:31
      {0x152, {2, 2, 18, 34, 50}}};   // row_newbcast:2
  for (const auto& row : sources_of_lanes_0_15_21_32_63) {
    std::array<int, 64> got{};
    run_grid({1, 64, 64}, [&] {
      DppOperands operands{row.first, threadIdx.x + 1, 99};
      execute(mov_dpp, &operands);
      got[threadIdx.x] = static_cast<int>(operands.result) - 1;
    });
    EXPECT_EQ((std::array{got[0], got[15], got[21], got[32], got[63]}), row.second) << row.first;
  }
  for (const int reserved : {0x100, 0x131, 0x144}) EXPECT_THROW(dpp_source(reserved, 0), ops::Error);
}

/// Lane l starts with l and 100 + l. Returns what lanes 3, 19, 35 and 51 end with.
std::array<SwapOperands, 4> swapped(Instruction instruction) {
  std::array<SwapOperands, 64> lanes{};
  run_grid({1, 64, 64}, [&] {
    lanes[threadIdx.x] = {threadIdx.x, 100 + threadIdx.x};
    execute(instruction, &lanes[threadIdx.x]);
  });
  return {lanes[3], lanes[19], lanes[35], lanes[51]};
}

TEST(Cdna, PermlaneSwaps) {
  using Lanes = std::array<SwapOperands, 4>;
  EXPECT_EQ(swapped(permlane16_swap), (Lanes{{{3, 19}, {103, 119}, {35, 51}, {135, 151}}}));
  EXPECT_EQ(swapped(permlane32_swap), (Lanes{{{3, 35}, {19, 51}, {103, 135}, {119, 151}}}));
}

TEST(Cdna, Perm) {
  EXPECT_EQ(perm_b32(0x77665544, 0x33221100, 0x07000502), 0x77005522);
  EXPECT_EQ(perm_b32(0x80000000, 0x00008000, 0x0b0a0908), 0xff0000ff);
  EXPECT_EQ(perm_b32(0x11111111, 0x11111111, 0x0c0d0cff), 0x00ff00ff);
}

TEST(Cdna, Conversions) {
  EXPECT_EQ(f16_toward_zero(1 + 0x1.fp-11F), 0x3c00);
  EXPECT_EQ(f16_toward_zero(-1 - 0x1p-10F), 0xbc01);
  EXPECT_EQ(f16_toward_zero(1e6), 0x7bff);
  EXPECT_EQ(f16_toward_zero(INFINITY), 0x7c00);
  EXPECT_EQ(scaled_fp4_as_bf16(0x1, 1), 0x3f00);
  EXPECT_EQ(scaled_fp4_as_bf16(0x8, 1), 0x8000);
  EXPECT_EQ(scaled_fp4_as_bf16(0xf, 7), 0xc1c0);  // -6 * 4
  EXPECT_TRUE(std::isnan(decode(Format::Bf16, scaled_fp4_as_bf16(0x2, NAN))));
}

TEST(Scheduler, TheMirroredOrderIsTheReverse) {
  const auto order = [](bool mirrored) {
    std::vector<unsigned> threads;
    tenon_model_mirror(mirrored);
    run_grid({3, 128, 64}, [&] { threads.push_back(128 * blockIdx.x + threadIdx.x); });
    tenon_model_mirror(false);
    return threads;
  };
  std::vector<unsigned> reversed = order(true);
  std::ranges::reverse(reversed);
  EXPECT_EQ(reversed, order(false));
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
