// Writes rows of fp8 codes, with a power of two as the scale of each 128. An item is a token.
#include "core/kernel.h"
#include "cpu/common/convert.h"
#include "cpu/common/parallel.h"
#include "ops/sparse/problem.h"

namespace tenon::cpu {
namespace {

using ops::kIndexSize;

void write_token(const ops::ScaledWriteProblem& p, int token) {
  const ops::KeyPlace place = p.place(token);
  if (place.block < 0) return;
  char* const row = p.cache.row(place);
  for (int group = 0; group < p.groups; ++group) {
    alignas(kCacheLine) float values[kIndexSize];
    read_row(values, p.x.row<uint16_t>(token) + group * kIndexSize, p.dtype, kIndexSize);
    Floats amax{}, poison{};
    for (int i = 0; i < kIndexSize; i += kLanes) {
      amax = max(abs(load(values + i)), amax);
      poison += 0 * load(values + i);
    }
    const float scale = p.cache.scale(place)[group] = p.scale(max_lanes(amax) + sum_lanes(poison));
    for (int i = 0; i < kIndexSize; i += 16)
      write_row(row + (group * kIndexSize + i) / 16 * p.cache.chunk_stride(), p.cache.dtype, values + i, 16,
                1 / scale);
  }
  if (p.rope.data) std::memcpy(row + ops::kRowRopeAt, p.rope.row<uint16_t>(token), 2 * ops::kMaxRope);
}

void run_write(const ops::ScaledWriteProblem& p, const ops::Launch& /*launch*/) {
  parallel_for(p.tokens, p.groups * kIndexSize,
               [&](int64_t token) { write_token(p, static_cast<int>(token)); });
}

const ops::Entry<ops::ScaledWriteProblem> kEntry({.name = "cpu.scaled_write", .launch = run_write});

}  // namespace
}  // namespace tenon::cpu
