// How the two launches of a mixed batch divide the SMs, so that prompts run beside decodes.
//
// An SM can pull about twice its share of memory's rate. So decodes can keep memory busy from some of the
// SMs, while the others do the prompts' arithmetic. The tiled kernel is launched first, and its blocks that
// are not wanted end at once; the streaming kernel's blocks take their places. Both work out the same
// division from the lengths.
#pragma once

#include "core/backend.h"
#include "gpu/attention/rows.h"
#include "hopper/ptx/ptx.h"

namespace tenon::hopper {

struct SmShare {
  int sms;
  float memory_rate;  ///< In bytes a microsecond

  explicit SmShare(const ops::DeviceInfo& device)
      : sms(device.sms), memory_rate(static_cast<float>(0.9 * device.sm_bandwidth * device.sms)) {}

  /// The SMs of the tiled kernel, or 0 if each kernel is to have them all in turn. For a whole warp.
  TENON_DEVICE int tiled_sms(const AttentionProblem& problem) const {
    if (problem.other_max_queries == 0) return 0;
    const int few = smaller(problem.max_queries, problem.other_max_queries);
    float keys = 0;
    float pairs = 0;
    TENON_UNROLL_BY(4)
    for (int b = lane(); b < problem.batch; b += kWave) {
      const Sequence s = problem.sequence(b, true);
      const KeyRange seen = problem.seen_by(s, s.queries / 2);
      const auto length = static_cast<float>(seen.end - seen.begin + kOverheadKeys);
      keys += s.queries > 0 && s.queries <= few ? length : 0;
      pairs +=
          s.queries > few ? length * static_cast<float>(ceil_div(s.queries * problem.group, 128) * 128) : 0;
    }
    const auto heads = static_cast<float>(problem.kv.heads);
    const auto width = static_cast<float>(problem.kv.k.head_size + problem.kv.v.head_size);
    const bool fp8 = ops::is_fp8(problem.kv.dtype);
    const float key_bytes = fp8 ? width : 2 * width;
    keys = group_sum(keys) * heads;
    // Microseconds: of one SM, of one SM, and of the whole GPU
    const float tiled = group_sum(pairs) * heads * (width + 64) * ((fp8 ? kWidening : 1) / kPairRate);
    const float streamed = keys * fmaxf(key_bytes * (1 / kSmRate) + (fp8 ? kKeyWidening : 0), kKeyTime);
    const float memory = keys * key_bytes * fast_reciprocal(memory_rate);

    const float each = fast_reciprocal(static_cast<float>(sms));
    const float together = fmaxf(memory, (tiled + streamed) * each);
    const float in_turn = tiled * each + fmaxf(memory, streamed * each);
    // Where memory is the bound, both kernels get the same share of SMs to spare.
    const auto wanted = static_cast<int>(ceilf(tiled * fast_reciprocal((tiled + streamed) * each)));
    return together < 0.95F * in_turn && wanted < sms ? wanted : 0;
  }

 private:
  // As measured on an H200
  static constexpr int kOverheadKeys = 192;      ///< To begin and end a tile takes as long as so many keys.
  static constexpr float kPairRate = 3e6F;       ///< (Row, key) pairs times (D + Dv + 64), in a microsecond
  static constexpr float kWidening = 1.25F;      ///< How many times as long those take on an fp8 cache
  static constexpr float kSmRate = 55e3F;        ///< The bytes that one SM can stream in a microsecond
  static constexpr float kKeyWidening = 0.004F;  ///< The further microseconds of an fp8 key
  static constexpr float kKeyTime = 0.006F;      ///< The least microseconds that an SM takes to stream a key
};

}  // namespace tenon::hopper
