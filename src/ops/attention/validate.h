// The validation that MLA shares with attention.
#pragma once

#include "core/call.h"
#include "ops/attention/problem.h"

namespace tenon::ops {

Lse lse_view(const Argument& lse, int heads, int tokens);
/// Requires the type `own`, or the device's fp8.
Argument own_type_or_fp8(const Call& call, const Argument& tensor, DType own);
/// Requires [tokens, heads, D], of a 16-bit type or the device's fp8.
void require_queries(const Call& call, const Argument& q, int max_head_size);
/// An optional scale, which only an fp8 tensor may have.
Argument scale_of_fp8(Call& call, const char* name, const Tensor& scale, const Argument& scaled);
/// An optional int32 tensor with dense rows.
Argument index_tensor(Call& call, const char* name, const Tensor& tensor, int rank);
/// Deals the tokens of q to the problem's sequences. Unless `may_skip`, none is too long.
void add_queries(const Argument& q, const Argument& cu_seqlens_q, int max_query_len, bool may_skip,
                 AttentionProblem& p);
/// Debug mode: reads a running sum, and reports an entry that falls or passes `limit`.
std::vector<int64_t> read_running_sum(const Call& call, const Argument& sums, int64_t limit);

}  // namespace tenon::ops
