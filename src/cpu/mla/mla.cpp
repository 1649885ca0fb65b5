// MLA in absorbed form, over a cache of rows [latent | rope] that all heads share:
//   out = softmax(scale * [q_latent | q_rope] . row) row[:L]
// This is attention with one KV head whose values are the start of its keys, so the schedule and the kernels
// are attention's. They find, read and widen each row once, for both products and for all the rows of a job.
#include "core/kernel.h"
#include "cpu/attention/schedule.h"
#include "ops/mla/problem.h"

namespace tenon::cpu {
namespace {

ops::Scratch mla_scratch(const ops::MlaProblem& p, const ops::Launch& /*launch*/) {
  return {Schedule(p, p).workspace_bytes()};
}

void run_mla(const ops::MlaProblem& p, const ops::Launch& launch) {
  for (int token = 0; p.clears_lse && token < p.tokens; ++token) {
    for (int head = 0; head < p.heads; ++head) p.lse.at(token, head) = -kInfinity;
  }
  // To the kernels, a key is a whole row, and a query sees none past its position.
  AttentionProblem plain = static_cast<const AttentionProblem&>(p);
  plain.kv.k.head_size += p.rope_size;
  plain.window_right = 0;
  Schedule(p, plain).run(launch.workspace);
}

const ops::Entry<ops::MlaProblem> kEntry({.name = "cpu.mla", .scratch = mla_scratch, .launch = run_mla});

}  // namespace
}  // namespace tenon::cpu
