// Which NVIDIA cards a build accepts.
#include "gpu/arch/cuda/targets.h"

#include <gtest/gtest.h>

#include <array>

namespace tenon::gpu {
namespace {

TEST(Targets, MachineCodeServesLaterMinorVersionsAndPtxAllLaterCards) {
  for (const int card : {80, 86, 89, 90, 100, 120}) EXPECT_EQ(missing_code(card, std::array{80, 90}), "");
}

TEST(Targets, ACardWithoutCodeIsRefusedWithTheReason) {
  EXPECT_EQ(missing_code(75, std::array{80, 90}), "is sm_75, expected sm_80 or later");
  EXPECT_EQ(missing_code(86, std::array{89, 90}),
            "is sm_86, but this build has code only for sm_89, sm_90 and later cards; rebuild with 86 in "
            "TENON_CUDA_ARCHITECTURES");
  EXPECT_EQ(missing_code(90, std::array{80, 100}),
            "is sm_90, but this build has code only for sm_80, sm_100 and later cards; rebuild with 90a in "
            "TENON_CUDA_ARCHITECTURES");
}

TEST(Targets, LaunchesOverlapWhereBothTheCardAndItsCodeHavePdl) {
  for (const int card : {90, 100, 120}) {
    EXPECT_TRUE(overlaps_launches(card, std::array{80, 90}));
    EXPECT_FALSE(overlaps_launches(card, std::array{80, 89}));
  }
  EXPECT_FALSE(overlaps_launches(89, std::array{80, 90}));
}

}  // namespace
}  // namespace tenon::gpu
