// MLA's step before attention, in one launch: RoPE, the cache write, the query's join and their quantisation.
//
//   cache[slot] = [kv_latent | rope(k_rope)] / kv_scale;   q_out = [q_latent | rope(q_rope)] / q_scale
//
// A token has a row for each query head, and one for the cache. A thread moves eight elements. The first
// blocks take the rope parts, eight lanes to a row, and the others take the latent parts, 64 threads to a
// row.
#include "core/kernel.h"
#include "gpu/rope/rotate.h"
#include "ops/mla/problem.h"

namespace tenon::gpu {
namespace {

using ops::MlaPrepareProblem;

constexpr int kThreads = 128;
constexpr int kRopeTeam = ops::kMaxRope / 8;
constexpr int kLatentTeam = ops::kMaxLatent / 8;

struct Schedule {
  int query_rows, rows;  ///< The cache's rows follow the queries'.
  int rope_blocks;
  ops::Divisor heads;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    mla_prepare_kernel(const MlaPrepareProblem problem, const Schedule schedule) {
  const RopeProblem& rope = problem.rope;
  const ops::CacheSide& cache = rope.cache.k;
  const int block = block_number();
  const bool rotates = block < schedule.rope_blocks;
  const int wanted =
      rotates ? block * (kThreads / kRopeTeam) + thread_index() / kRopeTeam
              : (block - schedule.rope_blocks) * (kThreads / kLatentTeam) + thread_index() / kLatentTeam;
  const int row = smaller(wanted, schedule.rows - 1);  // Every lane takes part in the shuffles.
  const bool is_query = row < schedule.query_rows;
  const int token = is_query ? schedule.heads.divide(row) : row - schedule.query_rows;
  const int head = is_query ? row - token * rope.q_heads : 0;
  const int d = 8 * (thread_index() & ((rotates ? kRopeTeam : kLatentTeam) - 1));
  const int count = wanted == row ? (rotates ? rope.head_size : problem.latent_size) - d : 0;
  const T* query = rotates ? rope.q.row<T>(token, head) : problem.q_latent.row<T>(token, head);
  const T* key = rotates ? rope.k.row<T>(token) : problem.kv_latent.row<T>(token);
  const float* given_scale = is_query ? problem.q_scale : cache.scale;
  grid_dependency_wait(problem);

  auto x = converted<Held<T>, T>(load((is_query ? query : key) + d, count, kAligned));
  const float scale = given_scale != nullptr ? *given_scale : 1;
  const auto [slot, table_row] = TokenIndices(rope, token);
  if (rotates && rope.rotary_width > 0)
    x = rotate<T, kAligned>(x, load_angles<T, kAligned>(rope, token, table_row, d), rope, d);
  if (slot < 0 && !(is_query && problem.all_queries)) return;

  const int page = rope.cache.page.divide(larger(slot, 0));
  const int64_t offset =
      (is_query ? problem.q_out.offset(token, head)
                : page * cache.block_stride + (slot - page * rope.cache.page.value) * cache.token_stride) +
      (rotates ? problem.rope_begin : problem.latent_begin) + d;
  void* const target = is_query ? problem.q_out.data : cache.data;
  if (ops::is_fp8(is_query ? problem.q_out_dtype : rope.cache.dtype)) {
    store(static_cast<Fp8*>(target) + offset, from_floats<Fp8>(scaled(to_floats<Held<T>>(x), 1 / scale)),
          count, kAligned);
  } else {
    store(static_cast<T*>(target) + offset, converted<T, Held<T>>(x), count, kAligned);
  }
}

bool is_aligned(const MlaPrepareProblem& problem) {
  const ops::Cache& cache = problem.rope.cache;
  bool aligned = problem.latent_size % 8 == 0 && problem.rope.head_size % 8 == 0 &&
                 problem.rope.axes == nullptr && has_aligned_rotation(problem.rope);
  for (const ops::Rows& rows : {problem.q_latent, problem.kv_latent, problem.rope.q, problem.rope.k})
    aligned &= rows.aligned(2);
  return aligned && cache.k.packs_dims(size_of(cache.dtype)) &&
         (problem.query_tokens == 0 || problem.q_out.aligned(size_of(problem.q_out_dtype)));
}

void launch_mla_prepare(const MlaPrepareProblem& problem, const ops::Launch& launch) {
  const int query_rows = problem.query_tokens * problem.rope.q_heads;
  const int rows = query_rows + problem.rope.tokens;
  const Schedule schedule{query_rows, rows, ceil_div(rows, kThreads / kRopeTeam),
                          ops::Divisor(larger(problem.rope.q_heads, 1))};
  with_16_bit_type(problem.rope.dtype, [&]<class T>(T /*tag*/) {
    launch_kernel(is_aligned(problem) ? mla_prepare_kernel<T, true> : mla_prepare_kernel<T, false>,
                  {schedule.rope_blocks + ceil_div(rows, kThreads / kLatentTeam), kThreads}, launch, problem,
                  schedule);
  });
}

const ops::Entry<ops::MlaPrepareProblem> kEntry({.name = "gpu.mla_prepare", .launch = launch_mla_prepare});

}  // namespace
}  // namespace tenon::gpu
