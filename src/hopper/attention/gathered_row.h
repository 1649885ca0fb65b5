// A row that one lane finds, and several then copy.
#pragma once

#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

/// The lowest bit of its aligned address says whether it is live, so that it crosses lanes in two words.
class GatheredRow {
 public:
  TENON_DEVICE GatheredRow(const void* first, bool live)
      : marked_(static_cast<const char*>(first) + (live ? 1 : 0)) {}
  TENON_DEVICE bool live() const { return reinterpret_cast<std::uintptr_t>(marked_) % 2 != 0; }
  TENON_DEVICE const void* chunk(int index) const { return marked_ + (16 * index - (live() ? 1 : 0)); }

 private:
  const char* marked_;
};

}  // namespace tenon::hopper
