#pragma once

#include <cstddef>

namespace tenon::ops {

/// A call that would need more workspace than this goes through its rows in slices.
inline constexpr std::size_t kWorkspaceCeiling = std::size_t{1} << 30;

}  // namespace tenon::ops
