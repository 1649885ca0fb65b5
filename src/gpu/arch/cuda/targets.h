// Which NVIDIA cards a build can run on. Architectures are numbered as in sm_90.
#pragma once

#include <algorithm>
#include <span>
#include <string>

namespace tenon::gpu {

/// Why a build for `targets`, in rising order, has no code for `card`; or nothing.
///
/// Machine code runs on its own and later minor versions. The last target is also embedded as PTX, which the
/// driver compiles for any later card.
inline std::string missing_code(int card, std::span<const int> targets) {
  const auto runs = [&](int target) { return target <= card && target / 10 == card / 10; };
  if (card >= targets.back() || std::ranges::any_of(targets, runs)) return {};
  const std::string is = "is sm_" + std::to_string(card);
  if (card < 80) return is + ", expected sm_80 or later";
  std::string built;
  for (const int target : targets) built += (built.empty() ? "sm_" : ", sm_") + std::to_string(target);
  return is + ", but this build has code only for " + built + " and later cards; rebuild with " +
         std::to_string(card) + (card == 90 ? "a" : "") + " in TENON_CUDA_ARCHITECTURES";
}

/// Whether a card that has code runs it with PDL. Code for an earlier target would not wait for its inputs.
inline bool overlaps_launches(int card, std::span<const int> targets) {
  return card >= 90 && targets.back() >= 90;
}

}  // namespace tenon::gpu
